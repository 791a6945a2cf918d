"""The expression graph that tracing a rule records, and its arithmetic on Python numbers."""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# A level says how often a value changes, as a set of bits: the level of a result is the union of its inputs'.
_BY_TENSOR, _BY_MATRIX, BY_ROW, BY_COLUMN = 1, 2, 4, 8
GROUP = 0
TENSOR = _BY_TENSOR
ROW = TENSOR | _BY_MATRIX | BY_ROW
COLUMN = TENSOR | _BY_MATRIX | BY_COLUMN
ELEMENT = ROW | COLUMN
LEVELS = {"element": ELEMENT, "row": ROW, "column": COLUMN, "tensor": TENSOR, "optimizer": TENSOR}

TENSOR_SUMS = ("sum", "norm", "largest", "sum_of_all")
"""These reductions end a pass, and give a number for the tensor."""
CONDITIONS = ("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not")


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Equal expressions are the same object, so each is computed once."""

    op: str
    inputs: tuple["Node", ...]
    level: int
    detail: Any
    """This tells leaves of one kind apart: a constant's value, a keyword's path, or a slot's or a number's index."""


_nodes: "weakref.WeakValueDictionary[tuple[Any, ...], Node]" = weakref.WeakValueDictionary()


def node(op: str, *inputs: Node, level: int | None = None, detail: Any = None) -> Node:
    if level is None:
        level = GROUP
        for each in inputs:
            level |= each.level
    key = (op, inputs, level, repr(detail))  # The detail's repr tells 0.0 from -0.0.
    return _nodes.get(key) or _nodes.setdefault(key, Node(op, inputs, level, detail))


def constant(value: float) -> Node:
    return node("constant", detail=float(value))


def in_order(roots: Iterable[Node], inputs_of: Callable[[Node], Sequence[Node]] = lambda it: it.inputs) -> list[Node]:
    """Every node that the roots need, each after its inputs."""
    done: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        current, inputs_done = pending.pop()
        if inputs_done:
            done[current] = None
        elif current not in done:
            pending += [(current, True), *((each, False) for each in reversed(inputs_of(current)))]
    return list(done)


def rewritten(roots: Sequence[Node], replacement: Callable[[Node], Node | None]) -> list[Node]:
    """The roots, with each node for which there is a replacement replaced."""
    new: dict[Node, Node] = {}
    for each in in_order(roots, lambda it: () if replacement(it) else it.inputs):
        inputs = () if (own := replacement(each)) else map(new.__getitem__, each.inputs)
        new[each] = own or node(each.op, *inputs, level=each.level, detail=each.detail)
    return [new[root] for root in roots]


def on_host(ordered: Sequence[Node], keyword_at: Callable[[tuple[Any, ...]], float]) -> dict[Node, Any]:
    """Computes nodes that need only keywords and constants. Each must stand after its inputs."""
    values: dict[Node, Any] = {}
    for each in ordered:
        if each.op == "keyword":
            values[each] = keyword_at(each.detail)
        elif each.op == "constant":
            values[each] = each.detail
        else:
            values[each] = ON_NUMBERS[each.op](*map(values.__getitem__, each.inputs))
    return values


def keyword_in(keywords: Mapping[str, Any]) -> Callable[[tuple[Any, ...]], float]:
    """Looks a keyword's path up, as `on_host` needs."""
    return lambda path: float(functools.reduce(operator.getitem, path, keywords))  # type: ignore[arg-type]


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _power(base: float, exponent: float) -> float:
    if base < 0 and exponent % 1:
        return math.nan
    try:
        return math.pow(base, exponent)
    except (ValueError, OverflowError):
        return math.copysign(math.inf, base if exponent % 2 == 1 else 1)


ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")},
    "div": _divide,
    "pow": _power,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "where": lambda condition, a, b: a if condition else b,
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "exp": lambda x: math.inf if x > 709.78 else math.exp(x),
    "log": lambda x: math.log(x) if x > 0 else -math.inf if x == 0 else math.nan,
    "tanh": math.tanh,
    "atan2": math.atan2,
    "sign": lambda x: 1.0 if x > 0 else -1.0 if x < 0 else x,
    "maximum": lambda a, b: a if a > b or math.isnan(a) else b,
    "minimum": lambda a, b: a if a < b or math.isnan(a) else b,
}
"""The operations on plain numbers. They give infinities and NaN as a kernel does, where Python would raise."""
