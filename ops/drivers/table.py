"""The launch table of the CPU and CUDA drivers (csrc/common/table.h), and the order of their kernels."""

import math
import struct
from abc import abstractmethod
from array import array
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...op_builder.optimizers.codegen import CHUNK_ELEMENTS, kernel_name, kernels_of
from ...op_builder.optimizers.variants import Variant
from ...rules.program import Program
from ..tensors.norms import CLIP_EPS
from ..tensors.rows import narrowed, row_scratch, row_shape
from .base import Launch, Task
from .columns import Columns
from .operands import Operands
from .settings import Settings, rate_for

NO_MEMORY = 16
"""This stands for the address of an empty gradient, since 0 means that there is no gradient."""

_ROWS = struct.Struct("=4Q9qQ")
_RATE = struct.Struct("=dQq")
_JOB_TAIL = struct.Struct("=Q3q")
_CLIPPING = struct.Struct("=Q2q3Q2d")
_CONTROL_BYTES = 16
_GRAD_NORM_PASS = -1


class _Packed(NamedTuple):
    settings: Sequence[Settings] | None
    rates: bytes
    groups: bytes
    rates_held: list[Any]
    """The tensors that `rates` points to."""


class TableLaunch(Launch):
    """Holds the addresses of dense tensors but not the tensors, so a launch set can use it again at later steps."""

    has_table = True
    chunks_ahead = 0
    """The kernels prefetch this many chunks ahead, on a backend where the host decides that."""

    def __init__(self, library: Any, operands: Columns, ratios: Tensor | None) -> None:
        super().__init__(library, operands, ratios)
        program = self.program
        self.tensor_count = count = len(operands)
        self.kernels, self._passes = _kernels(program, self.variant, self.backend)
        self._math_dtype = getattr(torch, self.variant.math_dtype)
        self._owners_found = False
        self._step = 0
        self._packed = _Packed(None, b"", b"", [])
        self._uploaded: tuple[bytes, ...] = ()

        self._chunk_counts, rows = self._take(operands)
        *first_chunks, self.chunk_count = accumulate(self._chunk_counts, initial=0)
        groups = [(each.member.group, each.member.exempt_from_decay) for each in operands]
        self._groups = {group: slot for slot, group in enumerate(dict.fromkeys(groups))}
        pack = struct.Struct(f"={4 + 2 * max(1, len(program.slots))}Q2q3d4I").pack
        entries = zip(operands, first_chunks, map(self._groups.__getitem__, groups), strict=True)
        self._constant = (b"".join(pack(*_tensor_entry(*entry)) for entry in entries), rows)
        # The sections are in the order of the struct Job. The host writes the first five, which have no gaps between
        # them, so that neighbours travel together.
        written = [*map(len, self._constant), 8 * count, _RATE.size * len(self._groups)]
        written.append(8 * (1 + max(1, program.number_count)) * len(self._groups))
        computed = [
            _CONTROL_BYTES,
            4 * self.chunk_count,
            (32 + (program.coefficient_count + 4) // 4 * 4 * self._math_dtype.itemsize) * count,
            8 * program.sum_width * self.chunk_count,
            8 * count * (program.sum_width * (1 + len(program.measures)) + len(program.commons)),
        ]
        *self._offsets, end = accumulate(written, initial=0)
        control, *starts, total = accumulate((-(-size // 16) * 16 for size in computed), initial=-(-end // 16) * 16)
        self.memory = torch.empty(total // 8, dtype=torch.float64, device=self.device)
        self._control_start, self._sums_start = control // 8, starts[-1] // 8
        if program.measures:
            self.sums = self._sums_of_passes()[1:].unbind()
        if program.commons:
            commons = self.memory[self._sums_start + self._sums_of_passes().numel() :][: count * len(program.commons)]
            self.commons = self.new_commons = commons.view(count, -1)
        self._base = self.memory.data_ptr()
        addresses = [self._base + offset for offset in (*self._offsets, *starts)]
        self._job_head = struct.pack("=10Q2q", *addresses, _address(ratios), count, self.chunk_count)

    def renew(self, operands: Columns) -> bool:
        """Takes a later step's sparse gradients, unless the table is too small for them, or twice as large as needed.

        Making a table costs the host a quarter of a step. The chunks that are left over find no rows and add zeros to
        any sum, so the bits are those of a new table.
        """
        if operands.indices != self.indices or not all(map(self._has_room_for, operands, self._chunk_counts)):
            return False
        self._constant = (self._constant[0], self._take(operands)[1])
        return True

    def narrowed(self, ids: Tensor, table_rows: int) -> Tensor:
        return narrowed(ids, table_rows)

    @abstractmethod
    def positions_per_chunk(self, width: int, band_rows: int) -> int: ...

    def strips_for(self, width: int) -> int:
        """The number of chunks into which a band is cut, or 0 if the backend has no such kernels."""
        return 0

    @abstractmethod
    def write(self, address: int, data: bytes) -> None:
        """Copies `data` to the device, in order with the kernels."""

    @abstractmethod
    def run(self, kernel: str, job: bytes) -> None: ...

    def configure(self, settings: Sequence[Settings], step: int) -> None:
        self._step = step
        if settings is not self._packed.settings:
            rates = [rate_for(settings[group].lr, self.device) for group, _ in self._groups]
            values = array("d")
            for group, exempt in self._groups:
                values.append(settings[group].grad_multiplier)
                values.extend(settings[group].numbers[self.program, exempt] or (0,))
            self._packed = _Packed(settings, b"".join(map(_pack_rate, rates)), values.tobytes(), rates)
        sections = (*self._constant, self.grad_addresses.tobytes(), self._packed.rates, self._packed.groups)
        if sections != self._uploaded:
            self._upload(sections)
        if not self._owners_found:
            self.run("find_owners", self._job(0, None))
            self._owners_found = True
        if self._has_tiles:
            self.run(self.kernels["tiles"], self._job(0, None))

    def grad_measures(self, control: Tensor | None) -> Tensor:
        job = self._job(_GRAD_NORM_PASS, control)
        self.run(self.kernels["grad_norm"], job)
        self.run("reduce", job)
        return self._grad_measures

    def clip(self, measures: Tensor, limit: float, scaling: Tensor | None, record: Tensor) -> Tensor:
        """Finds the control in one kernel, since each small torch operation costs the host about 10 µs.

        The result lies in the table, and so lasts until this launch clips again.
        """
        control, (stride,) = self._control, measures.stride() or (0,)
        places = _address(scaling), record.data_ptr(), control.data_ptr()
        self.run("clip", _CLIPPING.pack(measures.data_ptr(), measures.numel(), stride, *places, limit, CLIP_EPS))
        return control

    def tasks(self, index: int, control: Tensor | None) -> list[Task]:
        job = self._job(index, control)
        return [partial(self.run, kernel, job) for kernel in self._passes[index]]

    def move_params(self, addresses: "array[int]") -> None:
        """Points the launch at temporaries, which it writes in place of weights. This takes effect in `configure`."""
        words = array("Q", self._constant[0])
        words[:: len(words) // self.tensor_count] = addresses
        self._constant = (words.tobytes(), self._constant[1])

    @cached_property
    def _grad_measures(self) -> Tensor:
        return self._sums_of_passes()[0, :, 0]

    @cached_property
    def _control(self) -> Tensor:
        return self.memory.narrow(0, self._control_start, _CONTROL_BYTES // 8)

    def _sums_of_passes(self) -> Tensor:
        shape = (1 + len(self.program.measures), self.tensor_count, self.program.sum_width)
        return self.memory[self._sums_start :][: math.prod(shape)].view(shape)

    def _job(self, index: int, control: Tensor | None) -> bytes:
        return self._job_head + _JOB_TAIL.pack(_address(control), self._step, index, self.chunks_ahead)

    def _upload(self, sections: tuple[bytes, ...]) -> None:
        # The old sections are forgotten first, because after an interrupt nobody knows what the device holds.
        old, self._uploaded = self._uploaded, ()
        changed = [at for at, section in enumerate(sections) if not old or section != old[at]]
        self.write(self._base + self._offsets[changed[0]], b"".join(sections[changed[0] : changed[-1] + 1]))
        self._uploaded = sections

    def _has_room_for(self, operands: Operands, chunks: int) -> bool:
        rows, ids = operands.member.rows, operands.ids
        if rows is None or ids is None or not rows.width:
            return False
        room = chunks * self.positions_per_chunk(rows.width, 1)
        return room // 2 <= ids.numel() <= room

    def _take(self, operands: Columns) -> tuple[Sequence[int], bytes]:
        """Returns each operand's count of chunks, and the table of their Rows."""
        self.element_count, self._has_tiles = 0, False
        self.scratch: list[Tensor] = []
        """Memory that the Rows point to."""
        self.grad_addresses = array("Q", [0 if it is None else it.data_ptr() or NO_MEMORY for it in operands.grads])
        chunk_counts, rows, self.column_sums = zip(*map(self._lay_out, operands), strict=True)
        return chunk_counts, b"".join(rows)

    def _lay_out(self, operands: Operands) -> tuple[int, bytes, Tensor | None]:
        """Returns the operand's count of chunks, its entry among the Rows, and its column sums."""
        if (rows := operands.member.rows) is None:
            self.element_count += operands.param.numel()
            return -(-operands.param.numel() // CHUNK_ELEMENTS[self.backend]), b"", None
        shape = row_shape(rows, operands.ids, self.program.has_columns)
        column_sums = [measure.column_sums for measure in self.program.measures]
        ids = None if operands.ids is None else self.narrowed(operands.ids, shape.table_rows)
        scratch = row_scratch(shape, ids, column_sums, self._math_dtype, self.device)
        self.scratch += [tensor for tensor in scratch if tensor is not None]
        self._has_tiles |= scratch.ids is not None and scratch.partials is not None
        self.element_count += shape.count * shape.width
        per_chunk = self.positions_per_chunk(max(shape.width, 1), shape.band_rows)
        strips, row_values = self.strips_for(shape.width), None
        if strips or self.variant.blocked:
            per_row = self.program.row_mean_count + len(self.program.slots_per("row"))
            row_values = torch.empty(shape.table_rows * per_row, dtype=self._math_dtype, device=self.device)
            self.scratch.append(row_values)
        return (
            -(-shape.positions // per_chunk) * max(1, strips),
            _ROWS.pack(*map(_address, scratch), *shape, per_chunk, max(1, strips), _address(row_values)),
            scratch.column_sums,
        )


@lru_cache(maxsize=256)
def _kernels(program: Program, variant: Variant, backend: str) -> tuple[dict[str, str], list[list[str]]]:
    """The kernels' names by role, and the names that each pass launches, in order.

    Each pass is a launch of its own, which leaves room for a collective between passes. One cooperative launch with
    grid barriers takes LARS a tenth longer on an H100.
    """
    names = {role: kernel_name(program, variant, role) for role in kernels_of(program, variant, backend)}
    passes = [
        ["prepare", f"row_values{index}", f"measure{index}", "reduce" if measure.is_norm else "", f"bands{index}"]
        for index, measure in enumerate(program.measures)
    ]
    passes.append(["prepare", f"row_values{len(passes)}", "update", "columns"])
    names["reduce"] = "reduce"
    return names, [[names[role] for role in roles if role in names] for roles in passes]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _tensor_entry(operands: Operands, first_chunk: int, group: int) -> tuple[int, ...]:
    member, state, slots = operands.member, operands.state, [slot.data_ptr() for slot in operands.slots] or [0]
    headers = [0] * len(slots)
    for at, tensor in operands.headers.items() if member.kind.variant.blocked else ():
        headers[at] = tensor.data_ptr()
    return (
        *map(_address, (operands.param, operands.master, state.get("output"), state.get("step"))),
        *slots,
        *headers,
        *(operands.param.numel(), first_chunk, *member.whole),
        *(group, operands.index, member.tensor_key, member.master_key),
    )


def _pack_rate(lr: float | Tensor) -> bytes:
    if isinstance(lr, float):
        return _RATE.pack(lr, 0, 0)
    return _RATE.pack(0, lr.data_ptr(), lr.dtype == torch.float64)
