"""The interface between a step and a backend: a Driver builds kernels, and a Launch runs them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, repeat
from typing import Any, ClassVar

import torch
from torch import Tensor

from ... import torch_private
from ...op_builder import BuildError, OptimizerBuilder
from ...op_builder.optimizers.variants import Variant
from ...rules.program import Measure, Program
from ..tensors import norms
from .columns import Columns
from .operands import Operands
from .settings import Settings

Writes = list[Callable[[], object]]
Task = Callable[[], object]
"""A piece of a step. One that raises has changed nothing that running it again would change a second time."""


class Storing:
    """A task that first computes all its writes. If a write fails, a retry repeats those, and computes nothing anew."""

    def __init__(self, find_writes: Callable[..., Writes], *arguments: Any) -> None:
        self._find_writes = functools.partial(find_writes, *arguments)
        self._writes: Writes = []

    def __call__(self) -> None:
        self._writes = self._writes or self._find_writes()
        # Kernels write to any tensor. Outside this mode, torch refuses those made in it, and those that require grad.
        with torch_private.inference_mode(True):
            for write in self._writes:
                write()
        self._writes = []


def constants(values: Sequence[int], device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """Makes a tensor of the values. On CUDA they go as kernel arguments, which neither syncs nor breaks a capture."""
    if device.type != "cuda":
        return torch.tensor(values, dtype=dtype, device=device)
    result = torch.zeros(len(values), dtype=dtype, device=device)
    torch_private.add_to_each(result.unbind(), values)
    return result


class Launch(ABC):
    """The tensors of one launch set, on one backend.

    A step calls `configure`, then `grad_measures` if it clips, and then runs the `tasks` of each pass in turn.
    `control` is None, or a wide tensor on the device: a factor for all gradients, and a flag that skips the step.
    """

    backend: ClassVar[str]
    has_table: ClassVar[bool] = False

    def __init__(self, library: Any, operands: Columns, ratios: Tensor | None) -> None:
        self.library = library
        self.kind = kind = operands.kind
        self.device, self.program, self.variant = kind.runs_on, kind.program, kind.variant
        self.positions = [each.position for each in operands.members]
        self.ratios = ratios
        """The launch set's ratios, if the program publishes one. An update writes at each operand's `index`."""
        self.indices = list(operands.indices)
        self.sums: Sequence[Tensor] = ()
        """For each pass that measures, a row of sums for each operand. Norms are measures (ops/tensors/norms.py)."""
        self.commons: Tensor | None = None
        """For each operand, a row for the optimizer's slots. The step fills it before the first pass."""
        self.new_commons: Tensor | None = None
        """The same rows after the update. An operand that was not updated leaves its row as it was filled."""
        self.column_sums: Sequence[Tensor | None] = [None] * len(operands)
        """For each operand, a tensor of shape (matrices, width) for each of the program's column sums."""

    @abstractmethod
    def configure(self, settings: Sequence[Settings], step: int) -> None:
        """Takes every group's settings, and the step count for members that keep none."""

    @abstractmethod
    def grad_measures(self, control: Tensor | None) -> Tensor:
        """The measure of each operand's gradient, after its factors."""

    @abstractmethod
    def tasks(self, index: int, control: Tensor | None) -> list[Task]:
        """The tasks of one pass. The passes are each of the program's measures in turn, and then the update.

        Pass 0 counts the step, unless the program continues one.
        """

    def vouches_for_ids(self) -> bool:
        """Whether all of the launch's row ids are known to lie in their tables. It may wait for the device."""
        return not self.variant.rows

    def clip(self, measures: Tensor, limit: float, scaling: Tensor | None, record: Tensor) -> Tensor:
        """Returns a clipped step's control, given its gradients' measures and the control of any loss scaling.

        It notes the step in `record`.
        """
        norm = norms.norm_from(norms.join(measures))
        # The difference is NaN unless the norm is finite.
        factor, skip = norms.clip_factor(norm, limit), norm - norm != 0
        if scaling is not None:
            factor, skip = scaling[0] * factor, skip | (scaling[1] != 0)
        norms.note_step(record, norm, skip)
        return torch.stack([factor, skip.to(norm.dtype)])

    @functools.cached_property
    def position_tensor(self) -> Tensor:
        return constants(self.positions, self.device, torch.int64)

    def partial_sums(self, index: int) -> Iterator[tuple[int, tuple[Any, ...], Tensor]]:
        """Yields each sum that a pass took over this rank's shard, to be completed in place.

        Each item has the position, the process groups and the sums.
        """
        measure, first = self.program.measures[index], sum(each.column_sums for each in self.program.measures[:index])
        for run in _runs(measure, of_maxima=False):
            yield from zip(self.positions, repeat(self.kind.shard_groups), self.sums[index][:, run].unbind())
        for position, columns in zip(self.positions, self.column_sums, strict=True):
            if measure.column_sums and self.kind.column_groups and columns is not None:
                yield position, self.kind.column_groups, columns[first : first + measure.column_sums]

    def partial_maxima(self, index: int) -> Iterator[tuple[int, tuple[Any, ...], Tensor]]:
        """As `partial_sums`, for the terms of which the pass has kept the largest."""
        for run in _runs(self.program.measures[index], of_maxima=True):
            yield from zip(self.positions, repeat(self.kind.shard_groups), self.sums[index][:, run].unbind())


def _runs(measure: Measure, of_maxima: bool) -> Iterator[slice]:
    """The runs of a pass's terms that are maxima, or that are not."""
    for is_maximum, run in groupby(range(len(measure.is_norm)), lambda at: bool(measure.maxima >> at & 1)):
        if is_maximum == of_maxima:
            terms = list(run)
            yield slice(terms[0], terms[-1] + 1)


class Driver(ABC):
    """Builds native kernels for one device."""

    LAUNCH: ClassVar[type[Launch]]

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def name(self) -> str:
        """The name that `backends` reports."""
        return self.LAUNCH.backend

    @abstractmethod
    def circumstances(self) -> tuple[Any, ...]:
        """The facts, beside the source, that could change the outcome of a build."""

    @abstractmethod
    def readiness(self, builder: OptimizerBuilder) -> str:
        """Returns "prebuilt", "cached" or "buildable", or raises BuildError. It compiles no op."""

    def load_ready(
        self, builder: OptimizerBuilder, program: Program, variants: Sequence[Variant]
    ) -> dict[Variant, Any]:
        """Loads the libraries that need no compiling, for those of `variants` that have one and any others in them."""
        return {}

    @abstractmethod
    def build(
        self, builder: OptimizerBuilder, program: Program, variants: Sequence[Variant], verbose: bool
    ) -> dict[Variant, Any]:
        """Builds libraries for `variants` and for any that are compiled with them, or raises BuildError.

        A variant that fails alone has its BuildError in place of a library.
        """

    def takes_rows_of(self, width: int, variant: Variant) -> bool:
        """Whether the variant's kernels can walk rows of this width. Others take the fallback, with no warning."""
        return True

    def refusal(self, operands: Operands) -> BuildError | None:
        """The reason why these tensors, though addressable, are beyond this backend's kernels, or None."""
        return None
