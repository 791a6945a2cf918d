"""Bases for kernels that include no torch header, and so build in a fraction of a second."""

import functools
from abc import abstractmethod
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any, ClassVar

from .builder import OpBuilder, Readiness
from .cache.entries import load_once
from .errors import IncompatibleError, LoadError
from .kernel_calls import CpuFunction, CudaKernel, find_prototypes
from .sources import inline_includes
from .toolchains.base import Toolchain, Unit
from .toolchains.host import HostToolchain, open_library
from .torch_build import import_torch


class _KernelBuilder(OpBuilder):
    """All the sources and their headers are compiled as one text."""

    _BACKEND: ClassVar[str]
    _FLAGS: ClassVar[tuple[str, ...]]

    def builder(self) -> Any:
        raise TypeError(f"{self.name} is not a torch extension. Build it ahead of time with `opforge build`.")

    @abstractmethod
    def _home_toolchain(self) -> Toolchain: ...

    def _readiness(self) -> Readiness:
        unit = self._unit(self._home_toolchain())
        for kind, _ in unit.ready_binaries():
            return kind
        unit.toolchain.probe()
        return "buildable"

    def _unit_to_prebuild(self, toolchain: Toolchain, target: str) -> Unit | None:
        return self._unit(toolchain, target) if toolchain.BACKEND == self._BACKEND else None

    def _unit(self, toolchain: Toolchain, target: str | None = None) -> Unit:
        flags = [flag for declared_by in self._FLAGS for flag in self._flags(declared_by)]
        flags += [f"-l{library}" for library in self._flags("libraries_args")]
        for flag in flags:
            if flag.startswith(("-I", "-include", "--include-path", "--pre-include")):
                raise IncompatibleError(f"the cache cannot see headers behind {flag!r}", "Use include_paths().")
            if flag.endswith("=native"):
                raise IncompatibleError(f"the cache cannot tell what {flag} means", "Drop it: the level is set.")
        folders = self._paths("include_paths")
        text = "\n".join(inline_includes(source, folders) for source in self._paths("sources"))
        return Unit(self.name, text + "\n", toolchain, target, flags, users_code=True)

    def _declared_inputs(self) -> Hashable:
        return self._unit(self._home_toolchain()).entry_name()


class CPUKernelBuilder(_KernelBuilder):
    """C++ for this CPU's level. `load()` returns its `extern "C"` functions, which take tensors for pointers."""

    _BACKEND = "cpu"
    _FLAGS = ("cxx_args", "extra_ldflags")

    def _home_toolchain(self) -> Toolchain:
        return HostToolchain()

    def _load_native(self, verbose: bool) -> Any:
        unit = self._unit(self._home_toolchain())
        library = load_once(unit, open_library, self._require_own_consent, verbose)
        prototypes = [each for each in find_prototypes(unit.source) if hasattr(library, each.name)]
        return _namespace({each.name: CpuFunction(each, library[each.name]) for each in prototypes}, "")


class CUDAKernelBuilder(_KernelBuilder):
    """CUDA through NVRTC, with no toolkit. `load()` returns its `extern "C" __global__` kernels."""

    _BACKEND = "cuda"
    _FLAGS = ("nvcc_args",)

    def _home_toolchain(self) -> Toolchain:
        toolchain: Toolchain = _runtime().toolchain_for(import_torch().device("cuda", _home_index()))
        return toolchain

    def _load_native(self, verbose: bool) -> Any:
        @functools.cache
        def module_on(index: int) -> Any:
            device = import_torch().device("cuda", index)
            with self._naming_errors():
                unit = self._unit(_runtime().toolchain_for(device))
                return load_once(
                    unit,
                    lambda binary: _runtime().CudaModule(binary, device),
                    self._require_own_consent,
                    verbose,
                    index,
                )

        module_on(_home_index())
        prototypes = find_prototypes(self._unit(self._home_toolchain()).source)
        kernels = {each.name: CudaKernel(each, module_on) for each in prototypes if each.is_kernel}
        return _namespace(kernels, "__global__ ")


def _namespace(functions: dict[str, Any], qualifier: str) -> SimpleNamespace:
    if not functions:
        raise LoadError(
            "its sources export no function", f'Define each one as `extern "C" {qualifier}void name(...) {{`.'
        )
    return SimpleNamespace(**functions)


def _home_index() -> int:
    cuda = import_torch().cuda
    return int(cuda.current_device()) if cuda.is_initialized() else 0


def _runtime() -> Any:
    import_torch()
    from .toolchains import cuda_module  # not at the top, since it imports torch

    return cuda_module
