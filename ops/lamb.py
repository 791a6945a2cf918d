"""LAMB."""

from collections.abc import Mapping, Sequence
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..op_builder import FusedLambBuilder
from .groups import Group
from .optimizer import FusedOptimizer
from .options import GroupOptions
from .runtime import hyperparameters
from .runtime.hyperparameters import switch
from .runtime.launch import Launch
from .runtime.plan import Request


class FusedLamb(FusedOptimizer):
    """Adam with a trust ratio r = |p| / |u| for each tensor, or 1 if either norm is 0::

        "deepspeed"   u = m/(sqrt(v) + eps) + wd*p;  r is clamped;  p -= lr * (sqrt(c2)/c1) * r * u
        "apex"        u = (m/c1)/(sqrt(v/c2) + eps) + wd*p;  r = 1 where wd = 0;  p -= lr * r * u

    `min_coeff`, `max_coeff` and `eps_inside_sqrt` belong to the first variant.

    You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes" (2019).
    """

    BUILDER = FusedLambBuilder
    _PICKLED = (*FusedOptimizer._PICKLED, "_ratios", "_had_grad")
    _ratios: Sequence[tuple[list[int], Tensor]] = ()
    _had_grad: Sequence[bool] = ()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        *,
        variant: str = "deepspeed",
        amsgrad: bool = False,
        set_grad_none: bool = True,
        **shared: Unpack[GroupOptions],
    ) -> None:
        if switch("amsgrad", amsgrad):
            raise ValueError("LAMB has no AMSGrad form, here or in apex. Drop amsgrad=True.")
        self.set_grad_none = switch("set_grad_none", set_grad_none)
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "variant": variant,
        }
        defaults |= {"eps_inside_sqrt": eps_inside_sqrt, "weight_decay": weight_decay}
        defaults |= {"max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(params, defaults, max_grad_norm=max_grad_norm, **shared)

    def state_names(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")

    def hyperparameters(self, group: Group) -> Mapping[str, float]:
        variant = group["variant"].lower() if isinstance(group["variant"], str) else None
        if variant not in ("deepspeed", "apex"):
            raise ValueError(f"variant must be 'deepspeed' or 'apex', but got {group['variant']!r}")
        apex = variant == "apex"
        if apex and group["eps_inside_sqrt"]:
            raise ValueError("apex's LAMB has eps outside the root. Drop eps_inside_sqrt, or use variant='deepspeed'.")
        keys = ("betas", "eps", "eps_inside_sqrt", "bias_correction", "min_coeff", "max_coeff")
        return hyperparameters.lamb(**{key: group[key] for key in keys}, apex=apex)

    def get_lamb_coeffs(self) -> list[float]:
        """The last step's ratios, for the parameters that had a gradient. Syncs with the device."""
        pairs = (pair for positions, ratios in self._ratios for pair in zip(positions, ratios.tolist(), strict=True))
        return [ratio for position, ratio in sorted(pairs) if self._had_grad[position]]

    def _after_step(self, request: Request, launches: Sequence[Launch]) -> None:
        self._ratios = [(launch.positions, launch.ratios()) for launch in launches]
        self._had_grad = [grad is not None for grad in request.grads]
