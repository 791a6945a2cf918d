"""A rule with several shapes, of which the largest is not declared."""

from opforge.op_builder import OptimizerBuilder, Rule, Shape
from opforge.ops import FusedOptimizer


class RmsPropInTorch:
    def __init__(self, h, lr, step):
        self.h, self.lr = h, lr

    def update(self, e):
        h, grad = self.h, e.grad
        square = e.state[0] = e.state[0].lerp(grad * grad, h.gain)
        if len(e.state) == 4:
            square = e.state[2] = e.state[2].maximum(square)
            e.state[3] = e.state[3].lerp(grad, h.gain)
            grad = grad - e.state[3]
        direction = grad / (square.sqrt() + h.eps)
        if len(e.state) > 1:
            direction = e.state[1] = h.momentum * e.state[1] + direction
        e.param = e.param - self.lr * direction


class RmsPropBuilder(OptimizerBuilder):
    NAME = "released_rmsprop"
    RULE = Rule("rmsprop.h", "RmsProp", ("gain", "momentum", "eps"), fallback=RmsPropInTorch)
    SHAPES = (Shape(1), Shape(2))


class RmsProp(FusedOptimizer):
    BUILDER = RmsPropBuilder

    def __init__(self, params, lr, alpha, eps, momentum=0.0, centered=False, **shared):
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        super().__init__(params, defaults, **shared)

    def state_names(self, group):
        return ("square", "buffer", "peak", "mean")[: 4 if group["centered"] else 2 if group["momentum"] else 1]

    def hyperparameters(self, group):
        return {"gain": 1 - group["alpha"], "momentum": group["momentum"], "eps": group["eps"]}
