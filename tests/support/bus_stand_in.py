"""Runs offloading on the CPU, with a bus whose copies happen at random moments.

A copy's target is poisoned as the copy begins, and the copy is made at some later call of the bus, at the latest
when it is waited for. Memory that is freed before its copy has been made fails the test.
"""

import ctypes
import random
from collections import deque

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from opforge.accelerator import bus, pinned

POISON = 0xFF
"""In every floating-point format these bytes are NaN."""


class StandInBus(bus.Bus):
    def __init__(self, seed, eagerness):
        super().__init__(torch.device("cpu"))
        self._random, self._eagerness, self._lanes = random.Random(seed), eagerness, (deque(), deque())
        self.bytes_sent = self.bytes_fetched = 0
        self.faults = []
        """They are listed and not raised, since some waits come from finalizers."""
        self._copies = []
        self.most_bytes_on_the_gpu = 0

    def start(self, target, source, is_upload):
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        assert [s for n, s in zip(target.shape, target.stride(), strict=True) if n > 1] == [
            s for n, s in zip(source.shape, source.stride(), strict=True) if n > 1
        ]
        self._advance()
        on_the_gpu, on_the_host = (target, source) if is_upload else (source, target)
        memory, addresses = StorageWeakRef(on_the_gpu.untyped_storage()), (target.data_ptr(), source.data_ptr())
        size, lane = target.nbytes, self._lanes[is_upload]

        def copy(kept=on_the_host):  # Unpinning waits for the GPU, so the host's side cannot go away.
            if memory.expired():
                self.faults.append("memory of the GPU was freed while the bus used it")
            else:
                ctypes.memmove(*addresses, size)

        def wait():
            while copy in lane:
                lane.popleft()()
            self._advance()

        ctypes.memset(target.data_ptr(), POISON, size)
        lane.append(copy)
        self._count(memory, size, is_upload)
        return wait

    def _advance(self):
        for lane in self._lanes:
            while lane and self._random.random() < self._eagerness:
                lane.popleft()()

    def _count(self, memory, size, is_upload):
        if is_upload:
            self.bytes_fetched += size
            self._copies.append((memory, size))
            self.most_bytes_on_the_gpu = max(self.most_bytes_on_the_gpu, self.bytes_on_the_gpu)
        else:
            self.bytes_sent += size

    @property
    def bytes_on_the_gpu(self):
        """The bytes of the fetched copies that are still alive."""
        self._copies = [(memory, size) for memory, size in self._copies if not memory.expired()]
        return sum(size for _, size in self._copies)


def route_cpu_tensors(patch, seed=0, eagerness=0.3):
    """Makes the CPU a device with a bus, and returns that bus."""

    def bytes_on(device, region):
        memory = (ctypes.c_uint8 * len(region.on_host)).from_address(region.address)
        memory.region = region
        return torch.frombuffer(memory, dtype=torch.uint8)

    stand_in = StandInBus(seed, eagerness)
    patch.setattr(pinned, "pin", lambda region, *_: region.on_host.data_ptr())
    patch.setattr(pinned, "bytes_on", bytes_on)
    patch.setattr(bus, "bus_of", lambda device: stand_in if device.type == "cpu" else None)
    return stand_in
