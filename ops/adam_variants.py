"""Adan, ADOPT and StableAdamW. In their equations c1, c2 and c3 are 1 - beta^t."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..rules.builtin.adam_variants import adan, adopt, stable_adamw
from .optimizer import FusedOptimizer
from .options.family import Family, StateEntry, highest_count
from .options.hyperparameters import pair, switches
from .options.table import ExtraOptions, SharedOptions
from .options.values import Group, number, switch


class _AdanFamily(Family):
    def translate_saved(self, saved: Group, entries: list[StateEntry]) -> None:
        """timm counts steps in the group, and would begin its corrections for bias anew."""
        saved["step"] = highest_count(entries)

    def translate_loaded(self, live: Group, saved: Group, entries: list[StateEntry]) -> None:
        """timm carries our counts along unread, so they are stale if it has taken a step."""
        if saved.get("step", 0) > highest_count(entries):
            for entry in filter(None, entries):
                entry["step"] = saved["step"]


class Adan(FusedOptimizer):
    """timm's Adan, fused: Nesterov's momentum from the change D of the gradient since the last step.

    With m, n and v the moving averages of g, D and (g + b2*D)^2::

        p = (p - lr * (m/c1 + b2*n/c2) / (sqrt(v/c3) + eps)) / (1 + lr*wd)

    Args:
        no_prox: multiplies p by 1 - lr*wd before the update, in place of the division.
        caution: drops the elements of m whose sign differs from the gradient's.
        shared: see FusedOptimizer. `foreach` has no effect.

    Example::

        optimizer = Adan(model.parameters(), lr=1e-3, weight_decay=0.02)

    Xie et al., "Adan: Adaptive Nesterov Momentum Algorithm for Faster Optimizing Deep Models" (2022).
    """

    RULE = adan
    FAMILY = _AdanFamily

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        no_prox: bool = False,
        caution: bool = False,
        foreach: bool | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"no_prox": no_prox, "caution": caution, "foreach": foreach}, **shared)

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        return switches(group, "no_prox")


class ADOPT(FusedOptimizer):
    """timm's Adopt, fused: Adam that divides by the last step's v, and does so before the momentum.

    The first step only sets v = g^2. Then::

        m = b1*m + (1-b1) * clamp(g / max(sqrt(v), eps), +-(t-1)^clip_exp);  p -= lr*m;  v = b2*v + (1-b2)*g^2

    Args:
        clip_exp: None for no clamp.
        weight_decay: adds wd*p to g, or with `decoupled` multiplies p by 1 - lr*wd.
        corrected_weight_decay: scales decoupled decay by lr over the constructor's lr.
        caution: drops the elements of m whose sign differs from the gradient's.
        shared: see FusedOptimizer. `foreach` and `capturable` have no effect.

    Example::

        optimizer = ADOPT(model.parameters(), lr=1e-3, weight_decay=0.01, decoupled=True)

    Taniguchi et al., "ADOPT: Modified Adam Can Converge with Any beta2 with the Optimal Rate" (2024).
    """

    RULE = adopt

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.9999),
        eps: float = 1e-6,
        clip_exp: float | None = 0.333,
        weight_decay: float = 0.0,
        decoupled: bool = False,
        corrected_weight_decay: bool = False,
        *,
        caution: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Unpack[ExtraOptions],
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "clip_exp": clip_exp, "weight_decay": weight_decay}
        defaults |= {"decoupled": decoupled, "corrected_weight_decay": corrected_weight_decay, "caution": caution}
        defaults |= {"max_lr_snapshot": number("lr", lr), "foreach": foreach}
        defaults |= {"capturable": capturable, "differentiable": differentiable}
        super().__init__(params, defaults, maximize=maximize, **shared)

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        is_corrected = switch("corrected_weight_decay", group["corrected_weight_decay"])
        return switches(group, "decoupled") | {
            "clip_exp": -1.0 if group["clip_exp"] is None else number("clip_exp", group["clip_exp"]),
            "highest_lr": number("max_lr_snapshot", group["max_lr_snapshot"]) if is_corrected else 0.0,
        }


class _StableAdamWFamily(Family):
    def complete_group(self, group: Group) -> None:
        group["betas"] = tuple(map(group.pop, ("beta1", "beta2"), pair("betas", group["betas"])))
        group["max_lr"] = self.host.defaults["max_lr"] if group["max_lr"] is None else group["max_lr"]
        if switch("kahan_sum", group.pop("kahan_sum", None) or False):
            group["master_bits"] = group.get("master_bits") or 32


class StableAdamW(FusedOptimizer):
    """optimi's StableAdamW, fused: AdamW that slows a tensor whose gradients have outgrown v.

    With m and v corrected for their bias::

        rate = lr / max(1, sqrt(mean(g^2 / max(v, eps^2))));  p = p*(1 - rate*wd) - rate * m / (sqrt(v) + eps)

    Args:
        decouple_lr: divides weight_decay by `max_lr`, which by default is the constructor's lr.
        kahan_sum: True is `master_bits=32`. Without it, stochastic rounding keeps the small updates.
        gradient_release: must be False. Use `step_in_backward`.
        shared: see FusedOptimizer. `foreach` and `triton` have no effect.

    Example::

        optimizer = StableAdamW(model.parameters(), lr=1e-3)

    Wortsman et al., "Stable and low-precision training for large-scale vision-language models" (2023).
    """

    RULE = stable_adamw
    FAMILY = _StableAdamWFamily

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        gradient_release: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        if switch("gradient_release", gradient_release):
            raise ValueError("there is no gradient_release. Pass step_in_backward=True in its place.")
        if kahan_sum is not None and switch("kahan_sum", kahan_sum):
            shared.setdefault("master_bits", 32)
        defaults: Group = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "eps": eps}
        defaults |= {"decouple_lr": decouple_lr, "max_lr": number("max_lr", lr if max_lr is None else max_lr)}
        super().__init__(params, defaults, **shared)

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        """optimi's groups hold the betas apart, so a program may set them under those keys."""
        beta1, beta2 = pair("betas", group["betas"])
        highest = number("max_lr", group["max_lr"], low=1e-30) if switch("decouple_lr", group["decouple_lr"]) else 1
        return {
            "betas": (group.get("beta1", beta1), group.get("beta2", beta2)),
            "weight_decay": number("weight_decay", group["weight_decay"]) / highest,
        }
