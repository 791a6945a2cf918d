"""Kernels that include no torch header, for the CPU and through NVRTC. Run this file to try them."""

import torch

from opforge.op_builder import CPUKernelBuilder, CUDAKernelBuilder


class CPUAxpyBuilder(CPUKernelBuilder):
    NAME = "cpu_axpy"

    def sources(self):
        return ["axpy.cpp"]


class CUDAAxpyBuilder(CUDAKernelBuilder):
    NAME = "cuda_axpy"

    def sources(self):
        return ["axpy.cu"]


if __name__ == "__main__":
    x, y = torch.arange(4.0), torch.ones(4)
    CPUAxpyBuilder().load().axpy(2.0, x, y, y.numel())
    print(y)
    if torch.cuda.is_available():
        x, y = x.cuda(), y.cuda()
        CUDAAxpyBuilder().load().axpy(2.0, x, y, y.numel(), grid=1, block=256)
        print(y)
