"""An optimizer's state and masters, read and written in fp32 whatever their formats."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...formats.masters import LOW_KEY
from ..tensors import sharding
from ..tensors.checks import HALF_DTYPES, check_tensor
from . import conversion
from .parameter import Parameter
from .store import StateStore


def full_state(store: StateStore, param: Tensor) -> dict[str, Tensor]:
    store.require_own_weights("full_state()")
    parameter, state = store.find(param), store.entries.get(param, {})
    conversion.require_whole(parameter, state)
    result = {}
    for name, slot in zip(parameter.slot_keys, parameter.program.slots, strict=True):
        if (values := conversion.slot_values(parameter, state, name)) is None:
            continue
        shard, shape = sharding.local(values).detach(), sharding.local(param).shape
        if slot.per == "row" and parameter.layout.holds_tables:
            shard = shard.reshape(shard.shape + (1,) * (len(shape) - shard.dim()))
        dtype = torch.complex64 if shard.is_complex() else torch.float32
        result[name] = conversion.placed(parameter, shard.expand(shape).to(dtype, copy=True))
    master = store.masters.values(parameter, state)
    return result if master is None else result | {"master": master}


def master_state_dict(store: StateStore, model: Module) -> dict[str, Any]:
    store.require_models_weights("master_state_dict()")
    live, exported = model.state_dict(keep_vars=True), dict[int, Tensor]()
    parameters = _parameters_in(store, live)
    for tensor in live.values():
        if not isinstance(tensor, Tensor) or id(tensor) in exported:
            continue
        values = (store.lent_averages or {}).get(tensor)
        if values is None and (parameter := parameters.get(id(tensor))) and (state := store.entries.get(tensor)):
            values = store.masters.values(parameter, state)
        values = sharding.whole(tensor.detach() if values is None else values)
        dtype = torch.float32 if values.dtype in HALF_DTYPES else values.dtype
        exported[id(tensor)] = values.to("cpu", dtype, copy=True)
    live.update({key: exported.get(id(value), value) for key, value in live.items()})
    return live


def load_masters(store: StateStore, model: Module, state_dict: Mapping[str, Any]) -> None:
    store.require_models_weights("load_masters()")
    _require_masters(store)
    live = model.state_dict(keep_vars=True)
    parameters = _parameters_in(store, live)
    # Tied weights need to be there only once, as safetensors saves them.
    given = {
        id(live[key]): (live[key], value) for key, value in state_dict.items() if isinstance(live.get(key), Tensor)
    }
    missing = [key for key, value in live.items() if key not in state_dict and id(value) not in given]
    for problem, keys in (("lacks", missing), ("has the unknown key", [key for key in state_dict if key not in live])):
        if keys:
            raise ValueError(
                f"the state dict {problem} {keys[0]!r}{f' and {len(keys) - 1} more' if keys[1:] else ''}. "
                "Pass one with the keys of model.state_dict(). Nothing was changed."
            )
    for key, value in state_dict.items():
        if isinstance(live[key], Tensor):
            _check_value(key, live[key], value)
    with torch.inference_mode(False), torch.no_grad():
        for tensor, value in given.values():
            parameter, precise = parameters.get(id(tensor)), sharding.shard_like(tensor, value.detach())
            if parameter and tensor.dtype in HALF_DTYPES and parameter.master_key:
                store.masters.write(parameter, store.entries[tensor], precise)
            else:
                sharding.local(tensor).copy_(precise)
    if others := {key: value for key, value in state_dict.items() if not isinstance(live[key], Tensor)}:
        model.load_state_dict(others, strict=False)


def _check_value(key: str, tensor: Tensor, value: Any) -> None:
    if not isinstance(value, Tensor) or value.shape != tensor.shape or value.is_meta or value.layout != torch.strided:
        raise ValueError(
            f"the state dict's {key!r} must be a dense tensor of shape {tuple(tensor.shape)}. "
            "Pass the weights of this model. Nothing was changed."
        )
    if sharding.placement_of(value) not in (None, sharding.placement_of(tensor)):
        raise ValueError(f"the state dict's {key!r} is not distributed as the model's is. Pass its full_tensor().")
    if tensor.is_meta:
        raise ValueError(f"the model's {key!r} has no memory behind it. Call to_empty() before making the optimizer.")


def init_from_master(store: StateStore) -> None:
    _require_masters(store)
    restorable = []
    for parameter in store.parameters():
        state = store.entries.get(parameter.tensor, {})
        if state and LOW_KEY in parameter.expected:
            raise ValueError(
                f"with master_bits, {parameter.label} is itself the upper half of its master, so the optimizer cannot "
                "restore it. Load the model's checkpoint."
            )
        if "master" in state and "master" in parameter.expected:
            param, master = sharding.local(parameter.tensor), sharding.local(state["master"])
            check_tensor(parameter.label, param)
            check_tensor(f"master of {parameter.label}", master, param.shape, param.device, torch.float32)
            restorable.append((parameter, state, master))
    for parameter, state, master in restorable:
        store.masters.write(parameter, state, master)


def _require_masters(store: StateStore) -> None:
    store.require_own_weights("writing the weights")
    if not any(layout.storage.master_weights for layout in store.parameters().layouts):
        raise ValueError("there are no masters. Construct the optimizer with master_weights=True or master_bits=24.")


def _parameters_in(store: StateStore, live: Mapping[str, Any]) -> dict[int, Parameter]:
    parameters = {id(each.tensor): each for each in store.parameters()}
    if parameters.keys().isdisjoint(map(id, live.values())):
        raise ValueError("the model has none of the optimizer's parameters. Pass the model that it was made for.")
    return parameters
