"""Batches of whole rows, for sparse gradients and for rules with state for each row or column."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...tensors.rows import Rows
from ..columns import Columns
from ..operands import Operands
from .batches import ElementBatch, headers_of, names_of, untracked
from .cutting import whole_blocks


class RowBatch(ElementBatch):
    """Distinct rows of one operand, as (rows, width) tensors; row state is (rows, 1).

    The rows are part of one matrix, or are whole `matrices`. `summed_grad` is given for a gradient that names rows.
    """

    _averaged_matrices = 1

    def __init__(
        self, index: int, operands: Operands, ids: Tensor | range, matrices: slice, summed_grad: Tensor | None = None
    ) -> None:
        assert operands.member.rows is not None
        self._index, self._ids, self._matrices, self._grad = index, ids, matrices, summed_grad
        self._rows: Rows = operands.member.rows
        tensors: dict[str, Any] = {"param": operands.param, "grad": operands.grad, **operands.state}
        names = names_of(operands.member.kind)
        self._tensors = dict(zip(names, untracked([tensors[name] for name in names]), strict=True))
        self._named = operands.ids
        kind = operands.member.kind
        self._columns = [kind.keys[at] for at in kind.program.slots_per("column")]
        self.shape = (len(ids), self._rows.width)
        # A gradient that names rows never meets state in blocks.
        start = ids.start * self._rows.width if isinstance(ids, range) else 0
        self._headers = headers_of(operands, start, math.prod(self.shape))

    def read(self, name: str) -> Tensor:
        if name in self._headers:
            return self._headers[name]
        if name in self._columns:
            return self._for_each_row(self._tensors[name].reshape(-1, self._rows.width))
        values = self._grad if name == "grad" and self._grad is not None else self._table(name)[self._places()]
        return values.reshape(self.shape[0], -1)

    def writer(self, name: str, values: Tensor) -> Callable[[], object]:
        if name in self._headers:
            return partial(self._headers[name].copy_, values)
        table = self._table(name)
        if name != "output" or self._named is None:
            places = self._places()
            return partial(table.index_put_, places, values.reshape(-1, *table.shape[len(places) :]))
        # Every mention of a row receives that row's output.
        ids, mentioned = self._id_tensor(), self._named.to(torch.int64).contiguous()
        place = torch.searchsorted(ids, mentioned).clamp_(max=len(ids) - 1)
        here = ids[place] == mentioned
        return partial(table.index_put_, (here,), values[place[here]].reshape(-1, *table.shape[1:]))

    def spread(self, per_operand: Tensor) -> Tensor:
        return per_operand[self._index]

    def indices(self) -> Tensor:
        ids = self._id_tensor()
        return (ids[:, None] * self._rows.width + torch.arange(self._rows.width, device=ids.device)).to(torch.int32)

    def split(self, values: Tensor) -> Iterator[tuple[int, Tensor]]:
        yield self._index, values

    def read_columns(self, sums: Sequence[Tensor | None], index: int) -> Tensor:
        return self._for_each_row(self._own(sums)[index])

    def add_columns(self, sums: Sequence[Tensor | None], index: int, values: Tensor) -> None:
        own = self._own(sums)[index, self._matrices]
        own.add_(values.reshape(len(own), -1, self._rows.width).sum(1))

    def with_stack_means(self) -> "RowBatch":
        other = copy.copy(self)
        vars(other).update(_averaged_matrices=self._rows.stack)
        return other

    def _own(self, sums: Sequence[Tensor | None]) -> Tensor:
        own = sums[self._index]
        assert own is not None
        return own

    def _for_each_row(self, per_matrix: Tensor) -> Tensor:
        if (count := self._averaged_matrices) > 1:
            per_matrix = per_matrix.unflatten(0, (-1, count)).mean(1).repeat_interleave(count, 0)
        own = per_matrix[self._matrices]
        return own[:, None].expand(-1, self.shape[0] // len(own), -1).reshape(self.shape).clone()

    def _table(self, name: str) -> Tensor:
        return self._tensors[name] if self._rows.dims else self._tensors[name].unsqueeze(0)

    def _id_tensor(self) -> Tensor:
        ids = self._ids
        return (
            ids if isinstance(ids, Tensor) else torch.arange(ids.start, ids.stop, device=self._tensors["param"].device)
        )

    def _places(self) -> tuple[Tensor, ...]:
        """Each row's index in every dimension that numbers rows."""
        rest = self._id_tensor()
        places: list[Tensor] = []
        for size in reversed(self._tensors["param"].shape[1 : self._rows.dims]):
            rest, places = rest // size, [rest % size, *places]
        return (rest, *places)


class ColumnBatch(RowBatch):
    """The column state of one operand: one row for each of its matrices."""

    def __init__(self, index: int, operands: Operands) -> None:
        assert operands.member.rows is not None
        super().__init__(index, operands, range(operands.member.rows.matrices), slice(None))

    def writer(self, name: str, values: Tensor) -> Callable[[], object]:
        return partial(self._tensors[name].copy_, values.reshape(self._tensors[name].shape))


def row_batches(everything: Columns, limit: int) -> Iterator[ElementBatch]:
    for index, operands in enumerate(everything):
        rows = operands.member.rows
        assert rows is not None
        if rows.width == 0 or rows.table_rows == 0:
            continue
        most = max(1, limit // rows.width)
        if operands.ids is not None:
            ids, grad = _summed_rows(operands, rows)
            for at in range(0, len(ids), most):
                yield RowBatch(index, operands, ids[at : at + most], slice(1), grad[at : at + most])
            continue
        together = max(1, most // rows.height)
        if operands.member.kind.variant.blocked:
            together = whole_blocks(together, rows.height * rows.width) if rows.matrices > 1 else 1
            most = together * rows.height if together > 1 else whole_blocks(most, rows.width)
        for first in range(0, rows.matrices, together):
            last = min(first + together, rows.matrices)
            for at in range(first * rows.height, last * rows.height, most):
                yield RowBatch(index, operands, range(at, min(at + most, last * rows.height)), slice(first, last))


def _summed_rows(operands: Operands, rows: Rows) -> tuple[Tensor, Tensor]:
    """The distinct ids that lie inside the table, in order, and the sum of each one's rows."""
    ids, grad = operands.ids, operands.grad
    assert ids is not None and grad is not None
    inside = (ids >= 0) & (ids < rows.table_rows)
    values = (
        grad.detach().reshape(len(ids), rows.width)[inside].to(getattr(torch, operands.member.kind.variant.math_dtype))
    )
    size = (rows.table_rows, rows.width)
    summed = torch.sparse_coo_tensor(
        ids[inside][None], values, size, device=grad.device, check_invariants=False
    ).coalesce()
    return summed.indices()[0], summed.values()
