"""Builds a GPU's kernels for the host, and runs them on fibres.cpp. The Metal and CUDA stand-ins share it."""

import ctypes
import functools
import hashlib
import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from array import array
from pathlib import Path

from opforge.op_builder.cache.folder import cache_root

MOST_THREADS_IN_A_GROUP = 1024
HOOKS = ["-fsanitize-coverage=func,trace-loads,trace-stores", "-fno-sanitize-link-runtime"]
"""The flags that put a check before each load and store."""
IMAGE = """
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start, _end;
extern "C" { void* stand_in_image[2] = {&__ehdr_start, &_end}; }
"""
"""Every kernel's text ends with this, which says where its constants and its shared memory lie."""

_RUNTIME = Path(__file__).with_suffix(".cpp")
_dispatches = itertools.count()


class KernelFault(AssertionError):
    """A stray or misaligned access, or a barrier that not every thread reached.

    Not a RuntimeError, so that the product cannot take it for a reason to fall back.
    """


def is_available():
    return sys.platform == "linux" and bool(shutil.which("clang++") and importlib.util.find_spec("clang"))


@functools.cache
def _root():
    # Beside the cache, whose entries other tests count and clear.
    return cache_root().with_name(f"{cache_root().name}-stand-ins")


def folder_for(*sources):
    """Named after a stand-in's own sources, so that a change to them starts afresh."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in (Path(__file__), _RUNTIME, *sources)))
    folder = _root() / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def publish(path, write):
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        write(Path(work) / path.name)
        os.replace(Path(work) / path.name, path)


def build(path, text, flags):
    def write(output):
        command = ["clang++", *flags, "-shared", "-fPIC", "-w", "-", "-o", output]
        result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr

    publish(path, write)


@functools.cache
def _dispatcher():
    path = folder_for() / "fibres.so"
    if not path.exists():
        build(path, _RUNTIME.read_text(), ["-x", "c++", "-std=c++17", "-O2", "-U_FORTIFY_SOURCE"])
    # PyDLL keeps the GIL, and so one dispatch at a time.
    dispatch = ctypes.PyDLL(str(path), mode=os.RTLD_GLOBAL).stand_in_dispatch
    dispatch.argtypes = (*[ctypes.c_void_p] * 3, *[ctypes.c_uint] * 3, ctypes.c_bool)
    dispatch.restype = ctypes.c_char_p
    return dispatch


class Binary:
    """Has a function `run_NAME(void** arguments, const unsigned* positions)` for each kernel."""

    def __init__(self, path):
        self._dispatch = _dispatcher()  # first, since the binary needs its symbols
        self.symbols = ctypes.CDLL(str(path))
        begin, end = (ctypes.c_uint64 * 2).in_dll(self.symbols, "stand_in_image")
        self._image = (begin, end - begin, True)

    def run(self, name, arguments, regions, threads, group_size):
        """`regions` lists the (address, size, is writable) that the kernel may touch; None allows everything."""
        entry = ctypes.cast(getattr(self.symbols, f"run_{name}"), ctypes.c_void_p)
        allowed = array("Q", () if regions is None else itertools.chain(*regions, self._image))
        # An order without a short period, so that each kernel of a step meets both directions.
        backwards = next(_dispatches).bit_count() % 2
        tables = (arguments, allowed.buffer_info()[0], len(allowed) // 3)
        if fault := self._dispatch(entry, *tables, threads, group_size, backwards):
            raise KernelFault(f"{name}: {fault.decode()}")
