"""The functions that a rule may call. They take traced values and plain numbers."""

from typing import Any

from .graph import BY_COLUMN, BY_ROW, COLUMN, ELEMENT, ROW, TENSOR, node
from .trace import Value, as_condition, as_number, current, is_plain_number, record, refuse_inverted_bool

# These describe the whole tensor, even when it is sharded. A matrix is the last two dimensions: `height` rows of
# `width` elements. A vector is one column.
_SIZE, _HEIGHT, _WIDTH = (Value(node(name, level=TENSOR)) for name in ("size", "height", "width"))


def sqrt(x: Any) -> Any:
    return record("sqrt", x)


def rsqrt(x: Any) -> Any:
    return record("div", 1, sqrt(x))


def exp(x: Any) -> Any:
    return record("exp", x)


def log(x: Any) -> Any:
    return record("log", x)


def tanh(x: Any) -> Any:
    return record("tanh", x)


def atan2(y: Any, x: Any) -> Any:
    return record("atan2", y, x)


def sign(x: Any) -> Any:
    """The sign of `x`, which is 0 at 0 and NaN at NaN."""
    return record("sign", x)


def lerp(start: Any, end: Any, weight: Any) -> Any:
    """Interpolates from `start` to `end`. A moving average is `lerp(old, new, 1 - beta)`."""
    return (1 - weight) * start + weight * end


def towards(start: Any, end: Any, weight: Any) -> Any:
    """Interpolates as `lerp` does, for a weight so small that float32 would round 1 - weight by a good part of it."""
    return start + weight * (end - start)


def where(condition: Any, a: Any, b: Any) -> Any:
    """Returns `a` where the condition holds or is not 0, and `b` elsewhere."""
    if is_plain_number(condition):
        refuse_inverted_bool(condition)
        return a if condition else b
    return Value(node("where", as_condition(condition), as_number(a), as_number(b)))


def maximum(a: Any, b: Any) -> Any:
    """The larger of two values, or NaN if either is NaN."""
    return record("maximum", a, b)


def minimum(a: Any, b: Any) -> Any:
    """The smaller of two values, or NaN if either is NaN."""
    return record("minimum", a, b)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def total(x: Any) -> Any:
    """The sum over the tensor. A value that is kept for each row or column counts once."""
    summand = as_number(x)
    if summand.level <= TENSOR:
        return Value(summand)
    # Kernels sum over elements, and so meet a row's value once in each column.
    result: Any = Value(node("sum", summand, level=TENSOR))
    result = result if summand.level & BY_COLUMN else result / _WIDTH
    return result if summand.level & BY_ROW else result / _HEIGHT


def total_of_all(x: Any) -> Any:
    """The sum of `total(x)` over every parameter that the optimizer steps, across groups, devices and shards."""
    summand, totals = Value(as_number(x)), current("total_of_all").totals
    shares = {ROW: _WIDTH, COLUMN: _HEIGHT, ROW & COLUMN: _WIDTH * _HEIGHT, ELEMENT: None}
    share: Any = shares.get(summand.node.level, _SIZE)
    totals.append(
        node("sum_of_all", as_number(summand if share is None else summand / share), level=TENSOR, detail=len(totals))
    )
    return Value(totals[-1])


def largest(x: Any) -> Any:
    """The largest value in the tensor, or NaN if any is NaN."""
    values = as_number(x)
    return Value(values if values.level <= TENSOR else node("largest", values, level=TENSOR))


def mean(x: Any) -> Any:
    """The mean over the tensor."""
    summand = as_number(x)
    return Value(summand) if summand.level <= TENSOR else Value(node("sum", summand, level=TENSOR)) / _SIZE


def norm(x: Any) -> Any:
    """The L2 norm over the tensor. Unlike sqrt(total(x * x)), it is right where float32 cannot hold the squares."""
    values = as_number(x)
    return Value(node("norm", values, level=TENSOR)) if values.level == ELEMENT else sqrt(total(Value(values) ** 2))


def row_mean(x: Any) -> Any:
    """Each row's mean, which is taken over the last dimension."""
    values = as_number(x)
    return Value(node("row_mean", values, level=values.level & ~BY_COLUMN) if values.level & BY_COLUMN else values)


def column_mean(x: Any) -> Any:
    """Each column's mean, which is taken over the last dimension but one."""
    values = as_number(x)
    if not values.level & BY_ROW:
        return Value(values)
    return Value(node("column_sum", values, level=values.level & ~BY_ROW)) / _HEIGHT


def stack_mean(x: Any) -> Any:
    """The mean over a stack of matrices (ops/tensors/rows.py), of a value that is linear in column slots and means."""
    return Value(node("stack_mean", as_number(x)))


def element_count() -> Any:
    return _SIZE


def matrix_shape() -> tuple[Any, Any]:
    return _HEIGHT, _WIDTH


def element_epsilon() -> Any:
    """The spacing above 1 of the type in which elements are computed."""
    return Value(node("element_epsilon", level=TENSOR))


def in_element_precision(x: Any) -> Any:
    """Rounds a tensor's number to the type in which elements are computed, and caps it at that type's largest."""
    values = as_number(x)
    return Value(node("in_element_precision", values, level=values.level | TENSOR))
