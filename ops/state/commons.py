"""The slots that hold one number for the whole optimizer. They stand in its groups, where trainers look for them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...accelerator.capture import is_capturing, require_warm_up
from ..options.values import Group
from ..tensors.norms import to_wide, wide_dtype


class _Held(NamedTuple):
    table: Tensor
    """Each group has a row of its own, or else `group["d"] *= 0.5` in a loop would scale one number many times."""
    numbers: dict[str, Tensor]
    """The views of the table that the first group was given."""


class Commons:
    """A pool is the groups that share these numbers, and is known by its first group, whose values count.

    A user, a scheduler or a checkpoint may put other numbers into that group at any time.
    """

    def __init__(self) -> None:
        self._held: dict[int, _Held] = {}
        self._in_graphs: list[Tensor] = []
        """The tables whose addresses CUDA graphs have."""

    def read(self, groups: Sequence[Group], pool: range, names: Sequence[str], device: torch.device) -> Tensor:
        first, held = groups[pool.start], self._held.get(pool.start)
        if held and (held.table.device, len(held.table), list(held.numbers)) != (device, len(pool), list(names)):
            held = None
        if held and all(first.get(name) is each for name, each in held.numbers.items()):
            return held.table[0]
        require_warm_up("the optimizer's own numbers are not on the device yet")
        with torch.inference_mode(False):
            given = (
                torch.as_tensor(first[name], dtype=None if torch.is_tensor(first[name]) else wide_dtype(device))
                for name in names
            )
            vector = torch.stack([to_wide(each.detach(), device).reshape(()) for each in given])
            table = held.table.copy_(vector) if held and self._in_graphs else _for_each(pool, vector)
            self._keep(groups, pool, names, table)
        return table[0]

    def write(self, groups: Sequence[Group], pool: range, new: Tensor) -> None:
        """The groups get new tensors, so that one which a logger has kept keeps its value.

        A CUDA graph has the address of the old ones, so after a capture those are overwritten.
        """
        table, numbers = self._held[pool.start]
        if is_capturing():
            self._in_graphs.append(table)
        new = new if (new.device, new.dtype) == (table.device, table.dtype) else to_wide(new, table.device)
        if self._in_graphs:
            table.copy_(new)
        else:
            with torch.inference_mode(False):
                self._keep(groups, pool, list(numbers), _for_each(pool, new))

    def _keep(self, groups: Sequence[Group], pool: range, names: Sequence[str], table: Tensor) -> None:
        views = iter(table.view(-1).unbind())
        rows = [{name: next(views) for name in names} for _ in pool]
        self._held[pool.start] = _Held(table, rows[0])
        for at, row in zip(pool, rows, strict=True):
            groups[at].update(row)


def _for_each(pool: range, vector: Tensor) -> Tensor:
    return vector.expand(len(pool), -1).clone(memory_format=torch.contiguous_format)
