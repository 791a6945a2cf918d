"""The exact text that compile_shader receives obeys Metal's rules, and the check of that can fail."""

import re

import pytest
import torch
from support.metal.language import needs_libclang, parse

from opforge.catalog import ENTRIES
from opforge.op_builder import FusedAdamBuilder, OptimizerBuilder, SparseAdamBuilder
from opforge.op_builder.optimizers import codegen
from opforge.op_builder.registry import own_builders
from opforge.op_builder.sources import CSRC
from opforge.ops.drivers.library import Library
from opforge.ops.drivers.mps.launch import entry_points
from opforge.rules import cpp

BUILDERS = [cls for cls in own_builders() if issubclass(cls, OptimizerBuilder) and cls.BACKEND is None]
every_builder = pytest.mark.parametrize("builder", [cls() for cls in BUILDERS], ids=lambda builder: builder.name)


def is_like_another(builder):
    """Of the catalog's rules, only Prodigy has something that no other has: slots for the whole optimizer."""
    return builder.name != "fused_prodigy" and builder.name in {entry.op for entry in ENTRIES}


def variants_of(builder, program):
    variants = [each for each in builder.standing_variants(program, prebuilt=True) if each.math_dtype != "float64"]
    if isinstance(builder, SparseAdamBuilder):
        # Only Caffe2's functions ask for the output, and they take no 8-bit state.
        variants += [variant._replace(output=True) for variant in variants if not variant.blocked]
    return variants


def plain_shader(builder):
    program = builder.programs()[-1]
    return program, codegen.source(program, builder.standing_variants(program), "mps")


# Metal 3.0 lacks only bfloat, and Adam has every format.
@needs_libclang
@every_builder
@pytest.mark.parametrize("version", [300, 310])
@pytest.mark.thorough_if(
    lambda builder, version: (version == 300 and builder.name != "fused_adam") or is_like_another(builder)
)
def test_every_variant_is_valid_and_has_the_kernels_that_the_host_calls(builder, version):
    for program in builder.programs(prebuilt=True):
        variants = variants_of(builder, program)
        kernels = parse(codegen.source(program, variants, "mps"), version)
        assert set(kernels) == {name for variant in variants for name in entry_points(program, variant).values()}


@every_builder
@pytest.mark.thorough_if.with_args(is_like_another)
def test_every_variant_compiles_and_passes_its_self_check(metal, builder, thorough):
    library, programs = Library(builder), builder.programs(prebuilt=True)
    wanted = [
        (torch.device(metal.device), each, variant) for each in programs for variant in variants_of(builder, each)
    ]
    if not thorough and not isinstance(builder, FusedAdamBuilder):  # every format is Adam's too
        wanted = wanted[::5] + wanted[-1:]
    library.require(wanted)
    assert set(map(library.serving, wanted)) == {"mps"}


@every_builder
def test_the_shader_holds_the_shared_rule_and_needs_no_include_path(builder):
    program, source = plain_shader(builder)
    assert source.count(cpp.emit(program.rule_program)) == 1
    assert set(re.findall(r"^\s*#\s*include\s*(\S+)", source, re.MULTILINE)) == {"<metal_stdlib>"}
    # The stand-in's header is small, and would miss a clash with a name in the real namespace.
    assert "using namespace" not in source
    driver = "".join(path.read_text() for path in (CSRC / "mps").iterdir())
    assert not re.search(rf"\b{builder.RULE.name}\b", driver, re.IGNORECASE)


def shader(before="", body="", arguments=""):
    head = f"kernel void probe(device float* out{arguments}, uint at [[thread_position_in_grid]])"
    return f"#include <metal_stdlib>\n{before}\n{head} {{ {body} out[at] = 1; }}\n"


INVALID = {
    "double": (shader(body="double x = 1;"), "poisoned"),
    "long long": (shader(body="long long x = 1;"), "long long"),
    "long long literal": (shader(body="out[0] = 1LL;"), "long long"),
    "if constexpr": (shader(body="if constexpr (true) out[0] = 0;"), "C..17"),
    "lambda": (shader(body="auto f = [](float x) { return x; };"), "lambdas"),
    "inheritance": (shader("struct A {}; struct B : A {};"), "inheritance"),
    "virtual": (shader("struct A { virtual void f() {} };"), "virtual"),
    "goto": (shader(body="goto end; end:"), "goto"),
    "new": (shader(body="new float;"), "no new"),
    "throw": (shader(body="throw 1;"), "exceptions disabled"),
    "standard library": (shader("#include <cmath>"), "not found"),
    "our header left out": (shader('#include "common/types.h"'), "not found"),
    "bare pointer": (shader("static float f(float* p) { return *p; }"), "needs an address space"),
    "bare reference": (shader("template <class T> T f(const T& x) { return x; }"), "needs an address space"),
    "bare pointer field": (shader("struct A { float* p[2]; };"), "needs an address space"),
    "bare cast": (shader(body="uint x = 0; out[0] = *(float*)&x;"), "needs an address space"),
    "wrong address space": (shader("static void f(threadgroup float*) {}", "f(out);"), "no matching function"),
    "device as thread": (shader("static void f(thread float*) {}", "f(out);"), "no matching function"),
    "write to constant": (shader(body="c[0] = 1;", arguments=", constant float* c"), "read-only"),
    "program-scope variable": (shader("static const float x = 1;"), "must be constant"),
    "static local": (shader(body="static float x;"), "static local"),
    "threadgroup in a helper": (shader("static void f() { threadgroup float x[4]; }"), "only a kernel"),
    "narrowing": (shader("struct A { float x; };", "A a = {at};"), "cannot be narrowed"),
    "reserved half": (shader(body="float half = 0.5; half y = 1;"), "error"),
    "reserved vertex": (shader(body="float vertex = 0;"), "poisoned"),
    "as_type of another size": (shader(body="out[0] = as_type<ushort>(out[0]);"), "keeps the size"),
    "closed namespace": (shader(body="out[0] = sqrt(out[0]);"), "undeclared identifier"),
    "argument by value": (shader(arguments=", float scale"), "must point to device or constant"),
    "buffer bound twice": (shader(arguments=", device float* b [[buffer(0)]]"), "taken or out of range"),
    "32nd buffer": (shader(arguments=", device float* b [[buffer(31)]]"), "taken or out of range"),
    "misspelt attribute": (shader(arguments=", uint g [[group_position]]"), "unknown attribute"),
    "64-bit position": (shader(arguments=", long g [[threadgroup_position_in_grid]]"), "must be uint"),
    "kernel with a result": ("kernel int probe(device int* x) { return 0; }", "must return void"),
    "not ASCII": (shader("// \N{GREEK SMALL LETTER BETA}"), "ASCII"),
}


@needs_libclang
@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_shader_is_rejected_for_its_own_reason(name):
    source, reason = INVALID[name]
    with pytest.raises(SyntaxError, match=reason):
        parse(source)


@needs_libclang
def test_the_valid_forms_of_those_are_accepted():
    before = "constant float scale = 2; static void f(thread float& x, threadgroup float* y, device float* z) {}"
    body = "threadgroup float shared[4]; float x = scale * c; f(x, shared, out);"
    arguments = parse(shader(before, body, ", constant float& c [[buffer(30)]]"))["probe"]
    assert [(each.role, each.index, each.is_writable) for each in arguments] == [
        ("buffer", 0, True),
        ("buffer", 30, False),
        ("position", 0, False),
    ]


@needs_libclang
def test_bfloat_exists_from_metal_3_1():
    source = shader(arguments=", device bfloat* narrow")
    assert "probe" in parse(source, 310)
    with pytest.raises(SyntaxError, match="bfloat"):
        parse(source, 300)


@needs_libclang
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("run(Rule<F> c,", "run(const Rule<F>& c,", "needs an address space"),
        ("const Wide lr_", "const double lr_", "poisoned"),
        ("if (!HAS_COLUMNS)", "if constexpr (!HAS_COLUMNS)", "C..17"),
        ("#define OPFORGE_GLOBAL device", "#define OPFORGE_GLOBAL", "no matching function|address space"),
    ],
)
def test_an_edit_of_shared_code_that_only_metal_would_refuse_is_rejected(old, new, reason):
    _, source = plain_shader(FusedAdamBuilder())
    assert old in source
    with pytest.raises(SyntaxError, match=reason):
        parse(source.replace(old, new))
