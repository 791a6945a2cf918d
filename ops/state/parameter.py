"""A parameter in its place in an optimizer, and what its state should hold."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ...accelerator import pinned
from ...formats import blocks
from ...formats.masters import Weights
from ...formats.plain import Plain
from ...op_builder.optimizers.variants import Variant, choose_variant
from ...rules.program import AVERAGE, Program, SlotLayout
from ...rules.staged import StagedProgram
from ..drivers.operands import BatchKey, batch_elements
from ..options.description import BoundRule, GroupLayout
from ..options.family import Family
from ..options.values import Group, Unsupported, number
from ..tensors import labels, sharding
from ..tensors.checks import COMPLEX_DTYPES, check_dtype
from ..tensors.rows import Rows, matrices_of, table_of
from . import cpu_share
from .residence import Residence

_STEP_LIMIT = 2**32 - 128
"""The kernels count in 32 bits, and from here on fp32 rounds to 2^32."""
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class StateTensor(NamedTuple):
    """What one of a parameter's state tensors must be."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    placement: Any
    per: str
    """What it has one value for: as a slot's `per`, or "block" for headers."""
    residence: Residence = Residence.DEVICE

    @property
    def nbytes(self) -> int:
        return math.prod(self.local_shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Parameter:
    tensor: Tensor
    position: int
    group: int
    index: int
    """The parameter's index within its group."""
    options: Group
    layout: GroupLayout
    all: "Parameters"

    @property
    def label(self) -> str:
        return labels.of(self.options, self.index, self.position, self.group)

    @property
    def _rule(self) -> BoundRule:
        rules = self.layout.rules
        if len(rules) == 1:
            return rules[0]
        is_a_vector = self.layout.matrix_dims is not None and self.layout.matrix_dims(self.tensor.shape) is None
        return rules[min(1 if is_a_vector else self.tensor.dim(), len(rules) - 1)]

    @property
    def _matrix_dims(self) -> tuple[int, ...]:
        """For a tensor that has two dimensions or more, the last two of these number its rows and its columns."""
        own = self.layout.matrix_dims and self.layout.matrix_dims(self.tensor.shape)
        return own or (self.tensor.dim() - 2, self.tensor.dim() - 1)

    @property
    def order(self) -> tuple[int, ...] | None:
        """The order of dimensions in which its matrices come last, or None if they do already."""
        if self.layout.matrix_dims is None or not self.program.walks_rows:
            return None
        dims = self._matrix_dims
        order = (*(dim for dim in range(self.tensor.dim()) if dim not in dims), *dims)
        if order == tuple(sorted(order)):
            return None
        if sharding.cuts_of(self.tensor):
            raise Unsupported(
                f"{self.label} is sharded, and would be factored along the dimensions {dims[-2:]}, which are not its "
                "last. Put it in a group with factored=False."
            )
        return order

    @property
    def is_flattened(self) -> bool:
        """Whether it is taken as one matrix, with a row for each index of its first dimension."""
        return isinstance(self.program, StagedProgram) and not self.program.stacked

    @property
    def program(self) -> Program:
        return self._rule.program

    @property
    def state_names(self) -> tuple[str, ...]:
        return self._rule.state_names

    @property
    def runs_on(self) -> torch.device:
        """The parameter's device, on which its kernel runs unless it `goes_to_the_cpu`."""
        return cast("torch.device", sharding.local(self.tensor).device)

    def slot(self, name: str) -> SlotLayout:
        return self.program.slots[self.state_names.index(name)]

    def has_rule_slot(self, name: str) -> bool:
        """Whether the rule itself, and no shared option, keeps a slot of this name."""
        return name in self.state_names[: len(self.program.rule_program.slots)]

    def admit_gradient(self, family: Family, grad: Tensor) -> Tensor:
        """Refuses a gradient that the optimizer cannot use, and returns the one to step with."""
        grad, label = family.admit_gradient(self.label, self.tensor, grad, self.options), self.label
        if self.tensor.is_complex() and not self.takes_complex:
            raise Unsupported(f"{family.name} does not support complex parameters, and {label} is one. Use AdamW.")
        if isinstance(self.program, StagedProgram) and self.tensor.dim() < 2:
            raise Unsupported(
                f"{family.name} would orthogonalize {label}, which has the shape {tuple(self.tensor.shape)} and so is "
                "no matrix. Give it another group, or let the rule test s.ndim."
            )
        if grad.layout == torch.strided:
            return grad
        if not family.takes_sparse:
            raise Unsupported(
                f"{family.name} does not support sparse gradients, and the gradient of {label} is sparse. "
                "Use SparseAdam, RowWiseSparseAdam, SGD or an Adagrad, or make the gradient dense."
            )
        if AVERAGE in self.state_names or (self.layout.storage.is_compact and self.variant(self.tensor.dtype).blocked):
            raise Unsupported(
                f"the gradient of {label} is sparse, but 8-bit state and ema_decay need every row. "
                "Put that parameter in a group with 'state_dtype': None and 'ema_decay': None."
            )
        return grad

    @property
    def takes_complex(self) -> bool:
        """A pair of reals is no matrix element, so only rules that know nothing of rows can step one."""
        programs = (each.program for each in self.layout.rules)
        return not (
            self.layout.holds_tables or any(each.walks_rows or isinstance(each, StagedProgram) for each in programs)
        )

    def variant(self, grad_dtype: torch.dtype, rows: bool = False) -> Variant:
        return choose_variant(self.program, self.layout.storage.precision(self.tensor, grad_dtype), rows)

    @cached_property
    def slot_keys(self) -> dict[str, str]:
        """By a slot's name, the key of its values or of its codes."""
        if self.tensor.dtype not in COMPLEX_DTYPES:
            check_dtype(self.label, self.tensor)
        names, formats = self.state_names, self.variant(self.tensor.dtype).slots
        return {
            name: name if isinstance(form, Plain) else blocks.codes_key(names, at, form)
            for at, (name, form) in enumerate(zip(names, formats, strict=True))
        }

    @cached_property
    def codes_format(self) -> torch.memory_format:
        """Blocks follow the memory of the codes. It is the parameter's own order, if a checkpoint can name that."""
        param, order = self.tensor, CHANNELS_LAST.get(self.tensor.dim())
        if order is None or sharding.is_dtensor(param) or self.program.walks_rows:
            return torch.contiguous_format
        return order if param.is_contiguous(memory_format=order) else torch.contiguous_format

    @cached_property
    def expected(self) -> dict[str, StateTensor]:
        """Each state tensor but the step count."""
        keys = self.slot_keys.values()
        variant, whole, local = self.variant(self.tensor.dtype), self.tensor.shape, sharding.local(self.tensor).shape
        slots = zip(keys, self.program.slots, variant.slots, strict=True)
        tensors = [(name, slot.per, form.dtype) for name, slot, form in slots]
        tensors += [(name, "element", dtype) for name, dtype in variant.weights.state.items()]
        count = (-(-local.numel() // blocks.BLOCK),)
        headers = (blocks.headers_key(self.state_names[at]) for at in variant.blocked)
        expected = {}
        for name, per, dtype in tensors:
            shapes = self._shape(per, whole), self._shape(per, local)
            each = StateTensor(self._dtype(per, dtype), *shapes, self._placement(per), per)
            expected[name] = each._replace(residence=Residence.choose(self.is_offloaded, per, each.nbytes))
        expected |= dict.fromkeys(headers, StateTensor(torch.int32, count, count, None, "block"))
        if self.goes_to_the_cpu:  # The CPU must reach all of its state, however small.
            return {name: each._replace(residence=Residence.PINNED) for name, each in expected.items()}
        return expected

    @property
    def master_key(self) -> str | None:
        """The key in the state of its plain master or its remainder, if it is to have one."""
        return next(iter(self.variant(self.tensor.dtype).weights.state), None)

    @property
    def draws_noise(self) -> bool:
        """Whether it is rounded with noise that follows the step count. A plain master's noise follows its bits."""
        variant = self.variant(self.tensor.dtype)
        unmastered = variant._replace(weights=Weights(Plain("float32"))) if self.master_key == "master" else variant
        return unmastered.is_stochastic

    def _dtype(self, per: str, name: str) -> torch.dtype:
        return self.tensor.dtype if per == "element" and self.tensor.is_complex() else getattr(torch, name)

    def _shape(self, per: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """What a mean is taken over stays as a dimension of 1, as in torch's Adafactor."""
        if per == "element" or not shape:
            return shape
        if per == "tensor":
            return ()
        if len(shape) == 1 or (per == "row" and self.layout.holds_tables):
            return shape[:1] if per == "row" else (1,)
        if self.is_flattened:
            return (shape[0], *[1] * (len(shape) - 1)) if per == "row" else (1, *shape[1:])
        averaged = self._matrix_dims[-1 if per == "row" else -2]
        return tuple(1 if dim == averaged else size for dim, size in enumerate(shape))

    def _placement(self, per: str) -> Any:
        if per == "column":
            return sharding.placement_without(self.tensor, 0 if self.is_flattened else max(0, self.tensor.dim() - 2))
        return None if per == "tensor" else sharding.placement_of(self.tensor)

    def rows(self) -> Rows:
        shape: Sequence[int] = sharding.local(self.tensor).shape
        shape = shape if (order := self.order) is None else [shape[dim] for dim in order]
        rows = (table_of if self.layout.holds_tables or self.is_flattened else matrices_of)(shape)
        sharding.require_whole_rows(self.label, self.tensor, rows.dims)
        return rows._replace(stack=shape[-3]) if order is not None and len(self._matrix_dims) == 3 else rows

    @property
    def is_offloaded(self) -> bool:
        """Whether its state lives in pinned memory."""
        wish, shard = self.layout.mode.offload, sharding.local(self.tensor)
        return wish is not False and (pinned.holds(shard) or bool(wish and shard.is_cuda))

    @cached_property
    def goes_to_the_cpu(self) -> bool:
        """Whether the CPU updates it, wherever it can, while the GPU updates the others over the bus."""
        return pinned.holds(self.tensor) and self.suits_the_cpu and self.position in self.all.cpu_share

    @property
    def suits_the_cpu(self) -> bool:
        is_plain = not (self.program.walks_rows or isinstance(self.program, StagedProgram) or self.tensor.is_complex())
        return is_plain and self.is_offloaded and not self.layout.mode.step_in_backward

    def new_state(self, name: str) -> Tensor:
        """A tensor that is not filled yet. It is placed as the parameter is, so a DTensor's state is a DTensor."""
        param, expected = self.tensor.detach(), self.expected[name]
        if expected.per == "element":
            order = self.codes_format if expected.dtype == torch.uint8 else torch.preserve_format
            return expected.residence.empty_like(param, expected.dtype, order)
        if self.program.walks_rows:
            self.rows()
        shard = expected.residence.empty(expected.local_shape, expected.dtype, self.runs_on)
        return sharding.distributed(shard, expected.placement, expected.shape)

    def new_step(self, count: Any) -> Tensor:
        value = number(f"the step count of {self.label}", sharding.local(count))
        if not value.is_integer() or value >= _STEP_LIMIT:
            raise ValueError(
                f"the step count of {self.label} must be a whole number below 2^32, but got {value!r}. "
                "Set it to the number of updates that the parameter has had."
            )
        residence = Residence.PINNED if self.goes_to_the_cpu else Residence.DEVICE
        return residence.empty((), torch.float32, self.runs_on).fill_(value)

    def check_saved(self, key: str, saved: Tensor, shape: tuple[int, ...], placement: Any) -> None:
        if saved.shape != shape:
            raise ValueError(
                f"the checkpoint's {key} for {self.label} has shape {tuple(saved.shape)}, but must have "
                f"{tuple(shape)}. Check that the model and the order of its parameters are those that were saved."
            )
        if sharding.placement_of(saved) != placement:
            # Redistributing it here would need every rank to load at once, or else hang.
            raise ValueError(
                f"the checkpoint's {key} for {self.label} is not distributed as the parameter is. "
                "Save and load it with torch.distributed.checkpoint, which reshards."
            )

    def is_step(self, step: Any) -> bool:
        is_a_count = type(step) is Tensor and step.dtype == torch.float32 and step.dim() == 0
        return is_a_count and step.device == self.runs_on and (not self.goes_to_the_cpu or pinned.holds(step))


class Parameters:
    """The parameters of some groups, by position."""

    def __init__(self, groups: Sequence[Group], layouts: Sequence[GroupLayout]) -> None:
        self._groups, self.layouts = groups, layouts
        self._starts = list(accumulate((len(group["params"]) for group in groups), initial=0))

    def __getitem__(self, position: int) -> Parameter:
        at = bisect_right(self._starts, position) - 1
        group, index = self._groups[at], position - self._starts[at]
        return Parameter(group["params"][index], position, at, index, group, self.layouts[at], self)

    def by_group(self) -> list[list[Parameter]]:
        return [list(map(self.__getitem__, range(start, end))) for start, end in pairwise(self._starts)]

    def __iter__(self) -> Iterator[Parameter]:
        return map(self.__getitem__, range(self._starts[-1]))

    @cached_property
    def cpu_share(self) -> frozenset[int]:
        """The positions of the offloaded parameters that the CPU updates."""
        travelling = [each for each in self if each.tensor.requires_grad and pinned.holds(each.tensor)]
        return cpu_share.choose(
            {it.position: it.tensor for it in travelling}, {it.position for it in travelling if it.suits_the_cpu}
        )

    @cached_property
    def batches(self) -> dict[int, BatchKey]:
        """The batch of each position that has a staged program. Nothing that differs between ranks or steps counts."""
        batches: dict[int, BatchKey] = {}
        filling: dict[Any, tuple[BatchKey, int]] = {}
        for each in self:
            param = each.tensor
            if is_lazy(param) or not isinstance(program := each.program, StagedProgram):
                continue
            new = BatchKey(each.position, tuple(param.shape), sharding.placement_of(param))
            key = (program.between, param.device, *new[1:])
            batch, count = filling.get(key, (new, 0))
            ranks = math.prod(sharding.cuts_of(param).values())  # each takes its share of the batch
            if count >= ranks * max(1, batch_elements(param.device) // max(1, param.numel())):
                batch, count = new, 0
            batches[each.position], filling[key] = batch, (batch, count + 1)
        return batches
