"""Op builders: compile on first `load()`, cache on disk. Imports without torch."""

from .builder import OpBuilder
from .errors import BuildError, CompileError, FallbackWarning, IncompatibleError, LoadError
from .optimizer_builder import OptimizerBuilder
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
from .variants import Rule, Shape

__all__ = [
    "BuildError",
    "CPUAdagradBuilder",
    "CPUAdamBuilder",
    "CPULionBuilder",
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
    "OpBuilder",
    "OptimizerBuilder",
    "Rule",
    "Shape",
    "SparseAdamBuilder",
]
