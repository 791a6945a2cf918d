"""Builds sources that include torch's headers, through ninja and the cache."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import torch_build
from ..cache import entries as cache
from ..errors import CompileError, IncompatibleError, LoadError
from ..sources import scan_includes
from ..toolchains import architectures, cpu_isa, nvcc
from ..toolchains import host as host_compiler
from ..toolchains.diagnostics import addressing_the_author
from ..toolchains.ninja import Command, find_ninja, run_ninja
from . import loader as extension_loader

if TYPE_CHECKING:
    from ..builder import OpBuilder, Readiness

_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".mm")
_NEEDS_PYTHON = re.compile(r"Python\.h|pybind11/.*|torch/(extension|python)\.h")
_NAMES_AN_ARCHITECTURE = re.compile(r"--?(gencode|generate-code|arch|gpu-architecture)\b")
_OUTPUT = "extension.so"

_loaded: dict[str, tuple[Any, dict[str, str]]] = {}


class Extension(cache.Recipe):
    """A builder's declarations, read once."""

    def __init__(self, builder: "OpBuilder") -> None:
        super().__init__(builder.name, f"{platform.machine()}-torch")
        self.installed_name = builder.absolute_name()
        self.module_name = re.sub(r"\W|^(?=\d)", "_", builder.name, flags=re.ASCII)
        self.sources = builder._paths("sources")
        self.include_paths = builder._paths("include_paths")
        if not self.sources:
            raise IncompatibleError("sources() is empty", "List at least one file.")
        if odd := next((source for source in self.sources if source.suffix not in _SUFFIXES), None):
            raise IncompatibleError(f"{odd} is not a source file", f"List only {', '.join(_SUFFIXES)} files.")
        self.has_cuda_sources = any(source.suffix == ".cu" for source in self.sources)
        self.uses_cuda = self.has_cuda_sources or builder._wants_cuda()
        if self.uses_cuda and torch_build.import_torch().version.cuda is None:
            raise IncompatibleError("it has CUDA sources, but this torch has no CUDA", "Install a CUDA build of torch.")
        self.cxx_flags = torch_build.with_standard(["-O2", *builder._flags("cxx_args")])
        self.nvcc_flags = self._nvcc_flags(builder) if self.has_cuda_sources else []
        libraries = [f"-l{library}" for library in builder._flags("libraries_args")]
        self.link_flags = [*builder._flags("extra_ldflags"), *libraries]
        # Reading is put off, because an installed extension may have come without its sources.
        self.scan = functools.cache(lambda: scan_includes(self.sources, self.include_paths))

    def load(self, require_consent: Callable[[], None], verbose: bool) -> Any:
        for kind, binary in self._ready_binaries():
            with contextlib.suppress(LoadError):
                return self._open(binary, installed=kind == "prebuilt")
        module, headers = _loaded.get(self.entry_name(), (None, {}))
        if module is not None and cache.headers_unchanged(headers):  # the cache was cleared under this process
            return module
        require_consent()
        return cache.build_and_load(self, self._open, verbose)

    def readiness(self) -> "Readiness":
        for kind, _ in self._ready_binaries():
            return kind
        self.check()
        host_compiler.require_working_compiler(torch_build.standard())
        return "buildable"

    def for_setuptools(self) -> Any:
        from torch.utils.cpp_extension import CppExtension, CUDAExtension

        def relative(path: Path) -> str:  # setuptools refuses absolute paths inside the project
            return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)

        targets = re.findall(r"\b(?:code=|arch=(?=sm))((?:sm|compute)_\w+)", " ".join(self.nvcc_flags))
        stamp = "_".join([self._stamp_prefix(), self.scan().digest[:16], *targets])
        marks = ["-include", str(Path(__file__).with_name("stamp.h")), f"-DOPFORGE_STAMP={stamp}"]
        return (CUDAExtension if self.uses_cuda else CppExtension)(
            name=self.installed_name,
            sources=[relative(source) for source in self.sources],
            depends=[relative(path) for path in self.scan().texts],
            include_dirs=[str(path) for path in self.include_paths],
            extra_compile_args={"cxx": [*self._usable_cxx_flags, *marks], "nvcc": [*self.nvcc_flags, *marks]},
            extra_link_args=[*self._openmp_flags(), *self.link_flags],
        )

    def inputs(self) -> Sequence[str]:
        return [self.scan().digest, self.op, str(len(self.sources)), *self._settings(), *self.nvcc_flags]

    def compiler_fingerprint(self) -> str | None:
        try:
            tools = [*host_compiler.find_compiler(), *([nvcc.find_nvcc()] if self.uses_cuda else [])]
        except IncompatibleError:
            return None
        return host_compiler.command_fingerprint(tools)

    def check(self) -> None:
        host_compiler.find_compiler()
        find_ninja()
        scan = self.scan()
        if any(map(_NEEDS_PYTHON.fullmatch, scan.elsewhere)):
            torch_build.require_python_headers()
        lacks_openmp = self._usable_cxx_flags != self.cxx_flags
        if lacks_openmp and "omp.h" in scan.elsewhere and not any("_OPENMP" in text for text in scan.texts.values()):
            raise IncompatibleError(
                "it includes omp.h, but the compiler has no OpenMP",
                "Install the compiler's OpenMP library, or set CXX to another compiler.",
            )
        if self.uses_cuda:
            nvcc.require_match(nvcc.find_nvcc(), torch_build.import_torch().version.cuda)
        if self.has_cuda_sources:
            nvcc.require_plain_paths([*self.sources, *self.include_paths, *torch_build.include_folders()])

    def build(self, folder: Path) -> cache.Built:
        cuda_includes, cuda_libraries = nvcc.folders(nvcc.find_nvcc()) if self.uses_cuda else ([], [])
        shared = [f"-DTORCH_EXTENSION_NAME={self.module_name}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
        shared += [f"-I{path}" for path in self.include_paths]
        # System folders stay out of the lists of headers that were read; the key has torch's version instead.
        for path in (*map(str, torch_build.include_folders()), *cuda_includes):
            shared += ["-isystem", path] if path != "/usr/include" else []
        compiles = [self._compile(source, f"{index}.o", shared) for index, source in enumerate(self.sources)]
        objects = [command.output for command in compiles]
        link = [*host_compiler.find_compiler(), *objects, "-shared", *self._openmp_flags(), *self.link_flags]
        link += torch_build.link_flags(self.uses_cuda)
        if self.uses_cuda:
            runtimes = [str(file) for path in cuda_libraries for file in sorted(Path(path).glob("libcudart.so*"))]
            link += [word for path in cuda_libraries for word in (f"-L{path}", "-Xlinker", f"-rpath={path}")]
            link += runtimes[:1] or ["-lcudart"]
        commands = [*compiles, Command([*link, "-o", _OUTPUT], _OUTPUT, objects)]
        with addressing_the_author(self.op, folder / cache.LOG):
            run_ninja(commands, folder)

        if scan_includes(self.sources, self.include_paths).digest != self.scan().digest:
            raise CompileError("a source changed while it was being compiled", "Load the op again.")
        if not (folder / _OUTPUT).is_file():
            raise IncompatibleError(f"{link[0]} wrote no library", "Set CXX to a C++ compiler, or unset it.")
        read = {path for listing in folder.glob("*.d") for path in _dependencies(listing)}
        for name in objects:
            (folder / name).unlink(missing_ok=True)
        text = "\n".join(shlex.join(command.arguments) for command in commands)
        return cache.Built(folder / _OUTPUT, text, sorted(read - self.scan().texts.keys()))

    def _compile(self, source: Path, output: str, shared: list[str]) -> Command:
        compiler = host_compiler.find_compiler()
        if source.suffix == ".cu":
            chosen = any(flag.startswith(("-ccbin", "--compiler-bindir")) for flag in self.nvcc_flags)
            host = ["-ccbin", compiler[0]] if len(compiler) == 1 and not chosen else []
            start = [nvcc.find_nvcc(), *host, "-Xcompiler", "-fPIC", *self.nvcc_flags]
        elif source.suffix == ".c":
            start = [*compiler, "-x", "c", "-fPIC", *self._usable_cxx_flags[1:]]  # all but the C++ standard
        else:
            start = [*compiler, "-fPIC", *self._usable_cxx_flags]
        return Command([*start, *shared, "-MMD", "-MF", f"{output}.d", "-c", str(source), "-o", output], output)

    @staticmethod
    def _nvcc_flags(builder: "OpBuilder") -> list[str]:
        from .builders import architecture_flags

        flags = torch_build.with_standard([*torch_build.NVCC_FLAGS, *builder._flags("nvcc_args")])
        return flags if any(map(_NAMES_AN_ARCHITECTURE.match, flags)) else flags + architecture_flags(builder)

    @functools.cached_property
    def _usable_cxx_flags(self) -> list[str]:
        """Without OpenMP the op runs on one thread, which beats not building."""
        probe = "#include <omp.h>\nint main() { return omp_get_max_threads(); }\n"
        if "-fopenmp" in self.cxx_flags and host_compiler.why_probe_fails(probe, ["-fopenmp"]):
            return [flag for flag in self.cxx_flags if flag != "-fopenmp"]
        return self.cxx_flags

    def _openmp_flags(self) -> list[str]:
        return ["-fopenmp"] if "-fopenmp" in self._usable_cxx_flags else []

    def _settings(self) -> list[str]:
        """Everything but the sources and nvcc's flags."""
        settings = [*torch_build.abi(), *self.cxx_flags, "link", *self.link_flags, f"cuda={self.uses_cuda}"]
        if any(re.search(r"=native\b", flag) for flag in (*self.cxx_flags, *self.nvcc_flags)):
            # Such a binary runs only on hardware like this machine's.
            settings += sorted(cpu_isa.cpu_features())
            settings += map(str, architectures.present_capabilities() if self.has_cuda_sources else ())
        return settings

    def _stamp_prefix(self) -> str:
        # Folders and GPUs differ between the machine that builds a wheel and the one that runs it.
        words = (*self._settings(), *self.nvcc_flags)
        portable = [word for word in words if "/" not in word and not _NAMES_AN_ARCHITECTURE.match(word)]
        return "opforge_stamp_" + hashlib.sha256(repr(portable).encode()).hexdigest()[:16]

    def _ready_binaries(self) -> Iterator[tuple["Readiness", Path]]:
        if (installed := extension_loader.find_installed(self.installed_name)) and self._fits(installed):
            yield "prebuilt", installed
        if cached := cache.find_cached(self):
            yield "cached", cached

    def _fits(self, installed: Path) -> bool:
        stamp = extension_loader.read_stamp(installed, self._stamp_prefix())
        if stamp is None:
            return False
        targets = re.findall(r"(?:sm|compute)_\d+[af]?", stamp)
        if targets and architectures.unserved(targets):
            return False
        return not all(map(Path.exists, self.sources)) or self.scan().digest[:16] in stamp

    def _open(self, binary: Path, installed: bool = False) -> Any:
        texts = list(self.scan().texts.values()) if all(map(Path.exists, self.sources)) else []
        if installed:
            return extension_loader.open_extension(binary, self.module_name, texts, self.installed_name)
        module = extension_loader.open_extension(binary, self.module_name, texts)
        with contextlib.suppress(OSError):
            _loaded[self.entry_name()] = module, json.loads(binary.with_name(cache.MANIFEST).read_text())["headers"]
        return module


def _dependencies(listing: Path) -> Iterator[Path]:
    """Reads a compiler's make rule."""
    rule = listing.read_text(errors="surrogateescape").replace("\\\n", " ").partition(":")[2]
    for word in re.findall(r"(?:\\[ #]|\S)+", rule):
        path = Path(re.sub(r"\\([ #:])", r"\1", word).replace("$$", "$"))
        if path.is_absolute() and path.is_file():
            yield path.resolve()
