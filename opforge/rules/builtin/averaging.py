"""The rules that average their weights over the run: ASGD, and schedule-free AdamW and RAdam."""

from typing import Any

from ..definition import rule
from ..functions import in_element_precision, lerp, maximum, minimum, sqrt, towards, where
from ..state import Slot
from .adam import with_l2
from .adam_kin import lengths_of_mean


@rule(ax=Slot(weights=True), eta=Slot(per="tensor", init=lambda p, lr: lr), mu=Slot(per="tensor", init=1.0))
def asgd(
    p: Any, g: Any, s: Any, *, lr: Any, lambd: Any = 1e-4, alpha: Any = 0.75, t0: Any = 1e6, weight_decay: Any = 0.0
) -> Any:
    """Each step leaves the rate `eta` and the average's gain `mu` for the next."""
    eta = where(s.step == 1, lr, s.eta)  # A skipped step may have created the state under another lr.
    p = p * (1 - lambd * eta) - eta * with_l2(g, p, weight_decay)
    s.ax = where(s.mu == 1, p, towards(s.ax, p, s.mu))
    s.eta = lr / (1 + lambd * lr * s.step) ** alpha
    s.mu = 1 / maximum(s.step - t0, 1)
    return p


_SCHEDULE_FREE = {
    "z": Slot(weights=True, init=lambda p: p),
    "exp_avg_sq": Slot(squares=True),
    "lr_max": Slot(per="tensor"),
    "points_averaged": Slot(per="tensor"),
}


def _schedule_free_step(p: Any, direction: Any, s: Any, lr: Any, beta1: Any, r: Any, weight_lr_power: Any) -> Any:
    """`p` is the paper's y, which lies between z and the weighted average of all z so far."""
    # Point t weighs t^r * lr_max^power. Their sum is kept in units of the newest weight: float32 adds 1 exactly.
    highest = maximum(s.lr_max, in_element_precision(lr))
    shrinking = ((s.step - 1) / s.step) ** r * (s.lr_max / highest) ** weight_lr_power
    is_weightless = (highest == 0) & (weight_lr_power != 0)
    s.points_averaged = where(is_weightless, 0, 1 + where(s.points_averaged > 0, s.points_averaged * shrinking, 0))
    s.lr_max, gain = highest, where(is_weightless, 0, 1 / s.points_averaged)
    p = towards(p, s.z, gain) - lr * (1 - beta1 * (1 - gain)) * direction
    s.z -= lr * direction
    return p


@rule(**_SCHEDULE_FREE)
def schedule_free_adamw(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    betas: Any = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    warmup_steps: Any = 0.0,
    r: Any = 0.0,
    weight_lr_power: Any = 2.0,
) -> Any:
    beta1, beta2 = betas
    s.exp_avg_sq = lerp(s.exp_avg_sq, g * g, 1 - beta2)
    direction = with_l2(g / (sqrt(s.exp_avg_sq) * (1 - beta2**s.step) ** -0.5 + eps), p, weight_decay)
    return _schedule_free_step(p, direction, s, lr * minimum(s.step / warmup_steps, 1), beta1, r, weight_lr_power)


@rule(**_SCHEDULE_FREE)
def schedule_free_radam(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    betas: Any = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    r: Any = 0.0,
    weight_lr_power: Any = 2.0,
    silent_sgd_phase: Any = 1.0,
) -> Any:
    beta1, beta2 = betas
    s.exp_avg_sq = lerp(s.exp_avg_sq, g * g, 1 - beta2)
    length, longest = lengths_of_mean(s, beta2)
    trust = sqrt((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length))
    is_rectified = length > 4
    direction = where(is_rectified, g / (sqrt(s.exp_avg_sq) * (1 - beta2**s.step) ** -0.5 + eps), g)
    rate = lr * where(is_rectified, trust, where(silent_sgd_phase, 0, 1))
    return _schedule_free_step(p, with_l2(direction, p, weight_decay), s, rate, beta1, r, weight_lr_power)
