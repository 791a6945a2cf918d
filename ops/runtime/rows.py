"""Gradients that name rows of their parameter."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

TILE = 64  # as in csrc/common/runs.h


@dataclass(frozen=True, slots=True)
class RowGradient:
    """The parameter is `table_rows` rows of `width`; row i of the gradient belongs to row `ids[i]`."""

    ids: Tensor | None
    """Unsorted, and may repeat. None means every row, in order."""
    table_rows: int
    width: int
    row_dims: int = 1
    """How many leading dimensions of the parameter number its rows."""

    @property
    def count(self) -> int:
        return self.table_rows if self.ids is None else self.ids.numel()

    @property
    def fits_int32(self) -> bool:
        return self.table_rows < 2**31

    def check_range(self, label: str) -> None:
        """Syncs with a GPU once; not during graph capture, where it cannot."""
        ids = self.ids
        if ids is None or ids.numel() == 0 or (ids.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        lowest, highest = torch.stack(ids.aminmax()).tolist()
        if lowest < 0 or highest >= self.table_rows:
            raise IndexError(
                f"the gradient names row {lowest if lowest < 0 else highest} of {label}, "
                f"which has {self.table_rows} rows. Nothing was changed."
            )

    def sorted_ids(self) -> tuple[Tensor, Tensor] | None:
        """int32 ids in order, and where each came from. The sort is stable, so sums have a fixed order."""
        if self.ids is None:
            return None
        # Clamped first, so that a wild id cannot wrap around into the table.
        ids, order = self.ids.clamp(-1, self.table_rows).to(torch.int32).sort(stable=True)
        return ids, order


def rows_of(param: Tensor, ids: Tensor | None) -> RowGradient:
    return RowGradient(ids, param.shape[0], math.prod(param.shape[1:]))


def split_sparse(grad: Tensor) -> tuple[RowGradient, Tensor]:
    """A sparse COO gradient's rows and values, without coalescing it."""
    row_dims = grad.sparse_dim()
    sizes = grad.shape[:row_dims]
    indices = grad._indices()
    ids = indices[0] if row_dims else indices.new_zeros(grad._nnz())
    for size, inner in zip(sizes[1:], indices[1:], strict=True):
        ids = torch.where((inner >= 0) & (inner < size), ids * size + inner, -1)
    rows = RowGradient(ids, math.prod(sizes), math.prod(grad.shape[row_dims:]), row_dims)
    return rows, grad._values().contiguous()
