"""Adam's relatives: NAdam, RAdam, Adamax and AdEMAMix. Switches are numbers, so one kernel serves every mode."""

from typing import Any

from ..definition import rule
from ..functions import exp, lerp, log, maximum, minimum, sqrt, towards, where
from ..state import Slot
from .adam import with_l2


def _decayed(p: Any, g: Any, lr: Any, weight_decay: Any, decoupled: Any) -> tuple[Any, Any]:
    """Returns the weight and the gradient, of which one has taken the decay."""
    return p * (1 - lr * where(decoupled, weight_decay, 0)), with_l2(g, p, where(decoupled, 0, weight_decay))


@rule(exp_avg=Slot(), exp_avg_sq=Slot(squares=True), mu_product=Slot(per="tensor", init=1.0))
def nadam(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    betas: Any = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    momentum_decay: Any = 4e-3,
    decoupled_weight_decay: Any = 0.0,
) -> Any:
    beta1, beta2 = betas
    p, g = _decayed(p, g, lr, weight_decay, decoupled_weight_decay)
    mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (step * momentum_decay)) for step in (s.step, s.step + 1))
    s.mu_product *= mu
    s.exp_avg = lerp(s.exp_avg, g, 1 - beta1)
    s.exp_avg_sq = lerp(s.exp_avg_sq, g * g, 1 - beta2)
    look_ahead = (1 - mu) / (1 - s.mu_product) * g + next_mu / (1 - s.mu_product * next_mu) * s.exp_avg
    return p - lr * (look_ahead / (sqrt(s.exp_avg_sq) * (1 - beta2**s.step) ** -0.5 + eps))


def lengths_of_mean(s: Any, beta2: Any) -> tuple[Any, Any]:
    """The second moment is a mean of about the first number of gradients now, and of at most the second."""
    longest, correction2 = 2 / (1 - beta2) - 1, 1 - beta2**s.step
    return longest - 2 * s.step * (1 - correction2) / correction2, longest


@rule(exp_avg=Slot(), exp_avg_sq=Slot(squares=True))
def radam(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    betas: Any = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    decoupled_weight_decay: Any = 0.0,
) -> Any:
    beta1, beta2 = betas
    p, g = _decayed(p, g, lr, weight_decay, decoupled_weight_decay)
    s.exp_avg = lerp(s.exp_avg, g, 1 - beta1)
    s.exp_avg_sq = lerp(s.exp_avg_sq, g * g, 1 - beta2)
    correction2 = 1 - beta2**s.step
    length, longest = lengths_of_mean(s, beta2)
    trust = sqrt(correction2 * (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length))
    direction = where(length > 5, trust * (s.exp_avg / (sqrt(s.exp_avg_sq) + eps)), s.exp_avg)
    return p - lr / (1 - beta1**s.step) * direction


@rule(exp_avg=Slot(), exp_inf=Slot(squares=True))
def adamax(
    p: Any, g: Any, s: Any, *, lr: Any, betas: Any = (0.9, 0.999), eps: Any = 1e-8, weight_decay: Any = 0.0
) -> Any:
    beta1, beta2 = betas
    g = with_l2(g, p, weight_decay)
    s.exp_avg = lerp(s.exp_avg, g, 1 - beta1)
    s.exp_inf = maximum(beta2 * s.exp_inf, abs(g) + eps)
    return p - lr / (1 - beta1**s.step) * (s.exp_avg / s.exp_inf)


@rule(exp_avg_fast=Slot(), exp_avg_slow=Slot(encoding="bfloat16"), exp_avg_sq=Slot(squares=True))
def ademamix(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    betas: Any = (0.9, 0.999, 0.9999),
    alpha: Any = 2.0,
    beta3_warmup: Any = 0.0,
    alpha_warmup: Any = 0.0,
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
) -> Any:
    beta1, beta2, beta3 = betas
    # The slow mean's half-life, which goes as 1 / log(beta), grows evenly from the fast one's.
    warming = exp(1 / lerp(1 / log(beta1), 1 / log(beta3), s.step / beta3_warmup))
    slow_gain = where(s.step < beta3_warmup, maximum(1 - warming, 1 - beta3), 1 - beta3)
    s.exp_avg_fast = lerp(s.exp_avg_fast, g, 1 - beta1)
    s.exp_avg_slow = towards(s.exp_avg_slow, g, slow_gain)
    s.exp_avg_sq = lerp(s.exp_avg_sq, g * g, 1 - beta2)
    mixture = 1 / (1 - beta1**s.step) * s.exp_avg_fast + alpha * minimum(s.step / alpha_warmup, 1) * s.exp_avg_slow
    return p * (1 - lr * weight_decay) - lr * (mixture / (sqrt(s.exp_avg_sq) * (1 - beta2**s.step) ** -0.5 + eps))
