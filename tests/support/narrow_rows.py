"""A rule that uses all that a row or a column can hold, on matrices whose rows are narrow enough to share a vector."""

import torch

from opforge.ops import FusedOptimizer
from opforge.rules import Slot, column_mean, largest, norm, row_mean, rule
from support.checking import exact, give_grads, make_params

# The heights end inside a vector, a batch of vectors and a band of 64 rows, and at the end of each.
SHAPES = [(height, width) for width in range(1, 19) for height in (1, 7, 64, 131)] + [(3, 67, 4), (5, 2, 3, 3)]


@rule(by_row=Slot(per="row"), by_column=Slot(per="column"))
def mixing(p, g, s, *, lr=1.0):
    s.by_row = s.by_row / 2 + row_mean(g)
    s.by_column = s.by_column / 2 + column_mean(g * s.by_row)
    spread = row_mean((g - s.by_column) ** 2)
    return p - lr * (s.by_row + spread + norm(g - s.by_row) / 16 + largest(-spread))


class Mixing(FusedOptimizer):
    RULE = mixing


def mixing_formula(p, g, by_row, by_column):
    by_row = by_row / 2 + g.mean(-1, keepdim=True)
    by_column = by_column / 2 + (g * by_row).mean(-2, keepdim=True)
    spread = (g - by_column).square().mean(-1, keepdim=True)
    return p - (by_row + spread + (g - by_row).norm() / 16 - spread.min()), by_row, by_column


def check_narrow_rows(backend, dtype=torch.float32):
    optimizer = Mixing(params := make_params(SHAPES, backend, dtype))
    expected = [(exact(param), 0.0, 0.0) for param in params]
    for _ in range(2):
        give_grads(params)
        optimizer.step()
        expected = [mixing_formula(p, exact(param.grad), *s) for param, (p, *s) in zip(params, expected, strict=True)]
    backend.assert_ran(optimizer)
    tolerance = 32 * torch.finfo(dtype).eps
    for param, own in zip(params, expected, strict=True):
        state = optimizer.state[param]
        actual = tuple(map(exact, (param, state["by_row"], state["by_column"])))
        torch.testing.assert_close(actual, own, rtol=tolerance, atol=tolerance)
