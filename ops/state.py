"""One parameter's state: what it should hold, how it is created, and its operands for a step."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from ..rules.formats import Precision, Variant, choose_variant
from ..rules.noise import key_of
from ..rules.program import Program
from .groups import Group, Layout
from .runtime import sharding
from .runtime.capture import require_warm_up
from .runtime.operands import FORMAT_OF, Operands, check_dtype, check_tensor, make_operands
from .runtime.rows import Rows, matrices_of, split_sparse, table_of
from .runtime.settings import number

_STEP_LIMIT = 2**32 - 128
"""The kernels count in 32 bits, and from here on fp32 rounds to 2^32."""


class StateTensor(NamedTuple):
    """What one of a parameter's state tensors must be."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    placement: Any
    per: str


@dataclass(frozen=True)
class Parameter:
    """A parameter in its place in an optimizer."""

    tensor: Tensor
    position: int
    group: int
    index: int
    """Within the group."""
    name: str | None
    layout: Layout
    is_table: bool
    """It may have sparse gradients, and a row is all that one index of its first dimension names."""

    @property
    def label(self) -> str:
        return f"parameter {self.position}" + (f" ({self.name})" if self.name else f" (in group {self.group})")

    @property
    def program(self) -> Program:
        return self.layout.programs[self.tensor.dim() > 1]

    def variant(self, grad_dtype: torch.dtype, rows: bool = False) -> Variant:
        storage, dtype = self.layout.storage, self.tensor.dtype
        param, grad, state = (FORMAT_OF[each] for each in (dtype, grad_dtype, storage.state_dtype_for(dtype)))
        precision = Precision(param, grad, state, storage.has_master(dtype), storage.stochastic_rounding)
        return choose_variant(self.program, precision, rows)

    @cached_property
    def expected(self) -> dict[str, StateTensor]:
        """Each state tensor but the step count."""
        check_dtype(self.label, self.tensor)
        variant, whole, local = self.variant(self.tensor.dtype), self.tensor.shape, sharding.local(self.tensor).shape
        slots = zip(self.layout.state_names, self.program.slots, variant.slots, strict=True)
        tensors = [(name, slot.per, form.dtype) for name, slot, form in slots]
        tensors += [(name, "element", dtype) for name, dtype in variant.weights.STATE.items()]
        return {
            name: StateTensor(
                getattr(torch, dtype), self._shape(per, whole), self._shape(per, local), self._placement(per), per
            )
            for name, per, dtype in tensors
        }

    def _shape(self, per: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """What a mean is taken over stays as a dimension of 1, as in torch's Adafactor."""
        if per == "element" or not shape:
            return shape
        if per == "row":
            return shape[:1] if self.is_table or len(shape) == 1 else (*shape[:-1], 1)
        return () if per == "tensor" else (1,) if len(shape) == 1 else (*shape[:-2], 1, shape[-1])

    def _placement(self, per: str) -> Any:
        if per == "column":
            return sharding.placement_without(self.tensor, max(0, self.tensor.dim() - 2))
        return None if per == "tensor" else sharding.placement_of(self.tensor)

    def _rows(self) -> Rows:
        rows = (table_of if self.is_table else matrices_of)(sharding.local(self.tensor).shape)
        sharding.require_whole_rows(self.label, self.tensor, rows.dims)
        return rows

    def new_state(self, name: str) -> Tensor:
        """Not filled yet. It is placed as the parameter is, so that a DTensor's state is a DTensor."""
        param, expected = self.tensor.detach(), self.expected[name]
        if expected.per == "element":
            return torch.empty_like(param, dtype=expected.dtype)
        if self.program.walks_rows:
            self._rows()
        shard = sharding.local(param).new_empty(expected.local_shape, dtype=expected.dtype)
        return sharding.distributed(shard, expected.placement, expected.shape)

    def new_step(self, count: Any) -> Tensor:
        value = number(f"the step count of {self.label}", sharding.local(count))
        if not value.is_integer() or value >= _STEP_LIMIT:
            raise ValueError(
                f"the step count of {self.label} must be a whole number below 2^32, but got {value!r}. "
                "Set it to the number of updates that the parameter has had."
            )
        return torch.full((), value, dtype=torch.float32, device=sharding.local(self.tensor).device)

    def complete(self, state: dict[str, Any], first_value: Callable[[str], Any]) -> None:
        """Creates what is missing, and moves a step count that is a number or elsewhere to the device.

        `first_value` gives a slot's, as a number or a tensor.
        """
        step = state.get("step")
        missing = [name for name in self.expected if state.get(name) is None]
        if not missing and self._is_step(step):
            return
        require_warm_up(f"{self.label} has no optimizer state yet")
        created = {}
        with torch.inference_mode(False):
            if not self._is_step(step):
                created["step"] = self.new_step(0 if step is None else step)
            for name in missing:
                value = self.tensor if name == "master" else first_value(name)
                tensor = created[name] = self.new_state(name)
                if not isinstance(value, Tensor):
                    tensor.fill_(value)
                else:
                    tensor.copy_(value.detach() if sharding.is_dtensor(tensor) else sharding.whole(value.detach()))
        state |= created

    def _is_step(self, step: Any) -> bool:
        device = sharding.local(self.tensor).device
        return type(step) is Tensor and step.dtype == torch.float32 and step.dim() == 0 and step.device == device

    def checked_grad(self, grad: Any) -> tuple[Tensor, Rows | None, Tensor | None, bool]:
        """The local values, any rows and row ids that they belong to, and whether they were made for this step."""
        param, label = sharding.local(self.tensor), f"the gradient of {self.label}"
        check_tensor(self.label, param)
        check_dtype(label, grad)
        if grad.shape != self.tensor.shape:
            raise ValueError(f"{label} has shape {tuple(grad.shape)}, but must have {tuple(self.tensor.shape)}")
        if grad.layout != torch.strided:
            rows, ids, values = self._sparse_grad(label, grad)
            check_tensor(label, values, device=param.device, written=False)
            return values, rows, ids, True
        moved = sharding.placement_of(grad) != sharding.placement_of(self.tensor)
        values = sharding.local(sharding.placed_like(self.label, self.tensor, grad.detach()) if moved else grad)
        symbolic_zeros = torch_private.is_symbolic_zero(values)
        values = torch.zeros_like(param) if symbolic_zeros else values
        check_tensor(label, values, param.shape, param.device, written=False)
        return values, self._rows() if self.program.walks_rows else None, None, moved or symbolic_zeros

    def _sparse_grad(self, label: str, grad: Tensor) -> tuple[Rows, Tensor, Tensor]:
        if not self.is_table:
            raise TypeError(f"{label} is sparse. Use SparseAdam or RowWiseSparseAdam, or make the gradient dense.")
        if (
            not grad.is_sparse
            or sharding.is_dtensor(self.tensor)
            or (self.program.walks_rows and grad.sparse_dim() != 1)
        ):
            raise TypeError(
                f"{label} must be dense, or a plain sparse COO tensor of whole rows as nn.Embedding makes it. "
                "Convert it with to_dense().to_sparse(1)."
            )
        return split_sparse(grad)

    def checked_state(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        """The local tensors, in the order of a Kind's keys."""
        device, label, tensors = sharding.local(self.tensor).device, self.label, {}
        for name, expected in self.expected.items():
            if sharding.placement_of(state[name]) != expected.placement:
                raise ValueError(f"{name} of {label} is not distributed as the parameter is. Redistribute it.")
            tensors[name] = sharding.local(state[name])
            check_tensor(f"{name} of {label}", tensors[name], expected.local_shape, device, expected.dtype)
        check_tensor(f"step of {label}", state["step"], (), device, torch.float32)
        return tensors | {"step": state["step"]}

    def operands(
        self, state: Mapping[str, Any], grad: Tensor, rows: Rows | None, ids: Tensor | None, transient: bool
    ) -> Operands:
        split, seed = sharding.split_of(self.label, self.tensor), self.layout.storage.seed
        variant = self.variant(grad.dtype, rows is not None)
        return make_operands(
            *(self.program, variant, sharding.local(self.tensor), grad, self.checked_state(state)),
            position=self.position,
            group=self.group,
            exempt_from_decay=self.index in self.layout.exempt_from_decay,
            rows=rows,
            ids=ids,
            transient=transient,
            groups=(split.groups, split.column_groups),
            whole_shape=self.tensor.shape,
            keys=(key_of(seed, self.position, split.shard), key_of(seed)) if variant.is_stochastic else (0, 0),
        )


class Parameters:
    """All of an optimizer's, by position."""

    def __init__(self, groups: Sequence[Group], layouts: Sequence[Layout], are_tables: bool) -> None:
        self._groups, self._layouts, self._are_tables = groups, layouts, are_tables
        self._starts = list(accumulate((len(group["params"]) for group in groups), initial=0))

    def __getitem__(self, position: int) -> Parameter:
        at = bisect_right(self._starts, position) - 1
        group, index = self._groups[at], position - self._starts[at]
        names = group.get("param_names", ())
        name = names[index] if index < len(names) else None
        return Parameter(group["params"][index], position, at, index, name, self._layouts[at], self._are_tables)

    def __iter__(self) -> Iterator[Parameter]:
        return map(self.__getitem__, range(self._starts[-1]))
