"""The stand-in for a number that a rule is called with. Its operators record a graph.

The tracer overloads operators because torch.fx needs torch, which a prebuild does not have. Nothing reads a function's
source.
"""

import contextlib
import inspect
import numbers
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

from . import graph
from .graph import Node, constant, node

_FUNCTIONS = "the functions of opforge.rules, such as sqrt(x), maximum(a, b) and mean(x)"
_NOT_THE_USERS = (
    *(f"{__package__}.{name}." for name in ("trace", "functions", "definition", "state", "staged")),
    "torch.",
    "numpy.",
)
_MOST_MULTIPLICATIONS = 8
MOST_OPERATIONS = 10_000
_DESCRIBE_A_SHAPE = ("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement")
_DESCRIBE_STORAGE = ("dtype", "device", "is_cuda", "is_sparse", "is_complex", "is_floating_point")

MOST_DIMENSIONS = 6
"""A rule is traced for each number of dimensions up to this, and takes a tensor of more for one of so many."""


class Tracing:
    """What one call of a rule has done so far."""

    def __init__(self, ndim: int) -> None:
        self._ndim, self.has_read_ndim = ndim, False
        self.operations: set[Node] = set()
        self.totals: list[Node] = []
        """The calls of total_of_all, in order."""

    def read_ndim(self) -> int:
        self.has_read_ndim = True
        return self._ndim


_tracing: ContextVar[Tracing | None] = ContextVar("the rule that is being traced", default=None)


class RuleError(TypeError):
    """A mistake in a rule. The message gives the line, and says what to write instead."""


def users_line() -> str:
    frame = inspect.currentframe()
    while frame is not None and f"{frame.f_globals.get('__name__')}.".startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return "the rule" if frame is None else f'File "{frame.f_code.co_filename}", line {frame.f_lineno}'


def refuse(message: str) -> NoReturn:
    raise RuleError(f"{users_line()}: {message}")


@contextlib.contextmanager
def tracing(ndim: int) -> Iterator[Tracing]:
    token = _tracing.set(own := Tracing(ndim))
    try:
        yield own
    finally:
        _tracing.reset(token)


def current(function: str) -> Tracing:
    if (own := _tracing.get()) is None:
        refuse(f"{function} works only inside a rule, and not in a slot's init. Move it there.")
    return own


def _count(operation: Node) -> None:
    """Refuses the operation that takes a rule past the limit, so that a long loop is not traced to its end."""
    if (own := _tracing.get()) is not None:
        own.operations.add(operation)
        if len(own.operations) > MOST_OPERATIONS:
            refuse(f"the rule has too many operations. Keep to {MOST_OPERATIONS}: a loop counts once for each turn.")


def is_plain_number(value: Any) -> bool:
    """Whether the value is known now. isinstance() alone cannot tell, since a traced keyword passes for a float."""
    return not isinstance(value, Value) and isinstance(value, numbers.Real)


def as_number(value: Any) -> Node:
    """The node of a value that is used as a number. A condition counts as 1 or 0."""
    if isinstance(value, Value):
        is_condition = value.node.op in graph.CONDITIONS
        return node("where", value.node, constant(1), constant(0)) if is_condition else value.node
    if not isinstance(value, numbers.Real):
        refuse(f"a rule cannot compute with a {type(value).__name__}. Use p, g, the slots, keywords and numbers.")
    return constant(float(value))


def as_condition(value: Any) -> Node:
    """The node of a value that is used as a condition. A number is true unless it is 0."""
    if isinstance(value, Value) and value.node.op in graph.CONDITIONS:
        return value.node
    refuse_inverted_bool(value)
    return node("ne", as_number(value), constant(0))


def refuse_inverted_bool(condition: Any) -> None:
    """Refuses what ~ makes of a Python bool: ~True is -2 and ~False is -1, so both would count as true."""
    if type(condition) is int and condition in (-1, -2):
        refuse(f"this condition is {condition}, which is what ~ makes of a Python bool. Write `not flag` for `~flag`.")


def record(op: str, *arguments: Any) -> Any:
    """Records the operation on its arguments, or computes it if they are all plain numbers."""
    if all(map(is_plain_number, arguments)):
        return graph.ON_NUMBERS[op](*arguments)
    return Value(node(op, *map(as_condition if op in ("and", "or", "not") else as_number, arguments)))


def _joining(op: str) -> Callable[[Any, Any], Any]:
    """& and | join conditions. With a plain number and a traced one, as in `s.step & 1`, the author meant bits."""

    def join(left: Any, right: Any) -> Any:
        joined = record(op, left, right)
        traced, other = (left, right) if isinstance(left, Value) else (right, left)
        is_a_mask = is_plain_number(other) and not isinstance(other, bool)
        if is_a_mask and not (traced.node.op in graph.CONDITIONS and other in (0, 1)):
            refuse("& and | join conditions, and do not work on bits. To alternate, keep a Slot(per='tensor').")
        return joined

    return join


def _power(base: Any, exponent: Any) -> Any:
    if is_plain_number(exponent):
        size = abs(float(exponent))
        if size == 0.5 or size in range(1, _MOST_MULTIPLICATIONS + 1):  # Products and roots are far quicker than pow().
            result = record("sqrt", base) if size == 0.5 else Value(as_number(base))
            for _ in range(1, int(size)):
                result = result * base
            return result if exponent == size else 1 / result
    return record("pow", base, exponent)


def _subtract(left: Any, right: Any) -> Any:
    one, power = constant(1), as_number(right)
    if as_number(left) is one and power.op == "pow" and power.inputs[1].op == "step" and power.level == graph.TENSOR:
        # 1 - 0.999**step loses most of its digits in float32, so it is an operation of its own, on 1 - beta.
        beta = power.inputs[0]
        gain = beta.inputs[1] if beta.op == "sub" and beta.inputs[0] is one else node("sub", one, beta)
        return Value(node("bias_correction", gain, power.inputs[1]))
    return record("sub", left, right)


def _operators(combine: Callable[[Any, Any], Any]) -> tuple[Callable[["Value", Any], Any], ...]:
    """The methods for `x + y`, `y + x` and `x += y`."""

    def in_place(self: "Value", other: Any) -> Any:
        self.updated_in_place_at = users_line()
        return combine(self, other)

    return (lambda self, other: combine(self, other)), (lambda self, other: combine(other, self)), in_place


def _recording(op: str) -> Callable[..., Any]:
    return lambda *arguments: record(op, *arguments)


def _refusing(message: str) -> Callable[..., NoReturn]:
    return lambda *_: refuse(message)


class Value:
    """Stands for the weight, the gradient, a slot, a keyword, or anything computed from them."""

    __array_priority__ = 1000  # This makes numpy's scalars leave `np.float64(2) * g` to this class.

    def __init__(self, node: Node, truth: bool | None = None) -> None:
        _count(node)
        self.node = node
        self.truth = truth
        """The value's truth is known only for a keyword that decides whether a slot exists."""
        self.updated_in_place_at: str | None = None

    __add__, __radd__, __iadd__ = _operators(_recording("add"))
    __sub__, __rsub__, __isub__ = _operators(_subtract)
    __mul__, __rmul__, __imul__ = _operators(_recording("mul"))
    __truediv__, __rtruediv__, __itruediv__ = _operators(_recording("div"))
    __pow__, __rpow__, __ipow__ = _operators(_power)
    __and__, __rand__, _ = _operators(_joining("and"))
    __or__, __ror__, _ = _operators(_joining("or"))
    __neg__, __abs__, __invert__ = _recording("neg"), _recording("abs"), _recording("not")
    __lt__, __le__, __gt__, __ge__ = _recording("lt"), _recording("le"), _recording("gt"), _recording("ge")

    __float__ = __int__ = __index__ = __round__ = __trunc__ = _refusing(
        f"a traced value has no single number for math, float() or range() to work on. Use {_FUNCTIONS}."
    )
    __getitem__ = __setitem__ = __iter__ = __len__ = _refusing(
        "a traced value stands for every element at once, and cannot be indexed. Use row_mean, column_mean or mean."
    )
    __mod__ = __rmod__ = __floordiv__ = __rfloordiv__ = __matmul__ = __rmatmul__ = __xor__ = __rxor__ = _refusing(
        "rules have no such operator. Use + - * / **, comparisons, and & | ~."
    )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """isinstance() asks this, so a rule that tests whether a keyword is a number takes the branch for numbers."""
        return float if self.node.level <= graph.TENSOR else Value

    def __pos__(self) -> "Value":
        return self

    def __eq__(self, other: object) -> Any:
        return False if other is None or isinstance(other, str) else record("eq", self, other)

    def __ne__(self, other: object) -> Any:
        return True if other is None or isinstance(other, str) else record("ne", self, other)

    def __bool__(self) -> bool:
        if self.truth is None:
            refuse(
                "a traced value is not known yet, so `if`, `and`, `or`, `not`, max() and min() cannot test it. "
                "Write where(condition, a, b), & | ~, maximum(a, b) or minimum(a, b)."
            )
        return self.truth

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _DESCRIBE_A_SHAPE:
            refuse(
                f"a traced value stands for one element, and has no .{name}. Use s.ndim, s.numel, s.rows or s.columns."
            )
        if name in _DESCRIBE_STORAGE:
            refuse(
                f"a rule is the same for every dtype and device, so a traced value has no .{name}. "
                "To treat parameters apart, put them in groups that differ in a keyword."
            )
        refuse(f"a traced value is not a tensor, and has no .{name}. Use operators, and {_FUNCTIONS}.")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        refuse(f"torch's {getattr(function, '__name__', function)} cannot take a traced value. Use {_FUNCTIONS}.")
