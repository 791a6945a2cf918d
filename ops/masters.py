"""Masters outside a step: how a parameter is rounded from one, and how one is split. All tensors here are local ones.

A kernel takes a parameter that its plain master does not explain for one written from outside. So the optimizer
records how each was last rounded, and rounds it anew before a kernel that rounds differently sees it.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..rules.blocks import HALFWAY
from ..rules.formats import LOW_KEY, Mastered, Plain, Split, Stochastic
from ..rules.noise import key_of
from .encoding import PIECE
from .runtime.drivers.base import Task, Writes, storing
from .runtime.drivers.foreach.cutting import cut
from .runtime.operands import FORMAT_OF

NEAREST = -1
AS_SPLIT = -2
"""To nearest with ties away from zero, as a split master's upper half is."""
CHECKPOINT_KEY = "master_rounding"
"""In a parameter's saved state, only if it was last rounded otherwise than its group says."""
LOW_DTYPES = {torch.int8, torch.int16}
_HALF_UNIT = 0x8000


def rounding_of(group: Mapping[str, Any]) -> int:
    """The key of the noise, or NEAREST."""
    return key_of(int(group.get("seed", 0))) if group.get("stochastic_rounding") else NEAREST


def rewrite(param: Tensor, master: Tensor, rounding: int, previous: int | None = None) -> None:
    """Rounds the master into the parameter. With `previous`, only where that rounding explains the parameter."""
    for own, precise in _pieces(param, master):
        new = _rounded(precise, own.dtype, rounding)
        own.copy_(new if previous is None else torch.where(own == _rounded(precise, own.dtype, previous), new, own))


def whole(param: Tensor, kept: Tensor, rounding: int) -> Tensor:
    """The weights in fp32, given a plain master or a split one's remainder."""
    result = torch.empty_like(param, dtype=torch.float32)
    for own, part, target in _pieces(param, kept, result):
        if kept.is_floating_point():
            target.copy_(part.where(_rounded(part.float(), own.dtype, rounding) == own, own))
        else:
            target.copy_(_split(kept).decode({"param": own.bfloat16(), LOW_KEY: part}.__getitem__, 0))
    return result


def split(master: Tensor, param: Tensor, low: Tensor) -> None:
    """Writes both parts, to nearest."""
    halfway = torch.full((), HALFWAY, dtype=torch.int32, device=param.device)
    for own, precise, target in _pieces(param, master, low):
        parts = _split(low).encode(precise.to(own.device, torch.float32), lambda: halfway, 0)
        own.copy_(parts["param"])
        target.copy_(parts[LOW_KEY])


def keep_remainder(param: Tensor, master: Tensor, rounding: int, low: Tensor) -> None:
    """Writes the remainder alone, which reaches at most half a unit from the weight that goes with the master.

    A model may be loaded after its optimizer, so where the parameter is not that weight yet, `rounding` tells it.
    """
    dropped, limits = 16 - 8 * low.element_size(), torch.iinfo(low.dtype)
    for own, precise, target in _pieces(param, master, low):
        precise = precise.to(own.device, torch.float32)
        present, implied = (
            precise.view(torch.int32) - weight.float().view(torch.int32)
            for weight in (own, _rounded(precise, own.dtype, rounding))
        )
        # FlashOptim's masters can lie a little over half a unit away.
        distance = present.where((present >= -_HALF_UNIT - 512) & (present <= _HALF_UNIT + 512), implied)
        target.copy_(((distance + (1 << dropped >> 1)) >> dropped).clamp_(limits.min, limits.max))


def moving(param: Tensor, kept: Tensor | None, rounding: int, target: Tensor, share: float) -> Iterator[Task]:
    """Tasks that move the weights, and any master or remainder that is `kept`, by a share of the way to `target`."""

    def move(views: tuple[Tensor, ...]) -> Writes:
        own, goal, *part = views
        start = whole(own, part[0], rounding) if part else own.to(torch.promote_types(own.dtype, torch.float32))
        moved = start + share * (goal - start)
        results = [moved]
        if part and part[0].is_floating_point():
            results = [_rounded(moved, own.dtype, rounding), moved]
        elif part:
            results = [torch.empty_like(own), torch.empty_like(part[0])]
            split(moved, *results)
        return [partial(each.copy_, new) for each, new in zip((own, *part), results, strict=True)]

    return (storing(move, views) for views in _pieces(param, target, *([] if kept is None else [kept])))


def _split(low: Tensor) -> Split:
    return Split(Plain("bfloat16"), 8 * low.element_size())


def _pieces(param: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    tensors = {"param": param.detach(), **{str(at): each.detach() for at, each in enumerate(others)}}
    return (tuple(views.values()) for views in cut(tensors, PIECE))


def _rounded(master: Tensor, dtype: torch.dtype, rounding: int) -> Tensor:
    if rounding == AS_SPLIT:
        return Split(Plain("bfloat16"), 16).encode(master, lambda: master, 0)["param"]
    return Mastered((Plain if rounding == NEAREST else Stochastic)(FORMAT_OF[dtype])).param_of(master, rounding)
