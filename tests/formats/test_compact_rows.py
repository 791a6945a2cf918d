"""Rules that know rows, beside 8-bit state whose blocks begin and end anywhere in a row."""

import pytest
import torch
from support.cases import DECAYED, Case, over
from support.checking import assert_same_bits, everything, give_grads, make_params
from support.compact import BLOCK, COMPACT, EIGHT_BIT, CheckedCompact, encodings
from support.traced import FACTORED

from opforge.ops import FusedOptimizer
from opforge.rules import Slot, lerp, row_mean, rsqrt, rule


@rule(rows=Slot("row"), momentum=Slot())
def by_row(p, g, s, *, lr=0.01, weight_decay=0.0):
    """Its row means read 8-bit state, and it has no columns, for which a GPU has other kernels."""
    s.momentum = lerp(s.momentum, g, 0.3)
    s.rows = lerp(s.rows, row_mean(s.momentum**2), 0.3)
    return p * (1 - lr * weight_decay) - lr * s.momentum * rsqrt(s.rows + 0.01)


def by_row_formula(p, g, state, t, *, lr, weight_decay, **_):
    momentum = 0.7 * state["momentum"] + 0.3 * g
    rows = 0.7 * state["rows"] + 0.3 * (momentum.square().mean(-1, keepdim=True) if g.dim() > 1 else momentum**2)
    return p * (1 - lr * weight_decay) - lr * momentum / (rows + 0.01).sqrt(), {"rows": rows, "momentum": momentum}


BY_ROW = Case("by_row", type("ByRow", (FusedOptimizer,), {"RULE": by_row}), DECAYED, by_row_formula)
WHOLE_BLOCKS = [(5, BLOCK), (2, 3, 3 * BLOCK), (300, BLOCK)]
ANY_WIDTH = [(67, 576), (9, 320), (600, 16), (37, 19), (3, 1031), (1, 1), (5, 7, 3, 3), (2, 70, 21), (333,)]


@over([FACTORED, BY_ROW])
def test_rows_of_whole_blocks(case, backend):
    params = make_params(WHOLE_BLOCKS, backend, torch.bfloat16)
    checked = CheckedCompact(case, backend, params, **COMPACT).run()
    assert encodings(checked.optimizer.state[params[0]]).keys() == {"momentum"}


@over([FACTORED, BY_ROW])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=["bf16", "fp64"])
@pytest.mark.thorough_if(lambda backend, dtype: dtype == torch.float64 and backend.is_stand_in)
def test_rows_of_any_width(case, backend, dtype):
    checked = CheckedCompact(case, backend, make_params(ANY_WIDTH, backend, dtype), **COMPACT)
    for _ in range(3):
        give_grads(checked.params)
        checked.step(backends={"foreach"} if backend.name == "mps" else None)


@over([FACTORED, BY_ROW])
def test_rows_of_any_width_at_an_odd_address(case, tabled):
    flat = torch.randn(1 + 33 * 320).to(tabled.device, torch.bfloat16)
    CheckedCompact(case, tabled, [torch.nn.Parameter(flat[1:].view(33, 320))], **COMPACT).run()


def test_a_skipped_step_changes_no_row_of_any_width(tabled):
    params = make_params([*ANY_WIDTH[:4], (0, 5), (4, 0)], tabled, torch.bfloat16)
    optimizer = FACTORED.make(params, **COMPACT, max_grad_norm=1.0)
    give_grads(params)
    optimizer.step()
    before = everything(optimizer)
    params[1].grad[0, 0] = torch.inf
    optimizer.step()
    tabled.assert_ran(optimizer)
    assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize(
    "dtype, options",
    [(torch.float32, {}), (torch.bfloat16, {}), (torch.float32, EIGHT_BIT | {"ema_decay": 0.9})],
    ids=["fp32", "bf16", "8-bit"],
)
@pytest.mark.thorough_if(lambda backend, options: backend.is_stand_in and not options)
def test_many_matrices_of_one_element(backend, dtype, options):
    """A 1x1 convolution has a dense kernel of its own."""
    if backend.name == "mps" and options:
        options = options | {"min_8bit_size": 2000}
    params = make_params([(48, 67, 1, 1), (3, 5, 1, 1), (4, BLOCK)], backend, dtype)
    CheckedCompact(FACTORED, backend, params, **options).run()
