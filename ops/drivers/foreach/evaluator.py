"""Runs the passes of a rule's program on one batch of the fallback."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....rules import graph
from ....rules.graph import TENSOR, Node
from ....rules.program import Program
from ....rules.schedule import TracedProgram
from ...tensors import norms
from ...tensors.norms import wide_dtype
from .traced import as_tensor, evaluate, rounded


class TensorInputs(NamedTuple):
    """Mirrors the struct of this name in csrc/common/program.h. Each tensor has one wide value for each operand."""

    numbers: Sequence[float]
    lr: float | Tensor
    step: Tensor
    sums: Sequence[Tensor]
    """These are the sums that the earlier passes took."""
    state: Mapping[int, Tensor]
    element_epsilon: float
    commons: Tensor | None
    size: Tensor | None = None
    height: Tensor | None = None
    width: Tensor | None = None


class Elements(NamedTuple):
    """These functions read and decode one batch's operands. What they return may be the user's own memory."""

    param: Callable[[], Tensor]
    grad: Callable[[], Tensor]
    slot: Callable[[int], Tensor]
    column_sum: Callable[[int], Tensor]
    spread: Callable[[Tensor], Tensor]
    """Given one value for each operand, this repeats it for each of that operand's elements."""
    stack_means: Callable[[], "Elements"]
    """The same functions, but those of columns give the means over each stack."""


def new_commons(
    program: Program, numbers: Sequence[float], lr: float | Tensor, commons: Tensor, totals: Tensor, math: torch.dtype
) -> Tensor:
    """Computes the optimizer's slots apart from any launch, given the sums over all its parameters."""
    assert isinstance(program, TracedProgram)
    by_index: dict[str, Any] = {"number": numbers, "common": commons, "sum_of_all": totals}
    others = {"lr": lr, "element_epsilon": torch.finfo(math).eps}

    def known(node: Node) -> Any:
        return by_index[node.op][node.detail] if node.op in by_index else others.get(node.op)

    values = evaluate(program.new_commons, known, commons.dtype, commons.device, math)
    return torch.stack([as_tensor(each, commons.dtype, commons.device).to(commons.dtype) for each in values])


class Evaluator:
    """Computes a program's results, as numbers or as tensors that broadcast to the batch. It changes no input."""

    def __init__(self, program: Program, device: torch.device, math: torch.dtype) -> None:
        assert isinstance(program, TracedProgram)
        self.program, self.device, self.math, self.wide = program, device, math, wide_dtype(device)

    def prepare(self, inputs: TensorInputs) -> tuple[dict[int, Any], list[Any], Any]:
        """Computes the coefficients before a pass. Returns the tensors' new slots, the optimizer's, and the ratio."""
        program = self.program
        sums = {
            node: norms.norm_from(column) if node.op == "norm" else column
            for nodes, table in zip(program.sums, inputs.sums, strict=False)
            for node, column in zip(nodes.over_tensor, table.unbind(1), strict=True)
        }

        def known(node: Node) -> Any:
            if node.op in graph.TENSOR_SUMS:
                return sums.get(node, 1.0)  # A sum that is still to come matters only to later passes.
            if node.op == "slot":
                return inputs.state[node.detail]
            if node.op == "common" and inputs.commons is not None:
                return inputs.commons[:, node.detail]
            if node.op == "number":
                return inputs.numbers[node.detail]
            return None if node.inputs or node.op == "constant" else getattr(inputs, node.op)

        slots = program.slots_per("tensor")
        roots = [*program.coefficients, *(program.new_slots[at] for at in slots), *program.new_commons]
        roots += [program.published["ratio"]] if program.has_ratio else []
        values = evaluate(roots, known, self.wide, self.device, self.math)
        self._coefficients = {
            node: self._narrowed(value) for node, value in zip(program.coefficients, values, strict=False)
        }
        state = dict(zip(slots, values[len(program.coefficients) :], strict=False))
        commons = values[len(program.coefficients) + len(slots) :][: len(program.commons)]
        return state, commons, values[-1] if program.has_ratio else None

    def measure(self, index: int, elements: Elements) -> list[Any]:
        """Returns the terms that a pass sums over the tensor, and then those that it sums down the columns."""
        return self._evaluate(self.program.sums[index].terms, elements)

    def update(self, elements: Elements, wants_output: bool) -> tuple[Any, dict[int, Any], Any]:
        """Returns the new weights, the new values of the per-element and per-row slots, and the output."""
        program, slots = self.program, self.program.slots_per("element", "row")
        roots = program.update_results if wants_output else program.update_results[: 1 + len(slots)]
        param, *others = self._evaluate(roots, elements)
        return param, dict(zip(slots, others, strict=False)), others[-1] if wants_output else None

    def update_columns(self, elements: Elements) -> dict[int, Any]:
        slots = self.program.slots_per("column")
        return dict(zip(slots, self._evaluate([self.program.new_slots[at] for at in slots], elements), strict=True))

    def published(self, name: str, elements: Elements) -> Any:
        return self._evaluate([self.program.published[name]], elements)[0]

    def _narrowed(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if value.dtype == torch.bool else value.to(self.math)
        return value if isinstance(value, bool) else rounded(value, self.math)

    def _evaluate(self, roots: Sequence[Node], elements: Elements) -> list[Any]:
        column_sums = [node for sums in self.program.sums for node in sums.down_columns]
        spread = functools.cache(elements.spread)

        def known(node: Node) -> Any:
            if node.level == TENSOR:
                value = self._coefficients[node]
                return spread(value) if isinstance(value, Tensor) and value.dim() else value
            if node.op == "slot":
                return elements.slot(node.detail)
            if node.op == "stack_mean":
                return self._evaluate(node.inputs, elements.stack_means())[0]
            if node.op == "column_sum":
                return elements.column_sum(column_sums.index(node))
            return getattr(elements, node.op)() if node.op in ("param", "grad") else None

        return evaluate(roots, known, self.math, self.device, self.math)
