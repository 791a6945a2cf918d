"""Splits an optimizer's parameters into parts that each have an engine.

A bucket's cost then follows its own size, and not the model's.
"""

from collections.abc import Iterable, Sequence
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from ...accelerator import pinned
from ..drivers.library import Library
from ..engine.engine import Engine
from ..engine.shares import Division
from ..options.description import Mode
from . import aliases

_DEFAULT_BUCKETS = 4
_LARGEST_DEFAULT_BUCKET = 512 << 20
"""Each bucket costs the host about as much as a small ordinary step, so there are few."""
_LARGEST_OFFLOADED_BUCKET = 128 << 20
"""With offload the bus is the slowest part, and small buckets let it start sooner."""


class Part(NamedTuple):
    places: list[int]
    params: list[Tensor]
    engine: Engine


def size_of(param: Tensor) -> int:
    """The bytes of the unsharded tensor, so that all ranks end their buckets alike."""
    return 0 if is_lazy(param) else param.numel() * param.element_size()


def trained_bytes(params: Iterable[Tensor]) -> int:
    return sum(size_of(param) for param in params if param.requires_grad)


def default_bucket_bytes(trained: int, is_offloaded: bool) -> int:
    largest = _LARGEST_OFFLOADED_BUCKET if is_offloaded else _LARGEST_DEFAULT_BUCKET
    return max(1, min(trained // _DEFAULT_BUCKETS, largest))


class Parts:
    """Parameters that first came in one bucket stay together, and so a steady backward has one part for each bucket."""

    def __init__(self, params: list[Tensor], library: Library, mode: Mode) -> None:
        self.params, self._library = params, library
        self.place_of = {id(param): place for place, param in enumerate(params)}
        self.sizes: dict[int, int] = {}
        """Each parameter's bytes by its id, in the parameters' order."""
        self.waiting: set[int] = set()
        """The ids of the parameters that are safe to update only in step()."""
        self.has_pinned_weights = False
        """Whether some of the parameters belong to an offloaded model."""
        self._addresses: list[int] | None = None
        self._mode = mode
        self._part_of: dict[int, Part] = {}
        self.follow_memory()

    def follow_memory(self) -> None:
        """Checks the parameters' memory again: assigning to `.data` can tie, untie or convert them at any time."""
        if (addresses := aliases.addresses_of(self.params)) != self._addresses:
            if (waiting := aliases.sharing_memory(self.params)) != self.waiting:
                self.waiting, self._part_of = waiting, {}
            self.sizes = {id(param): size_of(param) for param in self.params}
            self._addresses, self.has_pinned_weights = addresses, any(map(pinned.holds, self.params))

    def division(self) -> Division:
        total = sum(compress(self.sizes.values(), map(attrgetter("requires_grad"), self.params)))
        is_offloaded = bool(self._mode.offload) or self.has_pinned_weights
        return Division(self._mode.bucket_bytes or default_bucket_bytes(total, is_offloaded), total)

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
        # One plan must see all the parameters that share memory, to run them in order.
        if any(id(param) in self.waiting and id(param) not in self._part_of for param in params):
            new.append([param for param in self.params if id(param) in self.waiting])
        for members in new:
            places = sorted(self.place_of[id(param)] for param in members)
            part = Part(places, [self.params[place] for place in places], Engine(self._library, resumes=False))
            self._part_of |= dict.fromkeys(map(id, members), part)
        return list({id(part): part for part in map(self._part_of.__getitem__, map(id, params))}.values())
