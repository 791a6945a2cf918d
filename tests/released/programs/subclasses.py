"""Classes that bring their own names and hyperparameters to the built-in Adam rule."""

from opforge.op_builder import FusedAdamBuilder
from opforge.ops import AdamW, FusedOptimizer


class RenamedAdam(FusedOptimizer):
    """Decays the weights after the update, yet keeps eps where torch has it: no built-in class does that."""

    BUILDER = FusedAdamBuilder

    def __init__(self, params, lr, windows, floor, weight_decay, peaks=False, **shared):
        defaults = {"lr": lr, "windows": windows, "floor": floor, "weight_decay": weight_decay, "peaks": peaks}
        super().__init__(params, defaults, **shared)

    def state_names(self, group):
        return ("mean", "square", "peak") if group["peaks"] else ("mean", "square")

    def hyperparameters(self, group):
        gains = {"gain1": 1 / group["windows"][0], "gain2": 1 / group["windows"][1]}
        return {**gains, "eps": group["floor"], "bias_correction": 1, "corrects_eps": 0, "decay_mode": 2}


class UncorrectedAdamW(AdamW):
    def hyperparameters(self, group):
        values = dict(super().hyperparameters(group))
        return values | {"eps": 3 * values["eps"], "gain1": values["gain1"] / 2, "bias_correction": 0}
