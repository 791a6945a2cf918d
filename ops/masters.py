"""Keeps each parameter a function of its master when the rounding changes.

A kernel takes a parameter that its master does not explain for one written from outside. So the optimizer records
how each was last rounded, and rounds it anew before a kernel that rounds differently sees it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..rules.formats import Mastered, Plain, Stochastic
from ..rules.noise import key_of
from .runtime.drivers.foreach.batches import cut
from .runtime.drivers.foreach.launch import GPU_BATCH_BYTES
from .runtime.operands import FORMAT_OF

NEAREST = -1
CHECKPOINT_KEY = "master_rounding"
"""In a parameter's saved state, only if it was last rounded otherwise than its group says."""


def rounding_of(group: Mapping[str, Any]) -> int:
    """The key of the noise, or NEAREST."""
    return key_of(int(group.get("seed", 0))) if group.get("stochastic_rounding") else NEAREST


def rewrite(param: Tensor, master: Tensor, rounding: int, previous: int | None = None) -> None:
    """Rounds the master into the parameter. With `previous`, only where that rounding explains the parameter."""
    for own, precise in _pieces(param, master):
        new = _rounded(precise, own.dtype, rounding)
        own.copy_(new if previous is None else torch.where(own == _rounded(precise, own.dtype, previous), new, own))


def _pieces(param: Tensor, master: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for views in cut({"param": param.detach(), "master": master.detach()}, GPU_BATCH_BYTES // 4):
        yield views["param"], views["master"]


def _rounded(master: Tensor, dtype: torch.dtype, rounding: int) -> Tensor:
    return Mastered((Plain if rounding == NEAREST else Stochastic)(FORMAT_OF[dtype])).param_of(master, rounding)
