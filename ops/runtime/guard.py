"""Unscales, clips and skips, on the device: the result is two numbers that every kernel reads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import sharding
from .cuda import require_warm_up
from .hyperparameters import to_wide, wide_dtype
from .launch import Launch

_CLIP_EPS = 1e-6  # clip_grad_norm_'s


class GradientGuard:
    """Its counters are updated in place, so that a replayed CUDA graph updates them too."""

    def __init__(self) -> None:
        self._records: dict[torch.device, Tensor] = {}
        self._latest: Tensor | None = None

    @property
    def skipped_steps(self) -> int:
        return sum(int(record[1]) for record in self._records.values())

    @property
    def norm(self) -> Tensor | None:
        return None if self._latest is None else self._latest[0]

    def controls(
        self, launches: Sequence[Launch], grads: Sequence[Any], max_norm: float, grad_scale: Any, found_inf: Any
    ) -> dict[torch.device, Tensor]:
        """(gradient factor, skip flag) on each device; nothing if there is nothing to guard against."""
        if not launches:
            if self._latest is not None:
                self._latest[0].zero_()
            return {}
        home = launches[0].device
        if home not in self._records:
            require_warm_up("the optimizer has not stepped yet")
            with torch.inference_mode(False):
                self._records[home] = torch.zeros(2, dtype=wide_dtype(home), device=home)
        if not max_norm and grad_scale is None and found_inf is None:
            return {}

        record = self._records[home]
        control = torch.zeros_like(record)
        factor, skip = control.unbind()
        if grad_scale is None:
            factor.fill_(1)
        else:
            torch.reciprocal(_scalar_on(home, grad_scale), out=factor)
        if found_inf is not None:
            torch.ne(_scalar_on(home, found_inf), 0, out=skip)
        devices = {launch.device for launch in launches}
        if max_norm:
            unscale = {device: to_wide(control, device) for device in devices}
            norm = torch.sqrt(_total_squares(launches, grads, unscale, home), out=record[0])
            factor.mul_((max_norm / (norm + _CLIP_EPS)).clamp_(max=1))
            skip.logical_or_(norm - norm)  # NaN unless the norm is finite
            self._latest = record
        record[1].add_(skip)
        return {device: to_wide(control, device) for device in devices}


def _scalar_on(device: torch.device, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return to_wide(sharding.whole(value), device).reshape(())
    return torch.full((), value, dtype=wide_dtype(device), device=device)


def _total_squares(
    launches: Sequence[Launch], grads: Sequence[Any], controls: dict[torch.device, Tensor], home: torch.device
) -> Tensor:
    totals: dict[tuple[Any, ...], Tensor] = {}
    firsts: dict[tuple[Any, ...], int] = {}
    for launch in launches:
        groups = launch.shard_groups
        squares = to_wide(launch.square_grads(controls[launch.device]).sum(), home)
        totals[groups] = totals[groups] + squares if groups in totals else squares
        # Ranks keep different tables of idle tensors, so only gradients may decide the collectives and their order.
        if groups and (active := [at for at in launch.positions if grads[at] is not None]):
            firsts[groups] = min(firsts.get(groups, active[0]), *active)
    sharding.sum_across_shards([(first, groups, totals[groups]) for groups, first in firsts.items()])
    first, *others = totals.values()
    return sum(others, first)
