"""examples/custom_optimizer, as it was released."""

from opforge.op_builder import OptimizerBuilder, Rule, Shape
from opforge.ops import FusedOptimizer


class AdaBeliefInTorch:
    """The fallback: adabelief.h again, for machines that cannot build it."""

    def __init__(self, h, lr, step):
        self.h = h
        self.decay = 1 - lr * h.weight_decay
        self.step_size = lr / (1 - (1 - h.gain1) ** step)
        self.root_scale = (1 - (1 - h.gain2) ** step).rsqrt()

    def update(self, e):
        h = self.h
        e.state[0] = e.state[0].lerp(e.grad, h.gain1)
        e.state[1] = e.state[1].lerp((e.grad - e.state[0]).square(), h.gain2) + h.eps
        e.param = e.param * self.decay - self.step_size * e.state[0] / (e.state[1].sqrt() * self.root_scale + h.eps)


class AdaBeliefBuilder(OptimizerBuilder):
    NAME = "adabelief"
    RULE = Rule("adabelief.h", "AdaBelief", ("gain1", "gain2", "eps"), fallback=AdaBeliefInTorch)
    SHAPES = (Shape(slots=2),)


class AdaBelief(FusedOptimizer):
    """Zhuang et al., "AdaBelief Optimizer" (2020), with decoupled weight decay."""

    BUILDER = AdaBeliefBuilder

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-16, weight_decay=0.0, **shared):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}, **shared)

    def state_names(self, group):
        return ("exp_avg", "exp_avg_var")

    def hyperparameters(self, group):
        (beta1, beta2), eps = group["betas"], group["eps"]
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1 and eps >= 0):
            raise ValueError(f"betas must be in [0, 1) and eps at least 0, but got {group['betas']} and {eps}")
        return {"gain1": 1 - beta1, "gain2": 1 - beta2, "eps": eps}
