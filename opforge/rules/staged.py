"""`orthogonalize`, and the program of two stages between which torch carries it out."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from ..formats.blocks import Grid
from . import graph
from .functions import in_element_precision, maximum, norm
from .graph import ELEMENT, GROUP, Node, in_order, node
from .program import Program
from .schedule import TracedProgram
from .state import GRAD
from .trace import Value, as_number, current, refuse

Triple = tuple[float, float, float]

MOST_STEPS = 99
_MINIMAX = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
_MARGINS = (1.01**2, *[1.01] * 6, 1.0)
"""Each polynomial but the last is stretched by 1% against rounding, and the matrix is first shrunk by as much."""
POLAR_EXPRESS = tuple((a / by, b / by**3, c / by**5) for (a, b, c), by in zip(_MINIMAX, _MARGINS, strict=True))
"""The coefficients of Amsel et al., "The Polar Express" (2025)."""


class Iteration(NamedTuple):
    coefficients: tuple[Triple, ...]
    eps: float | None
    """The least norm, if the matrices have yet to be divided by theirs."""


def names_polar_express(coefficients: Any) -> bool:
    return isinstance(coefficients, str) and re.sub("[- ]", "_", coefficients.lower()) == "polar_express"


def is_a_stack(ndim: int, flatten: bool | None) -> bool:
    """Whether a tensor is a stack of matrices, and not one matrix with a row for each index of its first dimension."""
    return ndim > 2 and (ndim == 3 if flatten is None else not flatten)


def orthogonalize(
    x: Any,
    coefficients: Any = (3.4445, -4.775, 2.0315),
    steps: Any = 5,
    eps: Any = 1e-7,
    flatten: bool | None = None,
) -> Any:
    """Brings all singular values of the matrix `x` close to 1, by Muon's iteration. A rule may call it once.

    What comes before it may read `g`, and what comes after it `p`. Each slot belongs to one of the two sides.

    Args:
        x: a value for each element.
        coefficients: a, b and c of X = a*X + (b*A + c*A^2) X, where A = X X^T; or a list of such triples, one for
            each iteration, whose last repeats; or "polar_express".
        steps: how many iterations.
        eps: the least norm by which a matrix is first divided.
        flatten: whether a tensor is one matrix, with a row for each index of its first dimension, or a stack of
            matrices. By default only a tensor of 3 dimensions is a stack.
    """
    is_stacked = is_a_stack(current("orthogonalize").read_ndim(), flatten)
    if names_polar_express(coefficients):
        coefficients = POLAR_EXPRESS
    is_a_list = isinstance(coefficients, tuple | list) and all(isinstance(it, tuple | list) for it in coefficients)
    triples = coefficients if is_a_list else [coefficients]
    if not triples or not all(isinstance(each, tuple | list) and len(each) == 3 for each in triples):
        refuse("orthogonalize takes 3 coefficients, a list of such triples, or 'polar_express'.")
    settings = [as_number(each) for each in (steps, eps, *(number for triple in triples for number in triple))]
    if any(each.level != GROUP for each in settings) or as_number(x).level != ELEMENT:
        refuse("orthogonalize takes a value for each element, and settings that are numbers or keywords other than lr.")
    # Each matrix of a stack has its own norm, by which torch divides it.
    matrix = x if is_stacked else x * in_element_precision(1 / maximum(norm(x), eps))
    return Value(node("orthogonal", as_number(matrix), *settings, level=ELEMENT, detail=is_stacked))


class StagedProgram(Program):
    """`first` writes a temporary in place of the weights, and `second` reads it in place of the gradient.

    Their slots and their numbers follow each other. Only the two stages are ever compiled.
    """

    def __init__(
        self, first: TracedProgram, second: Program, stacked: bool, settings: Sequence[Node], between: Iteration | None
    ) -> None:
        self.first, self.second, self._settings, self.between = first, second, settings, between
        self.stacked = stacked
        """Whether a tensor is a stack of matrices. Otherwise it is one matrix, whose rows are its first dimension."""
        self.name, self.slots, self.measures = first.name, first.slots + second.slots, first.measures + second.measures
        self.number_count = first.number_count + second.number_count
        self.row_mean_count = first.row_mean_count + second.row_mean_count

    @functools.cached_property
    def rule_program(self) -> Program:
        own = self.second.rule_program
        return self if own is self.second else _staged(self.first, own, self.stacked, self._settings, self.between)

    @functools.cached_property
    def averaging(self) -> Program:
        return _staged(self.first, self.second.averaging, self.stacked, self._settings, self.between)

    def numbers_for(self, keywords: Mapping[str, Any]) -> tuple[float, ...]:
        assert isinstance(self.second, TracedProgram)
        return self.first.numbers_for(keywords) + self.second.numbers_for(keywords)

    def under(self, keywords: Mapping[str, Any]) -> "StagedProgram":
        """The program with the iteration that these keywords give."""
        values = graph.on_host(in_order(self._settings), graph.keyword_in(keywords))
        steps, eps, *flat = (float(values[each]) for each in self._settings)
        if steps not in range(MOST_STEPS + 1) or not all(map(math.isfinite, flat)):
            raise ValueError(f"orthogonalize needs finite coefficients, and 0 to {MOST_STEPS} steps, but got {steps:g}")
        triples = list(zip(flat[::3], flat[1::3], flat[2::3], strict=True))
        coefficients = tuple(triples[min(at, len(triples) - 1)] for at in range(int(steps)))
        between = Iteration(coefficients, eps if self.stacked else None)
        return _staged(self.first, self.second, self.stacked, self._settings, between)


_staged = functools.lru_cache(maxsize=256)(StagedProgram)
"""This returns the same StagedProgram for the same arguments, so that plans are kept."""


def cut(
    param: Node,
    slots: Mapping[str, Node],
    program_of: Callable[[Node, Mapping[str, Node]], TracedProgram],
    refuse_rule: Callable[[str], NoReturn],
) -> StagedProgram:
    """Cuts a rule in two at its call of `orthogonalize`. `program_of` takes a stage's result and its new slots."""
    call, *further = (each for each in in_order([param, *slots.values()]) if each.op == "orthogonal")
    if further:
        refuse_rule("calls orthogonalize on two different values. Keep to one.")
    matrix, *settings = call.inputs

    def reads(*roots: Node) -> set[Any]:
        needed = in_order(roots, lambda each: () if each is call else each.inputs)
        return {("slot", each.detail) if each.op == "slot" else each.op for each in needed}

    before = {"grad"} | {each for each in reads(matrix) if isinstance(each, tuple)}
    for _ in slots:  # A slot that reads what belongs before the call belongs there too.
        before |= {("slot", name) for name, new in slots.items() if reads(new) & before}
    early = {name: new for name, new in slots.items() if ("slot", name) in before}
    late = {name: new for name, new in slots.items() if name not in early}
    if reads(matrix, *early.values()) & {"param", "orthogonal", *(("slot", name) for name in late)} or (
        reads(param) & before
    ):
        refuse_rule(
            "mixes the two sides of orthogonalize. Before it, use g and slots. After it, use p, its result and other "
            "slots."
        )
    param, *new = graph.rewritten([param, *late.values()], lambda each: GRAD if each is call else None)
    first, second = program_of(matrix, early), program_of(param, dict(zip(late, new, strict=True)))
    second.continues_a_step = True
    # A slot's partner is known by its place, which in the second stage is not its place among all the slots.
    second.slots = tuple(
        slot._replace(compact=Grid(signed=True), corrections=()) if getattr(slot.compact, "partner", -1) >= 0 else slot
        for slot in second.slots
    )
    return _staged(first, second, call.detail, tuple(settings), None)
