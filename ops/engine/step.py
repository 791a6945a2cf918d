"""One step as a value: it is built and checked first, can then be measured, and is at last run as a list of phases."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..drivers.base import Launch, Task
from ..drivers.operands import Operands
from ..drivers.settings import Settings
from ..drivers.staged import StagedLaunch
from ..tensors import norms, sharding
from ..tensors.norms import wide_dtype
from ..tensors.rows import check_range
from . import matrices
from .phases import Phase, Work
from .pools import Pools
from .step_tensors import StepTensors

Controls = Mapping[torch.device, Tensor]
"""On each device, a factor for all gradients and a flag that skips the step. A device that lacks them has neither."""


class LaunchRatios(NamedTuple):
    """The trust ratios that one launch writes. They stay on the device until somebody asks."""

    ratios: Tensor
    positions: Sequence[int]
    indices: Sequence[int]
    places: Sequence[int]
    had_gradient: Sequence[bool]

    def by_place(self) -> dict[int, float]:
        """The ratios of the parameters that had a gradient, by their places in the optimizer. It syncs."""
        values, pairs = self.ratios.tolist(), zip(self.positions, self.indices, strict=True)
        return {self.places[at]: values[index] for at, index in pairs if self.had_gradient[at]}


class Step:
    """Nothing of the user's changes until its phases run. Making it is the last chance to refuse the step."""

    pools: Pools | None = None
    """The optimizer sets this if a rule shares anything among its parameters."""

    def __init__(
        self,
        tensors: StepTensors,
        launches: Sequence[Launch],
        checked: Mapping[int, Operands],
        settings: Sequence[Settings],
        count: int,
    ) -> None:
        borrowed = {it.param.device for it in checked.values() if it.member.kind.runs_on != it.param.device}
        # Where the CPU takes a share of a GPU's parameters, the GPU's work is queued first, so that both run at once.
        launches = sorted(launches, key=lambda launch: launch.device.type == "cpu") if borrowed else launches
        self.tensors, self.launches = tensors, launches
        self._checked = checked
        """These operands may hold gradients that were derived for this step, and that must live until it has run."""
        staged = [launch for launch in launches if isinstance(launch, StagedLaunch)]
        self._batches = matrices.batches_of(staged, tensors.grads) if staged else []
        for launch in launches:
            launch.configure(settings, count)
        for device in borrowed:
            torch.cuda.current_stream(device).synchronize()  # The CPU is about to read what that stream writes.
        # Checking row ids waits for a GPU, so it comes last, and only if a launch is in doubt.
        doubtful = [each for each in checked.values() if each.table_label is not None]
        if doubtful and not all(launch.vouches_for_ids() for launch in launches):
            for each in doubtful:
                assert each.ids is not None and each.member.rows is not None and each.table_label is not None
                check_range(each.ids, each.member.rows, each.table_label)

    @property
    def backends(self) -> set[str]:
        return {launch.backend for launch in self.launches}

    def ratios(self) -> list[LaunchRatios]:
        if all(launch.ratios is None for launch in self.launches):
            return []
        own = self.tensors.places, [grad is not None for grad in self.tensors.grads]
        return [
            LaunchRatios(it.ratios, it.positions, it.indices, *own) for it in self.launches if it.ratios is not None
        ]

    def measure(self, unscaling: Controls, home: torch.device) -> Tensor:
        """Measures of the gradients on `home`, summed across shards. `norms.join` makes one of them.

        They stand by position, so that the norm's last bit does not depend on how the plan has sorted the tensors.
        """
        by_groups: dict[tuple[Any, ...], list[Launch]] = {}
        for launch in self.launches:
            by_groups.setdefault(launch.kind.shard_groups, []).append(launch)
        measures = {groups: self._by_position(own, unscaling, home) for groups, own in by_groups.items()}
        if list(measures) == [()]:
            return measures[()]
        grads, totals = self.tensors.grads, []
        for groups, own in by_groups.items():
            first = min(next(at for at in launch.positions if grads[at] is not None) for launch in own)
            totals.append((first, groups, norms.join(measures[groups])))
        totals.sort(key=lambda total: total[0])
        sharding.sum_across_shards([total for total in totals if total[1]])
        return torch.stack([total for *_, total in totals])

    def _by_position(self, launches: Sequence[Launch], unscaling: Controls, home: torch.device) -> Tensor:
        parts = [norms.moved(launch.grad_measures(unscaling.get(launch.device)), home) for launch in launches]
        if len(launches[0].positions) == len(self.tensors.grads):
            return parts[0]
        by_position = torch.zeros(len(self.tensors.grads), dtype=wide_dtype(home), device=home)
        for launch, part in zip(launches, parts, strict=True):
            by_position.index_copy_(0, launch.position_tensor.to(home), part)
        return by_position

    def mark_as_changed(self) -> None:
        """Tells autograd, which cannot see what a kernel writes."""
        changed = list(compress(self.tensors.params, map(is_not, self.tensors.grads, repeat(None))))
        torch.autograd.graph.increment_version(changed)
        if sharding.in_job():
            torch.autograd.graph.increment_version(sharding.shards_among(changed))

    def phases(self, controls: Controls) -> list[Phase]:
        plain = (
            [each for each in self.launches if not isinstance(each, StagedLaunch)] if self._batches else self.launches
        )
        phases = self._passes(plain, controls)
        if self.pools is not None:
            phases.insert(0, Phase(Work.REDUCE, deque([self.pools.begin])))
            phases.append(Phase(Work.UPDATE, deque([partial(self.pools.finish, controls)])))
        if not self._batches:
            return phases
        # A second stage is skipped with the rest, but what it reads is no gradient to unscale or clip.
        self._skips = {device: torch.stack([torch.ones_like(it[1]), it[1]]) for device, it in controls.items()}
        for batch in self._batches:
            phases += self._passes([launch.first for launch in batch.launches], controls)
            phases.append(Phase(Work.MATRIX, deque([batch.run]), spans_ranks=batch.gather is not None))
            phases += self._passes([launch.second for launch in batch.launches], self._skips)
        return phases

    def _passes(self, launches: Sequence[Launch], controls: Controls) -> list[Phase]:
        """A launch goes on to its next pass once all launches have measured the totals that it has measured itself."""
        phases, summed = [], 0
        done = {launch: 0 for launch in launches if launch.program.measures}

        def totals_of(launch: Launch) -> int:
            return sum(measure.total_count for measure in launch.program.measures[: done[launch]])

        while now := {it: at for it, at in done.items() if at < len(it.program.measures) and totals_of(it) <= summed}:
            phases.append(Phase(Work.MEASURE, _tasks(now, controls)))
            if sharded := {launch: index for launch, index in now.items() if launch.kind.shard_groups}:
                summing = partial(_sum_across_shards, sharded, self.tensors.grads)
                phases.append(Phase(Work.REDUCE, deque([summing]), spans_ranks=True))
            done |= {launch: index + 1 for launch, index in now.items()}
            measured = min((totals_of(each) for each in done if each.program.total_count), default=0)
            if self.pools is not None and measured > summed:
                phases.append(Phase(Work.REDUCE, deque(self.pools.summing(range(summed, measured)))))
                summed = measured
        return [*phases, Phase(Work.UPDATE, _tasks({it: len(it.program.measures) for it in launches}, controls))]


def _tasks(passes: Mapping[Launch, int], controls: Controls) -> deque[Task]:
    """Each launch's tasks for the pass with its index."""
    tasks: deque[Task] = deque()
    for launch, index in passes.items():
        tasks += launch.tasks(index, controls.get(launch.device))
    return tasks


def _sum_across_shards(passes: Mapping[Launch, int], grads: Sequence[Any]) -> None:
    for partials, keeps_largest in ((Launch.partial_sums, False), (Launch.partial_maxima, True)):
        entries = (entry for launch, index in passes.items() for entry in partials(launch, index))
        # Ranks may keep different members that have no gradient, so those take no part.
        sharding.sum_across_shards([entry for entry in entries if grads[entry[0]] is not None], keeps_largest)
