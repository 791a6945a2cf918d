"""Prodigy and its schedule-free form, which find their own learning rate."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..rules.builtin.prodigy import NOT_SAMPLED, PLUS_SAMPLES_EVERY, prodigy, prodigy_plus
from .optimizer import FusedOptimizer
from .options.description import MatrixDims
from .options.family import Family
from .options.hyperparameters import not_negative, pair, switches
from .options.table import SharedOptions
from .options.values import Group, number, number_or_infinity, switch
from .schedule_free import ScheduleFree, ScheduleFreeFamily
from .tensors import sharding

_SMALLEST = 1e-30
_OF_ALL_GROUPS = ("betas", "beta3", "d0", "d_coef", "growth_rate", "use_bias_correction", "decouple")
_OF_JOINED_GROUPS = ("beta3", "d0", "d_coef", "d_limiter", "prodigy_steps")
_PLUS_FACTORS_FROM = 32
_PLUS_LACKS = ("use_speed", "use_cautious", "use_grams", "use_adopt", "use_orthograd", "use_focus")
_PLUS_ONLY = dict.fromkeys((*_PLUS_LACKS, "use_bias_correction", "split_groups_mean"), False) | {
    "use_schedulefree": True
}


def _sampled(weights: Tensor, every: int) -> Tensor:
    """The weights, with all but every so many of the whole tensor marked as taking no part in the estimate."""
    if every == 1:
        return weights
    is_left_out = torch.ones(weights.shape, dtype=torch.bool, device=sharding.local(weights).device)
    is_left_out.view(-1)[::every] = False
    shard = sharding.local(weights).masked_fill(sharding.shard_like(weights, is_left_out), NOT_SAMPLED)
    return sharding.distributed(shard, sharding.placement_of(weights), weights.shape)


def _estimate_options(group: Group) -> dict[str, float]:
    beta2 = number("betas[1]", pair("betas", group["betas"])[1], below=1)
    beta3 = math.sqrt(beta2) if group["beta3"] is None else number("beta3", group["beta3"], below=1)
    return {name: number(name, group[name], low=_SMALLEST) for name in ("d0", "d_coef", "eps")} | {"beta3": beta3}


def _are_equal(a: Any, b: Any) -> bool:
    return bool(tuple(a) == tuple(b) if isinstance(a, tuple | list) else a == b)


def _require_alike(optimizer: str, names: Sequence[str], first: Group, others: Sequence[Group]) -> None:
    for group, name in itertools.product(others, names):
        if not _are_equal(group[name], first[name]):
            raise ValueError(
                f"{optimizer} estimates one d for all groups, so they must have the same {name}. Set it in every group."
            )


class _ProdigyFamily(Family):
    def complete_group(self, group: Group) -> None:
        _require_alike(self.name, _OF_ALL_GROUPS, self.host.param_groups[0], [group])

    def check_step(self) -> None:
        _require_alike(self.name, _OF_ALL_GROUPS, self.host.param_groups[0], self.host.param_groups[1:])

    def first_value(self, name: str, group: Group, weights: Callable[[], Tensor]) -> Tensor | None:
        return _sampled(weights(), int(group["slice_p"])) if name == "p0" else None


class Prodigy(FusedOptimizer):
    """prodigyopt's Prodigy, fused: Adam whose rate is lr times d, an estimate of the distance to the solution.

    With m and v the moving averages of d*g and its square, and sums over all parameters::

        r = b3*r + d/d0 * d*lr * sum(g * (p0 - p));  s = b3*s + d/d0 * d*lr * g;  new d = max(d, d_coef * r / sum(|s|))
        p = p*(1 - d*lr*wd) - d*lr * m / (sqrt(v) + new d * eps)

    Each group's "d" is a tensor on the device, so a step never waits for it. So are "d_max", "d_hat", "d_numerator",
    "d_denom" and "k". Groups may have different values of lr, and one with an lr of 0 does not change.

    Args:
        lr: leave it at 1, and tune `d_coef`.
        beta3: by default the root of betas[1].
        decouple: False adds wd*p to g instead.
        safeguard_warmup: leaves lr out of s, which keeps a warm-up from inflating d.
        growth_rate: d grows by at most this factor a step.
        slice_p: only one of so many elements enters the estimate. Here that saves no memory.
        shared: see FusedOptimizer. `fsdp_in_use` has no effect, and `step_in_backward` is refused.

    Example::

        optimizer = Prodigy(model.parameters(), lr=1.0, weight_decay=0.01)

    Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner" (2024).
    """

    RULE = prodigy
    FAMILY = _ProdigyFamily

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "beta3": beta3, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"decouple": decouple, "use_bias_correction": use_bias_correction, "d0": d0, "d_coef": d_coef}
        defaults |= {"safeguard_warmup": safeguard_warmup, "growth_rate": growth_rate, "slice_p": slice_p}
        super().__init__(params, defaults | {"fsdp_in_use": fsdp_in_use}, **shared)

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        if not number("slice_p", group["slice_p"], low=1).is_integer():
            raise ValueError(f"slice_p must be a whole number, but got {group['slice_p']!r}")
        values = _estimate_options(group) | switches(group, "decouple", "use_bias_correction", "safeguard_warmup")
        growth = min(number_or_infinity("growth_rate", group["growth_rate"], low=1), 1 / _SMALLEST)
        return values | {"growth_rate": growth, "has_momentum": bool(group["betas"][0])}


def _two_largest(shape: Sequence[int]) -> tuple[int, ...] | None:
    if len(shape) < 2 or max(shape) < _PLUS_FACTORS_FROM:
        return None
    first, second = sorted(sorted(range(len(shape)), key=shape.__getitem__)[-2:])
    is_stacked = shape[first] > shape[second] and second - 1 > first and shape[second - 1] > 1
    return (second - 1, first, second) if is_stacked else (first, second)


def _none(shape: Sequence[int]) -> None:
    return None


class _ProdigyPlusFamily(ScheduleFreeFamily):
    def complete_group(self, group: Group) -> None:
        super().complete_group(group)
        self._require_like_the_first([group])

    def check_step(self) -> None:
        super().check_step()
        self._require_like_the_first(self.host.param_groups[1:])

    def _require_like_the_first(self, groups: Sequence[Group]) -> None:
        if groups and not self.keeps_groups_apart():
            first, *others = ({**it, **self.host.hyperparameters(it)} for it in (self.host.param_groups[0], *groups))
            _require_alike(f"with split_groups=False, {self.name}", _OF_JOINED_GROUPS, first, others)

    def matrix_dims(self, group: Group) -> MatrixDims:
        return _two_largest if switch("factored", group["factored"]) else _none

    def keeps_groups_apart(self) -> bool:
        return switch("split_groups", self.host.param_groups[0]["split_groups"])

    def first_value(self, name: str, group: Group, weights: Callable[[], Tensor]) -> Tensor | None:
        if name != "p0":
            return None
        # The package keeps the start of fp32 weights in bf16, and that rounding is most of its first estimates.
        start = weights()
        return _sampled(start.bfloat16().float() if start.dtype == torch.float32 else start, PLUS_SAMPLES_EVERY)


class ProdigyPlusScheduleFree(ScheduleFree):
    """The optimizer of the package prodigy-plus-schedule-free, fused: Prodigy's d as the rate of schedule-free Adam.

    With v the moving average of (d*g)^2, and p, z and the average as in AdamWScheduleFree::

        u = d*g / (sqrt(v) + d*eps);  u /= sqrt(max(1, rms(u)));  z -= d*lr * (u + wd*p)

    A tensor with a side of 32 or more keeps v factored along its two largest dimensions. A step uses the d that the
    one before has found, from every 11th element, so `step_in_backward` works. Each group's "d" and
    "effective_lr" are tensors on the device. It starts in train mode: call `eval()` before evaluating or saving the
    model, and `train()` afterwards.

    Args:
        weight_decay_by_lr: False leaves the rate out of the decay.
        d_limiter: d grows by at most 2^0.25 a step.
        prodigy_steps: d stays as it is from this step on, unless it is 0.
        schedulefree_c: if it is above 0, the average forgets sooner by a factor of (1 - b1) times this.
        split_groups: each group has its own d.
        use_stableadamw: divides an update by the root of its rms, where that is above 1.
        shared: see FusedOptimizer. The package's other modes are refused by name: `eps=None`, `fused_back_pass`,
            `split_groups_mean`, `use_schedulefree=False` and the other `use_` options. Factors are always in fp32.

    Example::

        optimizer = ProdigyPlusScheduleFree(model.parameters(), lr=1.0)

    Mishchenko and Defazio, "Prodigy" (2024); Defazio et al., "The Road Less Scheduled" (2024).
    """

    RULE = prodigy_plus
    FAMILY = _ProdigyPlusFamily

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.99),
        beta3: float | None = None,
        weight_decay: float = 0.0,
        weight_decay_by_lr: bool = True,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        d_limiter: bool = True,
        prodigy_steps: int = 0,
        schedulefree_c: float = 0,
        eps: float = 1e-8,
        split_groups: bool = True,
        split_groups_mean: bool = False,
        factored: bool = True,
        factored_fp32: bool = True,
        use_bias_correction: bool = False,
        use_stableadamw: bool = True,
        use_schedulefree: bool = True,
        use_speed: bool = False,
        stochastic_rounding: bool | None = None,
        fused_back_pass: bool = False,
        use_cautious: bool = False,
        use_grams: bool = False,
        use_adopt: bool = False,
        use_orthograd: bool = False,
        use_focus: bool = False,
        **shared: Any,
    ) -> None:
        if switch("fused_back_pass", fused_back_pass):
            raise ValueError("there is no fused_back_pass. Pass step_in_backward=True in its place.")
        defaults: Group = {"lr": lr, "betas": betas, "beta3": beta3, "weight_decay": weight_decay, "eps": eps}
        defaults |= {"weight_decay_by_lr": weight_decay_by_lr, "d0": d0, "d_coef": d_coef, "d_limiter": d_limiter}
        defaults |= {"prodigy_steps": prodigy_steps, "schedulefree_c": schedulefree_c, "split_groups": split_groups}
        defaults |= {"factored": factored, "use_stableadamw": use_stableadamw, "train_mode": True}
        modes = use_speed, use_cautious, use_grams, use_adopt, use_orthograd, use_focus
        defaults |= zip(_PLUS_ONLY, (*modes, use_bias_correction, split_groups_mean, use_schedulefree), strict=True)
        if stochastic_rounding is not None:  # An option that is passed on would overrule a checkpoint's.
            shared["stochastic_rounding"] = stochastic_rounding
        super().__init__(params, defaults, **shared)

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        if group["eps"] is None:
            raise ValueError("ProdigyPlusScheduleFree has no eps=None here. Use a number, or the package's own class.")
        for name, only in _PLUS_ONLY.items():
            if switch(name, group[name]) != only:
                raise ValueError(
                    f"ProdigyPlusScheduleFree has no {name}={not only} here. Leave it out, or use the package's class."
                )
        values = _estimate_options(group) | not_negative(group, "prodigy_steps", "schedulefree_c")
        values |= switches(group, "weight_decay_by_lr", "d_limiter", "use_stableadamw")
        return {**super().hyperparameters(group), **values}
