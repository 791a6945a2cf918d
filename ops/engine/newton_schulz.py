"""Muon's orthogonalization, as torch's batched matrix products.

An iteration is X <- Z X, with Z = a + b R + c R^2 and R = X X^T. For an oblong X the Gram form is cheaper: it follows
the small square alone, as R <- Z R Z^T, and applies the product of several Z to X at once.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...rules.staged import Triple

_ALIGNMENT = 128
_OBLONG = 1.5
"""The ratio of the sides from which the Gram form takes fewer operations."""
_MOST_GROWTH = 200.0
"""Rounding leaves R small negative eigenvalues, which each iteration multiplies by a^2. So R is soon formed anew."""
_FIRST_RUN, _LONGEST_RUN = 2, 3
_LEAST_SPLIT_SIDE = 1024
"""Below this side, the extra launches of a split product cost more than the operations that it saves."""
_MOST_CANCELLATION = 8.0
"""The largest |b / c| for which the square is completed. Beyond it, the result would be a small difference."""


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class NewtonSchulz:
    coefficients: tuple[Triple, ...]
    eps: float | None
    """The least norm, if the matrices have yet to be divided by theirs."""

    def room(self, count: int, rows: int, columns: int) -> int:
        """How many elements of scratch memory `run` needs."""
        side, squares = min(rows, columns), 4 if _is_oblong(rows, columns) else 2
        return aligned(count * rows * columns) + squares * aligned(count * side**2) + _half_side(side) ** 2

    def run(self, matrices: Tensor, written_in: torch.dtype, room: Tensor) -> None:
        """Changes the matrices in place. On entry their bits are those of `written_in`."""
        count, rows, columns = matrices.shape
        is_tall, side, start = rows > columns, min(rows, columns), aligned(matrices.numel())
        square_count, stride = 4 if _is_oblong(rows, columns) else 2, aligned(count * side**2)
        x, spare = matrices, room[: matrices.numel()].view_as(matrices)
        r, z, *others = (
            room[start + at * stride :][: count * side**2].view(count, side, side) for at in range(square_count)
        )
        identity = None
        if half := _half_side(side):
            identity = room[start + square_count * stride :][: half**2].view(half, half).zero_().fill_diagonal_(1)
        if self.eps is not None:
            _normalize(x.view(written_in), spare, self.eps)
            x, spare = spare, x
        for run in self._runs() if others else [[each] for each in self.coefficients]:
            _symmetric_product(*((x.mT, x) if is_tall else (x, x.mT)), r, identity)
            for turn, triple in enumerate(run):
                is_last = turn + 1 == len(run)
                _polynomial(r, triple, z, identity, None if is_last else others[0][:, 0])
                if not is_last:
                    _symmetric_product(torch.bmm(z, r, out=others[0]), z.mT, r, identity)
                if turn > 0:
                    torch.bmm(z, others[1], out=others[0])
                    others.reverse()
                elif len(run) > 1:
                    z, others[1] = others[1], z
            product = others[1] if len(run) > 1 else z
            torch.bmm(*((x, product.mT) if is_tall else (product, x)), out=spare)
            x, spare = spare, x
        if x is not matrices:
            matrices.copy_(x)

    def _runs(self) -> list[list[Triple]]:
        """The iterations between which R is formed anew."""
        runs: list[list[Triple]] = []
        growth = _MOST_GROWTH + 1
        for at, triple in enumerate(self.coefficients):
            if growth > _MOST_GROWTH or at == _FIRST_RUN or len(runs[-1]) == _LONGEST_RUN:
                runs.append([])
                growth = 1
            runs[-1].append(triple)
            growth *= triple[0] ** 2
        return runs


def _is_oblong(rows: int, columns: int) -> bool:
    return max(rows, columns) > _OBLONG * min(rows, columns)


def _half_side(side: int) -> int:
    """Where a square of this side is split into quarters, or 0 if it is too small for that."""
    return aligned(side // 2) if side >= _LEAST_SPLIT_SIDE else 0


def _symmetric_product(left: Tensor, right: Tensor, out: Tensor, identity: Tensor | None, factor: float = 1.0) -> None:
    """With an identity of half the side, it computes three quarters of the product and mirrors the fourth."""
    if identity is None:
        torch.bmm(left, right, out=out)
        return
    upper, lower = slice(len(identity)), slice(len(identity), None)
    for rows, columns in ((upper, slice(None)), (lower, lower)):
        out[:, rows, columns].baddbmm_(left[:, rows], right[:, :, columns], beta=0, alpha=factor)
    # A GPU transposes faster by a product with the identity than by a copy, and as exactly.
    torch.bmm(out[:, upper, lower].mT, identity.expand(len(out), -1, -1), out=out[:, lower, upper])


def _polynomial(r: Tensor, triple: Triple, out: Tensor, identity: Tensor | None, spare: Tensor | None) -> None:
    """Computes a + b R + c R^2. R is spoilt, unless there is `spare` room for its diagonals."""
    (a, b, c), own, results = triple, r.diagonal(dim1=1, dim2=2), out.diagonal(dim1=1, dim2=2)
    if identity is None or abs(b) >= _MOST_CANCELLATION * abs(c):
        torch.baddbmm(r, r, r, beta=b, alpha=c, out=out)
        results.add_(a)
        return
    # Written as c (R + shift)^2 + rest, the polynomial spares baddbmm a copy of R.
    shift = b / (2 * c)
    if spare is not None:
        spare.copy_(own)
    own.add_(shift)
    _symmetric_product(r, r, out, identity, c)
    results.add_(a - c * shift**2)
    if spare is not None:
        own.copy_(spare)


def _normalize(matrices: Tensor, out: Tensor, eps: float) -> None:
    """Each matrix is divided by its largest element first, so that no square leaves the range."""
    dtype = torch.promote_types(out.dtype, torch.float32)
    norm = partial(torch.linalg.vector_norm, dim=(1, 2), keepdim=True, dtype=dtype)
    tiny = torch.finfo(dtype).smallest_normal
    largest = norm(matrices, torch.inf).clamp_(min=tiny)
    torch.div(matrices, largest, out=out)
    out.div_(torch.maximum(norm(out), largest.reciprocal_().mul_(max(eps, tiny))))
