"""A GradScaler is refused before any weight moves, so a first step parks gradients that one may have scaled."""

import copy
import gc
import itertools
from contextlib import nullcontext

import pytest
import torch
from support.cases import ADAMW
from support.checking import assert_same_bits
from support.stepping_early import EAGER, assert_goes_on_as_an_ordinary_run, start
from support.training import Model, assert_runs_equal, twins

pytestmark = pytest.mark.filterwarnings("error:.*step_in_backward")


@pytest.mark.parametrize("scale", [2.0**16, 2.0**127, 2.0], ids=["default", "overflowing", "small"])
@pytest.mark.parametrize("unscales", [False, True])
def test_a_scaler_is_refused_before_any_weight_moves(scale, unscales):
    run, scaler = start(), torch.amp.GradScaler("cpu", init_scale=scale)
    before = copy.deepcopy(run.model.state_dict())
    gc.freeze()
    try:
        with pytest.raises(RuntimeError, match=r"GradScaler.*bf16"):
            scaler.scale(run.model(0)).backward()
            if unscales:
                scaler.unscale_(run.optimizer)
            scaler.step(run.optimizer)
    finally:
        gc.unfreeze()
    assert_same_bits(run.model.state_dict(), before)
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    run.optimizer.zero_grad()
    scaler.scale(run.model(0)).backward()
    scaler.step(run.optimizer)
    assert run.counts() == [1] * 7


def test_a_scaler_of_other_work_is_no_obstacle():
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    assert_runs_equal(*(run.train(range(2)) for run in twins(ADAMW, Model(), EAGER)))


def test_a_step_without_a_backward_does_not_vouch_for_the_next():
    run = start()
    for param in run.model.parameters():
        param.grad = torch.zeros_like(param)
    run.optimizer.step()
    run.model(0).backward()
    assert run.counts() == [1] * 7


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_bf16_model_parks_only_gradients_that_look_scaled(is_scaled):
    run, scaler = start(Model().bfloat16()), torch.amp.GradScaler("cpu", enabled=is_scaled)
    scaler.scale(run.model(0)).backward()
    assert sum(run.counts()) == (0 if is_scaled else 6)
    with pytest.raises(RuntimeError, match="GradScaler") if is_scaled else nullcontext():
        scaler.step(run.optimizer)
    assert run.counts() == [int(not is_scaled)] * 7


@pytest.mark.parametrize("then", ["step", "zero_grad", "backward"])
def test_a_first_step_that_raises_among_its_parked_buckets(then, monkeypatch):
    ordinary, early = twins(ADAMW, Model(), EAGER)
    early.model(0).backward()
    family, calls = early.optimizer._stepper.options.family, itertools.count()
    admit = family.admit_gradient
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(family, "admit_gradient", lambda *given: (1 / (next(calls) - 3), admit(*given))[1])
        early.optimizer.step()
    if then == "step":
        early.optimizer.step()
        assert_runs_equal(ordinary.train([0]), early)
        return
    with pytest.warns(UserWarning, match=r"step\(\) raised halfway.* 3 of 7"):
        early.optimizer.zero_grad() if then == "zero_grad" else early.train([1])
    assert_goes_on_as_an_ordinary_run(early)


def test_a_scaler_that_comes_later_is_refused_at_the_step():
    run, scaler = start().train(range(1)), torch.amp.GradScaler("cpu")
    scaler.scale(run.model(0)).backward()
    with pytest.warns(UserWarning, match="6 of 7"), pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(run.optimizer)
