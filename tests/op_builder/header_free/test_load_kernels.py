"""`load_kernels`, KernelBuilder and `specialized()`."""

import copy
import math
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from support import build_harness
from support.backends import needs_cuda
from support.build_harness import write
from support.users_kernels import ONE_THREAD, compiled, load_on, on_each_backend, sources

from opforge.op_builder import CompileError, FallbackWarning, IncompatibleError, KernelBuilder, LoadError, load_kernels

SCALE = """
#ifndef FACTOR
#define FACTOR 2
#endif
KERNEL void scale(opforge::Tensor<scalar_t, 1> x) { for (int i = 0; i < x.size(0); ++i) x(i) *= 1.0*FACTOR; }
"""
CPU_SCALE = sources(SCALE)["cpu"]
NOT_IN_DOUBLE = CPU_SCALE + 'static_assert(sizeof(scalar_t) < 8, "no doubles");'


def in_torch(x, *, FACTOR=2):
    x.mul_(FACTOR)


def scaled(ops, device="cpu", dtype=torch.float32):
    ops.scale(x := torch.ones(2, device=device, dtype=dtype), **ONE_THREAD)
    return x


@pytest.fixture
def caught():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", FallbackWarning)
        yield caught


@on_each_backend
def test_the_first_call_may_be_under_torch_compile(native):
    ops = load_kernels("scale", **sources(SCALE), fallback=in_torch)
    both = compiled(lambda: (scaled(ops, native.device), scaled(ops, native.device, torch.bfloat16)))
    assert [each.tolist() for each in (*both(), *both(), scaled(ops, native.device))] == 5 * [[2, 2]]
    assert ops.backend(native.device) == ops.backend(torch.ones(1, device=native.device).device) == native.name


@needs_cuda
def test_gpu_and_cpu_calls_alternate_in_one_graph():
    ops = load_kernels("apart", cpu=CPU_SCALE, cuda=sources(SCALE)["cuda"].replace("FACTOR 2", "FACTOR 3"))

    def work():
        return [scaled(ops, device) for device in ("cuda", "cpu", "cuda")]

    assert [[each[0].item() for each in run()] for run in (compiled(work), work)] == 2 * [[3, 2, 3]]


def test_nothing_is_built_before_a_call_and_only_for_its_device(cache):
    ops = load_kernels("lazy", cpu=CPU_SCALE, cuda='extern "C" __global__ void scale() { misspelt(); }')
    assert list(vars(ops)) == ["scale"] and not cache.exists()
    assert scaled(ops).tolist() == [2, 2] and len(list(cache.glob("lazy-*/manifest.json"))) == 1
    assert copy.deepcopy({"ops": ops})["ops"].scale is ops.scale
    with pytest.raises(TypeError, match="by position, but got blocks="):
        ops.scale(torch.ones(1), blocks=1)
    with pytest.raises(AttributeError, match="only scale"):
        ops.scales(torch.ones(1))


def test_a_device_without_a_source_falls_back_with_one_warning(caught, monkeypatch):
    ops = load_kernels("elsewhere", cpu=CPU_SCALE, fallback=in_torch)

    def work():
        return scaled(ops), scaled(ops, "meta")

    for run in (compiled(work), work, work):
        assert run()[0].tolist() == [2, 2]
    assert (ops.backend("cpu"), ops.backend("meta")) == ("cpu", "fallback")
    assert ["elsewhere: it has no source for meta" in str(each.message) for each in caught] == [True]
    with pytest.raises(IncompatibleError, match=r"no source for meta tensors\. Pass tensors on cpu"):
        scaled(load_kernels("elsewhere", cpu=CPU_SCALE), "meta")
    monkeypatch.setenv("OPFORGE_FALLBACK", "never")
    with pytest.raises(IncompatibleError, match="no source for meta"):
        scaled(load_kernels("elsewhere", cpu=CPU_SCALE, fallback=in_torch), "meta")


def test_a_failed_build_is_tried_and_warned_of_once(cache, compiler, caught):
    for _ in range(2):
        ops = load_kernels("broken", cpu=CPU_SCALE + "\nmisspelt", fallback=in_torch)
        ops.scale(leaf := torch.ones(2, requires_grad=True))
        assert leaf.tolist() == compiled(lambda ops=ops: scaled(ops))().tolist() == [2, 2]
        assert ops.backend("cpu") == "fallback"
    assert len(compiler.pids) == 1 and ["broken.cpp:7" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("wrap", [lambda work: work, compiled], ids=["eager", "compiled"])
def test_a_dtype_that_fails_later_falls_back_too(caught, wrap):
    ops = load_kernels(f"later_{wrap.__name__}", cpu=NOT_IN_DOUBLE, fallback=in_torch)
    results = wrap(lambda: [scaled(ops, dtype=each) for each in (torch.float32, torch.float64, torch.float32)])()
    assert [each.tolist() for each in results] == 3 * [[2, 2]] and ops.backend("cpu") == "fallback"
    assert ["no doubles" in str(each.message) for each in caught] == [True]


def test_without_a_fallback_a_failed_dtype_spoils_no_other():
    ops = load_kernels("later_compiled", cpu=NOT_IN_DOUBLE)
    for _ in range(2):
        assert scaled(ops).tolist() == [2, 2]
        with pytest.raises(CompileError, match=r"later_compiled.*no doubles"):
            scaled(ops, dtype=torch.float64)


@pytest.mark.parametrize(
    "fallback",
    [
        in_torch,
        lambda x: x.mul_(2),
        {"scale": in_torch},
        SimpleNamespace(scale=in_torch),
        type("A", (), {"scale": in_torch}),
    ],
)
def test_the_forms_of_a_fallback(cache, monkeypatch, fallback):
    monkeypatch.setenv("OPFORGE_FALLBACK", "always")
    ops = load_kernels("scale", cpu=CPU_SCALE, fallback=fallback)
    assert scaled(ops).tolist() == [2, 2] and ops.backend("cpu") == "fallback" and not cache.exists()


def test_a_function_that_a_source_or_the_fallback_lacks(caught):
    cuda = sources(SCALE + "KERNEL void negate(float* x) {} KERNEL void other(float* x) {}")["cuda"]
    ops = load_kernels("scale", cpu=CPU_SCALE, cuda=cuda, fallback={"negate": torch.neg_})
    ops.negate(x := scaled(ops))
    assert x.tolist() == [-2, -2] and "cpu source has no function negate" in str(caught[0].message)
    with pytest.raises(IncompatibleError, match="fallback has no function other"):
        ops.other(x)


def test_sources_as_people_give_them(tmp_path, cache, monkeypatch):
    text = '#define ANSWER \\\n 42\nextern "C" int answer() { return ANSWER; } // ends without a line break'
    saved = "\ufeff" + text.replace("\n", "\r\n")
    for each in (text, saved, text.replace("\n", "\r")):
        assert load_kernels("my op/é-1", cpu=each).answer() == 42
    assert len(list(cache.glob("my_op*/manifest.json"))) == 1
    (tmp_path / "a $folder").mkdir()
    (tmp_path / "a $folder" / "my answer.cpp").write_bytes(saved.encode())
    monkeypatch.chdir(tmp_path)
    ops = load_kernels("answer", cpu=Path("a $folder/my answer.cpp"))
    monkeypatch.chdir(cache)
    assert ops.answer() == 42


def test_one_name_with_two_texts_gives_two_ops():
    double, triple = (load_kernels("scale", cpu=CPU_SCALE.replace("FACTOR 2", f"FACTOR {each}")) for each in (2, 3))

    def work():
        return scaled(double), scaled(triple), scaled(double)

    assert [[each[0].item() for each in run()] for run in (compiled(work), work)] == 2 * [[2, 3, 2]]


@pytest.mark.parametrize(
    ("name", "given", "error", "message"),
    [
        ("a", {"cpu": "kernels/scale.cpp"}, ValueError, r"pass Path\('kernels/scale.cpp'\)"),
        ("a", {"cuda": "C:\\Program Files (x86)\\scale.CU\n"}, ValueError, "For a file, pass Path"),
        ("a", {"cpu": b"text"}, TypeError, "but got bytes"),
        ("a", {}, TypeError, "needs a source"),
        (" ", {"cpu": CPU_SCALE}, TypeError, "the op's name"),
        (CPU_SCALE, {}, ValueError, "Pass a name first"),
        ("a", {"cpu": Path("absent.cpp")}, IncompatibleError, "absent.cpp cannot be read"),
        ("a", {"cpu": "void mangled() {}"}, LoadError, "export no function"),
        ("a", {"cpu": 'extern "C" void backend() {}'}, ValueError, "exports `backend`.*Rename it"),
    ],
)
def test_a_mistake_is_named_at_once(name, given, error, message):
    with pytest.raises(error, match=message):
        load_kernels(name, **given)


def test_a_missing_file_falls_back_and_a_corrected_one_is_built(tmp_path, caught):
    path = tmp_path / "scale.cpp"
    missing = load_kernels("corrected", cpu=path, fallback={"scale": in_torch})
    broken = load_kernels("corrected", cpu=write(path, CPU_SCALE + "misspelt"), fallback=in_torch)
    write(path, CPU_SCALE)
    corrected = load_kernels("corrected", cpu=path, fallback=in_torch)
    assert [(scaled(each)[0], each.backend("cpu")) for each in (missing, broken, corrected)] == [
        (2, "fallback"),
        (2, "fallback"),
        (2, "cpu"),
    ]
    assert len(caught) == 2


@on_each_backend
def test_a_subclass_gives_each_backend_its_flags_and_headers(native, tmp_path):
    write(tmp_path / "include" / "scale.h", SCALE)

    class ScaleBuilder(KernelBuilder):
        NAME = "flags"

        def cpu_sources(self):
            return [write(tmp_path / "scale.cpp", '#define KERNEL extern "C"\n#include "scale.h"')]

        def cuda_sources(self):
            return [write(tmp_path / "scale.cu", '#define KERNEL extern "C" __global__\n#include "scale.h"')]

        def include_paths(self):
            return [tmp_path / "include"]

        def cxx_args(self):
            return ["-DFACTOR=5"]

        def nvcc_args(self):
            return ["-DFACTOR=7"]

    assert scaled(ScaleBuilder().load(), native.device)[0] == {"cpu": 5, "cuda": 7}[native.name]


@on_each_backend
def test_each_set_of_constants_is_an_op_of_its_own(native):
    ops = load_on(native, "scale", SCALE)
    assert ops.specialized(FACTOR=-3) is ops.specialized(FACTOR=numpy.int8(-3)) is not ops.specialized(FACTOR=-3.0)
    chosen = [ops.specialized(FACTOR=-3), ops.specialized(FACTOR=-3).specialized(FACTOR=0.1), ops]
    assert [scaled(each, native.device)[0].item() for each in chosen] == [-3, torch.tensor(0.1).item(), 2]
    assert {each.backend(native.device) for each in chosen} == {native.name}


@pytest.mark.parametrize("policy", ["never", "always"])
def test_constants_may_be_chosen_in_a_graph_and_reach_the_fallback(monkeypatch, policy):
    monkeypatch.setenv("OPFORGE_FALLBACK", policy)
    ops = load_kernels("scale", cpu=CPU_SCALE, fallback=in_torch)

    def work(x, factor):
        ops.specialized(FACTOR=len(x)).scale(x)
        ops.specialized(FACTOR=factor).scale(x)

    whole = compiled(work, dynamic=True)
    for count, factor in ((4, -3.0), (5, -3.0), (4, 0.5)):
        whole(x := torch.ones(count), factor)
        assert x.tolist() == [factor * count] * count


def test_a_graph_is_not_reused_for_another_op():
    texts = (CPU_SCALE, CPU_SCALE.replace("1.0*", "-1.0*"))
    for choose in (lambda ops: ops, lambda ops: ops.specialized(FACTOR=2)):
        whole = compiled(lambda ops, choose=choose: scaled(choose(ops)))
        assert [whole(ops)[0] for ops in 2 * [load_kernels("scale", cpu=text) for text in texts]] == [2, -2, 2, -2]


def test_a_builder_for_one_device_is_specialized_too(tmp_path):
    ops = build_harness.load_kernels(tmp_path, "one_device", SCALE)
    ops.specialized(FACTOR=True).scale(x := torch.ones(1))
    ops.specialized(FACTOR=4).scale(x)
    torch.ops.opforge_one_device.scale(x)
    assert x == 8
    for constants, error, message in (
        ({"factor": 1}, ValueError, "Did you mean FACTOR"),
        ({"FACTOR 1\n#define B": 1}, ValueError, "cannot name a constant"),
        ({"scalar_t": 1}, ValueError, "cannot name a constant"),
        ({"FACTOR": "3"}, TypeError, "an int, a float or a bool"),
        ({"FACTOR": torch.tensor(3)}, TypeError, "an int, a float or a bool"),
        ({"FACTOR": math.inf}, ValueError, "must be finite"),
        ({"FACTOR": 2**63}, ValueError, "does not fit"),
    ):
        with pytest.raises(error, match=message):
            ops.specialized(**constants)
