"""The host's C++ compiler."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from .. import switches
from ..cache import dependencies
from ..cache.entries import Built
from ..errors import CompileError, IncompatibleError, LoadError
from ..sources import included_names
from . import cpu_isa
from .base import Toolchain
from .ninja import Command, find_ninja, run_ninja

_FINGERPRINT_BYTES = 2 << 20
_PROBE_SECONDS = 20
_ROOM_FOR_FENV_T = 256


def find_compiler() -> list[str]:
    """The command that starts the compiler. A CXX that is set is the only one tried."""
    named = switches.text("CXX")
    if named is None:
        if found := next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None):
            return [os.path.abspath(found)]
        raise IncompatibleError(
            "no C++ compiler was found (c++, g++ and clang++ are not on PATH)",
            "Install one (`apt install g++`, `xcode-select --install`), or set CXX.",
        )
    try:
        program, *arguments = [named] if shutil.which(named) else shlex.split(named)
    except ValueError:
        program, arguments = named, []
    if found := shutil.which(program):
        return [os.path.abspath(found), *arguments]
    if arguments and shutil.which(arguments[0]):  # a launcher, such as ccache, before a compiler that is there
        raise IncompatibleError(
            f"CXX={named!r} starts with {program}, which is not installed",
            f"Install {program}, or set CXX={shlex.join(arguments)!r}.",
        )
    raise IncompatibleError(f"CXX={named!r} is not a program", "Set CXX to a C++ compiler, or unset it.")


def command_fingerprint(command: Sequence[str]) -> str:
    """Digests the compiler's variables and its programs: not their dates, which differ between copies of an image."""
    digest = hashlib.sha256(repr(dependencies.environment()).encode())
    for word in command:
        if word.endswith("=native"):
            digest.update(repr(sorted(cpu_isa.cpu_features())).encode())
        program = shutil.which(word)
        if program is None or not os.access(program, os.R_OK):
            digest.update(os.fsencode(word))
            continue
        with open(program, "rb") as file:
            digest.update(b"%d " % os.fstat(file.fileno()).st_size + file.read(_FINGERPRINT_BYTES))
    return digest.hexdigest()[:24]


def why_probe_fails(source: str, flags: Sequence[str]) -> str | None:
    """Compiles and links a few lines in a temporary folder, and returns what went wrong."""
    arguments = [*find_compiler(), "probe.cpp", *flags, "-o", "probe"]
    try:
        with tempfile.TemporaryDirectory(prefix="opforge-probe-") as name:
            Path(name, "probe.cpp").write_text(source)
            run_ninja([Command(arguments, "probe")], Path(name), min(_PROBE_SECONDS, switches.build_timeout()))
            return None if Path(name, "probe").exists() else "it wrote nothing"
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


def require_working_compiler(standard: int) -> None:
    """A compiler can be present and still lack its back end, its headers or the standard."""
    command = find_compiler()
    _require_working(tuple(command), command_fingerprint(command), standard)


@functools.cache
def _require_working(command: tuple[str, ...], fingerprint: str, standard: int) -> None:
    if failure := why_probe_fails("#include <cstddef>\nint probe;\n", [f"-std=c++{standard}", "-shared", "-fPIC"]):
        raise IncompatibleError(
            f"{shlex.join(command)} cannot build a C++{standard} library ({failure})",
            "Repair it, or set CXX to another compiler.",
        )


def open_library(binary: Path, kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """Maps the library, and leaves the floating-point settings as they were.

    A library that was linked with -ffast-math, or needs one that was, turns subnormals off as it is mapped. That
    would change the results of this thread, and of every thread that it starts later.
    """
    process, settings = ctypes.CDLL(None), ctypes.create_string_buffer(_ROOM_FOR_FENV_T)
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
    FLAGS_FOR_USERS_CODE = ("-Werror=return-type",)

    def __init__(self, isas: Sequence[str] | None = None) -> None:
        self._isas = isas

    def targets(self) -> Sequence[str]:
        return [f"{platform.machine()}-{isa}" for isa in self._isas or cpu_isa.usable_isas()]

    def flags(self, target: str) -> list[str]:
        return [
            "-fno-fast-math",  # in case CXX holds the opposite, which would remove every test for NaN
            *("-std=c++17", "-O2", "-fPIC", "-shared", "-fno-math-errno", "-Wno-psabi"),
            # Without fused multiply-adds, every instruction set and every code path rounds alike.
            "-ffp-contract=off",
            *cpu_isa.isa_flags(target.rpartition("-")[2]),
        ]

    @functools.cached_property
    def _fingerprint(self) -> str | None:
        try:
            return command_fingerprint(find_compiler())
        except IncompatibleError:
            return None

    def fingerprint(self) -> str | None:
        return self._fingerprint

    def check(self) -> None:
        find_compiler()
        find_ninja()

    def probe(self) -> None:
        require_working_compiler(17)

    def outside_files(self, source: str, flags: Sequence[str]) -> Collection[str]:
        return dependencies.candidates(included_names(source), [*find_compiler()[1:], *flags])

    def compile(self, source: str, flags: Sequence[str], folder: Path) -> Built:
        (folder / "unit.cpp").write_text(source, encoding="utf-8")
        output = "unit.dylib" if sys.platform == "darwin" else "unit.so"
        arguments = [*find_compiler(), "unit.cpp", *flags, "-MMD", "-MF", "unit.d", "-o", output]
        run_ninja([Command(arguments, output, ["unit.cpp"])], folder)
        if not (folder / output).is_file():
            raise IncompatibleError(f"{arguments[0]} wrote no library", "Set CXX to a C++ compiler, or unset it.")
        return Built(folder / output, shlex.join(arguments), dependencies.listed_by_compiler(folder))
