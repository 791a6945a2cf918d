"""A launch set is the parameters that one launch updates together, from step to step."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from ...formats.masters import LOW_KEY
from ...rules.staged import StagedProgram
from ..drivers.base import Launch
from ..drivers.columns import Columns
from ..drivers.foreach.launch import FallbackLaunch
from ..drivers.library import Native
from ..drivers.operands import Member, Operands
from ..drivers.staged import StagedLaunch, StagedTables
from ..drivers.table import TableLaunch
from ..tensors import sharding
from ..tensors.norms import wide_dtype
from .step_tensors import StepTensors
from .watch import TensorLayout, TensorWatch, layout_of


class PlannedMember(NamedTuple):
    """What a plan remembers of one checked parameter."""

    member: Member
    native: Native | None
    """The kernels that can update it, or None if it needs the fallback."""
    grad_layout: TensorLayout | None
    """None for a transient member, whose gradient is checked in full at every step."""

    @classmethod
    def of(cls, operands: Operands, native: Native | None) -> "PlannedMember":
        return cls(operands.member, native, None if operands.member.kind.transient else layout_of(operands.grad))


class LaunchSet:
    """A launch set holds none of the user's tensors. Members whose gradients come and go keep their place."""

    def __init__(self, members: Sequence[PlannedMember], native: Native | None, tensors: StepTensors) -> None:
        self.members = members
        self.positions = [planned.member.position for planned in members]
        self.kind = kind = members[0].member.kind
        self._launch: type[Launch] = FallbackLaunch if native is None else native.driver.LAUNCH
        self._library = None if native is None else native.library
        self._ratios = None
        if kind.program.has_ratio:
            dtype = torch.float32 if self._launch.backend == "mps" else wide_dtype(kind.runs_on)
            with torch.inference_mode(False):
                self._ratios = torch.ones(len(members), dtype=dtype, device=kind.runs_on)
        self._table: TableLaunch | StagedTables | None = None
        self._last_sparse: TableLaunch | None = None
        self._keys = list(kind.keys)
        params, states, grads = self._own(tensors, self.positions)
        self._placements = None
        if any(map(sharding.is_dtensor, params)):
            self._placements = list(map(sharding.placement_of, self._written(params, states)))
        written = list(map(sharding.local, self._written(params, states)))
        self._watch = TensorWatch(written, [planned.grad_layout for planned in members])
        # A tensor that is assigned under a compact slot's own name changes nothing that the watch looks at.
        is_compact = kind.variant.blocked or LOW_KEY in kind.keys
        self._key_counts = list(map(len, states)) if is_compact else None
        if native is not None and self._launch.has_table and not kind.transient:
            with torch.inference_mode(False):
                table = self._new_launch(self._columns(range(len(members)), params, states, grads), StagedTables)
            assert isinstance(table, TableLaunch | StagedTables)
            self._table = table

    def launches(self, tensors: StepTensors) -> list[Launch] | None:
        """The launches for this step's gradients, or None if anything else has changed.

        A transient set only checks its parameters and state here, and launches in `transient_launches`.
        """
        own = self._own(tensors, self.positions)
        addresses = self._grad_addresses(*own)
        if addresses is None:
            return None
        if self._table is not None:
            self._table.grad_addresses = addresses
            return [self._table] if any(addresses) else []
        if not any(addresses):
            return []
        present = (list(compress(column, addresses)) for column in (range(len(addresses)), *own))
        return [self._new_launch(self._columns(*present), StagedLaunch)]

    def transient_launches(self, tensors: StepTensors, checked: Mapping[int, Operands]) -> list[Launch]:
        """The launches of a transient set, once its members' gradients have been checked."""
        operands = []
        for index, position in enumerate(self.positions):
            if tensors.grads[position] is not None:
                operands.append(checked[position])
                operands[-1].index = index
        if not operands:
            return []
        columns, last, self._last_sparse = Columns.of(operands), self._last_sparse, None
        launch = last if last is not None and last.renew(columns) else self._new_launch(columns, StagedLaunch)
        if isinstance(launch, TableLaunch) and operands[0].ids is not None:
            tensors.scratch += launch.scratch
            launch.scratch, self._last_sparse = [], launch
        return [launch]

    def _new_launch(self, operands: Columns, staged: type[StagedLaunch]) -> Launch:
        if isinstance(self.kind.program, StagedProgram):
            return staged(self._launch, self._library, operands)
        return self._launch(self._library, operands, self._ratios)

    def unchanged(self, tensors: StepTensors, groups: set[int]) -> list[PlannedMember]:
        """Those members of the given groups whose tensors are as they were checked."""
        members = {index: planned for index, planned in enumerate(self.members) if planned.member.group in groups}
        whole = len(members) == len(self.members)
        if whole and self._grad_addresses(*self._own(tensors, self.positions)) is not None:
            return list(members.values())
        return [planned for index, planned in members.items() if self._is_member_unchanged(index, tensors)]

    @staticmethod
    def _own(tensors: StepTensors, positions: list[int]) -> tuple[list[Any], list[Any], list[Any]]:
        columns = tensors.params, tensors.states, tensors.grads
        if len(positions) == len(tensors.params):
            return columns
        params, states, grads = (list(map(column.__getitem__, positions)) for column in columns)
        return params, states, grads

    def _written(self, params: list[Any], states: list[Any]) -> list[Any]:
        """The parameters, and then every state's tensor under each key in turn."""
        written = list(params)
        for key in self._keys:
            written += map(itemgetter(key), states)
        return written

    def _grad_addresses(self, params: list[Any], states: list[Any], grads: list[Any]) -> "array[int] | None":
        """The addresses of the gradients, or None unless all the members' tensors are as they were checked."""
        watched = self._watched(params, states, grads, slice(None))
        return None if watched is None else self._watch.grad_addresses(*watched)

    def _is_member_unchanged(self, index: int, tensors: StepTensors) -> bool:
        own = slice(index, None, len(self.members))
        if (watched := self._watched(*self._own(tensors, [self.positions[index]]), own)) is None:
            return False
        written, grads = watched
        return self._watch.is_member_unchanged(index, written, grads[0] if grads else None)

    def _watched(
        self, params: list[Any], states: list[Any], grads: list[Any], members: slice
    ) -> tuple[list[Any], list[Any]] | None:
        """The local tensors and gradients that the watch compares. None if a state's keys or a placement changed."""
        try:
            if self._key_counts is not None and list(map(len, states)) != self._key_counts[members]:
                return None
            written = self._written(params, states)
        except (KeyError, TypeError):  # a parameter has lost some or all of its state
            return None
        grads = [] if self.kind.transient else grads
        if self._placements is None:
            return written, grads
        placements = self._placements[members]
        if list(map(sharding.placement_of, written)) != placements or any(
            grad is not None and sharding.placement_of(grad) != placement
            for grad, placement in zip(grads, placements, strict=False)
        ):
            return None
        return list(map(sharding.local, written)), list(map(sharding.local, grads))

    def _columns(self, indices: Sequence[int], params: list[Any], states: list[Any], grads: list[Any]) -> Columns:
        columns = [params, grads, *(list(map(itemgetter(key), states)) for key in self._keys)]
        if self._placements is not None:
            columns = [list(map(sharding.local, column)) for column in columns]
        members = [self.members[index].member for index in indices]
        state = dict(zip(self._keys, columns[2:], strict=True))
        return Columns(members, columns[0], columns[1], state, [None] * len(members), indices)
