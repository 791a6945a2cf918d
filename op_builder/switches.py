"""Reads environment variables, and accepts the spellings that people type."""

import math
import os
from collections.abc import Sequence

from ..system import HERE

_ON = ("1", "true", "on", "yes")
_OFF = ("0", "false", "off", "no")


def text(name: str) -> str | None:
    """The variable's value; an empty one counts as unset."""
    return os.environ.get(name, "").strip() or None


def choice(name: str, allowed: Sequence[str]) -> str | None:
    value = text(name)
    if value is None:
        return None
    if value.lower() not in allowed:
        raise ValueError(f"{name}={value!r} is not understood. Use one of {', '.join(allowed)}, or unset it.")
    return value.lower()


def flag(name: str) -> bool | None:
    value = choice(name, _ON + _OFF)
    return None if value is None else value in _ON


def positive_number(name: str) -> float | None:
    value = text(name)
    if value is None:
        return None
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{name}={value!r} is not understood. Use a positive number, or unset it.")
    return number


def fallback_policy() -> str:
    return choice("OPFORGE_FALLBACK", ("auto", "never", "always")) or "auto"


def checks_bounds() -> bool:
    return bool(flag("OPFORGE_CHECK_BOUNDS"))


def max_jobs() -> int:
    return math.ceil(positive_number("MAX_JOBS") or HERE.usable_cores())


def build_timeout() -> float:
    return positive_number("OPFORGE_BUILD_TIMEOUT") or 900.0
