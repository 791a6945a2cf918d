"""A rule's slots, and the `s` through which it reads and assigns them."""

import difflib
import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .encodings import DECLARABLE, OVER
from .functions import element_count, matrix_shape
from .graph import ELEMENT, LEVELS, TENSOR, Node, in_order, node
from .trace import RuleError, Value, as_number, current, refuse

PARAM, GRAD = node("param", level=ELEMENT), node("grad", level=ELEMENT)
_OF_ONE_TENSOR = ("param", "grad", "slot", "step", "size", "height", "width")
_FACTS: dict[str, Callable[[], Any]] = {
    "step": lambda: Value(node("step", level=TENSOR)),
    "ndim": lambda: current("s.ndim").read_ndim(),
    "numel": element_count,
    "rows": lambda: matrix_shape()[0],
    "columns": lambda: matrix_shape()[1],
}
"""`s` has these beside its slots. A slot of the same name comes first."""


@dataclass(frozen=True)
class Slot:
    """One state tensor of a rule.

    Args:
        per: what it holds one value for: "element", "row", "column", "tensor" or "optimizer".
        init: its first value: a number, or a function of `p` and any of the rule's keywords.
        squares: it is never negative.
        weights: it holds a copy of the weights, and is kept as precisely as they are.
        when: the keyword that must be true for it to exist.
        encoding: how it is kept under `state_dtype="int8"`, if not as its use in the rule suggests: "signed",
            "squares", "momentum", "linear", "over_" and the name of a slot of squares, "bfloat16" or "float32".
    """

    per: str = "element"
    init: float | Callable[..., Any] = 0.0
    squares: bool = False
    weights: bool = False
    when: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.per not in tuple(LEVELS):
            refuse(f"a slot cannot be per={self.per!r}. Use one of {', '.join(map(repr, LEVELS))}.")
        if not (callable(self.init) or isinstance(self.init, numbers.Real)):
            refuse(f"a slot's init must be a number, or a function of p and the keywords, but got {self.init!r}.")
        if self.per == "optimizer" and (self.when or self.weights):
            refuse("a slot for the whole optimizer always exists, and holds no weights. Leave out when and weights.")
        if self.encoding is None:
            return
        if not (isinstance(self.encoding, str) and (self.encoding in DECLARABLE or self.encoding.startswith(OVER))):
            known = ", ".join(map(repr, [*DECLARABLE, f"{OVER}<slot>"]))
            refuse(f"a slot cannot have encoding={self.encoding!r}. Use one of {known}.")
        if self.per != "element" or self.weights:
            refuse("only a per-element slot that holds no weights is ever kept in 8 bits. Leave out its encoding.")
        if self.encoding == "squares" and not self.squares:
            refuse("encoding='squares' keeps no sign. Add squares=True if the slot is never negative.")

    def first_value(self, param: Callable[[], Any], keywords: Mapping[str, Any]) -> Any:
        """Returns a number, a tensor, or a graph over the weights if `init` uses this package's functions."""
        if not callable(self.init):
            return self.init
        accepted = {} if inspect.isbuiltin(self.init) else inspect.signature(self.init).parameters
        if all(each.kind is not each.VAR_KEYWORD for each in accepted.values()):
            keywords = {name: value for name, value in keywords.items() if name in accepted}
        if "lr" in keywords:  # The rate is read only if `init` takes it, because reading a tensor waits for its GPU.
            keywords = {**keywords, "lr": float(keywords["lr"])}
        try:
            return as_number(self.init(Value(PARAM), **keywords))
        except RuleError as as_a_rule:  # The function may be written with torch's functions instead.
            try:
                return self.init(param(), **keywords)
            except RuleError:
                raise as_a_rule from None

    def first_number(self, keywords: Mapping[str, Any]) -> float:
        """Returns the first value of a slot for the whole optimizer."""
        value = self.first_value(lambda: Value(PARAM), keywords)
        if isinstance(value, Node) and value.op != "constant":
            refuse("a slot for the whole optimizer cannot begin with the weights. Let its init use only keywords.")
        return float(value.detail if isinstance(value, Node) else value)


class State:
    """The `s` of a rule. Its own fields have names that no slot can have."""

    _declared: Mapping[str, Slot]
    _values: dict[str, Value]

    def __init__(self, declared: Mapping[str, Slot], values: dict[str, Value]) -> None:
        vars(self).update(_declared=declared, _values=values, _published={})

    def __getattr__(self, name: str) -> Any:
        if name in _FACTS and name not in self._declared:
            return _FACTS[name]()
        self._require(name)
        return self._values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "step":
            refuse("s.step is counted for you, and cannot be assigned. Keep another count in a Slot(per='tensor').")
        self._require(name)
        per, result = self._declared[name].per, as_number(value)
        if per == "optimizer" and _follows_one_tensor(result):
            refuse(
                f"s.{name} holds one value for the optimizer, but this one differs between its parameters. Use "
                "total_of_all(), and in place of s.step a count in another Slot(per='optimizer')."
            )
        if result.level & ~LEVELS[per]:
            reduction = "mean(), total() or norm()" if per == "tensor" else f"{per}_mean()"
            refuse(f"s.{name} holds one value for each {per}, but this one varies within it. Use {reduction}.")
        self._values[name] = Value(result)

    def _require(self, name: str) -> None:
        if name not in self._declared:
            near = "".join(f" Did you mean s.{each}?" for each in difflib.get_close_matches(name, self._declared, 1))
            refuse(f"the rule has no slot s.{name}. Declare it: @rule({name}=Slot()).{near}")
        if name not in self._values:
            keyword = self._declared[name].when
            refuse(f"s.{name} exists only when {keyword} is true. Use it inside `if {keyword}:`.")


def publish(s: Any, name: str, value: Any) -> None:
    """Lets the caller of a built-in rule read a tensor's "ratio", or each element's "output"."""
    vars(s)["_published"][name] = as_number(value)


def _follows_one_tensor(value: Node) -> bool:
    needed = in_order([value], lambda each: () if each.op == "sum_of_all" else each.inputs)
    return any(each.op in _OF_ONE_TENSOR for each in needed)
