"""Finds which known writer saved a group, by its keys.

A group must have all of a writer's keys, and nothing that cannot be accounted for. An unknown key may be the user's
own, or an option of an optimizer that we have never seen. It counts as the user's if the live group has it too, if
schedulers are known to add it, or if the other keys leave no doubt about the writer.
"""

from collections.abc import Collection, Mapping
from typing import Any

from ...options.table import OPTIONS
from . import bitsandbytes, flashoptim, followed, optimi, plain
from .writer import Algorithm, SavedGroup, Writer, keys

_WRITERS = (*plain.WRITERS, *bitsandbytes.WRITERS, *flashoptim.WRITERS, *optimi.WRITERS, *followed.WRITERS)
_KNOWN_SLOTS = frozenset({"step"}).union(*(writer.saved_slots for writer in _WRITERS))
_NO_OPTIONS = keys(
    "params lr param_names name names group_name initial_lr base_lr max_lr min_lr swa_lr base_momentum max_momentum "
    "lr_scale lr_mult wd_mult"
)
"""torch, schedulers and training loops put these keys into the groups of any optimizer."""
_REMEDY = "Load it into the kind of optimizer that saved it."


def recognize(op_name: str, live: Mapping[str, Any], state_names: Collection[str], saved: SavedGroup) -> Writer | None:
    """The writer, or None if the group is to be taken as it stands. Raises if the live optimizer must not load it."""
    if saved.options.keys() <= {"params", "param_names"}:
        # Such a group claims nothing about the state, which is how a user hands state to another algorithm.
        return None
    algorithm = _algorithm_of(op_name, live, state_names)
    own_options = {"maximize"}.union(*(each.options for each in _WRITERS if each.algorithm is algorithm))
    scheduled = {f"initial_{key}" for key in saved.options}  # timm's schedulers can drive any option.
    options = saved.options.keys() - _NO_OPTIONS - scheduled - (live.keys() - own_options)

    def evidence(writer: Writer) -> tuple[int, bool, bool, int]:
        """Ranks a writer. Keys that the live optimizer has too are no evidence against its own algorithm."""
        explained = (writer.options & saved.options.keys()) | (writer.saved_slots & saved.state_keys)
        beyond_live = explained - {*live, *state_names, "step"}
        return len(beyond_live), writer.algorithm is algorithm, writer.is_proven_by(saved.options), len(explained)

    candidates = [each for each in _WRITERS if _could_have_saved(each, saved)]
    fitting = [each for each in candidates if options <= each.options or each.is_proven_by(saved.options)]
    writer = max(fitting, key=evidence, default=None)
    if algorithm is None:
        if writer is not None and not _suits_a_users_rule(writer.algorithm, live, state_names, saved):
            raise ValueError(_another_algorithm(writer, "this optimizer's rule keeps other state"))
        # Every group of ours has `maximize`, and a rule's own keywords may be named as any writer's are.
        return None if "maximize" in saved.options else writer
    if writer is not None and writer.algorithm is algorithm:
        return writer
    if writer is not None and options <= {*writer.options, *OPTIONS}:
        raise ValueError(_another_algorithm(writer, f"this optimizer runs {algorithm.name}"))
    nearest = [each for each in candidates if each.algorithm is algorithm]
    raise ValueError(_unknown_writer(algorithm, nearest, options, saved))


def _algorithm_of(op_name: str, live: Mapping[str, Any], state_names: Collection[str]) -> Algorithm | None:
    """The live optimizer's algorithm.

    It is None for a user's own rule, and for a subclass that gives a built-in rule other options or slots.
    """
    for writer in _WRITERS:
        if op_name in writer.algorithm.ops and writer.is_proven_by(live) and writer.algorithm.slots <= {*state_names}:
            return writer.algorithm
    return None


def _could_have_saved(writer: Writer, saved: SavedGroup) -> bool:
    if not (writer.required <= saved.options.keys() and writer.has_values(saved.options)):
        return False
    # Before the first step there is no state, or only masters and what wrappers keep there.
    stepped = saved.state_keys & _KNOWN_SLOTS if writer.is_proven_by(saved.options) else saved.state_keys
    return not stepped or writer.saved_slots <= saved.state_keys


def _suits_a_users_rule(
    algorithm: Algorithm, live: Mapping[str, Any], state_names: Collection[str], saved: SavedGroup
) -> bool:
    """Only the user knows what their rule's state means, so it is enough that the rule names the same state."""
    keeps_the_slots = algorithm.slots & saved.state_keys <= {*state_names}
    return not saved.state_keys or (keeps_the_slots and algorithm.telltales <= live.keys())


def _another_algorithm(writer: Writer, contrast: str) -> str:
    marks = ", ".join(sorted((writer.required | writer.saved_slots) - {"weight_decay", "step"}))
    opening = f"the checkpoint has {marks}, as {writer.name} saves them"
    return f"{opening}: it is {writer.algorithm.name}'s, and {contrast}. {_REMEDY}"


def _unknown_writer(algorithm: Algorithm, nearest: list[Writer], options: set[str], saved: SavedGroup) -> str:
    opening = f"the checkpoint is from no {algorithm.name} that opforge knows, so its state may mean something else."
    if unknown := min((sorted(map(str, options - each.options)) for each in nearest), key=len, default=None):
        return (
            f"{opening} Its group has the unknown options {', '.join(unknown)}. {_REMEDY} "
            "If those keys are your own, put them into this optimizer's group before you load."
        )
    held = ", ".join(sorted(saved.state_keys)) or "nothing"
    return (
        f"{opening} Its group has {', '.join(sorted(map(str, {'lr', *options})))}, and its state has {held}. {_REMEDY}"
    )
