"""One parameter's checked tensors for one step, and what a plan remembers of them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats.blocks import headers_key
from ...formats.masters import LOW_KEY
from ...op_builder.optimizers.variants import Variant
from ...rules.program import Program
from ...rules.staged import StagedProgram
from ..tensors.checks import FORMAT_OF
from ..tensors.memory import Extent, extents_of, is_dense, moving_strides, overlapping
from ..tensors.rows import Rows, matrices_of


class Kind(NamedTuple):
    """The facts that the members of one launch have in common."""

    runs_on: torch.device
    """The device on which the kernel runs. The state may live elsewhere (ops/state/residence.py)."""
    program: Program
    variant: Variant
    keys: tuple[str, ...]
    """The keys of the state: the slots in order, then any master, headers of blocks, "step" and "output"."""
    addressable: bool
    """Whether a kernel can walk all the tensors with one index."""
    transient: bool
    """Whether the gradient is derived from the user's at each step, as a sparse, redistributed or symbolic one is."""
    shard_groups: tuple[Any, ...]
    """The process groups over which sums of the whole tensor are added."""
    column_groups: tuple[Any, ...]
    """The process groups over which a matrix's rows are spread."""


class BatchKey(NamedTuple):
    """Names the tensors whose matrices a staged program works on together. It is the same on every rank."""

    first_position: int
    shape: tuple[int, ...]
    placement: Any


def batch_elements(device: torch.device) -> int:
    """The most elements in a batch on one rank, unless a single tensor has more. A GPU needs many to be busy."""
    return 1 << (22 if device.type == "cpu" else 26)


class Member(NamedTuple):
    """All that a plan knows of one parameter. It holds no tensor, so a plan keeps no memory alive."""

    position: int
    group: int
    exempt_from_decay: bool
    kind: Kind
    rows: Rows | None
    whole: tuple[int, int, int]
    """The size of the unsharded tensor, and the height and width of its matrices."""
    tensor_key: int
    master_key: int
    extents: tuple[Extent, ...]
    batch: BatchKey | None

    def fits_sparse(self, values: Tensor, rows: Rows | None) -> bool:
        """Whether a sparse gradient's contiguous values are of the sort that this member was checked with."""
        alike = rows == self.rows and FORMAT_OF[values.dtype] == self.kind.variant.grad.dtype
        return alike and self.kind.addressable and not values.is_neg()


@dataclass(slots=True, eq=False)
class Operands:
    """A member's plain local tensors, for one step."""

    member: Member
    param: Tensor
    grad: Tensor | None
    """The gradient, or None for a tensor that only keeps its place in a launch table."""
    state: dict[str, Tensor]
    ids: Tensor | None = None
    """The parameter's row for each row of the gradient. The ids are unsorted and may repeat. None means every row."""
    index: int = 0
    """The member's place in its launch set."""
    table_label: str | None = None
    """The parameter's name in an error, if the ids must be seen to lie in the table before any weight changes."""

    @property
    def slots(self) -> list[Tensor]:
        return list(self.state.values())[: len(self.member.kind.variant.slots)]

    @property
    def headers(self) -> dict[int, Tensor]:
        kind = self.member.kind
        return {at: self.state[headers_key(kind.keys[at])] for at in kind.variant.blocked}

    @property
    def master(self) -> Tensor | None:
        return self.state.get("master" if "master" in self.state else LOW_KEY)


def make_operands(
    program: Program,
    variant: Variant,
    param: Tensor,
    grad: Tensor,
    state: dict[str, Tensor],
    *,
    runs_on: torch.device | None = None,
    position: int = 0,
    group: int = 0,
    exempt_from_decay: bool = False,
    rows: Rows | None = None,
    ids: Tensor | None = None,
    transient: bool = False,
    groups: tuple[tuple[Any, ...], tuple[Any, ...]] = ((), ()),
    whole_shape: Sequence[int] | None = None,
    keys: tuple[int, int] = (0, 0),
    batch: BatchKey | None = None,
) -> Operands:
    """Describes tensors that have been checked.

    `groups` are a Kind's process groups, and `keys` are a Member's keys of noise.
    """
    written = [param, *state.values()]
    if blocked := variant.blocked:
        headers = {headers_key(list(state)[at]) for at in blocked}
        walked = [param, *(tensor for key, tensor in state.items() if key not in headers), grad]
        addressable = _is_addressable(walked, rows)
    else:
        addressable = _is_addressable([*written, grad], rows)
    shape = param.shape if whole_shape is None else whole_shape
    if isinstance(program, StagedProgram):
        addressable &= holds_matrices(program, param, is_sharded=bool(groups[0]))
        shape = shape if program.stacked else (shape[0], math.prod(shape[1:]))
    is_transient = transient or ids is not None
    kind = Kind(runs_on or param.device, program, variant, tuple(state), addressable, is_transient, *groups)
    matrices = matrices_of(shape)
    # Means divide by these sizes, so none may be 0.
    whole = (max(1, math.prod(shape)), max(1, matrices.height), max(1, matrices.width))
    member = Member(position, group, exempt_from_decay, kind, rows, whole, *keys, tuple(extents_of(written)), batch)
    return Operands(member, param, grad, state, ids)


def holds_matrices(program: StagedProgram, dense: Tensor, is_sharded: bool) -> bool:
    """Whether a tensor's memory can be read as its matrices. Channels-last only reorders their columns."""
    if dense.is_contiguous():
        return True
    return not (program.stacked or is_sharded) and dense.stride(0) * dense.shape[0] == dense.numel()


def _is_addressable(tensors: Sequence[Tensor], rows: Rows | None) -> bool:
    if any(tensor.is_neg() for tensor in tensors) or (rows is not None and rows.stack > 1):
        return False
    if all(tensor.is_contiguous() for tensor in tensors):
        return rows is None or rows.table_rows < 2**31
    if rows is not None or not is_dense(tensors[0]):
        return False
    strides = moving_strides(tensors[0])
    return all(moving_strides(tensor) == strides for tensor in tensors if tensor.dim())


def sharing_memory(members: Iterable[Member]) -> tuple[set[int], set[int]]:
    """The positions of members that may write into another's memory, and of those that may overlap themselves."""
    return overlapping((*extent, each.position) for each in members for extent in each.extents)
