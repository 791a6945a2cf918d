"""Recognizes the checkpoints of optimizers whose state would fit ours in shape, but means something else."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

# For each optimizer, the keys of a parameter's state and the keys of a group that together give it away.
_MARKS: dict[str, tuple[set[str], set[str]]] = {
    "Adadelta": ({"square_avg", "acc_delta"}, set()),
    "Adafactor": (set(), {"beta2_decay", "d"}),
    "Adamax": ({"exp_inf"}, set()),
    "ASGD": ({"ax"}, {"lambd", "t0"}),
    "LARS": (set(), {"lars_coeff"}),  # its momentum_buffer includes the learning rate, and SGD's does not
    "Muon": (set(), {"ns_steps", "ns_coefficients"}),
    "NAdam": ({"mu_product"}, {"momentum_decay"}),
    "RMSprop": ({"square_avg"}, {"alpha", "centered"}),
    "Rprop": ({"prev", "step_size"}, {"etas"}),
    "SGD": (set(), {"dampening", "nesterov"}),
}


def refuse_other_kinds(
    live: Mapping[str, Any],
    state_names: Collection[str],
    saved: Mapping[str, Any],
    entries: Sequence[Mapping[str, Any]],
) -> None:
    """Raises unless the live group is of the saved group's kind, as a user's own Adamax is."""
    saved_names = {str(key).partition(":")[0] for entry in entries for key in entry}
    found = []
    for kind, (state_keys, group_keys) in _MARKS.items():
        if saved_names and state_keys <= saved_names and group_keys <= saved.keys():
            if (state_keys and state_keys <= set(state_names)) or (group_keys and group_keys <= live.keys()):
                return
            found.append((kind, sorted(state_keys | group_keys)))
    if found:
        kind, keys = found[0]
        raise ValueError(
            f"the checkpoint has {', '.join(keys)}: it is {kind}'s, whose state means something else here. "
            "Load it into the kind of optimizer that saved it."
        )
