"""The one table of the options that every optimizer shares."""

import enum
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypedDict

import torch

from ..tensors.checks import FORMAT_OF
from .values import Group, is_immutable, number, number_or_infinity, switch


class Scope(enum.Enum):
    HYPERPARAMETER = "a key of a group, which a checkpoint's value replaces"
    STORAGE = "a key of a group, which follows a checkpoint only if the optimizer was not given it"
    OPTIMIZER = "in no group"


class Option(NamedTuple):
    default: Any
    scope: Scope
    read: Callable[[str, Any], Any]
    """Takes the option's name and a value as the user gave it. It returns a plain value, or raises."""


class ExtraOptions(TypedDict, total=False):
    """The table's types, for constructors that name `maximize` themselves, as torch's do."""

    master_weights: bool
    master_bits: int | None
    state_dtype: torch.dtype | str | None
    min_8bit_size: int
    stochastic_rounding: bool
    seed: int
    grad_multiplier: float
    ema_decay: float | None
    max_grad_norm: float | None
    step_in_backward: bool
    bucket_bytes: int | None
    clipping: str
    offload: bool | None


class SharedOptions(ExtraOptions, total=False):
    maximize: bool


DTYPE_NAMES = FORMAT_OF | {torch.int8: "int8"}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()} | {
    **dict.fromkeys(("i8", "8bit", "8-bit"), torch.int8),
    "bf16": torch.bfloat16,
    **dict.fromkeys(("fp16", "f16", "half"), torch.float16),
    **dict.fromkeys(("fp32", "f32", "float"), torch.float32),
    **dict.fromkeys(("fp64", "f64", "double"), torch.float64),
}


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but got {value!r}")
    return int(value)


def _master_bits(name: str, value: Any) -> int:
    if _integer(name, value) not in (24, 32):
        raise ValueError(f"{name} must be 24, 32 or None, but got {value!r}")
    return int(value)


def _element_count(name: str, value: Any) -> int:
    if _integer(name, value) < 0:
        raise ValueError(f"{name} is a number of elements and cannot be negative, but got {value}")
    return int(value)


def _dtype(name: str, value: Any) -> torch.dtype:
    text = str.__str__(value) if isinstance(value, str) else str(value)
    if (dtype := _DTYPES.get(text.lower().removeprefix("torch."))) is None:
        raise ValueError(f"{name} must be None or one of {', '.join(map(str, DTYPE_NAMES))}, but got {value!r}")
    return dtype


def _byte_count(name: str, value: Any) -> int:
    if number(name, value) < 1:
        raise ValueError(f"{name} must be at least 1, or None for the default, but got {value!r}")
    return int(value)


def _clipping(name: str, value: Any) -> str:
    if str(value).lower() not in ("exact", "running"):
        raise ValueError(f"{name} must be 'exact' or 'running', but got {value!r}")
    return str(value).lower()


OPTIONS = {
    "maximize": Option(False, Scope.HYPERPARAMETER, switch),
    "master_weights": Option(False, Scope.STORAGE, switch),
    "master_bits": Option(None, Scope.STORAGE, _master_bits),
    "state_dtype": Option(None, Scope.STORAGE, _dtype),
    "min_8bit_size": Option(4096, Scope.STORAGE, _element_count),
    "stochastic_rounding": Option(True, Scope.STORAGE, switch),
    "seed": Option(0, Scope.STORAGE, _integer),
    "grad_multiplier": Option(1.0, Scope.HYPERPARAMETER, partial(number, low=-math.inf)),
    "ema_decay": Option(None, Scope.HYPERPARAMETER, partial(number, high=1)),
    "max_grad_norm": Option(None, Scope.OPTIMIZER, number_or_infinity),
    "step_in_backward": Option(False, Scope.OPTIMIZER, switch),
    "bucket_bytes": Option(None, Scope.OPTIMIZER, _byte_count),
    "clipping": Option("exact", Scope.OPTIMIZER, _clipping),
    "offload": Option(None, Scope.OPTIMIZER, switch),
}


def names_in(scope: Scope) -> list[str]:
    return [name for name, option in OPTIONS.items() if option.scope is scope]


def read(name: str, source: Mapping[str, Any]) -> Any:
    """The checked value of an option in a group or among a constructor's keywords, or else its default."""
    option = OPTIONS[name]
    value = source.get(name, option.default)
    return value if value is option.default else option.read(name, value)


def group_defaults(given: Mapping[str, Any]) -> Group:
    """Those of a constructor's keywords that go into its groups.

    An option stays out until it is used, so that default checkpoints have exactly torch's keys. So does
    `stochastic_rounding=False`, which `Choices` holds for the groups that lack the key.
    """
    if unknown := sorted(given.keys() - OPTIONS.keys()):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    defaults = {"maximize": False}
    for name, value in given.items():
        unused = False if name == "stochastic_rounding" else OPTIONS[name].default
        # A tensor that equals the default now may be edited later.
        if OPTIONS[name].scope is not Scope.OPTIMIZER and not (is_immutable(value) and value == unused):
            defaults[name] = value
    normalize(defaults)
    return defaults


def normalize(group: Group) -> None:
    """Rewrites a group's shared options into what every kind of checkpoint can hold."""
    if (dtype := read("state_dtype", group)) is not None:
        group["state_dtype"] = DTYPE_NAMES[dtype]
    if group.get("stochastic_rounding"):
        group.setdefault("seed", 0)
