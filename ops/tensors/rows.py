"""Parameters seen as rows, and gradients that name some of them (csrc/common/rows.h)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import torch_private

TILE = 64
_FEWEST_BAND_ROWS = 64  # This keeps the bands' sums a small part of the tensor.
_MOST_BANDS = 1024


class Rows(NamedTuple):
    """The first `dims` dimensions number the rows: `matrices` times `height` of them, each of `width` elements."""

    dims: int
    matrices: int
    height: int
    width: int
    stack: int = 1
    """`stack_mean` averages this many neighbouring matrices. Only the fallback can take more than one."""

    @property
    def table_rows(self) -> int:
        return self.matrices * self.height


class RowShape(NamedTuple):
    """Mirrors the struct of this name in csrc/common/rows.h."""

    count: int  # type: ignore[assignment]
    width: int
    table_rows: int
    positions: int
    height: int
    band_rows: int
    bands: int


def table_of(shape: Sequence[int], dims: int = 1) -> Rows:
    """Divides a shape into the rows of an embedding table, which its first `dims` dimensions number."""
    return Rows(dims, 1, math.prod(shape[:dims]), math.prod(shape[dims:]))


def matrices_of(shape: Sequence[int]) -> Rows:
    """Divides a shape into matrices of its last two dimensions.

    A vector is one column, so its shards hold whole rows.
    """
    if len(shape) < 2:
        return table_of(shape, len(shape))
    return Rows(len(shape) - 1, math.prod(shape[:-2]), shape[-2], shape[-1])


def row_shape(rows: Rows, ids: Tensor | None, has_columns: bool) -> RowShape:
    count = 0 if rows.width == 0 else rows.table_rows if ids is None else ids.numel()
    if not has_columns:
        return RowShape(count, rows.width, rows.table_rows, count, rows.height, 1, 1)
    band_rows = min(max(1, rows.height), max(_FEWEST_BAND_ROWS, -(-rows.height // _MOST_BANDS)))
    bands = max(1, -(-rows.height // band_rows))
    positions = rows.matrices * bands if rows.width else 0
    return RowShape(count, rows.width, rows.table_rows, positions, rows.height, band_rows, bands)


def check_range(ids: Tensor, rows: Rows, label: str) -> None:
    """Raises if an id is outside the table. It syncs with a GPU once, and so checks nothing during graph capture."""
    if ids.numel() == 0 or (ids.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    lowest, highest = torch.stack(ids.aminmax()).tolist()
    if lowest < 0 or highest >= rows.table_rows:
        raise IndexError(
            f"the gradient names row {lowest if lowest < 0 else highest} of {label}, "
            f"which has {rows.table_rows} rows. Nothing was changed."
        )


def narrowed(ids: Tensor, table_rows: int) -> Tensor:
    """Converts ids to int32. They are clamped first, so that a wild id cannot wrap around into the table."""
    return ids.clamp(-1, table_rows).to(torch.int32)


class RowScratch(NamedTuple):
    """The tensors that a native kernel needs beside the operands. Each may be None."""

    ids: Tensor | None
    """The ids as sorted int32. The sort is stable, so sums have a fixed order."""
    order: Tensor | None
    partials: Tensor | None
    column_sums: Tensor | None
    """One tensor of shape (matrices, width) for each of the program's column sums."""


def row_scratch(
    shape: RowShape, ids: Tensor | None, column_sums: Sequence[int], dtype: torch.dtype, device: torch.device
) -> RowScratch:
    """Allocates the scratch tensors. `ids` are narrowed already, and `column_sums` has each pass's count of sums."""
    if ids is not None:
        ids, order = ids.sort(stable=True)
        tiles = shape.count // TILE
        return RowScratch(
            ids, order, torch.empty(tiles * shape.width, dtype=dtype, device=device) if tiles else None, None
        )
    if not any(column_sums) or not shape.positions:
        return RowScratch(None, None, None, None)
    partials = torch.empty(shape.positions * max(column_sums) * shape.width, dtype=dtype, device=device)
    sums = torch.zeros(sum(column_sums), shape.positions // shape.bands, shape.width, dtype=dtype, device=device)
    return RowScratch(None, None, partials, sums)


def split_sparse(grad: Tensor) -> tuple[Rows, Tensor, Tensor]:
    """A sparse COO gradient's rows, ids and values, without coalescing it."""
    dims = grad.sparse_dim()
    indices, values = torch_private.sparse_parts(grad.detach() if grad.requires_grad else grad)
    ids = indices[0] if dims else indices.new_zeros(len(values))
    for size, inner in zip(grad.shape[1:dims], indices[1:] if dims > 1 else (), strict=True):
        ids = torch.where((inner >= 0) & (inner < size), ids * size + inner, -1)
    return table_of(grad.shape, dims), ids, values.contiguous()
