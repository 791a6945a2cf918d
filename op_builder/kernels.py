"""Bases for kernels that include no torch header, and so build in a fraction of a second."""

import functools
import re
from abc import abstractmethod
from collections.abc import Callable, Hashable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

from .builder import OpBuilder, Readiness
from .cache.entries import load_once
from .declarations import logger
from .errors import IncompatibleError, LoadError
from .kernel_calls import CpuFunction, CudaKernel
from .prototypes import DescribedSource, Prototype
from .sources import inline_includes, without_comments
from .toolchains.base import Toolchain, Unit
from .toolchains.host import HostToolchain, find_compiler, open_library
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

    def _units_to_prebuild(self, toolchain: Toolchain, target: str) -> list[Unit]:
        return [self._unit(toolchain, target)] if toolchain.BACKEND == self._BACKEND else []

    def _source(self) -> DescribedSource:
        folders = self._paths("include_paths")
        text = "\n".join(inline_includes(source, folders) for source in self._paths("sources"))
        return DescribedSource(text + "\n", only_kernels=self._BACKEND == "cuda")

    def _unit(self, toolchain: Toolchain, target: str | None = None, source: DescribedSource | None = None) -> Unit:
        flags = [flag for declared_by in self._FLAGS for flag in self._flags(declared_by)]
        flags += [f"-l{library}" for library in self._flags("libraries_args")]
        for flag in flags:
            if flag.startswith(("-I", "-include", "--include-path", "--pre-include")):
                raise IncompatibleError(f"the cache cannot see headers behind {flag!r}", "Use include_paths().")
            if flag.endswith("=native"):
                raise IncompatibleError(f"the cache cannot tell what {flag} means", "Drop it: the level is set.")
        return Unit(self.name, (source or self._source()).text, toolchain, target, flags, users_code=True)

    def _obtain(
        self,
        source: DescribedSource,
        toolchain: Toolchain,
        load: Callable[[Path], Any],
        verbose: bool,
        device: int | None = None,
    ) -> tuple[Any, list[Prototype]]:
        """What `load` makes of the binary, and the functions that were compiled into it."""
        unit = self._unit(toolchain, source=source)

        def load_with_prototypes(binary: Path) -> tuple[Any, list[Prototype]]:
            try:
                return load(binary), source.prototypes_in(binary)
            except OSError as error:
                raise LoadError(f"{binary} cannot be read ({error.strerror})", "Load the op again.") from error

        return load_once(unit, load_with_prototypes, lambda: self._before_build(unit), verbose, device)

    def _before_build(self, unit: Unit) -> None:
        self._require_own_consent()

    def _declared_inputs(self) -> Hashable:
        return self._unit(self._home_toolchain()).entry_name()


class CPUKernelBuilder(_KernelBuilder):
    """C++ for this CPU's level. `load()` returns its `extern "C"` functions, which take tensors for pointers."""

    _BACKEND = "cpu"
    _FLAGS = ("cxx_args", "extra_ldflags")

    def _home_toolchain(self) -> Toolchain:
        return HostToolchain()

    def _load_native(self, verbose: bool) -> Any:
        library, prototypes = self._obtain(self._source(), self._home_toolchain(), open_library, verbose)
        visible = [each for each in prototypes if hasattr(library, each.name)]
        return _namespace({each.name: CpuFunction(each, library[each.name]) for each in visible}, "")

    def _before_build(self, unit: Unit) -> None:
        super()._before_build(unit)
        has_openmp = any(re.fullmatch(r"-fopenmp(=.*)?", flag) for flag in (*find_compiler(), *unit.flags))
        if not has_openmp and re.search(r"#\s*pragma\s+omp\s+parallel", without_comments(unit.source)):
            logger.warning(
                'opforge: %s has `#pragma omp parallel`, but will run on one thread. Add "-fopenmp" to cxx_args().',
                self.name,
            )


class CUDAKernelBuilder(_KernelBuilder):
    """CUDA through NVRTC, with no toolkit. `load()` returns its `extern "C" __global__` kernels."""

    _BACKEND = "cuda"
    _FLAGS = ("nvcc_args",)

    def _home_toolchain(self) -> Toolchain:
        toolchain: Toolchain = _runtime().toolchain_for(import_torch().device("cuda", _home_index()))
        return toolchain

    def _load_native(self, verbose: bool) -> Any:
        source = self._source()  # once, so that a GPU that is met later gets the same code

        @functools.cache
        def module_on(index: int) -> tuple[Any, list[Prototype]]:
            device = import_torch().device("cuda", index)
            with self._naming_errors():
                toolchain = _runtime().toolchain_for(device)
                return self._obtain(
                    source, toolchain, lambda binary: _runtime().CudaModule(binary, device), verbose, index
                )

        _, prototypes = module_on(_home_index())
        kernels = {each.name: CudaKernel(each, lambda index: module_on(index)[0]) for each in prototypes}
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
