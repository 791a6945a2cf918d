"""Many tensors, many steps, threads and forks."""

import gc
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.cases import ADAMW, CASE, core_cases
from support.checking import assert_same_bits, clone_params, everything, exact, give_grads, make_params, run_steps


@pytest.fixture
def tabled(native):
    if native.name == "mps":
        pytest.skip("Metal keeps no table, and dispatches each tensor apart")
    return native


def test_twenty_thousand_tensors(tabled):
    values, grads = torch.randn(2, 20_000, 5).to(tabled.device)
    params = [torch.nn.Parameter(row) for row in values.clone()]
    whole = torch.nn.Parameter(values.cpu())
    for param, grad in zip([*params, whole], [*grads, grads.cpu()], strict=True):
        param.grad = grad
    optimizer, reference = ADAMW.make(params), torch.optim.AdamW([whole], **ADAMW.arguments)
    for _ in range(3):
        optimizer.step()
        reference.step()
    tabled.assert_ran(optimizer)
    torch.testing.assert_close(exact(torch.stack(params)), exact(whole), rtol=1e-5, atol=1e-5)


def test_ten_thousand_steps_in_flat_memory(tabled):
    params = make_params([(100,), (7, 3)], tabled, torch.bfloat16)
    optimizer = ADAMW.make(params, master_weights=True, max_grad_norm=1.0)
    give_grads(params)

    def memory_after(steps):
        for step in range(steps):
            params[0].grad = None if step % 7 == 0 else params[0].detach().sin()
            optimizer.param_groups[0]["lr"] = 1e-3 / (step + 1)
            optimizer.step()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], torch.cuda.memory_allocated() if params[0].is_cuda else 0

    tracemalloc.start()
    try:
        (host_before, device_before), (host_after, device_after) = memory_after(100), memory_after(10_000)
    finally:
        tracemalloc.stop()
    assert float(optimizer.state[params[1]]["step"]) == 10_100
    assert host_after - host_before < 40_000  # 4 bytes a step: less than any leaked object
    assert device_after == device_before


def test_a_steady_loop_plans_once(tabled, monkeypatch):
    from opforge.ops.runtime.plan import Planner

    params = make_params([(30,)] * 4, tabled)
    optimizer = ADAMW.make([{"params": params[:2]}, {"params": params[2:]}])
    run_steps(optimizer, 1)
    monkeypatch.delattr(Planner, "_revise")
    for step in range(4):
        give_grads(params)
        params[step].grad = None
        optimizer.param_groups[0]["lr"] /= 2
        optimizer.step()
    assert [float(optimizer.state[param]["step"]) for param in params] == [4] * 4


def test_optimizers_step_in_several_threads(tabled):
    params = make_params([(70_000,), (9,)], tabled)
    give_grads(params)

    def train(_):
        own = clone_params(params)
        optimizer = CASE["lamb"].make(own, max_grad_norm=1.0)
        for _ in range(20):
            for param, source in zip(own, params, strict=True):
                param.grad = source.grad.clone()
            optimizer.step()
        tabled.assert_ran(optimizer)
        return everything(optimizer)

    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(train, range(4))), [train(0)] * 4)


@core_cases
def test_results_do_not_depend_on_the_thread_count(case):
    params, results, usual = [torch.randn(300, 700).bfloat16(), torch.randn(50_001)], [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            optimizer = case.make(clone_params(params), stochastic_rounding=True, max_grad_norm=1.0)
            torch.set_num_threads(threads)
            run_steps(optimizer, 2)
            assert optimizer.backends == {"cpu"}
            results.append(everything(optimizer))
    finally:
        torch.set_num_threads(usual)
    assert_same_bits(*results)


FORKS = """
import os, signal, torch
from opforge import ops

def in_a_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(100)
        os._exit(0 if work() else 1)
    assert os.waitpid(child, 0)[1] == 0

def make():
    param = torch.nn.Parameter(torch.ones(500_000))
    param.grad = torch.ones_like(param)
    return param, ops.FusedSGD([param], lr=0.25)

def steps_to(value, param, optimizer):
    optimizer.step()
    return optimizer.backends == {"cpu"} and set(param.tolist()) == {value}

torch.set_num_threads(2)
in_a_child(lambda: steps_to(0.75, *make()))
pair = make()
assert steps_to(0.75, *pair)
in_a_child(lambda: steps_to(0.5, *pair))
"""


@pytest.mark.skipif(not hasattr(os, "fork") or sys.platform == "darwin", reason="needs a safe fork")
def test_fork_after_import_and_after_a_step():
    subprocess.run([sys.executable, "-c", FORKS], check=True, timeout=300)
