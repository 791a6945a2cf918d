"""Binds tensors to the kernels of csrc/mps. torch checks nothing against the shader, so order and types matter."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....op_builder import Rule
from ....op_builder.variants import MAX_SLOTS, Variant
from ..hyperparameters import Settings, rate_for
from ..launch import Launch
from ..operands import Operands
from ..rows import TILE

# As in csrc/mps.
THREADS = 256
GROUP_ELEMENTS = THREADS * 8
_COUNTERS = 24

_LARGEST_TEAM = 32
_TENSORS_PER_REDUCTION = 500
"""Their bounds go as a list, which must stay under 4 KB."""
_FLOAT_MAX = torch.finfo(torch.float32).max


def entry_points(rule: Rule, variant: Variant) -> dict[str, str]:
    """The name in the shader of each kernel that a launch calls."""
    passes = ["square_grads", "update", *["sum_tiles"] * variant.rows, *["measure"] * rule.needs_norms]
    shared = {name: name for name in ("count_steps", "reduce_partials")}
    return shared | {name: f"{variant.symbol}_{name}" for name in passes}


def groups_for(member: Operands) -> int:
    """How many threadgroups a pass over this member takes."""
    rows = member.rows
    if rows is None:
        return -(-member.param.numel() // GROUP_ELEMENTS)
    return _groups_of_teams(rows.count, rows.width) if rows.width else 0


def _team_size(width: int) -> int:
    return min(1 << (width - 1).bit_length(), _LARGEST_TEAM)


def _groups_of_teams(teams: int, width: int) -> int:
    return -(-teams * _team_size(width) // THREADS)


class _Sorted(NamedTuple):
    """The last three buffers of a Job."""

    ids: Tensor
    order: Tensor
    tile_sums: Tensor


class MetalLaunch(Launch):
    """Lives for one step. Every member has a gradient."""

    backend = "mps"

    def __init__(self, rule: Rule, kernels: Mapping[str, Any], members: Sequence[Operands]) -> None:
        super().__init__(rule, members)
        self._kernels = kernels
        self._members = members
        self._groups = [groups_for(member) for member in members]
        self._bounds = list(accumulate(self._groups, initial=0))
        self._placeholders: dict[torch.dtype, Tensor] = {}
        self._unused = self._placeholder(torch.float32)
        self._sums = self._unused
        self._ratios = self._new(len(members)).fill_(1) if rule.needs_norms else self._unused
        self._sorted = {
            index: _Sorted(*ids_and_order, self._new(rows.count // TILE * rows.width))
            for index, member in enumerate(members)
            if (rows := member.rows) and self._groups[index] and (ids_and_order := rows.sorted_ids())
        }

    def configure(self, settings: Sequence[Settings], step: int) -> None:
        self._settings = settings
        self._step = step
        groups = {member.group for member in self._members}
        self._rates = {group: rate_for(settings[group].lr, self.device) for group in groups}
        for index, each in self._sorted.items():
            rows = self._members[index].rows
            if rows and rows.count >= TILE:
                self._dispatch("sum_tiles", index, _groups_of_teams(rows.count // TILE, rows.width), each.tile_sums)

    def square_grads(self, control: Tensor | None) -> Tensor:
        return self._sum_over("square_grads", control)[:, 0]

    def measure(self, control: Tensor | None) -> Tensor:
        self._count_steps(control)
        self._sums = self._sum_over("measure", control)
        return self._sums

    def update(self, control: Tensor | None) -> None:
        if not self.rule.needs_norms:
            self._count_steps(control)
        self._each_member("update", self._ratios, control)

    def ratios(self) -> Tensor:
        return self._ratios

    def _new(self, count: int) -> Tensor:
        # An empty tensor has no buffer to bind.
        return torch.empty(max(count, 1), dtype=torch.float32, device=self.device)

    def _placeholder(self, dtype: torch.dtype) -> Tensor:
        """For a buffer that the kernel will not touch. Left unbound, it would keep another dispatch's tensor."""
        if dtype not in self._placeholders:
            self._placeholders[dtype] = torch.empty(1, dtype=dtype, device=self.device)
        return self._placeholders[dtype]

    def _as_floats(self, value: float | Tensor | None) -> Tensor:
        return value.float() if isinstance(value, Tensor) else self._unused

    def _count_steps(self, control: Tensor | None) -> None:
        counters = [member.state["step"] for member in self._members if "step" in member.state]
        for start in range(0, len(counters), _COUNTERS):
            batch = counters[start : start + _COUNTERS]
            padding = [self._unused] * (_COUNTERS - len(batch))
            arguments = (*batch, *padding, self._as_floats(control), control is not None, len(batch))
            self._kernels["count_steps"](*arguments, threads=1, group_size=1)

    def _sum_over(self, kernel: str, control: Tensor | None) -> Tensor:
        partials = self._new(2 * self._bounds[-1])
        self._each_member(kernel, partials, control)
        sums = self._new(2 * len(self._members)).view(-1, 2)
        for start in range(0, len(self._members), _TENSORS_PER_REDUCTION):
            bounds = self._bounds[start : start + _TENSORS_PER_REDUCTION + 1]
            threads = (len(bounds) - 1) * THREADS
            self._kernels["reduce_partials"](partials, sums[start:], bounds, threads=threads, group_size=THREADS)
        return sums

    def _each_member(self, kernel: str, results: Tensor, control: Tensor | None) -> None:
        for index, groups in enumerate(self._groups):
            if groups:
                self._dispatch(kernel, index, groups, results, control)

    def _dispatch(self, kernel: str, index: int, groups: int, results: Tensor, control: Tensor | None = None) -> None:
        """The arguments of OPFORGE_KERNEL, in its order. Threadgroups are whole, as the sums need."""
        member = self._members[index]
        assert member.grad is not None
        state, slots = member.state, member.slots
        no_slot = self._placeholder(slots[0].dtype if slots else member.param.dtype)
        unsorted = _Sorted(self._placeholder(torch.int32), self._placeholder(torch.int64), self._unused)
        ids, order, tile_sums = self._sorted.get(index, unsorted)
        self._kernels[kernel](
            member.param,
            member.grad,
            state.get("master", self._unused),
            *slots,
            *[no_slot] * (MAX_SLOTS - len(slots)),
            state.get("output", self._placeholder(member.grad.dtype)),
            state.get("step", self._unused),
            self._as_floats(self._rates[member.group]),
            self._as_floats(control),
            self._sums,
            results,
            ids,
            order,
            self._unused if tile_sums is results else tile_sums,  # Metal assumes that buffers do not overlap
            self._settings_of(member),
            self._plan_of(index, control),
            threads=groups * THREADS,
            group_size=THREADS,
        )

    def _settings_of(self, member: Operands) -> list[float]:
        own, lr = self._settings[member.group], self._rates[member.group]
        weight_decay, *others = own.hyper
        values = (
            0 if isinstance(lr, Tensor) else lr,
            own.grad_multiplier,
            0 if member.exempt_from_decay else weight_decay,
            *others,
        )
        # Fast math may assume that nothing is infinite, and LAMB's max_coeff can be.
        return [float(max(-_FLOAT_MAX, min(value, _FLOAT_MAX))) for value in values]

    def _plan_of(self, index: int, control: Tensor | None) -> list[int]:
        member = self._members[index]
        rows = member.rows
        return [
            index,
            self._bounds[index],
            member.param.numel(),
            0 if "step" in member.state else self._step,
            isinstance(self._rates[member.group], Tensor),
            control is not None,
            member.tensor_key,
            member.master_key,
            index in self._sorted,
            *((rows.count, rows.width, rows.table_rows, _team_size(rows.width)) if rows else (0, 0, 0, 0)),
        ]
