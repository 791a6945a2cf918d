"""Updates tensors that the caller owns, with a step count that the caller keeps."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...op_builder import OptimizerBuilder
from ...op_builder.optimizers.variants import Precision, choose_variant
from ...rules import TracedRule
from ...rules.program import Program
from ...rules.staged import StagedProgram
from ..drivers.library import Library, driver_for, home_device
from ..drivers.operands import Operands, make_operands
from ..drivers.settings import Settings
from ..engine.engine import Engine, Intake
from ..engine.step import Controls, Step
from ..engine.step_tensors import StepTensors
from ..options.values import learning_rate, number
from ..tensors.checks import FORMAT_OF, check_tensor
from ..tensors.norms import to_wide

_ENGINES_KEPT = 4096


def precision_of(param: Tensor, grad: Tensor, state: Tensor) -> Precision:
    return Precision(FORMAT_OF[param.dtype], FORMAT_OF[grad.dtype], FORMAT_OF[state.dtype])


def _is_by_element(program: Program) -> bool:
    is_plain = not (program.walks_rows or program.spans_parameters or isinstance(program, StagedProgram))
    return is_plain and len(program.slots_per("element")) == len(program.slots)


def _check_switches(rule: TracedRule, program: Program, keywords: Mapping[str, Any]) -> None:
    """Refuses a keyword that contradicts the number of lists, since that number decides which slots there are."""
    kept = [slot.name for slot in program.slots]
    for name, slot in rule.slots.items():
        value = keywords.get(slot.when or "")
        if (value is False) if name in kept else value:
            raise ValueError(
                f"{slot.when}={value!r} does not fit {len(kept)} lists of state, which stand for {kept}. "
                f"Pass one for each of {list(rule.slot_names(keywords))}."
            )


def _skipping_if(flags: Tensor, step: Step) -> Controls:
    on_each = {each.device: to_wide(flags.detach().reshape(-1)[0], each.device) for each in step.launches}
    return {device: torch.stack([torch.ones_like(flag), flag]) for device, flag in on_each.items()}


class Functions:
    """An optimizer builder's `load()` returns this object. Each function runs where its tensors are."""

    def __init__(self, builder: OptimizerBuilder, verbose: bool = False) -> None:
        self._builder = builder
        self._library = Library(builder, verbose)
        device = home_device(builder)
        wanted = [(device, each, variant) for each in builder.programs() for variant in builder.standing_variants(each)]
        self._library.require(wanted)
        self.backends = set(map(self._library.serving, wanted))
        """The backends that served the last call, or before the first call those that `load()` found."""
        self._engines: OrderedDict[tuple[int, int], Engine] = OrderedDict()
        self._lock = threading.RLock()

    @staticmethod
    def readiness(builder: OptimizerBuilder) -> str:
        """Says whether the builder's `load()` would find its kernels prebuilt or cached, or would build them."""
        return driver_for(home_device(builder)).readiness(builder)

    def update(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        states: Sequence[Sequence[Tensor]],
        *,
        lr: float | Tensor,
        step: int,
        weight_decay: float = 0.0,
        **hyperparameters: float,
    ) -> None:
        """Applies the rule in place. `states` has one list for each slot; the keywords are the rule's own."""
        name, counts = self._builder.RULE.name, self._slot_counts
        if counts and len(states) not in counts:
            raise ValueError(
                f"the rule {name} does not keep {len(states)} lists of state. "
                f"Pass {' or '.join(map(str, counts))}, or use its optimizer."
            )
        bound = self._bind(len(states), lr, weight_decay, hyperparameters) if counts else None
        if bound is None or not _is_by_element(bound[0]):
            raise TypeError(
                f"the rule {name} has state or means by row, column or tensor, or needs shapes. Use its optimizer."
            )
        _check_switches(self._builder.RULE, bound[0], hyperparameters)
        self._update(params, grads, {f"state {slot}": column for slot, column in enumerate(states)}, bound, step)

    @functools.cached_property
    def _slot_counts(self) -> list[int]:
        """The number of slots in each mode whose state is all by element."""
        programs = (program for program, _ in self._builder.modes(prebuilt=True))
        treats_shapes_alike = len(set(self._builder.RULE.programs())) == 1
        return sorted({len(each.slots) for each in programs if treats_shapes_alike and _is_by_element(each)})

    def _bind(
        self,
        slots: int,
        lr: Any,
        weight_decay: Any,
        hyperparameters: Mapping[str, float],
        grad_multiplier: float = 1.0,
        row_state: bool = False,
    ) -> tuple[Program, Settings]:
        """Checks the values, and returns the program with its settings."""
        program, numbers = self._builder.bind(hyperparameters, number("weight_decay", weight_decay), slots, row_state)
        return program, Settings(learning_rate(lr), grad_multiplier, {(program, False): numbers})

    def _update(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        columns: Mapping[str, Sequence[Tensor]],
        bound: tuple[Program, Settings],
        step: Any,
        skip: Tensor | None = None,
    ) -> list[Tensor]:
        program, settings = bound
        lengths = [len(column) for column in (params, grads, *columns.values())]
        if len(set(lengths)) != 1:
            raise ValueError(f"the tensor lists must have one length, but have {lengths}")
        if any(grad is None for grad in grads):
            raise TypeError("every gradient must be a tensor. Leave out the parameters that have none.")
        states = [{name: column[at] for name, column in columns.items()} for at in range(len(params))]

        def operands(at: int, _: object) -> Operands:
            label, param, grad, state = f"parameter {at}", params[at], grads[at], states[at]
            check_tensor(label, param)
            check_tensor(f"the gradient of {label}", grad, param.shape, param.device, written=False)
            for name, tensor in state.items():
                check_tensor(f"{name} of {label}", tensor, param.shape, param.device)
            variant = choose_variant(program, precision_of(param, grad, next(iter(state.values()), param)))
            for (name, tensor), form in zip(state.items(), variant.slots, strict=True):
                check_tensor(f"{name} of {label}", tensor, dtype=getattr(torch, form.dtype))
            return make_operands(program, variant, param, grad, state, position=at)

        tensors = StepTensors(list(params), list(grads), states, [(program, *columns)], [len(params)])
        return self._run(self._engine_for(params), tensors, operands, settings, step, skip)

    def _run(
        self,
        engine: Engine,
        tensors: StepTensors,
        intake: Intake,
        settings: Settings,
        count: Any,
        skip: Tensor | None = None,
    ) -> list[Tensor]:
        """Runs one step, and returns a copy of each launch's ratios if the rule has them."""
        if not number("step", count, low=1, below=2**31).is_integer():
            raise ValueError(f"step must be a whole number, but got {count!r}")
        with engine.lock:
            was_retry = engine.runner.finish(tensors.grads)
            step = engine.build(tensors, intake, [settings], int(count))
            if not was_retry:
                torch.autograd.graph.increment_version([each for state in tensors.states for each in state.values()])
                engine.update(step, {} if skip is None or not skip.numel() else _skipping_if(skip, step))
            self.backends = step.backends or self.backends
            return [each.ratios.clone() for each in step.ratios()]

    def _engine_for(self, params: Sequence[Tensor]) -> Engine:
        # Callers take turns with many lists. The key only picks an engine, which then checks everything.
        has_address = params and isinstance(params[0], Tensor) and params[0].layout == torch.strided
        key = (len(params), params[0].data_ptr() if has_address else 0)
        with self._lock:
            engine = self._engines.pop(key, None) or Engine(self._library)
            if key[1]:
                self._engines[key] = engine
            if len(self._engines) > _ENGINES_KEPT:
                self._engines.popitem(last=False)
        return engine
