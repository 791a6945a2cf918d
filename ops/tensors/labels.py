"""What a model calls its parameters, for messages.

The names are kept outside the optimizer's groups, where they would be a key that earlier checkpoints lack.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

_NAMES = WeakIdKeyDictionary()


def learn_names(model: nn.Module) -> None:
    _NAMES.update({param: name for name, param in model.named_parameters()})


def of(group: Mapping[str, Any], index: int, position: int, group_number: int) -> str:
    """Describes the group's parameter at `index`, whose `position` counts across all groups."""
    given = group.get("param_names", ())
    name = given[index] if index < len(given) else _NAMES.get(group["params"][index]) if _NAMES else None
    return f"parameter {position} ({name or f'in group {group_number}'})"
