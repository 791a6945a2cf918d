"""Binds tensors to the kernels of csrc/mps. torch checks nothing against the shader, so order and types matter."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ....op_builder.optimizers import codegen
from ....op_builder.optimizers.variants import Variant
from ....rules.program import Measure, Program
from ...tensors.rows import TILE, RowScratch, RowShape, narrowed, row_scratch, row_shape
from ..base import Launch, Task
from ..columns import Columns
from ..operands import Operands
from ..settings import Settings, rate_for

# csrc/mps has the same numbers.
THREADS = 256
GROUP_ELEMENTS = THREADS * 8
_COUNTERS = 24

_LARGEST_TEAM = 32
_TENSORS_PER_REDUCTION = 500
"""The bounds of a reduction's tensors go as a list, which must stay under 4 KB."""
_FLOAT_MAX = torch.finfo(torch.float32).max
_NO_ROWS, _NO_SCRATCH = RowShape(0, 0, 0, 0, 0, 0, 0), RowScratch(None, None, None, None)


def entry_points(program: Program, variant: Variant) -> dict[str, str]:
    """The name in the shader of each kernel that a launch calls."""
    own = {role: codegen.kernel_name(program, variant, role) for role in codegen.kernels_of(program, variant, "mps")}
    return own | {name: name for name in ("count_steps", "reduce")}


def groups_for(operands: Operands) -> int:
    """The number of threadgroups that a pass over these tensors takes."""
    if operands.member.rows is None:
        return -(-operands.param.numel() // GROUP_ELEMENTS)
    shape = _shape_of(operands)
    return _groups_of_teams(shape.positions, shape.width)


def _shape_of(operands: Operands) -> RowShape:
    rows = operands.member.rows
    return _NO_ROWS if rows is None else row_shape(rows, operands.ids, operands.member.kind.program.has_columns)


def _ids_of(operands: Operands, shape: RowShape) -> Tensor | None:
    return None if operands.ids is None else narrowed(operands.ids, shape.table_rows)


def _team_size(width: int) -> int:
    return min(1 << max(0, width - 1).bit_length(), _LARGEST_TEAM)


def _groups_of_teams(teams: int, width: int) -> int:
    return -(-teams * _team_size(width) // THREADS)


class MetalLaunch(Launch):
    """This launch lives for one step. Every operand has a gradient."""

    backend = "mps"
    library: Mapping[str, Any]

    def __init__(self, library: Mapping[str, Any], operands: Columns, ratios: Tensor | None) -> None:
        super().__init__(library, operands, ratios)
        program, self._operands = self.program, operands
        self._groups = [groups_for(each) for each in operands]
        self._bounds = list(accumulate(self._groups, initial=0))
        self._shapes = [_shape_of(each) for each in operands]
        self._placeholders: dict[tuple[int, torch.dtype], Tensor] = {}
        column_sums = [measure.column_sums for measure in program.measures]
        self._scratch = [
            row_scratch(shape, _ids_of(each, shape), column_sums, torch.float32, self.device)
            if groups and shape.width
            else _NO_SCRATCH
            for each, shape, groups in zip(operands, self._shapes, self._groups, strict=True)
        ]
        self.column_sums = [scratch.column_sums for scratch in self._scratch]
        shape = (len(program.measures), len(operands), program.sum_width)
        self._all_sums = self._new(math.prod(shape) + len(operands) * len(program.commons))
        self.sums = self._all_sums[: math.prod(shape)].view(shape).unbind()
        if program.commons:
            self.commons = self._all_sums[math.prod(shape) :].view(len(operands), -1)
            self.new_commons = torch.empty_like(self.commons)

    def configure(self, settings: Sequence[Settings], step: int) -> None:
        self._settings, self._step = settings, step
        groups = {each.member.group for each in self._operands}
        self._rates = {group: rate_for(settings[group].lr, self.device) for group in groups}
        for index, (shape, scratch) in enumerate(zip(self._shapes, self._scratch, strict=True)):
            if scratch.ids is not None and scratch.partials is not None:
                self._dispatch("tiles", index, _groups_of_teams(shape.count // TILE, shape.width))()

    def grad_measures(self, control: Tensor | None) -> Tensor:
        sums = self._new(len(self._operands), self.program.sum_width)
        for dispatch in self._summing("grad_norm", 0, control, sums, Measure((True,))):
            dispatch()
        return sums[:, 0]

    def tasks(self, index: int, control: Tensor | None) -> list[Task]:
        program = self.program
        dispatches = self._counting(control) if index == 0 and not program.continues_a_step else []
        if index < len(program.measures):
            dispatches += self._summing(f"measure{index}", index, control, self.sums[index], program.measures[index])
            dispatches += self._for_each(f"bands{index}", index, control)
        else:
            dispatches += self._for_each("update", index, control, self.ratios)
            dispatches += self._for_each("columns", index, control)
            if "tensor_state" in self.library:
                dispatches += [
                    self._dispatch("tensor_state", at, 0, index, control, self.new_commons)
                    for at in range(len(self._operands))
                ]
        return dispatches

    def _new(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def _bound(self, buffers: Sequence[tuple[Tensor | None, torch.dtype]]) -> list[Tensor]:
        """Each buffer that the kernel will not touch gets a placeholder of its own.

        Left unbound it would keep another dispatch's tensor, and Metal assumes that no two buffers overlap.
        """
        bound = []
        for place, (tensor, dtype) in enumerate(buffers):
            if tensor is None or tensor.numel() == 0:  # An empty tensor has no buffer to bind.
                if (place, dtype) not in self._placeholders:
                    self._placeholders[place, dtype] = torch.empty(1, dtype=dtype, device=self.device)
                tensor = self._placeholders[place, dtype]
            bound.append(tensor if tensor.dtype == dtype else tensor.to(dtype))
        return bound

    def _counting(self, control: Tensor | None) -> list[Task]:
        counters: list[Tensor | None] = [each.state["step"] for each in self._operands if "step" in each.state]
        dispatches: list[Task] = []
        for start in range(0, len(counters), _COUNTERS):
            batch = counters[start : start + _COUNTERS]
            padded = [*batch, *[None] * (_COUNTERS - len(batch)), control]
            buffers = self._bound([(tensor, torch.float32) for tensor in padded])
            count = self.library["count_steps"]
            dispatches.append(partial(count, *buffers, control is not None, len(batch), threads=1, group_size=1))
        return dispatches

    def _summing(self, role: str, index: int, control: Tensor | None, sums: Tensor, measure: Measure) -> list[Task]:
        partials = self._new(max(1, self._bounds[-1]), self.program.sum_width)
        dispatches = self._for_each(role, index, control, partials)
        norm_bits = sum(flag << term for term, flag in enumerate(measure.is_norm))
        for start in range(0, len(self._operands) if measure.is_norm else 0, _TENSORS_PER_REDUCTION):
            bounds = self._bounds[start : start + _TENSORS_PER_REDUCTION + 1]
            sizes = {"threads": (len(bounds) - 1) * THREADS, "group_size": THREADS}
            dispatches.append(
                partial(self.library["reduce"], partials, sums[start:], bounds, norm_bits, measure.maxima, **sizes)
            )
        return dispatches

    def _for_each(self, role: str, index: int, control: Tensor | None, results: Tensor | None = None) -> list[Task]:
        """A dispatch for each operand, or none if the program has no such kernel."""
        groups = enumerate(self._groups if role in self.library else ())
        return [self._dispatch(role, at, count, index, control, results) for at, count in groups if count]

    def _dispatch(
        self,
        role: str,
        at: int,
        groups: int,
        index: int = 0,
        control: Tensor | None = None,
        results: Tensor | None = None,
    ) -> Task:
        """Binds the arguments of OPFORGE_CHUNK_KERNEL, in order.

        Threadgroups are whole, as sums need. With `groups` of 0, one thread runs.
        """
        operands, scratch, floats = self._operands[at], self._scratch[at], torch.float32
        member, state, master, shape = operands.member, operands.state, operands.master, self._shapes[at]
        assert operands.grad is not None
        own, lr = self._settings[member.group], self._rates[member.group]
        rate = lr if isinstance(lr, Tensor) else None
        buffers = self._bound(
            [
                *((tensor, tensor.dtype) for tensor in (operands.param, operands.grad)),
                (master, floats if master is None else master.dtype),
                (state.get("output"), operands.grad.dtype),
                *((tensor, floats) for tensor in (state.get("step"), rate, control, self._all_sums, results)),
                *zip(scratch, (torch.int32, torch.int64, floats, floats), strict=True),
                *((tensor, tensor.dtype) for tensor in (*operands.slots, *operands.headers.values())),
            ]
        )
        numbers = own.numbers[self.program, member.exempt_from_decay] or (0,)
        values = (0 if isinstance(lr, Tensor) else lr, own.grad_multiplier, *member.whole, *numbers)
        # Fast math may assume that nothing is infinite, and LAMB's max_coeff can be.
        settings = [float(min(max(value, -_FLOAT_MAX), _FLOAT_MAX)) for value in values]
        plan = [
            *(at, len(self._operands), self._bounds[at], operands.index, operands.param.numel()),
            *(0 if "step" in state else self._step, index, rate is not None, control is not None),
            *(member.tensor_key, member.master_key, scratch.ids is not None, _team_size(shape.width), *shape),
        ]
        first_slot = len(buffers) - len(self.variant.slots) - len(self.variant.blocked)
        arguments = (*buffers[:first_slot], settings, plan, *buffers[first_slot:])
        return partial(
            self.library[role], *arguments, threads=groups * THREADS or 1, group_size=THREADS if groups else 1
        )
