"""Finds the builders that exist: opforge's own, and those that packages register."""

import difflib
import inspect
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeGuard

from .builder import OpBuilder
from .nn import LinearCrossEntropyBuilder
from .optimizers import builtin as optimizers

ENTRY_POINT_GROUP = "opforge.builders"


class Registry(NamedTuple):
    builders: list[type[OpBuilder]]
    broken: dict[str, str]
    """For each entry point that gave no builder, the reason."""


def own_builders() -> list[type[OpBuilder]]:
    return [*filter(is_builder, vars(optimizers).values()), LinearCrossEntropyBuilder]


def discover() -> Registry:
    from importlib.metadata import entry_points

    builders, broken = own_builders(), {}
    for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: (point.name, point.value)):
        try:
            builder = point.load()
        except (Exception, SystemExit) as error:  # One package's fault must not hide the others.
            broken[point.name] = f"{point.value} cannot be imported ({type(error).__name__}: {error})"
            continue
        if not is_builder(builder):
            broken[point.name] = f"{point.value} is not an OpBuilder subclass with a NAME and sources()"
        elif (owner := _match(builders, builder.NAME)) is None:
            builders.append(builder)
        elif owner is not builder:
            broken[point.name] = f"{point.value} takes the name {builder.NAME!r}, which {owner.__module__} has"
    return Registry(builders, broken)


def find_builder(name: str) -> type[OpBuilder]:
    """Looks a builder up by its class ("FusedAdamBuilder"), its op ("fused_adam") or its optimizer ("AdamW")."""
    if own := _match(own_builders(), name):  # Finding one of ours imports no other package.
        return own
    builders, broken = discover()
    if registered := _match(builders, name):
        return registered
    if name in broken:
        raise ValueError(f"the op builder {name!r} is broken: {broken[name]}. Reinstall its package.")
    if meant := _by_spelling(builders).get(_spelling(name)):
        return meant
    guess = f" Did you mean {near.NAME}?" if (near := nearest(builders, name)) else ""
    raise ValueError(f"there is no op builder {name!r}.{guess} Use one of {', '.join(cls.NAME for cls in builders)}.")


def nearest(builders: Sequence[type[OpBuilder]], name: str) -> type[OpBuilder] | None:
    spellings = _by_spelling(builders)
    return next(
        (spellings[close] for close in difflib.get_close_matches(_spelling(name), spellings, cutoff=0.75)), None
    )


def _spelling(name: str) -> str:
    """Drops what differs among the names of an op, of its builder and of the optimizers that use it."""
    plain = re.sub(r"[\W_]", "", name.lower()).replace("adamw", "adam")
    plain = {"adamschedulefree": "schedulefree", "rowwiseadagrad": "sparseadagrad"}.get(plain, plain)
    return re.sub(r"^(deepspeed|rowwise|fused)|(builder|8bit)$", "", plain)


def _by_spelling(builders: Sequence[type[OpBuilder]]) -> dict[str, type[OpBuilder]]:
    return {_spelling(name): cls for cls in reversed(builders) for name in (cls.__name__, cls.NAME)}


def is_builder(cls: object) -> TypeGuard[type[OpBuilder]]:
    return isinstance(cls, type) and issubclass(cls, OpBuilder) and hasattr(cls, "NAME") and not inspect.isabstract(cls)


def _match(builders: Iterable[type[OpBuilder]], name: str) -> type[OpBuilder] | None:
    return next((cls for cls in builders if name in (cls.__name__, cls.NAME)), None)
