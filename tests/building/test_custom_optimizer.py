"""The AdaBelief example, against the paper's formula in float64."""

import pytest
import torch
from build_harness import REPO, import_example
from support.backends import needs_cuda

from opforge.op_builder import prebuild
from opforge.op_builder.cache.entries import build_cached
from opforge.op_builder.toolchains.nvrtc import NvrtcToolchain

example = import_example("custom_optimizer/adabelief.py")
SETTINGS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}


def formula(p, grads, lr, betas, eps, weight_decay):
    p, m, s = p.detach().cpu().double(), 0, 0
    for t, g in enumerate((grad.cpu().double() for grad in grads), start=1):
        m = betas[0] * m + (1 - betas[0]) * g
        s = betas[1] * s + (1 - betas[1]) * (g - m) ** 2 + eps
        p = p * (1 - lr * weight_decay) - lr * (m / (1 - betas[0] ** t)) / ((s / (1 - betas[1] ** t)).sqrt() + eps)
    return p


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("max_grad_norm", [None, 10.0])
def test_it_follows_its_formula_with_masters_and_clipping(backend, dtype, max_grad_norm):
    params = [torch.randn(size).to(backend.device, dtype).requires_grad_() for size in (1, 67, 20000)]
    history = [[torch.randn(param.shape).to(dtype) for param in params] for _ in range(5)]
    norms = [torch.cat(grads).double().norm().item() for grads in history]
    scales = [min(1, max_grad_norm / (norm + 1e-6)) if max_grad_norm else 1 for norm in norms]
    clipped = [[grad.double() * scale for grad in grads] for grads, scale in zip(history, scales, strict=True)]
    expected = [formula(param, grads, **SETTINGS) for param, *grads in zip(params, *clipped, strict=True)]

    optimizer = example.AdaBelief(params, **SETTINGS, master_weights=True, max_grad_norm=max_grad_norm)
    for grads in history:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.to(backend.device)
        optimizer.step()
    backend.assert_ran(optimizer)
    for param, wanted in zip(params, expected, strict=True):
        precise = optimizer.state[param].get("master", param).detach()
        torch.testing.assert_close(precise.cpu(), wanted.float())
        assert torch.equal(param, precise.to(dtype))


@pytest.mark.parametrize(("stochastic", "mean"), [(False, 1.0), (True, (1 - 1e-3) ** 100)])
def test_stochastic_rounding_keeps_small_steps(backend, stochastic, mean):
    param = torch.ones(4096).to(backend.device, torch.bfloat16).requires_grad_()
    param.grad = torch.zeros_like(param)
    optimizer = example.AdaBelief([param], lr=1e-3, weight_decay=1.0, eps=1e-8, stochastic_rounding=stochastic)
    for _ in range(100):
        optimizer.step()
    backend.assert_ran(optimizer)
    # Each element wanders by about 0.017, so their mean by 0.0003.
    assert param.float().mean().item() == pytest.approx(mean, abs=0.0015)


def test_the_rule_compiles_for_cuda(cache):
    pytest.importorskip("cuda.bindings")
    builder = example.AdaBeliefBuilder()
    image = build_cached(builder.unit(builder.plain_variants(), NvrtcToolchain(90))).read_bytes()
    assert all(f"{variant.symbol}_update".encode() in image for variant in builder.plain_variants())
    assert [unit.target for unit in prebuild.units_of(builder, ["baseline"], ["sm_90"])][1:] == ["sm_90"]


@needs_cuda
def test_gpu_graph_replay_follows_the_formula():
    param = torch.randn(5000, device="cuda", requires_grad=True)
    grads = [torch.randn_like(param) for _ in range(5)]
    expected = formula(param, grads, **SETTINGS)
    optimizer = example.AdaBelief([param], **SETTINGS, max_grad_norm=1e6)
    param.grad = grads[0].clone()
    optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for grad in grads[1:]:
        param.grad.copy_(grad)
        graph.replay()
    assert optimizer.backends == {"cuda"} and optimizer.state[param]["step"].item() == 5
    torch.testing.assert_close(param.detach().cpu(), expected.float())


def test_the_tutorial_shows_the_rule_as_it_is():
    rule = example.AdaBeliefBuilder().header().read_text().partition("\n")[2]
    assert rule in (REPO / "docs" / "writing-an-op.md").read_text()
