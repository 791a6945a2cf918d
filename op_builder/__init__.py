"""Op builders compile on the first `load()`, and cache the result on disk. This package imports without torch."""

from .builder import OpBuilder
from .errors import BuildError, CompileError, FallbackWarning, IncompatibleError, LoadError
from .extension.members import installed_cuda_version
from .extension_builders import CPUOpBuilder, CUDAOpBuilder
from .kernels.builders import CPUKernelBuilder, CUDAKernelBuilder, KernelBuilder
from .kernels.inline import load_kernels
from .metal import MetalOpBuilder, MPSOpBuilder
from .nn import LinearCrossEntropyBuilder
from .optimizers.builder import OptimizerBuilder
from .optimizers.builtin import (
    CPUAdagradBuilder,
    CPUAdamBuilder,
    CPULionBuilder,
    FusedAdadeltaBuilder,
    FusedAdafactorBuilder,
    FusedAdagradBuilder,
    FusedAdamaxBuilder,
    FusedAdamBuilder,
    FusedAdEMAMixBuilder,
    FusedASGDBuilder,
    FusedLambBuilder,
    FusedLARSBuilder,
    FusedLionBuilder,
    FusedMuonBuilder,
    FusedNAdamBuilder,
    FusedRAdamBuilder,
    FusedRMSpropBuilder,
    FusedRpropBuilder,
    FusedScheduleFreeBuilder,
    FusedSGDBuilder,
    SparseAdagradBuilder,
    SparseAdamBuilder,
)

__all__ = [
    "BuildError",
    "CPUAdagradBuilder",
    "CPUAdamBuilder",
    "CPUKernelBuilder",
    "CPULionBuilder",
    "CPUOpBuilder",
    "CUDAKernelBuilder",
    "CUDAOpBuilder",
    "CompileError",
    "FallbackWarning",
    "FusedASGDBuilder",
    "FusedAdEMAMixBuilder",
    "FusedAdadeltaBuilder",
    "FusedAdafactorBuilder",
    "FusedAdagradBuilder",
    "FusedAdamBuilder",
    "FusedAdamaxBuilder",
    "FusedLARSBuilder",
    "FusedLambBuilder",
    "FusedLionBuilder",
    "FusedMuonBuilder",
    "FusedNAdamBuilder",
    "FusedRAdamBuilder",
    "FusedRMSpropBuilder",
    "FusedRpropBuilder",
    "FusedSGDBuilder",
    "FusedScheduleFreeBuilder",
    "IncompatibleError",
    "KernelBuilder",
    "LinearCrossEntropyBuilder",
    "LoadError",
    "MPSOpBuilder",
    "MetalOpBuilder",
    "OpBuilder",
    "OptimizerBuilder",
    "SparseAdagradBuilder",
    "SparseAdamBuilder",
    "installed_cuda_version",
    "load_kernels",
]
