"""The builders of our own optimizers."""

from ..rules import TracedRule, adam, layerwise, simple
from .optimizer_builder import OptimizerBuilder, Shape

_FUNCTIONS = "opforge.ops.compat"


class FusedAdamBuilder(OptimizerBuilder):
    NAME = "fused_adam"
    RULE = adam.adam
    SHAPES = (Shape(2),)
    MORE_PREBUILT_SHAPES = (Shape(3),)
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.FusedAdamFunctions"


class CPUAdamBuilder(FusedAdamBuilder):
    NAME = "cpu_adam"
    BACKEND = "cpu"
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.CPUAdamFunctions"


class SparseAdamBuilder(OptimizerBuilder):
    NAME = "sparse_adam"
    RULE = adam.adam
    SHAPES = (Shape(2, rows=True),)
    MORE_PREBUILT_SHAPES = (Shape(2), Shape(2, rows=True, row_state=True))
    FUNCTIONS = f"{_FUNCTIONS}.caffe2.Caffe2Functions"

    def _traced_rule(self, row_state: bool) -> TracedRule | None:
        return adam.row_wise_adam if row_state else super()._traced_rule(row_state)


class FusedLARSBuilder(OptimizerBuilder):
    NAME = "fused_lars"
    RULE = layerwise.lars
    SHAPES = (Shape(1),)


class FusedLambBuilder(OptimizerBuilder):
    NAME = "fused_lamb"
    RULE = layerwise.lamb
    SHAPES = (Shape(2),)
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.FusedLambFunctions"


class FusedLionBuilder(OptimizerBuilder):
    NAME = "fused_lion"
    RULE = simple.lion
    SHAPES = (Shape(1),)
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.FusedLionFunctions"


class CPULionBuilder(FusedLionBuilder):
    NAME = "cpu_lion"
    BACKEND = "cpu"
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.CPULionFunctions"


class FusedAdagradBuilder(OptimizerBuilder):
    NAME = "fused_adagrad"
    RULE = simple.adagrad
    SHAPES = (Shape(1),)


class CPUAdagradBuilder(FusedAdagradBuilder):
    NAME = "cpu_adagrad"
    BACKEND = "cpu"
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.CPUAdagradFunctions"


class FusedSGDBuilder(OptimizerBuilder):
    NAME = "fused_sgd"
    RULE = simple.sgd
    SHAPES = (Shape(0), Shape(1))
