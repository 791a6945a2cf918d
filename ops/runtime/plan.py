"""Keeps launch tables from step to step, for as long as every tensor is where and what it was.

Users replace parameters' data, gradients, state and groups between steps, and a stale pointer corrupts
memory. So each step reads the address, dtype, device, shape and strides of every tensor again.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import sharding
from .cuda import is_capturing
from .describe import UNDESCRIBABLE, describe_in_python, flatten, reader
from .kernels import Kernels
from .launch import Launch
from .operands import Operands
from .routing import Route, route
from .table import TableLaunch

_LARGEST_OFFSET = 1 << 40
_NOTHING = torch.empty(0, device="cpu")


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
    late_checks: list[Callable[[], None]] = field(default_factory=list)
    """Those that wait for a GPU. They come last, so that the launches are prepared while it is still busy."""

    def finish_checks(self) -> None:
        for check in self.late_checks:
            check()


class _Resident:
    """A route that has been checked, and what it assumes of its tensors. It holds none of them."""

    def __init__(self, checked: Route, launch: Launch, request: Request) -> None:
        members = checked.members
        self.positions = launch.positions
        self._rule, self._native = launch.rule, checked.native
        keeps_table = checked.native is not None and checked.native[0].KEEPS_TABLES
        self.table = launch if keeps_table and isinstance(launch, TableLaunch) else None
        self._blanks = [] if self.table else [member.with_tensors(_NOTHING, None, {}) for member in members]
        # Beside other launches, the compiled reader would save too little to be worth a build.
        self._describe = reader() if self.table else describe_in_python
        self._state_names = list(members[0].state)
        self._holds_all = self.positions == list(range(len(request.params)))
        sharded = any(map(sharding.is_dtensor, self._pick(request.params)))
        self._placements = list(map(sharding.placement_of, flatten(*self._written(request)))) if sharded else None
        params, states = [member.param for member in members], [member.state for member in members]
        self._description = self._describe(params, states, self._state_names)
        # A member without a gradient is expected to get one like its parameter.
        stand_ins = [member.param if member.grad is None else member.grad for member in members]
        self._grad_addresses, self._grad_layouts = self._describe(stand_ins, [], [])
        # conj().imag is negated lazily. Only with a single element can it keep the layout that was planned for.
        self._singles = [index for index, member in enumerate(members) if checked.native and member.param.numel() == 1]

    def launches(self, request: Request) -> list[Launch] | None:
        """For this step's gradients; None if anything else has changed."""
        try:
            written, grads = self._written(request), self._pick(request.grads)
            if self._placements is not None:
                tensors = flatten(*written)
                if list(map(sharding.placement_of, tensors)) != self._placements or any(
                    grad is not None and sharding.placement_of(grad) != placement
                    for grad, placement in zip(grads, self._placements, strict=False)
                ):
                    return None
                written, grads = (list(map(sharding.local, tensors)), [], []), list(map(sharding.local, grads))
            if self._describe(*written) != self._description:
                return None
            addresses, layouts = self._describe(grads, [], [])
        except UNDESCRIBABLE:
            return None
        if layouts != self._grad_layouts and not _agree_where_present(layouts, self._grad_layouts):
            return None
        if addresses != self._grad_addresses and _any_freed(grads, addresses):
            return None
        if any(grads[index] is not None and grads[index].is_neg() for index in self._singles):
            return None
        self._grad_addresses = addresses
        if self.table is not None:
            self.table.bind_grads(addresses)
            return [self.table]
        members, tensors = [], flatten(*written)
        for index, (blank, grad) in enumerate(zip(self._blanks, grads, strict=True)):
            if grad is not None:
                param, *state = tensors[index :: len(grads)]
                members.append(blank.with_tensors(param, grad, dict(zip(self._state_names, state, strict=True))))
        return [Route(self._native, members).launch(self._rule)] if members else []

    def _pick(self, values: list[Any]) -> list[Any]:
        return values if self._holds_all else [values[position] for position in self.positions]

    def _written(self, request: Request) -> tuple[list[Any], list[Any], list[str]]:
        return self._pick(request.params), self._pick(request.states), self._state_names


def _agree_where_present(layouts: "array[int]", expected: "array[int]") -> bool:
    return all(layout in (0, other) for layout, other in zip(layouts, expected, strict=True))


def _any_freed(grads: list[Any], addresses: "array[int]") -> bool:
    """A view of freed storage keeps its layout, and has its offset for an address."""
    return min(addresses) < _LARGEST_OFFSET and any(
        0 < address < _LARGEST_OFFSET and grad.numel() and not grad.untyped_storage().data_ptr()
        for grad, address in zip(grads, addresses, strict=True)
    )


class Planner:
    """Turns requests into launches. Dense tensors reside in the plan; the rest are routed at each step."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._rule = kernels.builder.RULE
        self._structure: Any = None
        self._residents: list[_Resident] = []
        self._visitors: list[int] = []

    def launches(self, request: Request) -> list[Launch]:
        if is_capturing():
            return self._capture(request)
        launches = self._reuse(request)
        return self._replan(request) if launches is None else launches

    def _route(self, request: Request, positions: Sequence[int]) -> list[Route]:
        return route(self.kernels, [request.operands(at) for at in positions if request.grads[at] is not None])

    def _visit(self, routes: Sequence[Route]) -> list[Launch]:
        return [each.launch(self._rule) for each in routes]

    def _capture(self, request: Request) -> list[Launch]:
        """The graph writes a table of its own at every replay, and the eager plan stays as it is."""
        routes = self._route(request, range(len(request.params)))
        for first in (each.members[0] for each in routes):
            if not first.param.is_cuda:
                raise ValueError(
                    f"parameter {first.position} is on {first.param.device}, where a CUDA graph cannot update it. "
                    "Give it an optimizer of its own, outside the graph."
                )
        return self._visit(routes)

    def _reuse(self, request: Request) -> list[Launch] | None:
        if request.structure != self._structure:
            return None
        launches: list[Launch] = []
        for resident in self._residents:
            if (own := resident.launches(request)) is None:
                return None
            launches += own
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
        # Residents first, as in later steps: sums across launches must not depend on when the plan was made.
        routes = route(self.kernels, [operands for operands in candidates if operands is not None])
        routes.sort(key=lambda each: not _can_reside(each))
        launches = self._visit(routes)
        self._residents = [
            _Resident(each, launch, request) for each, launch in zip(routes, launches, strict=True) if _can_reside(each)
        ]
        resident = {position for each in self._residents for position in each.positions}
        self._visitors = [position for position in range(len(request.params)) if position not in resident]
        self._structure = request.structure
        return launches


def _can_reside(each: Route) -> bool:
    return each.members[0].rows is None and not each.members[0].transient
