"""The least time in which a step's bytes can move."""

import ctypes
import functools
from collections.abc import Callable

import torch
from measuring import median_ms

from opforge.op_builder.toolchains.base import Unit
from opforge.op_builder.toolchains.host import HostToolchain, open_library

# Adam's four streams, one read and three updated, with next to no arithmetic.
_STREAMS = """
extern "C" void stream(float* __restrict p, float* __restrict g, float* __restrict m, float* __restrict v, long n) {
#pragma omp parallel for simd
    for (long i = 0; i < n; ++i) {
        m[i] = g[i] - m[i];
        v[i] = g[i] - v[i];
        p[i] = g[i] - p[i];
    }
}
"""


@functools.cache
def gpu_bytes_per_ms() -> float:
    source = torch.rand(1 << 29, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_ms({"copy": lambda: target.copy_(source)}, "cuda")["copy"]


def cpu_loop(moved_bytes: int) -> Callable[[], object]:
    """A plain threaded loop that moves this many bytes."""
    library = Unit("floor", _STREAMS, HostToolchain(), flags=["-fopenmp"]).load(open_library)
    streams = [torch.rand(moved_bytes // 28) for _ in range(4)]
    return lambda: library.stream(
        *(ctypes.c_void_p(each.data_ptr()) for each in streams), ctypes.c_long(len(streams[0]))
    )
