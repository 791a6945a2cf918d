"""Saves and loads checkpoints. Everything is checked and converted before anything is replaced."""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import torch_private
from . import foreign, masters, options
from .groups import Group
from .runtime import sharding
from .runtime.settings import number
from .state import Parameter
from .values import portable

if TYPE_CHECKING:
    from .optimizer import FusedOptimizer

FORMAT = 1
"""Format 1 carries no number. A later format puts its own in each group, as "opforge_format"."""

_STEPPED_KEYS = {"step", "exp_avg", "exp_avg_sq", "momentum_buffer", "sum"}
"""An entry with none of these, and none of the rule's own, has seen no step: wrappers keep their values there."""

_KNOWN_KEYS = _STEPPED_KEYS | {"master", "max_exp_avg_sq"}


def make_portable(optimizer: "FusedOptimizer", checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Converts what torch.load(weights_only=True) would refuse. The live groups and state stay as they are."""
    # A user's hook may have left out either part.
    state = checkpoint.get("state", {})
    for index, (group, live) in enumerate(
        zip(checkpoint.get("param_groups", ()), optimizer.param_groups, strict=False)
    ):
        group |= {key: portable(f"{key!r} of group {index}", value) for key, value in group.items() if key != "params"}
        rounding = masters.rounding_of(live)
        for key, param in zip(group.get("params", ()), live["params"], strict=False):
            if optimizer._roundings.get(param, rounding) != rounding and "master" in state.get(key, ()):
                state[key] = state[key] | {masters.CHECKPOINT_KEY: optimizer._roundings[param]}
    for key, entry in state.items():
        if isinstance(entry, dict) and not isinstance(entry.get("step"), Tensor | None):
            state[key] = entry | {"step": portable(f"the step count of parameter {key}", entry["step"])}
    return checkpoint


def load(optimizer: "FusedOptimizer", checkpoint: Mapping[str, Any]) -> None:
    """Takes the place of torch's load, which casts all state to the parameter's dtype."""
    pre_hooks, post_hooks = torch_private.load_state_dict_hooks(optimizer)
    checkpoint = dict(checkpoint)  # hooks may edit it
    for hook in pre_hooks:
        if (replaced := hook(optimizer, checkpoint)) is not None:
            checkpoint = replaced
    with torch.inference_mode(False):
        groups, state = _fit(optimizer, checkpoint)
    roundings = {
        param: state[param].pop(masters.CHECKPOINT_KEY, masters.rounding_of(saved))
        for group, saved in zip(groups, checkpoint["param_groups"], strict=True)
        for param in group["params"]
        if "master" in state.get(param, ())
    }
    optimizer.__setstate__({"state": defaultdict(dict, state), "param_groups": groups, "_roundings": roundings})
    for hook in post_hooks:
        hook(optimizer)


def _fit(optimizer: "FusedOptimizer", checkpoint: Mapping[str, Any]) -> tuple[list[Group], dict[Any, Any]]:
    """The groups and the state, both with the live parameters."""
    if not isinstance(checkpoint.get("state"), Mapping) or "param_groups" not in checkpoint:
        raise ValueError("this is not an optimizer checkpoint: it needs the keys 'state' and 'param_groups'")
    saved_sizes = [len(group["params"]) for group in checkpoint["param_groups"]]
    live_sizes = [len(group["params"]) for group in optimizer.param_groups]
    if saved_sizes != live_sizes:
        raise ValueError(
            f"the checkpoint's groups have {saved_sizes} parameters, but the optimizer's have {live_sizes}. "
            "Construct the optimizer with the groups that it was saved with."
        )
    # JSON and other formats turn the keys of the state into strings.
    ids = {str(key) for group in checkpoint["param_groups"] for key in group["params"]}
    by_id = {str(key): value for key, value in checkpoint["state"].items()}
    state = {key: value for key, value in checkpoint["state"].items() if str(key) not in ids}
    groups, entries = [], []
    for live, saved in zip(optimizer.param_groups, checkpoint["param_groups"], strict=True):
        group_entries = [dict(by_id.get(str(key)) or {}) for key in saved["params"]]
        groups.append(_fit_group(optimizer, live, copy.deepcopy(saved), group_entries) | {"params": live["params"]})
        entries += group_entries

    # A checkpoint from elsewhere may hold fp32 moments for bf16 parameters without saying so.
    for parameter, entry in zip(optimizer._parameters(groups), entries, strict=True):
        if entry and parameter.layout.storage.state_dtype is None:
            rounded = (name for name, each in parameter.expected.items() if each.dtype == torch.bfloat16)
            if any(getattr(entry.get(name), "dtype", None) == torch.float32 for name in rounded):
                groups[parameter.group]["fp32_optimizer_states"] = True
    names = {name for group in groups for name in optimizer.state_names(group)}
    strays = [key for key, value in state.items() if isinstance(value, Mapping) and names & value.keys()]
    if strays and not any(entries):
        raise ValueError(
            f"the checkpoint has state under {strays[0]!r}, which none of its groups lists as a parameter. "
            "Key the state by the ids in the groups' 'params'."
        )
    unknown: dict[str, str] = {}
    for parameter, entry in zip(optimizer._parameters(groups), entries, strict=True):
        if entry:
            held = optimizer.state.get(parameter.tensor) or {}
            state[parameter.tensor] = _fit_state(parameter, entry, held)
            for name in entry.keys() - _KNOWN_KEYS - names - held.keys():
                if isinstance(entry[name], Tensor) and entry[name].shape == parameter.tensor.shape:
                    unknown.setdefault(name, parameter.label)
    for name, label in unknown.items():
        warnings.warn(
            f"the checkpoint has {name} for {label}, which {type(optimizer).__name__} keeps but does not use. "
            "Unless a wrapper put it there, load the checkpoint into the kind of optimizer that saved it.",
            stacklevel=2,
        )
    return groups, state


def _fit_group(optimizer: "FusedOptimizer", live: Group, saved: Group, entries: list[dict[str, Any]]) -> Group:
    if saved.get("opforge_format", FORMAT) != FORMAT:
        raise ValueError(f"the checkpoint has format {saved['opforge_format']}. Upgrade opforge to read it.")
    state_names = optimizer.state_names(live)
    foreign.refuse_other_kinds(live, state_names, saved, entries)
    saved.pop("max_grad_norm", None)  # it belongs to the optimizer
    group_step = saved.pop("step", None)  # apex and ONNX Runtime count once for the group
    for entry in entries:
        for name in [name for name, value in entry.items() if value is None]:
            del entry[name]
        if entry.keys() & {*_STEPPED_KEYS, *state_names} and group_step is not None:
            entry.setdefault("step", group_step)
    group = {key: value for key, value in live.items() if key != "params"}
    optimizer._translate_checkpoint(group, saved, entries)
    group |= saved
    options.normalize(group)
    number("the checkpoint's lr", group["lr"], low=-math.inf)
    # A tensor lr stays one, on its device, so that steps can still be captured.
    if isinstance(live["lr"], Tensor):
        group["lr"] = torch.as_tensor(group["lr"], dtype=live["lr"].dtype).to(live["lr"].device)
    return group


def _fit_state(parameter: Parameter, entry: dict[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    label = parameter.label
    stepped = entry.keys() & {*_STEPPED_KEYS, *parameter.layout.state_names}
    if stepped and (missing := [name for name in ("step", *parameter.layout.state_names) if name not in entry]):
        raise ValueError(
            f"the checkpoint has no {missing[0]} for {label}, only {sorted(entry)}. "
            "Load it into the kind of optimizer that saved it."
        )
    expected = parameter.expected
    # A momentum buffer may be left over from before momentum was turned off.
    if unkept := sorted(stepped - {"step", "momentum_buffer", *expected}):
        raise ValueError(
            f"the checkpoint has {unkept[0]} for {label}, which this optimizer does not keep. "
            "Load it into the kind of optimizer that saved it."
        )
    state = {name: value for name, value in entry.items() if name != "master"}
    if stepped:
        state["step"] = parameter.new_step(entry["step"])
    for name in expected.keys() & entry.keys():
        saved = entry[name]
        shape = expected[name].shape
        if not isinstance(saved, Tensor) or not saved.is_floating_point() or saved.layout != torch.strided:
            raise ValueError(f"the checkpoint's {name} for {label} is not a dense floating-point tensor")
        if saved.shape != shape:
            raise ValueError(
                f"the checkpoint's {name} for {label} has shape {tuple(saved.shape)}, but must have {tuple(shape)}. "
                "Check that the model and the order of its parameters are those that were saved."
            )
        if sharding.placement_of(saved) != expected[name].placement:
            # Redistributing it here would need every rank to load at once, or else hang.
            raise ValueError(
                f"the checkpoint's {name} for {label} is not distributed as the parameter is. "
                "Save and load it with torch.distributed.checkpoint, which reshards."
            )
        # Distributed checkpointing loads into the live tensors, which need no second copy.
        values, device = sharding.local(saved), sharding.local(parameter.tensor).device
        fits = values.dtype == expected[name].dtype and values.device == device
        if fits and _same_memory(values, sharding.local(live.get(name))):
            state[name] = saved
        else:
            state[name] = parameter.new_state(name)
            sharding.local(state[name]).copy_(values.detach())
    return state


def _same_memory(saved: Tensor, live: Any) -> bool:
    return isinstance(live, Tensor) and (saved.device, saved.data_ptr()) == (live.device, live.data_ptr())


def count_unnumbered(entries: list[dict[str, Any]]) -> None:
    """For rules that others save without a step count: state that exists has seen at least one step."""
    for entry in entries:
        if entry.keys() & _STEPPED_KEYS:
            entry.setdefault("step", 1)
