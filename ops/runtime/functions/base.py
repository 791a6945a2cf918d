"""Updates tensors that the caller owns, with a step count that the caller keeps."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ....op_builder import OptimizerBuilder
from ..hyperparameters import Settings, make_settings, number, to_wide
from ..kernels import Kernels, home_device
from ..launch import Launch
from ..operands import Operands, check_slots, check_tensor, make_variant
from ..plan import Planner, Request
from ..step import run_update

_PLANS_KEPT = 4096


class Functions:
    """What `load()` returns. Each function runs where its tensors are."""

    def __init__(self, builder: OptimizerBuilder, verbose: bool = False) -> None:
        self._rule = builder.RULE
        self._kernels = Kernels(builder, verbose)
        device = home_device(builder)
        wanted = [(device, variant) for variant in builder.plain_variants()]
        self._kernels.require(wanted)
        self.backends = {self._kernels.serving(*pair) for pair in wanted}
        """What served the last call; before the first, what `load()` found."""
        self._planners: OrderedDict[tuple[int, int], Planner] = OrderedDict()
        self._lock = threading.Lock()

    def update(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        states: Sequence[Sequence[Tensor]],
        *,
        lr: float | Tensor,
        step: int,
        weight_decay: float = 0.0,
        **hyperparameters: float,
    ) -> None:
        """Applies the rule in place. `states` has one list for each slot; the keywords are the rule's own."""
        builder = self._kernels.builder
        if len(states) not in {shape.slots for shape in builder.SHAPES + builder.MORE_PREBUILT_SHAPES}:
            raise ValueError(f"the rule {self._rule.name} does not keep {len(states)} lists of state")
        settings = make_settings(self._rule, lr, weight_decay, hyperparameters)
        self._update(params, grads, {f"state {slot}": column for slot, column in enumerate(states)}, settings, step)

    def _update(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        columns: Mapping[str, Sequence[Tensor]],
        settings: Settings,
        step: Any,
        skip: Tensor | None = None,
    ) -> list[Launch]:
        lengths = [len(column) for column in (params, grads, *columns.values())]
        if len(set(lengths)) != 1:
            raise ValueError(f"the tensor lists must have one length, but have {lengths}")
        if any(grad is None for grad in grads):
            raise TypeError("every gradient must be a tensor. Leave out the parameters that have none.")
        states = [{name: column[at] for name, column in columns.items()} for at in range(len(params))]

        def operands(at: int) -> Operands:
            label, param, grad, state = f"parameter {at}", params[at], grads[at], states[at]
            check_tensor(label, param)
            check_tensor(f"the gradient of {label}", grad, param.shape, param.device, written=False)
            check_slots(label, param, state)
            dtypes = (param.dtype, grad.dtype, next(iter(state.values()), param).dtype)
            return Operands(at, 0, make_variant(dtypes, len(state)), param, grad, state)

        request = Request(list(params), list(grads), states, (len(params), *columns), operands)
        return self._run(request, self._planner_for(params), settings, step, skip)

    @torch.no_grad()
    def _run(
        self, request: Request, planner: Planner, settings: Settings, step: Any, skip: Tensor | None = None
    ) -> list[Launch]:
        count = number("step", step, low=1, below=2**31)
        if count != int(count):
            raise ValueError(f"step must be a whole number, but got {step!r}")
        launches = planner.launches(request)
        controls = {}
        for launch in launches:
            launch.configure([settings], int(count))
            if skip is not None and skip.numel() and launch.device not in controls:
                flag = to_wide(skip.reshape(-1)[0], launch.device)
                controls[launch.device] = torch.stack([torch.ones_like(flag), flag])
        request.finish_checks()
        torch.autograd.graph.increment_version([tensor for state in request.states for tensor in state.values()])
        run_update(request, launches, controls)
        self.backends = {launch.backend for launch in launches} or self.backends
        return launches

    def _planner_for(self, params: Sequence[Tensor]) -> Planner:
        # Callers take turns with many lists. The key only picks a plan, which then checks everything.
        has_address = params and isinstance(params[0], Tensor) and params[0].layout == torch.strided
        key = (len(params), params[0].data_ptr() if has_address else 0)
        with self._lock:
            planner = self._planners.pop(key, None) or Planner(self._kernels)
            if key[1]:
                self._planners[key] = planner
            if len(self._planners) > _PLANS_KEPT:
                self._planners.popitem(last=False)
        return planner
