"""CAME and transformers' Adafactor, which keep a matrix's second moments by row and by column."""

from typing import Any

from ..definition import rule
from ..functions import column_mean, lerp, maximum, minimum, norm, row_mean, rsqrt, sqrt, where
from ..state import Slot

SECOND_MOMENTS = {
    "exp_avg_sq": Slot(squares=True),
    "exp_avg_sq_row": Slot(per="row", squares=True),
    "exp_avg_sq_col": Slot(per="column", squares=True),
}
"""A vector keeps the first, and a matrix the other two."""


def _inverse_root(by_row: Any, by_column: Any) -> Any:
    """The roots are taken for each row and column, so that an element costs only a product."""
    return rsqrt(by_row) * (sqrt(column_mean(by_row)) / sqrt(by_column))


def _clipped_update(g: Any, s: Any, gain: Any, eps: Any, clip_threshold: Any) -> Any:
    squares = g * g + eps
    if s.ndim < 2:
        s.exp_avg_sq = lerp(s.exp_avg_sq, squares, gain)
        update = g * rsqrt(s.exp_avg_sq)
    else:
        s.exp_avg_sq_row = lerp(s.exp_avg_sq_row, row_mean(squares), gain)
        s.exp_avg_sq_col = lerp(s.exp_avg_sq_col, column_mean(squares), gain)
        update = g * _inverse_root(s.exp_avg_sq_row, s.exp_avg_sq_col)
    return update * (1 / maximum(norm(update) / sqrt(s.numel) / clip_threshold, 1))


@rule(
    exp_avg=Slot(),
    **SECOND_MOMENTS,
    exp_avg_res_row=Slot(per="row", squares=True),
    exp_avg_res_col=Slot(per="column", squares=True),
)
def came(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    eps: Any = (1e-30, 1e-16),
    clip_threshold: Any = 1.0,
    betas: Any = (0.9, 0.999, 0.9999),
    weight_decay: Any = 0.0,
) -> Any:
    update = _clipped_update(g, s, 1 - betas[1], eps[0], clip_threshold)
    s.exp_avg = step = lerp(s.exp_avg, update, 1 - betas[0])
    if s.ndim >= 2:
        doubt = (update - s.exp_avg) ** 2 + eps[1]
        s.exp_avg_res_row = lerp(s.exp_avg_res_row, row_mean(doubt), 1 - betas[2])
        s.exp_avg_res_col = lerp(s.exp_avg_res_col, column_mean(doubt), 1 - betas[2])
        step = step * _inverse_root(s.exp_avg_res_row, s.exp_avg_res_col)
    return p * (1 - lr * weight_decay) - lr * step


@rule(**SECOND_MOMENTS, RMS=Slot(per="tensor"), exp_avg=Slot(when="has_momentum"))
def transformers_adafactor(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    eps: Any = (1e-30, 1e-3),
    clip_threshold: Any = 1.0,
    decay_rate: Any = -0.8,
    has_momentum: bool = False,
    beta1: Any = 0.0,
    weight_decay: Any = 0.0,
    scale_parameter: Any = 1.0,
    relative_step: Any = 1.0,
    warmup_init: Any = 0.0,
) -> Any:
    s.RMS = norm(p) / sqrt(s.numel)
    rate = where(relative_step, minimum(where(warmup_init, 1e-6 * s.step, 1e-2), rsqrt(s.step)), lr)
    rate = rate * where(scale_parameter, maximum(s.RMS, eps[1]), 1)
    step = rate * _clipped_update(g, s, s.step**decay_rate, eps[0], clip_threshold)
    if has_momentum:
        s.exp_avg = step = lerp(s.exp_avg, step, 1 - beta1)
    return p * (1 - rate * weight_decay) - step
