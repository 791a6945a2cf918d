"""A traced rule's keywords as an optimizer sees them: in its constructor, and in its groups."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...rules import TracedRule
from ...rules.definition import REQUIRED
from .table import OPTIONS
from .values import number, switch

_RANGES = {"betas": (0.0, 1.0), "eps": (0.0, math.inf), "weight_decay": (0.0, math.inf)}
"""These names mean the same in every optimizer."""


def constructor(rule: TracedRule, initialize: Callable[..., None]) -> Callable[..., None]:
    """An `__init__` that takes the rule's keywords and the shared options, and says so to `inspect.signature`."""
    if taken := sorted({*rule.keywords, *rule.commons} & {"self", "params", "param_names", "step", *OPTIONS}):
        raise TypeError(f"the rule {rule.name} has the keyword {taken[0]!r}, which every optimizer has. Rename it.")
    either, by_name = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(name, either) for name in ("self", "params")]
    kind: Any = either
    for name, default in rule.keywords.items():
        if default is REQUIRED and parameters[-1].default is not REQUIRED:
            kind = by_name  # Python allows no positional parameter without a default after one that has one
        parameters.append(inspect.Parameter(name, kind, default=default))
    parameters += [inspect.Parameter(name, by_name, default=option.default) for name, option in OPTIONS.items()]
    signature = inspect.Signature(parameters)

    def __init__(*arguments: Any, **keywords: Any) -> None:
        given = signature.bind(*arguments, **keywords).arguments
        # Schedulers and checkpoints expect every group to have a learning rate.
        defaults = {"lr": 0.0} | {name: given.pop(name, default) for name, default in rule.keywords.items()}
        initialize(given.pop("self"), given.pop("params"), defaults, **given)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__


def read_keywords(rule: TracedRule, group: Mapping[str, Any]) -> dict[str, Any]:
    """Each of the rule's keywords but `lr`, checked against its default, as plain Python."""
    values = {name: group.get(name, default) for name, default in rule.keywords.items() if name != "lr"}
    if missing := [name for name, value in values.items() if value is REQUIRED]:
        raise TypeError(f"the rule {rule.name} needs a value for {missing[0]}. Put one in the group.")
    return {name: _plain(name, value, rule.keywords[name], _RANGES.get(name)) for name, value in values.items()}


def _plain(name: str, value: Any, default: Any, limits: tuple[float, float] | None) -> Any:
    if hasattr(value, "tolist"):  # tensors, and numpy's arrays and scalars
        value = (
            value.item()
            if getattr(value, "shape", ()) == (1,) and not isinstance(default, (tuple, list))
            else value.tolist()
        )
    is_open = default is None or default is REQUIRED
    if isinstance(default, bool):
        return switch(name, value)
    if value is None or (is_open and isinstance(value, (bool, str))):
        return value
    if isinstance(default, str):
        if not isinstance(value, str):
            raise TypeError(f"{name} must be a string, but got {value!r}")
        return value
    is_sequence = isinstance(value, Iterable) and not isinstance(value, (str, Mapping))
    if isinstance(default, (tuple, list)):
        if not is_sequence or len(value) != len(default):
            raise TypeError(f"{name} must be {len(default)} values, such as {default!r}, but got {value!r}")
        return tuple(_plain(f"{name}[{at}]", item, default[at], limits) for at, item in enumerate(value))
    if is_sequence and is_open:
        return tuple(_plain(f"{name}[{at}]", item, None, limits) for at, item in enumerate(value))
    if is_sequence and len(value) == 1:  # a tensor of one element
        value = value[0]
    return value if limits is None and value in (math.inf, -math.inf) else number(name, value, *limits or [-math.inf])
