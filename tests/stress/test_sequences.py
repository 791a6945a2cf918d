"""Random sequences of steps, skips, added groups, option changes, saves and loads, over each rule, format and mode."""

import pytest
import torch
from followed_sequences import FollowedSequence
from sequences import Sequence
from support.cases import ADAMW, CASE, each_class
from support.checking import assert_same_bits, everything, make_params, run_steps
from support.peers import MUONS, USUAL, over
from support.storage import STORAGES

from opforge.accelerator import pinned


# Each format costs a build, and its code is the same under every rule.
@each_class
@pytest.mark.thorough_on_stand_ins
@pytest.mark.thorough_if(lambda case, backend: not case.core and backend.name == "cpu")
def test_a_random_sequence(case, backend, thorough, monkeypatch):
    monkeypatch.setattr(pinned, "SMALLEST_BYTES", 500)  # so that on a GPU some of these small tensors are offloaded
    for seed in range(6 if thorough and not backend.is_stand_in else 1):
        Sequence(case, backend, seed).run(events=40)


def is_usual(followed, storage, backend):
    """These need few kernels that other tests do not build. Prodigy has the most state, and numbers in its groups."""
    if followed.id == "prodigy":
        return storage in ("fp32", "stochastic_bf16", "compact")
    return backend.name == "cpu" and storage in ("fp32", "stochastic_bf16")


@over(USUAL + MUONS)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.thorough_on_stand_ins
@pytest.mark.thorough_if(
    lambda followed, storage, backend: backend.device == "cpu" and not is_usual(followed, storage, backend)
)
def test_a_random_sequence_of_a_followed_optimizer(followed, storage, backend, thorough, monkeypatch):
    monkeypatch.setattr(pinned, "SMALLEST_BYTES", 500)
    for seed in range(3 if thorough and not backend.is_stand_in else 1):
        FollowedSequence(followed, storage, backend, seed).run(events=30)


def test_masters_can_be_turned_on_and_off_in_a_run(backend):
    (param,) = make_params([(40,)], backend, torch.bfloat16)
    optimizer = ADAMW.make([param])
    for wanted, dtype in ((False, torch.bfloat16), (True, torch.float32), (False, torch.bfloat16)):
        optimizer.param_groups[0]["master_weights"] = wanted
        run_steps(optimizer, 1)
        assert optimizer.state[param]["exp_avg"].dtype == dtype and ("master" in optimizer.state[param]) == wanted


def test_a_slot_that_was_off_during_an_edit_is_converted_later(backend):
    (param,) = make_params([(40,)], backend, torch.bfloat16)
    optimizer = CASE["amsgrad"].make([param])
    for edit in ({}, {"amsgrad": False}, {"state_dtype": "float32"}, {"amsgrad": True}):
        optimizer.param_groups[0] |= edit
        run_steps(optimizer, 1)
    assert optimizer.state[param]["max_exp_avg_sq"].dtype == torch.float32


def test_state_that_the_user_assigns_is_not_swapped_for_a_copy(backend):
    """It may be a view of a buffer."""
    (param,) = make_params([(40,)], backend, torch.bfloat16)
    optimizer = ADAMW.make([param])
    run_steps(optimizer, 1)
    optimizer.param_groups[0]["stochastic_rounding"] = True
    optimizer.state[param]["exp_avg"] = torch.zeros(40, device=backend.device)
    before = everything(optimizer)
    with pytest.raises(TypeError, match=r"exp_avg of parameter 0 .* Convert it to torch\.bfloat16"):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)
