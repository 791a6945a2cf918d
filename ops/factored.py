"""CAME and transformers' Adafactor. Like their packages, they keep fp32 state for 16-bit weights."""

import math
from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..rules.builtin.factored import came, transformers_adafactor
from .optimizer import FusedOptimizer
from .options.family import Family
from .options.hyperparameters import switches
from .options.table import SharedOptions
from .options.values import Group, number, number_or_infinity

_LEAST_THRESHOLD = 1e-30


class CAME(FusedOptimizer):
    """came_pytorch's CAME, fused: Adafactor with momentum, slowed where the updates stray from that momentum.

    With F(x) the moving averages of a matrix's row and column means of x, multiplied out::

        u = g / sqrt(F(g^2 + eps1));  u /= max(1, rms(u) / clip_threshold);  m = b1*m + (1-b1)*u
        p = p*(1 - lr*wd) - lr * m / sqrt(F((u - m)^2 + eps2))

    A matrix is the last two dimensions. A vector keeps a whole average of g^2, and steps by lr*m.

    Args:
        betas: how slowly m and the two averages forget.
        shared: see FusedOptimizer.

    Example::

        optimizer = CAME(model.parameters(), lr=2e-4, weight_decay=0.01)

    Luo et al., "CAME: Confidence-guided Adaptive Memory Efficient Optimization" (2023).
    """

    RULE = came

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults: Group = {"lr": lr, "eps": eps, "clip_threshold": clip_threshold, "betas": betas}
        super().__init__(params, defaults | {"weight_decay": weight_decay, "fp32_optimizer_states": True}, **shared)

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        return {"clip_threshold": number_or_infinity("clip_threshold", group["clip_threshold"], _LEAST_THRESHOLD)}


class _TransformersAdafactorFamily(Family):
    def complete_group(self, group: Group) -> None:
        if group["lr"] is None and not group["relative_step"]:
            raise ValueError("with relative_step=False there is no rate but lr. Pass one, or give one to each group.")
        group["lr"] = 0.0 if group["lr"] is None else group["lr"]


class TransformersAdafactor(FusedOptimizer):
    """transformers.Adafactor, fused. Its steps differ from those of torch's class, which is `Adafactor` here.

    With F as in CAME, of gain t^decay_rate::

        u = g / sqrt(F(g^2 + eps1));  u /= max(1, rms(u) / clip_threshold);  p = p*(1 - rate*wd) - rate*u

    Args:
        lr: the rate. It must be None with `relative_step`, and the groups then hold 0.
        beta1: if it is given, p steps by a moving average of rate*u.
        scale_parameter: multiplies the rate by max(rms(p), eps2).
        relative_step: the rate is min(0.01, 1/sqrt(t)).
        warmup_init: 1e-6*t takes the place of that 0.01.
        shared: see FusedOptimizer.

    Example::

        optimizer = TransformersAdafactor(model.parameters(), lr=1e-3, scale_parameter=False, relative_step=False)

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost" (2018).
    """

    RULE = transformers_adafactor
    FAMILY = _TransformersAdafactorFamily

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        if lr is not None and relative_step:
            raise ValueError("relative_step=True chooses the rate itself. Pass relative_step=False to use your lr.")
        defaults: Group = {"lr": lr, "eps": eps, "clip_threshold": clip_threshold}
        defaults |= {"decay_rate": decay_rate, "beta1": beta1, "weight_decay": weight_decay}
        defaults |= {"scale_parameter": scale_parameter, "relative_step": relative_step, "warmup_init": warmup_init}
        super().__init__(params, defaults | {"fp32_optimizer_states": True}, **shared)

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        values = switches(group, "scale_parameter", "relative_step", "warmup_init")
        if values["warmup_init"] and not values["relative_step"]:
            raise ValueError("warmup_init=True is a part of relative_step=True. Pass both, or neither.")
        return values | {
            "clip_threshold": number_or_infinity("clip_threshold", group["clip_threshold"], _LEAST_THRESHOLD),
            "decay_rate": number("decay_rate", group["decay_rate"], low=-math.inf, high=0),
            "has_momentum": group["beta1"] is not None,
            "beta1": number("beta1", group["beta1"] or 0.0, below=1),
        }

    @staticmethod
    def _get_lr(group: Group, state: Mapping[str, Any]) -> float:
        """transformers' AdafactorSchedule calls this method to log the last step's rate. It waits for the device."""
        step, rate = max(1.0, float(state["step"])), group["lr"]
        if group["relative_step"]:
            rate = min(1e-6 * step if group["warmup_init"] else 1e-2, step**-0.5)
        return float(rate * (max(group["eps"][1], float(state["RMS"])) if group["scale_parameter"] else 1))
