"""State in pinned host memory gives the bits of state on the GPU."""

import copy
import gc
import io
import itertools
import platform
import subprocess
import sys
import types
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from support.backends import BACKENDS, needs_cuda
from support.cases import ADAMW, each_rule
from support.checking import assert_same_bits, everything, give_grads, make_params, run_steps
from support.compact import COMPACT
from support.training import Model, Run, assert_runs_equal, step_eagerly_and_by_graph, twins

from opforge import system
from opforge.accelerator import pinned
from opforge.op_builder.toolchains.cuda_module import CudaContext, DriverError

WIDTH = 300
"""A matrix's 8-bit codes are then large enough to be offloaded."""
OFFLOAD = {"offload": True}
BOTH = {"offload": True, "step_in_backward": True, "bucket_bytes": 1}
MASTERS = {"master_weights": True, "stochastic_rounding": True}
modes = pytest.mark.parametrize("mode", [OFFLOAD, BOTH], ids=["in_step", "in_backward"])
formats = pytest.mark.parametrize("options", [MASTERS, COMPACT], ids=["masters", "compact"])


@pytest.fixture(params=[each for each in BACKENDS if each.device == "cuda"], ids=lambda backend: backend.id)
def gpu(request):
    with request.param.active():
        yield request.param


def gpu_model(width=WIDTH):
    return Model(width).to("cuda", torch.bfloat16)


def assert_offloaded(run):
    weight = run.model.blocks[1][0].weight
    large = [value for value in run.optimizer.state[weight].values() if value.shape == weight.shape]
    assert large and all(map(pinned.holds, large))


def test_cpu_parameters_are_not_affected():
    assert_runs_equal(*(run.train(range(2)) for run in twins(ADAMW, Model(WIDTH), OFFLOAD)))


@each_rule
@modes
@formats
def test_every_rule_and_format(gpu, case, mode, options):
    if options is COMPACT and case.cls.FAMILY.holds_tables:
        options = {"master_bits": 24}
    ordinary, offloaded = (run.train(range(3)) for run in twins(case, gpu_model(), mode, **options))
    assert_runs_equal(ordinary, offloaded)
    assert_offloaded(offloaded)
    gpu.assert_ran(offloaded.optimizer)


def test_clipping_and_loss_scaling(gpu):
    runs = twins(ADAMW, Model(WIDTH).cuda(), OFFLOAD, max_grad_norm=0.1, fused=True)
    for run in runs:
        scaler = torch.amp.GradScaler()
        for step in range(4):
            scaler.scale(run.model(step) * (float("inf") if step == 1 else 1)).backward()
            scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.zero_grad()
    assert_runs_equal(*runs)
    assert runs[1].optimizer.skipped_steps == 1


def test_running_clipping(gpu):
    options = {"step_in_backward": True, "clipping": "running", "max_grad_norm": 0.1, **COMPACT}
    assert_runs_equal(*(run.train(range(3)) for run in twins(ADAMW, gpu_model(), OFFLOAD, **options)))


@modes
@formats
def test_checkpoints_are_on_the_cpu_and_move_both_ways(gpu, mode, options):
    runs = [run.train(range(2)) for run in twins(ADAMW, gpu_model(), mode, **options)]
    files = [io.BytesIO(), io.BytesIO()]
    for run, file in zip(runs, files, strict=True):
        torch.save(run.optimizer.state_dict(), file)
    assert len(files[1].getvalue()) < 1.01 * len(files[0].getvalue())
    saved = [torch.load(io.BytesIO(file.getvalue()), weights_only=True) for file in files]
    large = [value for entry in saved[1]["state"].values() for value in entry.values() if value.shape == (WIDTH, WIDTH)]
    assert large and all(value.is_cpu for value in large)
    for run, checkpoint in zip(runs, reversed(saved), strict=True):
        run.optimizer.load_state_dict(checkpoint)
    assert_offloaded(runs[1])
    assert_runs_equal(*(run.train(range(2, 4)) for run in runs))
    assert_same_bits(*(run.optimizer.full_state(run.model.blocks[0][0].weight) for run in runs))
    assert_same_bits(*(run.optimizer.master_state_dict(run.model) for run in runs))


@needs_cuda
def test_saving_waits_for_a_busy_gpu():
    params = [torch.nn.Parameter(torch.randn(WIDTH, WIDTH, device="cuda"))]
    optimizer = ADAMW.make(params, **OFFLOAD)
    run_steps(optimizer, 1)
    torch.cuda._sleep(300_000_000)
    optimizer.step()
    saved = optimizer.state_dict()["state"][0]["exp_avg"].cpu()
    torch.cuda.synchronize()
    assert_same_bits(saved, optimizer.state[params[0]]["exp_avg"].cpu())


@formats
def test_a_state_dict_is_all_live_and_its_copies_all_stay(gpu, options):
    run = twins(ADAMW, gpu_model(), OFFLOAD, **options)[1].train(range(1))
    held, before = run.optimizer.state_dict()["state"], everything(run.optimizer)
    on_host = {at: {key: value.cpu() for key, value in entry.items()} for at, entry in held.items()}
    expected, copied = copy.deepcopy(on_host), copy.deepcopy(held)
    run.train(range(1, 3))
    assert not torch.equal(everything(run.optimizer)["1.param"], before["1.param"])
    assert_same_bits(held, run.optimizer.state_dict()["state"])
    assert_same_bits(on_host, expected)
    torch.testing.assert_close(copied, expected, rtol=0, atol=0, check_device=False)
    assert all(pinned.holds(value) for value in copied[1].values() if value.shape == (WIDTH, WIDTH))


@needs_cuda
@formats
def test_accelerates_prepare_leaves_loaded_state_where_it_is(options):
    accelerate = pytest.importorskip("accelerate")
    trained, resumed = (
        Run(model := gpu_model(), ADAMW.make(model.parameters(), **OFFLOAD, **options)) for _ in range(2)
    )
    resumed.optimizer.load_state_dict(trained.train(range(1)).optimizer.state_dict())
    before, held = everything(resumed.optimizer), pinned.bytes_held()
    addresses = [value.data_ptr() for value in resumed.optimizer.state[resumed.model.blocks[1][0].weight].values()]
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    accelerate.Accelerator().prepare(resumed.optimizer)
    assert pinned.bytes_held() == held
    assert torch.cuda.max_memory_allocated() - allocated < (held if options is COMPACT else 4 * held)
    kept = resumed.optimizer.state[resumed.model.blocks[1][0].weight].values()
    assert all(value.data_ptr() in addresses for value in kept if value.shape == (WIDTH, WIDTH))
    assert_same_bits(everything(resumed.optimizer), before)


@needs_cuda
def test_a_state_dict_that_is_held_across_replays_is_not_torn():
    (param,) = make_params([(37, 190)], BACKENDS[2], torch.bfloat16)
    optimizer = ADAMW.make([param], **COMPACT)
    run_steps(optimizer, 1)
    earlier = optimizer.state_dict()["state"]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    later = optimizer.state_dict()["state"]
    expected = copy.deepcopy(later)
    graph.replay()
    assert_same_bits(later, expected)
    assert_same_bits(earlier, optimizer.state_dict()["state"])


_WITH_DECLARED_NEEDS_ALONE = """
import gc, importlib.metadata as metadata, os, sys, tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

def closure(lines, found, extras=("",)):
    for needed in map(Requirement, lines):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
            found.add(canonicalize_name(needed.name))
            closure(metadata.requires(needed.name) or (), found, ("", *needed.extras))
    return found

declared = closure(tomllib.load(open(sys.argv[1], "rb"))["project"]["dependencies"], set())
for module, owners in metadata.packages_distributions().items():
    if module != "opforge" and declared.isdisjoint(map(canonicalize_name, owners)):
        sys.modules.setdefault(module, None)

import torch
from opforge.ops import AdamW

param = torch.ones(300, 300, device="cuda", requires_grad=True)
optimizer, param.grad = AdamW([param], offload=True), torch.ones_like(param)
optimizer.step()
assert optimizer.backends == {"cuda"} and param.max() < 1
if os.fork() == 0:  # as a data loader's worker does
    del optimizer
    gc.collect()
    os._exit(0)
assert os.wait()[1] == 0
"""


@needs_cuda
def test_it_needs_only_what_is_declared_and_a_forked_worker_drops_it_in_silence():
    project = Path(__file__).parents[3] / "pyproject.toml"
    result = subprocess.run([sys.executable, "-c", _WITH_DECLARED_NEEDS_ALONE, project], capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr


@pytest.mark.parametrize(
    "own, folder, limit, usage, cache",
    [
        ("0::/pod/job", "pod", "memory.max", "memory.current", "inactive_file"),
        ("0::/", "", "memory.max", "memory.current", "active_file"),
        (
            "5:cpu:/x\n4:memory:/docker/abc",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_active_file",
        ),
    ],
)
def test_a_containers_limit_is_the_one_that_is_named(monkeypatch, tmp_path, own, folder, limit, usage, cache):
    (group := tmp_path / "cgroup" / folder).mkdir(parents=True)
    (tmp_path / "own").write_text(f"{own}\n")
    (group / usage).write_text("700\n")
    (group / "memory.stat").write_text(f"anon 600\n{cache} 100\n")
    monkeypatch.setattr(system, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "own")
    (group / limit).write_text("1000\n")
    assert system.System().available_memory() == (400, "this container")
    (group / limit).write_text("max\n" if limit == "memory.max" else f"{2**63 - 4096}\n")
    assert system.System().available_memory()[1] == "the host"


def test_windows_and_wsl_name_their_own_limits_on_pinning(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2")
    assert "WSL2" in system.System().how_to_pin_more() and "half" in system.Windows().how_to_pin_more()


@needs_cuda
def test_dropping_the_optimizer_waits_for_a_busy_gpu_and_unpins():
    ordinary, offloaded = (run.train(range(1)) for run in twins(ADAMW, gpu_model(), OFFLOAD))
    gc.collect()
    regions = len(pinned._REGIONS)
    for run in (ordinary, offloaded):
        run.model(1).backward()
        torch.cuda._sleep(300_000_000)
        run.optimizer.step()
    offloaded.optimizer = None
    gc.collect()
    assert len(pinned._REGIONS) == regions - 6
    assert_same_bits(offloaded.model.state_dict(), ordinary.model.state_dict())


def test_a_copy_offloads_too(gpu):
    ordinary, offloaded = (run.train(range(1)) for run in twins(ADAMW, gpu_model(), BOTH, **COMPACT))
    copied = copy.deepcopy(offloaded).train(range(1, 3))
    assert_offloaded(copied)
    assert_runs_equal(ordinary.train(range(1, 3)), copied)


@needs_cuda
def test_the_state_takes_its_own_size_on_the_host_and_none_on_the_gpu():
    params = make_params([(2**22 + 4096,)] * 8, BACKENDS[2])  # just over a power of two
    give_grads(params)
    ADAMW.make([torch.nn.Parameter(params[0].detach().clone())], **OFFLOAD).step()
    optimizer, process = ADAMW.make(params, **OFFLOAD), psutil.Process()
    gc.collect()
    on_gpu, on_host = torch.cuda.memory_allocated(), process.memory_info().rss
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    size = 2 * sum(param.nbytes for param in params)
    assert torch.cuda.max_memory_allocated() - on_gpu < 0.01 * size
    assert process.memory_info().rss - on_host < 1.05 * size
    assert all(pinned.holds(optimizer.state[param]["exp_avg_sq"]) for param in params)


@needs_cuda
def test_backward_runs_no_further_ahead_of_the_bus_than_two_buckets():
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(24))).cuda()
    optimizer, size = ADAMW.make(model.parameters(), **BOTH), model[0].weight.nbytes
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        model(torch.ones(2048, device="cuda")).sum().backward()
        optimizer.step()
        assert torch.cuda.max_memory_reserved() - before < 12 * size


@needs_cuda
@pytest.mark.parametrize("mode", [{"step_in_backward": True, "bucket_bytes": 1}, BOTH], ids=["on_gpu", "offloaded"])
def test_a_side_stream_and_a_graph(mode):
    ordinary, early = twins(ADAMW, gpu_model(), mode, **COMPACT)
    step_eagerly_and_by_graph(ordinary, early, torch.randn(4, WIDTH).to("cuda", torch.bfloat16), steps=3)
    assert_runs_equal(ordinary, early)


@needs_cuda
@modes
@pytest.mark.parametrize("cause", ["the host can give only", "refused to pin"])
def test_a_host_that_cannot_pin_is_told_how_much_was_needed(monkeypatch, mode, cause):
    model = gpu_model()
    run = Run(model, ADAMW.make(model.parameters(), **mode, **MASTERS))
    before, call, calls = copy.deepcopy(model.state_dict()), CudaContext.call, itertools.count()

    def refuse_the_second(context, function, *arguments, **keywords):
        if function.__name__ == "cuMemHostRegister" and next(calls) == 1:
            raise DriverError("cuMemHostRegister failed with CUDA_ERROR_OUT_OF_MEMORY")
        return call(context, function, *arguments, **keywords)

    with monkeypatch.context() as patch:
        if "pin" in cause:
            patch.setattr(CudaContext, "call", refuse_the_second)
        else:
            patch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=1000))
        with pytest.raises(MemoryError, match=rf"\({3 * 12 * WIDTH**2:,} bytes\), but .*{cause}"):
            run.train(range(1))
    assert_same_bits(model.blocks[1].state_dict()["0.weight"], before["blocks.1.0.weight"])
    model.zero_grad()
    with warnings.catch_warnings(action="ignore"):
        run.train(range(1))
    assert_offloaded(run)
    assert all(each.isfinite().all() for each in everything(run.optimizer).values())
