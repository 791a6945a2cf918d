"""Rules that need norms: one with a slot and hyperparameters, and one with neither."""

import torch

from opforge.op_builder import OptimizerBuilder, Rule, Shape
from opforge.ops import FusedOptimizer


class TrustedInTorch:
    def __init__(self, h, lr, step):
        self.h, self.lr, self.ratio = h, lr, torch.ones_like(step)

    def advance(self, e):
        e.state[0] = e.state[0].lerp(e.grad, self.h.gain)

    def measure(self, e):
        return e.param, e.state[0]

    def adapt(self, param_norm, average_norm):
        self.ratio = (param_norm / average_norm).clamp(max=self.h.limit)

    def update(self, e):
        e.param = e.param - self.lr * (self.ratio * e.state[0] + self.h.weight_decay * e.param)


class TrustedBuilder(OptimizerBuilder):
    NAME = "trusted"
    RULE = Rule("trusted.h", "Trusted", ("gain", "limit"), TrustedInTorch, needs_norms=True)
    SHAPES = (Shape(1),)


class Trusted(FusedOptimizer):
    BUILDER = TrustedBuilder

    def __init__(self, params, lr, beta, limit, weight_decay, **shared):
        super().__init__(params, {"lr": lr, "beta": beta, "limit": limit, "weight_decay": weight_decay}, **shared)

    def state_names(self, group):
        return ("average",)

    def hyperparameters(self, group):
        return {"gain": 1 - group["beta"], "limit": group["limit"]}


class NormalizedInTorch:
    def __init__(self, h, lr, step):
        self.lr, self.ratio = lr, torch.ones_like(step)

    def advance(self, e):
        pass

    def measure(self, e):
        return e.grad, e.param

    def adapt(self, grad_norm, param_norm):
        self.ratio = (1 + param_norm) / (1 + grad_norm)

    def update(self, e):
        e.param = e.param - self.lr * self.ratio * e.grad


class NormalizedBuilder(OptimizerBuilder):
    NAME = "normalized"
    RULE = Rule(header="normalized.h", name="Normalized", fallback=f"{__name__}:NormalizedInTorch", needs_norms=True)
    SHAPES = (Shape(0),)


class Normalized(FusedOptimizer):
    BUILDER = NormalizedBuilder

    def __init__(self, params, lr, **shared):
        super().__init__(params, {"lr": lr}, **shared)

    def state_names(self, group):
        return ()

    def hyperparameters(self, group):
        return {}
