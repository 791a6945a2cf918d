"""Optimizers with traced rules, and their formulas in float64: the two examples, and one with every kind of slot."""

import sys
from pathlib import Path

import torch

from opforge.ops import FusedOptimizer
from opforge.rules import Slot, column_mean, lerp, maximum, mean, norm, row_mean, rsqrt, rule, sqrt
from support.cases import ADAM, DECAYED, Case

sys.path.append(str(Path(__file__).parents[2] / "examples" / "custom_optimizer"))
from adabelief import AdaBelief
from cautious import CautiousAdamW


@rule(rows=Slot("row"), columns=Slot("column"), pace=Slot("tensor"), momentum=Slot())
def factored(p, g, s, *, lr=0.01, weight_decay=0.0, gain=0.3):
    s.rows = lerp(s.rows, row_mean(g * g), gain)
    s.columns = lerp(s.columns, column_mean(g * g), gain)
    direction = g * rsqrt(s.rows * s.columns / column_mean(s.rows) + 0.01)
    s.pace = lerp(s.pace, norm(p) / 100, gain)
    s.momentum = lerp(s.momentum, direction / maximum(1, sqrt(mean(direction**2))), gain)
    return p * (1 - lr * weight_decay) - (lr + s.pace) * s.momentum


class Factored(FusedOptimizer):
    RULE = factored


def factored_formula(p, g, state, t, *, lr, weight_decay, gain=0.3, **_):
    squares = (g if g.dim() > 1 else g.reshape(-1, 1)) ** 2
    by_row, by_column = squares.mean(-1, keepdim=True), squares.mean(-2, keepdim=True)
    if g.dim() < 2:
        by_row, by_column = by_row.reshape(g.shape), by_column.reshape((1,) * g.dim())
    rows, columns = (1 - gain) * state["rows"] + gain * by_row, (1 - gain) * state["columns"] + gain * by_column
    direction = g / (rows * columns / (rows.mean(-2, keepdim=True) if g.dim() > 1 else rows.mean()) + 0.01).sqrt()
    pace = (1 - gain) * state["pace"] + gain * p.norm() / 100
    momentum = (1 - gain) * state["momentum"] + gain * direction / direction.square().mean().sqrt().clamp(min=1)
    new = {"rows": rows, "columns": columns, "pace": pace, "momentum": momentum}
    return p * (1 - lr * weight_decay) - (lr + pace) * momentum, new


def adabelief_formula(p, g, state, t, *, lr, betas, eps, weight_decay, **_):
    m = betas[0] * state["exp_avg"] + (1 - betas[0]) * g
    v = betas[1] * state["exp_avg_var"] + (1 - betas[1]) * (g - m) ** 2 + eps
    step = (m / (1 - betas[0] ** t)) / ((v / (1 - betas[1] ** t)).sqrt() + eps)
    return p * (1 - lr * weight_decay) - lr * step, {"exp_avg": m, "exp_avg_var": v}


def cautious_formula(p, g, state, t, *, lr, betas, eps, weight_decay, **_):
    m = betas[0] * state["exp_avg"] + (1 - betas[0]) * g
    v = betas[1] * state["exp_avg_sq"] + (1 - betas[1]) * g**2
    mask = (m * g > 0).to(torch.float64)
    step = mask / mask.mean().clamp(min=1e-3) * (m / (1 - betas[0] ** t)) / ((v / (1 - betas[1] ** t)).sqrt() + eps)
    return p * (1 - lr * weight_decay) - lr * step, {"exp_avg": m, "exp_avg_sq": v}


ADABELIEF = Case("adabelief", AdaBelief, ADAM, adabelief_formula)
CAUTIOUS = Case("cautious", CautiousAdamW, ADAM, cautious_formula)
FACTORED = Case("factored", Factored, DECAYED, factored_formula)
TRACED = [ADABELIEF, CAUTIOUS, FACTORED]
