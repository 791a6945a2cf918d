"""Adafactor, Muon, schedule-free AdamW and averages of the weights on sharded tensors."""

import contextlib
import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from on_checkpoints import contents, feed, load, save
from support.cases import CASE
from support.checking import assert_same_bits
from support.meshes import backend_of, line, random_grads, random_param, sharded_model, square
from support.peers import USUAL
from support.ranks import gathered
from support.unsharded import TOLERANCE, Unsharded, batch_of, make_model, train, whole
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import Replicate, Shard

from opforge import ops
from opforge.ops.engine.newton_schulz import NewtonSchulz
from opforge.rules import Slot, largest, mean, rule

MUON = CASE["muon"]


def tolerance_for(job):
    """On a GPU, Muon multiplies in fp16."""
    return {"rtol": 0, "atol": 5e-3} if job.device == "cuda" else TOLERANCE | {"atol": 1e-4}


def check_training_equals_the_unsharded_run(job):
    meshes = [(line(job), "mixed"), (square(job), "native")]
    for (mesh, name), case in itertools.product(meshes, (MUON, CASE["adafactor"], CASE["schedule_free"])):
        model, plain = sharded_model(mesh), make_model()
        reference = Unsharded(case, plain.parameters(), max_grad_norm=0.05)
        with backend_of(job, name).active():
            optimizer = case.make(model.parameters(), max_grad_norm=0.05)
            train(model, optimizer, range(2), job)
        for step in range(2):
            reference.train(plain, step)
        backend_of(job, name).assert_ran(optimizer)
        torch.testing.assert_close(list(map(whole, model.parameters())), reference.params, **tolerance_for(job))


@rule(peak=Slot(per="tensor"))
def _by_largest(p, g, s, *, lr=0.1):
    s.peak = largest(-abs(g))
    return p - lr * g / largest(abs(g)) - mean(g) + s.peak


def check_sums_over_all_parameters_and_maxima_span_the_shards(job):
    makers = [each.make for each in USUAL if each.id in ("prodigy", "prodigy_plus", "came", "adafactor")]
    makers += [type("ByLargest", (ops.FusedOptimizer,), {"RULE": _by_largest}), partial(ops.NorMuon, lr=0.02)]
    layouts = [(shape, line(job), [Shard(0)]) for shape in [(37, 5), (3, 40), (9,), (1, 6), (5, 2, 3, 3)]]
    layouts += [((7, 5), square(job), [Replicate(), Shard(0)]), ((4,), line(job), [Replicate()])]
    for make in makers:
        params = [random_param(*layout) for layout in layouts]
        plain = [torch.nn.Parameter(whole(param).clone()) for param in params]
        with backend_of(job, "mixed").active():
            optimizer = make(params)
        reference = make(plain)
        for _ in range(8):
            for param, twin in zip(params, plain, strict=True):
                param.grad, twin.grad = param.detach() - 1, twin.detach() - 1
            with backend_of(job, "mixed").active():
                optimizer.step()
            reference.step()
        torch.testing.assert_close(list(map(whole, params)), plain, **tolerance_for(job))
        found, expected = (float(each.param_groups[0].get("d", 0)) for each in (optimizer, reference))
        assert found == pytest.approx(expected, rel=1e-3)


def check_muon_in_any_placement(job):
    grid = square(job)
    layouts = [((7, 5), grid, list(pair)) for pair in itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2)]
    layouts += [((3, 5, 9), grid, list(pair)) for pair in ((Shard(0), Shard(1)), (Shard(2), Replicate()))]
    layouts += [(shape, line(job), [Shard(0)]) for shape in [(3, 5, 9), (5, 2, 3, 3), (1, 6), *[(9, 4)] * 5]]
    layouts += [((5, 4, 3, 3), line(job), [Shard(1)])]
    for name in ("native", "mixed"):
        params = [random_param(*layout) for layout in layouts]
        reference = Unsharded(MUON, params)
        with backend_of(job, name).active():
            optimizer = MUON.make(params)
            for step in range(3):
                random_grads(params)
                for param in params[step::4]:
                    param.grad = None
                reference.step([param.grad for param in params])
                optimizer.step()
        torch.testing.assert_close(list(map(whole, params)), reference.params, **tolerance_for(job))


def check_each_matrix_is_gathered_on_one_rank(job):
    params = [random_param(shape, line(job)) for shape in [(9, 4)] * 5 + [(6, 6)] * 3]
    optimizer = MUON.make(params)
    random_grads(params)
    with mock.patch.object(NewtonSchulz, "run", autospec=True, side_effect=NewtonSchulz.run) as calls:
        optimizer.step()
    count = torch.tensor([sum(len(call.args[1]) for call in calls.call_args_list)], device=job.device)
    assert [int(each) for each in gathered(count)] == [8 // job.world] * job.world


def check_muon_steps_in_backward(job):
    models = [sharded_model(line(job)) for _ in range(2)]
    for model, mode in zip(models, ({}, {"step_in_backward": True, "bucket_bytes": 1}), strict=True):
        train(model, ops.Muon(ops.muon_groups(model), lr=0.1, **mode), range(3), job)
    torch.testing.assert_close(*(list(map(whole, model.parameters())) for model in models), **tolerance_for(job))


def check_distributed_checkpoints_resume_exactly(job):
    compact = {"state_dtype": "int8", "min_8bit_size": 0}
    for at, (name, options) in enumerate(
        [("muon", {}), ("muon", compact), ("adafactor", {"ema_decay": 0.5}), ("schedule_free", {}), ("nadam", {})]
    ):
        models = [sharded_model(line(job)) for _ in range(2)]
        first, second = (CASE[name].make(model.parameters(), **options) for model in models)
        getattr(second, "eval", int)()
        feed(models[0], first, range(2))
        save(models[0], first, path := job.folder / f"family-{job.world}-{at}")
        load(models[1], second, path)
        for model, optimizer in zip(models, (first, second), strict=True):
            feed(model, optimizer, range(2, 4))
            getattr(optimizer, "eval", int)()
        assert_same_bits(*([whole(param) for param in model.parameters()] for model in models))


def check_the_model_holds_the_averages(job):
    model = sharded_model(line(job))
    optimizer = CASE["adamw"].make(model.parameters(), ema_decay=0.5)
    train(model, optimizer, range(2), job)
    before = contents(model, optimizer)
    with optimizer.averaged():
        assert_same_bits([whole(param) for param in model.parameters()], [v for k, v in before.items() if "ema" in k])
    assert_same_bits(contents(model, optimizer), before)


def check_a_root_that_has_gathered_its_weights_follows_the_averages(job):
    inputs = batch_of(0, 0, 1)[0].to(job.device)

    @torch.no_grad()
    def assert_uses_its_shards(model, params):
        plain = make_model(job.device)
        for own, param in zip(plain.parameters(), params, strict=True):
            own.copy_(whole(param))
        torch.testing.assert_close(model(inputs), plain(inputs), **TOLERANCE)

    for name, options in [("adamw", {"ema_decay": 0.5}), ("schedule_free", {})]:
        model = fully_shard(make_model(job.device), mesh=line(job))
        optimizer = CASE[name].make(params := list(model.parameters()), **options)
        train(model, optimizer, range(3), job)
        assert_uses_its_shards(model, params)
        with optimizer.averaged() if options else contextlib.nullcontext():
            getattr(optimizer, "eval", int)()
            assert_uses_its_shards(model, params)
        getattr(optimizer, "train", int)()
        assert_uses_its_shards(model, params)


def check_what_the_older_fsdp_would_spoil_is_refused(job):
    def wrapped(**options):
        device = torch.device(job.device, 0 if job.device == "cuda" else None)
        return FullyShardedDataParallel(make_model(job.device), device_id=device, **options)

    for name, options, message in [
        ("lamb", {}, "trust ratio"),
        ("adafactor", {}, "no rows"),
        ("adamw", {"max_grad_norm": 1.0}, "clip_grad_norm_"),
        ("adamw", {"ema_decay": 0.5}, "drop ema_decay"),
        ("schedule_free", {}, "schedule-free"),
    ]:
        model = wrapped(use_orig_params=job.world > 1 and name == "lamb")
        before = [param.detach().clone() for param in model.parameters()]
        with pytest.raises(ValueError, match=f"FullyShardedDataParallel .*{message}"):
            train(model, CASE[name].make(model.parameters(), **options), range(1), job)
        assert_same_bits([param.detach() for param in model.parameters()], before)

    for name, strategy in [("adamw", ShardingStrategy.FULL_SHARD), ("lamb", ShardingStrategy.NO_SHARD)]:
        model, reference = (
            wrapped(use_orig_params=True, sharding_strategy=strategy),
            Unsharded(CASE[name], make_model().parameters()),
        )
        train(model, CASE[name].make(model.parameters()), range(1), job)
        reference.train(make_model(), 0)
        with FullyShardedDataParallel.summon_full_params(model):
            reference.assert_matches(model.parameters())
