"""Tensors that lie in the host's memory, but that a GPU addresses as its own.

To torch they are CUDA tensors. So kernels, the fallback and conversions need no second way to reach them, and whatever
touches them is ordered by its stream.
"""

import ctypes
import functools
import mmap
import weakref

import torch
from torch import Tensor

from ...op_builder.toolchains.cuda_module import CudaContext, DriverError

SMALLEST_BYTES = 20 * 4096
"""Memory is pinned in whole pages, which from this size on add at most 5%."""

context_of = functools.cache(CudaContext)
_REGIONS: "weakref.WeakValueDictionary[int, _Region]" = weakref.WeakValueDictionary()
"""By the address that the GPU uses."""


class PinningError(MemoryError):
    pass


class _Region:
    """torch's own pinned allocator would round the size up to a power of two."""

    def __init__(self, size: int, device: torch.device) -> None:
        context = context_of(device)
        driver = context.driver
        try:
            # A shared mapping, so that forking a data loader does not copy it.
            self.memory = mmap.mmap(-1, size)
            start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
            context.call(driver.cuMemHostRegister, start, size, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
        except (DriverError, OSError) as error:
            raise PinningError(str(error)) from error
        weakref.finalize(self, _unpin, device, start, self.memory).atexit = False
        address = int(context.call(driver.cuMemHostGetDevicePointer, start, 0))
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        _REGIONS[address] = self


def _unpin(device: torch.device, start: int, memory: mmap.mmap) -> None:
    """It is given the memory to keep that mapped until the GPU has finished with it."""
    torch.cuda.synchronize(device)
    context = context_of(device)
    context.call(context.driver.cuMemHostUnregister, start)


def empty_like(layout: Tensor, device: torch.device) -> Tensor:
    """`layout` is dense, and may be on the meta device."""
    region = _Region(layout.nbytes, device)
    return _shaped(torch.as_tensor(region, device=device), layout)


def holds(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.untyped_storage().data_ptr() in _REGIONS


def host_view(tensor: Tensor) -> Tensor:
    """The same memory as a CPU tensor. Reading that does not wait for the GPU."""
    region = _REGIONS[tensor.untyped_storage().data_ptr()]
    return _shaped(torch.frombuffer(region.memory, dtype=torch.uint8), tensor)


def _shaped(raw: Tensor, like: Tensor) -> Tensor:
    return raw.view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())
