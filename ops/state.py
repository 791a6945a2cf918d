"""One parameter's state: what it should hold, how it is created, and its operands for a step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..op_builder.variants import Variant
from .groups import Layout
from .runtime import sharding
from .runtime.cuda import require_warm_up
from .runtime.fallback.rounding import key_of
from .runtime.hyperparameters import number
from .runtime.operands import FORMAT_OF, Operands, check_dtype, check_tensor, make_variant
from .runtime.rows import RowGradient, rows_of, split_sparse

_STEP_LIMIT = 2**32 - 128
"""The kernels count in 32 bits, and from here on fp32 rounds to 2^32."""


@dataclass(frozen=True, slots=True)
class Parameter:
    """A parameter in its place in an optimizer."""

    tensor: Tensor
    position: int
    group: int
    index: int
    """Within the group."""
    name: str | None
    layout: Layout
    row_wise: bool
    """The last state tensor holds one value a row."""

    @property
    def label(self) -> str:
        return f"parameter {self.position}" + (f" ({self.name})" if self.name else f" (in group {self.group})")

    @property
    def has_row_state(self) -> bool:
        return self.row_wise and self.tensor.dim() > 1

    def expected_dtypes(self) -> dict[str, torch.dtype]:
        """Of each state tensor but the step count."""
        storage, dtype = self.layout.storage, self.tensor.dtype
        dtypes = dict.fromkeys(self.layout.state_names, storage.state_dtype_for(dtype))
        return dtypes | {"master": torch.float32} if storage.has_master(dtype) else dtypes

    def is_per_row(self, name: str) -> bool:
        return self.has_row_state and name == self.layout.state_names[-1]

    def variant(self, grad_dtype: torch.dtype, rows: bool) -> Variant:
        storage, dtype = self.layout.storage, self.tensor.dtype
        return make_variant(
            (dtype, grad_dtype, storage.state_dtype_for(dtype)),
            len(self.layout.state_names),
            master=storage.has_master(dtype),
            stochastic=storage.stochastic_rounding,
            rows=rows,
            row_state=self.has_row_state,
        )

    def new_state(self, name: str, fill: float = 0.0) -> Tensor:
        """Placed as the parameter is, so that a DTensor's state is a DTensor."""
        param = self.tensor.detach()
        dtype = self.expected_dtypes()[name]
        if name == "master":
            return param.to(dtype)
        if self.is_per_row(name):
            if sharding.is_dtensor(param):
                return sharding.new_row_state(self.label, param, dtype).fill_(fill)
            return param.new_full(param.shape[:1], fill, dtype=dtype)
        return torch.full_like(param, fill, dtype=dtype)

    def new_step(self, count: Any) -> Tensor:
        value = number(f"the step count of {self.label}", sharding.local(count))
        if not value.is_integer() or value >= _STEP_LIMIT:
            raise ValueError(
                f"the step count of {self.label} must be a whole number below 2^32, but got {value!r}. "
                "Set it to the number of updates that the parameter has had."
            )
        return torch.full((), value, dtype=torch.float32, device=sharding.local(self.tensor).device)

    def complete(self, state: dict[str, Any], fills: Mapping[str, float]) -> None:
        """Creates what is missing, and moves a step count that is a number or elsewhere to the device."""
        step = state.get("step")
        missing = [name for name in self.expected_dtypes() if state.get(name) is None]
        if not missing and self._is_step(step):
            return
        require_warm_up(f"{self.label} has no optimizer state yet")
        with torch.inference_mode(False), torch.no_grad():
            created = {} if self._is_step(step) else {"step": self.new_step(0 if step is None else step)}
            state |= created | {name: self.new_state(name, fills.get(name, 0.0)) for name in missing}

    def _is_step(self, step: Any) -> bool:
        device = sharding.local(self.tensor).device
        return type(step) is Tensor and step.dtype == torch.float32 and step.dim() == 0 and step.device == device

    def checked_grad(self, grad: Any, takes_sparse: bool) -> tuple[Tensor, RowGradient | None, bool]:
        """The local values, the rows that they belong to, and whether they were made for this step alone."""
        param, label = sharding.local(self.tensor), f"the gradient of {self.label}"
        check_tensor(self.label, param)
        check_dtype(label, grad)
        if grad.shape != self.tensor.shape:
            raise ValueError(f"{label} has shape {tuple(grad.shape)}, but must have {tuple(self.tensor.shape)}")
        if grad.layout != torch.strided:
            rows, values = self._sparse_grad(label, grad, takes_sparse)
            check_tensor(label, values, device=param.device, written=False)
            return values, rows, True
        moved = sharding.placement_of(grad) != sharding.placement_of(self.tensor)
        values = sharding.local(sharding.placed_like(self.label, self.tensor, grad) if moved else grad)
        symbolic_zeros = values._is_zerotensor()  # autograd's, as behind sgn(); they have no memory
        values = torch.zeros_like(param) if symbolic_zeros else values
        check_tensor(label, values, param.shape, param.device, written=False)
        return values, rows_of(param, None) if self.has_row_state else None, moved or symbolic_zeros

    def _sparse_grad(self, label: str, grad: Tensor, takes_sparse: bool) -> tuple[RowGradient, Tensor]:
        if not takes_sparse:
            raise TypeError(f"{label} is sparse. Use SparseAdam or RowWiseSparseAdam, or make the gradient dense.")
        if not grad.is_sparse or sharding.is_dtensor(self.tensor) or (self.has_row_state and grad.sparse_dim() != 1):
            raise TypeError(
                f"{label} must be dense, or a plain sparse COO tensor of whole rows as nn.Embedding makes it. "
                "Convert it with to_dense().to_sparse(1)."
            )
        return split_sparse(grad)

    def operands(
        self,
        state: Mapping[str, Any],
        grad: Tensor | None,
        rows: RowGradient | None = None,
        transient: bool = False,
    ) -> Operands:
        param, label = sharding.local(self.tensor), self.label
        placement = sharding.placement_of(self.tensor)
        shard_groups, shard = sharding.shard_of(label, self.tensor)
        tensors = {}
        for name, dtype in self.expected_dtypes().items():
            if sharding.placement_of(state[name]) != placement:
                raise ValueError(f"{name} of {label} is not distributed as the parameter is. Redistribute it.")
            tensors[name] = sharding.local(state[name])
            shape = param.shape[:1] if self.is_per_row(name) else param.shape
            check_tensor(f"{name} of {label}", tensors[name], shape, param.device, dtype)
        tensors["step"] = state["step"]
        check_tensor(f"step of {label}", state["step"], (), param.device, torch.float32)
        variant = self.variant(param.dtype if grad is None else grad.dtype, rows is not None)
        operands = Operands(self.position, self.group, variant, param, grad, tensors, rows)
        operands.exempt_from_decay = self.index in self.layout.exempt_from_decay
        operands.shard_groups, operands.transient = shard_groups, transient
        if variant.stochastic:
            seed = self.layout.storage.seed
            operands.tensor_key, operands.master_key = key_of(seed, self.position, shard), key_of(seed)
        return operands

    def idle_operands(self, state: Mapping[str, Any] | None) -> Operands | None:
        """For a parameter that has no gradient now but may have at the next step."""
        if not state or not self.tensor.requires_grad or self.has_row_state or self.tensor.dtype not in FORMAT_OF:
            return None
        try:
            check_tensor(self.label, sharding.local(self.tensor))
            return self.operands(state, None)
        except (KeyError, TypeError, ValueError):
            return None  # perhaps offloaded; it is an error only once there is a gradient
