"""The fallback's driver: what csrc/common/pipeline.h does to a packet, done to a batch."""

import copy
import pkgutil
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ....op_builder import IncompatibleError, Rule
from ..hyperparameters import Settings, rate_for, wide_dtype
from ..launch import Launch
from ..operands import HALF_DTYPES, Operands
from . import rounding
from .batches import Batch, constants, dense_batches, row_batches
from .rules import Element

CPU_BATCH_BYTES = 1 << 19
"""Of each temporary, so that they stay in the cache."""
GPU_BATCH_BYTES = 1 << 23
"""Of each temporary. Fewer than 32 live at once, which keeps them under 256 MB."""


class FallbackLaunch(Launch):
    """Members of one group; one alone if its gradient names rows."""

    backend = "foreach"

    def __init__(self, rule: Rule, members: Sequence[Operands]) -> None:
        super().__init__(rule, members)
        if rule.fallback is None:
            raise IncompatibleError(
                f"the rule {rule.name} has no fallback, which a strided or overlapping tensor needs",
                "Make the parameter, its gradient and its state contiguous, or give the Rule a fallback.",
            )
        self._rule_class = pkgutil.resolve_name(rule.fallback) if isinstance(rule.fallback, str) else rule.fallback
        self._members = members
        self._first = first = members[0]
        self._slot_names = list(first.state)[: self.variant.slots]
        self._wide = wide_dtype(self.device)
        self._math = torch.promote_types(first.param.dtype, torch.float32)
        self._limit = (CPU_BATCH_BYTES if self.device.type == "cpu" else GPU_BATCH_BYTES) // self._math.itemsize
        self._row_batches = None if first.rows is None else row_batches(first, self._math, self._limit)

    def configure(self, settings: Sequence[Settings], step: int) -> None:
        own = settings[self._first.group]
        self._hyper = SimpleNamespace(**dict(zip(self.rule.fields, own.hyper, strict=True)))
        if self._first.exempt_from_decay:
            self._hyper.weight_decay = 0.0
        lr = rate_for(own.lr, self.device)
        self._lr = lr.to(self._wide) if isinstance(lr, Tensor) else lr
        self._multiplier = own.grad_multiplier
        self._given_step = step

    def square_grads(self, control: Tensor | None) -> Tensor:
        sums = torch.zeros(len(self._members), dtype=self._wide, device=self.device)
        for batch in self._batches():
            batch.add_squares(sums, self._grad(batch, control))
        return sums

    def measure(self, control: Tensor | None) -> Tensor:
        self._prepare(control)
        self._sums = torch.zeros(len(self._members), 2, dtype=self._wide, device=self.device)
        for batch in self._batches():
            rule, element = self._spread_rule(batch), self._open(batch, control)
            rule.advance(element)
            for sums, values in zip(self._sums.unbind(1), rule.measure(element), strict=True):
                batch.add_squares(sums, values)
        return self._sums

    def update(self, control: Tensor | None) -> None:
        if self.rule.needs_norms:
            self._prepared.adapt(*self._sums.sqrt().unbind(1))
        else:
            self._prepare(control)
        skip = None if control is None else control[1] != 0
        for batch in self._batches():
            self._update_batch(batch, control, skip)

    def ratios(self) -> Tensor:
        ratio: Tensor = self._prepared.ratio
        return ratio

    def _batches(self) -> Iterable[Batch]:
        return dense_batches(self._members, self._limit) if self._row_batches is None else self._row_batches

    def _prepare(self, control: Tensor | None) -> None:
        if "step" in self._first.state:
            counters = [member.state["step"] for member in self._members]
            steps = torch.stack(counters) + 1
            torch._foreach_copy_(counters, (steps if control is None else steps - (control[1] != 0).float()).unbind())
        else:
            steps = torch.full((len(self._members),), self._given_step, dtype=self._wide, device=self.device)
        self._prepared = self._rule_class(self._hyper, self._lr, steps.to(self._wide))
        if self.variant.stochastic:
            keys = constants([rounding.signed(member.tensor_key) for member in self._members], self.device)
            self._noise_keys = rounding.noise_keys(keys, steps)

    def _spread_rule(self, batch: Batch) -> Any:
        rule = copy.copy(self._prepared)
        for name, value in vars(self._prepared).items():
            if isinstance(value, Tensor):
                value = value.to(self._math)
                setattr(rule, name, batch.spread(value) if value.dim() else value)
        return rule

    def _grad(self, batch: Batch, control: Tensor | None) -> Tensor:
        grad = batch.read("grad").to(self._math)
        if control is not None:
            return grad * (control[0] * self._multiplier).to(self._math)
        return grad if self._multiplier == 1 else grad * self._multiplier

    def _param_of_master(self, master: Tensor) -> Tensor:
        first = self._first
        return rounding.param_of_master(master, first.param.dtype, self.variant.stochastic, first.master_key)

    def _open(self, batch: Batch, control: Tensor | None) -> Element:
        param = batch.read("param")
        if self.variant.master:
            master = batch.read("master")
            param = torch.where(self._param_of_master(master) == param, master, param)
        state = [batch.read(name).to(self._math) for name in self._slot_names]
        element = Element(param.to(self._math), self._grad(batch, control), state)
        if self.variant.row_state:
            element.row_mean_square = element.grad.square().mean(1, keepdim=True)
        if self.variant.output:
            element.output = element.grad
        return element

    def _update_batch(self, batch: Batch, control: Tensor | None, skip: Tensor | None) -> None:
        rule, element = self._spread_rule(batch), self._open(batch, control)
        if self.rule.needs_norms:
            rule.advance(element)
        rule.update(element)
        del rule
        # A rule may return one of its inputs, which is a view of memory that is about to be written.
        results = {name: new.clone() if new._is_view() else new for name, new in self._close(batch, element).items()}
        for name, values in results.items():
            batch.write(name, values if skip is None else torch.where(skip, batch.read(name), values))

    def _close(self, batch: Batch, element: Element) -> dict[str, Tensor]:
        first = self._first
        noise_source: tuple[tuple[Tensor, Tensor], Tensor] | None = None

        def stored(values: Tensor, dtype: torch.dtype, field: int) -> Tensor:
            nonlocal noise_source
            if not (self.variant.stochastic and dtype in HALF_DTYPES):
                return values.to(dtype)
            if noise_source is None:
                noise_source = (
                    (batch.spread(self._noise_keys[0]), batch.spread(self._noise_keys[1])),
                    batch.indices(),
                )
            keys, indices = noise_source
            # Row state takes the noise of its row's first element.
            indices = indices[..., : values.shape[-1]]
            return rounding.round_with_noise(values, dtype, rounding.element_noise(keys, indices, field))

        if self.variant.master:
            result = {"master": element.param, "param": self._param_of_master(element.param)}
        else:
            result = {"param": stored(element.param, first.param.dtype, 0)}
        for slot, name in enumerate(self._slot_names):
            result[name] = stored(element.state[slot], first.state[name].dtype, 1 + slot)
        if element.output is not None:
            result["output"] = element.output.to(first.state["output"].dtype)
        return result
