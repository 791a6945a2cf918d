"""Runs one step's passes, on any mix of backends."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress, repeat
from operator import is_not
from typing import cast

import torch
from torch import Tensor

from ...op_builder.toolchains.cuda_module import DriverError
from . import matrices, sharding
from .bucket import Request
from .drivers.base import Done, Launch, Task
from .drivers.staged import StagedLaunch
from .settings import Settings


def configure(request: Request, launches: Sequence[Launch], settings: Sequence[Settings], step: int = 0) -> None:
    """The last chance to refuse the step."""
    if staged := [launch for launch in launches if launch.is_staged]:
        request.batches = matrices.batches_of(cast("list[StagedLaunch]", staged), request.grads)
    for launch in launches:
        launch.configure(settings, step)
    if request.range_checks and not all(launch.vouches_for_ids() for launch in launches):
        for check in request.range_checks:
            check()


def run_passes(request: Request, launches: Sequence[Launch], controls: Mapping[torch.device, Tensor]) -> None:
    """This is where the user's tensors change. Once it has begun, an interrupt waits until it is over."""
    request.reader.count_changes(request.params, request.grads)
    if sharding.in_job():
        changed = list(compress(request.params, map(is_not, request.grads, repeat(None))))
        torch.autograd.graph.increment_version(sharding.shards_among(changed))

    batches: Sequence[matrices.MatrixBatch] = request.batches
    tasks = _passes(request, [each for each in launches if not each.is_staged] if batches else launches, controls)
    # A second stage is skipped with the rest, but what it reads is no gradient to unscale or clip.
    skips = {device: torch.stack([torch.ones_like(each[1]), each[1]]) for device, each in controls.items() if batches}
    for batch in batches:
        tasks += _passes(request, [launch.first for launch in batch.launches], controls)
        tasks += batch.tasks()
        for launch in batch.launches:
            tasks += launch.tasks(0, skips.get(launch.device))
    # A collective cannot be started again: the other ranks may have left it.
    has_collectives = any(launch.kind.shard_groups and launch.program.measures for launch in launches)
    _run(tasks) if has_collectives or any(batch.gather for batch in batches) else run_whole(tasks)


def run_whole(tasks: deque[Task]) -> None:
    """An interrupt takes effect once the tasks are over."""
    try:
        _run(tasks)
    except BaseException as error:
        if not isinstance(error, DriverError):
            _run(tasks)
        raise


def _passes(request: Request, launches: Sequence[Launch], controls: Mapping[torch.device, Tensor]) -> deque[Task]:
    tasks: deque[Task] = deque()
    for index in range(max((len(launch.program.measures) for launch in launches), default=0)):
        measuring = [launch for launch in launches if index < len(launch.program.measures)]
        for launch in measuring:
            tasks += launch.tasks(index, controls.get(launch.device))
        if sharded := [launch for launch in measuring if launch.kind.shard_groups]:
            tasks.append(partial(_sum_across_shards, request, sharded, index))
    for launch in launches:
        tasks += launch.tasks(len(launch.program.measures), controls.get(launch.device))
    return tasks


def _run(tasks: deque[Task]) -> None:
    while tasks:
        tasks[0](tasks.popleft)


def _sum_across_shards(request: Request, launches: Sequence[Launch], index: int, done: Done) -> None:
    # Ranks may keep different members that have no gradient, so those take no part.
    entries = (entry for launch in launches for entry in launch.partial_sums(index))
    sharding.sum_across_shards([entry for entry in entries if request.grads[entry[0]] is not None])
    done()
