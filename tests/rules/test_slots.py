"""Slots that options turn on and off, first values, and slips with slots."""

import copy

import pytest
import torch
from support.checking import assert_same_bits, clone_params, everything, run_steps

from opforge import ops
from opforge.rules import RuleError, Slot, norm, rule


def optimizer_class(function):
    return type("Own", (ops.FusedOptimizer,), {"RULE": function})


@rule(exp_avg=Slot(when="beta"))
def optional(p, g, s, *, lr=0.1, beta=0.0):
    if beta:
        g = s.exp_avg = beta * s.exp_avg + g
    return p - lr * g


@pytest.mark.parametrize("turned_on", [False, True])
@pytest.mark.parametrize(
    ("cls", "option", "on"),
    [(optimizer_class(optional), "beta", 0.9), (ops.AdamW, "amsgrad", True), (ops.FusedSGD, "momentum", 0.9)],
)
def test_a_checkpoint_from_just_after_a_slot_was_turned_on_or_off_resumes(cls, option, on, turned_on):
    values = [type(on)(0), on][:: 1 if turned_on else -1]
    params = [torch.nn.Parameter(torch.randn(5))]
    first = cls(params, **{option: values[0]})
    run_steps(first, 2)
    first.param_groups[0][option] = values[1]
    second = cls(clone_params(params))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for optimizer in (first, second):
        run_steps(optimizer, 2, first=2)
    assert_same_bits(everything(second), everything(first))


def state_after_a_step(slot, values):
    def keep(p, g, s, *, lr=0.0, limit=None):
        return p - limit * g

    param = torch.nn.Parameter(values)
    optimizer = optimizer_class(rule(kept=slot)(keep))([param], limit=torch.tensor([0.0]))
    run_steps(optimizer, 1)
    return optimizer.state[param]["kept"]


@pytest.mark.parametrize("size", [1e18, 1e-25])
def test_a_first_norm_holds_over_all_of_fp32(size):
    kept = state_after_a_step(Slot("tensor", init=lambda p: norm(p)), torch.full((900,), size))
    assert float(kept) == pytest.approx(30 * size, rel=1e-6, abs=0)


def test_a_first_value_from_a_torch_function():
    assert state_after_a_step(Slot(init=torch.ones_like), torch.zeros(3)).tolist() == [1, 1, 1]


def test_first_values_that_cannot_work():
    with pytest.raises(RuleError, match=r"has no \.numel"):
        state_after_a_step(Slot("tensor", init=lambda p: norm(p) / p.numel()), torch.zeros(3))
    with pytest.raises(ValueError, match=r"first value of kept .* shape \(2, 3\).* \(2, 1\)"):
        state_after_a_step(Slot("row", init=torch.clone), torch.zeros(2, 3))


def test_an_update_through_an_alias_is_refused():
    @rule(m=Slot())
    def aliased(p, g, s, *, lr=0.1):
        s.m *= 0.9
        buffer = s.m
        buffer += g
        return p - lr * buffer

    with pytest.raises(RuleError, match=r"test_slots\.py.*leaves s\.m as it was"):
        aliased.source()


def test_names_that_a_checkpoint_would_misread_are_refused():
    with pytest.raises(RuleError, match="'state1'"):
        rule(state1=Slot())(lambda p, g, s: p)
    with pytest.raises(TypeError, match="keyword 'step'"):
        optimizer_class(rule(lambda p, g, s, *, step=0.1: p - step * g))
