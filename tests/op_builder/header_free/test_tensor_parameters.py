"""opforge::Tensor, and OPFORGE_CHECK_BOUNDS."""

import itertools
import random
import sys
from unittest import mock

import pytest
import torch
from support.backends import needs_cuda
from support.users_kernels import ONE_THREAD, compiled, load_on, on_each_backend, sources
from torch.fx.experimental.proxy_tensor import make_fx

from opforge.op_builder import load_kernels
from opforge.op_builder.kernels import functions, tensors

CODE = """
using opforge::Tensor;
using Matrix = Tensor<const scalar_t, 2>;
struct Pair { float first, second; };

KERNEL void weigh(Tensor<const scalar_t, 2> x, Tensor<scalar_t, 2> y, Tensor<opforge::opmath<scalar_t>, 1> sums) {
    for (long long i = 0; i < x.size(0); ++i) {
        for (long long j = 0; j < x.size(1); ++j) {
            if (sums.data()) sums(i) += x(i, j);
            y(i, j) = x(i, j) + float(8 * i + j);
        }
    }
}
KERNEL void describe(Tensor<const unsigned char, 3> x, Tensor<long long, 1> out) {
    for (int d = 0; d < 3; ++d) out(d) = x.size(d), out(3 + d) = x.stride(d);
    out(6) = (long long)x.data();
}
KERNEL void pick(Tensor<const Pair, 1> pairs, Tensor<const int, 0> at, Tensor<float, 0> out) {
    out() = pairs(at()).second;
}
KERNEL void corner(Matrix x, Tensor<double, 0> out) { out() = x(x.size(-2) - 1, x.size(-1) - 1); }
KERNEL void probe(Tensor<const float, 2> x, Tensor<float, 1> y, long long i, long long j, long long to, int dimension) {
    y(to) = x(i, j) + x.size(dimension);
}
"""


def weighed(x):
    return x + (8 * torch.arange(x.shape[0])[:, None] + torch.arange(x.shape[1])).to(x)


def layouts(device, dtype=torch.float32):
    """Tensors of the shape (3, 4), each with the whole of its memory."""
    for make in (
        lambda base: base[:12].view(3, 4),
        lambda base: base[5:17].view(4, 3).T,
        lambda base: base.view(6, 10)[::2, 1:9:2],
        lambda base: base.view(3, 4, 5)[:, :, 2],
    ):
        base = torch.randint(-9, 9, (60,)).to(device, dtype)
        yield make(base), base


@on_each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.thorough_if(lambda native, dtype: native.device == "cpu" and dtype in (torch.float16, torch.float64))
def test_any_strides_are_read_and_written(native, dtype):
    weigh = load_on(native, "tensors", CODE).weigh
    read = [x for x, _ in layouts(native.device, dtype)]
    for x in (*read, read[0][:1].expand(3, 4), read[0].flatten()[:6].unfold(0, 4, 1)):
        for y, base in layouts(native.device, dtype):
            expected, sums = base.clone(), x.new_zeros(6, dtype=torch.promote_types(dtype, torch.float32))
            expected.as_strided(y.shape, y.stride(), y.storage_offset()).copy_(weighed(x))
            weigh(x, y, sums[::2], **ONE_THREAD)
            assert torch.equal(base, expected) and sums[::2].tolist() == x.sum(1).tolist()
            assert (x._version, y._version) == (0, 1)


@on_each_backend
def test_sizes_strides_and_none_arrive_as_they_are(native):
    describe = load_on(native, "tensors", CODE).describe
    base, out = torch.zeros(99, dtype=torch.uint8, device=native.device), torch.ones(7, device=native.device).long()
    for x in 2 * [base.as_strided((2, 2**33, 1), (7, 0, 2**40), 3), base[:24].view(2, 3, 4).permute(2, 0, 1), None]:
        describe(x, out, **ONE_THREAD)
        assert out.tolist() == ([0] * 7 if x is None else [*x.shape, *x.stride(), x.data_ptr()])
    describe(base[:0].view(2, 0, 5), out, **ONE_THREAD)
    assert out[:3].tolist() == [2, 0, 5]


@on_each_backend
def test_no_dimensions_a_struct_and_an_alias(native):
    ops, pairs = load_on(native, "tensors", CODE), torch.tensor([1 + 2j, 3 + 4j, 5 + 6j], device=native.device)
    for at in (0, 1):
        ops.pick(pairs[::2], pairs.real.int()[0] * at, out := pairs.real.new_zeros(()), **ONE_THREAD)
        assert out.item() == 2 + 4 * at
    with pytest.raises(TypeError, match=r"pairs` of pick has elements of 8 bytes, but got torch\.float32"):
        ops.pick(pairs.real, None, None, **ONE_THREAD)
    for x in (pairs.real[None], pairs.imag[None].bfloat16()):
        ops.corner(x, out := x.new_zeros((), dtype=torch.float64), **ONE_THREAD)
        assert out.item() == x[0, -1].item()


@on_each_backend
def test_a_wrong_tensor_is_refused_by_name_after_right_ones(native):
    weigh, x = load_on(native, "tensors", CODE).weigh, torch.ones(3, 4, device=native.device)
    for _ in range(2):
        weigh(x, torch.empty_like(x), None, **ONE_THREAD)
    y, shrunk = torch.zeros_like(x), x.new_zeros(3, 8)[:, :4]
    shrunk.untyped_storage().resize_(4 * 19)
    for given, error, message in (
        ((x[0], y), ValueError, r"x` of weigh must have 2 dimensions, but has the shape \(4,\)"),
        ((x, y[None]), ValueError, "y` of weigh must have 2 dimensions"),
        ((x, y.double()), TypeError, "y` of weigh must be a float32 tensor"),
        ((x.int(), y), TypeError, "x` of weigh takes float32, float64"),
        ((x, y.to("meta")), ValueError, "y` of weigh must be on"),
        ((x, y[:1].expand(3, 4)), ValueError, "y` of weigh is written, but its elements may overlap"),
        ((x, y.flatten()[:6].unfold(0, 4, 1)), ValueError, "may overlap"),
        ((x._neg_view(), y), ValueError, "x` of weigh must be dense"),
        ((x.to_sparse(), y), ValueError, "x` of weigh must be dense"),
        ((x, shrunk), ValueError, "shrunk or freed"),
        ((x, [1.0]), TypeError, "must be a tensor or None"),
    ):
        with pytest.raises(error, match=message):
            weigh(*given, None, **ONE_THREAD)
    assert not y.any() and y._version == 0


def test_the_shim_takes_exactly_the_layouts_that_python_takes_and_none_that_overlaps():
    code = 'extern "C" void count(opforge::Tensor<int, 3> x) { for (int i = 0; i < x.size(0); ++i) x(i, 0, 0) += 1; }'
    count, base, chance = load_kernels("layouts", cpu=code).count, torch.zeros(99, dtype=torch.int32), random.Random(0)
    count(base.view(1, 1, -1))
    verdicts = set()
    for _ in range(400):
        sizes, strides = [chance.randint(1, 3) for _ in range(3)], [chance.randint(0, 9) for _ in range(3)]
        x = base.as_strided(sizes, strides)
        offsets = {sum(map(int.__mul__, index, strides)) for index in itertools.product(*map(range, sizes))}
        with mock.patch.object(functions, "pack", side_effect=LookupError):
            try:
                count(x)
                is_taken = True
            except LookupError:
                is_taken = False
        assert is_taken != tensors.may_overlap_itself(x) and (len(offsets) == x.numel() or not is_taken)
        verdicts.add(is_taken)
    assert verdicts == {True, False}


def test_more_tensors_than_the_shim_has_room_for():
    listed = ", ".join(f"opforge::Tensor<const float, 4> x{at}" for at in range(30))
    summed = " + ".join(f"x{at}.size(3)" for at in range(30))
    total = load_kernels("roomy", cpu=f'extern "C" int total({listed}) {{ return {summed}; }}').total
    for given in 2 * [[torch.ones(1, 1, 1, at) for at in range(30)], [None] * 29 + [torch.ones(1, 1, 1, 7)]]:
        assert total(*given) == sum(each.shape[3] for each in given if each is not None)


@on_each_backend
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.thorough_if(lambda native, compiler: native.device == "cpu" and compiler == "inductor")
@pytest.mark.thorough_on_stand_ins
def test_a_graph_with_dynamic_shapes_writes_what_eager_mode_writes(native, compiler):
    if compiler == "inductor" and sys.platform == "win32":
        pytest.skip("Inductor needs MSVC")
    weigh = load_on(native, "tensors", CODE).weigh

    def work(x, into):
        weigh(x.T, turned := torch.empty_like(x.T), None, **ONE_THREAD)
        weigh(turned, turned, None, **ONE_THREAD)
        left, right = (both := torch.cat([x, x + 1], 1)).chunk(2, 1)
        weigh(left, right, None, **ONE_THREAD)
        weigh(x[:1].expand(x.shape), into[:, 1:], None, **ONE_THREAD)
        return turned * 1, both * 1, into

    whole = compiled(work, backend=compiler, dynamic=True)
    for rows, columns in ((3, 5), (6, 4)):
        x, into = torch.randn(rows, columns, device=native.device), torch.zeros(rows, columns + 1, device=native.device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            turned, both, written = whole(x, into)
        assert torch.equal(turned, weighed(weighed(x.T))) and torch.equal(both, torch.cat([x, weighed(x)], 1))
        assert torch.equal(into[:, 1:], weighed(x[:1].expand(x.shape))) and not into[:, 0].any()
        assert torch.equal(written, into)


def test_tensors_that_overlap_stay_out_of_a_graph():
    weigh = load_kernels("tensors", **sources(CODE)).weigh

    def transposed_in_place(x):
        weigh((y := x * 1).T, y, None)
        return y

    def shifted(x):
        weigh((y := x * 1)[:, :-1], y[:, 1:], None)
        return y

    x = torch.arange(9.0).view(3, 3)
    for work in (transposed_in_place, shifted, lambda x: weigh(x, x[:1].clone().expand(3, 3), None)):
        with pytest.raises(torch._dynamo.exc.Unsupported, match="partly overlaps"):
            compiled(work)(x)
    assert torch.equal(compiled(transposed_in_place, fullgraph=False)(x), transposed_in_place(x))


def test_the_operator_and_a_trace_on_fake_tensors():
    weigh, x = load_kernels("tensors", **sources(CODE)).weigh, torch.randn(4, 3).T
    graph = make_fx(lambda x, y: weigh(x, y, None), tracing_mode="symbolic")(x, torch.empty(3, 4))
    graph(x, y := torch.empty(3, 4))
    assert torch.equal(y, weighed(x))
    torch.library.opcheck(torch.ops.opforge_tensors_cpu.weigh.default, (x, torch.zeros(4, 3).T, torch.zeros(3)))


@on_each_backend
def test_a_stray_index_is_an_error_and_touches_nothing(native, monkeypatch):
    monkeypatch.setenv("OPFORGE_CHECK_BOUNDS", "True")
    probe, base = load_on(native, "tensors", CODE).probe, torch.zeros(9, device=native.device)
    x, y = torch.arange(6.0, device=native.device).view(2, 3), base[3:6]
    for given, message in (
        ((x, y, 0, 0, 3, 0), r"y` of probe has the shape \(3,\), but the kernel used index 3 in dimension 0"),
        ((x, y, 0, 0, -1, 0), "y` of probe .* index -1 in"),
        ((x, y, 0, 0, 2**40, 0), f"index {2**40} in"),
        ((x, y, 0, 3, 0, 0), r"x` of probe has the shape \(2, 3\), but the kernel used index 3 in dimension 1"),
        ((x, y, 0, 0, 0, 2), "x` of probe .* asked for its dimension 2"),
        ((x, None, 0, 0, 0, 0), "y` of probe is None"),
    ):
        probe(x, y, 1, 2, 2, 1, **ONE_THREAD)  # A right call neither fails after a wrong one, nor hides the next.
        with pytest.raises(IndexError, match=message):
            probe(*given, **ONE_THREAD)
        assert y[2] == 8 and not base[:3].any() and not base[6:].any()
    with pytest.raises(IndexError, match="y` of probe"):
        compiled(lambda x, y: probe(x, y, 0, 0, 3, 0, **ONE_THREAD))(x, y.clone())


@pytest.mark.parametrize("parameter", ["const opforge::Tensor<float, 1>& x", "opforge::Tensor<float, 1>* x"])
def test_a_tensor_must_be_taken_by_value(parameter):
    with pytest.raises(TypeError, match="Take it by value"):
        load_kernels("indirect", cpu=f'extern "C" void take({parameter}) {{}}').take(torch.zeros(3))


def test_a_source_may_use_our_namespace_beside_the_standard_functions():
    code = (
        '#include <cmath>\nusing namespace opforge;\nextern "C" double e() { return exp(1.0) + 0 * opforge::log(2.f); }'
    )
    assert load_kernels("using", cpu=code).e() == pytest.approx(2.718281828459045)


def test_a_stray_index_on_another_thread(monkeypatch):
    code = """extern "C" void fill(opforge::Tensor<float, 1> y, long long count) {
        opforge::parallel_for(count, 1, [=](long long i) { y(i) = 1; });
    }"""
    monkeypatch.setenv("OPFORGE_CHECK_BOUNDS", "1")
    fill, base, threads = load_kernels("threaded", cpu=code).fill, torch.zeros(1000), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with pytest.raises(IndexError, match=r"y` of fill .* index 900"):
            fill(base[:900], 1000)
    finally:
        torch.set_num_threads(threads)
    assert base.tolist() == [1] * 900 + [0] * 100
    monkeypatch.setenv("OPFORGE_CHECK_BOUNDS", "perhaps")
    with pytest.raises(ValueError, match="OPFORGE_CHECK_BOUNDS='perhaps'"):
        load_kernels("threaded", cpu=code)


@needs_cuda
@pytest.mark.parametrize("checks", ["0", "1"])
def test_gpu_tensors_can_be_captured(monkeypatch, checks):
    monkeypatch.setenv("OPFORGE_CHECK_BOUNDS", checks)
    weigh, x = load_kernels("tensors", **sources(CODE)).weigh, torch.randn(4, 3, device="cuda").T
    weigh(x, y := torch.zeros(3, 4, device="cuda"), None, **ONE_THREAD)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        weigh(x, y, None, **ONE_THREAD)
    x += 1
    graph.replay()
    assert torch.equal(y, weighed(x))
