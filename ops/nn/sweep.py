"""Walks the rows of a head a chunk at a time: logits, their gradient in place, and the products that use it."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ...accelerator import pinned
from ...accelerator.capture import is_capturing
from . import kernels

_CHUNK_BYTES = 2**29
_LEAST_BYTES_FOR_A_CLASS = 4096
"""A chunk has at least 2,048 rows of 16 bits. With fewer, adding to the weight's gradient would wait for memory."""
_MOST_LOGITS = 2**31 - 1
"""Some of cuBLAS's kernels for thin matrices count in 32 bits."""
_ROW_TILE = 128
_ROW_ALIGNMENT = 64
"""A GPU's products are five times slower unless sizes and strides are multiples of 8. So rows of logits are padded to
a multiple of this, and the classes after the last such multiple get small products of their own."""
_MOST_CHUNKS_IN_16_BITS = 8
"""Each chunk rounds the weight's gradient again. Over more chunks than this it is summed in fp32, and chunks are
then twice as long, since that sum has twice the bytes."""
_FP16_HEADROOM = 256.0
"""fp16 logits are stored divided by this, so that they do not overflow before 1.6e7."""
_FP16_GRADIENT_UNIT = 16384.0
"""A logit's gradient is at most 1, and mostly far less. In fp16 it is stored times this, or it would underflow."""


class Head(NamedTuple):
    """The logits are the bias plus each input times its weight's transpose. An adapter is a second such term."""

    inputs: Sequence[Tensor]
    weights: Sequence[Tensor]
    bias: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.weights, *([] if self.bias is None else [self.bias])]

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "Head":
        terms = len(tensors) // 2
        return cls(tensors[:terms], tensors[terms : 2 * terms], tensors[-1] if len(tensors) % 2 else None)


class Settings(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    softcap: float
    """0 for no cap."""
    logit_scale: float
    dtype: torch.dtype
    """The dtype of the products."""


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def gradient_dtype(tensor: Tensor, settings: Settings) -> torch.dtype:
    """An fp16 gradient stays in fp32 until backward has brought the loss scale."""
    return torch.float32 if settings.dtype == torch.float16 else tensor.dtype


def sweep(
    head: Head, target: Tensor, settings: Settings, wanted: Sequence[bool], row_weights: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Returns the loss, and its gradient for each of the head's tensors that is `wanted`.

    With `row_weights`, the gradients are those of the rows' losses times these.
    """
    device, row_count = target.device, len(target)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        # A CUDA graph cannot wait for the host, so there the kernel meets the ignored rows, and finds the mean late.
        is_blind = target.is_cuda and is_capturing()
        rows = None if is_blind else _rows_to_visit(target, settings.ignore_index, len(head.weights[0]))
        if rows is not None:
            target, row_weights = target[rows], None if row_weights is None else row_weights[rows]
        is_mean = settings.reduction == "mean"
        factor = 1 / max(1, len(target)) if is_mean and not is_blind else 1.0
        losses, gradients = _Sweep(head, settings, wanted, len(target)).run(target, rows, row_weights, factor)
        if settings.reduction == "none":
            return losses if rows is None else losses.new_zeros(row_count).index_copy_(0, rows, losses), gradients
        if not (is_mean and is_blind):
            return losses.mean() if is_mean else losses.sum(), gradients
        count = (target != settings.ignore_index).sum()
        for gradient in gradients:
            kernels.scale_unless_by_one(gradient, count.clamp(min=1).to(wide(gradient.dtype)).reciprocal())
        return losses.sum() / count, gradients


def _rows_to_visit(target: Tensor, ignore_index: int, class_count: int) -> Tensor | None:
    """The rows that are not ignored, or None for all. This is the one place where the loss waits for the device."""
    is_kept = target != ignore_index
    is_stray = is_kept & (target != target.clamp(0, class_count - 1))
    kept, strays = torch.stack([is_kept, is_stray]).sum(1).tolist()
    if strays:
        raise IndexError(
            f"target {int(target[is_stray][0])} is out of range for a head with {class_count} classes. Mark padding "
            f"with ignore_index ({ignore_index}), or resize the head if tokens were added to the vocabulary."
        )
    return None if kept == len(target) else is_kept.argsort(descending=True, stable=True)[:kept]


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _most_rows(class_count: int, dtype: torch.dtype) -> int:
    fitting = _CHUNK_BYTES // (class_count * dtype.itemsize) // _ROW_TILE * _ROW_TILE
    return max(fitting, _LEAST_BYTES_FOR_A_CLASS // dtype.itemsize)


def _even_chunk(row_count: int, most_rows: int) -> int:
    """The chunks are as equal as they can be, since a short last one would cost a whole pass over the gradient."""
    chunks = max(1, -(-row_count // most_rows))
    return max(1, min(row_count, _rounded_up(-(-row_count // chunks), _ROW_TILE)))


def _has_wide_products(device: torch.device) -> bool:
    """Whether torch multiplies 16-bit matrices into an fp32 result on the device."""
    return device.type == "cuda" and torch.version.hip is None


def _add_product(total: Tensor, left: Tensor, right: Tensor, factor: float, is_first: bool) -> None:
    """Adds factor * left @ right to `total`, which may have another dtype. The first product ignores what it holds."""
    beta = 0 if is_first else 1
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta, alpha=factor)
    elif total.dtype == torch.float32 and _has_wide_products(total.device) and _has_units_for(left):
        torch.addmm(total, left, right, out_dtype=torch.float32, beta=beta, alpha=factor, out=total)
    else:
        (total.zero_() if is_first else total).add_(left @ right, alpha=factor)


def _has_units_for(matrix: Tensor) -> bool:
    return matrix.dtype == torch.float16 or torch.cuda.get_device_capability(matrix.device) >= (8, 0)


class _Sweep:
    def __init__(self, head: Head, settings: Settings, wanted: Sequence[bool], row_count: int) -> None:
        self._head, self._settings, device = head, settings, head.inputs[0].device
        is_widened = settings.dtype == torch.float16 and not _has_wide_products(device)
        self._dtype = dtype = torch.float32 if is_widened else settings.dtype
        # Products are stored divided by this, which also leaves the kernel a scale that is not negative.
        self._divisor = math.copysign(_FP16_HEADROOM if dtype == torch.float16 else 1.0, settings.logit_scale)
        # A product would read an offloaded weight over the bus many times.
        self._weights = [weight.to(dtype, copy=pinned.holds(weight)) for weight in head.weights]
        self._bias = None if head.bias is None else (head.bias / self._divisor).to(dtype)
        class_count = len(head.weights[0])
        aligned = class_count - class_count % _ROW_ALIGNMENT
        # The few classes at the end come first, so that the input's gradient is rounded only once at its full size.
        self._classes = [it for it in (slice(aligned, class_count), slice(0, aligned)) if it.stop > it.start]
        most_rows = _most_rows(class_count, dtype)
        is_summed_wide = dtype.itemsize == 2 and row_count > _MOST_CHUNKS_IN_16_BITS * most_rows
        has_wide_sum = is_summed_wide and any(wanted[len(head.inputs) : 2 * len(head.inputs)])
        addressable = max(1, _MOST_LOGITS // _rounded_up(class_count, _ROW_ALIGNMENT))
        self._chunk = min(addressable, _even_chunk(row_count, 2 * most_rows if has_wide_sum else most_rows))
        self._sums: list[Tensor | None] = [None] * len(wanted)
        for at, tensor in enumerate(head.tensors):
            if wanted[at]:
                is_input, own = at < len(head.inputs), gradient_dtype(tensor, settings)
                is_wide = tensor is head.bias or (is_summed_wide and not is_input)
                is_covered = row_count == len(tensor) if is_input else row_count > 0 and tensor is not head.bias
                make = tensor.new_empty if is_covered else tensor.new_zeros
                self._sums[at] = make(tensor.shape, dtype=wide(own) if is_wide else own)

    def run(
        self, target: Tensor, rows: Tensor | None, row_weights: Tensor | None, factor: float
    ) -> tuple[Tensor, list[Tensor]]:
        """`target` and `row_weights` have been cut down to `rows`. `factor` multiplies the gradients."""
        losses = target.new_empty(len(target), dtype=wide(self._dtype))
        if row_weights is None and any(each is not None for each in self._sums):
            unit = _FP16_GRADIENT_UNIT if self._dtype == torch.float16 else 1.0
            row_weights, factor = losses.new_full((), unit).expand(len(target)), factor / unit
        self._visit_chunks(target, rows, row_weights, factor * self._settings.logit_scale, losses)
        sums = zip(self._sums, self._head.tensors, strict=True)
        return losses, [each.to(gradient_dtype(tensor, self._settings)) for each, tensor in sums if each is not None]

    def _visit_chunks(
        self, target: Tensor, rows: Tensor | None, row_weights: Tensor | None, factor: float, losses: Tensor
    ) -> None:
        settings, class_count = self._settings, len(self._weights[0])
        room = target.new_empty((self._chunk, _rounded_up(class_count, _ROW_ALIGNMENT)), dtype=self._dtype)
        scale = settings.logit_scale * self._divisor
        for start in range(0, len(target), self._chunk):
            span = slice(start, min(start + self._chunk, len(target)))
            own_rows, logits = span if rows is None else rows[span], room[: span.stop - start, :class_count]
            inputs = [each[own_rows].to(self._dtype) for each in self._head.inputs]
            self._find_logits(inputs, logits)
            kernels.logits_to_gradient(
                *(logits, target[span], None if row_weights is None else row_weights[span], losses[span]),
                *(settings.ignore_index, scale, settings.softcap, settings.label_smoothing),
            )
            self._add_gradients(inputs, logits, own_rows, factor, is_first=start == 0)

    def _find_logits(self, inputs: Sequence[Tensor], logits: Tensor) -> None:
        for classes, (at, weight) in product(self._classes, enumerate(self._weights)):
            own, factor = logits[:, classes], 1 / self._divisor
            if at == 0 and self._bias is not None:
                torch.addmm(self._bias[classes], inputs[at], weight[classes].T, alpha=factor, out=own)
            else:
                _add_product(own, inputs[at], weight[classes].T, factor, is_first=at == 0)

    def _add_gradients(
        self, inputs: Sequence[Tensor], of_logits: Tensor, rows: slice | Tensor, factor: float, is_first: bool
    ) -> None:
        terms = len(inputs)
        for hidden, weight, of_input, of_weight in zip(
            inputs, self._weights, self._sums[:terms], self._sums[terms : 2 * terms], strict=True
        ):
            if of_input is not None:
                own = of_input[rows] if isinstance(rows, slice) else of_input.new_empty(hidden.shape)
                for at, classes in enumerate(self._classes):
                    _add_product(own, of_logits[:, classes], weight[classes], factor, is_first=at == 0)
                if not isinstance(rows, slice):
                    of_input.index_copy_(0, rows, own)
            if of_weight is not None:
                for classes in self._classes:
                    _add_product(of_weight[classes], of_logits[:, classes].T, hidden, factor, is_first)
        if self._bias is not None and (of_bias := self._sums[-1]) is not None:
            # A product with ones sums in fp32, where sum(dtype=) might first copy the whole chunk into fp32.
            _add_product(of_bias[None], of_logits.new_ones(1, len(of_logits)), of_logits, factor, is_first=False)
