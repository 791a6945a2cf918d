"""The launch table of the CPU and CUDA drivers (csrc/common/table.h), and the order of their kernels."""

import struct
from abc import abstractmethod
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...op_builder import Rule
from ...op_builder.optimizer_builder import CHUNK_ELEMENTS
from ...op_builder.variants import MAX_SLOTS
from .describe import NO_MEMORY
from .hyperparameters import Settings, rate_for
from .launch import Launch
from .operands import Operands
from .rows import TILE, RowGradient

_TENSOR = struct.Struct(f"={MAX_SLOTS + 4}Q2q4I")
_ROWS = struct.Struct("=3Q4q")
_RATE = struct.Struct("=dQq")
_JOB_TAIL = struct.Struct("=Qq")


class TableLaunch(Launch):
    """Holds the addresses of dense tensors but not the tensors, so it keeps none of the user's memory alive."""

    def __init__(self, rule: Rule, library: Any, members: Sequence[Operands]) -> None:
        super().__init__(rule, members)
        self.library = library
        self.tensor_count = count = len(members)
        self.element_count = 0
        self._groups = sorted({member.group for member in members})
        self._symbol = self.variant.symbol
        self._held: list[Any] = []
        self._rates_held: list[Any] = []
        self._configured: Sequence[Settings] | None = None
        self._step = 0
        self._owners_found = False
        self._has_tiles = False

        chunk_counts, rows = zip(*map(self._chunks_and_rows, members), strict=True)
        *first_chunks, self.chunk_count = accumulate(chunk_counts, initial=0)
        slot_of_group = {group: slot for slot, group in enumerate(self._groups)}
        tensors = [
            _pack_tensor(member, first, slot_of_group[member.group])
            for member, first in zip(members, first_chunks, strict=True)
        ]
        # In the order of Job. The host writes the first five, and neighbours travel together.
        sizes = {
            "tensors": _TENSOR.size * count,
            "rows": len(rows[0]) * count,
            "grads": 8 * count,
            "rates": _RATE.size * len(self._groups),
            "groups": 8 * (1 + len(rule.fields)) * len(self._groups),
            "owners": 4 * self.chunk_count,
            "prepared": (16 + 16 * (8 if self.variant.param == "float64" else 4)) * count,
            "partials": 16 * self.chunk_count,
            "sums": 16 * count,
            "ratios": 8 * count if rule.needs_norms else 0,
        }
        *starts, total = accumulate((-(-size // 16) * 16 for size in sizes.values()), initial=0)
        self._offsets = dict(zip(sizes, starts, strict=True))
        self.memory = torch.empty(total // 8, dtype=torch.float64, device=self.device)
        self._sums = self._section("sums", 2 * count).view(count, 2)
        if rule.needs_norms:
            self.ratios().fill_(1)
        base = self.memory.data_ptr()
        self._job_head = struct.pack("=10Q2q", *(base + start for start in starts), count, self.chunk_count)
        self._mirror = bytearray(self._offsets["owners"])
        self._dirty = (0, len(self._mirror))
        self._set("tensors", b"".join(tensors))
        self._set("rows", b"".join(rows))
        grads = (0 if member.grad is None else member.grad.data_ptr() or NO_MEMORY for member in members)
        self.bind_grads(array("Q", grads))

    @abstractmethod
    def positions_per_chunk(self, width: int) -> int: ...

    @abstractmethod
    def write(self, address: int, data: bytearray) -> None:
        """Copies to the device, in order with the kernels."""

    @abstractmethod
    def run(self, kernel: str, job: bytes) -> None: ...

    def bind_grads(self, addresses: "array[int]") -> None:
        self._set("grads", addresses.tobytes())

    def configure(self, settings: Sequence[Settings], step: int) -> None:
        self._step = step
        if settings is not self._configured:
            own = [settings[group] for group in self._groups]
            self._rates_held = [rate_for(group.lr, self.device) for group in own]
            self._set("rates", b"".join(map(_pack_rate, self._rates_held)))
            values = [value for group in own for value in (group.grad_multiplier, *group.hyper)]
            self._set("groups", array("d", values).tobytes())
            self._configured = settings
        begin, end = self._dirty
        if begin < end:
            self.write(self.memory.data_ptr() + begin, self._mirror[begin:end])
            self._dirty = (len(self._mirror), 0)
        if not self._owners_found:
            self.run("find_owners", self._job(None))
            self._owners_found = True
        if self._has_tiles:
            self.run(f"{self._symbol}_sum_tiles", self._job(None))

    def square_grads(self, control: Tensor | None) -> Tensor:
        job = self._job(control)
        self.run(f"{self._symbol}_square_grads", job)
        self.run("reduce", job)
        return self._sums[:, 0]

    def measure(self, control: Tensor | None) -> Tensor:
        job = self._job(control)
        self.run(f"{self._symbol}_prepare", job)
        self.run(f"{self._symbol}_measure", job)
        self.run("reduce", job)
        return self._sums

    def update(self, control: Tensor | None) -> None:
        job = self._job(control)
        self.run(f"{self._symbol}_adapt" if self.rule.needs_norms else f"{self._symbol}_prepare", job)
        self.run(f"{self._symbol}_update", job)

    def ratios(self) -> Tensor:
        return self._section("ratios", self.tensor_count)

    def _section(self, name: str, doubles: int) -> Tensor:
        return self.memory.narrow(0, self._offsets[name] // 8, doubles)

    def _job(self, control: Tensor | None) -> bytes:
        return self._job_head + _JOB_TAIL.pack(0 if control is None else control.data_ptr(), self._step)

    def _set(self, section: str, data: bytes) -> None:
        begin = self._offsets[section]
        end = begin + len(data)
        if self._mirror[begin:end] != data:
            self._mirror[begin:end] = data
            self._dirty = (min(begin, self._dirty[0]), max(end, self._dirty[1]))

    def _chunks_and_rows(self, member: Operands) -> tuple[int, bytes]:
        rows = member.rows
        if member.transient or rows is not None:
            self._held.append(member.grad)
        if rows is None:
            self.element_count += member.param.numel()
            return -(-member.param.numel() // CHUNK_ELEMENTS[self.backend]), b""
        count = rows.count if rows.width else 0
        self.element_count += count * rows.width
        per_chunk = self.positions_per_chunk(max(rows.width, 1))
        entry = _ROWS.pack(*self._row_scratch(rows), count, rows.width, rows.table_rows, per_chunk)
        return -(-count // per_chunk), entry

    def _row_scratch(self, rows: RowGradient) -> list[int]:
        ids_and_order = rows.sorted_ids()
        if ids_and_order is None:
            return [0, 0, 0]
        dtype = torch.float64 if self.variant.param == "float64" else torch.float32
        scratch = [
            *ids_and_order,
            torch.empty(rows.count // TILE * rows.width, dtype=dtype, device=self.device),
        ]
        self._held += scratch
        self._has_tiles |= rows.count >= TILE
        return [tensor.data_ptr() for tensor in scratch]


def _pack_tensor(member: Operands, first_chunk: int, group: int) -> bytes:
    master, output, step = (
        member.state[name].data_ptr() if name in member.state else 0 for name in ("master", "output", "step")
    )
    slots = [slot.data_ptr() for slot in member.slots]
    return _TENSOR.pack(
        *(member.param.data_ptr(), master, *slots, *[0] * (MAX_SLOTS - len(slots)), output, step),
        *(
            member.param.numel(),
            first_chunk,
            group,
            member.exempt_from_decay,
            member.tensor_key,
            member.master_key,
        ),
    )


def _pack_rate(lr: float | Tensor) -> bytes:
    if isinstance(lr, float):
        return _RATE.pack(lr, 0, 0)
    return _RATE.pack(0, lr.data_ptr(), lr.dtype == torch.float64)
