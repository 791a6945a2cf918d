"""Sorts one step's tensors into launches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...op_builder import Rule
from .fallback.launch import FallbackLaunch
from .kernels import Kernels
from .launch import Backend, Launch
from .operands import Operands, sharing_memory


class Route(NamedTuple):
    native: tuple[Backend, Any] | None
    members: list[Operands]

    def launch(self, rule: Rule) -> Launch:
        if self.native is None:
            return FallbackLaunch(rule, self.members)
        backend, library = self.native
        return backend.launch(rule, library, self.members)


def route(kernels: Kernels, everything: Sequence[Operands]) -> list[Route]:
    """Builds any kernel that is missing. Members without a gradient only join a table that exists anyway."""
    present = [operands for operands in everything if operands.grad is not None]
    kernels.require((operands.param.device, operands.variant) for operands in present)
    shared = sharing_memory(everything)
    routes: dict[tuple[Any, ...], Route] = {}
    for operands in present:
        native = None if operands.position in shared else kernels.native_for(operands)
        key = _launch_key(operands)
        if native is None:
            alone = operands.position in shared or operands.rows is not None
            key = (operands.position,) if alone else (*key, operands.group, operands.exempt_from_decay)
        if key not in routes:
            routes[key] = Route(native, [])
        routes[key].members.append(operands)
    for operands in everything:
        if operands.grad is None and operands.position not in shared:
            existing = routes.get(_launch_key(operands))
            backend = existing.native[0] if existing and existing.native else None
            if existing and backend and backend.KEEPS_TABLES and operands.is_addressable():
                existing.members.append(operands)
    return list(routes.values())


def _launch_key(operands: Operands) -> tuple[Any, ...]:
    return (
        operands.param.device,
        operands.variant,
        operands.shard_groups,
        operands.transient,
        *operands.state,
    )
