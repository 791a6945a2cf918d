"""Op builders: compile on first `load()`, cache on disk. Imports without torch."""

from .builder import OpBuilder
from .cpp_rule import Rule
from .errors import BuildError, CompileError, FallbackWarning, IncompatibleError, LoadError
from .extension.builders import CPUOpBuilder, CUDAOpBuilder
from .kernels import CPUKernelBuilder, CUDAKernelBuilder
from .metal import MetalOpBuilder, MPSOpBuilder
from .optimizer_builder import OptimizerBuilder, Shape
from .optimizers import (
    CPUAdagradBuilder,
    CPUAdamBuilder,
    CPULionBuilder,
    FusedAdagradBuilder,
    FusedAdamBuilder,
    FusedLambBuilder,
    FusedLARSBuilder,
    FusedLionBuilder,
    FusedSGDBuilder,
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
    "FusedAdagradBuilder",
    "FusedAdamBuilder",
    "FusedLARSBuilder",
    "FusedLambBuilder",
    "FusedLionBuilder",
    "FusedSGDBuilder",
    "IncompatibleError",
    "LoadError",
    "MPSOpBuilder",
    "MetalOpBuilder",
    "OpBuilder",
    "OptimizerBuilder",
    "Rule",
    "Shape",
    "SparseAdamBuilder",
]
