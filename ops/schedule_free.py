"""The optimizers that need no schedule of their learning rate."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import torch_private
from ..op_builder import FusedScheduleFreeBuilder
from ..rules.builtin.averaging import schedule_free_radam
from .drivers.base import Task
from .engine.phases import Phase, Work
from .optimizer import FusedOptimizer
from .options.family import Family, StateEntry, highest_count
from .options.hyperparameters import not_negative, pair, switches
from .options.owner import params_of
from .options.table import SharedOptions
from .options.values import Group, number, switch
from .state import masters
from .state.parameter import Parameter
from .tensors import sharding
from .tensors.checks import check_tensor
from .tensors.memory import real_view

_COUNTS_OF_THE_PACKAGE = ("k", "weight_sum", "lr_max", "scheduled_lr")
"""The schedulefree package keeps these in each group, on the host. A step that the device skips must not move ours, so
they are state here, and only a saved group has their values."""


class ScheduleFreeFamily(Family):
    def complete_group(self, group: Group) -> None:
        group["train_mode"] = self.host.param_groups[0]["train_mode"]

    def check_step(self) -> None:
        if not all(group["train_mode"] for group in self.host.param_groups):
            raise RuntimeError(
                f"{self.name} is in eval mode, where the model holds the averaged weights. "
                "Call optimizer.train() before the forward pass, and optimizer.eval() before evaluating or saving."
            )


class ScheduleFree(FusedOptimizer):
    """The base of the optimizers whose model holds one point while it trains, and another while it is evaluated."""

    FAMILY = ScheduleFreeFamily

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        if pair("betas", group["betas"])[0] == 0:
            raise ValueError("betas[0] must be above 0, or the average could not be found from y and z. Use 0.9.")
        switch("train_mode", group["train_mode"])
        return {}

    def train(self) -> None:
        """Gives the model the point y at which gradients are taken."""
        self._enter_mode(True)

    def eval(self) -> None:
        """Gives the model the average x."""
        self._enter_mode(False)

    @torch.no_grad()
    def _enter_mode(self, train_mode: bool) -> None:
        stepper, store = self._stepper, self._stepper.store
        with stepper.between_steps():
            groups = [group for group in self.param_groups if group["train_mode"] != train_mode]
            if not groups:
                return
            action = "train()" if train_mode else "eval()"
            store.require_own_weights(action)
            store.require_models_weights(f"schedule-free's {action}")
            torch_private.reshard_fsdp2_owners(params_of(groups))
            stepper.require_closed_step(action)
            tasks = deque(task for parameter in store.parameters() for task in self._moves(parameter, train_mode))
            if not train_mode:  # train() must undo eval() even where two parameters share memory.
                tasks.reverse()
            tasks += [*(partial(group.update, train_mode=train_mode) for group in groups), torch.clear_autocast_cache]
            stepper.engine.runner.run([Phase(Work.UPDATE, tasks)])

    def _moves(self, parameter: Parameter, train_mode: bool) -> Iterable[Task]:
        store, state = self._stepper.store, self.state.get(parameter.tensor, {})
        has_moved = state.get("z") is not None and parameter.tensor not in store.records.placeholders
        if not has_moved or parameter.options["train_mode"] == train_mode:
            return ()
        param, z = (real_view(sharding.local(each)) for each in (parameter.tensor, state["z"]))
        check_tensor(parameter.label, param)
        check_tensor(f"z of {parameter.label}", z, param.shape, param.device)
        store.masters.settle(parameter, state)
        kept = sharding.local(state[parameter.master_key]) if parameter.master_key else None
        beta1 = float(parameter.options["betas"][0])
        share = 1 - beta1 if train_mode else 1 - 1 / beta1
        return masters.moving(param, kept, parameter.layout.storage.rounding, z, share)


class _PackagesFamily(ScheduleFreeFamily):
    def complete_group(self, group: Group) -> None:
        super().complete_group(group)
        group |= dict.fromkeys(_COUNTS_OF_THE_PACKAGE, 0)

    def translate_loaded(self, live: Group, saved: Group, entries: list[StateEntry]) -> None:
        count, total, highest, _ = (saved.pop(name, 0) for name in _COUNTS_OF_THE_PACKAGE)
        # The package carries our counts along unread, so they may be stale.
        are_ours = count == highest_count(entries)
        for entry in entries:
            if "z" in entry and count and not (are_ours and "step" in entry):
                newest = _weight(live | saved, count, highest)
                entry |= {"step": count, "lr_max": float(highest), "points_averaged": float(newest and total / newest)}

    def translate_saved(self, saved: Group, entries: list[StateEntry]) -> None:
        entries = [entry for entry in entries if "points_averaged" in entry]
        latest: dict[str, Any] = max(entries, key=lambda entry: float(entry["step"]), default={})
        count, points, highest = (float(latest.get(name, 0)) for name in ("step", "points_averaged", "lr_max"))
        counts = int(count), points and points * _weight(saved, count, highest), highest, highest
        saved |= zip(_COUNTS_OF_THE_PACKAGE, counts, strict=True)


class _WithSchedulefreesKeys(ScheduleFree):
    FAMILY = _PackagesFamily

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        values = {**super().hyperparameters(group), **not_negative(group, "eps", "weight_decay", "weight_lr_power")}
        return values | {"r": number("r", group["r"], low=-math.inf)}


class AdamWScheduleFree(_WithSchedulefreesKeys):
    """AdamW that needs no schedule, under the signature of the schedulefree package.

    It steps a sequence z, keeps its average x, and takes gradients at y between them::

        z -= lr * (g / (sqrt(v/c2) + eps) + wd*y);  x += c*(z - x);  y = b1*x + (1-b1)*z

    Step t enters the average with the weight t^r * (the highest lr so far)^weight_lr_power. The model holds y after
    `train()`, which a step needs, and x after `eval()`, which is what to evaluate and to ship. It starts in eval mode.

    Args:
        betas: where y lies, above 0; and how slowly v forgets.
        warmup_steps: over this many steps lr grows evenly from 0.
        shared: see FusedOptimizer. `foreach` has no effect.

    Example::

        optimizer = AdamWScheduleFree(model.parameters(), lr=2.5e-3, warmup_steps=1000)
        optimizer.train()  # and optimizer.eval() beside each model.eval()

    Defazio et al., "The Road Less Scheduled" (2024).
    """

    BUILDER = FusedScheduleFreeBuilder

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "r": r}
        defaults |= {"warmup_steps": warmup_steps, "weight_lr_power": weight_lr_power, "foreach": foreach}
        super().__init__(params, defaults | {"train_mode": False}, **shared)

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        return {**super().hyperparameters(group), **not_negative(group, "warmup_steps")}


class RAdamScheduleFree(_WithSchedulefreesKeys):
    """AdamWScheduleFree that needs no warm-up either, under the signature of the schedulefree package.

    RAdam's rectification scales lr. With n the number of gradients of which v is in effect a mean, and N its limit::

        rate = lr * sqrt((n-4)*(n-2)*N / ((N-4)*(N-2)*n))

    While n is at most 4, a step is SGD's, or none.

    Args:
        silent_sgd_phase: those first steps only update v.
        shared: see FusedOptimizer. `foreach` has no effect.

    Example::

        optimizer = RAdamScheduleFree(model.parameters(), lr=2.5e-3)
        optimizer.train()  # and optimizer.eval() beside each model.eval()

    Defazio et al., "The Road Less Scheduled" (2024); Liu et al., "On the Variance of the Adaptive Learning Rate and
    Beyond" (2020).
    """

    RULE = schedule_free_radam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        silent_sgd_phase: bool = True,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "r": r}
        defaults |= {"silent_sgd_phase": silent_sgd_phase, "weight_lr_power": weight_lr_power, "foreach": foreach}
        super().__init__(params, defaults | {"train_mode": False}, **shared)

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        return {**super().hyperparameters(group), **switches(group, "silent_sgd_phase")}


def _weight(group: Group, step: float, highest_lr: float) -> float:
    return float(step ** float(group["r"]) * float(highest_lr) ** float(group["weight_lr_power"]))
