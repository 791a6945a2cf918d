"""The owner of an optimizer's options."""

import difflib
import math
import warnings
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ...rules.definition import TracedRule
from ...rules.program import AVERAGE, Program
from ..drivers.settings import Settings
from ..tensors import labels
from . import table
from .cache import GroupCache
from .choices import Choices
from .description import BoundRule, GroupLayout, Mode, StepOptions, Storage
from .family import Binding, Family
from .values import Group, learning_rate, number

_PARAMS = itemgetter("params")
_OUR_MODULES = __name__.rsplit(".", 2)[0]


class Options:
    """Turns each group into a frozen description. It is the only reader of the groups' options."""

    def __init__(self, family: Family, choices: Choices) -> None:
        self.family, self.choices = family, choices
        readers = (getattr(type(family.host), name) for name in ("rule_for", "state_names", "hyperparameters"))
        # What a user's override returns may depend on anything, so it is never remembered.
        are_ours = all(each.__module__.startswith(_OUR_MODULES) for each in readers)
        self._cache = GroupCache(family.builder.RULE.commons) if are_ours else None

    @property
    def groups(self) -> list[Group]:
        return self.family.host.param_groups

    @property
    def params(self) -> list[Tensor]:
        return params_of(self.groups)

    @property
    def mode(self) -> Mode:
        return self.choices.mode

    @property
    def limit(self) -> float:
        """The limit of clipping, or 0 for none. It is asked of the optimizer, whose class may override it."""
        limit: float = table.read("max_grad_norm", {"max_grad_norm": self.family.host.max_grad_norm}) or 0.0
        self.mode.check_limit(limit)
        return limit

    def replace_choices(self, choices: Choices) -> None:
        """A group's description depends on the choices too, so what is remembered of the groups goes."""
        self.choices, self._cache = choices, self._cache and GroupCache(self._cache.commons)

    def for_step(self) -> StepOptions:
        groups = self.groups
        if self._cache is None:
            bound = list(map(self.bind, groups))
            layouts, settings = [layout for layout, _ in bound], [settings for _, settings in bound]
        else:
            layouts, settings = self._cache.read(groups, self.bind)
        whole = range(len(groups))
        pools = [range(at, at + 1) for at in whole] if self.family.keeps_groups_apart() else [whole]
        return StepOptions(self.limit, layouts, settings, [len(it["params"]) for it in groups], pools)

    def layout_of(self, group: Group) -> GroupLayout:
        """Describes a group between steps, when its learning rate does not matter."""
        return self.bind(_with_usable_rate(group))[0]

    def keywords_for(self, rule: TracedRule, group: Group) -> dict[str, Any]:
        """All of a rule's keywords between steps."""
        return self.family.keywords_for(rule, _with_usable_rate(group)) | {"lr": group["lr"]}

    def bind(self, group: Group) -> tuple[GroupLayout, Settings]:
        """Checks a group. It returns what stays from step to step, and the numbers that the kernels are given."""
        family = self.family
        if group.get("differentiable"):
            raise ValueError("autograd cannot see into a fused step. For differentiable=True, use torch.optim.")
        multiplier = table.read("grad_multiplier", group) * (-1 if table.read("maximize", group) else 1)
        storage = Storage.of(group, self.choices.rounds_stochastically)
        decay = None if self.choices.has_own_ema_decay else table.read("ema_decay", group)
        if family.holds_tables:
            _check_options_for_tables(family.name, storage, decay)
        exempt = family.exempt_from_decay(group)
        numbers: dict[tuple[Program, bool], tuple[float, ...]] = {}
        for is_exempt in (True, False) if exempt else (False,):
            bindings = family.bindings(group | {"weight_decay": 0.0} if is_exempt else group)
            bindings = bindings if decay is None else [_with_average(each, decay) for each in bindings]
            for (_, program), own in bindings:
                numbers[program, is_exempt] = numbers[program.on_single_elements, is_exempt] = own
        rules = tuple(each.rule for each in bindings)
        layout = GroupLayout(rules, storage, exempt, self.mode, family.holds_tables, family.matrix_dims(group))
        if self.mode.step_in_backward and any(each.program.awaits_totals for each in rules):
            raise ValueError(
                f"{family.name}'s update needs a sum over all parameters, which step_in_backward cannot know while "
                "backward still runs. Drop step_in_backward."
            )
        return layout, Settings(learning_rate(group["lr"]), multiplier, numbers)

    def admit(self, group: Group) -> None:
        """Checks and completes the group that has just been added."""
        if "max_grad_norm" in group:
            raise ValueError(
                "max_grad_norm spans all groups. Pass it to the optimizer, not in a group. "
                "Under ZeroRedundancyOptimizer, where a rank sees only some gradients, call clip_grad_norm_ instead."
            )
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("a parameter appears twice in one group, and would be updated twice. List it once.")
        earlier = list(chain.from_iterable(map(_PARAMS, self.groups[:-1])))
        if not set(map(id, group["params"])).isdisjoint(map(id, earlier)):
            raise ValueError("some parameters appear in more than one parameter group. List each of them once.")
        at = len(self.groups) - 1
        for index, param in enumerate(group["params"]):
            if param.requires_grad:
                self.family.check_parameter(labels.of(group, index, len(earlier) + index, at), param, group)
        table.normalize(group)
        self.family.complete_group(group)
        _warn_of_misspellings(group, self.family.host.defaults)
        number("lr", group["lr"])
        self.bind(group)
        self._give_commons(group)

    def _give_commons(self, group: Group) -> None:
        """A new group joins the first one in the slots for the whole optimizer, or else gets their first values."""
        rule, first = self.family.host.rule_for(group), {} if self.family.keeps_groups_apart() else self.groups[0]
        for name in rule.commons:
            if name not in group:
                slot = rule.slots[name]
                value = first[name] if name in first else slot.first_number(self.keywords_for(rule, group))
                group[name] = value.clone() if name in first and isinstance(value, Tensor) else value


def params_of(groups: Sequence[Group]) -> list[Tensor]:
    params: list[Tensor] = []
    for group in groups:
        params += group["params"]
    return params


def _with_usable_rate(group: Group) -> Group:
    """A schedule may leave lr at or below 0, which matters only to a step. A subclass's method may divide by it."""
    lr = group["lr"]
    is_usable = (isinstance(lr, Tensor) and not lr.is_cpu) or number("lr", lr, low=-math.inf) > 0
    return group if is_usable else group | {"lr": 1.0}


def _check_options_for_tables(name: str, storage: Storage, ema_decay: float | None) -> None:
    if storage.state_dtype == torch.int8:
        raise ValueError(
            f"{name} updates single rows, and cannot keep 8-bit state in blocks. Use state_dtype='bfloat16'. "
            "RowWiseSparseAdam and RowWiseAdagrad keep less state without that option."
        )
    if ema_decay is not None:
        raise ValueError(
            f"{name} updates single rows, so it cannot keep an average of all weights. "
            "Drop ema_decay, or give the dense layers an optimizer of their own."
        )


def _with_average(binding: Binding, decay: float) -> Binding:
    names, program = binding.rule
    if AVERAGE in names:
        raise ValueError(f"ema_decay keeps its average under the key {AVERAGE!r}. Give the rule's slot another name.")
    return Binding(BoundRule((*names, AVERAGE), program.averaging), (*binding.numbers, 1 - decay))


def _warn_of_misspellings(group: Group, defaults: Group) -> None:
    """Schedulers and wrappers keep keys of their own in a group, so only a near match is suspect."""
    for key in group.keys() & {*Mode._fields} - defaults.keys():
        warnings.warn(f"the group's key {key!r} has no effect. Pass it to the optimizer.", stacklevel=4)
    known = defaults.keys() | table.OPTIONS.keys()
    for key in map(str, group.keys() - known - {"params", "param_names"}):
        for match in difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.85):
            # A longer name made from ours, such as no_weight_decay, is deliberate.
            if match not in key or key == f"{match}s":
                warnings.warn(f"the group's key {key!r} has no effect. Did you mean {match!r}?", stacklevel=4)
