"""The base of every op builder."""

import contextlib
import logging
import os
import shutil
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from . import switches
from .cache.folder import cache_root
from .errors import BuildError, FallbackWarning, IncompatibleError
from .sources import scan_includes
from .toolchains import cpu_isa
from .toolchains import host as host_compiler

if TYPE_CHECKING:
    from .extension.recipe import Extension
    from .toolchains.base import Toolchain, Unit

logger = logging.getLogger("opforge")

Readiness = Literal["prebuilt", "cached", "buildable"]

_given_up: set[tuple[Any, ...]] = set()


@dataclass(frozen=True)
class Status:
    """What `load()` would do now, and why."""

    state: Readiness | Literal["fallback", "unavailable"]
    reason: str = ""
    remedy: str = ""


class OpBuilder(ABC):
    """Names an op, says whether it can be built here, and loads it.

    A subclass sets `NAME` and defines `sources()`, which are built as a torch extension. A builder of another
    kind overrides `_readiness()` and `_load_native()`.
    """

    NAME: ClassVar[str]
    BUILD_VAR: ClassVar[str]

    jit_mode = True
    """False while `builder()` describes the op to setuptools."""
    error_log: str | None = None
    """The last message given to `warning()`."""

    def __init_subclass__(cls) -> None:
        if "NAME" in vars(cls) and "BUILD_VAR" not in vars(cls):
            cls.BUILD_VAR = f"DS_BUILD_{cls.NAME.upper()}"

    def __init__(self, name: str | None = None) -> None:
        if not (name or hasattr(self, "NAME")):
            raise TypeError(f"{type(self).__name__} has no name. Set its NAME, or pass name=.")
        self.name = name or self.NAME

    # What a subclass declares.

    @abstractmethod
    def sources(self) -> Sequence[str | Path]:
        """Relative paths resolve against the subclass's own package."""

    def absolute_name(self) -> str:
        """The dotted name under which `builder()` installs the op."""
        return f"{self.name}_op"

    def include_paths(self) -> Sequence[str | Path]:
        return []

    def cxx_args(self) -> list[str]:
        return []

    def nvcc_args(self) -> list[str]:
        return []

    def extra_ldflags(self) -> list[str]:
        return []

    def libraries_args(self) -> list[str]:
        """Libraries to link, without the `-l`."""
        return []

    def fallback(self) -> Any:
        """Define it to give `load()` something to return when the op cannot be built."""
        raise NotImplementedError(f"{type(self).__name__} defines no fallback()")

    def sample(self, ops: Any) -> Any:
        """Define it to run `ops` on fixed inputs and return tensors, which `opforge report --check` compares."""
        raise NotImplementedError(f"{type(self).__name__} defines no sample()")

    def is_compatible(self, verbose: bool = False) -> bool:
        """Whether the op can run natively here. An override that answers False prevents the build."""
        try:
            self._readiness()
        except BuildError as error:
            if verbose:
                self.warning(str(error))
            return False
        return True

    # What users call.

    @classmethod
    def for_backend(cls, backend: str) -> type[Self]:
        """The subclass that serves this op on "cpu", "cuda" or "mps"."""
        return cls

    def load(self, verbose: bool = False) -> Any:
        """The op's functions: from memory, a prebuild or the cache, compiled now, or else from `fallback()`."""
        policy = switches.fallback_policy()
        if policy == "never" or not self._has_fallback():
            return self.jit_load(verbose)
        if policy == "always" or (_given_up and self._attempt() in _given_up):
            return self.fallback()
        try:
            return self.jit_load(verbose)
        except BuildError as error:
            message = f"opforge {error} Its fallback runs instead (OPFORGE_FALLBACK=never raises)."
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _given_up.add(self._attempt())
        return self.fallback()

    def jit_load(self, verbose: bool = False) -> Any:
        """Like `load()`, but raises BuildError in place of falling back."""
        with self._naming_errors():
            return self._load_native(verbose)

    def status(self) -> Status:
        """Compiles no op."""
        policy = switches.fallback_policy()
        if policy == "always" and self._has_fallback():
            return Status("fallback", "OPFORGE_FALLBACK=always", "Unset it to run native kernels.")
        try:
            readiness = self._readiness()
            if readiness == "buildable":
                self._require_own_consent()
            return Status(readiness)
        except BuildError as error:
            falls_back = policy != "never" and self._has_fallback()
            return Status("fallback" if falls_back else "unavailable", error.cause, error.remedy)

    def builder(self) -> Any:
        """A setuptools extension, for a setup.py that uses torch's `BuildExtension`."""
        self.jit_mode = False
        try:
            with self._naming_errors():
                return self._extension().for_setuptools()
        finally:
            self.jit_mode = True

    # What a subclass may call.

    def warning(self, message: str) -> None:
        self.error_log = message
        logger.warning("opforge: %s: %s", self.name, message)

    def command_exists(self, cmd: str) -> bool:
        """Whether the program is on PATH; "a|b" accepts either."""
        found = any(shutil.which(name.strip()) for name in cmd.split("|"))
        if not found:
            self.warning(f"the command {cmd!r} is not on PATH")
        return found

    def has_function(
        self, funcname: str, libraries: Sequence[str], library_dirs: Sequence[str] | None = None, verbose: bool = False
    ) -> bool:
        """Whether a program that calls the C function links against the libraries."""
        failure = host_compiler.why_function_is_missing(funcname, libraries, library_dirs or ())
        if failure and verbose:
            self.warning(f"{funcname} cannot be linked: {failure}")
        return failure is None

    def cpu_arch(self) -> str:
        """A flag that names this CPU's level, so that a shared cache never serves it to a lesser CPU."""
        return cpu_isa.march_flag(cpu_isa.usable_isas()[0])

    def simd_width(self) -> str:
        return cpu_isa.simd_macro(cpu_isa.usable_isas()[0])

    @staticmethod
    def is_rocm_pytorch() -> bool:
        try:
            import torch
        except ImportError:
            return False
        return torch.version.hip is not None

    @staticmethod
    def strip_empty_entries(args: Iterable[Any]) -> list[Any]:
        return [arg for arg in args if arg]

    def resolve_path(self, path: str | Path, declared_by: str) -> Path:
        """Finds a relative path beside the module whose class defines `declared_by`, or in its packages."""
        owner = next(cls for cls in type(self).__mro__ if declared_by in vars(cls))
        module = sys.modules.get(owner.__module__)
        file = getattr(module, "__file__", None)
        if file is None:
            return Path(path).absolute()
        depth = len((getattr(module, "__package__", None) or "").split("."))
        candidates = [folder / path for folder in Path(file).absolute().parents[: depth + 1]]
        return next(filter(Path.exists, candidates), candidates[0])

    # What builders of other kinds override.

    def _readiness(self) -> Readiness:
        """Raises BuildError if this machine can neither load nor build the op. Compiles no op."""
        return self._extension().readiness()

    def _load_native(self, verbose: bool) -> Any:
        return self._extension().load(self._require_own_consent, verbose)

    def _has_fallback(self) -> bool:
        return type(self).fallback is not OpBuilder.fallback

    def _unit_to_prebuild(self, toolchain: "Toolchain", target: str) -> "Unit | None":
        """What to compile ahead of time without torch, if this toolchain serves the op."""
        return None

    def _wants_cuda(self) -> bool:
        return False

    # The machinery.

    def _paths(self, declared_by: str) -> list[Path]:
        declared = getattr(self, declared_by)()
        if isinstance(declared, (str, Path)):
            raise TypeError(f"{type(self).__name__}.{declared_by}() must return a list, but returned {declared!r}")
        return [self.resolve_path(path, declared_by) for path in declared if path]

    def _flags(self, declared_by: str) -> list[str]:
        declared = getattr(self, declared_by)()
        if isinstance(declared, str):
            raise TypeError(f"{type(self).__name__}.{declared_by}() must return a list, but returned {declared!r}")
        return [os.fspath(flag) for flag in declared if flag]

    def _extension(self) -> "Extension":
        from .extension.recipe import Extension

        return Extension(self)

    def _require_own_consent(self) -> None:
        # Asked only before a build, since overrides often start processes.
        if type(self).is_compatible is OpBuilder.is_compatible:
            return
        self.error_log = None
        if not self.is_compatible(True):
            reason = f": {self.error_log}" if self.error_log else ""
            raise IncompatibleError(
                f"{type(self).__name__}.is_compatible() answered False{reason}", "Install what the op needs."
            )

    def _attempt(self) -> tuple[Any, ...]:
        """A failed build is tried again only when this changes."""
        try:
            sources = scan_includes(self._paths("sources"), self._paths("include_paths")).digest
        except BuildError as error:
            sources = error.cause
        flags = (*self._flags("cxx_args"), *self._flags("extra_ldflags"))
        tools = map(switches.text, ("CXX", "CUDA_HOME", "PATH", "DS_SKIP_CUDA_CHECK", "TORCH_CUDA_ARCH_LIST"))
        return (type(self), self.name, sources, flags, cache_root(), *tools)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except BuildError as error:
            error.op = error.op or self.name
            raise
