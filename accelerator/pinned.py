"""Tensors that lie in the host's memory, but that a GPU addresses as its own.

To torch they are CUDA tensors. So kernels, the fallback and conversions need no staging and no second way to reach
them, and each access is ordered by its stream.
"""

import contextlib
import functools
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from tqdm.auto import tqdm

from ..op_builder.toolchains.cuda_module import CudaContext, DriverError
from ..system import HERE
from .capture import is_capturing

SMALLEST_BYTES = 20 * 4096
"""Memory is pinned in whole pages, which from this size on add at most 5%."""

_BEFORE_TORCHS_TAGS = 7
_SECONDS_WITHOUT_PROGRESS = 2

context_of = functools.cache(CudaContext)
_REGIONS: "weakref.WeakValueDictionary[int, _Region]" = weakref.WeakValueDictionary()
"""The live regions, by the address that the GPU uses."""
_TO_UNPIN: list[tuple[torch.device, int, mmap.mmap]] = []
_PROGRESS: list[Any] = []


class PinningError(MemoryError):
    pass


class _Region:
    """One tensor's memory, mapped and pinned here since torch's allocator would round its size up to a power of two."""

    def __init__(self, size: int, device: torch.device, block: int | None) -> None:
        self.block = block
        try:
            memory = HERE.memory_to_pin(size)
            # torch's threads fault the pages in several times faster than the driver's one thread would.
            self.on_host = torch.frombuffer(memory, dtype=torch.uint8).zero_()
            self.address = pin(self, memory, device)
        except (DriverError, OSError) as error:
            raise PinningError(str(error)) from error
        interface = {"shape": (size,), "typestr": "|u1", "data": (self.address, False), "version": 2}
        self.__cuda_array_interface__ = interface
        _REGIONS[self.address] = self


def pin(region: _Region, memory: mmap.mmap, device: torch.device) -> int:
    """Pins the region for as long as it lives, and returns its address on the GPU."""
    context, start = context_of(device), region.on_host.data_ptr()
    driver = context.driver
    context.call(driver.cuMemHostRegister, start, len(memory), driver.CU_MEMHOSTREGISTER_DEVICEMAP)
    weakref.finalize(region, _unpin, os.getpid(), device, start, memory).atexit = False
    return int(context.call(driver.cuMemHostGetDevicePointer, start, 0))


def bytes_on(device: torch.device, region: _Region) -> Tensor:
    """A tensor on the region, which keeps it alive."""
    return torch.as_tensor(region, device=device)


def _unpin(process: int, device: torch.device, start: int, memory: mmap.mmap) -> None:
    """Unpins a region. It takes `memory` to keep the region mapped until the GPU has finished with it."""
    if process != os.getpid():  # A forked worker cannot use CUDA, and has pinned nothing.
        return
    _TO_UNPIN.append((device, start, memory))
    # The garbage collector may come by during the capture of a CUDA graph, which waiting for the GPU would break.
    while _TO_UNPIN and not is_capturing():
        device, start, memory = _TO_UNPIN.pop()
        torch.cuda.synchronize(device)
        context = context_of(device)
        context.call(context.driver.cuMemHostUnregister, start)


def empty_like(layout: Tensor, device: torch.device, block: int | None = None) -> Tensor:
    """A pinned tensor with the dtype and geometry of `layout`, which is dense and may be on the meta device.

    `block` numbers the block of an offloaded model whose weights it will hold.
    """
    with torch.inference_mode(False):
        return _new_bytes(layout.nbytes, device, block).view(layout.dtype).as_strided(layout.shape, layout.stride())


def holds(tensor: Tensor) -> bool:
    return bool(_REGIONS) and _region_of(tensor) is not None


def block_of(tensor: Tensor) -> int | None:
    return None if (region := _region_of(tensor)) is None else region.block


def has_one_address(tensor: Tensor) -> bool:
    """Whether the tensor is pinned, and the CPU reaches it at the address that the GPU uses. On Windows it does not."""
    return (region := _region_of(tensor)) is not None and region.address == region.on_host.data_ptr()


def host_view(tensor: Tensor) -> Tensor:
    """A CPU tensor on a pinned tensor's memory. No stream orders what the CPU does with it."""
    region = _REGIONS[tensor.untyped_storage().data_ptr()]
    return region.on_host.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def bytes_held() -> int:
    return sum(len(region.on_host) for region in _REGIONS.values())


@contextlib.contextmanager
def showing_progress(total: int) -> Iterator[None]:
    """Shows a bar of the bytes that are pinned inside it, if that takes long."""
    options: dict[str, Any] = {"unit": "B", "unit_scale": True, "unit_divisor": 1024, "leave": False}
    with tqdm(
        desc="opforge: pinning", total=total, delay=_SECONDS_WITHOUT_PROGRESS, disable=not total, **options
    ) as bar:
        _PROGRESS.append(bar)
        try:
            yield
        finally:
            _PROGRESS.pop()


def storage_address(tensor: Tensor) -> int:
    """Where the tensor's storage begins, or 0 for a sparse, lazy or symbolic tensor."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, ValueError):
        return 0


def _region_of(tensor: Tensor) -> _Region | None:
    return _REGIONS.get(storage_address(tensor))


def _new_bytes(count: int, device: torch.device, block: int | None = None) -> Tensor:
    _save_as_host_memory()
    raw = bytes_on(device, _Region(count, device, block))
    # A deep copy of offloaded state would otherwise lie on the GPU, where there may be no room for it.
    vars(raw.untyped_storage())["__deepcopy__"] = functools.partial(_copy_of_region, raw.data_ptr(), device)
    for bar in _PROGRESS[-1:]:
        bar.update(min(count, bar.total - bar.n))  # A total leaves out the few bytes of pinned step counts.
    return raw


def _copy_of_region(address: int, device: torch.device, memo: Any) -> UntypedStorage:
    source = bytes_on(device, _REGIONS[address])
    return _new_bytes(len(source), device).copy_(source).untyped_storage()


@functools.cache
def _save_as_host_memory() -> None:
    """Makes torch.save mark these tensors as the CPU's, so that torch.load does not put them on a GPU."""

    def tag(storage: Any) -> str | None:
        return "cpu" if storage.device.type == "cuda" and storage.data_ptr() in _REGIONS else None

    torch.serialization.register_package(_BEFORE_TORCHS_TAGS, tag, lambda storage, location: None)
