"""Describes logits by how they follow from a head's inputs and weights, so that their loss needs no values."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import torch_private
from ..ops.nn.cross_entropy import loss_of_head
from ..ops.nn.sweep import Head

_aten = torch.ops.aten


def is_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


class Product:
    """One `linear` that was put off. It keeps what the logits need, for as long as anyone can ask for them."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.device = hidden.device
        is_cast = is_autocast(self.device) and weight.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(self.device.type) if is_cast else weight.dtype
        hidden = hidden.clone() if hidden.is_inference() else hidden  # Nothing records a write to such a tensor.
        self._parameters = [weight] if bias is None else [weight, bias]
        # A view keeps the memory that a parameter has now, even if it is given other memory after its module has run.
        keep = Tensor.view_as if torch.is_grad_enabled() else lambda tensor, _: tensor.detach()
        self._hold([keep(each, each) for each in (hidden, *self._parameters)])
        self._first_versions = self._versions

    def _hold(self, tensors: list[Tensor]) -> None:
        self._tensors, self._versions = tensors, list(map(_version_of, tensors))

    @property
    def tensors(self) -> list[Tensor]:
        """The input, the weight and any bias."""
        if any(_version_of(each) != version for each, version in zip(self._tensors, self._versions, strict=False)):
            raise RuntimeError(
                "fuse_loss computes logits when they are first read, but the head's input has "
                "been overwritten since the forward pass. Read them before that, as with `outputs.logits.clone()`."
            )
        return self._tensors

    def copy_weights(self) -> None:
        self._hold([self._tensors[0], *(each.clone() for each in self._tensors[1:])])

    def drop_copies(self) -> None:
        """Once the logits exist, only backward needs the weights, and it reads the parameters as torch's would."""
        self._tensors, self._versions = [self._tensors[0], *self._parameters], self._first_versions

    def outlast_training(self) -> None:
        """Copies the weights, which an optimizer, a merge or an average could change before the logits are read."""
        if not any(map(torch_private.have_one_storage, self._parameters, self._tensors[1:])):
            self._versions = self._versions[:1]  # These are copies already, as those of an offloaded head are.
        else:
            self.copy_weights()

    @property
    def is_larger_than_its_logits(self) -> bool:
        return self._tensors[1].nbytes > self.shaped().nbytes

    def shaped(self) -> Tensor:
        hidden, weight, *_ = self._tensors
        return torch.empty(*hidden.shape[:-1], len(weight), dtype=self.dtype, device="meta")

    def logits(self) -> Tensor:
        with torch.autocast(self.device.type, enabled=False) if is_autocast(self.device) else nullcontext():
            return functional.linear(*(each.to(self.dtype) for each in self.tensors))

    def gradients(self, of_logits: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        hidden, weight, *_ = self.tensors
        rows = of_logits.reshape(-1, len(weight))
        return [
            of_logits @ weight.to(self.dtype) if wanted[0] else None,
            rows.T @ hidden.reshape(len(rows), -1).to(self.dtype) if wanted[1] else None,
            *(rows.sum(0) if is_wanted else None for is_wanted in wanted[2:]),
        ]


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version_of(tensor)


class Form(NamedTuple):
    """The sum of each product times its factor, or else `cap` times the tanh of that sum."""

    terms: tuple[tuple[Product, float], ...]
    cap: float | None = None
    rows: Tensor | None = None
    """The products' rows that the logits have, or None for all of them in order."""

    @classmethod
    def of(cls, product: Product) -> "Form":
        return cls(((product, 1.0),))

    @property
    def is_a_head(self) -> bool:
        return self.terms[0][1] != 0 and (self.cap is None or self.cap > 0)

    @property
    def requires_grad(self) -> bool:
        return any(each.requires_grad for product, _ in self.terms for each in product.tensors)

    def times(self, factor: float) -> "Form":
        if self.cap is not None:
            return self._replace(cap=self.cap * factor)
        return self._replace(terms=tuple((product, own * factor) for product, own in self.terms))

    def loss(self, target: Tensor, reduction: str, ignore_index: int, label_smoothing: float) -> Tensor:
        (first, scale), inputs, weights, biases = self.terms[0], [], [], []
        for product, factor in self.terms:
            hidden, weight, *bias = product.tensors
            hidden = hidden.reshape(-1, hidden.shape[-1])
            hidden = hidden if self.rows is None else hidden[self.rows]
            inputs.append(hidden if factor == scale else hidden * (factor / scale))
            weights.append(weight)
            biases += [each * (factor / scale) for each in bias]
        head = Head(inputs, weights, sum(biases[1:], biases[0]) if biases else None)
        options = reduction, ignore_index, label_smoothing, self.cap, scale * (self.cap or 1)
        return loss_of_head(head, target, *options, first.dtype)


def form_after(
    operator: Any, arguments: Sequence[Any], keywords: dict[str, Any], before: Tensor, after: Tensor
) -> Form | None:
    """The form of an operator's result, or None if it has none. Forms stand for the logits among `arguments`."""
    form, *others = arguments
    keeps_classes = (
        keywords.get("device") in (None, before.device)
        and after.is_floating_point()
        and after.shape[-1:] == before.shape[-1:]
    )
    if not isinstance(form, Form) or not keeps_classes or operator is _aten.detach.default:
        return None
    if operator in (_aten.mul.Tensor, _aten.div.Tensor):
        if not isinstance(number := others[0], int | float) or number == 0:
            return None
        return form.times(number if operator is _aten.mul.Tensor else 1 / number)
    if operator is _aten.tanh.default:
        return form._replace(cap=1.0) if form.cap is None else None
    if operator is _aten.add.Tensor:
        return _sum_of(form, others[0], keywords.get("alpha", 1))
    if operator is _aten.slice.Tensor and after.shape != before.shape:
        rows = torch.arange(before.shape[:-1].numel(), device=before.device) if form.rows is None else form.rows
        return form._replace(rows=operator(rows.view(*before.shape[:-1], 1), *others).flatten())
    return form  # Casts, copies and views leave the rows as they are, and in their order.


def _sum_of(form: Form, other: Any, alpha: float) -> Form | None:
    if not isinstance(other, Form) or any(each.cap is not None or each.rows is not None for each in (form, other)):
        return None
    terms = form.terms + other.times(alpha).terms
    return Form(terms) if len({product.shaped().shape for product, _ in terms}) == 1 else None
