"""Shapes, `largest`, values of the whole optimizer and `orthogonalize`, in rules as a user would write them."""

import pytest
import torch
from support.checking import exact, give_grads, make_params

from opforge.ops import FusedOptimizer
from opforge.rules import RuleError, Slot, column_mean, largest, mean, norm, orthogonalize, row_mean, rule, total_of_all


def optimizer_of(traced, params, **options):
    return type("Own", (FusedOptimizer,), {"RULE": traced})(params, **options)


@rule(by_element=Slot(), by_row=Slot(per="row"), travelled=Slot(per="optimizer", init=lambda p, start: start))
def by_shape(p, g, s, *, lr=1.0, start=2.0):
    """A matrix takes its first total one pass later than a vector does."""
    if s.ndim < 2:
        s.by_element = own = g
    else:
        s.by_row = row_mean(g)
        own = g / norm(g)
    size, count = total_of_all(abs(own)), total_of_all(s.numel)
    s.travelled += size / count
    return p - lr * (total_of_all(g * size / count) / 100 + s.travelled + s.ndim + s.rows / s.columns)


def test_totals_span_shapes_groups_and_dtypes(backend):
    params = make_params([(5,), (3, 4), (), (2, 2, 70)], backend) + make_params([(9,)], backend, torch.float16)
    optimizer = optimizer_of(by_shape, [{"params": params[:2]}, {"params": params[2:], "master_weights": True}])
    travelled = 2.0
    for idle in (None, 0):
        give_grads(params)
        if idle is not None:
            params[idle].grad = None
        stepped = [param for param in params if param.grad is not None]
        before = [exact(optimizer.state.get(param, {}).get("master", param)) for param in stepped]
        grads = [exact(param.grad) for param in stepped]
        optimizer.step()
        backend.assert_ran(optimizer)
        size = sum((g if g.dim() < 2 else g / g.norm()).abs().sum() for g in grads) / sum(g.numel() for g in grads)
        travelled += float(size)
        for param, start in zip(stepped, before, strict=True):
            rows, columns = (param.numel(), 1) if param.dim() < 2 else param.shape[-2:]
            step = sum(g.sum() for g in grads) * size / 100 + travelled + param.dim() + rows / columns
            torch.testing.assert_close(
                exact(optimizer.state[param].get("master", param)), start - step, rtol=0, atol=1e-5
            )
        assert [float(group["travelled"]) for group in optimizer.param_groups] == pytest.approx([travelled] * 2)
    assert [set(optimizer.state[param]) for param in params[:2]] == [{"step", "by_element"}, {"step", "by_row"}]


@rule(peak=Slot(per="tensor"))
def by_largest(p, g, s, *, lr=1.0):
    s.peak = largest(g)
    return p - mean(g) - largest(-abs(p))


def test_largest_is_right_below_zero_and_passes_a_nan_on(backend):
    params = make_params([(3,), (40_001,), (0,), (5000,)], backend)
    give_grads(params)
    for param in params:
        param.grad = -1 - param.grad.abs()
    params[3].grad[77] = torch.nan
    expected = [exact(p) - exact(p.grad).mean() + exact(p).abs().min() for p in params[:2]]
    (optimizer := optimizer_of(by_largest, params)).step()
    backend.assert_ran(optimizer)
    peaks = [float(optimizer.state[param]["peak"]) for param in params]
    assert peaks[:3] == [float(params[0].grad.max()), float(params[1].grad.max()), -torch.inf]
    assert torch.tensor(peaks[3]).isnan()
    torch.testing.assert_close([exact(param) for param in params[:2]], expected, rtol=0, atol=1e-5)


@rule(after=Slot(per="column"), before=Slot())
def around(p, g, s, *, lr=0.1, steps=2):
    s.before = 0.5 * s.before + g - row_mean(g)
    update = orthogonalize(s.before, (1.5, -0.5, 0.0), steps)
    s.after += column_mean(update * p)
    return p - lr * (update / largest(abs(update)) + s.after + s.step)


def test_each_side_of_orthogonalize_has_its_own_slots_and_sums(backend):
    params = make_params([(6, 10), (3, 9, 4), (5, 2, 2, 2)], backend)
    optimizer, state = optimizer_of(around, params), [[0, 0] for _ in params]
    for step, iterations in enumerate((2, 3), 1):
        give_grads(params)
        optimizer.param_groups[0]["steps"], expected = iterations, []
        for param, own in zip(params, state, strict=True):
            p, g = (exact(each).flatten(1) if each.dim() == 4 else exact(each) for each in (param, param.grad))
            own[0] = 0.5 * own[0] + g - g.mean(-1, keepdim=True)
            x = own[0] / own[0].norm(dim=(-2, -1), keepdim=True)
            for _ in range(iterations):
                x = 1.5 * x - 0.5 * x @ x.mT @ x
            own[1] = own[1] + (x * p).mean(-2, keepdim=True)
            expected.append((p - 0.1 * (x / x.abs().max() + own[1] + step)).view(param.shape))
        optimizer.step()
        backend.assert_ran(optimizer)
        in_fp16 = backend.device != "cpu"
        torch.testing.assert_close([exact(param) for param in params], expected, rtol=0, atol=2e-3 if in_fp16 else 1e-5)


def test_a_vector_cannot_be_orthogonalized():
    give_grads(params := [torch.nn.Parameter(torch.ones(3))])
    with pytest.raises(ValueError, match=r"parameter 0 .* is no matrix"):
        optimizer_of(around, params).step()


def assigning(value):
    def function(p, g, s, *, lr=1.0):
        s.shared = value(p, g, s)
        return p

    return rule(shared=Slot(per="optimizer"))(function)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: assigning(lambda p, g, s: norm(g)), "differs between its parameters"),
        (lambda: assigning(lambda p, g, s: s.step), "in place of s.step"),
        (lambda: assigning(lambda p, g, s: total_of_all(g) if s.ndim else 0), "more often for some shapes"),
        (lambda: assigning(lambda p, g, s: total_of_all(g) * (1 + s.ndim)), "another value for some shapes"),
        (lambda: assigning(lambda p, g, s: total_of_all(orthogonalize(g))), "cannot have both"),
        (lambda: rule(lr=Slot(per="optimizer"))(lambda p, g, s: p), "which have that key"),
        (lambda: rule(lambda p, g, s: orthogonalize(g + p)), "mixes the two sides"),
        (lambda: rule(lambda p, g, s: p - g * orthogonalize(g)), "mixes the two sides"),
        (lambda: rule(lambda p, g, s: orthogonalize(g) + orthogonalize(2 * g)), "two different values"),
        (lambda: rule(lambda p, g, s: orthogonalize(g, steps=s.step)), "numbers or keywords"),
        (lambda: rule(lambda p, g, s: orthogonalize(g, (1, 2))), "3 coefficients"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(RuleError, match=message):
        make().programs()
