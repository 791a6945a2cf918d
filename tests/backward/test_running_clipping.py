"""clipping="running", against the manual's own words in float64."""

import copy
import math
from collections import defaultdict

import pytest
import torch
from support.cases import ADAMW, CASE
from support.checking import exact, make_params
from support.training import Model, Run, assert_runs_equal, twins

RUNNING = {"step_in_backward": True, "clipping": "running", "max_grad_norm": 2.0}
SIZE, PER_BUCKET = 50, 2


def backward(params, grads):
    """The last parameter's gradient comes first."""
    loss = 0
    for param, grad in zip(params, grads, strict=True):
        loss = loss + (param * grad).sum()
    loss.backward()


@pytest.mark.parametrize("case", [ADAMW, CASE["sgd"]], ids=lambda case: case.id)
def test_each_bucket_is_clipped_by_the_larger_of_the_last_norm_and_the_norm_so_far(backend, case):
    params = make_params([(SIZE,)] * 6, backend)
    optimizer = case.make(params, **RUNNING, bucket_bytes=PER_BUCKET * SIZE * 4)
    weights, counts, last, skipped = list(map(exact, params)), [0] * 6, 0.0, 0
    states = [defaultdict(torch.zeros((), dtype=torch.float64).clone) for _ in params]
    for scale, spoiled in [(1, None), (0.01, None), (0.01, None), (30, math.nan), (0.5, math.inf), (0.3, None)]:
        grads = [scale * torch.randn(SIZE) for _ in params]
        if spoiled:
            grads[3][7] = spoiled
        backward(params, [grad.to(backend.device) for grad in grads])
        optimizer.step()

        so_far = 0.0
        for bucket in ([5, 4], [3, 2], [1, 0]):
            norm = float(torch.cat([exact(grads[at]) for at in bucket]).norm())
            if not math.isfinite(norm):
                continue
            so_far = math.hypot(so_far, norm)
            factor = min(1, 2.0 / (max(last, so_far) + 1e-6))
            for at in bucket:
                counts[at] += 1
                grad = factor * exact(grads[at])
                weights[at], states[at] = case.reference(weights[at], grad, states[at], counts[at], **case.arguments)
        last, skipped = so_far, skipped + bool(spoiled)
        torch.testing.assert_close(list(map(exact, params)), weights, rtol=1e-5, atol=1e-5)
        assert [int(optimizer.state[param]["step"]) for param in params] == counts
        assert optimizer.skipped_steps == skipped
        assert float(optimizer.grad_norm) == pytest.approx(spoiled or so_far, rel=1e-5, nan_ok=True)
    backend.assert_ran(optimizer)


def test_a_resumed_run_remembers_the_last_norm(backend):
    model = Model().to(backend.device)
    first = Run(model, ADAMW.make(model.parameters(), **RUNNING)).train(range(2))
    saved, model = copy.deepcopy(first.optimizer.state_dict()), copy.deepcopy(model)
    assert saved["param_groups"][0]["running_grad_norm"] > RUNNING["max_grad_norm"]
    second = Run(model, ADAMW.make(model.parameters(), **RUNNING))
    second.optimizer.load_state_dict(saved)
    assert_runs_equal(first.train(range(2, 4)), second.train(range(2, 4)))
    plain = ADAMW.make(model.parameters())
    plain.load_state_dict(saved)
    assert "running_grad_norm" not in plain.state_dict()["param_groups"][0]


def test_an_ordinary_step_knows_the_norm_and_clips_exactly():
    runs = twins(ADAMW, Model(), {"clipping": "Running"}, max_grad_norm=0.1)
    assert_runs_equal(*(run.train(range(3)) for run in runs))
