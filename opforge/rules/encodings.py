"""Reads from a rule's graph which 8-bit encoding each of its slots can bear."""

from .blocks import Blocked, Grid, Linear
from .graph import TENSOR, Node, in_order
from .program import Program
from .schedule import TracedProgram

_ROOTS_AND_LOGS = ("sqrt", "log", "pow")
_MOST_TERMS = 16

Term = tuple[Node, ...]
"""A product of values that vary by element, without its coefficient."""


def format_for(program: Program, at: int) -> Blocked | None:
    """None if no 8 bits will do.

    Even steps are the most precise, but a small value's error is then set by its large neighbours. That is safe where
    the rule only adds the slot up, and for a mean beside a mean of the same values' squares. Anything else, and any
    slot of a rule in C++, keeps each element's own size.
    """
    if not isinstance(program, TracedProgram):
        return Grid(signed=not program.slots[at].squares)
    if _is_cancelled(program, at):
        return None
    if program.slots[at].squares:
        return Grid()
    elementwise = [each for each in program.nodes if each.level > TENSOR]
    scaling = [each for each in elementwise if each.op in ("mul", "div", "atan2") and each.inputs[1].level > TENSOR]
    products = [each for each in scaling if each.op != "mul" or each.inputs[0].level > TENSOR]
    if at not in _slots_in(program, *products, *(each for each in elementwise if each.op in _ROOTS_AND_LOGS)):
        # Even steps move with the block's largest value, so a value that is merely kept would wander.
        return Grid(signed=True) if _may_be_kept(program, at) else Linear()
    roots = _slots_in(program, *(each for each in elementwise if each.op == "sqrt"))
    pairs = (pair for each in products for pair in (each.inputs, each.inputs[::-1]))
    factors = [(_slots_in(program, a), _slots_in(program, b)) for a, b in pairs]
    for other in program.slots_per("element"):
        divides = other in roots and any(at in a and other not in a and other in b for a, b in factors)
        if divides and _is_mean_of_squares(program, other, at):
            return Linear(other)
    return Grid(signed=True)


def _slots_in(program: TracedProgram, *roots: Node) -> set[int]:
    return {each.detail for each in program.within_a_pass(roots) if each.op == "slot"}


def _is_slot(node: Node, at: int) -> bool:
    return node.op == "slot" and node.detail == at


def _is_cancelled(program: TracedProgram, at: int) -> bool:
    """Whether a root or a logarithm is taken of a difference with this slot, as of a variance in centred RMSprop.

    The slot's rounding could make that negative.
    """

    def inputs_of(node: Node) -> tuple[Node, ...]:
        is_square = node.op == "abs" or (node.op == "mul" and node.inputs[0] is node.inputs[1])
        return () if node.level <= TENSOR or is_square or node in program.new_slots else node.inputs

    arguments = (each.inputs[0] for each in program.nodes if each.op in _ROOTS_AND_LOGS and each.level > TENSOR)
    inside = (each for each in in_order(arguments, inputs_of) if inputs_of(each))
    return at in _slots_in(program, *(each for each in inside if each.op == "sub"))


def _may_be_kept(program: TracedProgram, at: int) -> bool:
    choices = (
        each for each in program.within_a_pass([program.new_slots[at]]) if each.op in ("where", "minimum", "maximum")
    )
    return any(_is_slot(option, at) for each in choices for option in each.inputs)


def _is_mean_of_squares(program: TracedProgram, squares: int, mean: int) -> bool:
    """Only then is the mean over the root of the other bounded, whatever the gradients are."""
    slot = program.slots[squares]
    own, theirs = (
        {
            term
            for term in _terms(program, program.new_slots[at])
            if term and not (len(term) == 1 and _is_slot(term[0], at))
        }
        for at in (mean, squares)
    )
    return slot.squares and not slot.holds_weights and bool(own) and theirs == _product(own, own)


def _terms(program: TracedProgram, root: Node) -> set[Term]:
    """The root, multiplied out. What is no sum or product counts as one value."""
    terms: dict[Node, set[Term]] = {}
    for node in program.within_a_pass([root]):
        found: set[Term] = {(node,)}
        if node.level <= TENSOR:
            found = {()}
        elif node.op in ("add", "sub", "neg"):
            found = set().union(*map(terms.__getitem__, node.inputs))
        elif node.op == "mul" or (node.op == "div" and node.inputs[1].level <= TENSOR):
            found = _product(terms[node.inputs[0]], terms[node.inputs[1]])
        terms[node] = found if len(found) <= _MOST_TERMS and max(map(len, found)) <= 2 else {(node,)}
    return terms[root]


def _product(left: set[Term], right: set[Term]) -> set[Term]:
    return {tuple(sorted(a + b, key=id)) for a in left for b in right}
