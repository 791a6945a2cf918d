"""Keeps launch tables from step to step, for as long as every tensor is where and what it was.

Users replace parameters' data, gradients, state and groups between steps, and a stale pointer corrupts
memory. So each step reads the address, dtype, device, shape and strides of every tensor again.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from torch import Tensor

from . import sharding
from .cuda import is_capturing
from .describe import UNDESCRIBABLE, reader
from .kernels import Kernels
from .launch import Launch
from .operands import Operands
from .routing import Route, route
from .table import TableLaunch


@dataclass(slots=True)
class Request:
    """One step's tensors, by position."""

    params: list[Tensor]
    grads: list[Any]
    states: list[Any]
    """Each parameter's dictionary of state, or None."""
    structure: Any
    """Whatever else `operands` depends on; compared with ==."""
    operands: Callable[[int], Operands]
    """Checks the tensors at a position that has a gradient, and creates missing state."""
    idle_operands: Callable[[int], Operands | None] = lambda _: None
    """The same for a position without a gradient, if it is ready for one. Never raises or creates state."""


class _Resident:
    """A launch table, and what it assumes of its tensors."""

    def __init__(self, launch: TableLaunch, members: Sequence[Operands], request: Request) -> None:
        self.launch = launch
        self._describe = reader()
        self._state_getters = [itemgetter(name) for name in members[0].state]
        self._holds_all = launch.positions == list(range(len(request.params)))
        self._sharded = any(map(sharding.is_dtensor, self._pick(request.params)))
        self._placements = list(map(sharding.placement_of, self._written(request))) if self._sharded else None
        self._description = self._describe([tensor for column in _columns(members) for tensor in column])
        # A member without a gradient is expected to get one like its parameter.
        stand_ins = [member.param if member.grad is None else member.grad for member in members]
        self._grad_layouts = self._describe(stand_ins)[1]

    def rebind(self, request: Request) -> bool:
        """Points the table at this step's gradients; False if anything else has changed."""
        try:
            written, grads = self._written(request), self._pick(request.grads)
            if self._placements is not None:
                if list(map(sharding.placement_of, written)) != self._placements or any(
                    grad is not None and sharding.placement_of(grad) != placement
                    for grad, placement in zip(grads, self._placements, strict=False)
                ):
                    return False
                written, grads = list(map(sharding.local, written)), list(map(sharding.local, grads))
            if self._describe(written) != self._description:
                return False
            addresses, layouts = self._describe(grads)
        except (KeyError, *UNDESCRIBABLE):
            return False
        if layouts != self._grad_layouts and not _agree_where_present(layouts, self._grad_layouts):
            return False
        self.launch.bind_grads(addresses)
        return True

    def _pick(self, values: list[Any]) -> list[Any]:
        return values if self._holds_all else [values[position] for position in self.launch.positions]

    def _written(self, request: Request) -> list[Any]:
        written, states = list(self._pick(request.params)), self._pick(request.states)
        for getter in self._state_getters:
            written += map(getter, states)
        return written


def _columns(members: Sequence[Operands]) -> "zip[tuple[Tensor, ...]]":
    return zip(*(member.written for member in members), strict=True)


def _agree_where_present(layouts: "array[int]", expected: "array[int]") -> bool:
    return all(layout in (0, other) for layout, other in zip(layouts, expected, strict=True))


class Planner:
    """Turns requests into launches. Dense native tensors reside in tables; the rest are routed at each step."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._rule = kernels.builder.RULE
        self._structure: Any = None
        self._residents: list[_Resident] = []
        self._visitors: list[int] = []

    def launches(self, request: Request) -> list[Launch]:
        if is_capturing():
            # The graph writes a table of its own at every replay, and the eager plan stays as it is.
            return self._visit(self._route(request, range(len(request.params))))
        launches = self._reuse(request)
        return self._replan(request) if launches is None else launches

    def _route(self, request: Request, positions: Sequence[int]) -> list[Route]:
        return route(self.kernels, [request.operands(at) for at in positions if request.grads[at] is not None])

    def _visit(self, routes: Sequence[Route]) -> list[Launch]:
        return [each.launch(self._rule) for each in routes]

    def _reuse(self, request: Request) -> list[Launch] | None:
        if request.structure != self._structure or not all(each.rebind(request) for each in self._residents):
            return None
        launches: list[Launch] = [resident.launch for resident in self._residents]
        if not self._visitors:
            return launches
        routes = self._route(request, self._visitors)
        return None if any(map(_can_reside, routes)) else launches + self._visit(routes)

    def _replan(self, request: Request) -> list[Launch]:
        self._structure, self._residents = None, []
        # Parameters whose gradients come and go keep their place, so that each change costs no new plan.
        candidates = (
            request.idle_operands(position) if grad is None else request.operands(position)
            for position, grad in enumerate(request.grads)
        )
        routes = route(self.kernels, [operands for operands in candidates if operands is not None])
        launches = self._visit(routes)
        self._residents = [
            _Resident(launch, each.members, request)
            for each, launch in zip(routes, launches, strict=True)
            if _can_reside(each) and isinstance(launch, TableLaunch)
        ]
        resident = {position for each in self._residents for position in each.launch.positions}
        self._visitors = [position for position in range(len(request.params)) if position not in resident]
        self._structure = request.structure
        return launches


def _can_reside(each: Route) -> bool:
    first = each.members[0]
    return each.native is not None and each.native[0].KEEPS_TABLES and first.rows is None and not first.transient
