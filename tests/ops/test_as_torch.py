"""`opforge.ops` in the place of `torch.optim`, on the inputs of the installed torch's own optimizer tests."""

import copy
import inspect
import io
import re
import textwrap
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import settings
from support.backends import BACKENDS
from support.checking import assert_same_bits, clone_params, everything, make_params

from opforge import ops

pytest.importorskip("expecttest")
with mock.patch.object(torch.backends, "disable_global_flags"):  # which would freeze torch's flags for other tests
    from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

settings.load_profile("seeded")  # that import has chosen torch's own

INFOS = [info for info in optim_db if info.optim_cls is not torch.optim.LBFGS]
every_info = pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name)
real_backends = pytest.mark.parametrize(
    "backend", [each for each in BACKENDS if not each.is_stand_in], ids=lambda each: each.id, indirect=True
)

# torch refuses these, but they work here, and programs that were written for a release may rely on that.
ACCEPTED = {
    "Adam": "foreach|both floats|differentiable",
    "AdamW": "foreach|both floats|differentiable",
    "Muon": "only supports 2D",  # A vector gets AdamW here, and more dimensions are stacks or convolutions.
}


def inputs_of(info):
    return [each.kwargs for each in info.optim_inputs_func(device="cpu", dtype=torch.float32)]


def ours_for(info):
    return getattr(ops, info.optim_cls.__name__)


def feed(info, pairs, step):
    torch.manual_seed(step)
    for twins in zip(*(params for params, _ in pairs), strict=True):
        grad = torch.randn(twins[0].shape, dtype=twins[0].dtype)
        for param in twins:
            param.grad = (grad.to_sparse(1) if info.only_supports_sparse_grads else grad.clone()).to(param.device)
    for _, optimizer in pairs:
        optimizer.step()


def assert_close(info, ours, theirs, starts):
    """torch's Muon multiplies in bf16."""
    for own, other, start in zip(ours, theirs, starts, strict=True):
        if info.optim_cls is torch.optim.Muon:
            assert (own.cpu() - other).norm() < 0.05 * (other - start).norm()
        else:
            torch.testing.assert_close(own.cpu(), other)


def start(info, backend, kwargs, dtype=torch.float32):
    shapes = [(5, 7), (9, 3)] if info.optim_cls is torch.optim.Muon else [(5, 7), (4,), (2, 3, 4)]
    theirs = [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    ours = clone_params(theirs, backend.device)
    other = info.optim_cls(theirs, **copy.deepcopy(kwargs))
    return (ours, ours_for(info)(ours, **copy.deepcopy(kwargs))), (theirs, other), clone_params(theirs)


def reloaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")


@every_info
def test_the_signature_and_the_defaults_are_torchs(info):
    theirs, ours = (list(inspect.signature(cls).parameters.values()) for cls in (info.optim_cls, ours_for(info)))
    assert [(each.name, each.kind, each.default) for each in ours[: len(theirs)]] == [
        (each.name, each.kind, each.default) for each in theirs
    ]
    param = torch.nn.Parameter(torch.ones(2, 2))
    assert ours_for(info)([param]).defaults.items() >= info.optim_cls([param]).defaults.items()


@real_backends
@every_info
def test_steps_and_checkpoints_in_both_directions(info, backend):
    for kwargs in inputs_of(info):
        ours, theirs, starts = start(info, backend, kwargs)
        for step in range(7):
            feed(info, (ours, theirs), step)
        own, other = reloaded(ours[1]), reloaded(theirs[1])
        assert {at: set(entry) for at, entry in own["state"].items()} == {
            at: set(entry) for at, entry in other["state"].items()
        }
        (_, fresh), (_, fresh_peer), _ = start(info, backend, {})
        fresh.param_groups[0]["params"], fresh_peer.param_groups[0]["params"] = ours[0], theirs[0]
        fresh.load_state_dict(other)
        fresh_peer.load_state_dict(own)
        for step in range(7, 10):
            feed(info, ((ours[0], fresh), (theirs[0], fresh_peer)), step)
        backend.assert_ran(fresh)
        assert_close(info, ours[0], theirs[0], starts)
        states = (each.state_dict()["state"] for each in (fresh, fresh_peer))
        torch.testing.assert_close(*(map_tensors(each) for each in states), check_device=False, check_dtype=False)


def map_tensors(state):
    return {at: {key: torch.as_tensor(value) for key, value in entry.items()} for at, entry in state.items()}


@real_backends
@pytest.mark.parametrize("info", [info for info in INFOS if info.supports_complex], ids=lambda info: info.name)
def test_complex_parameters(info, backend):
    for kwargs in inputs_of(info):
        ours, theirs, starts = start(info, backend, kwargs, torch.complex64)
        for step in range(3):
            feed(info, (ours, theirs), step)
            ours[1].load_state_dict(reloaded(ours[1] if step else theirs[1]))
        backend.assert_ran(ours[1])
        assert_close(info, ours[0], theirs[0], starts)


def test_a_complex_parameter_is_two_real_ones_under_the_shared_options(backend):
    options = {"lr": 0.1, "max_grad_norm": 1.0, "ema_decay": 0.5}
    values = torch.randn(3, 5, dtype=torch.complex64, device=backend.device)
    param, real = torch.nn.Parameter(values.clone()), torch.nn.Parameter(torch.view_as_real(values).clone())
    ours, twin = ops.AdamW([param], state_dtype="int8", min_8bit_size=1, **options), ops.AdamW([real], **options)
    for step in range(3):
        grad = torch.randn_like(values)
        param.grad, real.grad = (
            grad.conj() if step else grad,
            torch.view_as_real(grad.conj().resolve_conj() if step else grad),
        )
        ours.step()
        twin.step()
    backend.assert_ran(ours)
    assert_same_bits(torch.view_as_real(param), real)
    assert_same_bits(
        {key: torch.view_as_real(each) for key, each in ours.full_state(param).items()}, twin.full_state(real)
    )
    param.data = param.data.conj()
    before = everything(ours)
    with pytest.raises(TypeError, match="conj"):
        ours.step()
    assert_same_bits(everything(ours), before)


@every_info
def test_it_refuses_what_torch_refuses(info):
    checked = 0
    for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
        given = error.optimizer_error_input
        params = [torch.nn.Parameter(torch.ones(2, 2))] if given.params is None else given.params
        if re.search(ACCEPTED.get(info.name, "^$"), error.error_regex):
            continue
        if "SparseAdam" in error.error_regex:  # a frozen parameter may be of any kind here
            for each in params:
                (each["params"][0] if isinstance(each, dict) else each).requires_grad_()
        at_step = error.error_on == OptimizerErrorEnum.STEP_ERROR
        optimizer = ours_for(info)(params, **given.kwargs) if at_step else None
        with warnings.catch_warnings(action="error"), pytest.raises(error.error_type):
            optimizer.step() if at_step else ours_for(info)(params, **given.kwargs)
        checked += 1
    assert checked >= 7


@pytest.mark.parametrize(
    "info",
    [info for info in INFOS if not (info.supports_sparse or info.only_supports_sparse_grads)],
    ids=lambda info: info.name,
)
def test_a_sparse_gradient_is_refused_as_torch_does(info):
    param = torch.nn.Parameter(torch.ones(3, 2))
    param.grad = torch.ones(3, 2).to_sparse(1)
    with pytest.raises(RuntimeError, match=f"{info.name} does not support sparse gradients"):
        ours_for(info)([param]).step()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_adafactors_first_eps_is_the_spacing_of_its_math(backend, dtype):
    """The gradients are so small that it decides the step."""
    eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    for options in ({}, {"master_weights": True}):
        if options and dtype == torch.float64:
            continue
        params = make_params([(4, 6)], backend, dtype)
        twins = clone_params(params)
        params[0].grad = twins[0].grad = torch.randn(4, 6).to(params[0]) * eps / 2
        ours, given = ops.Adafactor(params, 0.5, **options), ops.Adafactor(twins, 0.5, eps=(eps, 1e-3), **options)
        ours.step()
        given.step()
        backend.assert_ran(ours)
        assert_same_bits(everything(ours), everything(given))


def test_every_name_of_torch_optim_is_there_but_lbfgs():
    for name in set(torch.optim.__all__) - {"LBFGS"}:
        theirs, ours = getattr(torch.optim, name), getattr(ops, name)
        assert issubclass(ours, ops.FusedOptimizer) if name in {info.name for info in INFOS} else ours is theirs
    with pytest.raises(AttributeError, match=r"Use torch\.optim\.LBFGS"):
        ops.LBFGS([])


@pytest.mark.parametrize(
    "name", [name for name in ops.__all__ if name != "FusedOptimizer" and hasattr(getattr(ops, name), "BUILDER")]
)
def test_a_docstring_has_equations_arguments_an_example_that_runs_and_a_paper(name, monkeypatch):
    monkeypatch.setenv("OPFORGE_FALLBACK", "always")
    text = inspect.cleandoc(vars(getattr(ops, name))["__doc__"])
    found = re.fullmatch(r".+?::\n\n    .*=.*\nArgs:\n.+\nExample::\n\n(.+?)\n\n\S.+ \(\d{4}\).*", text, re.DOTALL)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 2))
    exec(textwrap.dedent(found[1]), scope := vars(ops) | {"torch": torch, "model": model})
    assert type(scope["optimizer"]) is getattr(ops, name)
