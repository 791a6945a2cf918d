"""What a rule shares among parameters: its sums over all of them, and its slots for the whole optimizer."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ...rules.program import Program
from ..drivers.base import Launch, Storing, Task, Writes
from ..drivers.foreach.evaluator import new_commons
from ..drivers.settings import rate_for
from ..options.description import StepOptions
from ..options.values import Group
from ..state.commons import Commons
from ..tensors.norms import to_wide, wide_dtype
from .step_tensors import StepTensors


class Share(NamedTuple):
    """The operands of one launch that belong to one pool."""

    launch: Launch
    rows: slice


class Deferred(NamedTuple):
    """What one bucket of a backward pass has added to a pool's sums."""

    pool: range
    group: int
    program: Program
    math: torch.dtype
    totals: Tensor
    """The sums, and then 1 unless the bucket was skipped."""


class Pools:
    """Serves one step. A pool is a range of groups: all of them, unless the family keeps each group apart."""

    def __init__(
        self,
        commons: Commons,
        groups: Sequence[Group],
        options: StepOptions,
        tensors: StepTensors,
        launches: Sequence[Launch],
        deferred: list[Deferred] | None = None,
    ) -> None:
        """A step that has only some of the parameters leaves its sums in `deferred`, for `finish_deferred`."""
        self._commons, self._groups, self._tensors, self._deferred = commons, groups, tensors, deferred
        self._starts = list(accumulate(options.sizes, initial=0))
        self.launches = [each for each in launches if each.program.spans_parameters]
        if len({(each.program.commons, each.program.total_count) for each in self.launches}) > 1:
            raise ValueError(
                "the groups' rules differ in their slots for the whole optimizer, or in their number of calls of "
                "total_of_all. Make those alike, or give each rule an optimizer of its own."
            )
        self._shares = {pool: own for pool in options.pools if (own := list(self._shares_in(pool)))}
        self._old = {
            pool: commons.read(groups, pool, own[0].launch.program.commons, _home(own))
            for pool, own in self._shares.items()
            if own[0].launch.program.commons
        }

    def begin(self) -> None:
        for pool, old in self._old.items():
            for launch, rows in self._shares[pool]:
                assert launch.commons is not None and launch.new_commons is not None
                launch.commons[rows] = _on(launch.device, old)
                if launch.new_commons is not launch.commons:
                    launch.new_commons[rows] = launch.commons[rows]

    def summing(self, totals: range) -> list[Task]:
        """Completes these sums, which each launch has taken in one pass, across all parameters."""
        return [] if self._deferred is not None else [Storing(self._completing, totals)]

    def finish(self, controls: Mapping[torch.device, Tensor]) -> None:
        """Keeps the optimizer's slots as the first parameter that was stepped has computed them."""
        for pool in self._old:
            position, row, launch = min(
                filter(None, map(self._first_stepped, self._shares[pool])), key=lambda it: it[0], default=(0, 0, None)
            )
            if launch is None:
                continue
            if self._deferred is None:
                assert launch.new_commons is not None
                self._commons.write(self._groups, pool, launch.new_commons[row])
                continue
            sums = [self._total(self._shares[pool], range(at, at + 1)) for at in range(launch.program.total_count)]
            totals = torch.cat([*sums, self._old[pool].new_ones(1)])
            if (control := controls.get(totals.device)) is not None:
                totals = totals.masked_fill(control[1] != 0, 0)
            group = bisect_right(self._starts, self._tensors.places[position]) - 1
            self._deferred.append(
                Deferred(pool, group, launch.program, getattr(torch, launch.variant.math_dtype), totals)
            )

    def _shares_in(self, pool: range) -> Iterator[Share]:
        begin, end = (bisect_left(self._tensors.places, self._starts[at]) for at in (pool.start, pool.stop))
        for launch in self.launches:
            rows = slice(bisect_left(launch.positions, begin), bisect_left(launch.positions, end))
            if rows.stop > rows.start:
                yield Share(launch, rows)

    def _first_stepped(self, share: Share) -> tuple[int, int, Launch] | None:
        rows = ((share.launch.positions[row], row) for row in range(share.rows.start, share.rows.stop))
        return next(((at, row, share.launch) for at, row in rows if self._tensors.grads[at] is not None), None)

    def _completing(self, totals: range) -> Writes:
        writes: Writes = []
        for shares in self._shares.values():
            total = self._total(shares, totals)
            writes += [partial(_sums_of(each, totals).copy_, _on(each.launch.device, total)) for each in shares]
        return writes

    def _total(self, shares: Sequence[Share], totals: range) -> Tensor:
        """The sums stand by position, so that ranks which have sorted their tensors differently get the same bits."""
        if len(shares) == 1 and len(shares[0].launch.positions) == len(self._tensors.grads):
            return _sums_of(shares[0], totals).contiguous().sum(0)
        home = _home(shares)
        by_position = torch.zeros(len(self._tensors.grads), len(totals), dtype=wide_dtype(home), device=home)
        for each in shares:
            positions = each.launch.position_tensor[each.rows].to(home)
            by_position.index_copy_(0, positions, _on(home, _sums_of(each, totals)))
        return by_position.sum(0)


def finish_deferred(commons: Commons, groups: Sequence[Group], options: StepOptions, buckets: list[Deferred]) -> None:
    """Computes the optimizer's slots once backward has brought every parameter's share of the sums."""
    for pool in dict.fromkeys(each.pool for each in buckets):
        own = [each for each in buckets if each.pool == pool]
        _, group, program, math, first = min(own, key=lambda each: each.group)
        settings, device = options.settings[group], first.device
        totals = torch.stack([_on(device, each.totals) for each in own]).sum(0)
        old, lr = commons.read(groups, pool, program.commons, device), rate_for(settings.lr, device)
        new = new_commons(program.rule_program, settings.numbers[program, False], lr, old, totals, math)
        commons.write(groups, pool, torch.where(totals[-1] > 0, new, old))
    buckets.clear()


def _sums_of(share: Share, totals: range) -> Tensor:
    """A view of the launch's sums for these totals, which are the last terms of their pass."""
    first = 0
    for sums, measure in zip(share.launch.sums, share.launch.program.measures, strict=True):
        if totals.start < first + measure.total_count:
            shift = len(measure.is_norm) - measure.total_count - first
            return sums[share.rows, totals.start + shift : totals.stop + shift]
        first += measure.total_count
    raise IndexError(totals)


def _home(shares: Sequence[Share]) -> torch.device:
    return shares[0].launch.device


def _on(device: torch.device, values: Tensor) -> Tensor:
    return values if values.device == device and values.dtype == wide_dtype(device) else to_wide(values, device)
