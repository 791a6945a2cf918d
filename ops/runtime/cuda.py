"""The host side of the CUDA driver."""

import ctypes
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...op_builder import Rule
from ...op_builder.toolchains.base import Toolchain
from ...op_builder.toolchains.cuda_module import CudaModule, toolchain_for
from ...torch_private import current_cuda_stream
from .compiled import CompiledBackend
from .hyperparameters import Settings
from .launch import Launch
from .operands import Operands
from .table import TableLaunch

# As in csrc/cuda.
THREADS = 256
_WARP = 32
_COLUMNS_PER_THREAD = 4
_SMALL_PARCEL_BYTES = 8 * 500
_LARGE_PARCEL_BYTES = 8 * 4090

_OneArgument = ctypes.c_char_p * 1


class CudaLaunch(TableLaunch):
    backend = "cuda"

    def __init__(self, rule: Rule, library: Any, members: Sequence[Operands]) -> None:
        super().__init__(rule, library, members)
        self._streams = {current_cuda_stream(self.device.index)}
        tensor_blocks = -(-self.tensor_count // THREADS)
        self._blocks = {
            "find_owners": -(-self.chunk_count // THREADS),
            "reduce": self.tensor_count,
            f"{self._symbol}_prepare": tensor_blocks,
            f"{self._symbol}_adapt": tensor_blocks,
        }

    def positions_per_chunk(self, width: int) -> int:
        team = 1 << (-(-width // _COLUMNS_PER_THREAD) - 1).bit_length()
        return THREADS // min(team, _WARP)

    def configure(self, settings: Sequence[Settings], step: int) -> None:
        if (stream := current_cuda_stream(self.device.index)) not in self._streams:
            # Or the allocator could hand the table out again while this stream still reads it.
            self.memory.record_stream(torch.cuda.current_stream(self.device))
            self._streams.add(stream)
        super().configure(settings, step)

    def write(self, address: int, data: bytearray) -> None:
        small = len(data) <= _SMALL_PARCEL_BYTES
        kernel, capacity = ("write_small", _SMALL_PARCEL_BYTES) if small else ("write_large", _LARGE_PARCEL_BYTES)
        for start in range(0, len(data), capacity):
            part = data[start : start + capacity]
            words = len(part) // 8
            parcel = struct.pack("=Qq", address + start, words) + part.ljust(capacity, b"\0")
            self._launch(kernel, -(-words // THREADS), parcel)

    def run(self, kernel: str, job: bytes) -> None:
        self._launch(kernel, self._blocks.get(kernel, self.chunk_count), job)

    def _launch(self, kernel: str, blocks: int, argument: bytes) -> None:
        if blocks:
            self.library.launch(kernel, (blocks, 1, 1), (THREADS, 1, 1), _OneArgument(argument))


class CudaBackend(CompiledBackend):
    def make_toolchain(self) -> Toolchain:
        return toolchain_for(self.device)

    def open(self, binary: Path) -> Any:
        return CudaModule(binary, self.device)

    def launch(self, rule: Rule, library: Any, members: Sequence[Operands]) -> Launch:
        return CudaLaunch(rule, library, members)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def require_warm_up(lack: str) -> None:
    """Called before creating something that must last from step to step."""
    if is_capturing():
        raise RuntimeError(
            f"{lack}, and a CUDA graph would reset at every replay what it creates now. "
            "Run one step, with the same gradients present, before capturing."
        )
