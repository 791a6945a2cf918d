"""Makes an optimizer's parameters ready for a step: their state is completed, and all their tensors are checked."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ... import torch_private
from ...accelerator import pinned
from ...accelerator.capture import is_capturing
from ...formats.noise import key_of
from ...op_builder.optimizers.variants import Variant
from ...rules.staged import StagedProgram
from ..drivers.library import Library, Wanted
from ..drivers.operands import Member, Operands, holds_matrices, make_operands
from ..options.description import StepOptions
from ..state.parameter import CHANNELS_LAST, Parameter
from ..state.store import StateStore
from ..tensors import sharding
from ..tensors.checks import COMPLEX_DTYPES, FORMAT_OF, check_dtype, check_tensor
from ..tensors.memory import is_dense, real_view
from ..tensors.rows import Rows, matrices_of, split_sparse, table_of
from .staging import Staging
from .step_tensors import StepTensors

_CPU = torch.device("cpu")
_MATRICES_WORTH_A_BUILD = 1024


class CheckedGradient(NamedTuple):
    values: Tensor
    """This rank's values, as a plain tensor of reals."""
    rows: Rows | None = None
    ids: Tensor | None = None
    is_derived: bool = False
    """The values were made for this step, and are not the user's tensor."""


class StateIntake:
    """The engine's `Intake` for tensors whose state a store owns."""

    def __init__(
        self, store: StateStore, options: StepOptions, tensors: StepTensors, library: Library, staging: Staging | None
    ) -> None:
        self._store, self._options, self._tensors = store, options, tensors
        self._library, self._staging = library, staging

    def __call__(self, position: int, known: Member | None) -> Operands:
        tensors, family = self._tensors, self._store.options.family
        parameter = self._store.parameters_in_step(self._options)[tensors.places[position]]
        admitted = parameter.admit_gradient(family, tensors.grads[position])
        grad = checked_gradient(parameter, admitted)
        if known is not None and grad.ids is not None and known.fits_sparse(grad.values, grad.rows):
            state = {key: tensors.states[position][key] for key in known.kind.keys}
            operands = Operands(known, parameter.tensor, grad.values, state, grad.ids)
        else:
            entry = tensors.states[position] = self._store.make_ready(parameter)
            is_derived = grad.is_derived or admitted is not tensors.grads[position]
            operands = _operands(parameter, position, entry, grad._replace(is_derived=is_derived))
            operands = self._placed(parameter, self._without_rows_of_one(operands))
        if grad.ids is not None and family.checks_row_ids(grad.ids):
            operands.table_label = parameter.label
        return operands

    def _without_rows_of_one(self, operands: Operands) -> Operands:
        """A 1x1 convolution is many matrices of one element, which a dense kernel updates a hundred times faster.

        Shards keep their program, since all ranks must take the same sums whichever kernels they can build.
        """
        kind, rows = operands.member.kind, operands.member.rows
        if rows is None or rows.height * rows.width != 1 or rows.matrices < _MATRICES_WORTH_A_BUILD:
            return operands
        dense = kind._replace(program=kind.program.on_single_elements, variant=kind.variant._replace(rows=False))
        may_change = dense.program is not kind.program and kind.addressable and not kind.shard_groups
        if may_change and self._library.offers(dense[:3]):
            operands.member = operands.member._replace(kind=dense, rows=None)
        return operands

    def _placed(self, parameter: Parameter, operands: Operands) -> Operands:
        """Decides how an offloaded parameter meets its kernel. By default the GPU's kernel reaches it over the bus.

        The other ways depend on where this step's tensors lie, which a plan does not watch, so they are transient.
        """
        kind = operands.member.kind
        if parameter.layout.mode.step_in_backward and pinned.holds(parameter.tensor):
            if self._staging is not None and operands.ids is None:
                self._staging.take(operands)
        elif not parameter.goes_to_the_cpu:
            return operands
        elif kind.addressable and self._cpu_can_update(operands):
            kind = kind._replace(runs_on=_CPU)
        operands.member = operands.member._replace(kind=kind._replace(transient=True))
        return operands

    def _cpu_can_update(self, operands: Operands) -> bool:
        kind, tensors = operands.member.kind, (operands.param, operands.grad, *operands.state.values())
        is_reachable = all(each is not None and pinned.has_one_address(each) for each in tensors)
        return is_reachable and not is_capturing() and self._library.offers((_CPU, kind.program, kind.variant))


class LikelyKernel(NamedTuple):
    kernel: Wanted
    is_addressable: bool
    width: int
    """The width of the parameter's rows."""


def likely_kernel(parameter: Parameter) -> LikelyKernel | None:
    """The kernel that a parameter will probably need, or None if that cannot be told."""
    param = sharding.local(parameter.tensor)
    if is_lazy(param) or param.is_meta or param.layout != torch.strided or param.is_conj():
        return None
    if (dtype := real_view(param).dtype) not in FORMAT_OF or (param.is_complex() and not parameter.takes_complex):
        return None
    grad_dtype: Any = getattr(parameter.tensor, "grad_dtype", None) if parameter.tensor.is_leaf else None
    names_rows = parameter.layout.holds_tables and param.dim() > 1
    variant = parameter.variant(grad_dtype if grad_dtype in FORMAT_OF else dtype, names_rows)
    width = (table_of if parameter.is_flattened else matrices_of)(param.shape).width
    return LikelyKernel((parameter.runs_on, parameter.program, variant), _is_addressable(parameter, variant), width)


def _is_addressable(parameter: Parameter, variant: Variant) -> bool:
    """It assumes that the gradient is laid out as the parameter is."""
    param, program = sharding.local(parameter.tensor), parameter.program
    is_sharded = bool(sharding.cuts_of(parameter.tensor))
    if isinstance(program, StagedProgram) and not holds_matrices(program, param, is_sharded):
        return False
    if variant.blocked:
        return bool(param.is_contiguous(memory_format=parameter.codes_format))
    return bool(param.is_contiguous()) if variant.rows else is_dense(param)


def checked_gradient(parameter: Parameter, grad: Any) -> CheckedGradient:
    tensor, label = parameter.tensor, f"the gradient of {parameter.label}"
    param = sharding.local(tensor)
    if param.is_complex():
        return CheckedGradient(_complex_gradient(parameter, label, grad), is_derived=True)
    check_tensor(parameter.label, param)
    check_dtype(label, grad)
    if grad.shape != tensor.shape:
        raise ValueError(f"{label} has shape {tuple(grad.shape)}, but must have {tuple(tensor.shape)}")
    if grad.layout != torch.strided:
        return _sparse_gradient(parameter, label, grad)
    is_moved = sharding.placement_of(grad) != sharding.placement_of(tensor)
    values = sharding.local(sharding.placed_like(parameter.label, tensor, grad.detach()) if is_moved else grad)
    is_symbolic = torch_private.is_symbolic_zero(values)
    values = torch.zeros_like(param) if is_symbolic else values
    check_tensor(label, values, param.shape, param.device, written=False)
    rows = parameter.rows() if parameter.program.walks_rows else None
    return CheckedGradient(values, rows, None, is_moved or is_symbolic)


def _complex_gradient(parameter: Parameter, label: str, grad: Tensor) -> Tensor:
    param = _as_real(parameter.label, sharding.local(parameter.tensor))
    check_tensor(parameter.label, param)
    if grad.layout != torch.strided or not grad.is_complex():
        raise TypeError(f"{label} must be dense and complex, as the parameter is. Convert it.")
    if sharding.placement_of(grad) != sharding.placement_of(parameter.tensor):
        grad = sharding.placed_like(parameter.label, parameter.tensor, grad.detach())
    values = real_view(sharding.local(grad).resolve_conj())
    check_tensor(label, values, param.shape, param.device, written=False)
    return values


def _sparse_gradient(parameter: Parameter, label: str, grad: Tensor) -> CheckedGradient:
    cuts_rows = grad.is_sparse and parameter.program.walks_rows and grad.sparse_dim() != 1
    if not grad.is_sparse or cuts_rows or sharding.is_dtensor(parameter.tensor):
        raise TypeError(
            f"{label} must be dense, or a plain sparse COO tensor of whole rows as nn.Embedding makes it. "
            "Convert it with to_dense().to_sparse(1)."
        )
    rows, ids, values = split_sparse(grad)
    check_tensor(label, values, device=parameter.tensor.device, written=False)
    return CheckedGradient(values, rows, ids, is_derived=True)


def _checked_state(parameter: Parameter, entry: Mapping[str, Any]) -> dict[str, Tensor]:
    """This rank's tensors of the state, in the order of a Kind's keys."""
    device, label, tensors = sharding.local(parameter.tensor).device, parameter.label, {}
    for name, expected in parameter.expected.items():
        if sharding.placement_of(entry[name]) != expected.placement:
            raise ValueError(f"{name} of {label} is not distributed as the parameter is. Redistribute it.")
        tensor, shape, dtype = sharding.local(entry[name]), expected.local_shape, expected.dtype
        if dtype.is_complex and getattr(tensor, "dtype", None) == dtype:
            tensor, shape, dtype = _as_real(f"{name} of {label}", tensor), (*shape, 2), dtype.to_real()
        check_tensor(f"{name} of {label}", tensor, shape, device, dtype)
        tensors[name] = tensor
    codes = [tensors[key] for name, key in parameter.slot_keys.items() if key != name]
    headers = [tensors[name] for name, expected in parameter.expected.items() if expected.per == "block"]
    if codes and not (all(map(Tensor.is_contiguous, headers)) and _are_in_one_order(codes)):
        raise ValueError(f"the 8-bit state of {label} is no longer laid out as it was made. Load it anew.")
    check_tensor(f"step of {label}", entry["step"], (), device, torch.float32)
    return tensors | {"step": entry["step"]}


def _operands(parameter: Parameter, position: int, entry: Mapping[str, Any], grad: CheckedGradient) -> Operands:
    """`position` is in the step, which may hold only some parameters. The noise does not depend on it."""
    tensor, program, seed = parameter.tensor, parameter.program, parameter.layout.storage.seed
    shard = sharding.shard_of(parameter.label, tensor)
    variant = parameter.variant(grad.values.dtype, grad.rows is not None)
    param, values, state = real_view(sharding.local(tensor)), grad.values, _checked_state(parameter, entry)
    whole_shape = (*tensor.shape, 2) if tensor.is_complex() else tensor.shape
    if (order := parameter.order) is not None:
        state = {key: each.permute(order) if each.dim() == len(order) else each for key, each in state.items()}
        param, values = param.detach().permute(order), values.permute(order)
        whole_shape = param.shape
    return make_operands(
        *(program, variant, param, values, state),
        runs_on=parameter.runs_on,
        position=position,
        group=parameter.group,
        exempt_from_decay=parameter.index in parameter.layout.exempt_from_decay,
        rows=grad.rows,
        ids=grad.ids,
        transient=grad.is_derived or order is not None,
        # The columns of a tensor that is taken as one matrix are cut wherever its first dimension is.
        groups=(shard.groups, shard.groups if parameter.is_flattened else shard.column_groups),
        whole_shape=whole_shape,
        batch=parameter.all.batches[parameter.position] if isinstance(program, StagedProgram) else None,
        keys=(key_of(seed, parameter.position, shard.number), key_of(seed)) if variant.is_stochastic else (0, 0),
    )


def _as_real(label: str, tensor: Tensor) -> Tensor:
    if tensor.is_conj() or tensor.layout != torch.strided or tensor.dtype not in COMPLEX_DTYPES:
        raise TypeError(
            f"{label} must be a dense complex64 or complex128 tensor, and no view made by conj(). Clone it."
        )
    return real_view(tensor)


def _are_in_one_order(codes: Sequence[Tensor]) -> bool:
    orders = (torch.contiguous_format, CHANNELS_LAST.get(codes[0].dim(), torch.contiguous_format))
    return any(all(each.is_contiguous(memory_format=order) for each in codes) for order in orders)
