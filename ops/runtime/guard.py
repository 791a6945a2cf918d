"""Unscales, clips and skips, on the device: the result is two numbers that every kernel reads."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import norms, sharding
from .capture import is_capturing, require_warm_up
from .drivers.base import Launch
from .settings import to_wide, wide_dtype

_WATCHED_STEPS = 100  # GradScaler skips about 20 in a row while it looks for its first scale


class GradientGuard:
    _watch: "_SkipWatch | None" = None
    _running: Tensor | float = 0.0

    def __init__(self) -> None:
        self._records: dict[torch.device, Tensor] = {}
        """See norms.note_step."""
        self._latest: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_records": self._records, "_latest": self._latest, "_running": self._running}

    @property
    def skipped_steps(self) -> int:
        return sum(int(record[1]) for record in self._records.values())

    @property
    def norm(self) -> Tensor | None:
        return None if self._latest is None else self._latest[0]

    @property
    def running_norm(self) -> float:
        """What running clipping remembers of the last step. Reading it syncs with the device."""
        return float(self._running)

    @running_norm.setter
    def running_norm(self, value: float) -> None:
        self._running = self._running.fill_(value) if isinstance(self._running, Tensor) else value

    def controls(
        self, launches: Sequence[Launch], grads: Sequence[Any], max_norm: float, grad_scale: Any, found_inf: Any
    ) -> dict[torch.device, Tensor]:
        """(gradient factor, skip flag) on each device; nothing if there is nothing to guard against."""
        if not launches:
            if self._latest is not None:
                self._latest[0].zero_()
            return {}
        home = launches[0].device
        record = self._record_on(home)
        if not max_norm and grad_scale is None and found_inf is None:
            return {}

        scaling, unscaling = None, {}
        if grad_scale is not None or found_inf is not None:
            zero = record.new_zeros(())
            factor = zero + 1 if grad_scale is None else _scalar_on(home, grad_scale).reciprocal()
            skip = zero if found_inf is None else (_scalar_on(home, found_inf) != 0).to(record.dtype)
            scaling = torch.stack([factor, skip])
            if not max_norm:
                self._count(record, None, skip)
                return _on_each(launches, scaling)
            unscaling = _on_each(launches, torch.stack([factor, zero]))
        measures = _measures(launches, grads, unscaling, home)
        self._latest = record
        self._watch_skips(record)
        return _on_each(launches, launches[0].clip(measures, max_norm, scaling, record))

    def _record_on(self, home: torch.device) -> Tensor:
        if home not in self._records:
            require_warm_up("the optimizer has not stepped yet")
            with torch.inference_mode(False):
                self._records[home] = torch.zeros(2, dtype=wide_dtype(home), device=home)
        return self._records[home]

    def _count(self, record: Tensor, norm: Tensor | None, skip: Tensor) -> None:
        if norm is not None:
            self._latest = record
        self._watch_skips(record)
        norms.note_step(record, norm, skip)

    def _watch_skips(self, record: Tensor) -> None:
        if self._watch is not None and self._watch.record is record:
            self._watch.tick()
        elif not is_capturing():
            self._watch = _SkipWatch(record)


class RunningClip:
    """Clips one step whose gradients come in buckets, each of which is used before the next one exists.

    In place of the norm it takes the larger of the last step's norm and that of this step's buckets so far, the
    present one included. Both leave out the buckets that are not finite, which are skipped.
    """

    def __init__(self, guard: GradientGuard, limit: float) -> None:
        self._guard, self._limit = guard, limit
        self._norms: list[Tensor] = []
        self._so_far: Tensor | None = None

    def controls(self, parts: Sequence[tuple[Sequence[Launch], Sequence[Any]]]) -> dict[torch.device, Tensor]:
        """For one bucket, given as launches with their gradients."""
        launches = [launch for own, _ in parts for launch in own]
        if not launches:
            return {}
        home = self._norms[0].device if self._norms else launches[0].device
        if any(launch.kind.shard_groups for launch in launches):
            measures = torch.stack([norms.join(_measures(own, grads, {}, home)) for own, grads in parts if own])
        else:
            measures = torch.cat([norms.moved(launch.grad_measures(None), home) for launch in launches])
        norm = norms.norm_from(norms.join(measures))
        usable = norm.nan_to_num(0.0, 0.0)
        so_far = usable if self._so_far is None else torch.hypot(self._so_far, usable)
        factor = norms.clip_factor(torch.maximum(so_far, self._remembered(home)), self._limit)
        self._norms.append(norm)
        self._so_far = so_far
        control = torch.stack([factor, (norm != usable).to(norm.dtype)])
        return _on_each(launches, control)

    @torch.no_grad()
    def finish(self) -> None:
        if self._so_far is None:
            self._guard.controls([], [], self._limit, None, None)
            return
        home, each = self._so_far.device, torch.stack(self._norms)
        unusable = (each - each.nan_to_num(0.0, 0.0)).sum()  # 0, or what made a bucket's norm not finite
        self._guard._count(self._guard._record_on(home), self._so_far + unusable, (unusable != 0).to(each.dtype))
        self._remembered(home).copy_(self._so_far)

    def _remembered(self, home: torch.device) -> Tensor:
        kept = self._guard._running
        if not isinstance(kept, Tensor) or kept.device != home:
            require_warm_up("the optimizer has not stepped yet")
            with torch.inference_mode(False):
                kept = self._guard._running = _scalar_on(home, kept)
        return kept


class _SkipWatch:
    """Warns once of a long run of skipped steps. It never waits for the device, so it reads each count late."""

    def __init__(self, record: Tensor) -> None:
        self.record = record
        self._steps, self._warned = 1, False
        self._before = record[1].clone()
        with torch.inference_mode(False):
            self._recent = torch.zeros((), dtype=record.dtype, device="cpu", pin_memory=record.is_cuda)

    def tick(self) -> None:
        if self._steps >= _WATCHED_STEPS and not is_capturing():
            if not self._warned and float(self._recent) >= _WATCHED_STEPS:
                self._warned = True
                warnings.warn(
                    f"opforge skipped {_WATCHED_STEPS} steps in a row because their gradients were not finite, so the "
                    "model is not training. Look for NaN in the weights and the loss, or lower the learning rate.",
                    stacklevel=2,
                )
            now = self.record[1].clone()
            self._recent.copy_(now - self._before, non_blocking=True)
            self._before, self._steps = now, 0
        self._steps += 1


def _on_each(launches: Sequence[Launch], control: Tensor) -> dict[torch.device, Tensor]:
    copies = {control.device: control}
    for launch in launches:
        if launch.device not in copies:
            copies[launch.device] = to_wide(control, launch.device)
    return copies


def _scalar_on(device: torch.device, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return to_wide(sharding.whole(value.detach()), device).reshape(())
    return torch.full((), value, dtype=wide_dtype(device), device=device)


def _measures(
    launches: Sequence[Launch], grads: Sequence[Any], controls: dict[torch.device, Tensor], home: torch.device
) -> Tensor:
    """For `norms.join`. Tensors stand by position, so the last bit does not depend on how the plan has sorted them."""
    only = launches[0]
    is_one_table = only.has_table and len(only.positions) == len(grads)
    if is_one_table and only.device == home and not only.kind.shard_groups:  # the usual case, and a short cut
        return only.grad_measures(controls.get(home))
    by_groups: dict[tuple[Any, ...], list[Launch]] = {}
    for launch in launches:
        by_groups.setdefault(launch.kind.shard_groups, []).append(launch)
    totals = []
    for groups, own in by_groups.items():
        first = min(next(at for at in launch.positions if grads[at] is not None) for launch in own)
        parts = [norms.moved(launch.grad_measures(controls.get(launch.device)), home) for launch in own]
        if len(parts[0]) == len(grads) and parts[0].stride(0) > 1:
            by_position = parts[0]
        else:
            # With a stride, as a table's sums have: torch adds contiguous numbers in another order.
            by_position = torch.zeros(len(grads), 2, dtype=wide_dtype(home), device=home)[:, 0]
            for launch, part in zip(own, parts, strict=True):
                by_position.index_copy_(0, launch.position_tensor.to(home), part)
        if len(by_groups) == 1 and not groups:
            return by_position
        totals.append((first, groups, norms.join(by_position)))
    totals.sort(key=lambda total: total[0])
    sharding.sum_across_shards([total for total in totals if total[1]])
    return totals[0][2] if len(totals) == 1 else norms.join(torch.stack([total for *_, total in totals]))
