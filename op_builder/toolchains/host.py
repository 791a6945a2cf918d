"""The host's C++ compiler."""

import ctypes
import functools
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from ...system import HERE
from .. import switches
from ..cache import dependencies
from ..cache.entries import Built
from ..errors import CompileError, IncompatibleError, LoadError
from ..sources import included_names
from . import cpu_isa, zig
from .base import Toolchain
from .fingerprint import command_fingerprint
from .ninja import Command, find_ninja, run_ninja

_PROBE_SECONDS = 20
_ROOM_FOR_FENV_T = 256


def find_kernel_compiler() -> list[str]:
    """The command that starts the compiler of header-free kernels. A CXX that is set is the only one tried."""
    if command := _named_compiler() or _system_compiler():
        return command
    if program := zig.find_zig():
        return [program, "clang"]
    raise IncompatibleError(
        "no C++ compiler was found",
        'Run `pip install "opforge[compiler]"`, which brings one as the package ziglang, or set CXX.',
    )


def find_compiler() -> list[str]:
    """The command that starts the compiler of extensions.

    zig will not do, since its C++ library is not the one that torch was built with.
    """
    require_extensions()
    if command := _named_compiler() or _system_compiler():
        return command
    raise IncompatibleError(
        "no C++ compiler was found (c++, g++ and clang++ are not on PATH)",
        f"A torch extension needs the system's: install it ({HERE.HOW_TO_GET_A_COMPILER}), or set CXX.",
    )


def require_extensions() -> None:
    if not HERE.BUILDS_EXTENSIONS:
        raise IncompatibleError(
            "opforge does not build torch extensions on Windows",
            "Write it as a header-free kernel (CPUKernelBuilder, CUDAKernelBuilder), or run under WSL.",
        )


def has_own_compiler() -> bool:
    """Whether kernels are built without the package ziglang."""
    return bool(switches.text("CXX") or _system_compiler())


def _system_compiler() -> list[str] | None:
    found = next(filter(None, map(shutil.which, HERE.compiler_names())), None)
    return [os.path.abspath(found)] if found else None


def _named_compiler() -> list[str] | None:
    if (named := switches.text("CXX")) is None:
        return None
    try:
        program, *arguments = [named] if shutil.which(named) else HERE.split_command(named)
    except ValueError:
        program, arguments = named, []
    if Path(program).stem.lower() in ("cl", "clang-cl"):
        raise IncompatibleError(f"CXX={named!r} takes MSVC's flags, and ours are GCC's", "Unset CXX.")
    if found := shutil.which(program):
        return [os.path.abspath(found), *arguments]
    # CXX names a missing launcher, such as ccache, before a compiler that is there.
    if arguments and shutil.which(arguments[0]):
        raise IncompatibleError(
            f"CXX={named!r} starts with {program}, which is not installed",
            f"Install {program}, or set CXX={HERE.join_command(arguments)!r}.",
        )
    raise IncompatibleError(f"CXX={named!r} is not a program", "Set CXX to a C++ compiler, or unset it.")


def why_probe_fails(source: str, flags: Sequence[str]) -> str | None:
    """Compiles and links a few lines in a temporary folder, and returns what went wrong."""
    arguments = [*find_compiler(), "probe.cpp", *flags, "-o", "probe"]
    return _why_it_fails(functools.partial(_build_probe, arguments, source))


def _build_probe(arguments: Sequence[str], source: str, folder: Path) -> Path:
    (folder / "probe.cpp").write_text(source)
    run_ninja([Command(arguments, "probe")], folder, min(_PROBE_SECONDS, switches.build_timeout()))
    return folder / "probe"


def _why_it_fails(build: Callable[[Path], Path]) -> str | None:
    try:
        with tempfile.TemporaryDirectory(prefix="opforge-probe-") as name:
            return None if build(Path(name)).exists() else "it wrote nothing"
    except CompileError as error:
        return error.cause
    except OSError as error:
        return f"no temporary folder can be written ({error})"


def why_function_is_missing(name: str, libraries: Sequence[str], folders: Sequence[str]) -> str | None:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, flags=re.ASCII):
        raise ValueError(f"{name!r} is not the name of a C function. Use letters, digits and underscores.")
    source = f'extern "C" char {name}();\nint main() {{ return {name}(); }}\n'
    flags = ["-fno-builtin", *(f"-L{os.path.abspath(folder)}" for folder in folders)]
    flags += [f"-l{library}" for library in libraries]
    try:
        return why_probe_fails(source, flags)
    except IncompatibleError as error:
        return error.cause


def require_working_compiler(command: Sequence[str], standard: int) -> None:
    """Tries the compiler out, since it can be present and still lack its back end, its headers or the standard."""
    _require_working(tuple(command), command_fingerprint(command), standard)


@functools.cache
def _require_working(command: tuple[str, ...], fingerprint: str, standard: int) -> None:
    source, flags = "#include <cstddef>\nint probe;\n", [f"-std=c++{standard}", "-shared", "-fPIC"]

    def build(folder: Path) -> Path:
        if zig.is_zig(command):
            return zig.compile_library(command[0], source, flags, folder).binary
        return _build_probe([*command, "probe.cpp", *flags, "-o", "probe"], source, folder)

    if failure := _why_it_fails(build):
        raise IncompatibleError(
            f"{HERE.join_command(command)} cannot build a C++{standard} library ({failure})",
            "Repair it, or set CXX to another compiler.",
        )


def open_library(binary: Path, kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """Maps the library, and leaves the floating-point settings as they were.

    A library that was linked with -ffast-math, or needs one that was, turns subnormals off as it is mapped. That
    would change the results of this thread, and of every thread that it starts later.
    """
    process, settings = HERE.c_library(), ctypes.create_string_buffer(_ROOM_FOR_FENV_T)
    process.fegetenv(settings)
    try:
        return kind(str(binary))
    except OSError as error:
        if "symbol" in str(error):
            remedy = "Add the source or the library that defines the symbol."
        else:
            remedy = "Check that CXX builds for this machine, and that OPFORGE_CACHE_DIR is not mounted noexec."
        raise LoadError(f"the system refused the library ({error})", remedy) from error
    finally:
        process.fesetenv(settings)


class HostToolchain(Toolchain):
    """Builds a shared library with a C interface, for a named instruction set."""

    BACKEND = "cpu"
    # At -O2, GCC vectorizes no loop of unknown length or stride. Nor does it vectorize one that chooses between two
    # results, while it must assume that computing the other could trap.
    FLAGS_FOR_USERS_CODE = ("-Werror=return-type", "-O3", "-fno-trapping-math", "-fopenmp-simd")

    def __init__(self, isas: Sequence[str] | None = None) -> None:
        self._isas = isas

    def targets(self) -> Sequence[str]:
        return [f"{platform.machine()}-{isa}" for isa in self._isas or cpu_isa.usable_isas()]

    def flags(self, target: str) -> list[str]:
        return [
            "-fno-fast-math",  # CXX may hold -ffast-math, which would remove every test for NaN.
            *("-std=c++17", "-O2", "-fPIC", "-shared", "-fno-math-errno", "-Wno-psabi"),
            # Without fused multiply-adds, every instruction set gives the same bits, in a body and in a tail. The
            # kernels wait on memory anyway.
            "-ffp-contract=off",
            *cpu_isa.isa_flags(target.rpartition("-")[2]),
        ]

    @functools.cached_property
    def _fingerprint(self) -> str | None:
        try:
            return command_fingerprint(find_kernel_compiler())
        except IncompatibleError:
            return None

    def fingerprint(self) -> str | None:
        return self._fingerprint

    def check(self) -> None:
        find_kernel_compiler()
        find_ninja()

    def probe(self) -> None:
        require_working_compiler(find_kernel_compiler(), 17)

    def outside_files(self, source: str, flags: Sequence[str]) -> Collection[str]:
        return dependencies.candidates(included_names(source), [*find_kernel_compiler()[1:], *flags])

    def compile(self, source: str, flags: Sequence[str], folder: Path) -> Built:
        compiler = find_kernel_compiler()
        if zig.is_zig(compiler):
            return zig.compile_library(compiler[0], source, [*compiler[2:], *flags], folder)
        (folder / "unit.cpp").write_text(source, encoding="utf-8")
        output = f"unit{HERE.LIBRARY_SUFFIX}"
        arguments = [*compiler, "unit.cpp", *flags, "-MMD", "-MF", "unit.d", "-o", output]
        run_ninja([Command(arguments, output, ["unit.cpp"])], folder)
        if not (folder / output).is_file():
            raise IncompatibleError(f"{arguments[0]} wrote no library", "Set CXX to a C++ compiler, or unset it.")
        return Built(folder / output, HERE.join_command(arguments), dependencies.listed_by_compiler(folder))
