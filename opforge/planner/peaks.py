"""Adds a recipe's weights, gradients and state to a rehearsed pass, and finds its peaks."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from .. import ops
from ..memory.blocks import divide
from ..memory.parking import BLOCKS_TO_LEAVE, PAGE_BYTES
from ..memory.schedule import AHEAD_IN_FORWARD
from ..ops.backward.buckets import BUCKETS_ON_THE_BUS
from ..ops.backward.parts import default_bucket_bytes
from ..ops.optimizer import stepper_of
from ..ops.state.residence import Residence
from .models import Architecture
from .recipes import Offloading, Recipe
from .rehearsal import Rehearsal, Stretch

PROCESS_BYTES = 7 << 28
"""What Python, torch, transformers and CUDA's libraries hold of the host's memory, once they have trained."""
WORKSPACE_BYTES = 64 << 20
"""cuBLAS keeps 32 MiB for each of the two threads that run a forward and a backward pass."""


class Peaks(NamedTuple):
    gpu: int
    host: int


class Bytes(NamedTuple):
    """What one parameter needs."""

    weights: int
    gradient: int
    state: int
    pinnable_state: int
    """The part of the state that follows an offloaded parameter to the host."""


def bytes_by_name(model: Architecture, recipe: Recipe) -> dict[str, Bytes]:
    """The optimizer itself says what state it would keep."""
    named = dict(model.on_meta.named_parameters())
    optimizer = getattr(ops, recipe.optimizer)(named.values(), **recipe.options)
    sizes = {}
    for (name, param), parameter in zip(named.items(), stepper_of(optimizer).store.parameters(), strict=True):
        state = list(parameter.expected.values()) if param.requires_grad else []
        pinnable = sum(it.nbytes for it in state if Residence.choose(True, it.per, it.nbytes) is Residence.PINNED)
        sizes[name] = Bytes(param.nbytes, param.nbytes * param.requires_grad, sum(it.nbytes for it in state), pinnable)
    return sizes


def peaks_of(
    model: Architecture, recipe: Recipe, sizes: Mapping[str, Bytes], rehearsal: Rehearsal, accumulates: bool
) -> Peaks:
    offloading = recipe.offloading
    travellers = set() if offloading is None else _travellers(model, offloading)
    run = _Run(rehearsal, sizes, travellers, accumulates, parks=offloading is not None and offloading.activations)
    gradients = run.buckets() if recipe.steps_in_backward else run.gradients()
    passing = max(
        stretch.peak + run.fetched(stretch) + gradients[stretch.arrived] - run.parked(stretch)
        for stretch in rehearsal.stretches
    )
    pinned = sum(sizes[name].weights + sizes[name].pinnable_state for name in travellers)
    staying = sum(each.weights + each.state for each in sizes.values()) - pinned
    staying += sum(each.nbytes for each in model.on_meta.buffers())
    pinned += run.pages + (0 if recipe.steps_in_backward else sum(sizes[name].gradient for name in travellers))
    loading = sum(each.weights for each in sizes.values())
    return Peaks(WORKSPACE_BYTES + staying + passing, PROCESS_BYTES + max(loading, pinned))


def _travellers(model: Architecture, offloading: Offloading) -> set[str]:
    division = divide(model.on_meta, model.blocks if offloading.keeps_ends else None, offloading.gpu_blocks)
    return {name for name, param in model.on_meta.named_parameters() if param in division.travellers}


class _Run:
    """What a schedule and a stepper keep on the GPU at each stretch of a pass."""

    def __init__(
        self, rehearsal: Rehearsal, sizes: Mapping[str, Bytes], travellers: set[str], accumulates: bool, parks: bool
    ) -> None:
        self._arrivals, self._sizes, self._travellers = rehearsal.arrivals, sizes, travellers
        self._accumulates, visits = accumulates, rehearsal.visits
        self._moving = [[name for name in visit.params if name in travellers] for visit in visits]
        moving = [sum(sizes[name].weights for name in names) for names in self._moving]
        self._weights = [0 if visit.is_a_lookup else size for visit, size in zip(visits, moving, strict=True)]
        self._lag = max((size for visit, size in zip(visits, moving, strict=True) if visit.is_a_block), default=0)
        self._turn_of = {name: turn for turn, name in enumerate(self._arrivals)}
        inputs = [visit.input_bytes * parks for visit in visits]
        self.pages = sum(math.ceil(size / PAGE_BYTES) * PAGE_BYTES for size in inputs)
        self._inputs_before = list(accumulate(inputs, initial=0))
        self._blocks = [place for place, visit in enumerate(visits) if visit.is_a_block]

    def fetched(self, stretch: Stretch) -> int:
        """The copies of the current stop's weights and of the next stops', and of their earlier gradients."""
        at, weights = stretch.stop, self._weights
        if at < 0:
            return 0
        if not stretch.is_backward:
            # The last stops of the forward pass fetch for the first ones of backward.
            coming = (*weights[at + 1 :], *reversed(weights[:at]))
            return weights[at] + sum(islice(filter(None, coming), AHEAD_IN_FORWARD))
        stops = [at, *islice((earlier for earlier in range(at - 1, -1, -1) if self._moving[earlier]), 1)]
        names = (name for stop in stops for name in self._moving[stop] if self._accumulates)
        awaited = (name for name in names if self._turn_of.get(name, -1) >= stretch.arrived)
        return sum(weights[stop] for stop in stops) + sum(self._sizes[name].gradient for name in awaited)

    def parked(self, stretch: Stretch) -> int:
        """The inputs of blocks that wait on the host. Backward fetches those of one block ahead."""
        reached = bisect_left(self._blocks, stretch.stop + 1)
        gone = reached - BLOCKS_TO_LEAVE
        return self._inputs_before[self._blocks[gone]] if gone > 0 else 0

    def gradients(self) -> list[int]:
        """By the number that have arrived, the gradients that stay on the GPU or are on their way to the host."""
        own = [self._sizes[name].gradient for name in self._arrivals]
        moves = [name in self._travellers for name in self._arrivals]
        staying = list(accumulate((size * (not leaves) for size, leaves in zip(own, moves, strict=True)), initial=0))
        sent = list(accumulate((size * leaves for size, leaves in zip(own, moves, strict=True)), initial=0))
        # A gradient is sent when the next travelling one arrives, and keeps its memory until a block's worth follows.
        totals = sorted(set(sent))
        begun = (totals[max(0, bisect_left(totals, now) - 1)] for now in sent)
        settled = (totals[max(0, bisect_right(totals, each - self._lag) - 1)] for each in begun)
        leaving = [now - before for now, before in zip(sent, settled, strict=True)]
        return [(staying[-1] if self._accumulates else kept) + it for kept, it in zip(staying, leaving, strict=True)]

    def buckets(self) -> list[int]:
        """By the number of gradients that have arrived, what the buckets of step_in_backward hold."""
        return [0, *self._held_by_buckets([self._sizes[name] for name in self._arrivals])]

    def _held_by_buckets(self, arrivals: Sequence[Bytes]) -> Iterator[int]:
        limit = default_bucket_bytes(sum(each.gradient for each in arrivals), bool(self._travellers))
        gradients, weights, state = [0], [0], [0]
        for name, own in zip(self._arrivals, arrivals, strict=True):
            gradients[-1] += own.gradient
            if name in self._travellers:
                weights[-1] += own.weights
                state[-1] += own.pinnable_state
            if gradients[-1] >= limit:
                for by_bucket in (gradients, weights, state):
                    by_bucket.append(0)
            # Full buckets first wait for their copies, and those then take as long to return.
            waiting = BUCKETS_ON_THE_BUS if self._travellers else 1
            yield sum(gradients[-1 - waiting :]) + sum(weights[-1 - 2 * waiting :]) + sum(state[-1 - 2 * waiting : -1])
