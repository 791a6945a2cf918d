"""`OptimizerLoadPlanner` in one process. tests/several_ranks/on_checkpoints.py has the sharded cases."""

import copy
import pathlib
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints.save_distributed import CASES, make_model
from support.checking import assert_same_bits, everything, run_steps
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from opforge import ops
from opforge.integrations.distributed_checkpoint import OptimizerLoadPlanner

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
each_form = pytest.mark.parametrize("form", ["nested", "flat"])
COMPACT = {"state_dtype": "int8", "min_8bit_size": 0, "master_bits": 24}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with zipfile.ZipFile(Path(__file__).parents[1] / "checkpoints" / "distributed-db44fec.zip") as archive:
        archive.extractall(folder)
    return folder


def options_for(form):
    return StateDictOptions(flatten_optimizer_state_dict=form == "flat")


def state_of(model, optimizer, form):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer, options=options_for(form)), strict=True))


def load(model, optimizer, folder, form):
    state = state_of(model, optimizer, form)
    dcp.load(state, checkpoint_id=folder, planner=OptimizerLoadPlanner())
    parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
    set_state_dict(model, optimizer, **parts, options=options_for(form))


def saved(folder, form, cls=ops.AdamW, **options):
    model = make_model()
    run_steps(optimizer := cls(model.parameters(), lr=0.02, **options), 3)
    dcp.save(state_of(model, optimizer, form), checkpoint_id=folder)
    return model, optimizer


@each_form
@pytest.mark.parametrize("same_options", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_a_released_checkpoint_opens_whole(released, name, same_options, form, monkeypatch):
    if sys.platform == "win32":  # torch pickles the folder's path into its metadata, and these were saved on Linux.
        monkeypatch.setattr(pathlib, "PosixPath", pathlib.PurePosixPath)
    record, model = torch.load(released / f"{name}.pt", weights_only=True), make_model()
    options = record["options"] if same_options else {"state_dtype": "float32"}
    optimizer = getattr(ops, record["class"])(model.parameters(), **options)
    load(model, optimizer, released / f"{name}-{form}", form)
    assert_same_bits(model[0].weight, record["weight"])
    assert not optimizer.state.get(model[1].weight)
    for key in record["group"].keys() - {"params", "opforge_format", "state_dtype", "min_8bit_size"}:
        assert optimizer.param_groups[0][key] == record["group"][key]

    loaded = optimizer.full_state(model[0].weight)
    assert loaded.keys() == record["decoded"].keys()
    for slot, expected in record["decoded"].items():
        is_coded = slot != "master" and options.get("state_dtype") == "int8"
        # A slot whose encoding has changed since is rounded once more, to the nearest code.
        assert (loaded[slot] - expected).norm() <= (0.05 * expected.norm() if is_coded else 0)
    run_steps(optimizer, 1)
    assert optimizer.backends == {"cpu"}


@each_form
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"master_weights": True, "ema_decay": 0.9}, {}),
        ({"state_dtype": "float32", "grad_multiplier": 0.5}, {}),
        (COMPACT, COMPACT),
        (COMPACT, {}),
        ({}, COMPACT | {"ema_decay": 0.9}),
    ],
    ids=["masters and average", "fp32 moments", "compact", "from compact", "into compact"],
)
def test_it_resumes_as_load_state_dict_does(tmp_path, form, first, second):
    source_model, source = saved(tmp_path, form, **first)
    expected = ops.AdamW(copy.deepcopy(source_model).parameters(), **second)
    expected.load_state_dict(source.state_dict())
    model = make_model()
    load(model, optimizer := ops.AdamW(model.parameters(), **second), tmp_path, form)
    for each in (optimizer, expected):
        run_steps(each, 2, 3)
    assert_same_bits(everything(optimizer), everything(expected))
    assert optimizer.state_dict()["param_groups"] == expected.state_dict()["param_groups"]
    if first and first is not COMPACT:
        run_steps(source, 2, 3)
        assert_same_bits(everything(optimizer), everything(source))


@pytest.mark.parametrize(("first", "second"), [("nested", "flat"), ("flat", "nested")])
def test_two_optimizers_with_groups_and_a_wrappers_state_load_in_the_other_form(tmp_path, first, second):
    def build(rates):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
        groups = [{"params": [model[0].weight], "lr": rates[0]}, {"params": [model[0].bias], "lr": rates[1]}]
        return model, [ops.AdamW(groups), ops.SGD(model[1].parameters(), lr=rates[2], momentum=0.9)]

    (source_model, sources), (model, optimizers) = build([0.1, 0.2, 0.3]), build([1, 1, 1])
    for each in sources:
        run_steps(each, 2)
    sources[0].state[source_model[0].bias]["wrapper"] = {"count": 7, "history": torch.rand(3)}
    sources[0].param_groups[1]["bounds"] = [torch.ones(2), 0.5]
    dcp.save(state_of(source_model, sources, first), checkpoint_id=tmp_path)
    load(model, optimizers, tmp_path, second)
    for optimizer, source in zip(optimizers, sources, strict=True):
        assert_same_bits(optimizer.state_dict(), source.state_dict())


@each_form
def test_a_missing_weight_or_optimizer_still_fails(tmp_path, form):
    model, optimizer = saved(tmp_path, form)
    state = state_of(model, optimizer, form)
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*model\.extra"):
        extra = {"model": state["model"] | {"extra": torch.ones(1)}}
        dcp.load(copy.deepcopy(state) | extra, checkpoint_id=tmp_path, planner=OptimizerLoadPlanner())
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*optimiser\."):
        dcp.load({"optimiser": state["optim"]}, checkpoint_id=tmp_path, planner=OptimizerLoadPlanner())


@each_form
def test_another_algorithm_and_lost_slots_are_refused_by_name(tmp_path, form):
    model, source = saved(tmp_path / "radam", form, torch.optim.RAdam)
    with pytest.raises(ValueError, match="it is RAdam's"):
        load(model, ops.AdamW(model.parameters()), tmp_path / "radam", form)
    del source.state[model[1].weight]["exp_avg"]
    dcp.save(state_of(model, source, form), checkpoint_id=tmp_path / "damaged")
    with pytest.raises(ValueError, match="no exp_avg for parameter 1"):
        load(model, ops.RAdam(model.parameters()), tmp_path / "damaged", form)


@pytest.mark.parametrize(("first", "second"), [({"max_grad_norm": 2.0}, {}), ({}, {"max_grad_norm": 2.0})])
def test_an_optimizer_that_is_given_as_it_is_needs_no_first_step(tmp_path, first, second):
    model = make_model()
    run_steps(source := ops.AdamW(model.parameters(), master_weights=True, **first), 2)
    dcp.save({"optim": source}, checkpoint_id=tmp_path)
    optimizer = ops.AdamW(copy.deepcopy(model).parameters(), **second)
    dcp.load({"optim": optimizer}, checkpoint_id=tmp_path, planner=OptimizerLoadPlanner())
    assert optimizer.max_grad_norm == 2.0
    assert_same_bits(everything(optimizer), everything(source))


def test_the_optimizers_dict_can_be_the_outermost_unless_it_is_flattened(tmp_path):
    model = make_model()
    run_steps(source := ops.AdamW(model.parameters(), master_weights=True), 2)
    dcp.save(get_optimizer_state_dict(model, source), checkpoint_id=tmp_path)
    optimizer = ops.AdamW((model := copy.deepcopy(model)).parameters())
    with pytest.raises(dcp.CheckpointException, match="under a key"):
        flat = get_optimizer_state_dict(model, optimizer, options=options_for("flat"))
        dcp.load(flat, checkpoint_id=tmp_path, planner=OptimizerLoadPlanner())
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=tmp_path, planner=OptimizerLoadPlanner())
    set_optimizer_state_dict(model, optimizer, state)
    assert_same_bits(everything(optimizer), everything(source))
