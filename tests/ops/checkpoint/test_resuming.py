"""A resumed run is the run that was saved: through torch's distributed checkpoints, and with options left unsaid."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.backends import BACKENDS
from support.cases import ADAMW, CASE
from support.checking import assert_same_bits, clone_params, everything, give_grads, make_params, run_steps
from support.compact import COMPACT, EIGHT_BIT, encodings
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from opforge import ops

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
CPU = BACKENDS[0]
RUNNING = {"step_in_backward": True, "clipping": "running", "max_grad_norm": 0.1, "bucket_bytes": 1}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = torch.nn.Conv2d(2, 4, 3), torch.nn.Linear(100, 50)
        self.late = torch.nn.Linear(50, 3)

    def forward(self, step, uses_late):
        images = torch.randn(3, 2, 7, 7, generator=torch.Generator().manual_seed(step)).to(self.linear.weight)
        hidden = self.linear(self.convolution(images).flatten(1))
        return (self.late(hidden) if uses_late else hidden).float().square().mean()


class Run:
    def __init__(self, seed, name, dtype, **options):
        torch.manual_seed(seed)
        self.model = Model().to(dtype)
        self.optimizer = CASE[name].make(self.model.parameters(), **options)

    def train(self, steps, uses_late=True):
        for step in steps:
            self.model(step, uses_late).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def state(self, flat=False):
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        return dict(zip(["model", "optim"], get_state_dict(self.model, self.optimizer, options=options), strict=True))

    def resume(self, saved, folder, flat=False, partial=False):
        dcp.save(saved.state(flat), checkpoint_id=folder)
        state = self.state(flat)
        dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=partial))
        options = StateDictOptions(flatten_optimizer_state_dict=flat)
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
            options=options,
        )
        return self


def without_counts(run):
    """SGD and Muon save no count that nothing reads."""
    return {key: value for key, value in everything(run.optimizer).items() if not key.endswith(".step")}


@pytest.mark.parametrize("flat", [False, True], ids=["nested", "flattened"])
@pytest.mark.parametrize(
    "name, dtype, options",
    [
        ("torch_sgd", torch.float32, {}),
        ("torch_sgd", torch.float32, {"dampening": 0.3}),
        ("torch_sgd", torch.bfloat16, {}),
        ("muon", torch.float32, {}),
        ("adamw", torch.float32, EIGHT_BIT),
        ("adamw", torch.bfloat16, COMPACT),
        ("adamw", torch.bfloat16, {"master_bits": 32}),
        ("adamw", torch.bfloat16, {"master_weights": True, "ema_decay": 0.5}),
        ("adamw", torch.float32, RUNNING),
        ("schedule_free", torch.float32, {}),
    ],
)
def test_a_distributed_checkpoint_resumes_exactly(tmp_path, name, dtype, options, flat):
    original = Run(0, name, dtype, **options).train(range(3))
    resumed = Run(1, name, dtype, **options).resume(original, tmp_path, flat)
    assert_same_bits(without_counts(resumed.train(range(3, 5))), without_counts(original.train(range(3, 5))))


@pytest.mark.parametrize(
    "name, options", [("adamw", COMPACT | RUNNING), ("schedule_free", {"master_bits": 32, "ema_decay": 0.5})]
)
def test_saved_keys_are_the_live_ones(name, options):
    optimizer = Run(0, name, torch.bfloat16, **options).train(range(1)).optimizer
    live = [
        set(each) for each in (*optimizer.param_groups, *map(optimizer.state.get, optimizer.param_groups[0]["params"]))
    ]
    saved = optimizer.state_dict()
    assert [set(each) for each in (*saved["param_groups"], *(saved["state"][at] for at in range(6)))] == live


@pytest.mark.parametrize(
    "name, options",
    [
        ("schedule_free", {}),
        ("adamw", {"ema_decay": 0.9}),
        ("rprop", {}),
        ("asgd", {}),
        ("torch_sgd", {"dampening": 0.5, "ema_decay": 0.9}),
    ],
)
def test_a_parameter_that_never_had_a_gradient_starts_from_the_loaded_weights(tmp_path, name, options):
    original = Run(0, name, torch.float32, **options).train(range(2), uses_late=False)
    resumed = Run(1, name, torch.float32, **options).resume(original, tmp_path, partial=True)
    assert_same_bits(without_counts(resumed.train(range(2, 4))), without_counts(original.train(range(2, 4))))


def test_an_average_that_the_checkpoint_lacks_starts_from_the_loaded_weights(tmp_path):
    original = Run(0, "adamw", torch.float32).train(range(2))
    resumed = Run(1, "adamw", torch.float32, ema_decay=0.9).resume(original, tmp_path, partial=True)
    original.optimizer.param_groups[0]["ema_decay"] = 0.9
    assert_same_bits(everything(resumed.train([2]).optimizer), everything(original.train([2]).optimizer))


def test_asking_for_the_state_before_the_first_step_changes_no_later_one():
    asked, untouched = (Run(seed, "schedule_free", torch.float32, ema_decay=0.5) for seed in (1, 0))
    asked.state()
    asked.model.load_state_dict(untouched.model.state_dict())
    asked.optimizer.eval()
    asked.optimizer.train()
    assert_same_bits(everything(asked.train(range(2)).optimizer), everything(untouched.train(range(2)).optimizer))


def test_a_first_step_at_a_rate_of_0_counts_if_it_has_gradients():
    run = Run(0, "adamw", torch.float32, lr=0.0).train([0])
    assert all(entry["step"] == 1 and entry["exp_avg"].any() for entry in run.optimizer.state.values())


def test_8_bit_state_that_was_written_in_place_must_be_loaded(tmp_path):
    dcp.save(Run(0, "adamw", torch.float32, **EIGHT_BIT).train(range(2)).state(), checkpoint_id=tmp_path)
    run = Run(1, "adamw", torch.float32, **EIGHT_BIT)
    dcp.load(run.state(), checkpoint_id=tmp_path)
    with pytest.raises(RuntimeError, match=r"written in place.*set_optimizer_state_dict"):
        run.train([2])


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def trained(backend=CPU, steps=2, **options):
    params = make_params([(37, 50), (3, 128), (300,)], backend, torch.bfloat16)
    optimizer = ADAMW.make(params, **options)
    run_steps(optimizer, steps)
    return optimizer, params


@pytest.mark.parametrize(
    "key, options", [("master_low", COMPACT), ("master", {"master_weights": True}), ("ema", {"ema_decay": 0.9})]
)
def test_a_master_or_average_that_one_parameter_has_lost_is_refused(key, options):
    optimizer, _ = trained(**options)
    saved, before = through_a_file(optimizer.state_dict()), everything(optimizer)
    del saved["state"][1][key]
    with pytest.raises(ValueError, match=f"no {key} for parameter 1"):
        optimizer.load_state_dict(saved)
    assert_same_bits(everything(optimizer), before)


def test_a_parameter_that_has_been_idle_since_an_option_was_turned_on_has_lost_nothing():
    optimizer, params = trained()
    optimizer.param_groups[0] |= {"ema_decay": 0.9, "master_weights": True}
    params[1].grad = None
    optimizer.step()
    saved = through_a_file(optimizer.state_dict())
    assert saved["state"][1].keys() == saved["state"][0].keys()
    del saved["state"][1]["ema"], saved["state"][1]["master"]  # as earlier releases saved it
    resumed = ADAMW.make(clone_params(params))
    resumed.load_state_dict(saved)
    for each in (optimizer, resumed):
        run_steps(each, 1, first=3)
    assert_same_bits(everything(resumed), everything(optimizer))


@pytest.mark.parametrize("options", [COMPACT, {"master_bits": 32}], ids=["compact", "split 32"])
def test_a_state_dict_that_is_held_follows_the_steps_in_all_its_parts(backend, options):
    optimizer, _ = trained(backend, **options)
    held = optimizer.state_dict()
    optimizer.load_state_dict(held)  # as Accelerate does
    run_steps(optimizer, 3, first=2)
    backend.assert_ran(optimizer)
    assert_same_bits(held["state"], optimizer.state_dict()["state"])
    live = {each.data_ptr() for entry in optimizer.state.values() for each in entry.values()}
    copied = [each for entry in held["state"].values() for each in entry.values() if each.data_ptr() not in live]
    assert sum(each.nbytes for each in copied) < 2 * 37 * 50, "no codes are copied"


@pytest.mark.parametrize("stochastic", [False, True], ids=["nearest", "stochastic"])
@pytest.mark.parametrize("bits", [24, 32])
def test_plain_masters_load_into_split_ones_before_a_model_that_holds_nearby_weights(stochastic, bits):
    (param,) = make_params([(65536,)], CPU, torch.bfloat16)
    source = ops.AdamW([param], lr=1e-3, master_weights=True, stochastic_rounding=stochastic)
    run_steps(source, 3)
    (nearby,) = clone_params([param])
    run_steps(source, 1, first=3)
    optimizer = ops.AdamW([nearby], master_bits=bits)
    optimizer.load_state_dict(through_a_file(source.state_dict()))
    nearby.data.copy_(param)
    optimizer.param_groups[0]["lr"] = 0.0
    run_steps(optimizer, 1)
    assert "master" not in optimizer.state[nearby]
    master, rtol = optimizer.full_state(nearby)["master"], 2.0 ** (9 - bits)
    torch.testing.assert_close(master, source.state[param]["master"], rtol=rtol, atol=0)


@pytest.mark.parametrize("bits", [24, 32])
def test_masters_that_were_split_to_nearest_are_all_converted_by_the_first_step(bits):
    source, params = trained(master_bits=bits, stochastic_rounding=False)
    optimizer = ADAMW.make(twins := clone_params(params), stochastic_rounding=True)
    optimizer.load_state_dict(through_a_file(source.state_dict()))
    assert optimizer.state_dict()["param_groups"][0]["opforge_format"] == 2
    give_grads(twins[:1])
    optimizer.step()
    weights, saved = clone_params(twins), through_a_file(optimizer.state_dict())
    assert saved["param_groups"][0]["opforge_format"] == 3
    resumed = ADAMW.make(weights)
    resumed.load_state_dict(saved)
    idle = [each.full_state(own[1])["master"] for each, own in ((resumed, weights), (source, params))]
    torch.testing.assert_close(*idle, rtol=2.0 ** (9 - bits), atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"state_dtype": "fp32", "max_grad_norm": 0.5},
        {"master_weights": True, "stochastic_rounding": False, "state_dtype": "bf16"},
        COMPACT | {"seed": 7, "min_8bit_size": 350},
    ],
)
def test_what_the_constructor_was_not_given_comes_from_the_checkpoint(options):
    original, params = trained(**options)
    resumed = ADAMW.make(clone_params(params))
    resumed.load_state_dict(trained(state_dtype="fp32")[0].state_dict())  # What a load has set was not given either.
    resumed.load_state_dict(through_a_file(original.state_dict()))
    for each in (original, resumed):
        run_steps(each, 2, first=2)
    assert resumed.max_grad_norm == options.get("max_grad_norm")
    assert_same_bits(everything(resumed), everything(original))


@pytest.mark.parametrize("where", ["constructor", "group"])
@pytest.mark.parametrize(
    "saved, given, keys, dtype",
    [
        ({"state_dtype": "bf16"}, {"state_dtype": "fp32"}, set(), torch.float32),
        (COMPACT, {"state_dtype": None}, {"master_low"}, torch.float32),
        ({"master_weights": True}, {"master_weights": False, "state_dtype": "bf16"}, set(), torch.bfloat16),
        ({"master_bits": 32}, {"master_weights": True}, {"master"}, torch.float32),
    ],
)
def test_what_the_constructor_was_given_wins(saved, given, keys, dtype, where):
    original, params = trained(**saved)
    twins = clone_params(params)
    resumed = ADAMW.make(twins, **given) if where == "constructor" else ADAMW.make([{"params": twins, **given}])
    resumed.load_state_dict(through_a_file(original.state_dict()))
    run_steps(resumed, 1)
    entry = resumed.state[twins[0]]
    assert entry.keys() == {"step", "exp_avg", "exp_avg_sq", *keys} and entry["exp_avg"].dtype == dtype


def test_a_limit_and_a_rounding_that_were_given_win():
    original, params = trained(max_grad_norm=0.5, stochastic_rounding=True)
    saved = through_a_file(original.state_dict())
    resumed = ADAMW.make(clone_params(params), max_grad_norm=None, stochastic_rounding=False)
    resumed.load_state_dict(saved)
    assert resumed.max_grad_norm is None and resumed.state_dict()["opforge_options"] == {"stochastic_rounding": False}
    assert "stochastic_rounding" not in resumed.param_groups[0]
    with pytest.raises(ValueError, match=r"trained with max_grad_norm=0.5.*clipping='running'.*max_grad_norm=None"):
        ADAMW.make(clone_params(params), step_in_backward=True).load_state_dict(saved)


@pytest.mark.parametrize("then", ["step", "resume"])
def test_a_tensor_assigned_to_an_8_bit_slot_takes_effect(backend, then):
    optimizer, params = trained(backend, **COMPACT)
    optimizer.state[params[0]]["exp_avg"] = torch.zeros_like(params[0])
    assert not optimizer.full_state(params[0])["exp_avg"].any()
    if then == "resume":
        saved, optimizer = through_a_file(optimizer.state_dict()), ADAMW.make(params)
        optimizer.load_state_dict(saved)
    params[0].grad = torch.zeros_like(params[0])
    optimizer.step()
    backend.assert_ran(optimizer)
    assert "exp_avg" not in optimizer.state[params[0]] and "exp_avg" in encodings(optimizer.state[params[0]])
    full = optimizer.full_state(params[0])
    assert not full["exp_avg"].any() and full["exp_avg_sq"].all()


def test_a_master_assigned_beside_a_remainder_takes_effect():
    optimizer, (param, *_) = trained(master_bits=32)
    master = optimizer.state[param]["master"] = param.detach().float() * (1 + 2.0**-12)
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert "master" not in optimizer.state[param]
    assert_same_bits(optimizer.full_state(param)["master"], master)


def test_a_checkpoint_cannot_be_made_while_the_model_holds_the_averages():
    optimizer, _ = trained(ema_decay=0.9)
    with optimizer.averaged(), pytest.raises(RuntimeError, match=r"state_dict\(\) needs its own weights"):
        optimizer.state_dict()


@pytest.mark.parametrize("paused", [[0], [0, 1]])
def test_an_average_that_stands_still_is_lent_too(paused):
    params = make_params([(5,), (5,)], CPU)
    optimizer = ADAMW.make([{"params": [each]} for each in params], ema_decay=0.9)
    run_steps(optimizer, 2)
    expected = copy.deepcopy(optimizer.state[params[0]]["ema"])
    for index in paused:
        optimizer.param_groups[index]["ema_decay"] = None
    run_steps(optimizer, 2, first=2)
    with optimizer.averaged():
        assert_same_bits(params[0].detach(), expected)


@pytest.mark.parametrize("options", [{"master_weights": True}, {"master_bits": 24}], ids=str)
@pytest.mark.filterwarnings("error")
def test_masters_that_an_uncast_model_cannot_hold_are_not_dropped_in_silence(options):
    saved = ops.AdamW(params := make_params([(70,)], CPU, torch.bfloat16), **options)
    give_grads(params)
    saved.step()
    with pytest.warns(UserWarning, match="masters are dropped.*Cast the model"):
        ops.AdamW(make_params([(70,)], CPU), **options).load_state_dict(saved.state_dict())
    ops.AdamW(make_params([(70,)], CPU), master_weights=False).load_state_dict(saved.state_dict())
    ops.AdamW(make_params([(70,)], CPU, torch.bfloat16)).load_state_dict(saved.state_dict())
