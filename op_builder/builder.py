"""The base of every op builder."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from . import loading, switches
from .cache import dependencies
from .cache.entries import Readiness
from .cache.folder import cache_root
from .declarations import declared_flags, declared_paths
from .errors import BuildError, IncompatibleError, naming_errors
from .extension.members import ExtensionMembers
from .sources import scan_includes
from .toolchains.base import Toolchain, Unit

_CHOOSE_THE_TOOLS = ("CXX", "CUDA_HOME", "CUDA_PATH", "PATH", "DS_SKIP_CUDA_CHECK", "TORCH_CUDA_ARCH_LIST")


@dataclass(frozen=True)
class Status:
    """Says what `load()` would do now, and why."""

    state: Readiness | Literal["fallback", "unavailable"]
    reason: str = ""
    remedy: str = ""


class FallingBack(NamedTuple):
    """The outcome of an attempt whose fallback is to run."""

    warn: Callable[[], None] = lambda: None
    """The attempt's caller gives the warning, which then names the line that called it in turn."""


class OpBuilder(ExtensionMembers):
    """Names an op, says whether it can be built here, and loads it.

    A subclass sets `NAME` and defines `sources()`, which are built as a torch extension. A builder of another
    kind overrides `_readiness()` and `_load_native()`.
    """

    def fallback(self) -> Any:
        """Define this method to give `load()` something to return when the op cannot be built."""
        raise NotImplementedError(f"{type(self).__name__} defines no fallback()")

    def sample(self, ops: Any) -> Any:
        """Define this method to run `ops` on fixed inputs and return tensors for `opforge report --check`."""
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

    @classmethod
    def for_backend(cls, backend: str) -> type[Self]:
        """The subclass that serves this op on "cpu", "cuda" or "mps"."""
        return cls

    def load(self, verbose: bool = False) -> Any:
        """Returns the op's functions: from memory, a prebuild or the cache, compiled now, or else from `fallback()`."""
        loaded = self._attempt(loading.policy(self._has_fallback()), lambda: self.jit_load(verbose))
        if not isinstance(loaded, FallingBack):
            return loaded
        loaded.warn()
        return self.fallback()

    def jit_load(self, verbose: bool = False) -> Any:
        """Loads the op as `load()` does, but raises BuildError in place of falling back."""
        with naming_errors(self.name):
            return self._load_native(verbose)

    def status(self) -> Status:
        """Says what `load()` would do now, without compiling the op."""
        policy = loading.policy(self._has_fallback())
        if not policy.builds:
            return Status("fallback", "OPFORGE_FALLBACK=always", "Unset it to run native kernels.")
        try:
            readiness = self._readiness()
            if readiness == "buildable":
                self._require_own_consent()
            return Status(readiness)
        except BuildError as error:
            return Status("fallback" if policy.falls_back else "unavailable", error.cause, error.remedy)

    # Builders of other kinds override the methods below.

    def _readiness(self) -> Readiness:
        """Raises BuildError if this machine can neither load nor build the op. It does not compile the op."""
        return self._extension().readiness()

    def _load_native(self, verbose: bool) -> Any:
        return self._extension().load(self._require_own_consent, verbose)

    def _has_fallback(self) -> bool:
        return type(self).fallback is not OpBuilder.fallback

    def units_to_prebuild(self, toolchain: Toolchain, target: str) -> list[Unit]:
        """The units to compile ahead of time without torch, if this toolchain serves the op."""
        return []

    def helper_units_to_prebuild(self) -> list[Unit]:
        """The host libraries through which the kernels of `units_to_prebuild` are called."""
        return []

    def _attempt(self, policy: loading.Policy, load: Callable[[], Any], part: Hashable = None) -> Any:
        """Runs `load` under the policy, and returns its result or a FallingBack. `part` tells an op's builds apart."""
        if not policy.falls_back:
            with naming_errors(self.name):
                return load()
        if not policy.builds:
            return FallingBack()
        attempt = loading.memo("attempt", self._kind(), self.name, part, *self._circumstances())
        if attempt.failure is None:
            try:
                return load()
            except BuildError as error:
                attempt.failure = error.with_traceback(None)
        warn = functools.partial(loading.fall_back, allowed=True, substitute="Its fallback")
        return FallingBack(functools.partial(warn, attempt.failure, self.name, attempt))

    def _kind(self) -> Hashable:
        """Builders of one kind, name and circumstances fail alike."""
        return type(self)

    def _require_own_consent(self) -> None:
        """Raises if an override of is_compatible() refuses.

        Call this only before a build, since many overrides start processes.
        """
        if type(self).is_compatible is OpBuilder.is_compatible:
            return
        self.error_log = None
        if not self.is_compatible(True):
            reason = f": {self.error_log}" if self.error_log else ""
            raise IncompatibleError(
                f"{type(self).__name__}.is_compatible() answered False{reason}", "Install what the op needs."
            )

    def _circumstances(self) -> tuple[Hashable, ...]:
        """The facts that could change a build's outcome. A failed build is tried again only when they change."""
        try:
            declared = self._declared_inputs()
        except BuildError as error:
            declared = error.cause
        return (declared, cache_root(), *map(switches.text, _CHOOSE_THE_TOOLS), *dependencies.environment().items())

    def _declared_inputs(self) -> Hashable:
        sources = scan_includes(declared_paths(self, "sources"), declared_paths(self, "include_paths")).digest
        methods = ("cxx_args", "extra_ldflags", "libraries_args")
        return (sources, *(flag for method in methods for flag in declared_flags(self, method)))
