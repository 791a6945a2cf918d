"""Follows one step from its first gradient to step(), and takes a bucket whenever one is full."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from operator import is_
from typing import Any

from torch import Tensor

from ... import torch_private
from ..engine.guard import BucketGuard
from ..engine.pools import Deferred, finish_deferred
from ..engine.staging import fetched_weight
from ..engine.stepper import Durable, Stepper
from ..options.family import Family
from ..options.owner import params_of
from ..options.values import Group
from ..tensors import sharding
from . import messages, parking, sources
from .aliases import LateReads
from .buckets import Buckets, stream_for
from .hooks import Hooks, before_each_forward
from .parts import Parts, size_of
from .progress import Progress, StartingOptions, arrival
from .savings import Loss, Savings
from .tripwire import Tripwires


class BackwardStepper(Stepper):
    """For this class a gradient is final when its `Source` says so, which is mostly while backward still runs."""

    def __init__(self, family: Family, durable: Durable) -> None:
        super().__init__(family, durable)
        self._lock = self.engine.lock
        self._hooks = Hooks(self._on_gradient, self._has_claimed)
        self._tripwires = Tripwires(self._on_use)
        self._late_reads = LateReads()
        self._savings = Savings()
        self._buckets = Buckets(self._build)
        self._parts: Parts | None = None
        self._step: Progress | None = None
        self._shared: set[int] = set()
        """The ids of parameters that backward has needed again after their gradient, and so wait for step()."""
        self._accumulations = 0
        self._stop_awaiting_shards: Callable[[], object] = int

    @property
    def unscales_in_step(self) -> bool:
        """A scaler must be refused, and it shows itself only by what it hands to step() when this is true."""
        return True

    def start(self) -> None:
        super().start()
        self._await_shards()

    def take_groups(self, groups: Sequence[Group]) -> None:
        super().take_groups(groups)
        self._hooks.add(params_of(groups))

    def _renew_hooks(self) -> None:
        """Connects the hooks again.

        Nothing tells an optimizer that its parameters were replaced or swapped, so this is called at likely moments.
        """
        params = self.options.params
        self._hooks.follow(params)
        self._hooks.reconnect(params)

    def _await_shards(self) -> None:
        """Watches for the shards that Accelerate puts into the groups, as it calls nothing of ours before backward."""
        self._stop_awaiting_shards()
        if sources.awaits_sharding(self.options.params):
            self._stop_awaiting_shards = before_each_forward(self._look_for_shards)

    def _look_for_shards(self) -> None:
        if not sources.awaits_sharding(self.options.params):
            self._stop_awaiting_shards()
            self._renew_hooks()

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        self._accumulations += 1
        try:
            yield
        finally:
            self._accumulations -= 1

    def _on_gradient(self, param: Tensor) -> None:
        """This hook runs for every parameter while the GPU may be waiting for work, so its usual path is short."""
        key, grad, backward = id(param), param.grad, torch_private.current_backward()
        with self._lock:
            step = self._step
            is_usual = step and backward in step.passes and key not in step.taken and key not in step.arrived
            if not is_usual or self._accumulations:
                step = self._admit(param, backward)
            parts = self._parts
            if step is None or step.source is None or parts is None or grad is None or key not in parts.place_of:
                return
            if not step.source.is_final(param) or key in parts.waiting:
                return
            # The newest gradient always stays, so that step() can tell whether something has edited the gradients.
            if step.filled >= step.division.bucket_bytes:
                self._take_bucket(step, parts)
            if type(grad) is not Tensor and sharding.is_dtensor(grad):
                torch_private.count_foreach_edits(grad)
            step.arrived[key] = arrival(param, grad, stream_for(grad))
            # A shared weight counts too, so that a resumed run, which has yet to find it, ends its buckets alike.
            step.filled += parts.sizes[key]
            if key not in self._shared:
                step.bucket[key] = param
                if parts.has_pinned_weights and (transfer := fetched_weight(param)) is not None:
                    step.fetched_weights[key] = transfer

    def _has_claimed(self, param: Tensor) -> bool:
        return self._step is not None and id(param) in self._step.arrived

    def _admit(self, param: Tensor, backward: int) -> Progress | None:
        """Takes a backward's first gradient, or a parameter's second. It returns None if that is only accumulated."""
        key, step = id(param), self._step
        is_accumulating = self._accumulations or sources.is_accelerate_accumulating()
        if step is not None and backward not in step.passes and self._was_given_up(step, param):
            step = None
        if step is not None:
            if key in step.taken:
                self._refuse(step, param, "has a second gradient", messages.FOR_SEVERAL_PASSES)
            step.bucket.pop(key, None)
            if step.arrived.pop(key, None) and not is_accumulating:
                self._shared.add(key)
        if is_accumulating:
            self._savings.warn(Loss.ACCUMULATION)
            return None
        step = step or self._begin(in_backward=True)
        if backward >= 0 and backward not in step.passes:
            step.await_end(backward, self._check_pass)
        return step

    def _was_given_up(self, step: Progress, newest: Tensor) -> bool:
        """Whether the open step was given up. If it was, this closes it."""
        if step.has_ended:
            self._buckets.join(step)  # The step may have to read which of its buckets were skipped.
        if was_given_up := step.was_given_up(newest):
            self._give_up(step.cause_of_giving_up)
        return was_given_up

    def _begin(self, in_backward: bool) -> Progress:
        self._stop_awaiting_shards()
        parts, options, source = self._follow_groups(), StartingOptions.of(self._read_options()), None
        parts.follow_memory()
        division = parts.division()
        if in_backward:
            source = sources.source_for(parts.params)
            self._savings.review(self.options.groups, parts.params, division.bucket_bytes)
        self._step = Progress(options, division, BucketGuard(self.guard, options.values.limit, division), source)
        return self._step

    def _check_pass(self, step: Progress, is_outermost: bool) -> None:
        with self._lock:
            self._refuse_late_reads(step)
            self._late_reads.forget()  # The graph of a pass inside another dies now, with aliases that it never read.
            if is_outermost and step.source is not None:
                step.source.confirm()

    def _follow_groups(self) -> Parts:
        params, parts = self.options.params, self._parts
        is_same = parts is not None and len(params) == len(parts.params) and all(map(is_, params, parts.params))
        if (not is_same or len(self._hooks) != len(params)) and not self._hooks.follow(params):
            raise RuntimeError(messages.TAKEN_OVER)
        if parts is None or not is_same:
            parts = self._parts = Parts(params, self.engine.library, self.options.mode)
            self._shared &= parts.place_of.keys()
        return parts

    def _on_use(self, param: Tensor, of_grad: bool) -> None:
        if (step := self._step) is None:
            return
        if torch_private.current_backward() < 0:
            self._buckets.join(step)
            step.used_early = param
        elif of_grad or "AccumulateGrad" in (torch_private.current_node() or "AccumulateGrad"):
            return
        elif not self._was_given_up(step, param):
            self._refuse(step, param, "is needed again by backward", messages.FOR_SEVERAL_PASSES)

    def _refuse_late_reads(self, step: Progress) -> None:
        if (param := self._late_reads.find()) is not None:
            self._refuse(step, param, "was read again by backward", messages.FOR_LATE_READS)

    def _refuse(self, step: Progress, param: Tensor, event: str, remedy: str) -> None:
        self._tripwires.disarm()
        self._late_reads.forget()
        step.was_refused, param.grad = True, None
        if not step.has_ended:
            self._shared.add(id(param))
        was_updated = any(each is param for each in self._updated(step))
        raise RuntimeError(messages.too_late(self._name(param), event, was_updated, remedy))

    def _take_bucket(self, step: Progress, parts: Parts) -> None:
        self._refuse_late_reads(step)
        taken = self._buckets.take(step, parts, aside=bool(self.options.mode.offload))
        self._late_reads.watch(taken)
        for param in taken:
            self._tripwires.arm(param)

    def _deferred_totals(self) -> list[Deferred]:
        assert self._step is not None
        return self._step.totals

    def step(self, grad_scale: Any, found_inf: Any) -> None:
        with self._lock:
            self._tripwires.disarm()
            super().step(grad_scale, found_inf)

    def _use_gradients(self, grad_scale: Any, found_inf: Any) -> None:
        if grad_scale is not None or found_inf is not None:
            self._buckets.are_known_unscaled = False
            self._give_up("step() was refused")
            raise RuntimeError(parking.SCALER_REFUSAL)
        step, known_parts = self._step or self._begin(in_backward=False), self._parts
        parts, begun_with, was_early, failed = self._follow_groups(), step.options, bool(step.taken), step.has_failed
        # Reading the options checks that the host has room for the state, which the parked gradients will give up.
        reads_later = bool(step.parked) and parts is known_parts
        options = begun_with if reads_later else StartingOptions.of(self._read_options())
        if parts is not known_parts or not was_early:
            step.options = options
        if not was_early:
            step.guard = BucketGuard(self.guard, options.values.limit, step.division)
        regained = [param for param in step.taken.values() if param.grad is not None]
        was_edited = bool(regained) or not (failed or all(each.is_untouched for each in step.arrived.values()))
        if failed and not step.was_refused:
            self.warn_of_open_step("backward raised halfway, and step() now uses the gradients that it had made")
        left = [each for each in reversed(parts.params) if each.grad is not None and id(each) not in step.taken]
        unreported = [each for each in left if id(each) not in step.arrived]
        was_swapped = self._hooks.reconnect(unreported)
        self._buckets.update_the_rest(step, parts, left)
        self._close_step()
        step.guard.finish()
        finish_deferred(self.store.commons, self.options.groups, step.options.values, step.totals)
        self.served, self.ratios = step.served or self.served, step.ratios if step.used else self.ratios
        self.store.after_step()
        for param in regained:
            param.grad = None
        if was_early and was_edited:
            raise RuntimeError(messages.EDITED_GRADIENTS)
        self._buckets.are_known_unscaled |= step.source is not None
        if step.used_early is not None and not (failed or step.was_refused):
            warnings.warn(messages.used_early(self._name(step.used_early)), stacklevel=2)
        if was_early and begun_with.was_changed_to(
            StartingOptions.of(self._read_options()) if reads_later else options
        ):
            warnings.warn(messages.CHANGED_OPTION, stacklevel=2)
        if was_swapped:
            self._savings.warn(Loss.SWAPPED)
        elif step.source is not None and not was_early and sum(map(size_of, unreported)) > step.division.bucket_bytes:
            self._savings.warn(Loss.NOT_FINAL)

    def before_zero_grad(self, sets_to_none: bool) -> None:
        if not sets_to_none:
            warnings.warn(messages.NOTHING_TO_ZERO, stacklevel=3)
        with self._lock:
            if self._parts is None:
                self._renew_hooks()
            if (step := self._step) is None:
                return
            is_whole = step.has_ended and not (step.has_failed or step.was_refused or step.is_finishing)
            if is_whole and (updated := self._updated(step)):
                self._close_step()
                raise RuntimeError(self._report(updated, "zero_grad() cannot discard this backward"))
            self._give_up(step.cause_of_giving_up)

    def _give_up(self, cause: str) -> None:
        """Lets the next step begin, although this one has not seen step()."""
        step = self._step
        self._close_step()
        self._warn(step, cause)

    def _close_step(self) -> None:
        self._tripwires.disarm()
        self._late_reads.forget()
        self._buckets.join(self._step)
        self._step = None

    def forget_step(self) -> None:
        """Drops the open step when a checkpoint is loaded.

        The model has often just been loaded too, or is about to be sharded.
        """
        super().forget_step()
        self._close_step()
        self._parts = None
        self._renew_hooks()
        self._await_shards()

    def require_closed_step(self, action: str) -> None:
        if self._step is not None and self._step.taken:
            raise RuntimeError(
                f"with step_in_backward, only some weights are updated until step(). Call {action} after it."
            )

    def warn_of_open_step(self, cause: str) -> None:
        self._warn(self._step, cause)

    def _warn(self, step: Progress | None, cause: str) -> None:
        if step is not None and (updated := self._updated(step)):
            warnings.warn(self._report(updated, cause), stacklevel=4)

    def _updated(self, step: Progress) -> list[Tensor]:
        self._buckets.join(step)
        return step.updated()

    def _report(self, updated: Sequence[Tensor], cause: str) -> str:
        assert self._parts is not None
        return messages.partly_updated(cause, self.store.parameters(), updated, len(self._parts.params))

    def _name(self, param: Tensor) -> str:
        return messages.names(self.store.parameters(), [param])
