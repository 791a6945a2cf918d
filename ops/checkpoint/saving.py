"""Makes a state dict. It has the keys of the live state and groups, and its tensors are the live ones, as in torch."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...formats.masters import LOW_KEY
from ...rules.program import AVERAGE
from ..engine.stepper import Stepper
from ..options.description import Storage
from ..options.family import StateEntry
from ..options.values import Group, portable
from ..state import encoding
from ..state.master_keeper import MASTER_KEYS
from ..state.parameter import Parameter, Parameters
from ..state.store import StateStore
from . import compact

FORMAT_KEY = "opforge_format"
"""In each group of a checkpoint with compact state. All others are format 1, and carry no number."""
FORMAT = 3
"""A group has this number if its masters are split stochastically, and otherwise 2."""
NORM_KEY = "running_grad_norm"
"""In the first group: what running clipping remembers of earlier steps."""
OPTIONS_KEY = "opforge_options"
"""Beside "state" and "param_groups": the options of the whole optimizer, unless they have their defaults."""


def state_dict(stepper: Stepper, make_torchs: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """`make_torchs` is torch's own method, which numbers the parameters and calls the user's hooks."""
    stepper.warn_of_open_step("the optimizer was saved before step()")
    with stepper.between_steps():
        prepare(stepper, "state_dict()")
        # The user's own hooks come after this one, so that they see, and may wrap, the whole checkpoint.
        host: Any = stepper.options.family.host
        with host.register_state_dict_post_hook(lambda _, made: _make_portable(stepper.store, made), prepend=True):
            return make_torchs()


def prepare(stepper: Stepper, action: str) -> None:
    """Brings the live state and groups into the form that is saved."""
    store = stepper.store
    store.require_own_weights(action)
    store.listings.stop_watching()
    parameters = store.parameters()
    for own in parameters.by_group():
        stepped = [(each, entry) for each in own if "step" in (entry := store.entries.get(each.tensor, {}))]
        _make_alike(store, stepped)
    _describe(store, parameters)
    if NORM_KEY in store.options.groups[0]:
        store.options.groups[0][NORM_KEY] = stepper.guard.running_norm


def _make_alike(store: StateStore, stepped: Sequence[tuple[Parameter, StateEntry]]) -> None:
    """A load takes a master or an average that only some of a group's parameters have for one that was lost."""
    held = {key for _, entry in stepped for key in entry}
    encodings = {store.masters.is_split_stochastically(each) for each, entry in stepped if LOW_KEY in entry}
    for parameter, entry in stepped:
        if entry.get("master") is not None:
            entry.pop(LOW_KEY, None)  # The master has been assigned since.
        if len(encodings) > 1 or (not held.isdisjoint(MASTER_KEYS) and entry.keys().isdisjoint(MASTER_KEYS)):
            store.masters.settle(parameter, entry)
        was_assigned = not entry.keys().isdisjoint(encoding.coded_slots(entry))
        if was_assigned or AVERAGE in held - entry.keys():
            store.complete_slots(parameter, entry)


def describe_groups(store: StateStore) -> None:
    """Puts into the live groups what a checkpoint says of them: torch reads a flattened one by the live keys."""
    _describe(store, store.parameters())


def _describe(store: StateStore, parameters: Parameters) -> None:
    groups, state = store.options.groups, store.entries
    is_compact = any(layout.storage.is_compact for layout in parameters.layouts) or any(
        isinstance(entry, dict) and compact.is_compact(entry) for entry in state.values()
    )
    for group, layout, own in zip(groups, parameters.layouts, parameters.by_group(), strict=True):
        if not is_compact:
            group.pop(FORMAT_KEY, None)
        elif split := next((each for each in own if LOW_KEY in state.get(each.tensor, ())), None):
            group[FORMAT_KEY] = FORMAT if store.masters.is_split_stochastically(split) else 2
        else:
            group[FORMAT_KEY] = _format_of_new_state(layout.storage)
    if store.options.mode.step_in_backward and store.options.mode.clipping == "running":
        groups[0].setdefault(NORM_KEY, 0.0)


def describe_new_group(store: StateStore) -> None:
    """As `describe_groups`, but it visits the other groups only if this one is the first to be compact."""
    group = store.options.groups[-1]
    storage = store.options.layout_of(group).storage
    if FORMAT_KEY in store.options.groups[0]:
        group[FORMAT_KEY] = _format_of_new_state(storage)
    elif storage.is_compact:
        describe_groups(store)


def _format_of_new_state(storage: Storage) -> int:
    return FORMAT if storage.master_bits and storage.stochastic_rounding else 2


def _make_portable(store: StateStore, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Converts what torch.load(weights_only=True) would refuse. The live groups and state stay as they are."""
    state, groups = checkpoint["state"], checkpoint["param_groups"]
    listings, has_listings = store.listings, False
    for index, (group, parameters) in enumerate(zip(groups, store.parameters().by_group(), strict=True)):
        group |= {key: portable(f"{key!r} of group {index}", value) for key, value in group.items() if key != "params"}
        for key, parameter in zip(group["params"], parameters, strict=True):
            if isinstance(state.get(key), dict) and compact.is_compact(state[key]):
                state[key] = compact.packed(parameter.tensor, state[key], listings)
                has_listings |= encoding.PHASES_KEY in state[key]
        translate(store, parameters, group, state, keeps_noise=True)
    for key, entry in state.items():
        if isinstance(entry, dict) and not isinstance(entry.get("step"), Tensor | None):
            state[key] = entry | {"step": portable(f"the step count of parameter {key}", entry["step"])}
    if has_listings and listings.in_graphs is not None:
        # The replay of a CUDA graph cannot renew a new listing, so nothing else may follow later steps either.
        state |= {key: copy.deepcopy(entry) for key, entry in state.items()}
    return checkpoint | ({OPTIONS_KEY: saved} if (saved := store.options.choices.to_save()) else {})


def translate(
    store: StateStore, parameters: Sequence[Parameter], saved: Group, state: dict[Any, Any], keeps_noise: bool
) -> None:
    """Gives a saved group, and its entries in `state`, the keys that the family's other libraries expect.

    With `keeps_noise`, a step count that those libraries lack stays wherever the rounding noise follows it.
    """
    family, keys = store.options.family, saved["params"]
    own = {key: each for key, each in zip(keys, parameters, strict=True) if isinstance(state.get(key), dict)}
    copies = {key: dict(state[key]) for key in own}
    family.translate_saved(saved, [copies[key] for key in own if own[key].tensor not in store.records.placeholders])
    saved |= {name: float(saved[name]) for name in family.host.rule_for(saved).commons}
    if not family.saves_counts(saved):
        for key, parameter in own.items():
            if parameter.program.rule_program.name != family.host.rule_for(saved).name:
                continue  # The group has handed this parameter to another rule, as Muon does a vector.
            is_noisy = parameter.layout.storage.is_compact or saved.get("stochastic_rounding") or parameter.draws_noise
            if not (keeps_noise and is_noisy):
                copies[key].pop("step", None)
            if not copies[key]:
                del state[key], copies[key]
    # An entry that has lost nothing stays the live dictionary, as it does in torch.
    state |= {key: entry for key, entry in copies.items() if len(entry) < len(state[key])}
