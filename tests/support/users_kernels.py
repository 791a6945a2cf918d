"""One text as a user's kernels on the CPU, on CUDA and on its stand-in."""

import pytest
import torch

from opforge.op_builder import load_kernels
from support.backends import BACKENDS

ONE_THREAD = {"grid": 1, "block": 1}


def _on(*names):
    chosen = [backend for backend in BACKENDS if backend.name in names]
    return pytest.mark.parametrize("native", chosen, indirect=True, ids=lambda backend: backend.id)


on_each_backend = _on("cpu", "cuda")
on_cuda = _on("cuda")


def sources(code):
    """KERNEL in `code` starts an exported function."""
    return {"cpu": code.replace("KERNEL", 'extern "C"'), "cuda": code.replace("KERNEL", 'extern "C" __global__')}


def load_on(backend, name, code):
    ops = load_kernels(name, **sources(code))
    assert ops.backend(backend.device) == backend.name
    return ops


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True, **options})
