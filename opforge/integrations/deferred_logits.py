"""Logits that are computed only if something other than a cross-entropy reads them.

A head's `linear` returns a `DeferredLogits`: a tensor with a shape and a place in autograd, but no values. Scaling,
capping, casting and reshaping it give further ones, and `cross_entropy` of one is `linear_cross_entropy`. Any other
operation first computes the values by the very operations that were put off, so nothing can see a difference.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import torch_private
from .logit_forms import Form, Product, form_after, is_autocast

_READ_WITHOUT_AN_OPERATOR = {
    *(Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.data_ptr, Tensor.untyped_storage, Tensor.__dlpack__),
    *(Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.share_memory_),
    *(Tensor.storage, Tensor.apply_, Tensor.map_),
}
_WATCHES_THE_GRADIENT = {Tensor.register_hook, Tensor.retain_grad}
_LATE_HOOK = (
    "with fuse_loss, the gradient of the model's own loss does not pass through its logits, so this hook or "
    "retain_grad() will not see it. Call the model without labels, and compute the loss from the logits."
)


class Deferral:
    """All the logits that one call of a model has put off. They get their values together, or not at all."""

    def __init__(self, is_sharded: bool) -> None:
        self.is_sharded = is_sharded
        """Whether FSDP manages the head, and so frees its weights after use, and hooks its output."""
        self.products: list[Product] = []
        self.has_fused_a_loss = self.has_returned = False
        self.reader: str | None = None
        """What has made it compute the values, once something has."""
        self._records_gradients = torch.is_grad_enabled()
        self._members: list[weakref.ref[DeferredLogits]] = []

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = Product(hidden, weight, bias)
        if self.is_sharded:
            product.copy_weights()
        self.products.append(product)
        logits: Tensor = _DeferredProduct.apply(self, product, *product.tensors)
        return logits

    def put_off(self, shaped: Tensor, device: torch.device, form: Form | None, find: Callable[[], Tensor]) -> Tensor:
        member = DeferredLogits(shaped, device, self, form, find)
        self._members.append(weakref.ref(member))
        return member

    @property
    def is_in_its_mode(self) -> bool:
        """Inside an autograd.Function the mode differs, and that function's own backward must not be left out."""
        return torch.is_grad_enabled() == self._records_gradients

    def compute(self, reader: str) -> None:
        """Gives every living member its values, in order, so that a later write to one cannot reach another."""
        if self.reader is None:
            # The values are ordinary tensors, so that they can be written to in any mode.
            with torch.inference_mode(False), torch.no_grad():
                for member in self._living():
                    member.find_values()
            for product in () if self.is_sharded else self.products:
                product.drop_copies()
            self.reader, self.products = reader, []

    def forget_forms(self) -> None:
        for member in self._living():
            member.form = None

    def _living(self) -> Iterator["DeferredLogits"]:
        return (member for alive in self._members if (member := alive()) is not None)


class _DeferredProduct(torch.autograd.Function):
    """Its backward runs only if a gradient reaches the logits themselves, as that of a second loss on them does."""

    @staticmethod
    def forward(ctx: Any, deferral: Deferral, product: Product, *tensors: Tensor) -> Tensor:
        ctx.product = product
        ctx.set_materialize_grads(False)  # DDP and FSDP send None through here, which must not become all the logits.
        ctx.save_for_backward(torch.empty(0))
        return deferral.put_off(product.shaped(), product.device, Form.of(product), product.logits)

    @staticmethod
    def backward(ctx: Any, of_logits: Tensor | None) -> tuple[Tensor | None, ...]:
        if of_logits is None:
            return (None,) * len(ctx.needs_input_grad)
        _, product = ctx.saved_tensors, ctx.product  # torch's own error comes if the graph has been used up.
        if not torch_private.keeps_graph():
            ctx.product = None
        return None, None, *product.gradients(of_logits, ctx.needs_input_grad[2:])


class _AfterLogits(torch.autograd.Function):
    """Makes backward pass through the logits, with no gradient. FSDP gathers weights again in a hook on them."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor) -> tuple[Tensor, None]:
        return of_loss, None


class DeferredLogits(Tensor):
    deferral: Deferral
    form: Form | None
    """How these logits follow from the head's products, or None if `linear_cross_entropy` cannot stand in for them."""
    found: Tensor | None
    _find: Callable[[], Tensor] | None

    def __new__(
        cls, shaped: Tensor, device: torch.device, deferral: Deferral, form: Form | None, find: Callable[[], Tensor]
    ) -> "DeferredLogits":
        self: DeferredLogits = torch_private.tensor_without_memory(cls, shaped, device)
        self.deferral, self.form, self.found, self._find = deferral, form, None, find
        return self

    def find_values(self) -> None:
        if self._find is not None:
            self.found, self._find, self.form = self._find(), None, None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        first = arguments[0] if arguments else None
        if isinstance(first, DeferredLogits):
            if function is functional.cross_entropy and (loss := _fused_loss(*arguments, **keywords)) is not None:
                return loss
            if function in _READ_WITHOUT_AN_OPERATOR:
                plain = _values_of(first, function.__name__).detach().requires_grad_(first.requires_grad)
                return function(plain, *arguments[1:], **keywords or {})
            if function in _WATCHES_THE_GRADIENT and not first.deferral.is_sharded:
                first.deferral.forget_forms()
                if first.deferral.has_fused_a_loss:
                    warnings.warn(_LATE_HOOK, stacklevel=2)
            elif function in (Tensor.clone, torch.clone) and first.deferral.is_in_its_mode:
                # A user's clone is an ordinary tensor. The one that DDP makes, inside an autograd.Function, can wait.
                first.deferral.compute("clone")
        return torch_private.call_plainly(function, arguments, keywords)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:  # type: ignore[override]
        keywords = keywords or {}

        def run(convert: Callable[[DeferredLogits], Tensor], **replaced: Any) -> Any:
            given, named = torch_private.map_instances(DeferredLogits, convert, (arguments, keywords))
            return operator(*given, **named | replaced)

        if _can_wait(operator, arguments, keywords):
            first, on_meta = arguments[0], {"device": "meta"} if "device" in keywords else {}
            shaped = run(_shape_of, **on_meta)
            forms = [each.form if isinstance(each, DeferredLogits) else each for each in arguments]
            form = form_after(operator, forms, keywords, first, shaped) if first.deferral.is_in_its_mode else None
            device = torch.device(keywords.get("device") or first.device)
            return first.deferral.put_off(shaped, device, form, lambda: run(_found_in))
        # Inference mode hands over an operator such as reshape whole, where other modes hand over its parts.
        result = operator.decompose(*arguments, **keywords) if torch.is_inference_mode_enabled() else NotImplemented
        if result is not NotImplemented:
            return result
        result = run(lambda logits: _values_of(logits, str(operator.overloadpacket.__name__)))
        if torch.Tag.inplace_view in operator.tags:
            torch_private.take_geometry(arguments[0], result)
        return result


_aten = torch.ops.aten
_WAITING = {
    *(_aten.mul.Tensor, _aten.div.Tensor, _aten.tanh.default, _aten.add.Tensor, _aten.slice.Tensor),
    *(_aten.view.default, _aten.clone.default, _aten.alias.default, _aten.detach.default),
    *torch_private.CAST_AND_FRESH_VIEW,
}


def _can_wait(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
    """An operation can wait if it is cheap to describe, and reads no tensor that could change meanwhile."""
    first = arguments[0]
    if operator not in _WAITING or not isinstance(first, DeferredLogits) or first.deferral.reader is not None:
        return False
    others = (each for each in arguments[1:] if isinstance(each, Tensor))
    are_kin = all(isinstance(each, DeferredLogits) and each.deferral is first.deferral for each in others)
    # Accelerate moves a model's outputs to the GPU of its inputs. Whoever moves them to the CPU is about to read them.
    device = keywords.get("device") or first.device
    return are_kin and (device == first.device or device.type != "cpu") and not keywords.get("pin_memory")


def _shape_of(logits: DeferredLogits) -> Tensor:
    offset, memory = logits.storage_offset(), torch.empty(2**56, dtype=logits.dtype, device="meta")
    return memory.as_strided(logits.shape, logits.stride(), offset)


def _found_in(logits: DeferredLogits) -> Tensor:
    assert logits.found is not None
    return logits.found


def _values_of(logits: DeferredLogits, reader: str) -> Tensor:
    logits.deferral.compute(reader)
    return _found_in(logits)


def _fused_loss(
    logits: DeferredLogits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Takes the arguments of torch's cross_entropy. It returns None unless `linear_cross_entropy` gives the same."""
    form, deferral = logits.form, logits.deferral
    is_plain = weight is None and size_average is None and reduce is None and target.dtype == torch.int64
    fits = logits.dim() == 2 and target.shape == logits.shape[:1] and target.device == logits.device
    if form is None or not (form.is_a_head and is_plain and fits):
        return None
    # A checkpoint around a user's own loss would find the logits computed when it ran again, and so differ.
    if form.requires_grad != logits.requires_grad or (deferral.has_returned and torch_private.saved_tensor_hooks()):
        return None
    loss = form.loss(target, reduction, ignore_index, label_smoothing)
    if deferral.is_sharded:
        loss = _AfterLogits.apply(loss, logits)
    deferral.has_fused_a_loss = True
    return loss if is_autocast(logits.device) else loss.to(logits.dtype)
