"""The Python side of csrc/kernels/tensor.h: the value of an opforge::Tensor, and the check of its indices."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from ..torch_build import import_torch


def span_of(tensor: Any) -> Any:
    """The number of elements from a tensor's first to its last, with the gaps between them."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def may_overlap_itself(tensor: Any) -> bool:
    """Whether some stride fails to step over all that the smaller ones reach. No slice or transpose does that."""
    if tensor.is_contiguous():
        return False
    steps = [(size - 1, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    for at, (_, own) in enumerate(steps):
        if own <= sum(count * stride for other, (count, stride) in enumerate(steps) if other != at and stride <= own):
            return True
    return False


class StrayIndices:
    """With OPFORGE_CHECK_BOUNDS, each call gets such a record, in which its kernel notes the first stray index."""

    def __init__(self, device: Any) -> None:
        torch = import_torch()
        self._words = torch.zeros(8, dtype=torch.int64, device=device)
        self.address: int = self._words.data_ptr()

    def raise_if_any(self, labels: Sequence[str], arguments: Sequence[Any]) -> None:
        """Waits for the kernel, unless it is being captured in a graph."""
        if self._words.is_cuda and import_torch().cuda.is_current_stream_capturing():
            return
        position, dimension, index, is_claimed = self._words.tolist()[4:]
        if not is_claimed:
            return
        label, tensor = labels[position], arguments[position]
        if tensor is None:
            raise IndexError(f"{label} is None, but the kernel used it. Test its data() first.")
        shape = tuple(tensor.shape)
        if not 0 <= dimension < len(shape):
            raise IndexError(f"{label} has the shape {shape}, but the kernel asked for its dimension {dimension}")
        raise IndexError(f"{label} has the shape {shape}, but the kernel used index {index} in dimension {dimension}")


def tensor_value(tensor: Any, rank: int, position: int, strays: StrayIndices | None) -> ctypes.Structure:
    """The opforge::Tensor for a tensor that has been checked, or for None."""
    geometry = [0] * 2 * max(rank, 1) if tensor is None or rank == 0 else [*tensor.shape, *tensor.stride()]
    words = [0 if tensor is None else tensor.data_ptr(), *geometry, *((strays.address, position) if strays else ())]
    return _structure_of(len(words))(*words)


@functools.cache
def _structure_of(word_count: int) -> type[ctypes.Structure]:
    return type(
        "Tensor", (ctypes.Structure,), {"_fields_": [(f"word_{at}", ctypes.c_int64) for at in range(word_count)]}
    )
