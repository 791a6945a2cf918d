"""Writes a traced program as the C++14 that the CPU, CUDA and Metal drivers share (csrc/common/program.h)."""

import re
from collections.abc import Mapping, Sequence

from .graph import CONDITIONS, TENSOR, TENSOR_SUMS, Node, in_order
from .schedule import TracedProgram

_BINARY = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&&", "or": "||"}
_BINARY |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_EXPRESSIONS = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _BINARY.items()},
    "stack_mean": "{0}",  # A kernel is given no stack of more than one matrix.
    "neg": "-{0}",
    "not": "!{0}",
    "where": "{0} ? {1} : {2}",
    "abs": "absolute({0})",
    "sqrt": "square_root({0})",
    "exp": "exponential({0})",
    "log": "logarithm({0})",
    "tanh": "hyperbolic_tangent({0})",
    "sign": "sign({0})",
    "pow": "power({0}, {1})",
    "atan2": "arc_tangent({0}, {1})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "bias_correction": "bias_correction({0}, in.step)",
    "in_element_precision": "in_precision_of<Scalar>({0})",
    "step": "Wide(in.step)",
    "element_epsilon": "Wide(1) / Wide(u64(1) << (sizeof(Scalar) == 8 ? 52 : 23))",
    **{leaf: f"in.{leaf}" for leaf in ("lr", "size", "height", "width")},
    **{leaf: f"v.{leaf}" for leaf in ("param", "grad")},
}
_ON_ELEMENTS = _EXPRESSIONS | {"div": "quotient<F>({0}, {1})", "sqrt": "root<F>({0})"}


def emit(program: TracedProgram) -> str:
    writer = _Writer(program)
    parts = [f"// The rule {_label(program.name)}.", writer.rule()]
    for index, mean in enumerate(program.row_means):
        parts.append(writer.stage(f"RowMean{index}", {"v.terms[0]": mean.inputs[0]}))
    first_column_sum = 0
    for index, sums in enumerate(program.sums):
        terms = {f"v.terms[{at}]": each.inputs[0] for at, each in enumerate(sums.over_tensor)}
        terms |= {f"v.column_terms[{at}]": each.inputs[0] for at, each in enumerate(sums.down_columns)}
        facts = {
            "TERMS": len(sums.over_tensor),
            "NORMS": sum(1 << at for at, each in enumerate(sums.over_tensor) if each.op == "norm"),
            "MAXIMA": sums.measure.maxima,
            "COLUMN_TERMS": len(sums.down_columns),
            "FIRST_COLUMN_SUM": first_column_sum,
        }
        first_column_sum += len(sums.down_columns)
        early = [slot for slot, at in program.stored_early.items() if at == index]
        parts.append(writer.stage(f"Measure{index}", terms, early, index, facts))
    parts.append(writer.stage("Update", _results(program), program.slots_per("element", "row"), len(program.sums)))
    if columns := program.slots_per("column"):
        parts.append(writer.stage("UpdateColumns", {}, columns))
    return "\n\n".join(parts) + "\n"


def emit_halves(program: TracedProgram) -> tuple[str, int]:
    """Writes the update once more in two halves (csrc/cpu/halves.h), and counts the values that pass between them.

    The text is empty if the update is not worth cutting.
    """
    if (halves := program.cut_after_roots()) is None:
        return "", 0
    writer = _Writer(program, "Halfway", "is_on({})")
    handed = {f"v.handed[{at}]": each for at, each in enumerate(halves.handed)}
    early = halves.early_slots
    given = {program.new_slots[at]: f"v.state[{at}]" for at in early} | {each: to for to, each in handed.items()}
    first = writer.stage("UpToRoots", handed, early)
    second = writer.stage("AfterRoots", _results(program), halves.late_slots, given=given)
    return f"{first}\n\n{second}\n", len(halves.handed)


def member_for(program: TracedProgram, published: str) -> str:
    """The member of the program's Rule that holds the coefficient which it publishes under this name."""
    return _Writer(program).names[program.published[published]]


def _results(program: TracedProgram) -> dict[str, Node]:
    output = {"v.output": program.published["output"]} if "output" in program.published else {}
    return {"v.param": program.param, **output}


def _label(text: str) -> str:
    """Makes a user's name safe for the source, where it appears only as part of a lower-case identifier."""
    return re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_0123456789")[:40] or "unnamed"


def _bits(names: Sequence[str]) -> str:
    return " | ".join(dict.fromkeys(names)) or "0"


class _Writer:
    def __init__(self, program: TracedProgram, values: str = "Values", is_on: str = "{} != 0") -> None:
        self._program, self._values, self._is_on = program, values, is_on
        labels = {
            value: f"new_{_label(slot.name)}" for slot, value in zip(program.slots, program.new_slots, strict=True)
        }
        labels |= {value: name for name, value in program.published.items()} | {program.param: "new_param"}
        for each in program.nodes:
            if each.op == "slot":
                labels[each] = _label(program.slots[each.detail].name)
            elif each.op == "number" and program.numbers[each.detail].op == "keyword":
                labels[each] = _label(program.numbers[each.detail].detail[0])
        self.names = {each: f"{labels.get(each, each.op)}_{at}" for at, each in enumerate(program.nodes)}
        self._sources = {mean: f"v.row_means[{at}]" for at, mean in enumerate(program.row_means)}
        columns = [each for sums in program.sums for each in sums.down_columns]
        self._sources |= {each: f"v.column_sums[{at}]" for at, each in enumerate(columns)}
        for index, sums in enumerate(program.sums):
            for at, each in enumerate(sums.over_tensor):
                place = f"in.sums[{index}][{at}]"
                self._sources[each] = f"norm_from({place})" if each.op == "norm" else place

    def rule(self) -> str:
        """Writes the struct Rule: the coefficients, and the function that computes them for one tensor."""
        program = self._program
        results = {f"out.rule.{self.names[each]}": each for each in program.coefficients}
        results |= {f"out.state[{at}]": program.new_slots[at] for at in program.slots_per("tensor")}
        results |= {f"out.commons[{at}]": each for at, each in enumerate(program.new_commons)}
        results |= {"out.ratio": program.published["ratio"]} if program.has_ratio else {}
        body = [
            self._statement(each, "Wide")
            for each in in_order(results.values(), lambda it: () if it.op in TENSOR_SUMS else it.inputs)
            if each.op != "constant"
        ]
        body += ["TensorResults<Rule> out = {};"]
        body += [f"{target} = {self._operand(each, 'Wide')};" for target, each in results.items()]
        fields = [f"Scalar {self.names[each]};" for each in program.coefficients]
        members = ["typedef typename F::Scalar Scalar;", *fields]
        return _struct("Rule", members, "TensorResults<Rule> prepare(TensorInputs in)", [*body, "return out;"])

    def stage(
        self,
        name: str,
        results: Mapping[str, Node],
        slots: Sequence[int] = (),
        index: int = -1,
        facts: Mapping[str, int] = {},
        given: Mapping[Node, str] = {},
    ) -> str:
        """Writes the struct whose work on each element gives `results`, and the new values of `slots`.

        `index` numbers the passes. The nodes in `given` are not computed, but read from those members of `v`.
        """
        program = self._program
        slots = [at for at in slots if program.writes(at)]
        results = {**results, **{f"v.state[{at}]": program.new_slots[at] for at in slots}}
        earlier = {program.new_slots[at]: at for at, stored_in in program.stored_early.items() if stored_in < index}
        here = {program.new_slots[at]: at for at, stored_in in program.stored_early.items() if stored_in == index}
        body = []
        for each in program.within_a_pass(results.values(), given):
            if each in given and each.level > TENSOR:
                body.append(f"const Number {self.names[each]} = {given[each]};")
            elif each in earlier or each in here:
                is_stored = "F::EXACT_STATE" if each in earlier else "F::EXACT_STATE && again"
                body.append(self._statement(each, "Number", f"{is_stored} ? v.state[{(earlier | here)[each]}] : "))
            elif each.level == TENSOR:
                comparison = " != 0" if each.op in CONDITIONS else ""
                body.append(f"const auto {self.names[each]} = splat<Number>(c.{self.names[each]}){comparison};")
            elif each.op != "constant":
                body.append(self._statement(each, "Number"))
        body += [f"{target} = {self._operand(each, 'Number')};" for target, each in results.items()]

        def reads(stored: Mapping[Node, int]) -> str:
            needed = program.within_a_pass(results.values(), stored)
            places = [stored.get(each, each.detail) for each in needed if each.op == "slot" or each in stored]
            leaves = [each.op.upper() for each in needed if each.op in ("param", "grad")]
            return _bits([*leaves, *(f"STATE << {at}" for at in places)])

        def writes(exact: bool) -> str:
            written = [at for at in slots if program.stored_early.get(at, index) == index]
            written = written if exact else [] if here else slots
            return _bits([*(["PARAM"] if "v.param" in results else []), *(f"STATE << {at}" for at in written)])

        def by_state(exact: str, rounded: str) -> str:
            return exact if exact == rounded else f"F::EXACT_STATE ? {exact} : {rounded}"

        members = [
            "typedef typename F::Scalar Scalar;",
            "typedef typename F::Number Number;",
            f"enum {{ READS = {by_state(reads(earlier), reads({}))} }};",
            f"enum {{ WRITES = {by_state(writes(True), writes(False))} }};",
            f"enum {{ ROW_MEANS = {program.row_means_in(results.values())} }};",
            *([f"enum {{ {', '.join(f'{fact} = {value}' for fact, value in facts.items())} }};"] if facts else []),
        ]
        signature = f"{self._values}<Number> run(Rule<F> c, {self._values}<Number> v, bool{' again' if here else ''})"
        return _struct(name, members, signature, [*body, "return v;"])

    def _operand(self, node: Node, kind: str) -> str:
        if node.op != "constant":
            return self.names[node]
        # Constants are written in decimal. Python's shortest form reads back exactly, and Metal has no hex floats.
        return f"Wide({node.detail!r})" if kind == "Wide" else f"splat<Number>(Scalar({node.detail!r}))"

    def _statement(self, node: Node, kind: str, unless: str = "") -> str:
        if node in self._sources:
            expression = self._sources[node]
        elif node.op == "common":
            expression = f"in.commons[{node.detail}]"
        elif node.op in ("number", "slot"):
            owner = "in.numbers" if node.op == "number" else "in.state" if kind == "Wide" else "v.state"
            expression = f"{owner}[{node.detail}]"
        else:
            operands = [self._operand(each, kind) for each in node.inputs]
            if kind == "Number" and node.op == "where" and node.inputs[0].level == TENSOR:
                # A condition on the whole tensor becomes a branch, which spares the work of the side not taken.
                operands[0] = self._is_on.format(f"c.{operands[0]}")
            expression = (_ON_ELEMENTS if kind == "Number" else _EXPRESSIONS)[node.op].format(*operands)
        declared = "auto" if node.op in CONDITIONS else kind
        return f"const {declared} {self.names[node]} = {f'{unless}({expression})' if unless else expression};"


def _struct(name: str, members: Sequence[str], signature: str, body: Sequence[str]) -> str:
    lines = [*members, "", f"static {signature} {{", *(f"    {line}" for line in body), "}"]
    return "\n".join([f"template <class F> struct {name} {{", *(f"    {line}".rstrip() for line in lines), "};"])
