"""Cuts tensors into batches of bounded size, each of which is read and written as flat tensors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..operands import Operands, memory_order
from ..rows import RowGradient
from .rounding import signed


def constants(values: Sequence[int], device: torch.device) -> Tensor:
    """An int32 tensor. On CUDA the values go as kernel arguments, which neither syncs nor breaks capture."""
    if device.type != "cuda":
        return torch.tensor(values, dtype=torch.int32, device=device)
    result = torch.zeros(len(values), dtype=torch.int32, device=device)
    torch._foreach_add_(result.unbind(), values)
    return result


class Batch(ABC):
    """Names are "param", "grad" and the keys of the members' state."""

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """In the stored dtype. It may be the user's own memory."""

    @abstractmethod
    def write(self, name: str, values: Tensor) -> None: ...

    @abstractmethod
    def spread(self, per_member: Tensor) -> Tensor:
        """Each member's value, for each of its elements."""

    @abstractmethod
    def indices(self) -> Tensor:
        """Each element's place in its parameter's memory, modulo 2^32."""

    @abstractmethod
    def add_squares(self, sums: Tensor, values: Tensor) -> None:
        """Adds each member's sum of squares to its entry of `sums`."""


class _Piece(NamedTuple):
    member: int
    start: int
    views: dict[str, Tensor]


def tensors_by_name(member: Operands) -> dict[str, Tensor]:
    assert member.grad is not None
    state = {name: tensor for name, tensor in member.state.items() if name != "step"}
    return {"param": member.param, "grad": member.grad, **state}


def cut(views: dict[str, Tensor], limit: int) -> Iterator[dict[str, Tensor]]:
    """Matching views of at most `limit` elements, in the order of the parameter's memory."""
    if all(view.is_contiguous() for view in views.values()):
        return _cut({name: view.view(-1) for name, view in views.items()}, limit)
    order = memory_order(views["param"])
    return _cut({name: view.permute(order) for name, view in views.items()}, limit)


def _cut(views: dict[str, Tensor], limit: int) -> Iterator[dict[str, Tensor]]:
    param = views["param"]
    if param.numel() <= limit:
        if param.numel():
            yield views
    elif param.shape[0] == 1:
        yield from _cut({name: view[0] for name, view in views.items()}, limit)
    else:
        rows = max(1, limit // math.prod(param.shape[1:]))
        for start in range(0, param.shape[0], rows):
            yield from _cut({name: view[start : start + rows] for name, view in views.items()}, limit)


class DenseBatch(Batch):
    """Pieces of neighbouring members, gathered and scattered with `_foreach_copy_`."""

    def __init__(self, pieces: Sequence[_Piece]) -> None:
        self._pieces = pieces
        self._shapes = [piece.views["param"].shape for piece in pieces]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self._device = pieces[0].views["param"].device
        self._members = [piece.member for piece in pieces]
        self._owners: Tensor | None = None

    def read(self, name: str) -> Tensor:
        views = [piece.views[name] for piece in self._pieces]
        if len(views) == 1:
            return views[0].reshape(-1).resolve_neg()
        flat = torch.empty(sum(self._sizes), dtype=views[0].dtype, device=self._device)
        torch._foreach_copy_(self._split(flat), [view.resolve_neg() for view in views])
        return flat

    def write(self, name: str, values: Tensor) -> None:
        torch._foreach_copy_([piece.views[name] for piece in self._pieces], self._split(values))

    def spread(self, per_member: Tensor) -> Tensor:
        if len(self._pieces) == 1:
            return per_member[self._members[0]]
        if self._owners is None:
            self._owners = self._add_per_piece(self._new_indices(torch.zeros), self._members)
        return per_member.index_select(0, self._owners)

    def indices(self) -> Tensor:
        places = accumulate(self._sizes, initial=0)
        shifts = [signed(piece.start - place) for piece, place in zip(self._pieces, places, strict=False)]
        return self._add_per_piece(self._new_indices(torch.arange), shifts)

    def add_squares(self, sums: Tensor, values: Tensor) -> None:
        # sum() is pairwise; the CPU's norm() loses digits on long tensors.
        totals = torch.stack([part.sum() for part in values.square().split(self._sizes)]).to(sums.dtype)
        # A batch never holds two pieces of one member, so no order of additions is left open.
        sums.index_add_(0, constants(self._members, self._device), totals)

    def _split(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split(self._sizes)
        return [part if len(shape) == 1 else part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _new_indices(self, factory: Callable[..., Tensor]) -> Tensor:
        return factory(sum(self._sizes), dtype=torch.int32, device=self._device)

    def _add_per_piece(self, flat: Tensor, values: Sequence[int]) -> Tensor:
        torch._foreach_add_(flat.split(self._sizes), values)
        return flat


def dense_batches(members: Sequence[Operands], limit: int) -> Iterator[Batch]:
    pieces: list[_Piece] = []
    total = 0
    for index, member in enumerate(members):
        start = 0
        for views in cut(tensors_by_name(member), limit):
            size = views["param"].numel()
            if pieces and (total + size > limit or start):
                yield DenseBatch(pieces)
                pieces, total = [], 0
            pieces.append(_Piece(index, start, views))
            total += size
            start += size
    if pieces:
        yield DenseBatch(pieces)


class RowBatch(Batch):
    """Distinct rows of one member, as (rows, width) tensors; row state is (rows, 1)."""

    def __init__(self, member: Operands, rows: RowGradient, ids: Tensor, summed_grad: Tensor) -> None:
        self._tensors = tensors_by_name(member)
        self._rows = rows
        self._ids = ids
        self._grad = summed_grad
        sizes = member.param.shape[: rows.row_dims]
        self._index = (ids,) if rows.row_dims == 1 else torch.unravel_index(ids, sizes or (1,))

    def _table(self, name: str) -> Tensor:
        return self._tensors[name] if self._rows.row_dims else self._tensors[name].unsqueeze(0)

    def read(self, name: str) -> Tensor:
        values = self._grad if name == "grad" else self._table(name)[self._index]
        return values.reshape(len(self._ids), -1)

    def write(self, name: str, values: Tensor) -> None:
        table = self._table(name)
        if name != "output":
            table[self._index] = values.reshape(-1, *table.shape[len(self._index) :])
            return
        # Every mention of a row receives that row's output.
        assert self._rows.ids is not None
        mentioned = self._rows.ids.to(self._ids.dtype).contiguous()
        place = torch.searchsorted(self._ids, mentioned).clamp_(max=len(self._ids) - 1)
        here = self._ids[place] == mentioned
        table[here] = values[place[here]].reshape(-1, *table.shape[1:])

    def spread(self, per_member: Tensor) -> Tensor:
        return per_member[0]

    def indices(self) -> Tensor:
        columns = torch.arange(self._rows.width, device=self._ids.device)
        return (self._ids[:, None] * self._rows.width + columns).to(torch.int32)

    def add_squares(self, sums: Tensor, values: Tensor) -> None:
        sums.add_(values.square().sum())


def row_batches(member: Operands, math_dtype: torch.dtype, limit: int) -> list[Batch]:
    rows, grad = member.rows, member.grad
    assert rows is not None and grad is not None
    if rows.count == 0 or rows.width == 0:
        return []
    if rows.ids is None:
        ids = torch.arange(rows.table_rows, device=grad.device)
    else:
        inside = (rows.ids >= 0) & (rows.ids < rows.table_rows)
        values = grad.reshape(rows.count, rows.width)[inside].to(math_dtype)
        size = (rows.table_rows, rows.width)
        summed = torch.sparse_coo_tensor(rows.ids[inside][None], values, size, check_invariants=False).coalesce()
        ids, grad = summed.indices()[0], summed.values()
    step = max(1, limit // rows.width)
    return [RowBatch(member, rows, ids[at : at + step], grad[at : at + step]) for at in range(0, len(ids), step)]
