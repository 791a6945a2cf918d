"""Adagrad."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..op_builder import CPUAdagradBuilder, FusedAdagradBuilder
from ..rules.formats import LOW_KEY
from .groups import Group
from .optimizer import FusedOptimizer
from .options import SharedOptions
from .runtime.settings import number
from .state import Parameter


class _AdagradBase(FusedOptimizer):
    def state_names(self, group: Group) -> tuple[str, ...]:
        return ("sum",)

    def hyperparameters(self, group: Group) -> Mapping[str, float]:
        number("initial_accumulator_value", group.get("initial_accumulator_value", 0))
        return {"lr_decay": number("lr_decay", group.get("lr_decay", 0)), "eps": number("eps", group["eps"])}

    def _first_value(self, parameter: Parameter, name: str) -> Any:
        return float(self.param_groups[parameter.group].get("initial_accumulator_value", 0))

    def _translate_checkpoint(self, live: Group, saved: Group, entries: list[dict[str, Any]]) -> None:
        for entry in entries:
            if entry.keys() == {"step", "exp_avg_sq"}:  # DeepSpeed's name for the sum
                entry["sum"] = entry.pop("exp_avg_sq")


class FusedAdagrad(_AdagradBase):
    """torch.optim.Adagrad for dense gradients, fused. `foreach` and `fused` are as in Adam::

        g += wd*p;  sum += g^2;  p -= lr / (1 + (t-1)*lr_decay) * g / (sqrt(sum) + eps)

    Duchi, Hazan and Singer, "Adaptive Subgradient Methods" (2011).
    """

    BUILDER = FusedAdagradBuilder

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults: Group = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        defaults |= {"initial_accumulator_value": initial_accumulator_value}
        super().__init__(
            params,
            defaults | {"foreach": foreach, "differentiable": differentiable, "fused": fused},
            **shared,
        )

    def share_memory(self) -> None:
        """Creates the sums and moves them to shared memory, so that several processes can train with them."""
        for parameter in self._parameters(self.param_groups):
            if parameter.tensor.is_floating_point():
                state = self.state[parameter.tensor]
                self._complete_state(parameter, state)
                for key in parameter.expected.keys() - {"master", LOW_KEY}:
                    state[key].share_memory_()


class DeepSpeedCPUAdagrad(_AdagradBase):
    """FusedAdagrad with the signature of DeepSpeed's CPU Adagrad."""

    BUILDER = CPUAdagradBuilder

    def __init__(
        self,
        model_params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
        **shared: Unpack[SharedOptions],
    ) -> None:
        if amsgrad:
            raise ValueError("Adagrad's sum never falls, so it has no AMSGrad form. Drop amsgrad=True.")
        defaults: Group = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        super().__init__(model_params, defaults | {"fp32_optimizer_states": fp32_optimizer_states}, **shared)
