"""examples/rms_norm, which uses all that a header-free kernel can do."""

import importlib
import shutil
import sys
import zipfile

import pytest
import torch
from support.backends import ALL_DTYPES, DEVICES, needs_cuda
from support.build_harness import HIDE_ZIG, REPO, command
from support.users_kernels import on_each_backend

from opforge.op_builder.toolchains import architectures

EXAMPLE = REPO / "examples" / "rms_norm"

USE_INSTALLED = """
import sys, torch
from opforge.op_builder.kernels.shim import load_shim
from rms_norm import layer

for device in sys.argv[1:]:
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        x, weight = torch.randn(9, 70).to(device, dtype), torch.randn(70).to(device, dtype)
        expected = torch.nn.functional.rms_norm(x.double(), [70], weight.double(), 1e-6).to(dtype)
        torch.testing.assert_close(layer.rms_norm(x, weight), expected)
    print(layer.ops.backend(device) == device, layer.RMSNormBuilder().status().state, load_shim() is not None)
"""


@pytest.fixture
def layer(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return importlib.reload(importlib.import_module("rms_norm.layer"))  # so that its kernels are not yet loaded


def with_gradients(function, x, weight, grad):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    y = function(x, weight)
    return y.detach(), *torch.autograd.grad(y, (x, weight), grad)


@on_each_backend
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@pytest.mark.thorough_if(lambda native, dtype: native.is_stand_in and dtype != torch.float32)
@pytest.mark.parametrize("shape", [(3, 5, 37), (70, 1031), (1,), (0, 4)], ids=str)
def test_forward_and_backward_equal_torchs_in_double(native, layer, dtype, shape):
    given = [torch.randn(each).to(native.device, dtype) for each in (shape, shape[-1:], shape)]
    expected = with_gradients(
        lambda x, weight: torch.nn.functional.rms_norm(x, shape[-1:], weight, 1e-6), *(each.double() for each in given)
    )
    torch.testing.assert_close(with_gradients(layer.rms_norm, *given), [each.to(dtype) for each in expected])
    assert layer.ops.backend(native.device) == native.name


@on_each_backend
def test_it_takes_any_strides_and_refuses_wrong_sizes(native, layer, monkeypatch):
    x, weight = torch.randn(40, 6, device=native.device).T, torch.randn(80, device=native.device)[::2]
    grad = torch.randn(40, device=native.device).expand(6, 40)
    expected = with_gradients(lambda x, weight: torch.nn.functional.rms_norm(x, [40], weight, 1e-6), x, weight, grad)
    torch.testing.assert_close(with_gradients(layer.rms_norm, x, weight, grad), expected)
    torch.testing.assert_close(layer.rms_norm(x, weight), expected[0])
    for wrong in (weight[1:], weight[None], weight[0]):
        with pytest.raises(ValueError, match="the weight must have the shape"):
            layer.rms_norm(x, wrong)
    monkeypatch.setenv("OPFORGE_CHECK_BOUNDS", "1")
    with pytest.raises(IndexError, match="scales` of forward"):
        layer.RMSNormBuilder().load().forward(x, weight, torch.empty_like(x), x.new_empty(5), 1e-6, grid=6, block=32)


@pytest.mark.parametrize("device", DEVICES)
def test_gradcheck_and_opcheck(layer, device):
    x, weight = (torch.randn(each, dtype=torch.float64, device=device) for each in ((3, 5), 5))
    assert torch.autograd.gradcheck(layer.rms_norm, (x.clone().requires_grad_(), weight.clone().requires_grad_()))
    kernels, grad, scales = getattr(torch.ops, f"opforge_rms_norm_{device}"), torch.randn_like(x), x.new_ones(3)
    launch = {"grid": [3], "block": [32]} if device == "cuda" else {}
    for function, arguments in (
        (kernels.forward, (x, weight, torch.zeros_like(x), scales, 1e-6)),
        (kernels.backward_input, (grad, x, weight, scales, torch.zeros_like(x))),
        (kernels.backward_weight, (grad, x, scales, torch.zeros_like(weight))),
    ):
        launch |= {"block": [32, 8]} if launch and function is kernels.backward_weight else {}
        assert set(torch.library.opcheck(function.default, arguments, launch).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("device", "mode"),
    [("cpu", "compiled"), *(pytest.param("cuda", mode, marks=needs_cuda) for mode in ("compiled", "graph"))],
)
def test_it_trains_as_torchs_layer_does(layer, monkeypatch, device, mode, thorough):
    torch._dynamo.reset()
    if device == "cpu" and not thorough:
        compile_with = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda model, **options: compile_with(model, backend="aot_eager", **options)
        )
    train = importlib.import_module("train").train
    loss, expected = train(device, mode), train(device, "eager", torch.nn.RMSNorm)
    assert loss == pytest.approx(expected, rel=0.01) and loss < 1e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.thorough_if(lambda device: device == "cpu")
def test_its_wheel_runs_without_a_compiler(tmp_path, cache, device):
    project = shutil.copytree(EXAMPLE, tmp_path / "project", ignore=shutil.ignore_patterns("__pycache__", "build"))
    listed = ";".join(f"{each / 10:.1f}" for each in architectures.present_capabilities()) if device == "cuda" else ""
    words = (sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "--outdir", tmp_path, project)
    built = command(*words, TORCH_CUDA_ARCH_LIST=listed, CUDA_VISIBLE_DEVICES="", OPFORGE_CACHE_DIR=tmp_path / "other")
    assert built.returncode == 0, built.stdout + built.stderr
    shutil.rmtree(project)
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall(tmp_path / "site")
    used = command(sys.executable, "-c", HIDE_ZIG + USE_INSTALLED, device, cwd=tmp_path / "site", PATH="")
    assert used.stdout == "True prebuilt True\n", used.stderr
    assert not cache.exists()
