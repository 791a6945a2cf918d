"""A program is all that builders and drivers know of a rule."""

import functools
import math
from functools import cached_property
from typing import NamedTuple

from ..formats.blocks import Blocked, Grid
from ..formats.corrections import FUNCTIONS, Correction

MAX_SLOTS = 16
"""Metal binds at most 31 buffers, and its driver needs the other 15 for itself."""


AVERAGE = "ema"
"""An AveragingProgram adds a slot of this name."""


def trial_fraction(index: int) -> float:
    """Returns a value between 0 and 1 on which to try a kernel.

    Each index gives another value, so that two numbers cannot be swapped unseen. No value is round, because a fused
    multiply-add moves exact ties.
    """
    return 1 / (math.pi + index)


class SlotLayout(NamedTuple):
    name: str
    per: str = "element"
    holds_weights: bool = False
    squares: bool = False
    is_average: bool = False
    compact: Blocked | str = Grid(signed=True)
    """The slot's format under `state_dtype="int8"`, or the name of a dtype if 8 bits will not do."""
    corrections: tuple[Correction, ...] = ()


class Measure(NamedTuple):
    """A pass before the update, which sums what later passes need."""

    is_norm: tuple[bool, ...]
    """For each sum that the pass takes over the tensor, this says whether it is a sum of squares."""
    column_sums: int = 0
    maxima: int = 0
    """These bits mark the terms of which the pass takes the largest, and no sum."""
    total_count: int = 0
    """This many of the last sums go on across all of the optimizer's parameters."""


class Program:
    """A rule whose slots and switches are decided. csrc/common/program.h is the contract of its text.

    A TracedProgram comes from a rule's function. An AveragingProgram and a StagedProgram are built on other programs.
    """

    name: str
    slots: tuple[SlotLayout, ...]
    measures: tuple[Measure, ...]
    number_count: int
    """The host computes this many values from a group's keywords."""
    coefficient_count: int
    """A kernel computes this many values once for each tensor."""
    row_mean_count: int = 0
    new_row_means: tuple[int, ...] = ()
    """For each pass of a program with columns, this has the bits of the row means that no earlier pass needs."""
    reads_shape: bool = False
    has_ratio: bool = False
    commons: tuple[str, ...] = ()
    """The names of the slots that hold one number for the whole optimizer. They are not among `slots`."""
    awaits_totals: bool = False
    """Whether a weight or a parameter's state follows from a sum over the whole optimizer in the same step."""
    continues_a_step: bool = False
    """Whether another program has counted the step already."""

    @property
    def rule_program(self) -> "Program":
        """The TracedProgram on which this program is built. Its slots come first."""
        return self

    @functools.cached_property
    def averaging(self) -> "Program":
        return AveragingProgram(self)

    @functools.cached_property
    def on_single_elements(self) -> "Program":
        """A program without rows that gives the same results for matrices of one element, or else this one."""
        return self

    def trial_numbers(self) -> list[tuple[float, ...]]:
        """Lists sets of numbers on which this program's kernels can be compared with the fallback."""
        raise NotImplementedError(f"a {type(self).__name__} has no kernels of its own")

    def writes(self, slot: int) -> bool:
        """Says whether a step may change the slot."""
        return True

    def slots_per(self, *kinds: str) -> list[int]:
        return [index for index, slot in enumerate(self.slots) if slot.per in kinds]

    @cached_property
    def corrections(self) -> list[Correction]:
        """The corrections that slots in 8 bits get before they are encoded, in order."""
        found = [each for slot in self.slots for each in slot.corrections]
        return [each for name in FUNCTIONS for each in found if each.name == name]

    @property
    def sum_width(self) -> int:
        """Each pass has room for this many sums over a tensor."""
        most = max((len(measure.is_norm) for measure in self.measures), default=0)
        return max(2, most + most % 2)  # CUDA reads the sums in pairs.

    @property
    def column_sum_count(self) -> int:
        return sum(measure.column_sums for measure in self.measures)

    @cached_property
    def total_count(self) -> int:
        return sum(measure.total_count for measure in self.measures)

    @cached_property
    def spans_parameters(self) -> bool:
        return bool(self.commons or self.total_count)

    @cached_property
    def has_columns(self) -> bool:
        return bool(self.column_sum_count or self.slots_per("column"))

    @cached_property
    def walks_rows(self) -> bool:
        """Says whether a kernel must know each element's row, even for a dense gradient."""
        return bool(self.row_mean_count or self.slots_per("row") or self.has_columns)


class AveragingProgram(Program):
    """Adds a moving average of the stored weights to a program, as one more slot, with its gain as the last number.

    The drivers update that slot, since only they know how the weights were rounded.
    """

    def __init__(self, program: Program) -> None:
        vars(self).update({name: getattr(program, name) for name in Program.__annotations__})
        self._program = program
        self.slots = (*program.slots, SlotLayout(AVERAGE, holds_weights=True, is_average=True))
        self.number_count = program.number_count + 1

    @property
    def rule_program(self) -> Program:
        return self._program

    @functools.cached_property
    def on_single_elements(self) -> Program:
        return self._program.on_single_elements.averaging

    def trial_numbers(self) -> list[tuple[float, ...]]:
        return [(*numbers, trial_fraction(0)) for numbers in self._program.trial_numbers()]

    def writes(self, slot: int) -> bool:
        return self.slots[slot].is_average or self._program.writes(slot)
