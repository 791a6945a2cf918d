"""Hands out a binary's functions. They become operators once torch has been imported, which `load()` does not do."""

import operator
import sys
from collections.abc import Callable, Hashable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any, Self

from ..torch_build import constant_while_compiling
from .constants import as_literals
from .functions import Function

_SPECIALIZED = ModuleType("specialized")
"""Holds every specialized namespace. torch.compile reads a module's attribute afresh, even one that is new."""


class FunctionNamespace(SimpleNamespace):
    """`load()` returns this namespace. Asking for a function that it lacks explains how to export one."""

    __slots__ = ("__key_of",)

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], specialize: Callable[[Mapping[str, Any]], Self]
    ) -> None:
        super().__init__(**functions)
        keys: dict[Hashable, str] = {}

        # torch.compile takes only a constant from a function that it does not trace, and a namespace is none.
        @constant_while_compiling
        def key_of(constants: Mapping[str, Any]) -> str:
            literals = tuple(as_literals(constants).items())
            if literals not in keys:
                made = specialize(constants)
                setattr(_SPECIALIZED, key := f"at_{id(made)}", made)
                keys[literals] = key
            return keys[literals]

        self.__key_of = key_of

    def specialized(self, /, **constants: float) -> Self:
        """The same functions, compiled with a macro for each of these numbers. Each set of numbers is built once."""
        # Asking for the index makes torch.compile fix a size that it would leave symbolic.
        fixed = {name: operator.index(each) if type(each) is int else each for name, each in constants.items()}
        functions: Self = getattr(_SPECIALIZED, self.__key_of(fixed))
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
