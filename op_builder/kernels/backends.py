"""All that differs between building a user's kernels for the CPU and for CUDA."""

import ctypes
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from ..declarations import logger
from ..sources import without_comments
from ..toolchains import architectures
from ..toolchains.base import Toolchain, Unit
from ..toolchains.host import HostToolchain, find_kernel_compiler, open_library
from ..torch_build import import_torch
from .functions import CpuFunction, CudaKernel, Function, current_gpu


class Backend(ABC):
    NAME: ClassVar[str]
    FLAG_METHODS: ClassVar[tuple[str, ...]]
    """The methods of a builder that declare this backend's flags."""
    FUNCTION: ClassVar[type[Function]]
    EXPORT: ClassVar[str]
    """The words with which an exported function starts."""

    @abstractmethod
    def toolchain(self, gpu: int | None) -> Toolchain: ...

    @abstractmethod
    def open(self, binary: Path, gpu: int | None) -> Any: ...

    def is_present(self) -> bool:
        return True

    def default_gpu(self) -> int | None:
        """The GPU that `load()` builds for."""
        return None

    def is_visible(self, binary: Any, name: str) -> bool:
        return True

    def advise(self, unit: Unit) -> None:  # noqa: B027
        """Warns the author before a build that will not do what the source seems to ask."""


class Cpu(Backend):
    NAME = "cpu"
    FLAG_METHODS = ("cxx_args", "extra_ldflags")
    FUNCTION = CpuFunction
    EXPORT = 'extern "C"'

    def toolchain(self, gpu: int | None) -> Toolchain:
        return HostToolchain()

    def open(self, binary: Path, gpu: int | None) -> Any:
        library = open_library(binary)
        if hasattr(library, "opforge_threads"):
            import_torch()
            from ... import torch_private

            ctypes.c_void_p.in_dll(library, "opforge_threads").value = torch_private.parallel_for().value
        return library

    def is_visible(self, binary: Any, name: str) -> bool:
        return hasattr(binary, name)

    def advise(self, unit: Unit) -> None:
        has_openmp = any(re.fullmatch(r"-fopenmp(=.*)?", flag) for flag in (*find_kernel_compiler(), *unit.flags))
        if not has_openmp and re.search(r"#\s*pragma\s+omp\s+parallel", without_comments(unit.source)):
            logger.warning(
                'opforge: %s has `#pragma omp parallel`, but will run on one thread. Add "-fopenmp" to cxx_args(), '
                "or use opforge::parallel_for.",
                unit.op,
            )


class Cuda(Backend):
    NAME = "cuda"
    FLAG_METHODS = ("nvcc_args",)
    FUNCTION: ClassVar[type[Function]] = CudaKernel
    EXPORT = 'extern "C" __global__'

    def toolchain(self, gpu: int | None) -> Toolchain:
        toolchain: Toolchain = _runtime().toolchain_for(import_torch().device("cuda", gpu))
        return toolchain

    def open(self, binary: Path, gpu: int | None) -> Any:
        return _runtime().CudaModule(binary, import_torch().device("cuda", gpu))

    def is_present(self) -> bool:
        return bool(architectures.present_capabilities())

    def default_gpu(self) -> int:
        return current_gpu()


def _runtime() -> Any:
    import_torch()
    from ..toolchains import cuda_module  # This module imports torch, so it cannot be imported at the top.

    return cuda_module


BACKENDS: dict[str, Backend] = {"cpu": Cpu(), "cuda": Cuda()}
"""The backend that serves the tensors of each type of device."""
