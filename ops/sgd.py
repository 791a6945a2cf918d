"""SGD."""

import math
from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..op_builder import FusedSGDBuilder
from ..rules.formats import LOW_KEY
from .checkpoint import count_unnumbered
from .encoding import coded_slots
from .groups import Group
from .optimizer import FusedOptimizer
from .options import SharedOptions
from .runtime.settings import number, switch
from .state import Parameter


class FusedSGD(FusedOptimizer):
    """torch.optim.SGD for dense gradients, fused. `foreach` and `fused` are as in Adam::

        g += wd*p;  buf = momentum*buf + (1 - dampening)*g, or g at first
        p -= lr * (g + momentum*buf if nesterov else buf)

    Sutskever et al., "On the importance of initialization and momentum in deep learning" (2013).
    """

    BUILDER = FusedSGDBuilder

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov=True needs a positive momentum and no dampening")
        defaults: Group = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        defaults |= {
            "nesterov": nesterov,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, **shared)

    def state_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def hyperparameters(self, group: Group) -> Mapping[str, float]:
        return {
            "momentum": number("momentum", group["momentum"]),
            "dampening": number("dampening", group["dampening"], low=-math.inf),
            "nesterov": switch("nesterov", group["nesterov"]),
        }

    def _complete_state(self, parameter: Parameter, state: dict[str, Any]) -> None:
        if parameter.layout.state_names and state.get("momentum_buffer") is None and not coded_slots(state):
            state.pop("step", None)  # momentum was turned on late, and its buffer starts undamped at step 1
        super()._complete_state(parameter, state)

    def _translate_checkpoint(self, live: Group, saved: Group, entries: list[dict[str, Any]]) -> None:
        for entry in entries:
            if saved.get("momentum") and entry.keys() - {"master", LOW_KEY} == {"step"}:
                del entry["step"]
        count_unnumbered(entries)
