"""The state that torch.distributed.checkpoint asks for, so that it has tensors to load into.

It asks with a step on gradients of zero at a learning rate of 0. That step is not counted. Its state holds the weights
of a model that is about to be replaced, so whatever a checkpoint does not overwrite is made anew from the loaded ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...accelerator.capture import is_capturing
from ...rules.program import AVERAGE
from ..options.family import StateEntry
from ..options.values import Group
from ..tensors import sharding
from ..tensors.norms import to_wide
from .master_keeper import MASTER_KEYS
from .store import StateRecords, StateStore


def is_asked_for(groups: Sequence[Group]) -> bool:
    """Whether an optimizer's first step is that one. Only at a learning rate of 0 does it wait for the device."""
    if any((isinstance(group["lr"], Tensor) and not group["lr"].is_cpu) or group["lr"] != 0 for group in groups):
        return False
    trained = [param for group in groups for param in group["params"] if param.requires_grad]
    if not trained or not all(_is_dense(param.grad) for param in trained):
        return False
    flags = [
        (at, sharding.shard_of(f"parameter {at}", param).groups, _has_nonzero(param.grad))
        for at, param in enumerate(trained)
    ]
    # A rank's own shards may be empty, and all ranks must decide alike.
    sharding.sum_across_shards([each for each in flags if each[1]])
    return not any(flag for *_, flag in flags)


def make(store: StateStore) -> None:
    store.need().require()
    for parameter in store.parameters():
        if (grad := parameter.tensor.grad) is not None:
            parameter.admit_gradient(store.options.family, grad)
            mark(store.records, parameter.tensor, store.make_ready(parameter))


def mark(records: StateRecords, param: Tensor, entry: StateEntry) -> None:
    records.placeholders[param] = _checksum(entry[AVERAGE]) if isinstance(entry.get(AVERAGE), Tensor) else None


def renew(store: StateStore) -> None:
    """Makes anew what the placeholders hold of the weights, since a model may have been loaded since."""
    for parameter in () if is_capturing() else store.parameters():
        if parameter.tensor in store.records.placeholders and (entry := store.entries.get(parameter.tensor)):
            declared = store.options.family.host.rule_for(parameter.options).slots
            for (name, key), slot in zip(parameter.slot_keys.items(), parameter.program.slots, strict=True):
                if slot.is_average or (slot.name in declared and callable(declared[slot.name].init)):
                    entry[name] = None if key == name else store.first_value(parameter, name)
            store.make_ready(parameter)
    store.records.placeholders.clear()


def forget_unmade(store: StateStore, param: Tensor, entry: dict[str, Any]) -> None:
    """Marks or removes, in a loaded entry, what is still the placeholder that the optimizer gave out."""
    if param not in (checksums := store.records.placeholders):
        return
    average = entry.get(AVERAGE)
    if isinstance(average, Tensor) and sharding.local(average).numel() and checksums[param] == _checksum(average):
        del entry[AVERAGE]
    # torch saves SGD and Muon without a count, so only their zeros show that no step has made them.
    if entry.keys() - {*MASTER_KEYS} == {"momentum_buffer"} and not _has_nonzero(entry["momentum_buffer"]):
        entry["step"] = 0


def _checksum(values: Tensor) -> int:
    """The sum wraps around, and so is the same in any order and on any device."""
    return int(sharding.local(values).reshape(-1).view(torch.int32).sum(dtype=torch.int32))


def _is_dense(grad: Tensor | None) -> bool:
    return grad is not None and grad.layout == torch.strided and not sharding.local(grad).is_meta


def _has_nonzero(tensor: Tensor) -> Tensor:
    """1 or 0 for this rank's shard, as a number that ranks can add up."""
    shard = sharding.local(tensor)
    return to_wide(shard.any(), shard.device)
