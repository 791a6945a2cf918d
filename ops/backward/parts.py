"""Splits an optimizer's parameters into parts that each have a plan, so that a bucket costs what it holds."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from ..options import Mode
from ..runtime.library import Library
from ..runtime.plan import Planner
from . import hazards

_DEFAULT_BUCKETS = 4
_LARGEST_DEFAULT_BUCKET = 512 << 20
"""Each bucket costs the host about as much as a small ordinary step, so there are few."""
_LARGEST_OFFLOADED_BUCKET = 128 << 20
"""The bus is the slowest part then, and small buckets let it start sooner."""


class Part(NamedTuple):
    places: list[int]
    params: list[Tensor]
    planner: Planner


def size_of(param: Tensor) -> int:
    """Of the unsharded tensor, so that all ranks end their buckets alike."""
    return param.numel() * param.element_size()


class Parts:
    """Parameters that first came in one bucket stay together, and so a steady backward has one part for each bucket."""

    def __init__(self, params: list[Tensor], library: Library, mode: Mode) -> None:
        self.params, self._library = params, library
        self.place_of = {id(param): place for place, param in enumerate(params)}
        self.waiting = hazards.must_wait(params)
        self._mode = mode
        self._part_of: dict[int, Part] = {}

    def bucket_bytes(self) -> int:
        if self._mode.bucket_bytes is not None:
            return self._mode.bucket_bytes
        largest = _LARGEST_OFFLOADED_BUCKET if self._mode.offload else _LARGEST_DEFAULT_BUCKET
        total = sum(size_of(param) for param in self.params if param.requires_grad and not is_lazy(param))
        return max(1, min(total // _DEFAULT_BUCKETS, largest))

    def covering(self, params: Sequence[Tensor], limit: int) -> list[Part]:
        new: list[list[Tensor]] = []
        size = limit
        for param in params:
            if id(param) not in self._part_of and id(param) not in self.waiting:
                if size >= limit:
                    new.append([])
                    size = 0
                new[-1].append(param)
                size += size_of(param)
        # One plan must see all that share memory, to run them in order.
        if any(id(param) in self.waiting and id(param) not in self._part_of for param in params):
            new.append([param for param in self.params if id(param) in self.waiting])
        for members in new:
            places = sorted(self.place_of[id(param)] for param in members)
            part = Part(places, [self.params[place] for place in places], Planner(self._library))
            self._part_of |= dict.fromkeys(map(id, members), part)
        return list({id(part): part for part in map(self._part_of.__getitem__, map(id, params))}.values())
