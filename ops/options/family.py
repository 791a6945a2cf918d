"""What sets one family of optimizers apart, beyond its rule. The owners ask this object, and never the optimizer."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from ...op_builder.optimizers.builder import OptimizerBuilder, builder_for
from ...rules import TracedRule
from ..tensors.checks import COMPLEX_DTYPES, check_dtype
from . import keywords
from .description import BoundRule, MatrixDims
from .values import Group, Unsupported, switch

StateEntry = dict[str, Any]
"""One parameter's state."""


def highest_count(entries: Sequence[StateEntry]) -> int:
    return int(max((float(entry.get("step", 0)) for entry in entries), default=0))


class Host(Protocol):
    """The public members of an optimizer, which users and wrappers may replace or override at any time."""

    param_groups: list[Group]
    state: defaultdict[Tensor, Any]
    defaults: Group

    @property
    def max_grad_norm(self) -> float | None: ...
    def rule_for(self, group: Group) -> TracedRule: ...
    def state_names(self, group: Group) -> tuple[str, ...]: ...
    def hyperparameters(self, group: Group) -> Mapping[str, Any]: ...
    def __setstate__(self, state: dict[str, Any]) -> None: ...


class Binding(NamedTuple):
    rule: BoundRule
    numbers: tuple[float, ...]
    """What the rule's program is given at run time."""


class Family:
    """The defaults suit a user's rule. A built-in optimizer names a subclass in its `FAMILY`."""

    takes_sparse: ClassVar[bool] = False
    holds_tables: ClassVar[bool] = False
    """The family is made for sparse gradients, and a row is all that one index of a first dimension names."""

    def __init__(self, host: Host) -> None:
        self._host, self.name = weakref.ref(host), type(host).__name__
        if not isinstance(rule := getattr(host, "RULE", None), TracedRule):
            raise TypeError(f"{self.name} has no rule. Set its RULE to a function made with @rule(...).")
        self.builder: OptimizerBuilder = (
            host.BUILDER() if hasattr(host, "BUILDER") else builder_for(rule, f"{self.name}Builder")
        )

    @property
    def host(self) -> Host:
        """The reference is weak, so that deleting an optimizer frees its state at once."""
        if (host := self._host()) is None:
            raise ReferenceError(f"this {self.name} has been deleted")
        return host

    def adopt(self, host: Host) -> None:
        """A wrapper that has copied an optimizer's attributes takes its place once the optimizer has been deleted."""
        if self._host() is None:
            self._host = weakref.ref(host)

    def keywords_for(self, rule: TracedRule, group: Group) -> dict[str, Any]:
        return keywords.read_keywords(rule, {**group, **self.host.hyperparameters(group)})

    def bind(self, group: Group, rule: TracedRule | None = None) -> list[Binding]:
        """Binds the group's own rule, or another one, for parameters of 0, 1, ... dimensions."""
        own = rule or self.host.rule_for(group)
        values = self.keywords_for(own, group)
        keys = own.slot_names(values) if rule else tuple(self.host.state_names(group))
        key_of = dict(zip(own.names_by_position(values, len(keys)), keys, strict=True))
        return [
            Binding(BoundRule(tuple(key_of[slot.name] for slot in program.slots), program), numbers)
            for program, numbers in own.bind(values, len(keys))
        ]

    def bindings(self, group: Group) -> list[Binding]:
        """The bindings for parameters of 0, 1, ... dimensions. The last one also serves all that have more."""
        own = self.bind(group)
        return own if (row_rule := self.row_rule(group)) is None else [own[0], own[0], *self.bind(group, row_rule)]

    def matrix_dims(self, group: Group) -> MatrixDims | None:
        """How a parameter's matrices are found, unless they are its last two dimensions."""
        return None

    def keeps_groups_apart(self) -> bool:
        """Whether each group has its own sums over all parameters, and its own slots for the whole optimizer."""
        return False

    def row_rule(self, group: Group) -> TracedRule | None:
        """The rule for parameters of two or more dimensions, if they keep state by row or by column."""
        return None

    def complete_group(self, group: Group) -> None:
        """Rewrites a new group's options into the keys that checkpoints hold."""

    def exempt_from_decay(self, group: Group) -> frozenset[int]:
        return frozenset()

    def check_parameter(self, label: str, param: Tensor, group: Group) -> None:
        """Refuses a trainable parameter of a new group that the family cannot update."""
        if param.dtype not in COMPLEX_DTYPES:
            check_dtype(label, param)

    def check_step(self) -> None:
        """Refuses a step before it has begun."""

    def admit_gradient(self, label: str, param: Tensor, grad: Tensor, group: Group) -> Tensor:
        """Returns the gradient to step with. It sees a sparse one at every step, and a dense one when it is new."""
        return grad

    def checks_row_ids(self, ids: Tensor) -> bool:
        """Whether a sparse gradient's ids must be seen to lie in the table, before any weight changes."""
        return ids.is_cpu or getattr(self.host, "check_indices", True)

    def first_value(self, name: str, group: Group, weights: Callable[[], Tensor]) -> float | Tensor | None:
        """A slot's first value, if that is not the one which its rule declares."""
        return None

    def prepare_entry(self, entry: StateEntry, state_names: Sequence[str]) -> None:
        """Edits a parameter's state just before what it lacks is created."""

    def may_load_without_counts(self, group: Group) -> bool:
        """Whether other libraries save this group's state without a step count, since its rule needs none."""
        return False

    def saves_counts(self, group: Group) -> bool:
        """If not, a checkpoint has torch's keys, and holds a count only where the rounding noise follows it."""
        return True

    def translate_loaded(self, live: Group, saved: Group, entries: list[StateEntry]) -> None:
        """Rewrites copies of a saved group and of its state in place, before `saved` is laid over `live`."""

    def translate_saved(self, saved: Group, entries: list[StateEntry]) -> None:
        """Rewrites the copy of a group in place, and may drop keys from copies of the state that steps have made."""


class SparseFamily(Family):
    """Repeated rows are summed first, and only the rows that a gradient names change."""

    takes_sparse = True
    refuses_decay: ClassVar[bool] = False
    """The family refuses weight decay for a sparse gradient, as its namesake in torch does."""

    def admit_gradient(self, label: str, param: Tensor, grad: Tensor, group: Group) -> Tensor:
        if self.refuses_decay and grad.layout != torch.strided and group["weight_decay"]:
            raise Unsupported(
                f"weight_decay cannot be applied with sparse gradients, and that of {label} is one. "
                "Put that parameter in a group with weight_decay=0."
            )
        return grad


class TableFamily(SparseFamily):
    holds_tables = True

    def check_parameter(self, label: str, param: Tensor, group: Group) -> None:
        if param.is_complex():
            raise Unsupported(
                f"{self.name} does not support complex parameters, and {label} is {param.dtype}. Use Adam."
            )
        if param.layout != torch.strided:
            raise Unsupported(f"{self.name} requires dense parameter tensors. Convert {label} with to_dense().")
        super().check_parameter(label, param, group)


class RowWiseFamily(TableFamily):
    def row_rule(self, group: Group) -> TracedRule | None:
        return self.builder.ROW_RULE if switch("rowwise", group.get("rowwise", True)) else None
