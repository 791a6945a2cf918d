"""Keeps a traced call's tensors sharing exactly the memory that they share in eager mode.

A compiler treats tensors as values. It may give one tensor that is passed twice two copies, or drop a clone and then
pass one tensor twice. A kernel on raw pointers would compute something else in either case.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import torch_private
from .tensors import span_of

OVERLAPS = 0
"""In a list of owners, this marks a tensor that shares only a part of a written tensor's memory."""


def owners_of(tensors: Sequence[Tensor | None], written: Sequence[bool], sees_shape: Sequence[bool]) -> list[int]:
    """Returns each tensor's owner: the position, from 1, of the first written tensor with its memory, or its own."""
    if is_dynamo_compiling():  # Dynamo cannot look at storages, but takes the shape of an operator's result as known.
        return list(torch.ops.opforge.owners_as_shape.default(tensors, written, sees_shape).shape[1:])
    owners = list(range(1, len(tensors) + 1))
    for at, tensor in enumerate(tensors):
        for other, target in enumerate(tensors):
            is_pair = written[other] and other != at and tensor is not None and target is not None
            if is_pair and owners[at] != OVERLAPS and _share_memory(tensor, target):
                if not _are_one(tensor, target, sees_shape[at] or sees_shape[other]):
                    owners[at] = OVERLAPS
                elif owners[at] == at + 1 and (other < at or not written[at]):
                    owners[at] = other + 1
    return owners


def as_in_eager_mode(tensors: Sequence[Any], written: Sequence[bool], owners: Sequence[int]) -> list[Any]:
    """Restores the sharing of eager mode.

    `tensors` has None for each tensor that has another owner. Any overlap among the rest is the compiler's doing, and
    is undone by a clone.
    """
    targets = targets_among(tensors, written)

    def apart(tensor: Any, is_written: bool) -> Any:
        is_clobbered = not is_written and tensor is not None and any(_share_memory(tensor, each) for each in targets)
        return tensor.clone() if is_clobbered else tensor

    return [apart(tensors[owner - 1], written[owner - 1]) for owner in owners]


def targets_among(arguments: Sequence[Any], written: Sequence[bool]) -> list[Tensor]:
    return [each for at, each in enumerate(arguments) if written[at] and each is not None]


def refill_copies(targets: Sequence[Tensor], originals: Sequence[Tensor]) -> None:
    """Where the compiler hands over a copy to be written, makes sure that it holds the original's values.

    Inductor drops the clone in `x[2].clone()`, and then makes its own copy from the start of x. The same tensor,
    passed once more only to be read, arrives rightly. Where it is written in place, the two are one.
    """
    for target, original in zip(targets, originals, strict=True):
        if target.data_ptr() != original.data_ptr():
            target.detach().copy_(original.detach())


def unless_a_view(written: Tensor | None, sees_shape: bool) -> Tensor | None:
    """The tensor that an operator may write: for a view, a clone, which the caller copies back.

    torch finds a written view again from its base and an offset. It loses an offset that depends on a dynamic size,
    and misplaces one in an input that is a view itself. A copy into the view goes through the slicing that made it.
    """
    if written is None or not (torch_private.is_view(written) or _has_offset(written)):
        return written
    # A pointer refuses a tensor that is not contiguous, which a clone would hide.
    return torch.ops.opforge.lasting_clone.default(written) if sees_shape or written.is_contiguous() else written


def _has_offset(tensor: Tensor) -> bool:
    """Whether the tensor may start inside its storage. That shows a view which detach() has hidden from autograd."""
    if is_dynamo_compiling():
        return bool(torch.ops.opforge.has_offset_as_shape.default(tensor).shape[1])
    offset = tensor.storage_offset()
    return not isinstance(offset, int) or offset != 0


def _extent(tensor: Any) -> tuple[Any, Any]:
    start = tensor.storage_offset() * tensor.element_size()
    return start, start + span_of(tensor) * tensor.element_size()


def _share_memory(first: Any, second: Any) -> bool:
    if not torch_private.have_one_storage(first, second):
        return False
    (start, end), (other_start, other_end) = _extent(first), _extent(second)
    return bool(start < other_end and other_start < end) and not _take_turns(first, second, other_start - start)


def _take_turns(first: Any, second: Any, distance: Any) -> bool:
    """Whether each tensor keeps to its own part of every row, as the results of `x.chunk(2, dim=-1)` do."""

    def bytes_in_a_row(tensor: Any, row: Any) -> Any:
        steps = zip(tensor.shape, (stride * tensor.element_size() for stride in tensor.stride()), strict=True)
        return tensor.element_size() + sum((size - 1) * step for size, step in steps if step % row != 0)

    rows = [stride * first.element_size() for stride in first.stride() if stride > 1]
    return any(
        bytes_in_a_row(first, row) <= distance % row and distance % row + bytes_in_a_row(second, row) <= row
        for row in rows
    )


def _are_one(first: Any, second: Any, sees_shape: bool) -> bool:
    """Whether the kernel cannot tell the two apart, so that one may be passed for both."""
    if first.dtype != second.dtype or _extent(first) != _extent(second):
        return False
    return bool(
        first.shape == second.shape and first.stride() == second.stride() if sees_shape else first.is_contiguous()
    )


def _owners_as_shape(tensors: Sequence[Tensor | None], written: Sequence[bool], sees_shape: Sequence[bool]) -> Tensor:
    # The strides are explicit, since the product of the sizes may overflow.
    sizes = (0, *owners_of(tensors, written, sees_shape))
    return torch.empty_strided(sizes, [0] * len(sizes), dtype=torch.bool, device="cpu")


def _has_offset_as_shape(tensor: Tensor) -> Tensor:
    return torch.empty((0, int(_has_offset(tensor))), dtype=torch.bool, device="cpu")


def _contiguous_clone(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


_library = torch.library.Library("opforge", "FRAGMENT")


def _define(name: str, parameters: str, function: Callable[..., Tensor]) -> None:
    _library.define(f"{name}({parameters}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opforge::{name}", function, lib=_library)


_define("owners_as_shape", "Tensor?[] tensors, bool[] written, bool[] sees_shape", _owners_as_shape)
_define("has_offset_as_shape", "Tensor tensor", _has_offset_as_shape)
# Inductor would replace torch's own clone by the view that it was made from.
_define("lasting_clone", "Tensor tensor", _contiguous_clone)
torch.library.register_autograd("opforge::lasting_clone", lambda context, grad: grad, lib=_library)
