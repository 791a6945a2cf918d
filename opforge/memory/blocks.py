"""Finds a model's repeated layers, and decides which parameters travel with which module."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..accelerator import pinned

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_LARGEST_SHARE = 1 / 8
"""A few blocks are on the GPU at once, so one with a larger share of the model's weights is divided if it can be."""
_LAYERS_OF_A_STAGE = 6


class Division(NamedTuple):
    blocks: list[nn.Module]
    """The repeated layers, whether they travel or stay."""
    others: list[nn.Module]
    """The modules outside the blocks whose own parameters travel, such as the embeddings and the head."""
    travellers: dict[Tensor, int | None]
    """Each parameter that is to live in pinned memory, with the number of its block if it has one."""


def divide(model: nn.Module, named: Iterable[nn.Module] | None, gpu_blocks: int) -> Division:
    blocks = list(dict.fromkeys(repeated_layers(model) if named is None else _checked_blocks(model, named)))
    if isinstance(gpu_blocks, bool) or not hasattr(gpu_blocks, "__index__"):
        raise TypeError(f"gpu_blocks is a number of blocks, but got {gpu_blocks!r}")
    if not 0 <= gpu_blocks <= len(blocks):
        raise ValueError(f"gpu_blocks must be from 0 to {len(blocks)}, which the model has, but got {gpu_blocks}")
    # The blocks that stay are spread evenly, so that the bus can catch up while each of them computes.
    kept = (blocks[turn * len(blocks) // gpu_blocks] for turn in range(gpu_blocks))
    staying = {param for block in kept for param in block.parameters()}
    inside = {module for block in blocks for module in block.modules()}
    outside = [] if named is not None else [module for module in model.modules() if module not in inside]
    numbers: dict[Tensor, int | None] = {param: None for each in outside for param in each.parameters(recurse=False)}
    numbers |= {param: number for number, block in enumerate(blocks) for param in block.parameters()}
    travellers = {param: number for param, number in numbers.items() if param not in staying and _can_travel(param)}
    others = [each for each in outside if any(param in travellers for param in each.parameters(recurse=False))]
    return Division(blocks, others, travellers)


def _can_travel(param: Tensor) -> bool:
    """A small parameter would cost more in copies than it saves. A subclass, as of a quantized weight, is opaque."""
    is_plain = type(param) is nn.Parameter and param.layout == torch.strided and not param.is_quantized
    return is_plain and param.nbytes >= pinned.SMALLEST_BYTES


def repeated_layers(model: nn.Module) -> Iterator[nn.Module]:
    """The children of each outermost list in which a class with parameters repeats, or the layers of a large stage."""
    return _layers_in(model, _size_of(model) * _LARGEST_SHARE)


def _layers_in(module: nn.Module, largest: float) -> Iterator[nn.Module]:
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    repeats = isinstance(module, _CONTAINERS) and max(Counter(map(type, children)).values(), default=0) > 1
    if not (repeats or isinstance(module, nn.ModuleList)):
        yield from (layer for child in children for layer in _layers_in(child, largest))
        return
    sizes = {part: _size_of(part) for child in children for part in _callable_parts(child)}
    for part, size in sizes.items():
        # The stages of a UNet or a vision model differ in size, or hold many layers. A transformer's layers do neither.
        inner = list(_layers_in(part, largest)) if size > largest else []
        is_a_stage = inner and (size > 2 * min(sizes.values()) or len(inner) >= _LAYERS_OF_A_STAGE)
        yield from inner if is_a_stage else [part]


def _size_of(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        for child in module.children():
            yield from _callable_parts(child)
    elif next(module.parameters(), None) is not None:
        yield module


def _checked_blocks(model: nn.Module, named: Any) -> Sequence[nn.Module]:
    if isinstance(named, nn.ModuleDict):
        named = named.values()
    blocks = list(named) if isinstance(named, Iterable) and not isinstance(named, str) else [named]
    names = {module: name for name, module in model.named_modules()}
    for block in blocks:
        if not isinstance(block, nn.Module):
            raise TypeError(f"blocks must be modules of the model, such as `model.layers`, but one is {block!r}")
        if block not in names:
            raise ValueError(f"one of the blocks, a {type(block).__name__}, is no part of the model")
    parts = list(dict.fromkeys(part for block in blocks for part in _callable_parts(block)))
    if not parts:
        raise ValueError("blocks names no module that has parameters. Leave it out to let offload() find them.")
    chosen = set(parts)
    for block in parts:
        if inner := next((each for each in block.modules() if each is not block and each in chosen), None):
            raise ValueError(f"the block {names[inner]} lies inside the block {names[block]}. Name only one of them.")
    return parts
