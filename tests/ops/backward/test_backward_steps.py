"""Stepping during backward gives an ordinary step's bits. Those are held to float64 references elsewhere."""

import copy
import io
import itertools
import weakref

import pytest
import torch
from support.cases import ADAMW, CASE, each_rule
from support.checking import assert_same_bits, everything
from support.compact import COMPACT
from support.traced import CAUTIOUS, FACTORED
from support.training import Model, Run, assert_runs_equal, twins
from torch import nn

from opforge import ops
from opforge.ops.engine.plan import Planner

pytestmark = pytest.mark.filterwarnings("error:.*step_in_backward", "ignore:gradients are being accumulated")
EAGER = {"step_in_backward": True, "bucket_bytes": 1}
MASTERS = {"master_weights": True, "stochastic_rounding": True}


def assert_train_alike(case, model, mode=EAGER, **options):
    ordinary, early = (run.train(range(3)) for run in twins(case, model, mode, **options))
    assert_runs_equal(ordinary, early)
    return early.optimizer


@each_rule
@pytest.mark.parametrize("options", [{}, MASTERS, COMPACT], ids=["plain", "masters", "compact"])
@pytest.mark.thorough_on_stand_ins
def test_every_rule_and_format(backend, case, options):
    if options is COMPACT and case.cls.FAMILY.holds_tables:
        options = {"master_bits": 24}
    model = Model().to(backend.device, torch.bfloat16 if options else torch.float32)
    backend.assert_ran(assert_train_alike(case, model, {"step_in_backward": True}, **options))


@pytest.mark.parametrize("case", [CAUTIOUS, FACTORED], ids=["cautious", "factored"])
def test_a_users_rule(backend, case):
    backend.assert_ran(assert_train_alike(case, Model().to(backend.device)))


def test_complex_parameters_are_updated_early_too():
    model = nn.Sequential(*(nn.Linear(4, 4, dtype=torch.complex64) for _ in range(3)))
    ordinary, early = twins(ADAMW, model, EAGER)
    for step, run in itertools.product(range(2), (ordinary, early)):
        run.model(torch.ones(4, dtype=torch.complex64)).abs().sum().backward()
        assert run.counts()[-1] == step + (step and run is early)
        run.optimizer.step()
        run.optimizer.zero_grad()
    assert_runs_equal(ordinary, early)


@pytest.mark.parametrize("size", [1, 100, 2000, 5000, 10**9])
def test_any_bucket_size(backend, size):
    model = Model().to(backend.device, torch.bfloat16)
    backend.assert_ran(assert_train_alike(ADAMW, model, EAGER | {"bucket_bytes": size}, **COMPACT))


@pytest.mark.parametrize(
    ("layers", "reentrant"), [((0, 1, 0, 2), None), ((0, 1, 0, 2), False), ((0, 1, 2), True), ((0, 2), None)]
)
def test_shared_checkpointed_and_unused_layers(native, layers, reentrant):
    assert_train_alike(ADAMW, Model(layers=layers, reentrant=reentrant).to(native.device))


def test_gradients_are_freed_as_backward_goes():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(20)))
    optimizer = ops.AdamW(model.parameters(), step_in_backward=True, bucket_bytes=3 * 8 * 8 * 4)
    made, alive = [], []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda param: made.append(weakref.ref(param.grad.untyped_storage())))
        param.register_hook(lambda _: alive.append(sum(each() is not None for each in made)))
    for _ in range(2):
        model(torch.ones(8)).sum().backward()
        optimizer.step()
    assert len(made) == 40 and max(alive) == 3 and all(each() is None for each in made)


def test_a_steady_backward_plans_nothing_and_neither_do_gradients_that_come_and_go(monkeypatch):
    ordinary, early = twins(ADAMW, Model(), {"step_in_backward": True, "bucket_bytes": 3000})
    for run in (early, ordinary):
        run.train(range(1))
    monkeypatch.setattr(Planner, "_revise", None)
    for step, layers in enumerate([(0, 1, 2), (2, 0), (1,), (2, 1, 0), ()]):
        for run in (ordinary, early):
            run.model.layers = layers
            run.train([step])
    assert_runs_equal(ordinary, early)


def test_accumulation_with_a_layer_that_the_last_batch_misses():
    runs = twins(ADAMW, Model(), EAGER)
    for run, step in itertools.product(runs, range(2)):
        run.model.layers = (0, 1, 2)
        with run.optimizer.accumulating():
            run.model(10 + step).backward()
            run.model(20 + step).backward()
        assert run.counts() == [step] * 7
        run.model.layers = (0, 2)
        run.train([step])
    assert_runs_equal(*runs)


def test_accelerate_says_which_backward_is_the_last():
    accelerate = pytest.importorskip("accelerate")
    runs = twins(ADAMW, Model(), EAGER)
    for run in runs:
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(run.model, run.optimizer)
        for batch in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                assert max(run.counts()) == batch // 2 + (run is runs[1] and batch in (3, 5))
                optimizer.step()
                optimizer.zero_grad()
    assert_runs_equal(*runs)
    assert runs[1].counts() == [3] * 7


def test_gradients_that_no_hook_saw_are_stepped():
    runs = twins(ADAMW, Model(), EAGER)
    for run in runs:
        params = list(run.model.parameters())
        for param, grad in zip(params, torch.autograd.grad(run.model(0), params), strict=True):
            param.grad = grad
        run.optimizer.step()
    assert_runs_equal(*runs)
    assert runs[1].counts() == [1] * 7


def test_a_compiled_function_that_calls_backward():
    ordinary, early = (run.train([1]) for run in twins(ADAMW, Model(), EAGER))
    torch.compile(lambda loss: (loss * 1).backward(), backend="eager")(early.model(0))
    assert early.counts().count(2) == 6
    early.optimizer.step()
    assert_runs_equal(ordinary.train([0]), early)


def test_a_closure():
    runs = twins(ADAMW, Model(), EAGER)
    for run in runs:
        run.optimizer.step(lambda run=run: run.model(0).backward())
    assert_runs_equal(*runs)


def test_a_frozen_layer_steps_in_backward_as_soon_as_it_is_unfrozen():
    model = Model()
    model.blocks[2].requires_grad_(False)
    ordinary, early = (run.train(range(2)) for run in twins(ADAMW, model, EAGER))
    assert early.counts() == [2] * 5 + [0] * 2
    for run in (ordinary, early):
        run.model.requires_grad_(True)
        run.model(2).backward()
    assert early.counts()[-2:] == [1, 1]
    for run in (ordinary, early):
        run.optimizer.step()
    assert_runs_equal(ordinary, early)


@pytest.mark.parametrize("steps", [0, 1], ids=["from_the_start", "tied_later"])
def test_parameters_that_share_memory_wait_for_the_step(steps):
    runs = twins(ADAMW, Model(), EAGER)
    for run in runs:
        run.train(range(steps))
        run.model.blocks[0][0].weight.data = run.model.blocks[2][0].weight.data
        run.train(range(3))
    assert_runs_equal(*runs)


def test_a_scheduler_is_followed_through_a_resume_and_an_added_group():
    runs = []
    for mode in ({}, EAGER):
        torch.manual_seed(0)
        model = Model()
        run = Run(model, ADAMW.make(model.blocks[:2].parameters(), **mode))
        run.optimizer.add_param_group({"params": list(model.blocks[2].parameters()), "lr": 0.3})
        scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
        for step in range(4):
            if step == 2:
                run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
            model(step).backward()
            assert run.counts()[-1] == step + bool(mode and step)
            run.optimizer.step()
            run.optimizer.zero_grad()
            scheduler.step()
        runs.append(run)
    assert_runs_equal(*runs)


def test_parameters_that_are_replaced_in_their_group():
    old, (ordinary, early) = Model(), twins(ADAMW, Model(), {})
    early.optimizer = ADAMW.make(old.parameters(), **EAGER)
    early.optimizer.param_groups[0]["params"] = list(early.model.parameters())
    before = copy.deepcopy(old.state_dict())
    old(0).backward()
    assert_runs_equal(ordinary.train(range(2)), early.train(range(2)))
    assert_same_bits(old.state_dict(), before)


def test_the_options_stay_out_of_checkpoints_which_move_both_ways():
    ordinary, early = (run.train(range(2)) for run in twins(ADAMW, Model(), EAGER | {"offload": True}))
    saved = [copy.deepcopy(run.optimizer.state_dict()) for run in (ordinary, early)]
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    ordinary.optimizer.load_state_dict(saved[1])
    early.optimizer.load_state_dict(saved[0])
    assert_runs_equal(ordinary.train(range(2, 4)), early.train(range(2, 4)))


def through_a_file(run):
    torch.save(run, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_copy_has_hooks_of_its_own(duplicate):
    ordinary, early = (run.train(range(1)) for run in twins(ADAMW, Model(), EAGER))
    copied, before = duplicate(early), everything(early.optimizer)
    copied.model(1).backward()
    copied.optimizer.step()
    copied.model(2).backward()
    assert 3 in copied.counts()
    copied.optimizer.step()
    assert_runs_equal(ordinary.train([1, 2]), copied)
    assert_same_bits(everything(early.optimizer), before)


def test_sparse_gradients(backend):
    runs = []
    for mode in ({}, EAGER):
        torch.manual_seed(0)
        tables = nn.ModuleList(nn.Embedding(9, 4, sparse=True) for _ in range(3)).to(backend.device)
        runs.append(Run(tables, CASE["row_wise"].make(tables.parameters(), **mode)))
        for ids in torch.randint(9, (3, 5)).to(backend.device):
            sum(table(ids).square().sum() for table in tables).backward()
            runs[-1].optimizer.step()
            runs[-1].optimizer.zero_grad()
    assert_runs_equal(*runs)
    backend.assert_ran(runs[1].optimizer)


def test_lamb_reports_every_buckets_ratios():
    ordinary, early = (run.train(range(2)) for run in twins(CASE["lamb"], Model(layers=(0, 2)), EAGER))
    assert early.optimizer.get_lamb_coeffs() == ordinary.optimizer.get_lamb_coeffs()
    assert len(early.optimizer.get_lamb_coeffs()) == 5
