"""The owner of an optimizer's state."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any, cast

from torch import Tensor

from ...accelerator import pinned
from ...accelerator.capture import is_capturing
from ...accelerator.room import Need
from ..options.description import StepOptions, Storage
from ..options.family import StateEntry
from ..options.owner import Options
from ..options.values import Group
from . import conversion, offload
from .block_rows import Listings
from .commons import Commons
from .master_keeper import MASTER_KEYS, MasterKeeper
from .parameter import Parameter, Parameters
from .substitutes import SubstituteWatch


@dataclass
class StateRecords:
    """What the store knows beyond the tensors in `optimizer.state`. A copy of the optimizer takes it along."""

    masters: MasterKeeper = field(default_factory=MasterKeeper)
    formats: dict[int, set[Storage]] = field(default_factory=dict)
    """By group, the formats that its state has been checked or loaded in."""
    placeholders: dict[Tensor, int | None] = field(default_factory=dict)
    """The parameters whose state no real step has made, each with the checksum of its average (placeholder.py)."""


class StateStore:
    """Makes each parameter's state ready for a kernel, whatever form it was loaded, assigned or left in.

    The tensors stand in `optimizer.state`, where torch and users expect them, and may be replaced there at any time.
    """

    def __init__(self, options: Options, records: StateRecords) -> None:
        self.options, self.records = options, records
        self.listings, self.commons = Listings(), Commons()
        self.substitutes = SubstituteWatch()
        self.lent_averages: dict[Tensor, Tensor] | None = None
        """Inside `averaged()`, the average that each parameter holds in place of its own weights."""
        self._in_step: tuple[StepOptions, Parameters] | None = None
        self._places: dict[int, tuple[int, int]] = {}
        """By its id, the group and the index at which each parameter was last seen."""

    @property
    def entries(self) -> defaultdict[Tensor, Any]:
        return self.options.family.host.state

    @property
    def masters(self) -> MasterKeeper:
        return self.records.masters

    def parameters(self, groups: Sequence[Group] | None = None) -> Parameters:
        """The parameters of all the optimizer's groups, or of the given ones."""
        groups = self.options.groups if groups is None else groups
        return Parameters(groups, list(map(self.options.layout_of, groups)))

    def parameters_in_step(self, options: StepOptions) -> Parameters:
        """All the buckets of one backward pass get the same object, so what it finds of them all is found once."""
        if self._in_step is None or self._in_step[0] is not options:
            self._in_step = options, Parameters(self.options.groups, options.layouts)
        return self._in_step[1]

    def find(self, param: Tensor) -> Parameter:
        """The parameter, described within its own group. Finding each of many in turn takes linear time."""
        groups = self.options.groups
        at, index = self._places.get(id(param), (len(groups), 0))
        if at >= len(groups) or not any(each is param for each in groups[at]["params"][index : index + 1]):
            own = (enumerate(group["params"]) for group in groups)
            self._places = {id(each): (at, index) for at, listed in enumerate(own) for index, each in listed}
            if id(param) not in self._places:
                raise ValueError("this tensor is not one of the optimizer's. Pass the parameter itself, not its data.")
            at, index = self._places[id(param)]
        return self.parameters([groups[at]])[index]

    def make_ready(self, parameter: Parameter) -> StateEntry:
        """Creates what the parameter's state lacks, and converts what is in another form."""
        entry = self.entries[parameter.tensor]
        self.options.family.prepare_entry(entry, parameter.state_names)
        self.masters.forget_replaced(self.entries)
        with offload.naming_the_need(parameter.all):
            self.complete_slots(parameter, entry)
            self.masters.settle(parameter, entry)
        if len(self.records.formats[parameter.group]) > 1 and parameter.master_key is None:
            for key in reversed(MASTER_KEYS):
                entry.pop(key, None)
        return cast("StateEntry", entry)

    def complete_slots(self, parameter: Parameter, entry: StateEntry) -> None:
        (seen := self.records.formats.setdefault(parameter.group, set())).add(parameter.layout.storage.without_noise)
        conversion.complete_slots(parameter, entry, partial(self.first_value, parameter), were_edited=len(seen) > 1)

    def first_value(self, parameter: Parameter, name: str) -> Any:
        """The number or tensor with which a slot begins."""
        group, family = parameter.options, self.options.family
        weights = partial(self.masters.precise_weights, parameter, self.entries[parameter.tensor])
        if parameter.slot(name).is_average:
            return weights()
        if (value := family.first_value(name, group, weights)) is not None:
            return value
        rule = family.host.rule_for(group)
        if (slot := rule.slots.get(parameter.slot(name).name)) is None:
            return 0.0
        if not callable(slot.init):
            return slot.init
        return conversion.initial_value(slot, weights, self.options.keywords_for(rule, group))

    def settle_masters(self) -> None:
        """Converts the masters of parameters that had no gradient too, so that a checkpoint has one form of master."""
        if self.masters.has_unsettled:
            self.masters.settle_all(self.parameters(), self.entries)

    def need(self, with_gradients: bool = False) -> Need:
        """The pinned memory that the state takes."""
        is_any_pinned = self.options.mode.offload or any(map(pinned.holds, self.options.params))
        return offload.need_of(self.parameters() if is_any_pinned else (), self.entries, with_gradients)

    def require_own_weights(self, action: str) -> None:
        if self.lent_averages is not None:
            raise RuntimeError(
                f"inside `with optimizer.averaged():` the model holds the averages, and {action} needs its own "
                "weights. Call it after the block."
            )

    def require_models_weights(self, action: str) -> None:
        self.substitutes.require_models_weights(self.options.groups, action)

    def after_step(self) -> None:
        if self.masters.has_unsettled and not is_capturing():
            self.settle_masters()
        self.listings.renew()


def entries_of(params: list[Tensor], state: Mapping[Tensor, Any]) -> list[Any]:
    """Each parameter's state, or None where it has none."""
    # A tensor's hash is Python code, so look-ups are avoided where the state is in the parameters' order.
    in_order = len(state) == len(params) and all(map(is_, state, params))
    return list(state.values() if in_order else map(state.get, params))
