"""Turns the keywords of `ops.specialized()` into the macros that stand for them."""

import math
import numbers
import re
from collections.abc import Collection, Mapping
from typing import Any


def check_names(constants: Mapping[str, Any], codes: Collection[str]) -> None:
    """Raises unless one of `codes`, which are sources without their comments, uses each name."""
    for name in constants:
        if not re.fullmatch(r"[A-Za-z]\w*", name, flags=re.ASCII) or re.fullmatch(r"scalar_t|(?i:opforge.*)", name):
            raise ValueError(
                f"{name!r} cannot name a constant. Use ASCII letters, digits and underscores, with a letter first, "
                "and none of opforge's own names."
            )
        if codes and not any(re.search(rf"\b{name}\b", code) for code in codes):
            alike = [found for code in codes for found in re.findall(rf"\b{name}\b", code, flags=re.IGNORECASE)]
            advice = f"Did you mean {min(alike)}?" if alike else "Correct the name, or leave it out."
            raise ValueError(f"the op's sources do not use the constant {name}. {advice}")


def as_literals(constants: Mapping[str, Any]) -> dict[str, str]:
    """The C++ text of each constant, in the order of their names. Equal texts mean equal builds."""
    return {name: _literal(name, constants[name]) for name in sorted(constants)}


def _literal(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Integral):
        if not abs(int(value)) < 2**63:
            raise ValueError(f"the constant {name}={value} does not fit into a long long")
        text = str(int(value))
    elif isinstance(value, numbers.Real):
        if not math.isfinite(value):
            raise ValueError(f"the constant {name} must be finite, but got {value}. Pass it as an argument instead.")
        text = repr(float(value))
    else:
        raise TypeError(f"the constant {name} must be an int, a float or a bool, but got {value!r}")
    return f"({text})" if text.startswith("-") else text
