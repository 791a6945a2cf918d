"""How far one step has come, from its first gradient to step()."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ... import torch_private
from ..groups import Layout
from ..runtime.guard import RunningClip
from ..runtime.settings import Settings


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


class Options(NamedTuple):
    limit: float
    layouts: list[Layout]
    settings: list[Settings]
    sizes: list[int]
    rate_versions: list[int | None]
    """Of the learning rates that are tensors, which may be edited in place."""

    def was_changed_to(self, later: "Options") -> bool:
        """Groups that have been added do not count."""
        old, new = (zip(each.settings, each.rate_versions, strict=True) for each in (self, later))
        return self.limit != later.limit or any(before != now for before, now in zip(old, new, strict=False))


@dataclass
class Step:
    """Parameters go by their ids."""

    options: Options
    bucket_bytes: int
    clip: RunningClip | None
    arrived: dict[int, Arrival] = field(default_factory=dict)
    """Those that have not been updated yet."""
    bucket: dict[int, Tensor] = field(default_factory=dict)
    filled: int = 0
    updated: dict[int, Tensor] = field(default_factory=dict)
    served: set[str] = field(default_factory=set)
    passes: dict[int, "weakref.ref[Callable[[], None]] | None"] = field(default_factory=dict)
    """For each backward pass, the callback that will mark its end; None once that has run."""
    has_ended: bool = False
    """Backward is known to have returned. A pass that runs inside another, or is compiled, does not show that."""
    was_refused: bool = False
    used_early: Tensor | None = None
    """A parameter that the user's code has touched since its update."""

    @property
    def has_failed(self) -> bool:
        return any(callback is not None and callback() is None for callback in self.passes.values())

    def was_given_up(self, newest: Tensor) -> bool:
        """Whether the backward pass that brings this gradient is another try, after one that raised."""
        others = [each.param.grad for each in self.arrived.values() if each.param is not newest]
        was_cleared = self.used_early is not None and all(grad is None for grad in others)
        return not self.was_refused and (self.has_failed or (was_cleared and not self.has_ended))

    def await_end(self, backward: int) -> None:
        def mark_end() -> None:
            self.passes[backward], self.has_ended = None, torch_private.current_node() is None
            # A user's hook that ran after ours may have edited a gradient, and was in time.
            for key, (param, _, _, stream) in self.arrived.items():
                if param.grad is not None:
                    self.arrived[key] = arrival(param, param.grad, stream)

        self.has_ended = False
        self.passes[backward] = weakref.ref(mark_end) if torch_private.call_after_backward(mark_end) else None
