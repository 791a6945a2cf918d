"""Remembers what the groups were read as, so that a step checks again only those that have changed."""

from collections.abc import Callable
from operator import is_, itemgetter
from typing import Any, NamedTuple

from ..drivers.settings import Settings
from .description import GroupLayout
from .values import Group, is_immutable, learning_rate

_UNCOMPARED = ("params", "lr", "initial_lr")
_UNCOMPARABLE = (RuntimeError, TypeError, ValueError)
"""What == raises for a new array or tensor among the values."""
_PARAMS, _LR = itemgetter("params"), itemgetter("lr")


class _Reading(NamedTuple):
    snapshot: Group | None
    layout: GroupLayout
    settings: Settings


class _Last(NamedTuple):
    readings: list[_Reading]
    snapshots: list[Group | None]
    identities: list[Any] | None
    """Each group's parameters and learning rate; None if a rate is not a float, and so could change in place."""
    result: tuple[list[GroupLayout], list[Settings]]


class GroupCache:
    def __init__(self, commons: tuple[str, ...] = ()) -> None:
        self.commons = commons
        """A step writes tensors into the groups under these keys. They are no options."""
        self._last = _Last([], [], None, ([], []))

    def read(
        self, groups: list[Group], bind: Callable[[Group], tuple[GroupLayout, Settings]]
    ) -> tuple[list[GroupLayout], list[Settings]]:
        """It returns the very same lists as last time, if nothing has changed."""
        known, snapshots, last_identities, result = self._last
        identities = [*map(_PARAMS, groups), *map(_LR, groups)]
        identities += [group.get(name) for name in self.commons for group in groups]
        # These are compared by identity first, so that == never looks into a tensor for them.
        if last_identities and len(groups) == len(known) and all(map(is_, identities, last_identities)):
            try:
                if groups == snapshots:
                    return result
            except _UNCOMPARABLE:
                pass
        readings = [
            (index < len(known) and _refresh(known[index], group, self.commons))
            or _Reading(_snapshot(group, self.commons), *bind(group))
            for index, group in enumerate(groups)
        ]
        if len(readings) != len(known) or not all(map(is_, readings, known)):
            result = ([reading.layout for reading in readings], [reading.settings for reading in readings])
        are_floats = {*map(type, identities[len(groups) : 2 * len(groups)])} == {float}
        # These are stored in one assignment, so that an interrupt cannot part them.
        self._last = _Last(
            readings, [reading.snapshot for reading in readings], identities if are_floats else None, result
        )
        return result


def _snapshot(group: Group, commons: tuple[str, ...]) -> Group | None:
    """A copy to compare the group with, or None if a value could change unseen, as a tensor or an array can."""
    snapshot = dict(group)
    for key, value in group.items():
        if key in _UNCOMPARED or key in commons or is_immutable(value):
            continue
        if type(value) not in (list, set, dict):
            return None
        if not all(map(is_immutable, value.values() if type(value) is dict else value)):
            return None
        snapshot[key] = value.copy()
    return snapshot


def _refresh(reading: _Reading, group: Group, commons: tuple[str, ...]) -> _Reading | None:
    snapshot = reading.snapshot
    if snapshot is None:
        return None
    # Dictionaries compare identical values without looking inside; tensors must not be compared.
    lr = snapshot["lr"] = group["lr"]
    snapshot["params"] = group["params"]
    for key in ("initial_lr", *commons):
        if key in group:
            snapshot[key] = group[key]
    try:
        if snapshot != group:
            return None
    except _UNCOMPARABLE:
        return None
    old = reading.settings
    if type(lr) is float and type(old.lr) is float and lr == old.lr:
        return reading
    return _Reading(snapshot, reading.layout, Settings(learning_rate(lr), old.grad_multiplier, old.numbers))
