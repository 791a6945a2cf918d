"""Adan, ADOPT and StableAdamW. A switch is a number, unless it adds a pass."""

from typing import Any

from ..definition import rule
from ..functions import clamp, lerp, maximum, mean, sqrt, where
from ..state import Slot
from .adam import with_l2


def _cautious(momentum: Any, g: Any) -> Any:
    """Keeps the elements that agree with the gradient, and makes up for the others."""
    agrees = momentum * g > 0
    return momentum * agrees / maximum(mean(agrees), 1e-3)


_OVER_THE_SQUARES = Slot(encoding="over_exp_avg_sq")
"""The squares are not those of any one slot's inflow, so the tracer would not see that they bound all three."""


@rule(
    exp_avg=_OVER_THE_SQUARES,
    exp_avg_sq=Slot(squares=True),
    exp_avg_diff=_OVER_THE_SQUARES,
    neg_pre_grad=_OVER_THE_SQUARES,
)
def adan(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    betas: Any = (0.98, 0.92, 0.99),
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    no_prox: Any = 0.0,
    caution: bool = False,
) -> Any:
    beta1, beta2, beta3 = betas
    change = where(s.step == 1, 0, g + s.neg_pre_grad)
    s.neg_pre_grad = -g
    s.exp_avg = lerp(s.exp_avg, g, 1 - beta1)
    s.exp_avg_diff = lerp(s.exp_avg_diff, change, 1 - beta2)
    s.exp_avg_sq = lerp(s.exp_avg_sq, (g + beta2 * change) ** 2, 1 - beta3)
    first = _cautious(s.exp_avg, g) if caution else s.exp_avg
    ahead = lr / (1 - beta1**s.step) * first + lr * beta2 / (1 - beta2**s.step) * s.exp_avg_diff
    update = ahead / (sqrt(s.exp_avg_sq) * (1 - beta3**s.step) ** -0.5 + eps)
    decay = lr * weight_decay
    return (p * where(no_prox, 1 - decay, 1) - update) * where(no_prox, 1, 1 / (1 + decay))


@rule(exp_avg=Slot(), exp_avg_sq=Slot(squares=True))
def adopt(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    betas: Any = (0.9, 0.9999),
    eps: Any = 1e-6,
    clip_exp: Any = 0.333,
    weight_decay: Any = 0.0,
    decoupled: Any = 0.0,
    highest_lr: Any = 0.0,
    caution: bool = False,
) -> Any:
    """The first step only measures. With `highest_lr`, the decay shrinks with the square of the rate."""
    (beta1, beta2), is_first = betas, s.step == 1
    g = with_l2(g, p, where(decoupled, 0, weight_decay))
    limit = where(clip_exp < 0, 3e38, (s.step - 1) ** clip_exp)
    normalized = clamp(g / maximum(sqrt(s.exp_avg_sq), eps), -limit, limit)
    s.exp_avg = where(is_first, s.exp_avg, lerp(s.exp_avg, normalized, 1 - beta1))
    s.exp_avg_sq = lerp(s.exp_avg_sq, g * g, where(is_first, 1, 1 - beta2))
    rate = where(is_first, 0, lr)
    decay = where(decoupled, weight_decay, 0) * where(highest_lr, rate * rate / highest_lr, rate)
    return p * (1 - decay) - rate * (_cautious(s.exp_avg, g) if caution else s.exp_avg)


@rule(exp_avg=Slot(), exp_avg_sq=Slot(squares=True))
def stable_adamw(
    p: Any, g: Any, s: Any, *, lr: Any, betas: Any = (0.9, 0.99), eps: Any = 1e-6, weight_decay: Any = 0.01
) -> Any:
    """The moments are kept corrected for their bias."""
    gain1, gain2 = ((1 - beta) / (1 - beta**s.step) for beta in betas)
    s.exp_avg = lerp(s.exp_avg, g, gain1)
    s.exp_avg_sq = lerp(s.exp_avg_sq, g * g, gain2)
    rate = lr / maximum(sqrt(mean(g * g / maximum(s.exp_avg_sq, maximum(eps * eps, 1e-37)))), 1)
    return p * (1 - rate * weight_decay) - rate * (s.exp_avg / (sqrt(s.exp_avg_sq) + eps))
