"""The builders of header-free kernels, which users subclass."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from .. import loading
from ..builder import FallingBack, OpBuilder
from ..cache.entries import Readiness
from ..declarations import declared_paths
from ..errors import BuildError, IncompatibleError, naming_errors
from ..host.units import host_unit
from ..sources import SourceText
from ..toolchains.base import Toolchain, Unit
from ..wheels import prebuilt_extension
from .backends import BACKENDS, Backend, Cpu, Cuda
from .constants import check_names
from .exports import ExportedFunctions, FunctionNamespace
from .following import FollowingFunctions, Origin
from .library import Library


class _HeaderFreeBuilder(OpBuilder):
    """The base of the builders that compile all of a backend's sources and their headers as one text."""

    def builder(self) -> Any:
        """A setuptools extension that puts the kernels into a wheel, built for every CPU level and listed GPU."""
        return prebuilt_extension(self)

    @abstractmethod
    def _library_for(self, backend: str) -> Library | None:
        """Reads the sources for "cpu" or "cuda". Returns None if the op has none there."""

    def units_to_prebuild(self, toolchain: Toolchain, target: str) -> list[Unit]:
        if (library := self._library_for(toolchain.BACKEND)) is None:
            return []
        unchecked = dataclasses.replace(library, checks_bounds=False)
        return [unchecked.unit(scalar, toolchain, target) for scalar in library.scalars()]

    def helper_units_to_prebuild(self) -> list[Unit]:
        return [host_unit("call_shim")]


class _OneDeviceBuilder(_HeaderFreeBuilder):
    _BACKEND: ClassVar[Backend]

    def _library_for(self, backend: str) -> Library | None:
        return self._read() if backend == self._BACKEND.NAME else None

    def _read(self) -> Library:
        return Library.read(self, self._BACKEND, declared_paths(self, "sources"))

    def _readiness(self) -> Readiness:
        return self._read().readiness()

    def _declared_inputs(self) -> Hashable:
        return self._read().first_unit().entry_name()

    def _load_native(self, verbose: bool) -> Any:
        return self._namespace(self._read(), verbose)

    def _namespace(self, library: Library, verbose: bool) -> FunctionNamespace:
        def specialize(constants: Mapping[str, Any]) -> FunctionNamespace:
            check_names(constants, [library.source.code])
            return self._namespace(library.specialized(constants), verbose)

        with naming_errors(self.name):
            return FunctionNamespace(
                library.load(self.name, self._require_own_consent, verbose).functions(), specialize
            )


class CPUKernelBuilder(_OneDeviceBuilder):
    """Builds C++ for this CPU. `load()` returns its `extern "C"` functions, which take tensors."""

    _BACKEND = Cpu()


class CUDAKernelBuilder(_OneDeviceBuilder):
    """Builds CUDA through NVRTC, with no toolkit. `load()` returns its `extern "C" __global__` kernels."""

    _BACKEND = Cuda()


class KernelBuilder(_HeaderFreeBuilder):
    """Builds one op for the CPU and for CUDA, from `cpu_sources()` and `cuda_sources()`.

    `fallback()` may return Python functions with the same names and positional arguments. `opforge report --check`
    calls `sample(ops)` once for each device, with that device as torch's default.
    """

    def cpu_sources(self) -> Sequence[str | Path]:
        """The C++ files. Relative paths resolve against the subclass's own package."""
        return []

    def cuda_sources(self) -> Sequence[str | Path]:
        """The CUDA files. Relative paths resolve against the subclass's own package."""
        return []

    def sources(self) -> Sequence[str | Path]:
        return [*declared_paths(self, "cpu_sources"), *declared_paths(self, "cuda_sources")]

    def load(self, verbose: bool = False) -> Any:
        """Returns functions that follow their tensors' device. Each device is built at the first call there."""
        return self._following(loading.policy(self._has_fallback()), verbose)

    def _library_for(self, backend: str) -> Library | None:
        return self._read(next(each for each in (Cpu(), Cuda()) if backend == each.NAME))

    def devices(self) -> list[str]:
        """The types of device that this machine has, and that the op has a source for."""
        return [device for device, backend in BACKENDS.items() if self._sources_for(backend) and backend.is_present()]

    def _sources_for(self, backend: Backend) -> Sequence[Path | SourceText]:
        return declared_paths(self, f"{backend.NAME}_sources")

    def _read(self, backend: Backend) -> Library | None:
        sources = self._sources_for(backend)
        return Library.read(self, backend, sources) if sources else None

    def _read_all(self) -> dict[str, Library | BuildError]:
        """For each type of device that has sources: their library, or the reason why they cannot be read."""
        libraries: dict[str, Library | BuildError] = {}
        for device, backend in BACKENDS.items():
            try:
                if library := self._read(backend):
                    libraries[device] = library
            except BuildError as error:
                libraries[device] = error
        if not libraries:
            raise IncompatibleError("it has no sources", "Define cpu_sources() or cuda_sources().", op=self.name)
        return libraries

    def _require_devices(self) -> list[str]:
        if not (devices := self.devices()):
            raise IncompatibleError("it has no CPU source, and torch sees no CUDA device", "Give it a CPU source.")
        return devices

    def _readiness(self) -> Readiness:
        libraries = (self._read(BACKENDS[device]) for device in self._require_devices())
        least_ready_first: list[Readiness] = ["buildable", "cached", "prebuilt"]
        return min((each.readiness() for each in libraries if each), key=least_ready_first.index)

    def _declared_inputs(self) -> Hashable:
        return None  # Each attempt names the text that `load()` has read, which the files may no longer hold.

    def _load_native(self, verbose: bool) -> Any:
        functions = self._following(loading.policy(has_fallback=False), verbose)
        for device in self._require_devices():
            functions.backend(device)
        return functions

    def _following(self, policy: loading.Policy, verbose: bool) -> FollowingFunctions:
        def attempt(load: Callable[[], Any], part: Hashable) -> Any:
            if isinstance(loaded := self._attempt(policy, load, part), FallingBack):
                loaded.warn()
                return None
            return loaded

        def load(library: Library, gpu: int | None) -> ExportedFunctions:
            return library.load(f"{self.name}_{library.backend.NAME}", self._require_own_consent, verbose, gpu)

        return FollowingFunctions(Origin(self, attempt, load), self._read_all(), {})


def libraries_of(builder: OpBuilder) -> dict[str, Library]:
    """A header-free op's library for each backend that it has sources for. An op of another kind has none."""
    if not isinstance(builder, _HeaderFreeBuilder):
        return {}
    return {name: library for name in ("cpu", "cuda") if (library := builder._library_for(name))}  # noqa: SLF001
