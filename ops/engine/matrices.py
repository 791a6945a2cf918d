"""Brings the temporaries of staged launches together as batches of whole matrices, for torch to work on."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..drivers.operands import batch_elements
from ..drivers.staged import StagedLaunch
from . import gathering
from .newton_schulz import NewtonSchulz, aligned


class MatrixBatch:
    """One step's tensors of one batch. Ranks may have sorted them into different launches, so position orders them."""

    def __init__(self, launches: Sequence[StagedLaunch], positions: Sequence[int], turn: int) -> None:
        """`turn` counts the tensors of earlier batches, so that the ranks take turns at owning them."""
        self.launches, self._positions, launch = launches, positions, launches[0]
        self.place = launch.device, launch.dtypes[1]
        assert launch.batch is not None and launch.program.between is not None
        self._work, self._written_in = NewtonSchulz(*launch.program.between), launch.dtypes[0]
        first_cut = len(launch.local_shape) - 2 if launch.program.stacked else 0
        self.gather = gathering.plan(*launch.batch[1:], launch.local_shape, first_cut, len(positions), turn)
        self._local_shape = launch.local_shape
        count, *shape = self.gather.owned_shape if self.gather else (len(positions), *launch.local_shape)
        self._matrix = (shape[first_cut], math.prod(shape[first_cut + 1 :]))
        self._at_a_time = max(1, batch_elements(launch.device) // max(1, math.prod(self._matrix)))
        self._staged_size = len(positions) * launch.local_shape.numel()
        room = self._work.room(min(count * math.prod(shape[:first_cut]), self._at_a_time), *self._matrix)
        self.size = aligned(max(1, self._staged_size)) + room

    def attach(self, workspace: Tensor) -> None:
        self._temporaries = workspace[: self._staged_size].view(len(self._positions), self._local_shape.numel())
        self._room = workspace[aligned(max(1, self._staged_size)) :]
        row_of = {position: row for row, position in enumerate(self._positions)}
        for launch in self.launches:
            launch.attach(self._temporaries, row_of)

    def run(self) -> None:
        if self.gather is None:
            self._work_on(self._temporaries)
        else:
            self.gather.run(self._temporaries.view(len(self._positions), *self._local_shape), self._work_on)

    def _work_on(self, tensors: Tensor) -> None:
        for part in tensors.view(-1, *self._matrix).split(self._at_a_time) if tensors.numel() else ():
            self._work.run(part, self._written_in, self._room)


def batches_of(launches: Sequence[StagedLaunch], grads: Sequence[Any]) -> list[MatrixBatch]:
    """The batches run one after another, and share one workspace. It is allocated before any weight has changed."""
    by_batch: dict[Any, list[StagedLaunch]] = {}
    for launch in launches:
        by_batch.setdefault((launch.batch, launch.program.between, launch.device, *launch.dtypes), []).append(launch)
    present = [
        (sorted(at for launch in own for at in launch.positions if grads[at] is not None), own)
        for own in by_batch.values()
    ]
    batches, turn = [], 0
    for positions, own in sorted(present, key=lambda each: each[0][0]):
        batches.append(MatrixBatch(own, positions, turn))
        turn += len(positions)
    for device, dtype in dict.fromkeys(batch.place for batch in batches):
        here = [batch for batch in batches if batch.place == (device, dtype)]
        workspace = torch.empty(max(batch.size for batch in here), dtype=dtype, device=device)
        for batch in here:
            batch.attach(workspace)
    return batches
