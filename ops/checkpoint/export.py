"""`optimizer.torch_state_dict()`: a checkpoint that torch's optimizers open, whatever formats the state has here."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...rules.program import AVERAGE
from ..engine.stepper import Stepper
from ..options import table
from ..options.values import Group, portable
from ..state import block_rows, conversion, encoding
from ..state.master_keeper import MASTER_KEYS
from ..state.parameter import Parameter
from ..state.store import StateStore
from ..tensors import sharding
from . import saving

_STORAGE_OPTIONS = {*table.names_in(table.Scope.STORAGE), "fp32_optimizer_states", saving.FORMAT_KEY, saving.NORM_KEY}
_AS_IN_TORCH = {"grad_multiplier": 1.0, "transformers_update": False, "bias_correction": True, "use_muon": True}
"""Options that torch's classes would ignore, each with the value at which that does no harm."""


def torch_state_dict(stepper: Stepper) -> dict[str, Any]:
    classes = type(stepper.options.family.host).__mro__
    namesake = next(each.__name__ for each in classes if each.__name__ in torch.optim.__all__)
    if namesake != "Optimizer":  # A class that torch lacks is exported with its own options.
        _require_torchs_update(stepper.options.groups, namesake)
    with stepper.between_steps():
        saving.prepare(stepper, "torch_state_dict()")
        return _plain_checkpoint(stepper.store)


def _plain_checkpoint(store: StateStore) -> dict[str, Any]:
    unwanted_options, unwanted_state = {*_STORAGE_OPTIONS}, {*MASTER_KEYS, encoding.PHASES_KEY, block_rows.ORDER_KEY}
    if not store.options.choices.has_own_ema_decay:
        unwanted_options.add("ema_decay")
    state: dict[Any, Any] = {key: value for key, value in store.entries.items() if not isinstance(key, Tensor)}
    groups = []
    for index, (live, own) in enumerate(zip(store.options.groups, store.parameters().by_group(), strict=True)):
        for parameter in (each for each in own if each.tensor not in store.records.placeholders):
            state[parameter.position] = _plain_entry(parameter, store.entries.get(parameter.tensor, {}), unwanted_state)
        options = {key: value for key, value in live.items() if key not in {"params", *unwanted_options}}
        saved = {key: _on_cpu(portable(f"{key!r} of group {index}", value)) for key, value in options.items()}
        groups.append(saved | {"params": [each.position for each in own]})
        saving.translate(store, own, groups[-1], state, keeps_noise=False)
    return {"state": {key: entry for key, entry in state.items() if not _is_empty(entry)}, "param_groups": groups}


def _require_torchs_update(groups: Sequence[Group], namesake: str) -> None:
    harmless: Group = _AS_IN_TORCH | ({"weight_decay": 0} if namesake == "SparseAdam" else {})
    for index, group in enumerate(groups):
        for name, value in harmless.items():
            if group.get(name, value) != value:
                raise ValueError(
                    f"group {index} has {name}={group[name]!r}, which torch.optim.{namesake} would ignore, so it "
                    "would train otherwise. To read that group's state, call full_state() for each parameter."
                )


def _plain_entry(parameter: Parameter, held: dict[str, Any], unwanted: set[str]) -> dict[str, Any]:
    conversion.require_whole(parameter, held)
    if not parameter.has_rule_slot(AVERAGE):
        unwanted = unwanted | {AVERAGE}
    coded = encoding.coded_slots(held)
    plain = (key for key in held if key not in unwanted and str(key).partition(":")[0] not in coded)
    # Each decoded tensor is freed before the next one is made.
    return {name: _on_cpu(conversion.slot_values(parameter, held, name)) for name in (*plain, *coded)}


def _is_empty(entry: Any) -> bool:
    return isinstance(entry, dict) and not entry


def _on_cpu(value: Any) -> Any:
    """Always a copy, since torch's optimizers go on to update the tensors that they are given."""
    return sharding.whole(value).detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
