"""NorMuon, Polar Express, cautious decay and vectors in a group of Muon's, against their papers in float64."""

import pytest
import torch
from support.checking import assert_same_bits, clone_params, exact, give_grads, make_params

from opforge import ops

USUAL = [(3.4445, -4.775, 2.0315)] * 5


def orthogonalized(matrices, triples=USUAL):
    x = matrices / matrices.norm(dim=(-2, -1), keepdim=True)
    for a, b, c in triples:
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def as_matrices(tensor):
    return exact(tensor).flatten(1) if tensor.dim() == 4 else exact(tensor)


def assert_stepped(param, expected, backend, lr):
    """A GPU multiplies in fp16."""
    torch.testing.assert_close(
        as_matrices(param), expected, rtol=0, atol=lr * (1e-3 if backend.device == "cpu" else 0.03)
    )


@pytest.mark.parametrize("mode", ["paper", "original", "transposed"])
@pytest.mark.thorough_on_stand_ins
def test_normuon(backend, mode):
    params, over = (
        make_params([(24, 10), (7, 30), (3, 12, 5), (9, 2, 2, 2)], backend),
        -2 if mode == "transposed" else -1,
    )
    options = {"adjust_lr_fn": "original"} if mode == "original" else {}
    optimizer = ops.NorMuon([{"params": params, "transposed": over == -2}], lr=0.1, beta2=0.8, **options)
    state = [[0, 0] for _ in params]
    for _ in range(3):
        give_grads(params)
        expected = []
        for param, own in zip(params, state, strict=True):
            own[0] = 0.95 * own[0] + 0.05 * as_matrices(param.grad)
            x = orthogonalized(own[0])
            own[1] = 0.8 * own[1] + 0.2 * x.square().mean(over, keepdim=True)
            normalized, (rows, columns) = x / own[1].sqrt(), x.shape[-2:]
            size = 0.2 * (rows * columns) ** 0.5
            if mode == "original":
                size = x.norm(dim=(-2, -1), keepdim=True) * max(1, rows / columns) ** 0.5
            expected.append(
                as_matrices(param) * 0.99 - 0.1 * size * normalized / normalized.norm(dim=(-2, -1), keepdim=True)
            )
        optimizer.step()
        backend.assert_ran(optimizer)
        for param, own in zip(params, expected, strict=True):
            assert_stepped(param, own, backend, 0.1)


@pytest.mark.thorough_on_stand_ins
@pytest.mark.parametrize("cls", [ops.Muon, ops.NorMuon])
def test_cautious_decay_spares_the_weights_that_the_update_enlarges(backend, cls):
    (param,) = make_params([(16, 20)], backend)
    (twin,), start = clone_params([param]), exact(param)
    give_grads([param])
    twin.grad = param.grad
    cls([param], lr=0.5, weight_decay=0.4, cautious_weight_decay=True).step()
    cls([twin], lr=0.5, weight_decay=0.0).step()
    shrinks = (start - exact(twin)) * start >= 0
    assert 0.3 < shrinks.double().mean() < 0.7
    torch.testing.assert_close(exact(param), exact(twin) - 0.2 * start * shrinks, rtol=0, atol=1e-6)


@pytest.mark.thorough_on_stand_ins
@pytest.mark.parametrize(("steps", "error"), [(5, 0.16), (8, 0.01)])
def test_polar_express_brings_small_singular_values_close_to_1(backend, steps, error):
    left, _, right = torch.linalg.svd(torch.randn(64, 160), full_matrices=False)
    param = torch.nn.Parameter(torch.zeros(64, 160, device=backend.device))
    param.grad = (left * torch.logspace(0, -2, 64) @ right).to(backend.device)
    ops.Muon([param], lr=1.0, ns_coefficients="Polar Express", ns_steps=steps).step()
    assert (torch.linalg.svdvals(exact(param)) - 1).abs().max() < error


@pytest.mark.parametrize("cls", [ops.Muon, ops.NorMuon])
def test_a_vector_among_the_matrices_gets_adamw_and_resumes(cls):
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in [(6, 5), (5,), ()]]
    optimizer, adamw = cls(params, lr=0.02), ops.AdamW(vectors := clone_params(params[1:]), lr=0.02, weight_decay=0.1)
    for _ in range(4):
        give_grads(params)
        for vector, param in zip(vectors, params[1:], strict=True):
            vector.grad = param.grad
        optimizer.step(), adamw.step()
        checkpoint, optimizer = optimizer.state_dict(), cls(params, lr=0.02)
        optimizer.load_state_dict(checkpoint)
    assert_same_bits(params[1:], vectors)
