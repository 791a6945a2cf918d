"""opforge::exp, log, tanh, block_sum and block_max."""

import math
import re
import shutil

import numpy
import pytest
import torch
from support.backends import CUDA_STAND_IN, needs_cuda_stand_in
from support.build_harness import builder_of, write
from support.users_kernels import ONE_THREAD, load_on, on_cuda, on_each_backend, sources

from opforge import rules
from opforge.op_builder import load_kernels
from opforge.op_builder.kernels.builders import libraries_of
from opforge.op_builder.toolchains import cpu_isa, inspection, zig
from opforge.op_builder.toolchains.host import HostToolchain
from opforge.op_builder.toolchains.nvrtc import NvrtcToolchain
from opforge.ops import FusedOptimizer

NAMES = ("exp", "log", "tanh")
ELEMENTARY = """
#ifdef __CUDACC__
#define EACH(i, x) for (long long i = threadIdx.x; i < x.size(0); i += blockDim.x)
#else
#define EACH(i, x) for (long long i = 0; i < x.size(0); ++i)
#endif
""" + "".join(
    f"KERNEL void {name}_of(opforge::Tensor<const scalar_t, 1> x, opforge::Tensor<scalar_t, 1> y) "
    f"{{ EACH(i, x) y(i) = opforge::{name}(x(i)); }}\n"
    for name in NAMES
)
REDUCTIONS = """
KERNEL void reduce(opforge::Tensor<const scalar_t, 2> x, opforge::Tensor<double, 3> out) {
    const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    for (int row = 0; row < x.size(0); ++row) {
        out(0, row, thread) = opforge::block_sum(x(row, thread));
        out(1, row, thread) = opforge::block_max(x(row, thread));
        out(2, row, thread) = opforge::block_sum((long long)thread << 32);
    }
}
"""


def hard_inputs(dtype, count):
    """Every kind of bit pattern, the ranges where results are ordinary, and each place where the method changes."""
    info = torch.finfo(dtype)
    ends = [info.tiny, info.tiny * info.eps, info.max]
    edges = torch.tensor([0, 1, 0.625, 0.5**0.5, 2**0.5, math.inf, math.nan, *ends, *map(math.log, ends)], dtype=dtype)
    near = [edges, *(edges.nextafter(torch.tensor(to, dtype=dtype)) for to in (math.inf, -math.inf))]
    ranges = [torch.rand(count, dtype=dtype) * scale for scale in (1, 2, 20, -1.1 * math.log(ends[1]))]
    values = torch.cat([*near, *ranges, torch.randint(0, 2**63 - 1, (count,)).view(dtype)])
    return torch.cat([values, -values])


def assert_within_two_ulp(name, x, actual):
    if x.dtype == torch.float64 and numpy.finfo(numpy.longdouble).nmant < 63:
        pytest.skip("this machine has no wider float than a double")
    x, actual = x.cpu().numpy(), actual.cpu().numpy()
    with numpy.errstate(all="ignore"):
        exact = getattr(numpy, name)(x.astype(numpy.longdouble))
        rounded = exact.astype(x.dtype)
        finite = numpy.isfinite(rounded)
        numpy.testing.assert_array_equal(actual[~finite], rounded[~finite])
        assert numpy.array_equal(numpy.signbit(actual[finite]), numpy.signbit(rounded[finite]))
        last_place = numpy.spacing(
            numpy.minimum(abs(rounded[finite]), numpy.nextafter(numpy.finfo(x.dtype).max, 0, dtype=x.dtype))
        )
        assert (abs(actual[finite] - exact[finite]) / last_place).max() <= 2


@on_each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.not_on_cuda_stand_in  # The stand-in has the C library's functions in place of CUDA's.
def test_each_is_within_two_units_in_the_last_place(native, dtype, thorough):
    ops = load_on(native, "elementary", ELEMENTARY)
    x = hard_inputs(dtype, 300_000 if thorough else 20_000).to(native.device)
    for name in NAMES:
        getattr(ops, f"{name}_of")(x, y := torch.empty_like(x), grid=1, block=256)
        assert_within_two_ulp(name, x, y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.thorough_if(lambda dtype: dtype == torch.float64)
def test_a_rule_gets_the_same_bits(dtype, monkeypatch):
    @rules.rule(**{name: rules.Slot() for name in NAMES})
    def elementary(p, g, s, *, lr=1.0):
        s.exp, s.log, s.tanh = rules.exp(g), rules.log(g), rules.tanh(g)
        return p

    monkeypatch.setenv("OPFORGE_FALLBACK", "never")
    ops, x = load_kernels("elementary", **sources(ELEMENTARY)), hard_inputs(dtype, 500)
    (param := torch.zeros_like(x, requires_grad=True)).grad = x
    optimizer = type("Elementary", (FusedOptimizer,), {"RULE": elementary})([param])
    optimizer.step()
    assert optimizer.backends == {"cpu"}
    for name in NAMES:
        getattr(ops, f"{name}_of")(x, y := torch.empty_like(x))
        torch.testing.assert_close(optimizer.state[param][name], y, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif("avx2" not in cpu_isa.platform_isas(), reason="reads x86's assembly")
@pytest.mark.parametrize("compiler", ["g++", "clang++", "zig"])
@pytest.mark.parametrize("scalar", ["float32", "float64", "bfloat16", "float16"])
@pytest.mark.thorough_if(lambda compiler, scalar: scalar != "float32")
def test_an_ordinary_loop_is_vectorized(tmp_path, monkeypatch, compiler, scalar):
    if not (zig.find_zig() if compiler == "zig" else shutil.which(compiler)):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv(*(("PATH", "") if compiler == "zig" else ("CXX", compiler)))
    library = libraries_of(load_kernels("loops", **sources(ELEMENTARY)).BUILDER())["cpu"]
    code = inspection.assembly(library.unit(scalar, HostToolchain(["avx2"])), tmp_path)
    for name in NAMES:
        body = re.search(rf"^{name}_of:.*?\.cfi_endproc", code, flags=re.MULTILINE | re.DOTALL)[0]
        assert re.search(r"vmulp[sd].*ymm", body), name


def test_fast_math_costs_a_few_places_only(tmp_path):
    source = write(tmp_path / "fast.cpp", sources(ELEMENTARY)["cpu"])
    ops, x = builder_of(source, cxx_args=["-ffast-math"]).load(), torch.rand(1000) * 9 + 1.5
    for name in NAMES:
        getattr(ops, f"{name}_of")(x, y := torch.empty_like(x))
        torch.testing.assert_close(y, getattr(torch, name)(x), rtol=1e-5, atol=0)


@on_each_backend
def test_a_plain_exp_of_a_16_bit_number_is_still_the_standard_one(native):
    code = """
    #ifndef __CUDACC__
    #include <math.h>
    #endif
    KERNEL void both(const opforge::bfloat16* x, float* y) {
        y[0] = exp(x[0]), y[1] = opforge::exp(x[0]), y[2] = opforge::exp(1LL);
    }
    """
    y = torch.zeros(3, device=native.device)
    load_on(native, "plain_exp", code).both(y.bfloat16() + 1, y, **ONE_THREAD)
    assert y.tolist() == pytest.approx([math.e] * 3)


@pytest.mark.parametrize("checks", ["0", "1"])
def test_nvrtc_compiles_them_for_the_largest_block(tmp_path, monkeypatch, checks):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("OPFORGE_CHECK_BOUNDS", checks)
    library = libraries_of(load_kernels("all", **sources(ELEMENTARY + REDUCTIONS)).BUILDER())["cuda"]
    for scalar in ("float64", "bfloat16"):
        usage = inspection.usage(library.unit(scalar, NvrtcToolchain(90)), tmp_path)
        assert len(usage) == 4 and all(each.registers <= 64 and each.stack == 0 for each in usage.values())


def reduced(ops, x, block):
    ops.reduce(x, out := x.new_zeros((3, *x.shape), dtype=torch.float64), grid=1, block=block)
    return out


@on_cuda
@pytest.mark.parametrize("block", [(1,), (31,), (32,), (33,), (7, 5, 3), (32, 8), (1000,), (1024,)], ids=str)
def test_every_thread_of_any_block_gets_the_sum_and_the_maximum(native, block):
    ops, count = load_on(native, "reductions", REDUCTIONS), math.prod(block)
    x = torch.randint(-200, -1, (5, count)).to(native.device, torch.float32)
    x[1, -1], x[2, count // 2], x[3, 0], x[4, -1] = 3, math.nan, math.nan, -math.inf
    whole = x.new_full((5,), count * (count - 1) // 2 << 32, dtype=torch.float64)
    expected = torch.stack([x.double().sum(1), x.double().amax(1), whole])[..., None].expand(3, 5, count)
    for dtype in (torch.float32, torch.bfloat16):
        torch.testing.assert_close(reduced(ops, x.to(dtype), block), expected, rtol=0, atol=0, equal_nan=True)
    noise = torch.randn(1, count, device=native.device)
    sums = torch.cat([reduced(ops, noise, block)[0] for _ in range(4)])
    assert len(sums.unique()) == 1 and sums[0, 0].item() == pytest.approx(noise.double().sum().item(), abs=1e-4)


@needs_cuda_stand_in
@pytest.mark.thorough
def test_the_stand_in_would_show_a_missing_barrier_between_two_sums():
    code = (
        "KERNEL void twice(int* y) { y[threadIdx.x] = opforge::block_sum(1); y[threadIdx.x] += opforge::block_sum(2); }"
    )
    results = []
    for mutation in (("", ""), ("__syncthreads();  // The next", "// The next")):
        with CUDA_STAND_IN.active(mutation=mutation):
            load_on(CUDA_STAND_IN, "twice", code).twice(y := torch.zeros(64, dtype=torch.int32), grid=1, block=64)
        results.append(y.tolist() == [192] * 64)
    assert results == [True, False]
