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
        if not self._batches:
            return self._passes(self.launches, controls)
        phases = self._passes([each for each in self.launches if not isinstance(each, StagedLaunch)], controls)
        # A second stage is skipped with the rest, but what it reads is no gradient to unscale or clip.
        self._skips = {device: torch.stack([torch.ones_like(it[1]), it[1]]) for device, it in controls.items()}
        for batch in self._batches:
            phases += self._passes([launch.first for launch in batch.launches], controls)
            phases.append(Phase(Work.MATRIX, deque([batch.run]), spans_ranks=batch.gather is not None))
            phases.append(Phase(Work.UPDATE, _tasks(batch.launches, 0, self._skips)))
        return phases

    def _passes(self, launches: Sequence[Launch], controls: Controls) -> list[Phase]:
        phases = []
        for index in range(max((len(launch.program.measures) for launch in launches), default=0)):
            measuring = [launch for launch in launches if index < len(launch.program.measures)]
            phases.append(Phase(Work.MEASURE, _tasks(measuring, index, controls)))
            if sharded := [launch for launch in measuring if launch.kind.shard_groups]:
                summing = partial(_sum_across_shards, sharded, index, self.tensors.grads)
                phases.append(Phase(Work.REDUCE, deque([summing]), spans_ranks=True))
        return [*phases, Phase(Work.UPDATE, _tasks(launches, None, controls))]


def _tasks(launches: Sequence[Launch], index: int | None, controls: Controls) -> deque[Task]:
    """The launches' tasks for the pass with this index, or for their last pass."""
    tasks: deque[Task] = deque()
    for launch in launches:
        tasks += launch.tasks(len(launch.program.measures) if index is None else index, controls.get(launch.device))
    return tasks


def _sum_across_shards(launches: Sequence[Launch], index: int, grads: Sequence[Any]) -> None:
    # Ranks may keep different members that have no gradient, so those take no part.
    entries = (entry for launch in launches for entry in launch.partial_sums(index))
    sharding.sum_across_shards([entry for entry in entries if grads[entry[0]] is not None])
