"""Records how far one step has come, from its first gradient to step()."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ... import torch_private
from ...accelerator.bus import Transfer
from ..engine.guard import BucketGuard
from ..engine.pools import Deferred
from ..engine.shares import Division
from ..engine.staging import Staging
from ..engine.step import LaunchRatios, Step
from ..options.description import StepOptions
from .parking import ParkedBucket
from .parts import Part
from .sources import Source


class Arrival(NamedTuple):
    """A gradient as backward left it."""

    param: Tensor
    grad: "weakref.ref[Tensor]"
    version: int
    stream: torch.cuda.Stream | None

    @property
    def is_untouched(self) -> bool:
        grad = self.param.grad
        return grad is not None and grad is self.grad() and torch_private.version_of(grad) == self.version


def arrival(param: Tensor, grad: Tensor, stream: torch.cuda.Stream | None) -> Arrival:
    return Arrival(param, weakref.ref(grad), torch_private.version_of(grad), stream)


class StartingOptions(NamedTuple):
    values: StepOptions
    rate_versions: list[int | None]
    """The versions of the learning rates that are tensors, which may be edited in place."""

    @classmethod
    def of(cls, values: StepOptions) -> "StartingOptions":
        rates = (each.lr for each in values.settings)
        return cls(values, [torch_private.version_of(lr) if isinstance(lr, Tensor) else None for lr in rates])

    def was_changed_to(self, later: "StartingOptions") -> bool:
        """Whether `later` has other values or another limit. Groups that have been added do not count."""
        old, new = (zip(each.values.settings, each.rate_versions, strict=True) for each in (self, later))
        has_new_values = any(before != now for before, now in zip(old, new, strict=False))
        return has_new_values or self.values.limit != later.values.limit


class BuiltBucket(NamedTuple):
    """A bucket whose update is checked and allocated, but has not run."""

    parts: list[Part]
    steps: list[Step]
    reach: float
    staging: Staging | None


@dataclass
class Progress:
    """The state of one step, with parameters known by their ids.

    A gradient arrives, is taken out of `.grad` with its bucket, and is then used.
    """

    options: StartingOptions
    division: Division
    guard: BucketGuard
    source: Source | None
    """The source of the gradients, or None for a step that no hook has seen."""
    arrived: dict[int, Arrival] = field(default_factory=dict)
    """The final gradients that have not been taken yet."""
    bucket: dict[int, Tensor] = field(default_factory=dict)
    filled: int = 0
    taken: dict[int, Tensor] = field(default_factory=dict)
    taken_bytes: int = 0
    parked: list[ParkedBucket] = field(default_factory=list)
    fetched_weights: dict[int, Transfer] = field(default_factory=dict)
    """The copies that an offloaded model had of the weights whose gradients have arrived."""
    staged: deque[BuiltBucket] = field(default_factory=deque)
    """The buckets of an offloaded model that wait for their copies to reach the GPU."""
    returning: deque[Staging] = field(default_factory=deque)
    used: dict[int, int] = field(default_factory=dict)
    """For each parameter whose update has been launched, the guard's number for its bucket."""
    totals: list[Deferred] = field(default_factory=list)
    served: set[str] = field(default_factory=set)
    ratios: list[LaunchRatios] = field(default_factory=list)
    passes: dict[int, "weakref.ref[Callable[[], None]] | None"] = field(default_factory=dict)
    """For each backward pass, the callback that will mark its end, or None once that has run."""
    has_ended: bool = False
    """Whether backward is known to have returned. A pass that runs inside another, or is compiled, cannot tell."""
    was_refused: bool = False
    is_finishing: bool = False
    """Whether step() has been called. If the step is still open afterwards, that call has raised."""
    used_early: Tensor | None = None
    """A parameter that the user's code has touched since its gradient was taken."""

    @property
    def has_failed(self) -> bool:
        return any(callback is not None and callback() is None for callback in self.passes.values())

    @property
    def cause_of_giving_up(self) -> str:
        if self.is_finishing:
            return "step() raised halfway"
        if self.has_failed:
            return "backward raised halfway"
        return "step() was not called" if self.has_ended else "step() was not called, or backward raised halfway"

    def take(self, param: Tensor) -> None:
        key = id(param)
        self.taken[key], param.grad = param, None
        self.arrived.pop(key, None)
        self.bucket.pop(key, None)

    def await_returns(self, but_for: int = 0) -> None:
        while len(self.returning) > but_for:
            self.returning.popleft().await_return()

    def updated(self) -> list[Tensor]:
        """The parameters that have really been updated, and not parked or skipped. Asking syncs with the device."""
        skipped = set(filter(self.guard.was_skipped, set(self.used.values())))
        return [self.taken[key] for key, bucket in self.used.items() if bucket not in skipped]

    def was_given_up(self, newest: Tensor) -> bool:
        """Whether the backward pass that brings this gradient is another try, after one that raised or was dropped."""
        if self.was_refused:
            return False
        if self.has_failed or self.is_finishing:
            return True
        others = [each.param.grad for each in self.arrived.values() if each.param is not newest]
        if any(grad is not None for grad in others):
            return False
        # model.zero_grad() does not tell the optimizer, but it discards a backward that has updated nothing.
        return bool(others) and not self.updated() if self.has_ended else self.used_early is not None

    def await_end(self, backward: int, check: Callable[["Progress", bool], None]) -> None:
        """When the pass ends, `check` is told whether it was the outermost, and may raise."""

        def mark_end() -> None:
            self.passes[backward], is_outermost = None, torch_private.current_node() is None
            # A user's hook that ran after ours may have edited a gradient, and was in time.
            for key, (param, _, _, stream) in self.arrived.items():
                if param.grad is not None:
                    self.arrived[key] = arrival(param, param.grad, stream)
            check(self, is_outermost)
            self.has_ended = is_outermost

        self.has_ended = False
        self.passes[backward] = weakref.ref(mark_end) if torch_private.call_after_backward(mark_end) else None
