"""Rows that share a vector keep their values apart."""

import pytest
import torch
from support.checking import give_grads, make_params
from support.narrow_rows import SHAPES, Mixing, check_narrow_rows

pytestmark = pytest.mark.thorough_on_stand_ins


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fp32", "fp64"])
def test_every_narrow_width_follows_the_formula(backend, dtype):
    backend.require(dtype)
    check_narrow_rows(backend, dtype)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_in_its_row(backend, value):
    give_grads(params := make_params([shape for shape in SHAPES if shape[0] == 7], backend))
    for param in params:
        param.grad[3, -1] = value
    (optimizer := Mixing(params)).step()
    backend.assert_ran(optimizer)
    for param in params:
        assert optimizer.state[param]["by_row"].isfinite().flatten().tolist() == [row != 3 for row in range(7)]
