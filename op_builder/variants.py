"""A kernel is a rule, storage formats and a driver. This module names the first two."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

MAX_SLOTS = 4
HALF_FORMATS = ("bfloat16", "float16")
FORMATS = {"float32": "F32", "float64": "F64", "bfloat16": "BF16", "float16": "F16"}


@dataclass(frozen=True)
class Rule:
    """An optimizer's math. Experimental: quantized state will extend this interface.

    Args:
        header: the C++ header; a relative path resolves against the builder's own package.
        name: the class template that the header defines.
        hyperparameters: the fields of `Hyper` that the rule reads, beside `weight_decay`.
        fallback: the same math in torch, as a class or as "module:Class".
        needs_norms: the rule measures two norms of each tensor before it updates.
    """

    header: str | Path
    name: str
    hyperparameters: tuple[str, ...] = ()
    fallback: str | type | None = None
    needs_norms: bool = False

    def __post_init__(self) -> None:
        for identifier in (self.name, *self.hyperparameters):
            if not re.fullmatch(r"[A-Za-z_]\w*", identifier, flags=re.ASCII):
                raise ValueError(f"{identifier!r} is not a C++ identifier. Use letters, digits and underscores.")

    @property
    def fields(self) -> tuple[str, ...]:
        return ("weight_decay", *self.hyperparameters)


class Variant(NamedTuple):
    """What a kernel is specialized on. Everything else is a run-time value."""

    param: str
    grad: str
    state: str
    slots: int = 0
    master: bool = False
    stochastic: bool = False
    rows: bool = False
    """The gradient names rows of the parameter."""
    row_state: bool = False
    """The last slot holds one value a row."""
    output: bool = False
    """The rule's `output` is stored, in the gradient's format and shape."""

    @property
    def symbol(self) -> str:
        flags = [name for name, value in zip(self._fields, self, strict=True) if value is True]
        formats = [FORMATS[name].lower() for name in (self.param, self.grad, self.state)]
        return "_".join([*formats, str(self.slots), *flags])

    def canonical(self) -> "Variant":
        """Drops distinctions that make no difference, so that equal kernels are built once."""
        state = self.state if self.slots else self.param
        rounds = self.param in HALF_FORMATS or state in HALF_FORMATS
        return self._replace(state=state, stochastic=self.stochastic and rounds)

    def declaration(self) -> str:
        formats = [FORMATS[name] for name in (self.param, self.grad, self.state)]
        arguments = ", ".join([*formats, *(str(value).lower() for value in self[3:])])
        return f"OPFORGE_{'ROW' if self.rows else 'DENSE'}_KERNELS({self.symbol}, Form<{arguments}>)"


PLAIN_STORAGE = (
    Variant("float32", "float32", "float32"),
    Variant("bfloat16", "bfloat16", "bfloat16"),
    Variant("float16", "float16", "float32"),
)
"""What `load()` builds."""

PREBUILT_STORAGE = (
    *PLAIN_STORAGE,
    Variant("float64", "float64", "float64"),
    Variant("float16", "float16", "float16"),
    Variant("bfloat16", "bfloat16", "float32"),
    Variant("bfloat16", "bfloat16", "bfloat16", stochastic=True),
    Variant("float16", "float16", "float32", stochastic=True),
    *(
        Variant(half, grad, "float32", master=True, stochastic=stochastic)
        for half in HALF_FORMATS
        for grad in (half, "float32")
        for stochastic in (False, True)
    ),
)
"""What a prebuilt wheel and `opforge build` hold."""


class Shape(NamedTuple):
    """The part of a variant that an optimizer's state and gradients decide."""

    slots: int
    rows: bool = False
    row_state: bool = False


def combine(storages: Iterable[Variant], shapes: Iterable[Shape]) -> tuple[Variant, ...]:
    pairs = (storage._replace(**shape._asdict()) for shape in shapes for storage in storages)
    return tuple(dict.fromkeys(variant.canonical() for variant in pairs))
