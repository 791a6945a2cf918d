"""Runs a model on fake tensors, and counts the bytes that its tensors would take on a GPU."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from .. import torch_private
from ..torch_private import FakeTensor

_LARGEST_REAL_BYTES = 64 << 20
_ALLOCATION_UNIT = 512
_aten = torch.ops.aten


class Counter(torch_private.DispatchMode):
    """Inside this mode every floating-point tensor is fake.

    Small tensors of integers keep real values, since models branch on their positions, masks and routes.
    """

    def __init__(self) -> None:
        super().__init__()
        self._faking = torch_private.FakeTensorMode(allow_non_fake_inputs=True)
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.live = self.peak = 0
        self.operators_left = math.inf

    def make_fake(self, model: nn.Module) -> None:
        """Replaces the tensors of a model that is on the meta device. Their bytes are not counted."""
        twins: dict[Tensor, Tensor] = {}
        for module in model.modules():
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if tensor not in twins:
                    is_real = tensor.is_meta and _may_be_real(tensor)
                    twin = torch.zeros_like(tensor, device="cpu") if is_real else self._fake_like(tensor)
                    is_parameter = isinstance(tensor, nn.Parameter)
                    twins[tensor] = nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin
                    self._known.add(twins[tensor].untyped_storage())
                setattr(module, name, twins[tensor])

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with self, mock.patch.object(nn.functional, "scaled_dot_product_attention", _attention):
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        if not all(issubclass(each, FakeTensor) for each in types):
            return NotImplemented  # Deferred logits first turn the operator into those of their own tensors.
        self.operators_left -= 1
        if self.operators_left < 0:
            raise RuntimeError("one of its layers loops over the tokens in Python, which would take hours to follow")
        result = self._run(operator, arguments, keywords or {}, has_fakes=bool(types))
        for each in (result,) if isinstance(result, Tensor) else torch_private.leaves_of(result):
            if type(each) in (Tensor, FakeTensor) and not each.is_meta:
                self._count(each.untyped_storage())
        return result

    def _run(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any], has_fakes: bool) -> Any:
        if operator.namespace == "opforge":
            with self:  # The fake kernel of the loss would hide its chunk of logits.
                return operator.redispatch(torch_private.CPU_KERNELS, *arguments, **keywords)
        first = arguments[0] if arguments else None
        if not has_fakes:
            return self._run_on_real(operator, arguments, keywords)
        if torch_private.writes_to_an_argument(operator) and type(first) is Tensor:
            return first  # Its values go stale, which changes no size.
        if torch.Tag.data_dependent_output in operator.tags:
            return first.dtype.is_floating_point * 1.0 if first.dtype != torch.bool else False  # type: ignore[union-attr]
        result = operator(*arguments, **keywords)
        if operator is _aten.topk.default and _may_be_real(result[1]):
            return result[0], _even_routes(first, result[1], *arguments[2:3])
        return result

    def _run_on_real(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.intersection(operator.tags)
        if not (needs_values or operator.is_view or torch_private.writes_to_an_argument(operator)):
            given, named = torch_private.map_instances(Tensor, self._fake_like, (arguments, keywords))
            with self._faking:
                result = operator(*given, **named)
            if not all(_may_be_real(each) for each in torch_private.leaves_of(result) if isinstance(each, Tensor)):
                return result
        result = operator(*arguments, **keywords)
        return result.zero_() if "empty" in operator.name() else result

    def _fake_like(self, tensor: Tensor) -> Tensor:
        with self._faking:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._known:
            self._known.add(storage)
            size = math.ceil(storage.nbytes() / _ALLOCATION_UNIT) * _ALLOCATION_UNIT
            self.live += size
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, size).atexit = False

    def _release(self, size: int) -> None:
        self.live -= size


def _may_be_real(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex()) and tensor.nbytes <= _LARGEST_REAL_BYTES


def _even_routes(scores: Any, chosen: Tensor, dim: int = -1) -> Tensor:
    """The indices of a `topk` under which every expert gets as many tokens."""
    turns: Tensor = torch.arange(chosen.numel()).view(chosen.movedim(dim, -1).shape) % scores.shape[dim]
    return turns.movedim(-1, dim).contiguous()


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any) -> Any:
    """A CPU would hold all the scores in many cases where a GPU's fused kernels hold none."""
    bias = None if attn_mask is None else attn_mask.to(query.dtype)
    return _FusedAttention.apply(query, key, value, bias)


class _FusedAttention(torch.autograd.Function):
    """Allocates what flash attention does."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        *batch, heads, length, _ = query.shape
        output = query.new_empty((*batch, length, heads, value.shape[-1])).transpose(-3, -2)
        ctx.save_for_backward(query, key, value, bias, output, query.new_empty(query.shape[:-1], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias, *_saved = ctx.saved_tensors
        # The query's gradient is summed in fp32, and those of keys and values are first found for every head.
        scratch = [torch.empty_like(query, dtype=torch.float32)]
        scratch += [each.new_empty((*query.shape[:-2], *each.shape[-2:])) for each in (key, value)]
        of_bias = bias.new_empty((*query.shape[:-1], key.shape[-2])) if ctx.needs_input_grad[3] else None
        return *map(torch.empty_like, (query, key, value)), of_bias
