"""Arguments are checked against the prototype that was compiled, however the source arrives at it."""

import ctypes
import shutil
import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from support.build_harness import builder_of, load_kernels, write

from opforge.op_builder import CompileError, CUDAKernelBuilder
from opforge.op_builder.kernels.prototypes import DescribedSource
from opforge.op_builder.toolchains import cuda_module
from opforge.op_builder.toolchains.nvrtc import NvrtcToolchain

BODY = "y[0] = 2;"
# Each takes float* unless WIDE is defined. API stands for `extern "C"`, with __global__ for a kernel.
CHOICES = {
    "whole": f"#ifdef WIDE\nAPI void f(double* y) {{{BODY}}}\n#else\nAPI void f(float* y) {{{BODY}}}\n#endif",
    "heads with braces": f"#ifdef WIDE\nAPI void f(double* y) {{\n#else\nAPI void f(float* y) {{\n#endif\n{BODY} }}",
    "heads": f"#ifdef WIDE\nAPI void f(double* y)\n#else\nAPI void f(float* y)\n#endif\n{{ {BODY} }}",
    "parameters": f"API void f(\n#ifdef WIDE\ndouble* y\n#else\nfloat* y\n#endif\n) {{ {BODY} }}",
    "a typedef": f"#ifdef WIDE\nusing T = double;\n#else\ntypedef float T;\n#endif\nAPI void f(T* y) {{ {BODY} }}",
    "a macro": f"#ifdef WIDE\n#define float double\n#endif\nAPI void f(float* __restrict__ y) {{ {BODY} }}",
}
WIDTHS = [([], torch.float32, torch.float64), (["-DWIDE"], torch.float64, torch.float32)]


@pytest.mark.parametrize("choice", CHOICES)
def test_the_compiled_prototype_is_used(choice, source):
    source.write_text(CHOICES[choice].replace("API", 'extern "C"'))
    for flags, right, wrong in WIDTHS:
        ops, y = builder_of(source, cxx_args=flags).load(), torch.zeros(4, dtype=right)
        with pytest.raises(TypeError, match=f"must be a {str(right).removeprefix('torch.')} tensor"):
            ops.f(torch.zeros(4, dtype=wrong))
        ops.f(y)
        assert y.tolist() == [2, 0, 0, 0]


@pytest.fixture(params=[90, 999], ids=["cubin", "ptx"])
def pretend_gpu(request, monkeypatch):
    """NVRTC is real. Nothing is launched."""
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr(cuda_module, "toolchain_for", lambda device: NvrtcToolchain(request.param))
    monkeypatch.setattr(cuda_module, "CudaModule", lambda binary, device: SimpleNamespace())


@pytest.mark.parametrize("choice", CHOICES)
def test_the_compiled_prototype_of_a_cuda_kernel_is_used(choice, source, pretend_gpu, cache):
    source.write_text(CHOICES[choice].replace("API", 'extern "C" __global__'))
    for flags, right, wrong in WIDTHS:
        ops = builder_of(source, base=CUDAKernelBuilder, nvcc_args=flags).load()
        with pytest.raises(TypeError, match=f"must be a {str(right).removeprefix('torch.')} tensor"):
            ops.f(torch.zeros(4, dtype=wrong), grid=1, block=1)
        with pytest.raises(ValueError, match="must be on cuda"):  # the check that follows the dtype's
            ops.f(torch.zeros(4, dtype=right), grid=1, block=1)


def test_only_compiled_cuda_kernels_are_offered(tmp_path, pretend_gpu, cache, caplog):
    code = """
        extern "C" {
        __device__ float twice(float x) { return 2 * x; }
        __global__ void __launch_bounds__(256) first(float y[]) { y[0] = twice(y[0]); }
        __launch_bounds__(128) __global__ void scale(float* y, float scale) { *y *= scale; }
        #if 0
        __global__ void disabled() {}
        #endif
        }
    """
    ops = builder_of(write(tmp_path / "block.cu", code), base=CUDAKernelBuilder).load()
    assert sorted(vars(ops)) == ["first", "scale"] and caplog.messages == []


WAYS_OF_WRITING = """
    #include <cstdint>
    template <class T> T sum(const T* x, int n) { return n ? *x + sum(x + 1, n - 1) : 0; }
    typedef unsigned short bf16;
    typedef std::int64_t index_t;
    struct Pair { int a, b; int both() const { return a + b; } };
    #ifdef __cplusplus
    extern "C" {
    #endif
    static float helper(float x) { return x + ('{' == '}'); }
    constexpr int two() { return 2; }
    const char* const note = "} void quoted() {";
    void fill(float y[], const float from[N][2], long int count = 1'0) {
        for (long i = 0; i < count; ++i) { y[i] = helper(from[i][1]); }
    }
    namespace inner {
    __attribute__((visibility("default"))) void scale(float* y, float scale) { *y *= scale; }
    }
    float sum(const float* x, int n) { return sum<float>(x, n); }
    auto bits(const bf16* x, const index_t* at, index_t plus) -> index_t { return x[*at] + plus; }
    int add(Pair pair) { return pair.both() * two(); }
    int variadic(int count, ...) { return count; }
    #ifdef __cplusplus
    }
    #endif
    int outside() { return 1; }
"""


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_blocks_arrays_overloads_and_typedefs(compiler, tmp_path, cache, monkeypatch, caplog):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    flags = ["-DN=2", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-fdata-sections", "-Wl,--gc-sections"]
    ops = builder_of(write(tmp_path / "ways.cpp", WAYS_OF_WRITING), cxx_args=flags).load()
    assert sorted(vars(ops)) == ["add", "bits", "fill", "scale", "sum"]
    assert not any("prototypes.h" in message for message in caplog.messages)

    y, table = torch.zeros(2), torch.arange(4.0).view(2, 2)
    ops.fill(y, table, 2)
    ops.scale(y, 3)
    assert (y.tolist(), ops.sum(y, 2), y._version, table._version) == ([3, 3], 6, 2, 0)
    with pytest.raises(TypeError, match=r"`float y\[\]` of fill must be a float32 tensor"):
        ops.fill(y.double(), table, 2)

    ones, at = torch.ones(2, dtype=torch.bfloat16), torch.tensor([1])
    assert ops.bits(ones, at, 2**40) == ops.bits(ones, at, ctypes.c_int64(2**40)) == 0x3F80 + 2**40
    with pytest.raises(TypeError, match="must be a int64 tensor"):
        ops.bits(ones, at.int(), 0)

    class Pair(ctypes.Structure):
        _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_int))

    assert ops.add(Pair(1, 2)) == 6
    with pytest.raises(TypeError, match="has 8 bytes"):
        ops.add(ctypes.c_int(1))


MISLEADING = r"""
    #define LOOSE_END(x) \<space>
        }
    extern "C" {
    typedef struct alignas(16) { float x; } Aligned;
    const char opening = u8'{';
    const char* const note = R"--(" })--";
    static int closes(char c) { switch (c) { case'}': return 1'0; } return 0; }
    #if 0
    void abandoned() {
    #endif
    int conditional(int conditional) noexcept(true) { return conditional + closes('}'); }
    int dated(int n) throw() { return n + 1; }
    auto deduced(int n) -> decltype(1) { return n + 2; }
    __attribute__((aligned((((8) + 8) * 2)))) int nested(int n) { return n + 3; }
    }
    int outside() { return 1; }
""".replace("<space>", " ")


def test_text_that_looks_like_a_brace_or_a_function_and_is_none(tmp_path):
    ops = load_kernels(tmp_path, "misleading", MISLEADING)
    results = {name: function(1) for name, function in vars(ops).items()}
    assert results == {"conditional": 11, "dated": 2, "deduced": 3, "nested": 4}


@pytest.mark.parametrize("opening", ["/* ", 'R"(\n', '"\\"'])
def test_what_is_never_closed_is_read_once_to_its_end(opening):
    """A search that began again at each later opening would take quadratic time."""
    assert DescribedSource(f"{opening} void f() {{}}", False, []).code.strip() == ""


def test_macros_that_double_at_each_level_are_not_expanded():
    lines = ["#define A0 __attribute__((cold))", *(f"#define A{at + 1} A{at} A{at}" for at in range(18))]
    tracemalloc.start()
    try:
        source = DescribedSource("\n".join([*lines, 'extern "C" A1 void f() {}']), False, [])
        assert source.exported_names == ["f"] and tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


TYPEDEFS = {
    "long long": {"int64", "uint64"},
    "int": {"int32"},
    "unsigned": {"int32"},
    "short": {"int16"},
    "unsigned short": {"int16", "bfloat16", "float16"},
    "unsigned char": {"uint8", "int8", "bool", "float8_e5m2"},
    "bool": {"bool"},
    "float": {"float32", "complex64"},
}


def test_a_typedef_takes_only_what_it_can_stand_for(tmp_path):
    lines = [f"using T{at} = {name}; KERNEL void f{at}(const T{at}*) {{}}" for at, name in enumerate(TYPEDEFS)]
    lines.append("struct __half { short bits; }; KERNEL void half(const __half*) {}")
    ops = load_kernels(tmp_path, "typedefs", "\n".join(lines))

    def takes(function, dtype):
        try:
            function(torch.empty(2, dtype=getattr(torch, dtype)))
        except TypeError:
            return False
        return True

    dtypes = {"float64"}.union(*TYPEDEFS.values())
    taken = [{dtype for dtype in dtypes if takes(function, dtype)} for function in vars(ops).values()]
    assert taken == [*TYPEDEFS.values(), {"float16"}]


DECLARED_FIRST = """
    #define VISIBLE __attribute__((visibility("default")))
    #define C_LINKAGE extern "C"
    #define API C_LINKAGE GLOBAL
    extern "C" GLOBAL void alone(float*);
    extern "C" {
    GLOBAL void overloaded(float* y, int n);
    }
    #if 0
    extern "C" GLOBAL void labs(float*);
    #endif
    typedef float real;
    GLOBAL void overloaded(double* y, int) { *y = -1; }
    namespace inner { int overloaded(float*, int n) { return n; } }
    GLOBAL void overloaded(real* y, int n) { *y = inner::overloaded(y, n); }
    GLOBAL void overloaded(int* y) { *y = -1; }
    GLOBAL void alone(float* y) { *y = 1; }
    GLOBAL void labs(float* y) { *y = -1; }
    API void by_macro(float* y) { *y = 3; }
    #define DEFINE(name) API void name(float*) {}
    DEFINE(generated)
"""


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_a_function_whose_definition_does_not_say_extern_c(compiler, tmp_path, monkeypatch, cache, caplog):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    code = DECLARED_FIRST.replace("GLOBAL", "VISIBLE")
    ops, y = load_kernels(tmp_path, "declared", code, cxx_args=["-Wall", "-Wextra", "-Wpedantic"]), torch.zeros(3)
    assert sorted(vars(ops)) == ["alone", "by_macro", "overloaded"] and caplog.messages == []
    for _ in range(2):  # the second call goes through the shim
        ops.alone(y.zero_())
        ops.overloaded(y[1:], 2)
        ops.by_macro(y[2:])
        assert y.tolist() == [1, 2, 3]
    with pytest.raises(TypeError, match="must be a float32"):
        ops.overloaded(y.double(), 2)
    with pytest.raises(AttributeError, match="not through a macro"):
        ops.generated(y)


def test_a_cuda_kernel_whose_definition_does_not_say_extern_c(tmp_path, pretend_gpu, cache):
    ops = load_kernels(tmp_path, "declared", DECLARED_FIRST.replace("GLOBAL", "__global__"), "cuda")
    assert sorted(vars(ops)) == ["alone", "by_macro", "overloaded"]
    with pytest.raises(TypeError, match="must be a float32"):
        ops.overloaded(torch.zeros(1).double(), 2, grid=1, block=1)


def test_errors_keep_their_line_numbers(source):
    source.write_text(CHOICES["whole"].replace("API", 'extern "C"') + "\nint broken = ;\n")
    with pytest.raises(CompileError, match=r"answer\.cpp:6:"):
        builder_of(source).load()
