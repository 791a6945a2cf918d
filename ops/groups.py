"""Reads parameter groups at each step, checking again only those that have changed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..rules.program import Program
from .options import Storage
from .runtime.settings import Settings, learning_rate
from .values import is_immutable

Group = dict[str, Any]

_UNCOMPARED = ("params", "lr", "initial_lr")


class Layout(NamedTuple):
    """What a launch plan assumes of a group."""

    state_names: tuple[str, ...]
    programs: tuple[Program, Program]
    """For scalars and vectors, and for parameters of more dimensions."""
    storage: Storage
    exempt_from_decay: frozenset[int]
    """Indices into the group's parameters."""


class _Reading(NamedTuple):
    snapshot: Group | None
    layout: Layout
    settings: Settings


class GroupReader:
    def __init__(self) -> None:
        self._last: tuple[list[_Reading], tuple[list[Layout], list[Settings]]] = ([], ([], []))

    def read(
        self, groups: list[Group], parse: Callable[[Group], tuple[Layout, Settings]]
    ) -> tuple[list[Layout], list[Settings]]:
        """The very same lists as last time, if nothing has changed."""
        known, result = self._last
        readings = [
            (index < len(known) and _refresh(known[index], group)) or _Reading(_snapshot(group), *parse(group))
            for index, group in enumerate(groups)
        ]
        if len(readings) != len(known) or any(new is not old for new, old in zip(readings, known, strict=True)):
            result = ([reading.layout for reading in readings], [reading.settings for reading in readings])
            self._last = readings, result  # in one assignment, so that an interrupt cannot part them
        return result


def _snapshot(group: Group) -> Group | None:
    """None if a value could change unseen, as a tensor or an array can."""
    snapshot = dict(group)
    for key, value in group.items():
        if key in _UNCOMPARED or is_immutable(value):
            continue
        if type(value) not in (list, set, dict):
            return None
        if not all(map(is_immutable, value.values() if type(value) is dict else value)):
            return None
        snapshot[key] = value.copy()
    return snapshot


def _refresh(reading: _Reading, group: Group) -> _Reading | None:
    snapshot = reading.snapshot
    if snapshot is None:
        return None
    # Dictionaries compare identical values without looking inside; tensors must not be compared.
    lr = snapshot["lr"] = group["lr"]
    snapshot["params"] = group["params"]
    if "initial_lr" in group:
        snapshot["initial_lr"] = group["initial_lr"]
    try:
        if snapshot != group:
            return None
    except (RuntimeError, TypeError, ValueError):  # a new array or tensor among the values
        return None
    old = reading.settings
    if type(lr) is float and type(old.lr) is float and lr == old.lr:
        return reading
    return _Reading(snapshot, reading.layout, Settings(learning_rate(lr), old.grad_multiplier, old.numbers))
