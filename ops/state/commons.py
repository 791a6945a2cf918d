"""The slots that hold one number for the whole optimizer. They stand in its groups, where trainers look for them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...accelerator.capture import is_capturing, require_warm_up
from ..options.values import Group
from ..tensors.norms import to_wide, wide_dtype


class _Held(NamedTuple):
    vector: Tensor
    numbers: dict[str, Tensor]
    """The views of the vector that the groups were given."""


class Commons:
    """A pool is the groups that share these numbers, and is known by its first group, whose values count.

    A user, a scheduler or a checkpoint may put other numbers into that group at any time.
    """

    def __init__(self) -> None:
        self._held: dict[int, _Held] = {}
        self._is_in_a_graph = False

    def read(self, groups: Sequence[Group], pool: range, names: Sequence[str], device: torch.device) -> Tensor:
        first, held = groups[pool.start], self._held.get(pool.start)
        is_usable = held is not None and held.vector.device == device and list(held.numbers) == list(names)
        if held is not None and is_usable and all(first.get(name) is each for name, each in held.numbers.items()):
            return held.vector
        require_warm_up("the optimizer's own numbers are not on the device yet")
        with torch.inference_mode(False):
            given = (
                torch.as_tensor(first[name], dtype=None if torch.is_tensor(first[name]) else wide_dtype(device))
                for name in names
            )
            vector = torch.stack([to_wide(each.detach(), device).reshape(()) for each in given])
            self._keep(
                groups, pool, names, held.vector.copy_(vector) if held and is_usable and self._is_in_a_graph else vector
            )
        return self._held[pool.start].vector

    def write(self, groups: Sequence[Group], pool: range, new: Tensor) -> None:
        """The groups get new tensors, so that one which a logger has kept keeps its value.

        A CUDA graph has the address of the old ones, so after a capture those are overwritten.
        """
        held = self._held[pool.start]
        self._is_in_a_graph |= is_capturing()
        new = (
            new
            if (new.device, new.dtype) == (held.vector.device, held.vector.dtype)
            else to_wide(new, held.vector.device)
        )
        if self._is_in_a_graph:
            held.vector.copy_(new)
        else:
            with torch.inference_mode(False):
                self._keep(groups, pool, list(held.numbers), new.clone())

    def _keep(self, groups: Sequence[Group], pool: range, names: Sequence[str], vector: Tensor) -> None:
        held = self._held[pool.start] = _Held(vector, dict(zip(names, vector.unbind(), strict=True)))
        for at in pool:
            groups[at].update(held.numbers)
