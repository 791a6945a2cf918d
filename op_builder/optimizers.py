"""The builders of our own optimizers."""

from .optimizer_builder import OptimizerBuilder
from .sources import CSRC
from .variants import Rule, Shape

_FUNCTIONS = "opforge.ops.runtime.functions"


def _rule(name: str, *hyperparameters: str, needs_norms: bool = False) -> Rule:
    header = CSRC / "rules" / f"{name.lower()}.h"
    return Rule(header, name, hyperparameters, f"opforge.ops.runtime.fallback.rules:{name}", needs_norms)


class FusedAdamBuilder(OptimizerBuilder):
    NAME = "fused_adam"
    RULE = _rule("Adam", "gain1", "gain2", "eps", "bias_correction", "corrects_eps", "decay_mode")
    SHAPES = (Shape(2),)
    MORE_PREBUILT_SHAPES = (Shape(3),)
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.FusedAdamFunctions"


class CPUAdamBuilder(FusedAdamBuilder):
    NAME = "cpu_adam"
    BACKEND = "cpu"
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.CPUAdamFunctions"


class SparseAdamBuilder(OptimizerBuilder):
    NAME = "sparse_adam"
    RULE = FusedAdamBuilder.RULE
    SHAPES = (Shape(2, rows=True),)
    MORE_PREBUILT_SHAPES = (Shape(2), Shape(2, rows=True, row_state=True))
    FUNCTIONS = f"{_FUNCTIONS}.caffe2.Caffe2Functions"


class FusedLARSBuilder(OptimizerBuilder):
    NAME = "fused_lars"
    RULE = _rule("Lars", "momentum", "lars_coeff", "eps", "adapts", needs_norms=True)
    SHAPES = (Shape(1),)


class FusedLambBuilder(OptimizerBuilder):
    NAME = "fused_lamb"
    RULE = _rule(
        "Lamb",
        *("gain1", "gain2", "eps", "eps_inside_sqrt", "bias_correction", "min_coeff", "max_coeff", "apex"),
        needs_norms=True,
    )
    SHAPES = (Shape(2),)
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.FusedLambFunctions"


class FusedLionBuilder(OptimizerBuilder):
    NAME = "fused_lion"
    RULE = _rule("Lion", "gain1", "gain2")
    SHAPES = (Shape(1),)
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.FusedLionFunctions"


class CPULionBuilder(FusedLionBuilder):
    NAME = "cpu_lion"
    BACKEND = "cpu"
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.CPULionFunctions"


class FusedAdagradBuilder(OptimizerBuilder):
    NAME = "fused_adagrad"
    RULE = _rule("Adagrad", "lr_decay", "eps")
    SHAPES = (Shape(1),)


class CPUAdagradBuilder(FusedAdagradBuilder):
    NAME = "cpu_adagrad"
    BACKEND = "cpu"
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.CPUAdagradFunctions"


class FusedSGDBuilder(OptimizerBuilder):
    NAME = "fused_sgd"
    RULE = _rule("Sgd", "momentum", "dampening", "nesterov")
    SHAPES = (Shape(0), Shape(1))
