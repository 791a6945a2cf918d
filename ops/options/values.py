"""The values that users put into groups: their checks, which can change in place, and how a checkpoint holds them."""

import enum
import math
import numbers
import sys
import warnings
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

Group = dict[str, Any]

_SCHEDULE_ROUNDING = 1e-12
"""A schedule that ends at 0, such as torch's LinearLR, may round to just below it."""
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_IMMUTABLE = (*_PLAIN, numbers.Number, enum.Enum)


class Unsupported(TypeError, ValueError, RuntimeError):
    """For input that torch refuses with any one of these types. A program may catch whichever torch raises."""


def number(name: str, value: Any, low: float = 0.0, below: float = math.inf, high: float = math.inf) -> float:
    """`value` as a float, if it is finite, at least `low`, below `below` and at most `high`."""
    if isinstance(value, Tensor) and value.numel() != 1:
        raise Unsupported(f"{name} must be a number, or a tensor of one element, but got {value!r}")
    value = value.item() if isinstance(value, Tensor) else value
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, but got {value!r}")
    if not (low <= value < below and value <= high and _is_finite(value)):
        limits = {"of at least": low, "below": below, "of at most": high}
        wanted = " and".join(f" {words} {limit:g}" for words, limit in limits.items() if math.isfinite(limit))
        raise ValueError(f"{name} must be a finite number{wanted}, but got {value!r}")
    return float(value)


def _is_finite(value: Any) -> bool:
    """An int may be too large to become a float."""
    return abs(value) <= sys.float_info.max if isinstance(value, int) else math.isfinite(value)


def number_or_infinity(name: str, value: Any, low: float = 0.0) -> float:
    return math.inf if value == math.inf else number(name, value, low)


def switch(name: str, value: Any) -> bool:
    if isinstance(value, Tensor) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, but got {value!r}")
    return bool(value)


def learning_rate(value: Any) -> float | Tensor:
    """A tensor on an accelerator stays there, unread, so that a step does not sync."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_cpu:
        return value
    rate = number("lr", value, low=-math.inf)
    if rate < -_SCHEDULE_ROUNDING:
        raise ValueError(f"lr must be at least 0, but got {rate!r}")
    return value if isinstance(value, Tensor) else max(rate, 0.0)


def is_immutable(value: Any) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return all(map(is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def portable(name: str, value: Any) -> Any:
    """An equal value that torch.load(weights_only=True) opens. What has none is kept, with a warning."""
    if type(value) in _PLAIN or isinstance(value, Tensor):
        return value
    if hasattr(value, "tolist") and type(listed := value.tolist()) is not type(value):  # numpy's arrays and scalars
        return portable(name, listed)
    if isinstance(value, str):
        return str.__str__(value)  # str() would give an enum's name
    if isinstance(value, Mapping):
        return {portable(name, key): portable(name, item) for key, item in value.items()}
    if isinstance(value, (Sequence, Set)):
        kind = tuple if isinstance(value, tuple) else set if isinstance(value, (set, frozenset)) else list
        return kind(portable(name, item) for item in value)
    if hasattr(value, "__index__"):
        return int(value)
    if hasattr(value, "__float__"):
        return float(value)
    if type(value) not in torch.serialization.get_safe_globals():
        warnings.warn(
            f"{name} holds a {type(value).__name__}, so torch.load(weights_only=True) will refuse this checkpoint. "
            "Keep only numbers, strings, tensors and containers of them there, or allow the class with "
            "torch.serialization.add_safe_globals.",
            stacklevel=2,
        )
    return value
