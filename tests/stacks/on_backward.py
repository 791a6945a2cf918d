"""Stepping during backward, and offload, in a distributed job."""

import copy
import itertools

import pytest
import torch
from meshes import backend_of, line, sharded_model, square
from on_checkpoints import load, save
from on_compact import local_contents
from ranks import gathered
from support.cases import ADAMW, CASE
from support.checking import assert_same_bits
from support.compact import COMPACT
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from unsharded import Unsharded, loss_of, make_model, train

from opforge.ops.runtime import pinned, sharding

EAGER = {"step_in_backward": True, "bucket_bytes": 1}


def assert_train_alike(job, make, case=ADAMW, mode=EAGER, **options):
    models = [make() for _ in range(2)]
    ordinary, early = case.make(models[0].parameters(), **options), case.make(models[1].parameters(), **options, **mode)
    train(models[0], ordinary, range(3), job)
    train(models[1], early, range(3), job)
    assert_same_bits(local_contents(models[1], early), local_contents(models[0], ordinary))
    return models[1], early


def check_fsdp_equals_ordinary_steps(job):
    for mesh, case, options in itertools.product((line(job), square(job)), (ADAMW, CASE["lamb"]), ({}, COMPACT)):
        dtype = torch.bfloat16 if options else torch.float32
        model, optimizer = assert_train_alike(job, lambda: sharded_model(mesh, dtype), case, **options)  # noqa: B023
        backend_of(job).assert_ran(optimizer)
        loss_of(model, 0, job).backward()
        assert sum(param.grad is not None for param in model.parameters()) == 1
        optimizer.step()


def check_fsdp_with_shards_on_the_cpu_or_an_unsharded_parameter(job):
    policy = CPUOffloadPolicy(pin_memory=job.device == "cuda")
    assert_train_alike(job, lambda: sharded_model(line(job), offload_policy=policy))
    model = make_model(job.device)
    fully_shard(model, mesh=line(job), ignored_params={model[4].bias})
    optimizer = ADAMW.make(model.parameters(), **EAGER)
    loss_of(model, 0, job).backward()
    torch.distributed.all_reduce(model[4].bias.grad, torch.distributed.ReduceOp.SUM)
    model[4].bias.grad /= job.world
    optimizer.step()
    reference = Unsharded(ADAMW, make_model().parameters())
    reference.train(make_model(), 0)
    reference.assert_matches(model.parameters(), optimizer)


def check_accumulation_under_fsdp(job):
    models = [sharded_model(line(job)) for _ in range(2)]
    optimizers = [ADAMW.make(model.parameters(), **mode) for model, mode in zip(models, ({}, EAGER), strict=True)]
    for model, optimizer in zip(models, optimizers, strict=True):
        with optimizer.accumulating():
            loss_of(model, 5, job).backward()
        train(model, optimizer, range(2), job)
    assert_same_bits(*map(local_contents, models, optimizers))


def check_running_clipping_sees_the_whole_norm_and_resumes(job):
    options = {**EAGER, "clipping": "running", "max_grad_norm": 0.05}
    path, models = job.folder / f"running-{job.world}", [sharded_model(line(job)) for _ in range(2)]
    first, second = (ADAMW.make(model.parameters(), **options) for model in models)
    reference = Unsharded(ADAMW, make_model().parameters())
    reference.train(make_model(), 0)
    train(models[0], first, range(1), job)
    assert [float(each) for each in gathered(first.grad_norm)] == pytest.approx([reference.norm] * job.world, rel=1e-4)
    save(models[0], first, path)
    load(models[1], second, path)
    train(models[0], first, range(1, 3), job)
    train(models[1], second, range(1, 3), job)
    assert_same_bits(local_contents(models[1], second), local_contents(models[0], first))


def check_clipping_by_hand_is_reported(job):
    model = sharded_model(line(job))
    optimizer = ADAMW.make(model.parameters(), **EAGER)
    for foreach in (None, False, True):
        loss_of(model, 0, job).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9, foreach=foreach)
        with pytest.raises(RuntimeError, match="changed between backward"):
            optimizer.step()


def check_offload_under_fsdp_resumes(job):
    def make():
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(6, 384), torch.nn.Linear(384, 384), torch.nn.Linear(384, 1))
        for module in (*layers.to(job.device, torch.bfloat16), layers):
            fully_shard(module, mesh=line(job))
        return layers

    mode = {**EAGER, "offload": True}
    (model, first), resumed = assert_train_alike(job, make, mode=mode, **COMPACT), make()
    second = ADAMW.make(resumed.parameters(), **mode, **COMPACT)
    save(model, first, job.folder / f"offloaded-{job.world}")
    load(resumed, second, job.folder / f"offloaded-{job.world}")
    assert pinned.holds(sharding.local(second.state[resumed[1].weight]["master_low"])) == (job.device == "cuda")
    train(model, first, range(3, 5), job)
    train(resumed, second, range(3, 5), job)
    assert_same_bits(local_contents(resumed, second), local_contents(model, first))


def check_ddp_is_refused_before_any_weight_moves(job):
    model = DistributedDataParallel(make_model(job.device))
    optimizer, before = ADAMW.make(model.parameters(), **EAGER), copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"DistributedDataParallel.*fully_shard"):
        train(model, optimizer, range(1), job)
    assert_same_bits(model.state_dict(), before)
