"""Divides an offloaded model's step between the GPU, which waits for the bus, and the CPU.

The division follows only the tensors' sizes, the number of threads and the CPU's instruction set. It follows no
timing, so every run on a machine has the same bits.
"""

from collections import Counter
from collections.abc import Container, Mapping

import torch
from torch import Tensor

from ...accelerator import pinned
from ...op_builder.toolchains.cpu_isa import usable_isas

_SMALLEST_ELEMENTS = 1 << 22
"""The CPU's parameters are checked in full at each step, which pays only for large ones."""
_THREADS_THAT_MATCH_THE_BUS = {"avx512": 18}
"""With this many threads the CPU updates compact AdamW as fast as a GPU does over PCIe 5."""
_THREADS_WITH_NARROWER_VECTORS = 36


def cpu_fraction() -> float:
    """It is at most a half, since a container may show many more cores than it is allowed to use."""
    threads = torch.get_num_threads()
    return min(
        0.5, threads / (threads + _THREADS_THAT_MATCH_THE_BUS.get(usable_isas()[0], _THREADS_WITH_NARROWER_VECTORS))
    )


def choose(params: Mapping[int, Tensor], suitable: Container[int]) -> frozenset[int]:
    """The positions that the CPU takes. Each tensor, from the largest down, goes to whichever would finish it first."""
    fraction, on_cpu, on_gpu, chosen = cpu_fraction(), 0, 0, set()
    # Parameters that share memory must be updated one after the other.
    users = Counter(map(pinned.storage_address, params.values()))
    for position, param in sorted(params.items(), key=lambda item: -item[1].numel()):
        size = param.numel()
        can_go = position in suitable and size >= _SMALLEST_ELEMENTS and users[pinned.storage_address(param)] == 1
        if can_go and (on_cpu + size) * (1 - fraction) < (on_gpu + size) * fraction:
            chosen.add(position)
            on_cpu += size
        else:
            on_gpu += size
    return frozenset(chosen)
