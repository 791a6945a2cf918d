"""Turns a call of another library's optimizer into one of ours, with what the launcher's flags add."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .. import ops
from ..ops import FusedOptimizer
from ..ops.options import table
from . import bitsandbytes, log
from .names import BITSANDBYTES, our_name
from .settings import Settings

_CHOICES_OF_CODE = ("foreach", "fused", "capturable")
"""These keywords choose among implementations of the same math, so a class that lacks them loses nothing."""
_CLASSES: dict[str, type[FusedOptimizer]] = {
    name: each
    for name in ops.__all__
    if isinstance(each := getattr(ops, name), type) and issubclass(each, FusedOptimizer) and each is not FusedOptimizer
}


def class_named(text: str) -> type[FusedOptimizer]:
    known = {name.lower(): cls for name, cls in _CLASSES.items()}
    name = text.strip().lower().removeprefix("opforge.ops.").replace("_", "").replace("-", "")
    if (cls := known.get(name) or known.get(f"fused{name}")) is None:
        raise ValueError(f"--optimizer {text} is none of opforge's. Choose from {', '.join(_CLASSES)}.")
    return cls


def keywords_of(cls: type[FusedOptimizer]) -> set[str]:
    _, *own = inspect.signature(cls).parameters.values()
    return {each.name for each in own if each.kind is not each.VAR_KEYWORD} | table.OPTIONS.keys()


def check(settings: Settings) -> None:
    """Refuses before the program starts what would otherwise show only once its model is loaded."""
    classes = [class_named(settings.optimizer)] if settings.optimizer else _CLASSES.values()
    known = {name for cls in classes for name in keywords_of(cls)}
    for name, value in settings.options.items():
        if name not in known:
            raise ValueError(f"--set {name}: there is no such option. Choose from {', '.join(sorted(known))}.")
        try:
            if name in table.OPTIONS:
                table.read(name, {name: value})
        except TypeError as error:
            raise ValueError(f"--set {error}") from error


def construct(
    library: str, original: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], settings: Settings
) -> FusedOptimizer:
    theirs = f"{library}.{original.__name__}"
    call = inspect.signature(original.__init__).bind(None, *arguments, **keywords)
    _, (_, params), *named = call.arguments.items()
    # Our constructor refuses a bare tensor and a set, and can do so only if they reach it as they are.
    params = params if isinstance(params, Tensor | set) else list(params)
    _require_no_group_overrules(params, settings)
    given = dict(named)
    if library == BITSANDBYTES:
        name, params, given = bitsandbytes.translate(original, params, given, keeps_defaults=not settings.optimizer)
    else:
        name = our_name(library, original.__name__)
    cls = class_named(settings.optimizer) if settings.optimizer else _CLASSES[name]
    options = _options_for(cls, theirs, given, settings)
    make: Any = cls
    optimizer: FusedOptimizer = make(params, **options)
    if library == BITSANDBYTES:
        bitsandbytes.refuse_overrides(optimizer)
    shown = ", ".join(f"{key}={value!r}" for key, value in options.items() if key in {*table.OPTIONS, *settings.texts})
    log.replaced(log.OPTIMIZER, f"{theirs} is now opforge.ops.{cls.__name__}({shown})")
    return optimizer


def _options_for(cls: type[FusedOptimizer], theirs: str, given: dict[str, Any], settings: Settings) -> dict[str, Any]:
    known = keywords_of(cls)
    if unknown := sorted(settings.options.keys() - known):
        raise TypeError(f"--set {unknown[0]}: {cls.__name__}, which replaces {theirs}, has no such option. Drop it.")
    spare = settings.dropped | (set(_CHOICES_OF_CODE) - known)
    options = {name: value for name, value in given.items() if name not in spare}
    if unknown := sorted(options.keys() - known):
        raise TypeError(
            f"the program gives {theirs} the keyword {unknown[0]}={options[unknown[0]]!r}, which opforge's "
            f"{cls.__name__} does not have. To train without it, add `--set {unknown[0]}=` to `opforge run`."
        )
    return options | settings.options


def _require_no_group_overrules(params: Iterable[Any], settings: Settings) -> None:
    groups = [each for each in params if isinstance(each, dict)] if isinstance(params, list) else []
    for name in settings.texts:
        if any(name in group for group in groups):
            raise ValueError(
                f"--set {name} would not reach every parameter, since the program's groups have their own {name}. "
                "Set it in the program's own configuration."
            )
