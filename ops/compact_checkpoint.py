"""What format 2 adds to a parameter's saved state.

Blocks run through a rank's own shard, so their headers mean nothing under another sharding. A checkpoint therefore
lists them by row: a tensor that is sharded as the parameter is, and whose shape does not depend on the ranks. Unless
rows are whole blocks, each row also has a phase, which says where in its first block it begins.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..rules import blocks
from ..rules.blocks import BLOCK
from ..rules.formats import LOW_KEY
from . import conversion, encoding, masters
from .encoding import PHASES_KEY
from .runtime import sharding
from .state import CHANNELS_LAST, Parameter

_ORDER_KEY = "blocks_channels_last"
_NARROW, _MANY = 32, 1 << 15
"""An unsharded tensor of many narrow rows keeps its headers flat: by row, they would outweigh the codes."""


def is_compact(entry: Mapping[Any, Any]) -> bool:
    return LOW_KEY in entry or bool(encoding.coded_slots(entry))


def packed(param: Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
    """The entry as it is saved. It shares the live tensors, unless its rows need phases."""
    coded = encoding.coded_slots(entry)
    if getattr(entry.get(LOW_KEY), "dtype", None) == torch.int16:
        # Neither NCCL nor gloo can gather int16, so each remainder is saved as a pair of bytes.
        pairs = sharding.local(entry[LOW_KEY]).unsqueeze(-1).view(torch.int8)
        entry = {**entry, LOW_KEY: sharding.distributed(pairs, sharding.placement_of(param), (*param.shape, 2))}
    if not coded:
        return dict(entry)
    first, extra = sharding.local(entry[next(iter(coded.values()))]), dict[str, Any]()
    if param.dim() in CHANNELS_LAST:
        extra[_ORDER_KEY] = int(not first.is_contiguous())
    headers = {key: entry[key] for key in map(blocks.headers_key, coded)}
    dims, has_phases = _rows_of(param)
    if dims == 0:
        return {**entry, **extra}
    rows, width, placement = first.shape[:dims], math.prod(first.shape[dims:]), sharding.placement_of(param)
    count = _blocks_touched(math.prod(param.shape[dims:]), has_phases)
    if has_phases:
        starts = _starts(rows.numel(), width, first.device)
        touched = starts[:, None] // BLOCK + torch.arange(count, device=first.device)
        headers = {key: each[touched.clamp_(max=len(each) - 1)].view(*rows, count) for key, each in headers.items()}
        phases = (starts % BLOCK).to(torch.uint8).view(rows)
        extra[PHASES_KEY] = sharding.distributed(phases, placement, param.shape[:dims])
        # These headers are copies, so the codes must not follow later steps either.
        entry = {key: each.clone() if key in (*coded.values(), "step") else each for key, each in entry.items()}
    else:
        headers = {key: each.view(*rows, width // BLOCK) for key, each in headers.items()}
    shape = (*param.shape[:dims], count)
    return {**entry, **extra, **{key: sharding.distributed(each, placement, shape) for key, each in headers.items()}}


def _rows_of(param: Tensor) -> tuple[int, bool]:
    """How many dimensions number the rows, and whether the rows need phases. It is the same on every rank."""
    cuts, width = sharding.cuts_of(param), math.prod(param.shape[1:])
    if not cuts and width < _NARROW and param.numel() >= _MANY:
        return 0, False
    if param.dim() == 2 and width % (BLOCK * cuts.get(1, 1)) == 0:
        return 1, False
    dims = 1 + max(cuts, default=0)
    return dims, math.prod(param.shape[dims:]) % BLOCK != 0


def _blocks_touched(width: int, has_phases: bool) -> int:
    return (width + BLOCK - 2) // BLOCK + 1 if has_phases else -(-width // BLOCK)


def _starts(rows: int, width: int, device: torch.device) -> Tensor:
    return torch.arange(rows, device=device) * width


def unpacked(parameter: Parameter, entry: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The entry with the compact parts that must be converted in fp32, and new state for those that can stay."""
    coded, kept = encoding.coded_slots(entry), {}
    own = {*coded.values(), *map(blocks.headers_key, coded), PHASES_KEY, _ORDER_KEY, LOW_KEY}
    plain = {key: value for key, value in entry.items() if key not in own}
    if LOW_KEY in entry:
        low = _checked_remainder(parameter, entry)
        if LOW_KEY in parameter.expected and parameter.expected[LOW_KEY].dtype == low.dtype:
            kept[LOW_KEY] = _copied(parameter, LOW_KEY, low)
        elif parameter.expected.keys() & {"master", LOW_KEY}:
            # The next step converts it: the weights, which are its upper half, may not have been loaded yet.
            kept[LOW_KEY] = conversion.placed(parameter, low.clone())
    if not coded:
        return plain, kept
    local = _checked_blocks(parameter, entry, coded)
    wanted = {name: key for name, key in parameter.slot_keys.items() if key != name}
    headers = _flat_headers(local, coded)
    is_in_order = all(local[key].is_contiguous(memory_format=parameter.codes_format) for key in coded.values())
    # Every rank decides for itself: nothing here is a collective.
    if coded == wanted and headers is not None and is_in_order:
        kept |= {
            key: _copied(parameter, key, value) for key, value in {**local, **headers}.items() if key != PHASES_KEY
        }
        return plain, kept
    return plain | {name: conversion.slot_values(parameter, local, name) for name in coded}, kept


def _checked_remainder(parameter: Parameter, entry: Mapping[str, Any]) -> Tensor:
    shape = parameter.tensor.shape
    if getattr(entry[LOW_KEY], "shape", None) != (*shape, 2):
        return _checked(parameter, entry, LOW_KEY, masters.LOW_DTYPES, shape)
    pairs = _checked(parameter, entry, LOW_KEY, {torch.int8}, (*shape, 2))
    return pairs.clone(memory_format=torch.contiguous_format).view(torch.int16).squeeze(-1)


def _copied(parameter: Parameter, key: str, values: Tensor) -> Tensor:
    tensor = parameter.new_state(key)
    sharding.local(tensor).copy_(values)
    return tensor


def _checked_blocks(parameter: Parameter, entry: Mapping[str, Any], coded: Mapping[str, str]) -> dict[str, Tensor]:
    """The local codes, in the order of their blocks, the headers and any phases."""
    param, local = parameter.tensor, {}
    conversion.require_whole(parameter, entry)
    order = CHANNELS_LAST.get(param.dim()) if entry.get(_ORDER_KEY) else None
    dims = 0
    if has_phases := PHASES_KEY in entry:
        dims = max(1, getattr(entry[PHASES_KEY], "ndim", 1))
        local[PHASES_KEY] = _checked(parameter, entry, PHASES_KEY, {torch.uint8}, param.shape[:dims]).contiguous()
        if bool((local[PHASES_KEY] >= BLOCK).any()):
            raise ValueError(f"the checkpoint's {PHASES_KEY} for {parameter.label} are damaged: one is over 127")
    for name, key in coded.items():
        codes = _checked(parameter, entry, key, {torch.uint8}, param.shape)
        local[key] = codes.contiguous(memory_format=order or torch.contiguous_format)
        headers = blocks.headers_key(name)
        dims = dims if has_phases else max(0, getattr(entry[headers], "ndim", 1) - 1)
        width = math.prod(param.shape[dims:])
        shape = (*param.shape[:dims], _blocks_touched(width, has_phases))
        local[headers] = _checked(parameter, entry, headers, {torch.int32}, shape).contiguous()
        rows_fit = has_phases or local[headers].numel() * BLOCK == codes.numel()
        if not (rows_fit or (dims == 0 and codes.shape == param.shape)):
            raise ValueError(
                f"the checkpoint's 8-bit state for {parameter.label} cannot be cut as the parameter is sharded, or "
                f"has lost its {PHASES_KEY}. Load it as it was saved, into an optimizer without state_dtype='int8'."
            )
    return local


def _checked(parameter: Parameter, entry: Mapping[str, Any], key: str, dtypes: set[torch.dtype], shape: Any) -> Tensor:
    """The local tensor, on the parameter's device."""
    saved = entry[key]
    if not isinstance(saved, Tensor) or saved.dtype not in dtypes or saved.layout != torch.strided:
        raise ValueError(
            f"the checkpoint's {key} for {parameter.label} must be a dense tensor of "
            f"{' or '.join(sorted(map(str, dtypes)))}. Do not cast a checkpoint's integer tensors."
        )
    parameter.check_saved(key, saved, tuple(shape), sharding.placement_of(parameter.tensor))
    local: Tensor = sharding.local(saved).detach().to(sharding.local(parameter.tensor).device)
    return local


def _flat_headers(local: Mapping[str, Tensor], coded: Mapping[str, str]) -> dict[str, Tensor] | None:
    """The headers as a kernel reads them; None if the blocks were cut for another shard."""
    headers = {key: local[key] for key in map(blocks.headers_key, coded)}
    size = local[next(iter(coded.values()))].numel()
    if PHASES_KEY not in local or size == 0:
        return {key: each.view(-1) for key, each in headers.items()}
    phases = local[PHASES_KEY].view(-1)
    width = size // len(phases)
    if not torch.equal(phases.long(), _starts(len(phases), width, phases.device) % BLOCK):
        return None
    numbers = torch.arange(-(-size // BLOCK), device=phases.device)
    rows = numbers * BLOCK // width
    return {key: each.view(len(phases), -1)[rows, numbers - rows * width // BLOCK] for key, each in headers.items()}
