"""LARS and LAMB, whose step follows a ratio of each tensor's norms."""

import math
from typing import Any

from ..definition import rule
from ..functions import clamp, in_element_precision, lerp, norm, sqrt, where
from ..state import Slot, publish
from .adam import corrections, with_l2


def _times_ratio(rate: Any, ratio: Any) -> Any:
    """Multiplies the rate by the ratio.

    The product stays finite even where the ratio is beyond float32, so that it cannot make a finite weight infinite.
    """
    return in_element_precision(in_element_precision(rate) * ratio)


@rule(momentum_buffer=Slot())
def lars(
    p: Any, g: Any, s: Any, *, lr: Any, weight_decay: Any, momentum: Any, lars_coeff: Any, eps: Any, adapts: Any
) -> Any:
    p_norm, g_norm = norm(p), norm(g)
    coefficient, decay, offset = map(in_element_precision, (lars_coeff, weight_decay, eps))
    usable = adapts & (p_norm > 0) & (g_norm > 0) & (p_norm < math.inf) & (g_norm < math.inf)
    ratio = in_element_precision(where(usable, coefficient * p_norm / (g_norm + decay * p_norm + offset), 1))
    s.momentum_buffer = momentum * s.momentum_buffer + _times_ratio(lr, ratio) * (g + weight_decay * p)
    return p - s.momentum_buffer


@rule(exp_avg=Slot(), exp_avg_sq=Slot(squares=True))
def lamb(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    weight_decay: Any,
    gain1: Any,
    gain2: Any,
    eps: Any,
    eps_inside_sqrt: Any,
    bias_correction: Any,
    min_coeff: Any,
    max_coeff: Any,
    apex: Any,
    use_nvlamb: Any = 0.0,
    adam_w_mode: Any = 1.0,
    grad_averaging: Any = 1.0,
) -> Any:
    g = with_l2(g, p, where(adam_w_mode, 0, weight_decay))
    s.exp_avg = (1 - gain1) * s.exp_avg + where(grad_averaging, gain1, 1) * g
    s.exp_avg_sq = lerp(s.exp_avg_sq, g * g, gain2)

    # apex corrects bias inside the direction, and DeepSpeed in the step size.
    correction1, correction2 = corrections(s, gain1, gain2, bias_correction)
    root = sqrt(s.exp_avg_sq + where(eps_inside_sqrt, eps, 0)) * where(apex, 1 / correction2, 1)
    direction = where(apex, 1 / correction1, 1) * s.exp_avg / (root + where(eps_inside_sqrt, 0, eps))
    direction += where(adam_w_mode, weight_decay, 0) * p

    p_norm, direction_norm = norm(p), norm(direction)
    out_of_range = (p_norm == 0) | (direction_norm == 0) | (p_norm >= math.inf) | (direction_norm >= math.inf)
    adapts = (~apex | use_nvlamb | (weight_decay != 0)) & ~out_of_range
    ratio = in_element_precision(where(adapts, clamp(p_norm / direction_norm, min_coeff, max_coeff), 1))
    publish(s, "ratio", ratio)
    return p - _times_ratio(where(apex, lr, lr * correction2 / correction1), ratio) * direction
