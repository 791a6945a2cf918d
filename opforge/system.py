"""All that differs between Linux, macOS and Windows. `HERE` is this machine's system, and `System` itself is Linux."""

import contextlib
import ctypes
import functools
import glob
import mmap
import os
import platform
import re
import shlex
import signal
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}
"""For versions 2 and 1 of control groups: the files of the limit and the use, and memory.stat's lines of cache."""

_WIPE_ON_FORK = 18
"""Linux's MADV_WIPEONFORK, which Python does not name."""

_SignalAction = ctypes.c_uint64 * 32
"""It has room for any system's `struct sigaction`."""


class ZigTarget(NamedTuple):
    """The facts that op_builder/toolchains/zig.py needs about a platform."""

    flags: Sequence[str]
    headers: Sequence[str]
    """The folders of zig's copy of the C library's headers."""
    bare_link: Sequence[str]
    """zig's arguments for a link against the system's C library alone."""
    whole_link: Sequence[str]
    """The arguments that `zig c++` needs for a link with libraries of its own."""
    imports: Sequence[tuple[str, Sequence[str]]] = ()
    """Each DLL for which the bare link needs an import library, with its functions."""


class System:
    LIBRARY_SUFFIX: ClassVar[str] = ".so"
    ARM_FLAG: ClassVar[str] = "-march=armv8-a"
    PYTHON_LINK_FLAGS: ClassVar[tuple[str, ...]] = ()
    """These flags leave Python's symbols to the process that loads an extension."""
    HOW_TO_GET_A_COMPILER: ClassVar[str] = "`apt install g++`"
    SHARED_MEMORY: ClassVar[str | None] = "/dev/shm"
    BUILDS_EXTENSIONS: ClassVar[bool] = True
    LOCKS_OPEN_FILES: ClassVar[bool] = False
    """Whether a file that is in use cannot be deleted, and its folder not renamed."""

    def compiler_names(self) -> Sequence[str]:
        """The names of the compilers that are looked for on PATH, in order."""
        return ("c++", "g++", "clang++")

    def join_command(self, words: Sequence[str]) -> str:
        return shlex.join(words)

    def split_command(self, line: str) -> list[str]:
        return shlex.split(line)

    def become(self, command: list[str], environment: dict[str, str]) -> int:
        """Turns this process into the command, so that signals and the exit status are the command's own."""
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execve(command[0], command, environment)

    def c_library(self) -> ctypes.CDLL:
        return ctypes.CDLL(None)

    def c_library_version(self) -> str:
        """The C library's version, or an empty string where a binary does not depend on it."""
        return " ".join(platform.libc_ver())

    def torch_library(self, extension_file: str) -> ctypes.CDLL:
        """A library in which torch's C functions are found. A lookup also searches what the extension depends on."""
        return ctypes.CDLL(extension_file)

    def zig_target(self, processor: str, compiled: str, output: str) -> ZigTarget:
        mapped = Path("/proc/self/maps").read_text(errors="surrogateescape")
        libraries = sorted(set(re.findall(r"(/.*/lib[cm](?:-[\d.]+\.so|\.so\.\d+))$", mapped, re.MULTILINE)))
        family, minor = processor.removesuffix("_64"), 28  # glibc 2.28 is the oldest that torch runs on.
        return ZigTarget(
            ["-target", f"{processor}-linux-gnu", f"-D__GLIBC_MINOR__={minor}"],
            [f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any"],
            ["ld.lld", "-shared", "--eh-frame-hdr", "-z", "defs", "-o", output, compiled, "--as-needed", *libraries],
            ["-target", f"{processor}-linux-gnu.2.{minor}", "-Wl,-z,defs"],
        )

    def cpu_features(self) -> frozenset[str]:
        try:
            with open("/proc/cpuinfo") as lines:
                return frozenset(next(line for line in lines if re.match(r"(flags|Features)\s*:", line)).split())
        except (OSError, StopIteration):
            import cpuinfo  # This is the last resort, since it takes a second and starts processes.

            return frozenset(cpuinfo.get_cpu_info().get("flags", ()))

    def usable_cores(self) -> int:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def available_memory(self) -> tuple[int, str]:
        """The number of further bytes that this process may take, and the name of what sets that limit."""
        import psutil

        limits = [(room, "this container") for room in _room_in_cgroups()]
        return min([(psutil.virtual_memory().available, "the host"), *limits])

    def memory_to_pin(self, size: int) -> mmap.mmap:
        """Memory that forking a data loader does not copy. Huge pages are pinned several times faster."""
        with contextlib.suppress(OSError):  # Sandboxes and old kernels refuse the advice.
            private = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            private.madvise(_WIPE_ON_FORK)
            private.madvise(mmap.MADV_HUGEPAGE)
            return private
        return mmap.mmap(-1, size)

    def how_to_pin_more(self) -> str:
        if "microsoft" in platform.release().lower():
            return "WSL2 pins only a small part of the host's memory, however much is free. Use Linux itself"
        return "Free some memory, and check that `ulimit -l` is not lower"

    def is_writable_by_all(self, status: os.stat_result) -> bool:
        return bool(status.st_mode & stat.S_IWOTH)

    def belongs_to_another_user(self, status: os.stat_result) -> bool:
        return status.st_uid not in (0, os.getuid())

    def keep_signal_action(self, number: int) -> Callable[[], object]:
        """Returns a function that puts back what the C library does at this signal now, with all its flags."""
        action = _SignalAction()
        self._sigaction(number, None, action)
        return functools.partial(self._sigaction, number, action, None)

    @functools.cached_property
    def _sigaction(self) -> Any:
        return self.c_library().sigaction

    def after_fork(self, in_child: Callable[[], object]) -> None:
        os.register_at_fork(after_in_child=in_child)

    def shows_colour(self) -> bool:
        return os.environ.get("TERM") != "dumb"


def _room_in_cgroups() -> Iterator[int]:
    """Yields the bytes left to each control group of this process, counting the file cache, which can be given up."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers not in _CGROUP_FILES:
            continue
        limit, usage, cache = _CGROUP_FILES[controllers]
        # Inside a container the group's own folder may be mounted as the root.
        for folder in (_CGROUPS / controllers / each for each in (Path(path[1:]), *Path(path[1:]).parents)):
            if (folder / limit).exists() and (most := (folder / limit).read_text().strip()) != "max":
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int(most) - int((folder / usage).read_text()) + sum(int(counts.get(name, 0)) for name in cache)


class MacOS(System):
    LIBRARY_SUFFIX = ".dylib"
    # Plain ARMv8 would turn off the fp16, dot-product and atomic instructions that all Apple silicon has.
    ARM_FLAG = "-mcpu=apple-m1"
    PYTHON_LINK_FLAGS = ("-undefined", "dynamic_lookup")
    HOW_TO_GET_A_COMPILER = "`xcode-select --install`"
    SHARED_MEMORY = None

    def compiler_names(self) -> Sequence[str]:
        # Without Apple's tools, /usr/bin/c++ is there all the same, and only offers to install them.
        places = (
            "/Library/Developer/CommandLineTools/usr/bin",
            "/Applications/Xcode*.app",
            "/var/db/xcode_select_link",
        )
        has_tools = os.environ.get("DEVELOPER_DIR") or any(map(glob.glob, places))
        return super().compiler_names() if has_tools else ()

    def c_library_version(self) -> str:
        return ""

    def zig_target(self, processor: str, compiled: str, output: str) -> ZigTarget:
        named = ["-target", f"{processor}-macos.14.0"]
        link = ["cc", *named, "-shared", "-nostdlib", "-o", output, compiled]  # zig brings a description of libSystem.
        return ZigTarget(["-target", f"{processor}-apple-macosx14.0"], ["any-darwin-any"], link, named)


class Windows(System):
    LIBRARY_SUFFIX = ".dll"
    SHARED_MEMORY = None
    BUILDS_EXTENSIONS = False
    LOCKS_OPEN_FILES = True

    _MATH = """
        acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fdim floor fma fmax
        fmin fmod lgamma llrint llround log log10 log1p log2 lrint lround nearbyint nextafter pow remainder rint round
        sin sinh sqrt tan tanh tgamma trunc
    """
    _OTHER_FUNCTIONS = "abort calloc free frexp ldexp malloc memcmp memcpy memmove memset strlen"
    # The keys are the numbers that IsProcessorFeaturePresent takes. Every desktop and server CPU has each group whole.
    _FEATURES: ClassVar = {40: "avx2 fma f16c", 41: "avx512f avx512bw avx512dq avx512vl"}

    def compiler_names(self) -> Sequence[str]:
        # Windows always uses zig: MSVC lacks the vector extension, and MinGW's GCC does not align its stack for AVX.
        return ()

    def join_command(self, words: Sequence[str]) -> str:
        return subprocess.list2cmdline(words)

    def split_command(self, line: str) -> list[str]:
        return shlex.split(line.replace("\\", "/").replace("'", r"\'"))

    def become(self, command: list[str], environment: dict[str, str]) -> int:
        """Windows has no exec. Its console gives Ctrl-C to the command as well, so this process only waits."""
        with subprocess.Popen(command, env=environment) as child:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            return child.wait()

    def c_library(self) -> ctypes.CDLL:
        return ctypes.CDLL("ucrtbase")

    def c_library_version(self) -> str:
        return ""

    def torch_library(self, extension_file: str) -> ctypes.CDLL:
        return ctypes.CDLL(str(Path(extension_file).with_name("lib") / "torch_cpu.dll"))

    def zig_target(self, processor: str, compiled: str, output: str) -> ZigTarget:
        math = [name + size for name in self._MATH.split() for size in ("", "f")]
        named = ["-target", f"{processor}-windows-gnu"]
        return ZigTarget(
            [*named, "-D__MSVCRT_VERSION__=0xE00", "-D_WIN32_WINNT=0x0a00", "-D__CRT__NO_INLINE"],
            ["any-windows-any"],
            ["lld-link", "-lldmingw", "-dll", "-noentry", "-export-all-symbols", "-Brepro", f"-out:{output}", compiled],
            [*named, "-Wl,--export-all-symbols"],
            # A function with a large frame calls the last of these, to touch each page of it.
            [("ucrtbase", [*math, *self._OTHER_FUNCTIONS.split()]), ("ntdll", ["___chkstk_ms == __chkstk"])],
        )

    def cpu_features(self) -> frozenset[str]:
        is_present: Any = ctypes.CDLL("kernel32").IsProcessorFeaturePresent
        return frozenset(" ".join(names for code, names in self._FEATURES.items() if is_present(code)).split())

    def memory_to_pin(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size)

    def how_to_pin_more(self) -> str:
        return "Windows pins about half of the host's memory, however much is free. Add memory"

    def is_writable_by_all(self, status: os.stat_result) -> bool:
        return False  # The mode bits call every folder writable, since access lists decide here.

    def belongs_to_another_user(self, status: os.stat_result) -> bool:
        return False

    def keep_signal_action(self, number: int) -> Callable[[], object]:
        """Windows has no sigaction, and faulthandler cannot be chained to a signal there."""
        return int

    def after_fork(self, in_child: Callable[[], object]) -> None:
        """Does nothing, because Windows has no fork."""

    def shows_colour(self) -> bool:
        # Windows Terminal sets this variable. The older console would print the codes.
        return "WT_SESSION" in os.environ


HERE = {"darwin": MacOS, "win32": Windows}.get(sys.platform, System)()
