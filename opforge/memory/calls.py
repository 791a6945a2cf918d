"""Wraps the calls of an offloaded model's modules, and tells its schedule of them.

Wrappers stand in place of hooks, since PEFT calls `forward` itself, and torch calls no hook after Ctrl-C.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import torch_private
from ..accelerator import pinned
from ..accelerator.bus import Bus
from ..methods import wrap_method
from . import jobs
from .blocks import Division
from .schedule import Schedule
from .stops import Stop, travellers_of

_COMPILED_TOO_LATE = (
    "offload() fetches a block's weights outside the compiled graph. With fullgraph=True, compile the blocks one by "
    "one before calling offload()."
)


@dataclass
class _Model:
    schedule: Schedule
    root: "weakref.ref[nn.Module]"
    calls: list[tuple[nn.Module, contextlib.ExitStack]] = field(default_factory=list)
    """The calls of the forward pass that are running, outermost first."""


class _Role(NamedTuple):
    model: _Model
    stop: Stop | None
    """The stop that the module is or lies in. It is None for a module that holds stops."""


_ROLES: "weakref.WeakKeyDictionary[nn.Module, _Role]" = weakref.WeakKeyDictionary()
"""A copy of a module has no role, and so runs as it would have without offload()."""


def install(root: nn.Module, division: Division, bus: Bus, parks: bool) -> None:
    blocks, others = set(division.blocks), set(division.others)
    stops = {each: Stop(each, each in blocks, bus) for each in root.modules() if each in blocks or each in others}
    model = _Model(Schedule(bus, list(stops.values()), parks), weakref.ref(root))
    for module in root.modules():
        _ROLES.pop(module, None)
    for module in root.modules():
        if module in stops:
            _ROLES[module] = _Role(model, stops[module])
            if not torch_private.wrap_compiled_call(module, _around_call):
                _wrap(module, _around_call)
        elif _has_forward(module) and any(each in stops for each in module.modules()):
            _ROLES[module] = _Role(model, None)
            _wrap(module, _around_call)
        if hasattr(type(module), "save_pretrained"):
            wrap_method(module, "save_pretrained", _saving_from_the_host)
    wrap_method(root, torch_private.REPLICATE, jobs.refuse_to_replicate)
    for block in division.blocks:
        for part in block.modules():
            if part not in _ROLES and _has_forward(part) and travellers_of(part.parameters()):
                _ROLES[part] = _Role(model, stops[block])
                _wrap(part, _around_part)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _wrap(module: nn.Module, around: Callable[..., Any]) -> None:
    torch_private.leave_uncompiled(wrap_method(module, "forward", around))
    torch_private.leave_uncompiled(around)


def _around_call(module: nn.Module, call: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        torch_private.break_graph(_COMPILED_TOO_LATE)
    with contextlib.ExitStack() as ending:
        _enter(module, (*arguments, *keywords.values()), ending)
        result = call(*arguments, **keywords)
    _lend_the_head_after(module)
    return result


def _around_part(part: nn.Module, call: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """A part of a block needs weights only if it is called without the block, as a checkpoint inside that does."""
    if torch.compiler.is_dynamo_compiling() or not _lacks_weights(part):
        return call(*arguments, **keywords)
    return _around_call(part, call, *arguments, **keywords)


@torch_private.disable_dynamo
def _lacks_weights(part: nn.Module) -> bool:
    role = _ROLES.get(part)
    return role is not None and role.stop is not None and not role.stop.is_lent


@torch_private.disable_dynamo
def _enter(module: nn.Module, arguments: Sequence[Any], ending: contextlib.ExitStack) -> None:
    if (role := _ROLES.get(module)) is None:
        return
    model, schedule = role.model, role.model.schedule
    if torch_private.current_backward() < 0:
        if not model.calls:
            if (root := model.root()) is not None:
                jobs.require_one_gpu_still(root)
                if root in _ROLES and _ROLES[root].stop is None:
                    _wrap(root, _around_call)  # TRL puts a forward of its own in front of ours, and does not call it.
            schedule.begin_forward()
            ending.callback(schedule.end_forward)
            ending.enter_context(schedule.saving(is_lending=False))
        ending.callback(model.calls.__delitem__, slice(len(model.calls), None))
        model.calls.append((module, ending))
    if role.stop is not None and not role.stop.is_lent:
        schedule.visit(role.stop, module, arguments, ending)


@torch_private.disable_dynamo
def _lend_the_head_after(module: nn.Module) -> None:
    """Fused losses read a language model's head without calling it. So it is lent as soon as the backbone returns."""
    role = _ROLES.get(module)
    if role is None or role.stop is not None or not role.model.calls or torch_private.current_backward() >= 0:
        return
    caller, ending = role.model.calls[-1]
    find_head: Any = getattr(type(caller), "get_output_embeddings", None)
    if find_head is not None and caller is not module and (head := find_head(caller)) is not None:
        stop = _ROLES.get(head, role).stop
        if stop is not None and not (stop.is_lent or stop.is_a_block):
            role.model.schedule.visit(stop, head, (), ending)


def _saving_from_the_host(module: nn.Module, save: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """safetensors would first copy every CUDA tensor of a file to the host, so it is given CPU views of them."""
    if (given := keywords.get("state_dict")) is not None:
        keywords["state_dict"] = dict(given)
        _view_on_the_host(keywords["state_dict"])
    with module.register_state_dict_post_hook(lambda _, state, *__: _view_on_the_host(state)):
        return save(*arguments, **keywords)


def _view_on_the_host(state: dict[str, Any]) -> None:
    held = {name: each for name, each in state.items() if isinstance(each, Tensor) and pinned.holds(each)}
    for device in {each.device for each in held.values() if each.is_cuda}:
        torch.cuda.synchronize(device)
    state.update({name: pinned.host_view(each) for name, each in held.items()})
