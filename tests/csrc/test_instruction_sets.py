"""The CPU driver at every level, with every compiler, under the sanitizers, and for Arm under emulation.

The conformance suite checks the best level of this machine against the reference. All levels must give
that level's very bits, except for the order of sums.
"""

import os
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.backends import ALL_DTYPES, BACKENDS
from support.cases import CASE
from support.checking import Checked, assert_same_bits, everything, give_grads, make_params
from support.compact import COMPACT, EIGHT_BIT, CheckedCompact
from support.narrow_rows import check_narrow_rows

from opforge.op_builder.toolchains import cpu_isa, zig
from opforge.op_builder.toolchains.host import HostToolchain
from opforge.ops.drivers import cpu
from opforge.ops.drivers.base import Launch

CPU = BACKENDS[0]


def edge_values(dtype):
    """Every 16-bit pattern, so that subnormals, infinities and NaNs are converted both ways."""
    half = dtype if dtype.itemsize == 2 else torch.bfloat16
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half).to(dtype)


def elementwise_results():
    torch.manual_seed(0)
    groups = []
    for options in ({}, {"stochastic_rounding": True}, {"stochastic_rounding": True, "master_weights": True}):
        for dtype in ALL_DTYPES:
            params = make_params([(size,) for size in range(1, 35)], CPU, dtype)
            groups.append({"params": [*params, torch.nn.Parameter(edge_values(dtype))], **options})
    for options in (COMPACT, {**EIGHT_BIT, "master_bits": 32}):
        params = make_params([(1,), (127,), (129,), (300,)], CPU, torch.bfloat16)
        groups.append({"params": [*params, torch.nn.Parameter(edge_values(torch.bfloat16))], **options})
    optimizer = CASE["amsgrad"].make(groups, lr=1e-5, weight_decay=1e3)
    for _ in range(2):
        give_grads([param for group in groups for param in group["params"]])
        optimizer.step()
    CPU.assert_ran(optimizer)
    return everything(optimizer)


def check_sums_and_rows():
    shapes = [(0,), (37, 19), (130, 131)]
    Checked(CASE["lamb"], CPU, make_params(shapes, CPU) + make_params(shapes, CPU, torch.float16), max_grad_norm=1).run(
        2
    )
    (table,) = make_params([(9, 21)], CPU)
    checked = Checked(CASE["row_wise"], CPU, [table], max_grad_norm=1)
    table.grad = torch.sparse_coo_tensor(
        torch.arange(1500)[None] % 9, torch.randn(1500, 21).round(), table.shape, check_invariants=True
    )
    checked.step()
    check_narrow_rows(CPU)


def check_blocks():
    params = make_params([(0,), (1,), (127,), (129,), (16385,)], CPU, torch.bfloat16)
    CheckedCompact(CASE["adamw"], CPU, params, **COMPACT).run(2)


def check_the_family():
    """The rules that walk columns or have two stages, and the average that the driver keeps."""
    shapes = [(0, 3), (1, 1), (67, 19), (3, 130, 5), (2, 3, 1, 1), (33,)]
    for name in ("adafactor", "muon"):
        Checked(CASE[name], CPU, make_params(shapes, CPU), max_grad_norm=1).run(2)
    params = make_params([(1,), (129,), (3, 128)], CPU, torch.bfloat16)
    CheckedCompact(CASE["adafactor"], CPU, params[2:], **COMPACT).run(2)
    CheckedCompact(CASE["schedule_free"], CPU, params[:2], **EIGHT_BIT, master_bits=32, ema_decay=0.9).run(2)


@pytest.fixture(scope="module")
def expected():
    with CPU.active():
        return elementwise_results()


# Without --thorough, GCC still builds every level, and every compiler builds AVX2.
@pytest.mark.parametrize("compiler", ["g++", "clang++", "zig"])
@pytest.mark.parametrize("isa", cpu_isa.platform_isas())
@pytest.mark.thorough_if(
    lambda isa, compiler: (isa, compiler) in {("baseline", "clang++"), ("baseline", "zig"), ("avx512", "clang++")}
)
def test_every_level_and_compiler(expected, monkeypatch, tmp_path, isa, compiler):
    compiler = (zig.find_zig() or compiler) if compiler == "zig" else compiler
    if isa not in cpu_isa.supported_isas() or not shutil.which(compiler):
        pytest.skip(f"needs {compiler} and a CPU with {isa}")
    for name, value in {"OPFORGE_CPU_ISA": isa, "CXX": compiler, "OPFORGE_CACHE_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    with CPU.active():
        assert_same_bits(elementwise_results(), expected)
        check_sums_and_rows()
    assert list(tmp_path.glob(f"fused_adam-*-{isa}-*/manifest.json"))


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC's sanitizer runtimes")
@pytest.mark.parametrize("isa", cpu_isa.platform_isas())
@pytest.mark.thorough_if(lambda isa: isa != cpu_isa.supported_isas()[0])
def test_address_and_undefined_behaviour_sanitizers(tmp_path, isa, thorough):
    if isa not in cpu_isa.supported_isas():
        pytest.skip("needs a CPU with this level")
    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(runtime).is_absolute():
        pytest.skip("needs libasan")
    script = """
import sys
sys.path[:0] = sys.argv[1:]
import torch, test_instruction_sets as t
for dtype in (torch.float32, torch.bfloat16):
    t.Checked(t.CASE["adamw"], t.CPU, t.make_params([(n,) for n in range(35)] + [(16385,)], t.CPU, dtype)).run(2)
t.check_sums_and_rows()
t.check_blocks()
"""
    script += "t.check_the_family()" * thorough
    environment = os.environ | {
        "CXX": "g++ -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0",
        "OPFORGE_CACHE_DIR": str(tmp_path),
        "OPFORGE_CPU_ISA": isa,
        "OPFORGE_FALLBACK": "never",
    }
    folders = [str(folder) for folder in Path(__file__).parents[:2]]
    subprocess.run([sys.executable, "-c", script, *folders], env=environment, check=True)
    assert all(b"__asan_report" in binary.read_bytes() for binary in tmp_path.glob("fused_adam-*/*.so"))


class ArmProcess:
    """Stands where the loaded library does, and runs each call in tests/csrc/arm_runner.cpp under qemu."""

    def __init__(self, library, runner):
        self.library, self.runner = library, runner

    def call(self, kernel, job, tensors):
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        blocks = [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages.values() if storage.nbytes()]
        request = struct.pack("=2Q", len(job), len(blocks)) + job
        request += b"".join(struct.pack("=2Q", b.data_ptr(), len(b)) + b.numpy().tobytes() for b in blocks)
        command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", self.runner, self.library, kernel]
        reply = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout
        results = torch.frombuffer(bytearray(reply), dtype=torch.uint8).split([len(block) for block in blocks])
        torch._foreach_copy_(blocks, results)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
def test_neon_under_emulation(expected, monkeypatch, tmp_path):
    runner, calls = tmp_path / "runner", []
    source = Path(__file__).with_name("arm_runner.cpp")
    subprocess.run(["aarch64-linux-gnu-g++", "-O1", source, "-o", runner], check=True)

    class ArmLaunch(cpu.CpuLaunch):
        def _take(self, operands):
            taken = super()._take(operands)
            self.tensors = [tensor for each in operands for tensor in (each.param, each.grad, *each.state.values())]
            self.tensors += self.scratch
            return taken

        def _job(self, index, control):
            self.extras = [tensor for tensor in (control, self.ratios) if tensor is not None]
            return super()._job(index, control)

        clip = Launch.clip  # the runner knows only the memory of a Job

        def run(self, kernel, job, done=int):
            calls.append(kernel)
            self.library.call(kernel, job, [self.memory, *self.tensors, *self.extras])
            done()

    class ArmToolchain(HostToolchain):
        def compile(self, *arguments):
            with monkeypatch.context() as patch:
                patch.setenv("CXX", "aarch64-linux-gnu-g++")
                return super().compile(*arguments)

    monkeypatch.setattr(cpu.CpuDriver, "LAUNCH", ArmLaunch)
    monkeypatch.setattr(ArmLaunch, "has_table", False)
    monkeypatch.setattr(cpu.CpuDriver, "make_toolchain", lambda _: ArmToolchain(["neon"]))
    monkeypatch.setattr(cpu.CpuDriver, "open", lambda _, binary: ArmProcess(binary, runner))
    with CPU.active():
        assert_same_bits(elementwise_results(), expected)
        check_sums_and_rows()
    assert {"update", "measure0", "tiles", "norm"} <= {kernel.rpartition("_")[2] for kernel in calls}
