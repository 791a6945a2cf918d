"""Loads checkpoints. Everything is checked and converted before anything is replaced."""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...formats.masters import LOW_KEY
from ...rules.program import AVERAGE
from ...signals import SignalsHeld
from ..drivers.base import Writes
from ..engine.stepper import Stepper
from ..options import table
from ..options.family import StateEntry
from ..options.owner import Options
from ..options.values import Group, Unsupported, number
from ..state import conversion, encoding, offload, placeholder
from ..state.master_keeper import MASTER_KEYS
from ..state.parameter import Parameter, Parameters
from ..state.store import StateRecords, StateStore
from ..tensors import sharding
from ..tensors.memory import is_same_memory
from . import compact, foreign
from .saving import FORMAT, FORMAT_KEY, NORM_KEY, OPTIONS_KEY, describe_groups

_STEPPED_KEYS = {"step", "exp_avg", "exp_avg_sq", "momentum_buffer", "sum"}
"""An entry with none of these, and none of the rule's own, has seen no step: wrappers keep their values there."""

_KNOWN_KEYS = _STEPPED_KEYS | {*MASTER_KEYS, "max_exp_avg_sq", AVERAGE}


def load(stepper: Stepper, checkpoint: Mapping[str, Any]) -> None:
    """Takes the place of torch's load, which casts all state to the parameter's dtype."""
    store, options, host = stepper.store, stepper.options, stepper.options.family.host
    store.require_own_weights("load_state_dict()")
    pre_hooks, post_hooks = torch_private.load_state_dict_hooks(host)
    checkpoint = dict(checkpoint)  # The hooks may edit it.
    for hook in pre_hooks:
        if (replaced := hook(host, checkpoint)) is not None:
            checkpoint = replaced
    groups, entries, others = _fit_groups(store, checkpoint)
    choices = options.choices.after_loading(checkpoint.get(OPTIONS_KEY, {}), options.groups, groups)
    # The new options are read by a store of their own, so that a refusal leaves the optimizer as it was.
    loaded = StateStore(Options(options.family, choices), StateRecords())
    writes: Writes = []
    with torch.inference_mode(False):
        state = defaultdict(dict, others | _fit_entries(loaded, groups, entries, writes))
        _note_loaded(loaded.records, loaded.parameters(groups), state, checkpoint["param_groups"])
    with SignalsHeld():
        stepper.guard.running_norm = groups[0].pop(NORM_KEY, 0.0)
        stepper.forget_step()
        for write in writes:
            write()
        host.state, host.param_groups, store.records = state, groups, loaded.records
        options.replace_choices(choices)
        store.listings.note_load()
        describe_groups(store)
    host.__setstate__({"state": state, "param_groups": groups})  # A subclass may expect this call, as torch makes it.
    for hook in post_hooks:
        hook(host)


def _fit_groups(
    store: StateStore, checkpoint: Mapping[str, Any]
) -> tuple[list[Group], list[dict[str, Any]], dict[Any, Any]]:
    """The groups with the live parameters, each parameter's saved entry, and the state that is no parameter's."""
    if not isinstance(checkpoint.get("state"), Mapping) or "param_groups" not in checkpoint:
        raise ValueError("this is not an optimizer checkpoint: it needs the keys 'state' and 'param_groups'")
    saved_sizes = [len(group["params"]) for group in checkpoint["param_groups"]]
    live_sizes = [len(group["params"]) for group in store.options.groups]
    if saved_sizes != live_sizes:
        raise ValueError(
            f"the checkpoint's groups have {saved_sizes} parameters, but the optimizer's have {live_sizes}. "
            "Construct the optimizer with the groups that it was saved with."
        )
    # JSON and other formats turn the keys of the state into strings.
    ids = {str(key) for group in checkpoint["param_groups"] for key in group["params"]}
    by_id = {str(key): value for key, value in checkpoint["state"].items()}
    others = {key: value for key, value in checkpoint["state"].items() if str(key) not in ids}
    groups, entries = [], list[dict[str, Any]]()
    for index, (live, saved) in enumerate(zip(store.options.groups, checkpoint["param_groups"], strict=True)):
        own = [_without_blanks(by_id.get(str(key)) or {}) for key in saved["params"]]
        _require_alike(saved, live["params"], own, len(entries))
        for param, entry in zip(live["params"], own, strict=True):
            placeholder.forget_unmade(store, param, entry)
        groups.append(_fit_group(store, index, copy.deepcopy(saved), own) | {"params": live["params"]})
        entries += own
    names = {name for group in groups for name in _state_names(store, group)}
    strays = [key for key, value in others.items() if isinstance(value, Mapping) and names & value.keys()]
    if strays and not any(entries):
        raise ValueError(
            f"the checkpoint has state under {strays[0]!r}, which none of its groups lists as a parameter. "
            "Key the state by the ids in the groups' 'params'."
        )
    return groups, entries, others


def _without_blanks(entry: Mapping[str, Any]) -> dict[str, Any]:
    """torch gives an empty dictionary for a key of the live state that a flattened checkpoint lacks."""
    blanks = (key for key, value in entry.items() if value is None or (type(value) is dict and not value))
    ours = {key for key in blanks if entry[key] is None or key in _KNOWN_KEYS}
    return {key: value for key, value in entry.items() if key not in {*ours, "master_rounding"}}


def _require_alike(
    saved: Group, params: Sequence[Tensor], entries: Sequence[Mapping[str, Any]], first_position: int
) -> None:
    """Refuses a group in which one parameter has lost the master or the average that the others have.

    One that has had fewer updates than they may simply have had none since the option was turned on.
    """
    counts = [float(sharding.local(each.get("step", 1))) if _has_count(each) else 0 for each in entries]
    has_masters, has_averages = (
        saved.get("master_weights") or saved.get("master_bits"),
        saved.get("ema_decay") is not None,
    )
    for keys in compress((MASTER_KEYS, (AVERAGE,)), (has_masters, has_averages)):
        having = [at for at, entry in enumerate(entries) if entry.keys() & keys and counts[at]]
        most = max((counts[at] for at in having), default=math.inf)
        dtypes = {params[at].dtype for at in having}
        for at, entry in enumerate(entries):
            if counts[at] >= most and params[at].dtype in dtypes and entry.keys().isdisjoint(keys):
                (key, *_) = entries[having[0]].keys() & keys
                raise ValueError(
                    f"the checkpoint has no {key} for parameter {first_position + at}, although the others of its "
                    f"group have one. Use a whole checkpoint, or delete every {key} from this one to start anew."
                )


def _has_count(entry: Mapping[str, Any]) -> bool:
    """A count that is no number is refused later, by name."""
    step = entry.get("step", 1)
    is_number = isinstance(step, int | float) or (isinstance(step, Tensor) and step.numel() == 1)
    return is_number and not entry.keys().isdisjoint(_STEPPED_KEYS)


def _fit_entries(
    store: StateStore, groups: list[Group], entries: list[StateEntry], writes: Writes
) -> dict[Tensor, Any]:
    """Each parameter's new state. The optimizer still has its old one."""
    for parameter, entry in zip(store.parameters(groups), entries, strict=True):
        if entry and parameter.layout.storage.state_dtype is None:
            rounded = (name for name, each in parameter.expected.items() if each.dtype == torch.bfloat16)
            if any(getattr(entry.get(name), "dtype", None) == torch.float32 for name in rounded):
                groups[parameter.group]["fp32_optimizer_states"] = True
    parameters = list(store.parameters(groups))
    # The old state stays until the new is whole, but what is the old state's own memory is not pinned again.
    need = offload.need_of(parameters, {each.tensor: entry for each, entry in zip(parameters, entries, strict=True)})
    held = need.total - offload.need_of(parameters, store.entries).lacking
    names = {name for group in groups for name in _state_names(store, group)}
    optional = [_optional_slots(store, group) for group in groups]
    state, unknown = {}, dict[str, str]()
    with need._replace(savings={"optimizer.state.clear() before the load": held, **need.savings}).being_met():
        for parameter, entry in compress(zip(parameters, entries, strict=True), entries):
            live, at = store.entries.get(parameter.tensor) or {}, parameter.group
            fitted = state[parameter.tensor] = _fit_state(parameter, entry, live, optional[at], writes)
            for name in fitted.keys() - _KNOWN_KEYS - names - live.keys() - parameter.expected.keys():
                is_like_a_slot = isinstance(fitted[name], Tensor) and fitted[name].shape == parameter.tensor.shape
                if is_like_a_slot and name != encoding.PHASES_KEY:
                    unknown.setdefault(name, parameter.label)
    _warn_of_dropped_masters(parameters, entries)
    for name, label in unknown.items():
        warnings.warn(
            f"the checkpoint has {name} for {label}, which {store.options.family.name} keeps but does not use. "
            "Unless a wrapper put it there, load the checkpoint into the kind of optimizer that saved it.",
            stacklevel=2,
        )
    return state


def _warn_of_dropped_masters(parameters: Sequence[Parameter], entries: Sequence[StateEntry]) -> None:
    """Going on in fp32 is a fair wish, but more often the model is yet to be cast."""
    for parameter, entry in zip(parameters, entries, strict=True):
        if parameter.layout.storage.master_weights and parameter.master_key is None and entry.keys() & MASTER_KEYS:
            warnings.warn(
                f"the checkpoint's masters are dropped, since {parameter.label} is {parameter.tensor.dtype} here. "
                "Cast the model to 16 bits before loading the optimizer, or pass master_weights=False to go on so.",
                stacklevel=2,
            )
            return


def _note_loaded(
    records: StateRecords, parameters: Parameters, state: Mapping[Any, Any], saved: Sequence[Group]
) -> None:
    records.formats = {at: {layout.storage.without_noise} for at, layout in enumerate(parameters.layouts)}
    for parameter in parameters:
        if (entry := state.get(parameter.tensor)) is not None:
            records.masters.note_loaded(parameter, entry, saved[parameter.group].get(FORMAT_KEY) == FORMAT)
            if "step" in entry and not entry["step"]:
                placeholder.mark(records, parameter.tensor, entry)


def _state_names(store: StateStore, group: Group) -> set[str]:
    """The names of the slots that the group's parameters have, whatever their shapes."""
    return {name for rule in store.options.layout_of(group).rules for name in rule.state_names}


def _optional_slots(store: StateStore, group: Group) -> set[str]:
    """The slots that an option turns on. That option may have been changed since a parameter's last step."""
    slots = store.options.family.host.rule_for(group).slots
    return {name for name, slot in slots.items() if slot.when} | ({AVERAGE} - slots.keys())


def _fit_group(store: StateStore, index: int, saved: Group, entries: list[dict[str, Any]]) -> Group:
    if (version := saved.pop(FORMAT_KEY, 1)) not in range(1, FORMAT + 1):
        raise ValueError(f"the checkpoint has format {version}. Upgrade opforge to read it.")
    live, family = store.options.groups[index], store.options.family
    state_names = _state_names(store, live)
    foreign.translate(family.builder.name, live, state_names, saved, entries)
    saved.pop("max_grad_norm", None)  # it belongs to the optimizer
    group_step = saved.get("step")  # apex, timm and ONNX Runtime count once for the group
    for entry in entries:
        if entry.keys() & {*_STEPPED_KEYS, *state_names} and group_step is not None:
            entry.setdefault("step", group_step)
    group = {key: value for key, value in live.items() if key not in ("params", FORMAT_KEY, NORM_KEY)}
    family.translate_loaded(group, saved, entries)
    saved.pop("step", None)
    if family.may_load_without_counts(live):
        _count_unnumbered(entries)
    table.normalize(saved)
    store.options.choices.drop_overruled(index, live, saved)
    group |= saved
    table.normalize(group)
    number("the checkpoint's lr", group["lr"], low=-math.inf)
    try:
        _state_names(store, group | {"params": live["params"]})
    except (TypeError, ValueError) as error:
        raise Unsupported(f"the checkpoint has options that {store.options.family.name} cannot take. {error}") from None
    # A tensor lr stays one, on its device, so that steps can still be captured.
    if isinstance(live["lr"], Tensor):
        group["lr"] = torch.as_tensor(group["lr"], dtype=live["lr"].dtype).to(live["lr"].device)
    return group


def _fit_state(
    parameter: Parameter,
    entry: dict[str, Any],
    live: Mapping[str, Any],
    optional: set[str],
    writes: Writes,
) -> dict[str, Any]:
    """What is decoded on the way is this parameter's alone, and is freed before the next one's."""
    label, names, expected = parameter.label, parameter.state_names, parameter.expected
    kept: dict[str, Any] = {}
    entry = foreign.decoded(entry, parameter.tensor, label)
    if compact.is_compact(entry):
        entry, kept = compact.unpacked(parameter, entry, live, writes)
    present = entry.keys() | encoding.coded_slots(kept).keys()
    stepped = present & {*_STEPPED_KEYS, *names}
    if stepped and (missing := [name for name in ("step", *names) if name not in present | optional]):
        raise ValueError(
            f"the checkpoint has no {missing[0]} for {label}, only {sorted(present)}. "
            "Load it into the kind of optimizer that saved it."
        )
    # A momentum buffer may be left over from before momentum was turned off.
    if unkept := sorted(stepped - {"step", "momentum_buffer", *names, *optional}):
        raise ValueError(
            f"the checkpoint has {unkept[0]} for {label}, which this optimizer does not keep. "
            "Load it into the kind of optimizer that saved it."
        )
    keys = parameter.slot_keys | ({"master": parameter.master_key} if parameter.master_key else {})
    state = {name: value for name, value in entry.items() if name not in (*keys, "master")} | kept
    if stepped:
        state["step"] = parameter.new_step(entry["step"])
        if entry["step"] is live.get("step") and parameter.is_step(entry["step"]):
            state["step"] = entry["step"]  # so that it goes on with the other tensors of the same state dict
    values = {}
    for name in keys.keys() & entry.keys():
        saved, wanted = entry[name], expected[keys[name]]
        kind, is_of_kind = (
            ("complex", torch.is_complex) if wanted.dtype.is_complex else ("floating-point", torch.is_floating_point)
        )
        if wanted.per == "tensor" and isinstance(saved, float):  # as older versions of torch saved NAdam's and ASGD's
            saved = torch.tensor(saved, dtype=torch.float64, device="cpu")
        if not isinstance(saved, Tensor) or not is_of_kind(saved) or saved.layout != torch.strided:
            raise ValueError(f"the checkpoint's {name} for {label} is not a dense {kind} tensor")
        parameter.check_saved(name, saved, wanted.shape, wanted.placement)
        # Distributed checkpointing loads into the live tensors, which need no second copy.
        shard, device = sharding.local(saved), sharding.local(parameter.tensor).device
        if (shard.dtype, shard.device) == (wanted.dtype, device) and is_same_memory(
            shard, sharding.local(live.get(name))
        ):
            state[name] = saved
        else:
            values[name] = saved
    if (master := values.pop("master", None)) is not None:
        state["master"] = _loaded_master(parameter, master.detach())
    return state | conversion.new_slots(parameter, values)


def _loaded_master(parameter: Parameter, saved: Tensor) -> Tensor:
    """A master that is to be split waits on the host for the next step: the weights may not have been loaded yet."""
    if parameter.master_key == LOW_KEY:
        return saved.to("cpu", torch.float32, copy=True)
    master = parameter.new_state("master")
    sharding.local(master).copy_(sharding.local(saved))
    return master


def _count_unnumbered(entries: list[StateEntry]) -> None:
    """State that exists has seen at least one step, even if it was saved without a count."""
    for entry in entries:
        if (entry.keys() | encoding.coded_slots(entry).keys()) & {*_STEPPED_KEYS, AVERAGE}:
            entry.setdefault("step", 1)
