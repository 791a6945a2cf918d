"""What a user's kernel costs to build and to call, beside apache-tvm-ffi and torch's load_inline.

On the CPU it also times a fused SwiGLU beside torch's two operations.

python benchmarks/calls.py [--device cpu|cuda] [--without ROUTE ...] [--json FILE]
"""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from isolation import failure
from measuring import median_ms, save

from opforge.op_builder import CPUKernelBuilder, CUDAKernelBuilder, load_kernels

COUNT, CALLS = 16, 1000
KERNELS = {
    "cpu": "void kernel(float a, const float* x, float* y, long n) { for (long i = 0; i < n; ++i) y[i] += a * x[i]; }",
    "cuda": "__global__ void kernel(float a, const float* x, float* y, long n) {\n"
    "    if (threadIdx.x < n) y[threadIdx.x] += a * x[threadIdx.x];\n}",
}

TENSOR_PARAMETERS = {
    "const float* x, float* y": "opforge::Tensor<const float, 1> x, opforge::Tensor<float, 1> y",
    "[i]": "(i)",
    "[threadIdx.x]": "(threadIdx.x)",
}
SWIGLU_SHAPE = (512, 4096)
SWIGLU = """
using Input = opforge::Tensor<const scalar_t, 2>;
extern "C" void swiglu(Input gate, Input up, opforge::Tensor<scalar_t, 2> y) {
    opforge::parallel_for(y.size(0), 8, [=](long long row) {
        for (long long i = 0; i < y.size(1); ++i) {
            y(row, i) = gate(row, i) / (1 + opforge::exp(-gate(row, i))) * up(row, i);
        }
    });
}
"""


def wrapped(device: str, tensor: str, stream: str) -> str:
    """A peer's source. It checks no argument, where ours checks each."""
    launch = f"<<<1, {COUNT}, 0, {stream}>>>" if device == "cuda" else ""
    call = f"kernel{launch}(a, (const float*)x.data_ptr(), (float*)y.data_ptr(), n);"
    return f"{KERNELS[device]}\nvoid axpy(double a, {tensor} x, {tensor} y, int64_t n) {{ {call} }}"


def our_source(name: str, device: str, with_tensors: bool) -> str:
    text = f'extern "C" {KERNELS[device]} const int {name} = 0;'
    for old, new in TENSOR_PARAMETERS.items() if with_tensors else ():
        text = text.replace(old, new)
    return text


def build_ours(name: str, device: str, folder: Path, with_tensors: bool = False) -> Any:
    (source := folder / "kernel.cpp").write_text(our_source(name, device, with_tensors))
    base = CUDAKernelBuilder if device == "cuda" else CPUKernelBuilder
    return type("Builder", (base,), {"NAME": name, "sources": lambda _: [source]})().load().kernel


def build_with_tvm_ffi(name: str, device: str, folder: Path) -> Any:
    from tvm_ffi.cpp import load_inline

    stream = "(cudaStream_t)TVMFFIEnvGetStream(x.device().device_type, x.device().device_id)"
    sources = {f"{'cuda' if device == 'cuda' else 'cpp'}_sources": wrapped(device, "tvm::ffi::TensorView", stream)}
    module = load_inline(name, functions="axpy", build_directory=str(folder), **sources)
    return module.axpy


def build_with_torch(name: str, device: str, folder: Path) -> Any:
    from torch.utils.cpp_extension import load_inline

    source = wrapped(device, "torch::Tensor", "c10::cuda::getCurrentCUDAStream()")
    declaration = "void axpy(double, torch::Tensor, torch::Tensor, int64_t);"
    sources = [declaration, f"#include <c10/cuda/CUDAStream.h>\n{source}"] if device == "cuda" else [source]
    return load_inline(name, *sources, functions="axpy", build_directory=str(folder), extra_cflags=["-O2"]).axpy


BUILDS = {"opforge": build_ours, "apache-tvm-ffi": build_with_tvm_ffi, "load_inline": build_with_torch}


def timed_build(route: str, name: str, device: str, root: Path) -> tuple[Any, float]:
    folder, start = Path(tempfile.mkdtemp(dir=root)), time.perf_counter()
    return BUILDS[route](name, device, folder), round(time.perf_counter() - start, 3)


def many_calls(function: Any, device: str, is_ours: bool) -> Callable[[], None]:
    x, y = torch.ones(COUNT, device=device), torch.zeros(COUNT, device=device)

    def plain() -> None:
        for _ in range(CALLS):
            function(2.0, x, y, COUNT)

    def launched() -> None:
        for _ in range(CALLS):
            function(2.0, x, y, COUNT, grid=(1,), block=(COUNT,))

    calls = launched if is_ours and device == "cuda" else plain
    calls()
    assert y.tolist() == [2 * CALLS] * COUNT
    return calls


def measure(device: str, routes: list[str], root: Path) -> list[dict[str, Any]]:
    rows, loops = {}, {}
    torch.zeros(1, device=device)
    for index, route in enumerate(routes):
        build = functools.partial(timed_build, route, device=device, root=root)
        try:
            function, seconds = build(f"first_{index}")
        except Exception as error:
            if route == "opforge":
                raise
            rows[route] = {"failure": failure(error)}
            continue
        rows[route], loops[route] = {"build_s": seconds}, many_calls(function, device, route == "opforge")
        if route != "load_inline":  # which keeps nothing from one build to the next
            rows[route]["rebuild_s"] = sorted(build(f"later_{index}_{turn}")[1] for turn in range(3))[1]
        if route == "opforge":
            others = {
                "opforge, torch.ops": function.operator,
                "opforge, Tensor": build_ours("tensors", device, root, with_tensors=True),
                "opforge, Tensor, load_kernels": load_kernels(
                    "following", **{device: our_source("following", device, True)}
                ).kernel,
            }
            rows |= {other: {} for other in others}
            loops |= {other: many_calls(each, device, True) for other, each in others.items()}
    for route, ms in median_ms(loops, device).items():
        rows[route]["us"] = round(1e3 * ms / CALLS, 3)
    return [{"case": device, "route": route} | row for route, row in rows.items()]


def measure_swiglu(dtype: torch.dtype) -> list[dict[str, Any]]:
    """Both routes allocate their result."""
    swiglu = load_kernels("swiglu", cpu=SWIGLU).swiglu
    gate, up = torch.randn(2, *SWIGLU_SHAPE, dtype=dtype)

    def fused() -> torch.Tensor:
        swiglu(gate, up, y := torch.empty_like(gate))
        return y

    torch.testing.assert_close(fused(), (torch.nn.functional.silu(gate.double()) * up).to(dtype))
    steps = {"opforge, fused": fused, "torch, unfused": lambda: torch.nn.functional.silu(gate) * up}
    case = f"SwiGLU, {str(dtype).removeprefix('torch.')}"
    return [{"case": case, "route": route, "us": round(1e3 * ms, 1)} for route, ms in median_ms(steps, "cpu").items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--without", nargs="+", default=[], choices=list(BUILDS))
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        os.environ |= {"OPFORGE_CACHE_DIR": root, "CUDA_CACHE_DISABLE": "1"}
        rows = measure(arguments.device, [each for each in BUILDS if each not in arguments.without], Path(root))
        if arguments.device == "cpu":
            rows += measure_swiglu(torch.float32) + measure_swiglu(torch.bfloat16)
    print(*rows, sep="\n")
    save(arguments.json, arguments.device, rows)


if __name__ == "__main__":
    main()
