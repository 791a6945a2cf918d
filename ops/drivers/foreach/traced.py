"""Evaluates a traced rule's graph with torch operations."""

import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....rules import graph
from ....rules.graph import Node
from ...tensors import norms
from ...tensors.norms import wide_dtype

_TAKING_NUMBERS: dict[str, Callable[..., Tensor]] = {
    op: getattr(operator, op) for op in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne")
} | {"and": operator.and_, "or": operator.or_}
_ON_TENSORS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in ("neg", "abs", "div", "pow", "sqrt", "exp", "log", "tanh", "atan2", "where")},
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "not": torch.logical_not,
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),  # torch's sign of NaN is 0, which would hide a diverged run.
    "bias_correction": lambda gain, step: torch.where(
        gain < 1, -torch.expm1(step * torch.log1p(-gain)), 1 - (1 - gain) ** step
    ),
    # Only a slot's `init` takes these sums here, over a whole tensor. A step takes its sums batch by batch.
    "sum": torch.sum,
    "largest": lambda x: x.amax() if x.numel() else x.sum(),
    "norm": lambda x: norms.norm_from(norms.measure(x, wide_dtype(x.device))).to(x.dtype) if x.numel() else x.sum(),
    "column_sum": lambda x: x.sum(-2, keepdim=True),
    "row_mean": lambda x: x.mean(-1, keepdim=True),
}


def evaluate(
    roots: Sequence[Node], known: Callable[[Node], Any], dtype: torch.dtype, device: torch.device, math: torch.dtype
) -> list[Any]:
    """Computes each root as a tensor or a number. `known` gives a node's value, or None if it must be computed."""
    values: dict[Node, Any] = {}

    def inputs_of(node: Node) -> Sequence[Node]:
        if node not in values:
            values[node] = node.detail if node.op == "constant" else known(node)
        if values[node] is not None:
            return ()
        if node.op == "where" and isinstance(condition := known(node.inputs[0]), bool):
            return node.inputs[1:2] if condition else node.inputs[2:]  # The side that is not taken costs nothing.
        return node.inputs

    order = [(node, inputs_of(node)) for node in graph.in_order(roots, inputs_of)]
    last_user = {each: node for node, inputs in order for each in inputs} | dict.fromkeys(roots)
    for node, inputs in order:
        if inputs:
            arguments = [values[each] for each in inputs]
            taken = node.op == "where" and len(inputs) == 1
            values[node] = arguments[0] if taken else _apply(node.op, arguments, dtype, device, math)
            for each in inputs:
                if last_user[each] is node:  # Dropping the value keeps only a few temporaries alive at once.
                    values.pop(each, None)
    return [values[root] for root in roots]


def _apply(op: str, arguments: list[Any], dtype: torch.dtype, device: torch.device, math: torch.dtype) -> Any:
    if op == "in_element_precision":
        (value,), largest = arguments, torch.finfo(math).max
        return (
            value.clamp(max=largest).to(math).to(dtype)
            if isinstance(value, Tensor)
            else rounded(min(value, largest), math)
        )
    if not any(isinstance(each, Tensor) for each in arguments):
        return graph.ON_NUMBERS[op](*arguments)
    if op == "where" and not isinstance(arguments[0], Tensor):
        return arguments[1] if arguments[0] else arguments[2]
    if op in _TAKING_NUMBERS:
        return _TAKING_NUMBERS[op](*arguments)
    return _ON_TENSORS[op](*(as_tensor(each, dtype, device) for each in arguments))


def rounded(value: float, dtype: torch.dtype) -> float:
    return value if dtype == torch.float64 else ctypes.c_float(value).value


def as_tensor(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return value if isinstance(value, Tensor) else torch.full((), rounded(value, dtype), dtype=dtype, device=device)


def first_value(root: Node, param: Tensor) -> Any:
    """Computes the graph of a slot's `init` over the whole of `param`."""
    matrices = param if param.dim() > 1 else param.reshape(-1, 1)
    leaves = {"param": matrices, "size": param.numel(), "height": matrices.shape[-2], "width": matrices.shape[-1]}
    (value,) = evaluate([root], lambda node: leaves.get(node.op), param.dtype, param.device, param.dtype)
    return (
        value.reshape((-1,) * param.dim()) if param.dim() < 2 and isinstance(value, Tensor) and value.dim() else value
    )
