"""The loss of a linear head, without its logits: the public function, its checks, and its place in autograd."""

import math
import numbers
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from . import kernels
from .sweep import Head, Settings, gradient_dtype, sweep, wide

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, without ever holding all the logits.

    The loss is in fp32, or in fp64 for fp64 tensors. Ignored rows and frozen tensors cost no matrix products.

    Args:
        input: of shape (..., width).
        linear_weight: of shape (classes, width).
        target: each row's class, of shape (...). One that is out of range raises IndexError.
        linear_bias: of shape (classes,).
        reduction: "mean" over the rows that are not ignored, "sum" or "none".
        ignore_index: the target of a row that does not count.
        label_smoothing: as in torch.
        softcap: the scaled logits become `softcap * tanh(logits / softcap)`, as in Gemma.
        logit_scale: multiplies the logits, as in Granite and Cohere.
    """
    head = Head([input], [linear_weight], linear_bias)
    return loss_of_head(head, target, reduction, ignore_index, label_smoothing, softcap, logit_scale)


def loss_of_head(
    head: Head,
    target: Tensor,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
    softcap: float | None,
    logit_scale: float,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`dtype` is that of the products. By default it is the tensors' own, or that of autocast."""
    if torch_private.is_transforming():
        raise RuntimeError(
            "linear_cross_entropy works with backward() and torch.autograd.grad, but not with torch.func or "
            "forward-mode differentiation. There, use torch's cross_entropy on the logits."
        )
    _check_tensors(head, target)
    _check_numbers(reduction, label_smoothing, softcap, logit_scale)
    numbers = float(label_smoothing), float(softcap or 0), float(logit_scale)
    ignored = -100 if ignore_index is None else ignore_index
    settings = Settings(reduction, ignored, *numbers, dtype or _product_dtype(head))
    flat = head._replace(inputs=[each.reshape(target.numel(), each.shape[-1]) for each in head.inputs])
    # A reduced loss finds its gradients at once, and backward only scales them. That spares a fourth product.
    wanted = [torch.is_grad_enabled() and each.requires_grad and reduction != "none" for each in flat.tensors]
    loss: Tensor = _sweep(flat.tensors, target.reshape(-1).long(), None, wanted, *settings)[0]
    return loss.view(target.shape) if reduction == "none" else loss


def _check_tensors(head: Head, target: Tensor) -> None:
    hidden, weight = head.inputs[0], head.weights[0]
    named = {"input": hidden, "linear_weight": weight, "target": target}
    for name, tensor in (named if head.bias is None else named | {"linear_bias": head.bias}).items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")
        if hasattr(tensor, "device_mesh") or tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a plain, dense tensor. For a DTensor, pass its full_tensor().")
        if tensor.device != hidden.device:
            raise ValueError(f"{name} is on {tensor.device}, but input is on {hidden.device}. Move it there.")
        if name != "target" and tensor.dtype not in _DTYPES:
            raise TypeError(f"{name} is {tensor.dtype}. Convert it to float32, bfloat16, float16 or float64.")
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(
            f"target must hold class indices, but is {target.dtype}. For probabilities, use torch's cross_entropy."
        )
    if weight.dim() != 2 or weight.shape[0] == 0 or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"input must have the shape (..., width), and linear_weight (classes, width) with at least one class, but "
            f"they have {tuple(hidden.shape)} and {tuple(weight.shape)}"
        )
    if target.shape != hidden.shape[:-1]:
        raise ValueError(
            f"target must have a class for each row of input, {tuple(hidden.shape[:-1])}, but has {tuple(target.shape)}"
        )
    if head.bias is not None and head.bias.shape != weight.shape[:1]:
        raise ValueError(f"linear_bias must have the shape ({weight.shape[0]},), but has {tuple(head.bias.shape)}")


def _check_numbers(reduction: str, label_smoothing: float, softcap: float | None, logit_scale: float) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', but got {reduction!r}")
    for name, value in (("label_smoothing", label_smoothing), ("softcap", softcap), ("logit_scale", logit_scale)):
        if isinstance(value, Tensor):
            raise TypeError(f"{name} must be a Python number. To learn a scale, multiply input by it.")
        if not (isinstance(value, numbers.Real) or (name == "softcap" and value is None)):
            raise TypeError(f"{name} must be a number, but got {value!r}. Leave it out for its default.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, but got {label_smoothing}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap, but got {softcap}")
    if not -math.inf < logit_scale < math.inf:
        raise ValueError(f"logit_scale must be finite, but got {logit_scale}")


def _product_dtype(head: Head) -> torch.dtype:
    dtypes, device_type = [each.dtype for each in head.tensors], head.inputs[0].device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(device_type)
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise TypeError(
            f"input, linear_weight and linear_bias must have one dtype, but have {dtypes}. "
            "Convert them, or call this under torch.autocast."
        )
    return dtypes[0]


@torch.library.custom_op("opforge::linear_cross_entropy", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _sweep(
    tensors: Sequence[Tensor],
    target: Tensor,
    row_weights: Tensor | None,
    wanted: Sequence[bool],
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    softcap: float,
    logit_scale: float,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Returns the loss and then the gradients that are wanted. To torch.compile it is one opaque operator."""
    settings = Settings(reduction, ignore_index, label_smoothing, softcap, logit_scale, dtype)
    loss, gradients = sweep(Head.of(tensors), target, settings, wanted, row_weights)
    return [loss, *gradients]


@_sweep.register_fake
def _shapes(tensors: Sequence[Tensor], target: Tensor, _: Any, wanted: Sequence[bool], *given: Any) -> list[Tensor]:
    settings = Settings(*given)
    loss = target.new_empty(target.shape if settings.reduction == "none" else (), dtype=wide(settings.dtype))
    return [loss, *(it.new_empty(it.shape, dtype=gradient_dtype(it, settings)) for it in compress(tensors, wanted))]


def _remember(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    tensors, target, _, _, *settings = inputs
    ctx.settings, ctx.wanted = Settings(*settings), [each.requires_grad for each in tensors]
    ctx.dtypes, ctx.gradients = [each.dtype for each in tensors], output[1:]
    ctx.mark_non_differentiable(*ctx.gradients)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(target, *tensors)


def _backward(ctx: Any, of_outputs: Sequence[Tensor | None]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "linear_cross_entropy has no second derivative. With create_graph=True, use torch's cross_entropy on the "
            "logits, and a model without fuse_loss."
        )
    of_loss, is_reduced = of_outputs[0], ctx.settings.reduction != "none"
    # Autograd may keep these tensors as `.grad`, so a second backward under retain_graph finds them anew.
    gradients, ctx.gradients = ctx.gradients, []
    results: list[Tensor | None] = [None] * len(ctx.wanted)
    if of_loss is not None:
        if not gradients:
            target, *tensors = ctx.saved_tensors
            gradients = _sweep(tensors, target, None if is_reduced else of_loss, ctx.wanted, *ctx.settings)[1:]
        for at in compress(range(len(results)), ctx.wanted):
            gradient = _scaled(gradients.pop(0), of_loss) if is_reduced else gradients.pop(0)
            results[at] = gradient.to(ctx.dtypes[at])
    return results, *[None] * (3 + len(Settings._fields))


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    if torch_private.is_tracing():
        return (gradient.to(wide(gradient.dtype)) * factor).to(gradient.dtype)
    kernels.scale_unless_by_one(gradient, factor.to(wide(gradient.dtype)))
    return gradient


_sweep.register_autograd(_backward, setup_context=_remember)
