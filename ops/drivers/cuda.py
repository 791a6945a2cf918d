"""The host side of the CUDA driver."""

import ctypes
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...accelerator.capture import is_capturing
from ...accelerator.streams import current_stream
from ...op_builder.toolchains.base import Toolchain
from ...op_builder.toolchains.cuda_module import CudaModule, toolchain_for
from ...torch_private import current_cuda_stream
from .columns import Columns
from .compiled import CompiledDriver
from .settings import Settings
from .table import TableLaunch

# csrc/cuda has the same numbers.
THREADS = 256
_THREADS_FOR_BLOCKS = 128
_WARP = 32
_COLUMNS_PER_THREAD = 4
_SMALL_PARCEL_BYTES = 8 * 500
_LARGE_PARCEL_BYTES = 8 * 4090

_MOST_CHUNKS_AHEAD = 256
"""This is about half of the blocks that an H100 runs at once, which is far enough to hide the latency of memory."""
_L2_BYTES_FOR_A_CHUNK_AHEAD = 192 << 10
"""Prefetched chunks of compact AdamW then fill a fourteenth of L2. Far more would be evicted before they are read."""

_NARROWING = struct.Struct("=2Q2qQ")
_OneArgument = ctypes.c_char_p * 1
_stray_flags: dict[torch.device, Tensor] = {}


def _stray_flag(device: torch.device) -> Tensor:
    """The flag, in pinned memory, that kernels set when they meet a row id outside its table.

    It is never cleared or freed, so no thread can miss it and no late kernel can write into another's memory. Once it
    is set, steps check their ids with torch, which takes longer.
    """
    if device not in _stray_flags:  # functools.cache would give two threads that come at once a flag each.
        flag = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        _stray_flags.setdefault(device, flag)
    return _stray_flags[device]


class CudaLaunch(TableLaunch):
    backend = "cuda"
    _ids_seen: torch.cuda.Event | None = None

    def __init__(self, library: Any, operands: Columns, ratios: Tensor | None) -> None:
        super().__init__(library, operands, ratios)
        self.chunks_ahead = max(1, min(_MOST_CHUNKS_AHEAD, library.l2_bytes // _L2_BYTES_FOR_A_CHUNK_AHEAD))
        self._streams = {current_cuda_stream(self.device.index)}
        self._blocks = {
            "find_owners": -(-self.chunk_count // THREADS),
            "clip": 1,
            "reduce": self.tensor_count,
            self.kernels["prepare"]: -(-self.tensor_count // THREADS),
            self.kernels.get("tiles"): -(-self.chunk_count * _WARP // THREADS),
        }
        self._encoder = self.kernels["update"] if self.variant.blocked else None

    def positions_per_chunk(self, width: int, band_rows: int) -> int:
        team = 1 << (-(-width // _COLUMNS_PER_THREAD) - 1).bit_length()
        return THREADS // min(team, THREADS if self.program.has_columns else _WARP)

    def strips_for(self, width: int) -> int:
        return -(-width // (THREADS * _COLUMNS_PER_THREAD)) if self.program.has_columns else 0

    def narrowed(self, ids: Tensor, table_rows: int) -> Tensor:
        """Narrows the ids and flags stray ones in one kernel, where torch needs two, and three for the range check."""
        if ids.dtype != torch.int64 or not ids.is_contiguous() or ids.is_neg():
            ids = ids.new_empty(ids.shape, dtype=torch.int64).copy_(ids)
        result = torch.empty_like(ids, dtype=torch.int32)
        is_watched = not is_capturing()
        flag = _stray_flag(self.device).data_ptr() if is_watched else 0
        if count := result.numel():
            argument = _OneArgument(_NARROWING.pack(ids.data_ptr(), result.data_ptr(), count, table_rows, flag))
            self.library.launch("narrow", (-(-count // THREADS), 1, 1), (THREADS, 1, 1), argument)
        if is_watched and ids.is_cuda:
            # The event comes before the sort, which keeps the GPU busy while the host learns of the ids and launches
            # the update.
            self._ids_seen = current_stream(self.device.index).record_event(self._ids_seen)
        return result

    def vouches_for_ids(self) -> bool:
        if self._ids_seen is not None:
            self._ids_seen.synchronize()
        return not (self.variant.rows and (is_capturing() or _stray_flag(self.device).item()))

    def configure(self, settings: Sequence[Settings], step: int) -> None:
        if (stream := current_cuda_stream(self.device.index)) not in self._streams:
            # Without this the allocator could hand the table out again while this stream still reads it.
            for tensor in (self.memory, *self.scratch, *([] if self.ratios is None else [self.ratios])):
                tensor.record_stream(torch.cuda.current_stream(self.device))
            self._streams.add(stream)
        super().configure(settings, step)

    def write(self, address: int, data: bytes) -> None:
        small = len(data) <= _SMALL_PARCEL_BYTES or not self.library.takes_large_arguments
        kernel, capacity = ("write_small", _SMALL_PARCEL_BYTES) if small else ("write_large", _LARGE_PARCEL_BYTES)
        for start in range(0, len(data), capacity):
            part = data[start : start + capacity]
            words = len(part) // 8
            parcel = struct.pack("=Qq", address + start, words) + part.ljust(capacity, b"\0")
            self.run(kernel, parcel, blocks=-(-words // THREADS))

    def run(self, kernel: str, job: bytes, blocks: int = 0) -> None:
        if blocks := blocks or self._blocks.get(kernel, self.chunk_count):
            threads = _THREADS_FOR_BLOCKS if kernel == self._encoder else THREADS
            self.library.launch(kernel, (blocks, 1, 1), (threads, 1, 1), _OneArgument(job))


class CudaDriver(CompiledDriver):
    LAUNCH = CudaLaunch

    def make_toolchain(self) -> Toolchain:
        return toolchain_for(self.device)

    def open(self, binary: Path) -> Any:
        return CudaModule(binary, self.device)
