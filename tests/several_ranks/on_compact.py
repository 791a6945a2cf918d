"""Compact state under DDP, FSDP2 and distributed checkpoints. Each number of ranks resumes what the first one saved."""

import itertools

import pytest
import torch
from on_checkpoints import feed, load, save
from on_ddp import assert_replicas_equal
from support import bus_stand_in
from support.cases import ADAMW, CASE
from support.checking import assert_same_bits
from support.compact import COMPACT, EIGHT_BIT, encodings, quantization_step
from support.meshes import backend_of, line, random_grads, random_param, sharded_model, spread, square
from support.unsharded import Unsharded, loss_of, make_model, train, whole
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

from opforge.accelerator import pinned
from opforge.memory import offload
from opforge.ops.tensors.sharding import local

WIDE_SHAPES = [(5, 256), (3, 200), (1, 384), (300,)]
"""Rows of whole blocks, rows that straddle blocks, a row that leaves most ranks an empty shard, and a vector."""


def wide_model(mesh):
    torch.manual_seed(0)
    params = (spread(torch.randn(shape).bfloat16(), mesh) for shape in WIDE_SHAPES)
    return torch.nn.ParameterList(map(torch.nn.Parameter, params))


def decoded(optimizer, param):
    return {name: whole(values) for name, values in optimizer.full_state(param).items()}


def local_contents(model, optimizer):
    tensors = ({"param": param, **optimizer.state[param]} for param in model.parameters())
    return [{key: local(value).detach() for key, value in sorted(each.items())} for each in tensors]


def assert_within_a_step(optimizer, param, expected, steps=1):
    """Each rank judges its own shard, whose blocks are its own."""
    own = {name: local(values).cpu().double() for name, values in optimizer.full_state(param).items()}
    for name, encoding in encodings(optimizer.state[param]).items():
        wanted = local(spread(expected[name], param.device_mesh, param.placements)).cpu()
        if wanted.numel():
            assert ((own[name] - wanted).abs() <= steps * quantization_step(encoding, wanted, own) + 1e-7).all(), name


def check_replicas_stay_equal(job):
    for options in (COMPACT, {**EIGHT_BIT, "stochastic_rounding": True}):
        model = DistributedDataParallel(make_model(job.device, torch.bfloat16))
        torch.manual_seed(job.rank)
        optimizer = ADAMW.make(model.parameters(), max_grad_norm=0.05, **options)
        train(model, optimizer, range(4), job)
        backend_of(job).assert_ran(optimizer)
        assert encodings(optimizer.state[model.module[0].weight])
        assert_replicas_equal(model.parameters())
        assert_replicas_equal(value for state in optimizer.state.values() for value in state.values())


def check_offload_names_the_recipe_for_several_gpus(job):
    wrapped = [DistributedDataParallel(make_model(job.device)), sharded_model(line(job))]
    for model in wrapped + [make_model()] * (job.world > 1):
        with pytest.raises(RuntimeError, match=r"serves one GPU.*CPUOffloadPolicy"):
            offload(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pinned, "SMALLEST_BYTES", 16)
        if job.device == "cpu":
            bus_stand_in.route_cpu_tensors(patch)
        model = offload(make_model().requires_grad_(False), device=job.device).requires_grad_()
        with pytest.raises(RuntimeError, match="under DistributedDataParallel"):
            train(DistributedDataParallel(model), ADAMW.make(model.parameters()), range(1), job)


def check_that_recipe_accumulates_clips_and_resumes(job):
    def start():
        model = sharded_model(line(job), torch.bfloat16, offload_policy=CPUOffloadPolicy(job.device == "cuda"))
        return model, ADAMW.make(model.parameters(), lr=0.01, max_grad_norm=0.05, **COMPACT)

    def run(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            for half in range(2):
                loss_of(model, 2 * step + half, job).backward()
            optimizer.step()
        return local_contents(model, optimizer)

    model, optimizer = start()
    run(model, optimizer, range(1))
    resident = sharded_model(line(job), torch.bfloat16)
    run(resident, theirs := ADAMW.make(resident.parameters(), lr=0.01, max_grad_norm=0.05, **COMPACT), range(1))
    torch.testing.assert_close(optimizer.grad_norm.cpu(), theirs.grad_norm.cpu())
    for own, expected in zip(model.parameters(), resident.parameters(), strict=True):
        torch.testing.assert_close(local(own), local(expected).cpu())
    assert optimizer.backends == {"cpu"} and optimizer.grad_norm > 0.05
    save(model, optimizer, job.folder / f"on-the-cpu-{job.world}")
    load(*(resumed := start()), job.folder / f"on-the-cpu-{job.world}")
    assert_same_bits(run(*resumed, range(1, 3)), run(model, optimizer, range(1, 3)))


def check_each_step_on_shards_follows_the_whole(job):
    for case, mesh, name in itertools.product((ADAMW, CASE["lamb"]), (line(job), square(job)), ("native", "mixed")):
        for model in (sharded_model(mesh, torch.bfloat16), wide_model(mesh)):
            params = list(model.parameters())
            with backend_of(job, name).active():
                optimizer = case.make(params, max_grad_norm=0.5, **COMPACT)
            reference = Unsharded(case, params, max_grad_norm=0.5)
            for _ in range(2):
                reference.step(random_grads(params))
                optimizer.step()
                assert float(optimizer.grad_norm) == pytest.approx(reference.norm, rel=1e-4)
                for at, param in enumerate(params):
                    assert_within_a_step(optimizer, param, reference.states[at])
                    reference.states[at] = decoded(optimizer, param)
                    master = reference.states[at].pop("master")
                    # One of the 24 bits says which way the weight was rounded, so the master's unit is 2^-14.
                    torch.testing.assert_close(master, reference.params[at], rtol=2**-14, atol=1e-5)
                    reference.params[at] = master
            backend_of(job, name).assert_ran(optimizer)


def check_resuming_on_the_same_layout_is_exact(job):
    for at, make in enumerate((lambda: sharded_model(line(job), torch.bfloat16), lambda: wide_model(square(job)))):
        path, model, resumed = job.folder / f"same-{job.world}-{at}", make(), make()
        optimizer, second = ADAMW.make(model.parameters(), **COMPACT), ADAMW.make(resumed.parameters(), **COMPACT)
        feed(model, optimizer, range(3))
        save(model, optimizer, path)
        load(resumed, second, path)
        feed(model, optimizer, range(3, 6))
        feed(resumed, second, range(3, 6))
        assert_same_bits(local_contents(resumed, second), local_contents(model, optimizer))


def check_resuming_on_another_layout_is_within_a_step(job):
    for at, make in enumerate((lambda mesh: sharded_model(mesh, torch.bfloat16), wide_model)):
        path, record = job.folder / f"resharded-{at}", job.folder / f"resharded-{at}.pt"
        exists = record.exists()
        torch.distributed.barrier()
        if not exists:
            model = make(line(job))
            optimizer = ADAMW.make(model.parameters(), **COMPACT)
            feed(model, optimizer, range(3))
            save(model, optimizer, path)
            saved = [decoded(optimizer, param) for param in model.parameters()]
            if job.rank == 0:
                torch.save(saved, record)
        torch.distributed.barrier()
        for model in (make(line(job)), make(square(job))):
            optimizer = ADAMW.make(model.parameters(), **COMPACT)
            load(model, optimizer, path)
            for param, expected in zip(model.parameters(), torch.load(record), strict=True):
                assert_within_a_step(optimizer, param, expected)
                assert_same_bits(decoded(optimizer, param)["master"], expected["master"])
                assert optimizer.state[param]["step"] == 3
            feed(model, optimizer, range(3, 4))
            backend_of(job).assert_ran(optimizer)


def check_shards_of_columns_resume_exactly(job):
    models = [torch.nn.ParameterList([random_param((3, 200), line(job), [Shard(1)])]) for _ in range(2)]
    first, second = (ADAMW.make(model.parameters(), **EIGHT_BIT) for model in models)
    feed(models[0], first, range(2))
    save(models[0], first, job.folder / f"columns-{job.world}")
    load(models[1], second, job.folder / f"columns-{job.world}")
    assert_same_bits(local_contents(models[1], second), local_contents(models[0], first))


def check_masters_are_loaded_into_shards_and_exported_whole(job):
    model, precise = sharded_model(line(job), torch.bfloat16), make_model().state_dict()
    optimizer = ADAMW.make(model.parameters(), master_bits=32, stochastic_rounding=False)  # It then has all 32 bits.
    optimizer.load_masters(model, precise)
    assert_same_bits(optimizer.master_state_dict(model), precise)
    twin = make_model(job.device)
    plain = ADAMW.make(twin.parameters())
    for param, grad in zip(twin.parameters(), random_grads(list(model.parameters())), strict=True):
        param.grad = grad.full_tensor().float()
    plain.step()
    optimizer.step()
    assert_same_bits(optimizer.master_state_dict(model), {key: each.cpu() for key, each in twin.state_dict().items()})


def check_a_full_state_dict_resumes_exactly(job):
    full = StateDictOptions(full_state_dict=True)
    for bits in (24, 32):
        models = [wide_model(line(job)) for _ in range(2)]
        first, second = (ADAMW.make(model.parameters(), **EIGHT_BIT, master_bits=bits) for model in models)
        feed(models[0], first, range(2))
        models[1].load_state_dict(models[0].state_dict())
        gathered = get_optimizer_state_dict(models[0], first, options=full)
        set_optimizer_state_dict(models[1], second, gathered, options=full)
        assert_same_bits(local_contents(models[1], second), local_contents(models[0], first))
