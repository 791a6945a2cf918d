"""A checkpoint is loaded right or refused by name, and an interrupted load loses nothing."""

import copy
import itertools
import sys

import pytest
import torch
from support.backends import BACKENDS
from support.cases import ADAMW, CASE
from support.checking import assert_same_bits, clone_params, everything, make_params, run_steps

from opforge import ops


def stepped(make, steps=1):
    optimizer = make(make_params([(3, 5), (2, 4)], BACKENDS[0]))
    run_steps(optimizer, steps)
    return optimizer


class OwnNames(ops.FusedLion):
    def state_names(self, group):
        return ("velocity",)

    def _translate_checkpoint(self, live, saved, entries):
        pass


@pytest.mark.parametrize("kind", ["Adamax", "RMSprop", "Adadelta", "NAdam", "ASGD", "Rprop", "Adafactor", "Muon"])
@pytest.mark.parametrize("name", ["adamw", "lion", "sgd", "lars"])
def test_torchs_other_optimizers_are_refused_by_name(kind, name):
    optimizer = stepped(CASE[name].make)
    before = everything(optimizer)
    with pytest.raises(ValueError, match=f"it is {kind}'s"):
        optimizer.load_state_dict(stepped(getattr(torch.optim, kind)).state_dict())
    assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize("source, target, kind", [("nesterov", "lars", "SGD"), ("lars", "nesterov", "LARS")])
def test_sgd_and_lars_refuse_each_others_momentum(source, target, kind):
    with pytest.raises(ValueError, match=f"it is {kind}'s"):
        stepped(CASE[target].make).load_state_dict(stepped(CASE[source].make).state_dict())


def test_a_users_rule_takes_the_checkpoint_whose_state_it_names():
    class Adamax(ops.FusedAdam):
        def state_names(self, group):
            return ("exp_avg", "exp_inf")

    source, optimizer = stepped(torch.optim.Adamax), stepped(Adamax, 0)
    optimizer.load_state_dict(source.state_dict())
    assert_same_bits(optimizer.state_dict()["state"], source.state_dict()["state"])


def test_a_users_own_state_needs_its_count_too():
    optimizer = stepped(OwnNames, 3)
    saved = copy.deepcopy(optimizer.state_dict())
    for entry in saved["state"].values():
        del entry["step"]
    with pytest.raises(ValueError, match="no step for parameter 0"):
        optimizer.load_state_dict(saved)
    saved["param_groups"][0]["step"] = 7
    optimizer.load_state_dict(saved)
    assert [float(entry["step"]) for entry in optimizer.state.values()] == [7, 7]


def test_an_unknown_tensor_like_the_parameter_is_kept_with_a_warning():
    saved, optimizer = stepped(OwnNames).state_dict(), stepped(ops.FusedSGD, 0)
    with pytest.warns(UserWarning, match="velocity for parameter 0") as caught:
        optimizer.load_state_dict(saved)
    assert len(caught) == 1
    assert_same_bits(optimizer.state_dict()["state"], saved["state"])


def test_state_keyed_by_strings():
    source = stepped(ADAMW.make, 2)
    saved, optimizer = source.state_dict(), ADAMW.make(clone_params(source.param_groups[0]["params"]))
    optimizer.load_state_dict(saved | {"state": {str(key): entry for key, entry in saved["state"].items()}})
    assert_same_bits(everything(optimizer), everything(source))
    assert len(optimizer.state) == 2
    with pytest.raises(ValueError, match="state under 'weight'"):
        optimizer.load_state_dict(saved | {"state": {"weight": saved["state"][0]}})


@pytest.mark.parametrize("count", [2.5, 2**32, 2**32 - 1, torch.tensor(2.5, dtype=torch.float64)])
def test_a_count_that_is_no_count_is_refused(count):
    optimizer = stepped(ADAMW.make)
    saved, params = copy.deepcopy(optimizer.state_dict()), optimizer.param_groups[0]["params"]
    saved["state"][1]["step"] = count
    with pytest.raises(ValueError, match=r"step count of parameter 1 .* whole number"):
        optimizer.load_state_dict(saved)
    optimizer.state[params[1]]["step"] = count
    before = everything(optimizer)
    with pytest.raises(ValueError, match=r"step count of parameter 1 .* whole number"):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)


def test_a_load_replaces_state_and_groups_at_once():
    class Interrupted(ops.AdamW):
        def __setstate__(self, state):
            super().__setstate__(state)
            raise KeyboardInterrupt

    source, optimizer = stepped(ADAMW.make, 2), stepped(Interrupted)
    with pytest.raises(KeyboardInterrupt):
        optimizer.load_state_dict(source.state_dict())
    assert_same_bits(optimizer.state_dict()["state"], source.state_dict()["state"])
    assert optimizer.param_groups[0]["lr"] == source.param_groups[0]["lr"]


def test_an_interrupted_group_is_left_out_and_can_be_added_again():
    def interrupt(frame, event, _):
        if event == "line" and frame.f_code.co_name in ("_admit_group", "_normalize_group") and next(lines) == at:
            raise KeyboardInterrupt
        return interrupt

    for at in itertools.count():  # noqa: B007 - interrupt() reads it
        optimizer, lines, tracer = stepped(ops.FusedAdam, 0), itertools.count(), sys.gettrace()
        group = {"params": make_params([(2,)], BACKENDS[0]), "adam_w_mode": False}
        sys.settrace(interrupt)
        try:
            optimizer.add_param_group(group)
            break
        except KeyboardInterrupt:
            assert len(optimizer.param_groups) == 1
        finally:
            sys.settrace(tracer)
        optimizer.add_param_group(group)
        assert optimizer.param_groups[1]["decoupled_weight_decay"] is False
    assert at > 10
