"""The fallback's launch, which does to a batch in torch what a kernel does to a vector."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .... import torch_private
from ....formats import blocks, corrections, noise
from ....formats.masters import Split
from ....formats.plain import Plain
from ...tensors import norms
from ...tensors.norms import wide_dtype
from ..base import Launch, Storing, Task, Writes, constants
from ..columns import Columns
from ..settings import Settings, rate_for
from .batches import ElementBatch, untracked
from .dense import dense_batches
from .evaluator import Elements, Evaluator, TensorInputs
from .rows import ColumnBatch, row_batches
from .traced import as_tensor

CPU_BATCH_BYTES = 1 << 19
"""Each temporary has at most this size on the CPU, so that the temporaries stay in the cache."""
GPU_BATCH_BYTES = 1 << 23
"""Each temporary has at most this size on a GPU. A built-in rule has fewer than 32 at once, so under 256 MB."""


class FallbackLaunch(Launch):
    """This launch lives for one step. Its operands are of one group, and all have a gradient."""

    backend = "foreach"

    def __init__(self, library: None, operands: Columns, ratios: Tensor | None) -> None:
        super().__init__(library, operands, ratios)
        program, self._operands, self._first = self.program, operands, operands.members[0]
        self._wide, self._math = wide_dtype(self.device), getattr(torch, self.variant.math_dtype)
        self._evaluator = Evaluator(program.rule_program, self.device, self._math)
        limit = (CPU_BATCH_BYTES if self.device.type == "cpu" else GPU_BATCH_BYTES) // self._math.itemsize
        self._batches: list[ElementBatch] = list((row_batches if self.variant.rows else dense_batches)(operands, limit))
        self.sums = [self._zeros(len(operands), len(each.is_norm), dtype=self._wide) for each in program.measures]
        if program.commons:
            self.commons = self._zeros(len(operands), len(program.commons), dtype=self._wide)
            self.new_commons = torch.zeros_like(self.commons)
        if program.column_sum_count:
            shapes = ((rows.matrices, rows.width) for each in operands.members if (rows := each.rows))
            self.column_sums = [self._zeros(program.column_sum_count, *shape, dtype=self._math) for shape in shapes]

    def configure(self, settings: Sequence[Settings], step: int) -> None:
        own = settings[self._first.group]
        lr = rate_for(own.lr, self.device)
        self._multiplier = own.grad_multiplier
        self._counters = self._operands.state.get("step", [])
        # A second stage is configured before the first has counted, so it too finds the new count.
        steps = (
            noise.next_count(torch.stack(self._counters).detach())
            if self._counters
            else self._zeros(len(self._operands), dtype=self._wide) + step
        )
        state = {at: torch.stack(self._operands.slot(at)) for at in self.program.slots_per("tensor")}
        wholes = zip(*(each.whole for each in self._operands.members), strict=True) if self.program.reads_shape else ()
        self._numbers = own.numbers[self.program, self._first.exempt_from_decay]
        self._inputs = TensorInputs(
            self._numbers[: self.program.rule_program.number_count],
            lr.to(self._wide) if isinstance(lr, Tensor) else lr,
            steps.to(self._wide),
            (),
            {at: values.detach().to(self._wide) for at, values in state.items()},
            torch.finfo(self._math).eps,
            self.commons,
            *(constants(sizes, self.device, torch.int64).to(self._wide) for sizes in wholes),
        )
        if self.variant.is_stochastic:
            keys = constants([noise.signed(each.tensor_key) for each in self._operands.members], self.device)
            self._noise_keys = noise.noise_keys(keys, steps)
            self._turns = keys + steps.to(torch.int32)

    def grad_measures(self, control: Tensor | None) -> Tensor:
        parts: list[list[Tensor]] = [[] for _ in self.positions]
        for batch in self._batches:
            for index, values in batch.split(self._grad(batch, control)):
                parts[index].append(norms.measure(values, self._wide))
        return self._joined(parts, is_norm=True)

    def tasks(self, index: int, control: Tensor | None) -> list[Task]:
        prepare = partial(self._prepare, index)
        if index < len(self.program.measures):
            return [prepare, partial(self._measure, index, control)]
        batches = list(self._batches)
        for column in self.program.slots_per("column")[:1]:
            batches += [ColumnBatch(at, each) for at, each in enumerate(self._operands) if each.slots[column].numel()]
        updates = (Storing(self._update, batch, control) for batch in batches)
        return [prepare, *updates, Storing(self._finish, control)]

    def _prepare(self, index: int) -> None:
        self._tensor_state, self._commons, self._ratio = self._evaluator.prepare(
            self._inputs._replace(sums=self.sums[:index])
        )

    def _measure(self, index: int, control: Tensor | None) -> None:
        is_norm, column_count, maxima, _ = self.program.measures[index]
        are_maxima = [bool(maxima >> at & 1) for at in range(len(is_norm))]
        first = sum(each.column_sums for each in self.program.measures[:index])
        columns = [None if sums is None else sums[first : first + column_count].zero_() for sums in self.column_sums]
        parts: list[list[list[Tensor]]] = [[[] for _ in self.positions] for _ in is_norm]
        for batch in self._batches:
            terms = [
                self._filling(batch, term) for term in self._evaluator.measure(index, self._elements(batch, control))
            ]
            for own, term, squared, is_maximum in zip(parts, terms, is_norm, are_maxima, strict=False):
                for at, values in batch.split(term):
                    own[at].append(self._share_of(values, squared, is_maximum))
            for at, term in enumerate(terms[len(is_norm) :]):
                batch.add_columns(columns, at, term)
        if is_norm:
            self.sums[index].copy_(torch.stack(list(map(self._joined, parts, is_norm, are_maxima)), dim=1))

    def _update(self, batch: ElementBatch, control: Tensor | None) -> Writes:
        elements, keys, results = self._elements(batch, control), self.kind.keys, {}
        indices = functools.cache(batch.indices)
        noise_keys = functools.cache(lambda: (batch.spread(self._noise_keys[0]), batch.spread(self._noise_keys[1])))

        def noise_for(field: int, per: str = "element") -> Callable[[], Tensor]:
            # A row's state takes the noise of its first element.
            return lambda: noise.element_noise(noise_keys(), indices()[..., : 1 if per == "row" else None], field)

        turns = functools.cache(lambda: batch.spread(self._turns))

        def even_noise(field: int) -> Tensor:
            return noise.even_noise(turns(), indices(), field)

        if isinstance(batch, ColumnBatch):
            slots = self._evaluator.update_columns(elements)
        else:
            param, slots, output = self._evaluator.update(elements, self.variant.output)
            draw = partial(even_noise, 0) if isinstance(self.variant.weights, Split) else noise_for(0)
            results = self.variant.weights.encode(self._filling(batch, param), draw, indices, self._first.master_key)
            if self.program.slots and self.program.slots[-1].is_average:
                last = len(self.program.slots) - 1
                stored = self.variant.weights.decode(results.__getitem__, self._first.master_key).to(self._math)
                average = elements.slot(last)
                slots[last] = average + self._numbers[-1] * (stored - average)
            if output is not None:
                results["output"] = self.variant.grad.encode(self._filling(batch, output), noise_for(0))
        in_blocks = {}
        for at, values in slots.items():
            per, form = self.program.slots[at].per, self.variant.slots[at]
            if isinstance(form, Plain):
                results[keys[at]] = form.encode(self._filling(batch, values, per), noise_for(1 + at, per))
            elif self.program.writes(at):
                in_blocks[at] = self._filling(batch, values)
        in_blocks, needs, *_ = self._corrected(in_blocks, batch, elements)
        encoded = blocks.encode_slots(self.variant.slots, in_blocks, lambda at: even_noise(1 + at), needs)
        for at, coded in encoded.items():
            results[keys[at]], results[blocks.headers_key(keys[at])] = coded
        writes = []
        for name, values in results.items():
            if control is not None:
                values = torch.where(control[1] != 0, batch.read(name), values)
            # A rule may return one of its inputs, whose memory is about to be written.
            writes.append(batch.writer(name, values.clone() if batch.aliases(values) else values))
        return writes

    def _finish(self, control: Tensor | None) -> Writes:
        """The writes of the values that each operand has one of: its step count, tensor state and ratio."""
        results = [(self._counters, self._inputs.step)] if self._counters else []
        results += [(untracked(self._operands.slot(at)), new) for at, new in self._tensor_state.items()]
        if self.ratios is not None:
            results.append(([self.ratios[index] for index in self.indices], self._ratio))
        if self.new_commons is not None:
            results += [(list(own.unbind()), new) for own, new in zip(self.new_commons.T, self._commons, strict=True)]
        writes: Writes = []
        for targets, new in results:
            values = as_tensor(new, self._wide, self.device).to(targets[0].dtype).expand(len(targets))
            values = values if control is None else torch.where(control[1] != 0, torch.stack(targets), values)
            writes.append(partial(torch_private.copy_each, targets, values.unbind()))
        return writes

    def _corrected(self, values: dict[int, Tensor], batch: ElementBatch, elements: Elements) -> corrections.Update:
        def guide(name: str) -> Tensor:
            return as_tensor(self._evaluator.published(name, elements), self._math, self.device)

        steps = self.program.corrections if values else []
        return corrections.apply(steps, values, partial(self._coded, batch), elements.grad, guide)

    def _coded(self, batch: ElementBatch, at: int) -> blocks.Coded:
        key = self.kind.keys[at]
        return blocks.for_each_element(batch.read(key), batch.read(blocks.headers_key(key)))

    def _elements(self, batch: ElementBatch, control: Tensor | None) -> Elements:
        coded = functools.cache(partial(self._coded, batch))

        def slot(at: int) -> Tensor:
            form = self.variant.slots[at]
            if isinstance(form, Plain):
                return batch.read(self.kind.keys[at])
            return form.decode(coded(at), coded(at if form.partner < 0 else form.partner))

        return Elements(
            lambda: self.variant.weights.decode(batch.read, self._first.master_key).to(self._math),
            lambda: self._grad(batch, control),
            lambda at: slot(at).to(self._math),
            lambda at: batch.read_columns(self.column_sums, at),
            batch.spread,
            lambda: self._elements(batch.with_stack_means(), control),
        )

    def _grad(self, batch: ElementBatch, control: Tensor | None) -> Tensor:
        grad = batch.read("grad").to(self._math)
        if control is not None:
            return grad * (control[0] * self._multiplier).to(self._math)
        return grad if self._multiplier == 1 else grad * self._multiplier

    def _filling(self, batch: ElementBatch, value: Any, per: str = "element") -> Tensor:
        shape, values = batch.shape, as_tensor(value, self._math, self.device)
        if per == "row":
            shape, values = (shape[0], 1), values[:, :1] if values.dim() else values
        return values if values.shape == shape else values.expand(shape).contiguous()

    def _share_of(self, values: Tensor, is_norm: bool, is_maximum: bool) -> Tensor:
        if is_maximum:
            return values.amax().to(self._wide)
        return norms.measure(values, self._wide) if is_norm else values.sum(dtype=self._wide)

    def _joined(self, parts: Sequence[Sequence[Tensor]], is_norm: bool, is_maximum: bool = False) -> Tensor:
        """For each operand, the whole of its batches' shares."""
        join: Callable[[Tensor], Tensor] = torch.amax if is_maximum else norms.join if is_norm else torch.sum
        nothing = self._zeros(dtype=self._wide).fill_(-torch.inf if is_maximum else 0)
        return torch.stack([own[0] if len(own) == 1 else join(torch.stack([*own, nothing])) for own in parts])

    def _zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)
