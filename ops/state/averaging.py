"""`optimizer.averaged()`: lends the model the averages that `ema_decay` keeps."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...accelerator.room import Need
from ...formats.noise import NEAREST
from ...rules.program import AVERAGE
from ...signals import SignalsHeld
from ..tensors import sharding
from . import masters
from .parameter import Parameter
from .store import StateStore


@contextlib.contextmanager
def lending_averages(store: StateStore) -> Iterator[None]:
    store.require_own_weights("another averaged()")
    store.require_models_weights("averaged()")
    parameters = [] if store.options.choices.has_own_ema_decay else list(store.parameters())
    # While a group's ema_decay is None its averages stand still, but they are still there.
    kept = [each for each in parameters if not each.has_rule_slot(AVERAGE) and _average_of(store, each) is not None]
    if not kept and not any(slot.is_average for each in parameters for slot in each.program.slots):
        raise ValueError("there is no average of the weights. Construct the optimizer with ema_decay=0.999.")
    # A parameter that has never been updated is its own average.
    kept = [each for each in kept if each.tensor not in store.records.placeholders]
    averages = {each.tensor: _average_of(store, each) for each in kept}
    on_host = sum(_shard(each.tensor).nbytes for each in kept if each.is_offloaded)
    Need("keeping the trained weights during averaged()", on_host, on_host).require()
    own = {it.tensor: _shard(it.tensor).to("cpu" if it.is_offloaded else it.runs_on, copy=True) for it in kept}

    def give_back() -> None:
        with SignalsHeld():
            if store.lent_averages is averages:
                _write(own, dict.fromkeys(own, NEAREST))
                store.lent_averages = None

    try:
        with SignalsHeld():
            store.lent_averages = averages
            _write(averages, {each.tensor: each.layout.storage.rounding for each in kept})
        yield
        give_back()  # An interrupt may land just before the call below, which alone would then not happen.
    finally:
        give_back()


def _average_of(store: StateStore, parameter: Parameter) -> Any:
    return store.entries.get(parameter.tensor, {}).get(AVERAGE)


def _shard(tensor: Tensor) -> Tensor:
    shard: Tensor = sharding.local(tensor)
    return shard.detach()


def _write(sources: dict[Tensor, Tensor], roundings: dict[Tensor, int]) -> None:
    for param, source in sources.items():
        # The shard is looked up only now, since model.to() inside the block gives a parameter new memory.
        masters.round_into(_shard(param), _shard(source), roundings[param])
    torch.clear_autocast_cache()  # Autocast would otherwise go on using what it has cast from the other weights.
    torch_private.reshard_fsdp2_owners(sources)
