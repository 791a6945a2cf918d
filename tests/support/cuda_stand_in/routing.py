"""Puts the stand-in under opforge's CUDA backend. No other part of it knows the product's insides."""

import functools
import sys

import torch
from support import fibres

from . import compiler
from .driver import H100_L2_BYTES, R580, Driver


@functools.cache
def _own_digest():
    return fibres.folder_for(*compiler.SOURCES).name


def route_cpu_tensors(patch, driver_version=R580, capability=90, mutation=("", ""), l2_bytes=H100_L2_BYTES):
    """Sends CPU tensors to the CUDA backend: those of optimizers, and of each KernelBuilder that is loaded now.

    `mutation` is a piece of the kernels' text, and what replaces it.
    """
    from cuda.bindings import driver as real_driver

    from opforge.op_builder.cache.entries import LOG, Built
    from opforge.op_builder.kernels import backends, functions
    from opforge.op_builder.toolchains.nvrtc import NvrtcToolchain
    from opforge.ops.drivers import library, table

    class Toolchain(NvrtcToolchain):
        def flags(self, target):
            # The disk cache, and what a process remembers, must not mix these up with NVRTC's or each other.
            return [*super().flags(target), self.fingerprint()]

        def fingerprint(self):
            return f"{identity} {driver_version} {mutation} {l2_bytes}"

        def check(self):
            pass

        def compile(self, source, flags, folder):
            assert "--fmad=false" in flags, "the stand-in cannot fuse multiply-adds as NVRTC would"
            assert mutation[0] in source, f"the kernels no longer hold {mutation[0]!r}"
            is_a_users = self.FLAGS_FOR_USERS_CODE[0] in flags
            macros = ["-D__CUDACC__", *(flag for flag in flags if flag.startswith("-D"))] if is_a_users else []
            compiler.compile_cuda(source.replace(*mutation), folder / "unit.so", capability, macros)
            (folder / LOG).touch()
            return Built(folder / "unit.so", "the stand-in")

    class Kernel(functions.CudaKernel):
        DEVICE_TYPE = "cpu"
        shortcut = property(lambda _: None, lambda *_: None)  # The call shim would need a driver in C.

    class UsersBackend(backends.Cuda):
        FUNCTION = Kernel

        def toolchain(self, gpu):
            return Toolchain(capability)

        def is_present(self):
            return True

    patch.setitem(backends.BACKENDS, "cpu", UsersBackend())
    identity = f"stand-in {_own_digest()}"
    backend = library.DRIVERS["cuda"]
    patch.setitem(library.DRIVERS, "cpu", backend)
    patch.setattr(backend, "make_toolchain", lambda _: Toolchain(capability))
    # The host would read a CPU tensor itself, and leave the kernel's reading of it untested.
    patch.setattr(table, "rate_for", lambda lr, _, real=table.rate_for: lr if _is_readable(lr) else real(lr, _))

    driver = Driver(real_driver, driver_version, l2_bytes)
    patch.setattr(sys.modules["cuda.bindings"], "driver", driver)
    patch.setattr(torch.cuda, "init", lambda: None)
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)


def _is_readable(lr):
    return isinstance(lr, torch.Tensor) and lr.dtype in (torch.float32, torch.float64)
