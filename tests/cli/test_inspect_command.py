"""`opforge inspect`, and a KernelBuilder as one op of `opforge report` and `opforge build`."""

import json
import re
import sys

import pytest
import torch
from support.backends import CUDA_STAND_IN, needs_cuda_stand_in
from support.build_harness import REPO, write

from opforge.cli import main
from opforge.cli.check import check
from opforge.cli.lookup import chosen_builders

pytest.importorskip("cuda.bindings")

OPS = '''
import torch
from opforge.op_builder import load_kernels

CPU = 'extern "C" void twice(float* x) { x[0] *= 2; }'
CUDA = """
#ifndef WIDTH
#define WIDTH 96
#endif
extern "C" __global__ void twice(float* x) { x[0] *= 2; }
extern "C" __global__ void shares(scalar_t* x) {
    __shared__ scalar_t held[WIDTH];
    held[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = held[WIDTH - 1 - threadIdx.x];
}
extern "C" __global__ void __launch_bounds__(1024) spills(volatile float* x) {
    float held[100];
    _Pragma("unroll") for (int i = 0; i < 100; ++i) held[i] = x[i];
    _Pragma("unroll") for (int i = 0; i < 100; ++i) x[i] = held[99 - i];
}
"""
both = load_kernels("both", cpu=CPU, cuda=CUDA, fallback={"twice": lambda x: x.mul_(2)})
only_cpu = load_kernels("only_cpu", cpu=CPU)
only_cuda = load_kernels("only_cuda", cuda=CUDA)

def sample(self, ops):
    ops.twice(x := torch.randn(1), grid=1, block=1)
    return x

class Right(both.BUILDER):
    sample = sample

wrong = load_kernels("wrong", cpu=CPU, cuda=CUDA.replace("*= 2", "*= 3"), fallback=both.BUILDER().fallback())

class WrongOnCuda(wrong.BUILDER):
    sample = sample
'''


@pytest.fixture
def ops(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield str(write(tmp_path / "inspected.py", OPS))
    sys.modules.pop("inspected", None)


def table(capsys, *words):
    assert main(["inspect", *words]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if " sm_" in line]
    return {(name, target): [*map(int, numbers)] for name, target, *numbers in rows}


def test_registers_spills_and_shared_memory_for_each_architecture(ops, capsys, cache):
    rows = table(capsys, f"{ops}:both", "--arch", "SM_80, 12.0", "--dtype", "FP32")
    assert sorted(rows) == [
        (f"{name}<float32>", gpu) for name in ("shares", "spills", "twice") for gpu in ("sm_120", "sm_80")
    ]
    for gpu in ("sm_80", "sm_120"):
        registers, stores, loads, stack, shared = rows["spills<float32>", gpu]
        assert registers == 64 and min(stores, loads, stack) >= 4 * (100 - 64) and shared == 0
        assert 0 < rows["shares<float32>", gpu][0] < 32 and rows["shares<float32>", gpu][1:] == [0, 0, 0, 4 * 96]
    rows = table(capsys, f"{ops}:both", "--arch", "90", "--set", "WIDTH = 1000")
    assert [rows[f"shares<{each}>", "sm_90"][-1] for each in ("bfloat16", "float64")] == [2000, 8000]
    assert not cache.exists()


def test_assembly(ops, capsys):
    assert main(["inspect", f"{ops}:both", "--assembly", "--arch", "8.6", "--dtype", "bf16"]) == 0
    assert re.search(r"\.target sm_86.*\.entry shares.*bar\.sync", capsys.readouterr().out, flags=re.DOTALL)
    assert main(["inspect", f"{ops}:only_cpu", "--assembly"]) == 0
    assert re.search(r"twice:.*\b(v?addss|fadd)\b", capsys.readouterr().out, flags=re.DOTALL)


@pytest.mark.thorough
def test_an_optimizer(capsys):
    rows = table(capsys, "Lion", "--arch", "Hopper")
    assert 16 < rows["f32_f32_f32_update", "sm_90"][0] < 256


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("both --arch 9.9", "cannot compile for sm_99. Give --arch one of"),
        ("both --arch fast", "--arch holds 'fast'"),
        ("both --arch cpu", "add --assembly"),
        ("both --dtype int8", "Use one of float32"),
        ("both --set WIDTH", "such as WIDTH=128"),
        ("both --set WIDTH={{}}", "such as WIDTH=128"),
        ("both --set width=3", "Did you mean WIDTH"),
        ("only_cpu", "no kernels for cuda. Try --arch cpu --assembly"),
    ],
)
def test_a_mistake_is_named(ops, capsys, words, message):
    name, *options = words.split()
    assert main(["inspect", f"{ops}:{name}", *options]) == 1 and message in capsys.readouterr().err


def test_an_extension_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert main(["inspect", f"{REPO / 'examples/extension/squared_relu.py'}:SquaredReluBuilder"]) == 1
    assert "neither a header-free kernel nor an optimizer" in capsys.readouterr().err


def report(capsys, *words):
    main(["report", "--json", *words])
    (op,) = json.loads(capsys.readouterr().out)["ops"]
    return op


def test_build_and_report_see_one_op_on_both_devices(ops, capsys, cache, monkeypatch):
    assert report(capsys, f"{ops}:Right")["state"] == "buildable"
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    assert main(["build", f"{ops}:Right"]) == 0
    built = re.findall(r"both for (\w+).*: built", capsys.readouterr().out)
    assert built.count("sm_80") == 4 and sum(not each.startswith("sm_") for each in built) == 1
    assert report(capsys, f"{ops}:Right")["state"] == "cached"
    where = "cpu and cuda" if torch.cuda.is_available() else "cpu"
    assert report(capsys, "--check", f"{ops}:Right")["check"]["detail"] == f"equals its fallback on {where}"
    assert report(capsys, "--check", f"{ops}:WrongOnCuda")["check"]["passed"] != torch.cuda.is_available()
    assert (report(capsys, f"{ops}:only_cuda")["state"] == "unavailable") != torch.cuda.is_available()


@needs_cuda_stand_in
def test_the_check_finds_a_wrong_cuda_kernel(ops):
    right, wrong = chosen_builders([f"{ops}:Right", f"{ops}:WrongOnCuda"]).builders
    with CUDA_STAND_IN.active():
        assert check(right).startswith("equals its fallback")
        with pytest.raises(AssertionError, match="not close"):
            check(wrong)
