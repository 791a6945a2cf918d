"""Hands out a binary's functions. They become operators once torch has been imported, which `load()` does not do."""

import hashlib
import operator
import sys
from collections.abc import Callable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any, Self

from ..torch_build import constant_while_compiling
from .constants import as_literals
from .functions import Function


class FunctionNamespace(SimpleNamespace):
    """`load()` returns this namespace. Asking for a function that it lacks explains how to export one."""

    __slots__ = ("__key_of", "__specialized")

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], specialize: Callable[[Mapping[str, Any]], Self]
    ) -> None:
        super().__init__(**functions)
        # torch.compile takes only a constant from a function that it does not trace, and a namespace is none. It does
        # read a module's attribute afresh, even one that has just been set.
        self.__specialized = made = ModuleType("specialized")

        @constant_while_compiling
        def key_of(constants: Mapping[str, Any]) -> str:
            key = "with_" + hashlib.sha256(repr(as_literals(constants)).encode()).hexdigest()
            if not hasattr(made, key):
                setattr(made, key, specialize(constants))
            return key

        self.__key_of = key_of

    def specialized(self, /, **constants: float) -> Self:
        """The same functions, compiled with a macro for each of these numbers. Each set of numbers is built once."""
        key = self.__key_of({name: _fixed(each) for name, each in constants.items()})
        functions: Self = getattr(self.__specialized, key)
        return functions

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the op has no function {name!r}, only {', '.join(vars(self))}. "
            f'Define it as `extern "C" type {name}(...) {{`, with its name written out and not through a macro.'
        )


def _fixed(number: Any) -> Any:
    """Returns the number itself, in a way that makes torch.compile fix one that it would leave symbolic."""
    if type(number) is float:
        return float.fromhex(number.hex())
    return operator.index(number) if type(number) is int else number


class ExportedFunctions:
    """A binary's functions: `checked` calls them through ctypes, and `connected` as operators once torch is there."""

    def __init__(self, op: str, checked: Mapping[str, Function]) -> None:
        self.checked = checked
        self.connected: dict[str, Any] = {}

        # This decorator allows only constants as arguments, so the function cannot be a method.
        @constant_while_compiling
        def is_connected() -> bool:
            if not self.connected and sys.modules.get("torch") is not None:
                from .operators import connect

                self.connected = connect(op, checked)
            return bool(self.connected)

        self.is_connected = is_connected

    def functions(self) -> dict[str, Callable[..., Any]]:
        return (
            self.connected if self.is_connected() else {name: _LoadedBeforeTorch(self, name) for name in self.checked}
        )


class _LoadedBeforeTorch:
    """A function that was loaded before torch."""

    def __init__(self, exported: ExportedFunctions, name: str) -> None:
        self._exported, self._name = exported, name

    def __call__(self, *arguments: Any, **launch: Any) -> Any:
        functions: Any = self._exported.connected if self._exported.is_connected() else self._exported.checked
        return functions[self._name](*arguments, **launch)

    @property
    def operator(self) -> Any:
        return self._exported.connected[self._name].operator if self._exported.is_connected() else None
