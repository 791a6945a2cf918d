"""The frozen descriptions that options are read into."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats.noise import NEAREST, key_of
from ...op_builder.optimizers.variants import Precision
from ...rules.program import Program
from ..drivers.settings import Settings
from ..tensors.checks import FORMAT_OF, HALF_DTYPES
from . import table
from .values import Group, switch

MatrixDims = Callable[[Sequence[int]], tuple[int, ...] | None]
"""Gives the dimensions of a shape that number its matrices' rows and columns, or None if it counts as a vector. Before
those two may stand the dimension along which `stack_mean` averages."""


class Mode(NamedTuple):
    """When an optimizer steps, and where it keeps its state. These options are in no group, and in no checkpoint."""

    step_in_backward: bool
    bucket_bytes: int | None
    clipping: str
    offload: bool | None
    """None keeps a parameter's state where the parameter lives."""

    def check_limit(self, max_grad_norm: float | None) -> None:
        if max_grad_norm and self.step_in_backward and self.clipping != "running":
            raise ValueError(
                "max_grad_norm needs the norm of all gradients, but step_in_backward updates weights before that is "
                "known. Pass clipping='running' to clip by an estimate, or drop one of the two."
            )


class Storage(NamedTuple):
    """How a group's parameters and state are kept."""

    master_weights: bool
    master_bits: int
    """It is 0 for a plain master."""
    state_dtype: torch.dtype | None
    min_8bit_size: int
    fp32_states: bool
    stochastic_rounding: bool
    seed: int

    @classmethod
    def of(cls, group: Group, rounds_stochastically: bool) -> "Storage":
        """`rounds_stochastically` holds where the group does not say."""
        source = {"stochastic_rounding": rounds_stochastically} | group
        values = {name: table.read(name, source) for name in table.names_in(table.Scope.STORAGE)}
        bits = values.pop("master_bits") or 0
        fp32_states = switch("fp32_optimizer_states", group.get("fp32_optimizer_states", False))
        return cls(values.pop("master_weights") or bits > 0, bits, fp32_states=fp32_states, **values)

    @property
    def is_compact(self) -> bool:
        return self.master_bits > 0 or self.state_dtype == torch.int8

    @property
    def rounding(self) -> int:
        """How weights are rounded from their masters: NEAREST, or the key of the noise."""
        return key_of(self.seed) if self.stochastic_rounding else NEAREST

    @property
    def without_noise(self) -> "Storage":
        return self._replace(stochastic_rounding=False, seed=0)

    def precision(self, param: Tensor, grad_dtype: torch.dtype) -> Precision:
        dtype, state = param.dtype, self.state_dtype
        if dtype.is_complex:  # torch has no narrower complex types to keep the state in.
            dtype = state = dtype.to_real()
            grad_dtype = grad_dtype.to_real()
        if state == torch.int8 and (param.numel() < max(1, self.min_8bit_size) or param.dim() == 0):
            state = torch.promote_types(dtype, torch.float32)
        elif state is None:
            widened = dtype == torch.float16 or self.master_weights or self.fp32_states
            state = torch.float32 if widened and dtype in HALF_DTYPES else dtype
        master, bits = self.master_weights and dtype in HALF_DTYPES, self.master_bits * (dtype == torch.bfloat16)
        names = FORMAT_OF[dtype], FORMAT_OF[grad_dtype], table.DTYPE_NAMES[state]
        return Precision(*names, master, self.stochastic_rounding, bits)


class BoundRule(NamedTuple):
    """A rule's program for one group, with the keys under which its slots stand in the state."""

    state_names: tuple[str, ...]
    program: Program


class GroupLayout(NamedTuple):
    """All that the state and the launch plan assume of a group. A new learning rate leaves it as it is."""

    rules: tuple[BoundRule, ...]
    """The rules for parameters of 0, 1, ... dimensions. The last one also serves all that have more."""
    storage: Storage
    exempt_from_decay: frozenset[int]
    """The indices, within the group, of the parameters that get no weight decay."""
    mode: Mode
    holds_tables: bool
    """A row is all that one index of a parameter's first dimension names."""
    matrix_dims: MatrixDims | None = None


class StepOptions(NamedTuple):
    """What one step is asked to do. Each list has an entry for each group."""

    limit: float
    """The limit of clipping, or 0 for none."""
    layouts: list[GroupLayout]
    settings: list[Settings]
    sizes: list[int]
    """How many parameters each group has."""
    pools: Sequence[range]
    """The ranges of groups that share sums over all their parameters, and the slots for the whole optimizer."""
