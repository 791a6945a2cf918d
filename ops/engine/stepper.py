"""Joins an optimizer's options and state to the engine, and decides when its gradients are final."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ...accelerator import pinned
from ..drivers.library import Library
from ..options.choices import Choices
from ..options.description import StepOptions
from ..options.family import Family
from ..options.owner import Options
from ..options.values import Group
from ..state import placeholder
from ..state.store import StateRecords, StateStore, entries_of
from . import intake
from .engine import Engine
from .guard import GradientGuard
from .pools import Deferred, Pools
from .staging import Staging
from .step import LaunchRatios, Step
from .step_tensors import StepTensors

_QUIETLY = contextlib.nullcontext()


@dataclass
class Durable:
    """What a copy or a pickle of an optimizer takes along, beside torch's groups and state."""

    choices: Choices
    records: StateRecords = field(default_factory=StateRecords)
    guard: GradientGuard = field(default_factory=GradientGuard)
    ratios: list[LaunchRatios] = field(default_factory=list)


class Stepper:
    """For this class a gradient is final when `step()` is called. `BackwardStepper` knows of earlier moments."""

    def __init__(self, family: Family, durable: Durable) -> None:
        self.options = Options(family, durable.choices)
        self.store = StateStore(self.options, durable.records)
        self.engine = Engine(Library(family.builder))
        self.guard, self.ratios = durable.guard, durable.ratios
        self.served: set[str] = set()
        """The backends of the last step that had gradients."""
        self.is_started = False

    @property
    def durable(self) -> Durable:
        if self.engine.runner.is_unfinished:
            raise RuntimeError("the last step failed halfway. Call step() or zero_grad() before copying the optimizer.")
        return Durable(copy.copy(self.options.choices), self.store.records, self.guard, self.ratios)

    @property
    def unscales_in_step(self) -> bool:
        """Whether a GradScaler should leave `.grad` scaled, and call step() even after an overflow."""
        # GradScaler.unscale_() refuses fp16 gradients, whose small values would underflow.
        grads = (param.grad for param in self.options.params)
        is_fused = bool(self.options.family.host.defaults.get("fused"))
        return is_fused or any(grad is not None and grad.dtype == torch.float16 for grad in grads)

    @property
    def grad_norm(self) -> Tensor | None:
        if (norm := self.guard.norm) is None or not self.options.limit:
            return None
        has_doubles = any(param.dtype == torch.float64 for param in self.options.params)
        return norm.clone() if has_doubles else norm.to(torch.float32, copy=True)

    def start(self) -> None:
        """The optimizer has got the groups that it was made with."""
        self.store.substitutes.note_groups(self.options.groups)
        if any(map(pinned.holds, self.options.params)):
            self.store.need(with_gradients=not self.options.mode.step_in_backward).require()
        self.take_groups(self.options.groups)
        self.is_started = True

    def take_groups(self, groups: Sequence[Group]) -> None:
        self.load_kernels(groups)

    def load_kernels(self, groups: Sequence[Group]) -> set[str]:
        """Builds what the groups' parameters will probably need, and says which backends would serve them."""
        wanted = dict.fromkeys(filter(None, map(intake.likely_kernel, self.store.parameters(groups))))
        library = self.engine.library
        library.require(each.kernel for each in wanted)
        return {library.serving(each.kernel, each.width) if each.is_addressable else "foreach" for each in wanted}

    def step(self, grad_scale: Any, found_inf: Any) -> None:
        with self.engine.lock:
            store = self.store
            if self.engine.runner.is_unfinished and self._finish_failed([each.grad for each in self.options.params]):
                return
            if not store.entries and placeholder.is_asked_for(self.options.groups):
                self.forget_step()
                placeholder.make(store)
            else:
                self._use_gradients(grad_scale, found_inf)

    def _finish_failed(self, grads: Sequence[Any] = ()) -> bool:
        """Runs the rest of a step that has failed halfway, unless its state has been cleared or replaced since."""
        runner = self.engine.runner
        if (failed := runner.tensors) and not all(
            map(is_, entries_of(failed.params, self.store.entries), failed.states)
        ):
            runner.abandon()
        return runner.finish(grads)

    def _use_gradients(self, grad_scale: Any, found_inf: Any) -> None:
        options, params = self._read_options(), self.options.params
        with _QUIETLY if self.served else pinned.showing_progress(self.store.need().lacking):
            step = self._build(self.engine, options, range(len(params)), params, [param.grad for param in params])
        controls = self.guard.controls(step, options.limit, grad_scale, found_inf)
        self.served, self.ratios = step.backends or self.served, step.ratios()
        self.engine.update(step, controls, then=[self.store.after_step])

    def _read_options(self) -> StepOptions:
        """Every step begins here, and is refused here if the state is not fit for one."""
        store = self.store
        self.options.family.check_step()
        store.require_own_weights("a step")
        store.listings.require_unwritten()
        if store.records.placeholders:
            placeholder.renew(store)
        store.substitutes.check_step(self.options)
        options = self.options.for_step()
        if not self.served:
            store.need().require()
        return options

    def _build(
        self,
        engine: Engine,
        options: StepOptions,
        places: Sequence[int],
        params: list[Tensor],
        grads: list[Any],
        staging: Staging | None = None,
    ) -> Step:
        """Builds the step of the parameters that stand at `places` in the optimizer, which may be only some."""
        tensors = StepTensors(
            params, grads, entries_of(params, self.store.entries), options.layouts, options.sizes, places
        )
        making_ready = intake.StateIntake(self.store, options, tensors, engine.library, staging)
        step = engine.build(tensors, making_ready, options.settings)
        if any(launch.program.spans_parameters for launch in step.launches):
            groups = self.options.groups
            step.pools = Pools(self.store.commons, groups, options, tensors, step.launches, self._deferred_totals())
        return step

    def _deferred_totals(self) -> list[Deferred] | None:
        """Where a step that has only some of the parameters leaves its sums over them."""
        return None

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Inside it no step runs, and none is left half done."""
        with self.engine.lock:
            self._finish_failed()
            yield

    def before_zero_grad(self, sets_to_none: bool) -> None:
        if self.engine.runner.is_unfinished:
            with self.engine.lock:
                self._finish_failed()  # A step that has failed halfway still needs these gradients.

    def forget_step(self) -> None:
        """The state is about to be replaced, perhaps in place. No plan, and no open or failed step, may outlast it."""
        self.engine.forget()

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def require_closed_step(self, action: str) -> None:
        """Raises if a step has updated only some weights so far. Here a step never spans two calls."""

    def warn_of_open_step(self, cause: str) -> None:
        """As `require_closed_step`, but it only warns."""
