"""A rule without a fallback."""

from opforge.op_builder import OptimizerBuilder, Rule, Shape
from opforge.ops import FusedOptimizer


class ShrinkingBuilder(OptimizerBuilder):
    NAME = "shrinking"
    RULE = Rule("shrinking.h", "Shrinking", ("bound",))
    SHAPES = (Shape(slots=0),)


class Shrinking(FusedOptimizer):
    BUILDER = ShrinkingBuilder

    def __init__(self, params, lr, bound, weight_decay, **shared):
        super().__init__(params, {"lr": lr, "bound": bound, "weight_decay": weight_decay}, **shared)

    def state_names(self, group):
        return ()

    def hyperparameters(self, group):
        return {"bound": group["bound"]}
