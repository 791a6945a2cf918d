"""Decides where and when each node of a rule's graph is computed.

Numbers of the group are computed on the host, and a tensor's once before each pass. A sum over the tensor or down
its columns ends a pass. A row's mean does not: whoever has the row reads it twice, the second time from the cache.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from . import graph
from .graph import GROUP, TENSOR, TENSOR_SUMS, Node, constant, in_order, node
from .program import Measure, Program, SlotLayout, trial_fraction
from .trace import MOST_OPERATIONS, RuleError

_MOST_REDUCTIONS = 30  # A pass names its row means by the bits of one word.


class Sums(NamedTuple):
    """The reductions that one pass computes."""

    over_tensor: list[Node]
    down_columns: list[Node]

    @property
    def terms(self) -> list[Node]:
        return [each.inputs[0] for each in (*self.over_tensor, *self.down_columns)]

    @property
    def measure(self) -> Measure:
        ops = [each.op for each in self.over_tensor]
        maxima = sum(1 << at for at, op in enumerate(ops) if op == "largest")
        return Measure(tuple(op == "norm" for op in ops), len(self.down_columns), maxima, ops.count("sum_of_all"))


class Halves(NamedTuple):
    """The update, cut after its first square roots."""

    early_slots: list[int]
    late_slots: list[int]
    """The slots whose new values follow from a root."""
    handed: list[Node]
    """The values that the second half needs from the first, beside the early slots' new values."""


class TracedProgram(Program):
    """The schedule of a traced rule. `results` are the new weight, and then each slot's new value."""

    def __init__(
        self,
        name: str,
        slots: tuple[SlotLayout, ...],
        results: Sequence[Node],
        published: Mapping[str, Node],
        commons: Mapping[str, Node] = {},
        totals: Sequence[Node] = (),
    ) -> None:
        self.name, self.slots, self.commons = name, slots, tuple(commons)
        self._given = results, published, commons, totals
        self.numbers, roots = _split_off_numbers([*results, *published.values(), *commons.values(), *totals])
        remaining = iter(roots)
        self.param, *self.new_slots = itertools.islice(remaining, len(results))
        self.published = dict(zip(published, remaining, strict=False))
        self.new_commons, totals = list(itertools.islice(remaining, len(commons))), list(remaining)
        self.nodes = in_order(roots)
        self.awaits_totals = any(each.op == "sum_of_all" for each in in_order([self.param, *self.new_slots]))
        self.row_means = [each for each in self.nodes if each.op == "row_mean"]
        self.sums = _sums_by_pass(in_order([*totals, *roots]))
        reductions = len(self.row_means) + sum(len(each.terms) for each in self.sums)
        if len(self.nodes) > MOST_OPERATIONS or reductions > _MOST_REDUCTIONS:
            raise RuleError(
                f"the rule {name} has {len(self.nodes)} operations and {reductions} reductions. "
                f"Keep to {MOST_OPERATIONS} and {_MOST_REDUCTIONS}."
            )
        self.measures = tuple(sums.measure for sums in self.sums)
        self.update_results = [self.param, *(self.new_slots[at] for at in self.slots_per("element", "row"))]
        self.update_results += [self.published["output"]] if "output" in self.published else []
        used = [*self.update_results, *(self.new_slots[at] for at in self.slots_per("column"))]
        used += [self.published[name] for each in self.corrections for name in each.guides]
        used += [each for user in self.nodes if user.level > TENSOR or user.op in TENSOR_SUMS for each in user.inputs]
        self.coefficients = [each for each in dict.fromkeys(used) if each.level == TENSOR]
        """The tensor's numbers that its elements use."""
        self.number_count, self.coefficient_count = len(self.numbers), len(self.coefficients)
        self.row_mean_count = len(self.row_means)
        self.reads_shape = any(each.op in ("size", "height", "width") for each in self.nodes)
        self.new_row_means = self._first_uses_of_row_means() if self.has_columns else ()
        self.has_ratio = "ratio" in self.published
        self.stored_early = {} if self.walks_rows else self._choose_early_stores()
        """For each slot that is stored before the update, the pass that stores it."""
        self._host_nodes = in_order(self.numbers)

    def numbers_for(self, keywords: Mapping[str, Any]) -> tuple[float, ...]:
        return self._numbers(graph.keyword_in(keywords))

    def under(self, keywords: Mapping[str, Any]) -> "TracedProgram":
        """The program that runs under these keywords. Only a staged one depends on their numbers."""
        return self

    @functools.cached_property
    def on_single_elements(self) -> "TracedProgram":
        """The graph keeps its order, so the new program takes this one's numbers."""
        if not self.walks_rows:
            return self
        results, published, commons, totals = self._given
        new: dict[Node, Node] = {}
        for each in in_order([*results, *published.values(), *commons.values(), *totals]):
            inputs, level = [new[it] for it in each.inputs], graph.ELEMENT if each.level > TENSOR else each.level
            is_a_mean = each.op in ("row_mean", "column_sum")
            new[each] = inputs[0] if is_a_mean else node(each.op, *inputs, level=level, detail=each.detail)
        slots = tuple(slot if slot.per == "tensor" else slot._replace(per="element") for slot in self.slots)
        published, commons = ({name: new[it] for name, it in own.items()} for own in (published, commons))
        results, totals = ([new[it] for it in own] for own in (results, totals))
        program = TracedProgram(self.name, slots, results, published, commons, totals)
        return program if program.numbers == self.numbers else self

    def writes(self, slot: int) -> bool:
        return (self.new_slots[slot].op, self.new_slots[slot].detail) != ("slot", slot)

    def trial_numbers(self) -> list[tuple[float, ...]]:
        """Lists numbers with every switch on, and with every switch off.

        An upper limit is set high, or it would hide the rest.
        """
        counter = itertools.count()
        numbers = self._numbers(lambda path: trial_fraction(next(counter)) + 10 * path[0].startswith("max"))
        switches = [each.op in graph.CONDITIONS for each in self.numbers]
        trials = (
            tuple(state if switch else value for switch, value in zip(switches, numbers, strict=True))
            for state in (1.0, 0.0)
        )
        return list(dict.fromkeys(trials))

    def _numbers(self, keyword_at: Callable[[tuple[Any, ...]], float]) -> tuple[float, ...]:
        values = graph.on_host(self._host_nodes, keyword_at)
        return tuple(float(values[each]) for each in self.numbers)

    @staticmethod
    def within_a_pass(roots: Iterable[Node], stored: Container[Node] = ()) -> list[Node]:
        """The nodes that the roots need for each element, up to coefficients, reductions and `stored` values."""

        def inputs_of(each: Node) -> Sequence[Node]:
            ends = each.level <= TENSOR or each.op in ("row_mean", "column_sum") or each in stored
            return () if ends else each.inputs

        return in_order(roots, inputs_of)

    def row_means_in(self, roots: Iterable[Node]) -> int:
        """The bits of the row means that the roots need, directly or through one another."""
        inner = in_order(roots, lambda it: it.inputs if it.level > TENSOR and it.op != "column_sum" else ())
        return sum(1 << at for at, mean in enumerate(self.row_means) if mean in inner)

    def _first_uses_of_row_means(self) -> tuple[int, ...]:
        needed = [self.row_means_in(roots) for roots in (*(each.terms for each in self.sums), self.update_results)]
        known = itertools.accumulate(needed, operator.or_, initial=0)
        return tuple(bits & ~before for bits, before in zip(needed, known, strict=False))

    def cut_after_roots(self) -> Halves | None:
        """Cuts the update in two after its first square roots. Returns None if it is not worth cutting."""
        if self.walks_rows or self.stored_early:
            return None
        nodes = [each for each in self.within_a_pass(self.update_results) if each.level > TENSOR]
        late: set[Node] = set()
        for each in nodes:
            if any(source in late or (source.op == "sqrt" and source.level > TENSOR) for source in each.inputs):
                late.add(each)
        if not late:
            return None
        slots = [at for at in self.slots_per("element") if self.writes(at)]
        late_slots = [at for at in slots if self.new_slots[at] in late]
        early_slots = [at for at in slots if at not in late_slots]
        finished = {self.new_slots[at] for at in early_slots}
        roots = (each for each in nodes if each.op == "sqrt" and each not in late)
        first = {*self.within_a_pass([*finished, *roots]), *(each for each in nodes if not each.inputs)}
        # A condition is no number, so the second half compares again.
        known = {each for each in first if each.level > TENSOR and each.op not in graph.CONDITIONS}
        needed = self.within_a_pass(self.update_results, known)
        return Halves(early_slots, late_slots, [each for each in needed if each in known and each not in finished])

    def _choose_early_stores(self) -> dict[int, int]:
        """A pass that computes a slot's new value may store it, if nothing later needs the old one.

        Later passes then need not read what it was made from: LAMB's update does without the gradient.
        """
        chosen: dict[int, int] = {}
        for index, sums in enumerate(self.sums):
            stored = {self.new_slots[at] for at in chosen}
            computed = {each for each in self.within_a_pass(sums.terms, stored) if each.inputs} - stored
            slots = {self.new_slots[at]: at for at in self.slots_per("element") if self.new_slots[at] in computed}
            slots = {value: at for value, at in slots.items() if value.level == graph.ELEMENT}
            later = [*(term for each in self.sums[index:] for term in each.terms), *self.update_results]
            while True:
                read = {each.detail for each in self.within_a_pass(later, stored | slots.keys()) if each.op == "slot"}
                if read.isdisjoint(slots.values()):
                    break
                slots = {value: at for value, at in slots.items() if at not in read}
            chosen |= dict.fromkeys(slots.values(), index)
        return chosen


def _split_off_numbers(roots: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The expressions that the host computes in double precision, and the roots with a leaf in the place of each."""
    numbers: list[Node] = []
    replaced: dict[Node, Node] = {}
    for each in in_order(roots, lambda it: it.inputs if it.level != GROUP else ()):
        if each.level != GROUP:
            inputs = map(replaced.__getitem__, each.inputs)
            replaced[each] = node(each.op, *inputs, level=each.level, detail=each.detail)
        elif each.op == "constant" and (each.detail == 0 or 1e-37 < abs(each.detail) < 1e38):
            replaced[each] = each  # Metal could not read any other constant as a literal.
        else:
            leaf = node("number", level=TENSOR, detail=len(numbers))
            replaced[each] = node("ne", leaf, constant(0)) if each.op in graph.CONDITIONS else leaf
            numbers.append(each)
    return numbers, [replaced[root] for root in roots]


def _sums_by_pass(nodes: Sequence[Node]) -> list[Sums]:
    """Groups the sums by pass. Each sum is taken in the first pass that knows its terms.

    Sums over the whole optimizer keep their order, so that the programs of two shapes never wait for each other.
    """
    passes: list[Sums] = []
    known_in: dict[Node, int] = {}
    last_total = 0
    for each in nodes:
        known_in[each] = first = max((known_in[source] for source in each.inputs), default=0)
        if each.op == "sum_of_all":
            first = last_total = max(first, last_total)
        if each.op in (*TENSOR_SUMS, "column_sum"):
            passes += [Sums([], [])] if first == len(passes) else []
            (passes[first].down_columns if each.op == "column_sum" else passes[first].over_tensor).append(each)
            known_in[each] = first + 1
    for sums in passes:
        sums.over_tensor.sort(key=lambda each: each.op == "sum_of_all")
    return passes
