"""One parameter's tensors for one step, and the checks that they pass before any kernel sees them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...op_builder.variants import FORMATS, MAX_SLOTS, Variant
from .rows import RowGradient

FORMAT_OF: dict[torch.dtype, str] = {getattr(torch, name): name for name in FORMATS}
HALF_DTYPES = (torch.bfloat16, torch.float16)


@dataclass(slots=True, eq=False)
class Operands:
    """Plain local tensors. `state` maps names to the slots in order, then any "master", "step" and "output"."""

    position: int
    group: int
    variant: Variant
    param: Tensor
    grad: Tensor | None
    """None for a tensor that only keeps its place in a launch table."""
    state: dict[str, Tensor]
    rows: RowGradient | None = None
    exempt_from_decay: bool = False
    tensor_key: int = 0
    master_key: int = 0
    shard_groups: tuple[Any, ...] = ()
    """The process groups over which this tensor's norms are summed."""
    transient: bool = False
    """`grad` was derived from the user's gradient for this step alone."""

    @property
    def slots(self) -> list[Tensor]:
        return list(self.state.values())[: self.variant.slots]

    @property
    def written(self) -> list[Tensor]:
        return [self.param, *self.state.values()]

    def with_tensors(self, param: Tensor, grad: Tensor | None, state: dict[str, Tensor]) -> "Operands":
        return replace(self, param=param, grad=grad, state=state)

    def is_addressable(self) -> bool:
        """Whether a kernel can walk all the tensors with one index."""
        tensors = self.written if self.grad is None else [*self.written, self.grad]
        if any(tensor.is_neg() for tensor in tensors):
            return False
        if all(tensor.is_contiguous() for tensor in tensors):
            return self.rows is None or self.rows.fits_int32
        if self.rows is not None or not is_dense(self.param):
            return False
        strides = _moving_strides(self.param)
        return all(_moving_strides(tensor) == strides for tensor in tensors if tensor.dim())


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions from outermost to innermost."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()


def _moving_strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@functools.cache
def make_variant(dtypes: tuple[torch.dtype, torch.dtype, torch.dtype], slots: int, **flags: bool) -> Variant:
    """`dtypes` are those of the parameter, the gradient and the state."""
    if slots > MAX_SLOTS:
        raise ValueError(f"a rule can keep at most {MAX_SLOTS} state tensors, but this one keeps {slots}")
    param, grad, state = (FORMAT_OF[dtype] for dtype in dtypes)
    return Variant(param, grad, state, slots, **flags).canonical()


def check_dtype(label: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{label} must be a tensor, but is a {type(tensor).__name__}")
    if tensor.dtype not in FORMAT_OF:
        raise TypeError(f"{label} is {tensor.dtype}. Convert it to one of {', '.join(FORMATS)}.")


def check_tensor(
    label: str,
    tensor: Any,
    shape: Sequence[int] | None = None,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    written: bool = True,
) -> None:
    """Raises unless `tensor` is floating-point, strided, backed by memory, and as the arguments say."""
    check_dtype(label, tensor)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{label} has the layout {tensor.layout}. Make it dense with to_dense().")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(
            f"{label} is a {type(tensor).__name__}, whose memory opforge cannot address. "
            "Use a plain tensor or a DTensor, or an optimizer of torch.optim."
        )
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{label} has shape {tuple(tensor.shape)}, but must have {tuple(shape)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{label} is on {tensor.device}. Move it to {device}, where the parameter is.")
    if dtype is not None and tensor.dtype != dtype:
        raise TypeError(f"{label} is {tensor.dtype}. Convert it to {dtype}.")
    if tensor.numel() == 0:
        return
    if tensor.is_meta or _reach(tensor) > tensor.untyped_storage().nbytes() or not tensor.data_ptr():
        raise ValueError(f"{label} has no memory behind it. Materialize it before the step.")
    if written and not tensor.is_contiguous() and 0 in _moving_strides(tensor):
        raise ValueError(f"{label} is an expanded view, whose elements share memory. Clone it.")


def _reach(tensor: Tensor) -> int:
    """How many bytes of its storage a non-empty tensor needs."""
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + span) * tensor.element_size()


def sharing_memory(everything: Sequence[Operands]) -> set[int]:
    """The positions whose written tensors may overlap another's. Updated together, they would race."""
    shared: set[int] = set()
    last_space, last_end, last_position = None, 0, -1
    for space, begin, end, position in sorted(_extents(everything)):
        if space == last_space and begin < last_end:
            shared.update((position, last_position))
        if space != last_space or end > last_end:
            last_space, last_end, last_position = space, end, position
    return shared


def _extents(everything: Sequence[Operands]) -> Iterator[tuple[tuple[int, int], int, int, int]]:
    for operands in everything:
        device = operands.param.get_device()
        for tensor in operands.written:
            if size := tensor.nbytes:
                begin = tensor.data_ptr()
                if not tensor.is_contiguous():
                    size = _reach(tensor) - int(tensor.storage_offset()) * tensor.element_size()
                # On MPS an address is a buffer's handle plus an offset, and compares only within one buffer.
                space = (device, tensor.untyped_storage().data_ptr() if tensor.is_mps else 0)
                yield space, begin, begin + size, operands.position


def check_slots(label: str, param: Tensor, slots: Mapping[str, Any], row_state: bool = False) -> None:
    """The state tensors that a caller passed: the parameter's shape and device, and one dtype."""
    dtype = None
    for index, (name, tensor) in enumerate(slots.items()):
        per_row = row_state and index == len(slots) - 1
        check_tensor(f"{name} of {label}", tensor, param.shape[:1] if per_row else param.shape, param.device, dtype)
        dtype = tensor.dtype
