"""The options that every optimizer shares, as they stand in a parameter group."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import torch

from .runtime.hyperparameters import number, switch
from .runtime.operands import FORMAT_OF, HALF_DTYPES


class GroupOptions(TypedDict, total=False):
    maximize: bool
    master_weights: bool
    state_dtype: torch.dtype | str | None
    stochastic_rounding: bool
    seed: int
    grad_multiplier: float


class SharedOptions(GroupOptions, total=False):
    max_grad_norm: float | None


# These stay out of groups until they are used, so that default checkpoints have exactly torch's keys.
_UNUSED = {
    "master_weights": False,
    "state_dtype": None,
    "stochastic_rounding": False,
    "seed": 0,
    "grad_multiplier": 1.0,
}


class Storage(NamedTuple):
    """How a group's parameters and state are kept."""

    master_weights: bool
    state_dtype: torch.dtype | None
    fp32_states: bool
    stochastic_rounding: bool
    seed: int

    def has_master(self, param_dtype: torch.dtype) -> bool:
        return self.master_weights and param_dtype in HALF_DTYPES

    def state_dtype_for(self, param_dtype: torch.dtype) -> torch.dtype:
        if self.state_dtype is not None:
            return self.state_dtype
        widened = param_dtype == torch.float16 or self.master_weights or self.fp32_states
        return torch.float32 if widened and param_dtype in HALF_DTYPES else param_dtype


def group_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := sorted(options.keys() - GroupOptions.__annotations__.keys()):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    in_use = {name: value for name, value in options.items() if name == "maximize" or value != _UNUSED[name]}
    defaults = {"maximize": False, **in_use}
    normalize(defaults)
    return defaults


def normalize(group: dict[str, Any]) -> None:
    """Leaves only what every kind of checkpoint can hold."""
    dtype = _state_dtype(group)
    if dtype is not None:
        group["state_dtype"] = FORMAT_OF[dtype]
    if group.get("stochastic_rounding"):
        group.setdefault("seed", 0)


def read_storage(group: Mapping[str, Any]) -> Storage:
    seed = group.get("seed", 0)
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise TypeError(f"seed must be an integer, but got {seed!r}")
    master, fp32_states, stochastic = (
        switch(name, group.get(name, False))
        for name in ("master_weights", "fp32_optimizer_states", "stochastic_rounding")
    )
    return Storage(master, _state_dtype(group), fp32_states, stochastic, int(seed))


def read_grad_multiplier(group: Mapping[str, Any]) -> float:
    multiplier = number("grad_multiplier", group.get("grad_multiplier", 1.0), low=-math.inf)
    return -multiplier if switch("maximize", group.get("maximize", False)) else multiplier


def _state_dtype(group: Mapping[str, Any]) -> torch.dtype | None:
    value = group.get("state_dtype")
    if value is None:
        return None
    for dtype, name in FORMAT_OF.items():
        if value in (dtype, name, str(dtype)):
            return dtype
    raise ValueError(f"state_dtype must be None or one of {', '.join(map(str, FORMAT_OF))}, but got {value!r}")
