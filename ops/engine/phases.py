"""Runs the phases of a change to many weights, so that neither an interrupt nor a retry changes a weight twice."""

import enum
from collections import deque
from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any, NamedTuple

from ... import torch_private
from ...signals import SignalsHeld
from ..drivers.base import Task
from .step_tensors import StepTensors

_HALF_DONE = "Some weights have changed. The same call once more changes only the others."
_CANNOT_RESUME = (
    "A step was cut short after some weights may have changed. It cannot be finished or repeated, since it had matrix "
    "products or sums across ranks left, or the weights were written to afterwards. Load a checkpoint, or call "
    "zero_grad() to go on without the rest of it."
)


class Work(enum.Enum):
    MEASURE = "sums over each tensor, or over this rank's shard of it"
    REDUCE = "completes those sums across ranks or parameters"
    MATRIX = "works on whole matrices with torch"
    UPDATE = "writes weights and state"


class Phase(NamedTuple):
    work: Work
    tasks: deque[Task]
    spans_ranks: bool = False


class PhaseRunner:
    """Holds what is left of a change that has failed halfway, as for lack of memory."""

    def __init__(self, resumes: bool) -> None:
        self._resumes = resumes
        self._phases: deque[Phase] = deque()
        self.tensors: StepTensors | None = None
        """The tensors of the step that has failed."""
        self._versions: list[int] = []
        self._kept: Any = None

    @property
    def is_unfinished(self) -> bool:
        return bool(self._phases)

    def run(self, phases: Iterable[Phase], tensors: StepTensors | None = None, kept: Any = None) -> None:
        """`kept` is whatever else the tasks have the address of."""
        left = deque(phase for phase in phases if phase.tasks)
        count = sum(len(phase.tasks) for phase in left)
        with SignalsHeld():
            try:
                _run(left)
            except BaseException as error:
                if self._resumes and sum(len(phase.tasks) for phase in left) < count:
                    self._phases, self.tensors, self._versions = left, tensors, _versions_of(tensors)
                    # Kernels hold addresses, which must stay valid even if the user gives a tensor other memory.
                    self._kept = kept, tensors.aliases() if tensors else ()
                    error.add_note(_HALF_DONE if _can_resume(left) else _CANNOT_RESUME)
                raise

    def finish(self, grads: Sequence[Any] = ()) -> bool:
        """Runs what is left. It returns True if that was the rest of a step on these very gradients."""
        if not self._phases:
            return False
        own = self.tensors.grads if self.tensors else ()
        is_retry = len(grads) == len(own) > 0 and all(map(is_, grads, own))
        with SignalsHeld():
            if _can_resume(self._phases) and _versions_of(self.tensors) == self._versions:
                try:
                    _run(self._phases)
                finally:
                    self._versions = _versions_of(self.tensors)
            elif is_retry:
                raise RuntimeError(_CANNOT_RESUME)
            self.abandon()
        return is_retry

    def abandon(self) -> None:
        self._phases, self.tensors, self._kept = deque(), None, None


def _run(phases: deque[Phase]) -> None:
    """A task stays first in line until it has returned."""
    while phases:
        tasks = phases[0].tasks
        while tasks:
            tasks[0]()
            tasks.popleft()
        phases.popleft()


def _versions_of(tensors: StepTensors | None) -> list[int]:
    """They show whether the user has written to the weights, which the rest of a step must then leave alone."""
    return [torch_private.version_of(each) for each in (tensors.params if tensors else ()) if not each.is_inference()]


def _can_resume(phases: deque[Phase]) -> bool:
    """Matrix work overwrites its own input, and the other ranks may have left a collective."""
    return phases[0].work is not Work.MATRIX and not any(phase.spans_ranks for phase in phases)
