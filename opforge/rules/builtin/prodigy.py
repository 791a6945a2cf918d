"""Prodigy, which estimates the distance d to the solution and takes it for its rate, and its schedule-free form."""

from typing import Any

from ..definition import rule
from ..functions import (
    column_mean,
    in_element_precision,
    lerp,
    maximum,
    minimum,
    norm,
    row_mean,
    rsqrt,
    sqrt,
    stack_mean,
    total_of_all,
    towards,
    where,
)
from ..state import Slot
from .adam import with_l2
from .factored import SECOND_MOMENTS

NOT_SAMPLED = 2.0**127
"""`p0` holds this for an element that takes no part in the estimate. In fp16 it becomes infinite."""
PLUS_SAMPLES_EVERY = 11

_SHARED = Slot(per="optimizer")
_BEGINS_AT_D0 = Slot(per="optimizer", init=lambda p, d0: d0)
# The sum of gradients forgets too slowly for 8 bits.
_EVIDENCE = {"s": Slot(encoding="bfloat16"), "p0": Slot(weights=True, init=lambda p: p)}


def _evidence(g: Any, position: Any, s: Any, decay: Any, weight: Any) -> tuple[Any, Any]:
    """Returns how far the gradients agree with the way from `p0` to `position`, and the size of their sum."""
    is_sampled = s.p0 < NOT_SAMPLED / 2
    s.s = decay * s.s + where(is_sampled, weight * g, 0)
    return where(is_sampled, g * (s.p0 - position), 0), abs(s.s)


@rule(
    exp_avg_sq=Slot(squares=True),
    **_EVIDENCE,
    exp_avg=Slot(when="has_momentum"),
    d=_BEGINS_AT_D0,
    d_max=_BEGINS_AT_D0,
    d_hat=_BEGINS_AT_D0,
    d_numerator=_SHARED,
    d_denom=_SHARED,
    k=_SHARED,
)
def prodigy(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    betas: Any = (0.9, 0.999),
    has_momentum: bool = True,
    beta3: Any = 0.9995,
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    decouple: Any = 1.0,
    use_bias_correction: Any = 0.0,
    safeguard_warmup: Any = 0.0,
    d0: Any = 1e-6,
    d_coef: Any = 1.0,
    growth_rate: Any = 1e30,
) -> Any:
    (beta1, beta2), d, is_on = betas, s.d, lr > 0
    correction = sqrt(1 - beta2 ** (s.k + 1)) / (1 - beta1 ** (s.k + 1))
    rate = d * lr * where(use_bias_correction, correction, 1)
    g = with_l2(g, p, where(decouple, 0, weight_decay))
    # The moments are of d*g. At a rate of 0 they, and the evidence, stay as they are.
    scaled = d * g
    s.exp_avg_sq = lerp(s.exp_avg_sq, scaled * scaled, where(is_on, 1 - beta2, 0))
    if has_momentum:
        s.exp_avg = lerp(s.exp_avg, scaled, where(is_on, 1 - beta1, 0))
    weight = where(is_on, d / d0 * where(safeguard_warmup, d, rate), 0)
    agreement, size = _evidence(g, p, s, where(is_on, beta3, 1), weight)
    numerator = beta3 * s.d_numerator + total_of_all(d / d0 * rate * agreement)
    denominator = total_of_all(where(is_on, size, 0))

    moves, estimate = denominator != 0, d_coef * numerator / denominator
    first_guess = where(in_element_precision(d) == in_element_precision(d0), maximum(d, estimate), d)
    s.d_max = where(moves, maximum(s.d_max, estimate), s.d_max)
    s.d = where(moves, minimum(s.d_max, first_guess * growth_rate), d)
    s.d_hat, s.d_numerator = where(moves, estimate, s.d_hat), where(moves, numerator, s.d_numerator)
    s.d_denom, s.k = where(moves, denominator, s.d_denom), s.k + moves

    rate = where(moves, rate, 0)
    direction = (s.exp_avg if has_momentum else s.d * g) / (sqrt(s.exp_avg_sq) + s.d * eps)
    return p * (1 - rate * where(decouple, weight_decay, 0)) - rate * direction


@rule(
    z=Slot(weights=True, init=lambda p: p),
    **_EVIDENCE,
    **SECOND_MOMENTS,
    points_averaged=Slot(per="tensor"),
    last_rate=Slot(per="tensor"),
    d=_BEGINS_AT_D0,
    d_numerator=_SHARED,
    d_denom=_SHARED,
    k=Slot(per="optimizer", init=1.0),
    weight_sum=_SHARED,
    effective_lr=Slot(per="optimizer", init=lambda p, lr: lr),
)
def prodigy_plus(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    betas: Any = (0.9, 0.99),
    beta3: Any = 0.995,
    weight_decay: Any = 0.0,
    weight_decay_by_lr: Any = 1.0,
    d0: Any = 1e-6,
    d_coef: Any = 1.0,
    d_limiter: Any = 1.0,
    prodigy_steps: Any = 0.0,
    schedulefree_c: Any = 0.0,
    eps: Any = 1e-8,
    use_stableadamw: Any = 1.0,
) -> Any:
    """`p` is schedule-free's y. A step uses the d of the one before, so it need not wait for the other parameters."""
    (beta1, beta2), d = betas, s.d
    scaled = d * g
    if s.ndim < 2:
        s.exp_avg_sq = lerp(s.exp_avg_sq, scaled * scaled, 1 - beta2)
        root = sqrt(s.exp_avg_sq)
    else:
        s.exp_avg_sq_row = by_row = lerp(s.exp_avg_sq_row, d * d * row_mean(g * g), 1 - beta2)
        s.exp_avg_sq_col = by_column = lerp(s.exp_avg_sq_col, d * d * column_mean(g * g), 1 - beta2)
        # With more rows than columns, the package averages along the dimension before the columns'. In a plain matrix
        # that has the size 1 by then, so the columns cancel.
        whole = where(s.rows > s.columns, stack_mean(by_column), column_mean(by_row))
        root = sqrt(by_row) * sqrt(by_column / (whole + 1e-30))
    update = scaled / (root + d * eps)
    update = update * where(use_stableadamw, rsqrt(maximum(norm(update) / sqrt(s.numel), 1)), 1)

    adapts, weight = (prodigy_steps <= 0) | (s.k < prodigy_steps), d * d / sqrt(d0)
    agreement, size = _evidence(g, s.z, s, beta3, weight)
    gain, denominator = weight * total_of_all(agreement), total_of_all(size)
    has_grown = in_element_precision(d) > in_element_precision(d0)
    numerator = beta3 * s.d_numerator + where(has_grown | (gain > 0), gain, 0)
    estimate = where(d_limiter, minimum(d * 2**0.25, numerator / denominator), numerator / denominator)
    s.d = where(adapts & (denominator > 0), maximum(d, estimate * d_coef), d)
    s.d_numerator, s.d_denom = where(adapts, numerator, s.d_numerator), where(adapts, denominator, s.d_denom)
    s.k += 1

    # Each z enters the average with its rate squared. The sum of those is kept in units of the newest one.
    rate = in_element_precision(d * lr)
    s.points_averaged = where(rate > 0, 1 + s.points_averaged * (s.last_rate / rate) ** 2, s.points_averaged)
    s.last_rate = where(rate > 0, rate, s.last_rate)

    def hastened(share: Any) -> Any:
        return where(rate > 0, where(schedulefree_c > 0, minimum(share * (1 - beta1) * schedulefree_c, 1), share), 0)

    share = hastened(1 / s.points_averaged)
    # Trainers log effective_lr, which the package finds from one such sum for the whole group.
    s.weight_sum += rate * rate
    s.effective_lr = lr * (1 - beta1 * (1 - hastened(rate * rate / s.weight_sum)))
    step = rate * update + where(weight_decay_by_lr, rate, 1) * weight_decay * p
    p = towards(p, s.z, share) - (1 - beta1 * (1 - share)) * step
    s.z -= step
    return p
