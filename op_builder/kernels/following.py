"""The functions of a KernelBuilder, which follow their tensors' device and are built at the first call there."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ..builder import OpBuilder
from ..errors import BuildError, IncompatibleError, naming_errors
from ..torch_build import constant_while_compiling, import_torch
from .constants import check_names
from .exports import ExportedFunctions, FunctionNamespace
from .library import Library

_LAUNCH = frozenset({"grid", "block", "shared_bytes"})
_RESERVED = ("backend", "specialized", "BUILDER")


class Origin(NamedTuple):
    """What the functions need of the builder that made them."""

    builder: OpBuilder
    attempt: Callable[[Callable[[], Any], Hashable], Any]
    """Runs a build, which the second argument identifies, under the policy. None means that the fallback is to run."""
    load: Callable[[Library, int | None], ExportedFunctions]


class _Device:
    """An op on one type of device. The first build that fails there hands all of its functions to the fallback."""

    def __init__(self, origin: Origin, name: str, library: Library | BuildError) -> None:
        self._origin, self._name, self._library = origin, name, library
        self._exported: ExportedFunctions | None = None
        self._key = (name, library.identity() if isinstance(library, Library) else library.cause)
        self.has_fallen_back = False

    def backend(self, gpu: int | None) -> str:
        is_native = self._loaded(gpu) is not None
        return self._library.backend.NAME if is_native and isinstance(self._library, Library) else "fallback"

    def native(self, name: str, dtypes: Sequence[Any], gpu: int | None) -> ExportedFunctions | None:
        """Builds what a call of the function with these dtypes needs. Returns None if the fallback is to run."""
        if (exported := self._loaded(gpu)) is None:
            return None
        if name not in exported.checked:
            absent = IncompatibleError(f"its {self._name} source has no function {name}", f"Define {name} there.")
            self._origin.attempt(functools.partial(_raise, absent), (self._key, name))
            return None
        try:
            with contextlib.suppress(TypeError):  # The call itself refuses a wrong dtype.
                exported.checked[name].variant_for(dtypes, gpu)
        except BuildError as error:
            self.fall_back(error)
            return None
        return exported

    def fall_back(self, error: BuildError) -> None:
        """Raises the error, unless the policy allows the fallback."""
        self._origin.attempt(functools.partial(_raise, error), (self._key, error.cause))
        self.has_fallen_back = True

    def _loaded(self, gpu: int | None) -> ExportedFunctions | None:
        def load() -> ExportedFunctions:
            if isinstance(self._library, BuildError):
                raise self._library
            return self._origin.load(self._library, gpu)

        if self._exported is None and not self.has_fallen_back:
            self._exported = self._origin.attempt(load, self._key)
            self.has_fallen_back = self._exported is None
        return None if self.has_fallen_back else self._exported


def _raise(error: BuildError) -> None:
    raise error


class FollowingFunctions(FunctionNamespace):
    """`load()` of a KernelBuilder returns this namespace."""

    __slots__ = ("BUILDER", "__device")

    def __init__(
        self, origin: Origin, libraries: Mapping[str, Library | BuildError], constants: Mapping[str, Any]
    ) -> None:
        readable = [each for each in libraries.values() if isinstance(each, Library)]

        @functools.cache
        def device(name: str) -> _Device:
            remedy = f"Pass tensors on {' or '.join(libraries)}."
            library = libraries.get(name) or IncompatibleError(f"it has no source for {name} tensors", remedy)
            return _Device(origin, name, library.specialized(constants) if isinstance(library, Library) else library)

        def specialize(more: Mapping[str, Any]) -> FollowingFunctions:
            check_names(more, [each.source.code for each in readable])
            return FollowingFunctions(origin, libraries, {**constants, **more})

        fallback = functools.cache(origin.builder.fallback)
        names = list(dict.fromkeys(name for each in readable for name in each.source.exported_names))
        if not names:
            device(next(iter(libraries))).backend(None)  # This raises, or warns, with the reason.
            names = [name for name in dir(fallback()) if not name.startswith("_") and name not in _RESERVED]
        if taken := [name for name in names if name in _RESERVED]:
            raise ValueError(f"{origin.builder.name} exports `{taken[0]}`, which its namespace has itself. Rename it.")
        without_tensors = "cuda" if list(libraries) == ["cuda"] else "cpu"

        def substitute(name: str) -> Callable[..., Any]:
            return _substitute(origin.builder.name, fallback(), name, constants)

        super().__init__({name: _follow(name, device, substitute, without_tensors) for name in names}, specialize)
        self.__device = device
        self.BUILDER = type(origin.builder)

    def backend(self, device: Any) -> str:
        """Says what runs on a device: "cpu", "cuda" or "fallback". It builds the op there if no call has yet."""
        place = import_torch().device(device)
        return self.__device(place.type).backend(place.index)


def _substitute(op: str, fallback: Any, name: str, constants: Mapping[str, Any]) -> Callable[..., Any]:
    """The fallback's function. Like a kernel it records no gradient, and it gets the constants that it names."""
    if not callable(function := getattr(fallback, name, None)):
        with naming_errors(op):
            raise IncompatibleError(f"its fallback has no function {name}", "Define it there.")
    parameters = inspect.signature(function).parameters if constants else {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    keywords = {key: value for key, value in constants.items() if takes_any or key in parameters}
    no_grad = import_torch().no_grad

    def call(*arguments: Any) -> Any:
        with no_grad():
            return function(*arguments, **keywords)

    return call


class _Route:
    """torch.compile reads an attribute of this only after `prepare` has set it, and none changes afterwards."""

    cpu: Callable[..., Any]
    cuda: Callable[..., Any]
    fallback: Callable[..., Any]


def _follow(
    name: str, device: Callable[[str], _Device], substitute: Callable[[str], Callable[..., Any]], without_tensors: str
) -> Callable[..., Any]:
    route = _Route()
    known: dict[Any, tuple[Callable[..., Any], str, _Device]] = {}
    """For each torch.device that has been met: the function that serves it, its way, and the op there."""

    # This decorator allows only constants as arguments, so the tensors come as their dtypes.
    @constant_while_compiling
    def prepare(place: Any, dtypes: Sequence[Any]) -> str:
        """Builds what the call needs. Returns the way, which is the attribute of the route that serves it."""
        there, gpu = (device(place.type), place.index) if place else (device(without_tensors), None)
        exported = there.native(name, dtypes, gpu)
        way = there.backend(gpu) if exported else "fallback"
        if not hasattr(route, way):
            setattr(route, way, exported.functions()[name] if exported else substitute(name))
        known[place] = getattr(route, way), way, there
        return way

    def call(*arguments: Any, **launch: Any) -> Any:
        import torch

        place = None
        for each in arguments:
            if isinstance(each, torch.Tensor):
                place = each.device
                break
        for keyword in launch:
            if keyword not in _LAUNCH:
                raise TypeError(f"{name} takes its arguments by position, but got {keyword}=")
        if not torch.compiler.is_dynamo_compiling() and (found := known.get(place)):
            function, way, there = found
            if way == "fallback":
                return function(*arguments)
            try:
                if not there.has_fallen_back:
                    return function(*arguments, **launch) if way == "cuda" else function(*arguments)
            except BuildError as error:  # The variant for a new dtype has failed, before anything was written.
                there.fall_back(error)
        way = prepare(place, tuple([each.dtype if isinstance(each, torch.Tensor) else None for each in arguments]))
        function = getattr(route, way)
        return function(*arguments, **launch) if way == "cuda" else function(*arguments)

    call.__name__ = call.__qualname__ = name
    return call
