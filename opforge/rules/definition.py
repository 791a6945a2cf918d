"""`@rule`: turns a Python function and its slots into programs."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, overload

from . import cpp, graph, staged
from .encodings import OVER, Encodings
from .graph import LEVELS, TENSOR, Node, in_order, node
from .program import MAX_SLOTS, SlotLayout
from .schedule import TracedProgram
from .staged import StagedProgram
from .state import GRAD, PARAM, Slot, State
from .trace import MOST_DIMENSIONS, RuleError, Value, as_number, refuse, tracing

REQUIRED = inspect.Parameter.empty
_RESERVED: tuple[str, ...] = ("step", "param", "grad", "output")
_RESERVED += ("master", "master_low", "master_rounding", "block_phases")
_RESERVED += ("state1", "state2", "error_bits")  # These keys identify other libraries' checkpoints.

RuleProgram = TracedProgram | StagedProgram


class _Trace(NamedTuple):
    """What one call of a rule gave. Calls that give equal traces share a program."""

    param: Node
    slots: tuple[tuple[str, Node], ...]
    commons: tuple[tuple[str, Node], ...]
    totals: tuple[Node, ...]
    published: tuple[tuple[str, Node], ...]


class TracedRule:
    """`@rule` returns this object. It is traced once for each combination of its keywords that are not numbers."""

    def __init__(self, function: Callable[..., Any], slots: Mapping[str, Slot]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.slots = function, dict(slots)
        self.name: str = getattr(function, "__name__", "rule")
        parameters = list(inspect.signature(function).parameters.values())
        self.keywords = {each.name: each.default for each in parameters[3:]}
        """This maps each keyword of the function to its default, or to REQUIRED."""
        self.commons = tuple(name for name, slot in slots.items() if getattr(slot, "per", None) == "optimizer")
        """The names of the slots that hold one number for the whole optimizer."""
        self._stored = {name: slot for name, slot in slots.items() if name not in self.commons}
        self._programs: dict[Any, tuple[RuleProgram, ...]] = {}
        self._stages: dict[_Trace, TracedProgram] = {}
        self._by_trace: dict[_Trace, RuleProgram] = {}
        positional = [each for each in parameters[:3] if each.kind <= each.POSITIONAL_OR_KEYWORD]
        if len(positional) != 3 or any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
            self._refuse("must take p, g and s, and then each keyword by name: (p, g, s, *, lr=1e-3).")
        if len(slots) > MAX_SLOTS:
            self._refuse(f"has {len(slots)} slots. Keep at most {MAX_SLOTS}.")
        for name, slot in slots.items():
            if not isinstance(slot, Slot):
                self._refuse(f"declares {name}={slot!r}. Write {name}=Slot().")
            if name in _RESERVED or name.startswith("_"):
                self._refuse(f"cannot have a slot named {name!r}, which opforge uses. Rename it.")
            if name in self.commons and name in (*self.keywords, "lr", "params", "param_names"):
                self._refuse(f"keeps s.{name} in the optimizer's groups, which have that key already. Rename it.")
            if slot.when is not None and slot.when not in self.keywords.keys() - {"lr"}:
                self._refuse(f"has no keyword {slot.when!r} to decide whether s.{name} exists. Add one.")
            if slot.encoding is not None and slot.encoding.startswith(OVER):
                other = slots.get(slot.encoding.removeprefix(OVER))
                is_coded = isinstance(other, Slot) and other.per == "element" and not other.weights
                if not (other and is_coded and other.squares and other.encoding in (None, "squares")) or slot.squares:
                    self._refuse(
                        f"gives s.{name} encoding={slot.encoding!r}, which is for a slot with a sign, and must name "
                        "a per-element slot of squares in 8 bits. Name one, or leave the encoding out."
                    )

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Calls the plain function, so that one rule can build on another."""
        return self.function(*arguments, **keywords)

    def __reduce__(self) -> Any:
        return TracedRule, (self.function, self.slots)

    @property
    def hyperparameters(self) -> tuple[str, ...]:
        """The names of the keywords that have no default, other than `lr` and `weight_decay`."""
        required = (name for name, default in self.keywords.items() if default is REQUIRED)
        return tuple(name for name in required if name not in ("lr", "weight_decay"))

    def slot_names(self, keywords: Mapping[str, Any]) -> tuple[str, ...]:
        """Returns the names of the parameters' slots that exist under these keywords."""
        values = {**self.keywords, **keywords}
        return tuple(name for name, slot in self._stored.items() if slot.when is None or values[slot.when])

    def source(self, **keywords: Any) -> str:
        """Returns the C++ that all three drivers compile for a matrix, for the defaults or for the given keywords."""
        program = self.program(keywords)
        stages = (program.first, program.second) if isinstance(program, StagedProgram) else (program,)
        return "\n".join(cpp.emit(each) for each in stages if isinstance(each, TracedProgram))

    def program(self, keywords: Mapping[str, Any] = {}, slot_count: int | None = None) -> RuleProgram:
        """Returns the program for a matrix under these keywords."""
        return self.programs(keywords, slot_count)[:3][-1]

    def programs(self, keywords: Mapping[str, Any] = {}, slot_count: int | None = None) -> tuple[RuleProgram, ...]:
        """Returns the programs for tensors of 0, 1, ... dimensions. The last one also serves all that have more.

        `slot_count` overrides the slots' `when`, for callers that pass their state by position.
        """
        values = {name: 1.0 if default is REQUIRED else default for name, default in self.keywords.items()}
        values |= keywords
        if unknown := sorted(values.keys() - self.keywords.keys()):
            raise ValueError(f"the rule {self.name} reads {tuple(self.keywords)}, but was given {unknown[0]!r}")
        names = self.names_by_position(values, slot_count)
        if names != self.slot_names(values):
            truths = {slot.when: name in names for name, slot in self.slots.items() if slot.when}
            values |= {name: truth for name, truth in truths.items() if isinstance(values[name], bool)}
        key = (names, *(_trace_key(value) for name, value in values.items() if name != "lr"))
        return self._programs.get(key) or self._programs.setdefault(key, self._trace_each(values, names))

    def names_by_position(self, keywords: Mapping[str, Any], slot_count: int | None) -> tuple[str, ...]:
        """Returns the slots that a caller's state tensors stand for."""
        if slot_count in (None, len(names := self.slot_names(keywords))):
            return names
        names = tuple(self._stored)[:slot_count]
        if slot_count != len(names) or any(slot.when is None for slot in list(self._stored.values())[slot_count:]):
            raise ValueError(f"the rule {self.name} does not keep {slot_count} state tensors: {list(self._stored)}")
        return names

    def bind(self, keywords: Mapping[str, Any], slot_count: int) -> list[tuple[RuleProgram, tuple[float, ...]]]:
        """Returns each of `programs` with the numbers that it is given at run time."""
        if missing := [name for name in self.hyperparameters if name not in keywords]:
            raise ValueError(f"the rule {self.name} reads {missing[0]}, but was given only {tuple(keywords)}")
        own = {name: value for name, value in keywords.items() if name != "weight_decay" or name in self.keywords}
        programs, values = self.programs(own, slot_count), self.keywords | own
        bound = {each: (each.under(values), each.numbers_for(values)) for each in set(programs)}
        return [bound[each] for each in programs]

    def _trace_each(self, keywords: Mapping[str, Any], names: tuple[str, ...]) -> tuple[RuleProgram, ...]:
        first, has_read_ndim = self._trace(keywords, names, 0)
        others = (self._trace(keywords, names, ndim)[0] for ndim in range(1, MOST_DIMENSIONS + 1) if has_read_ndim)
        traces = [first, *others]
        if len({len(each.totals) for each in traces}) > 1:
            self._refuse("calls total_of_all more often for some shapes than for others. Give it 0 for the others.")
        if len(set(map(_new_commons, traces))) > 1:
            self._refuse(
                "gives a slot for the whole optimizer another value for some shapes than for others. Assign it outside "
                "the test of s.ndim, and let only the argument of total_of_all depend on the shape."
            )
        if has_read_ndim:
            traces = list(map(_without_idle_slots, traces))
        for trace in traces:
            if trace not in self._by_trace:
                self._by_trace.setdefault(trace, self._scheduled(trace))
        return tuple(self._by_trace[trace] for trace in traces)

    def _trace(self, keywords: Mapping[str, Any], names: tuple[str, ...], ndim: int) -> tuple[_Trace, bool]:
        """Calls the function. It also returns whether that has asked for the number of dimensions."""
        arguments = {name: _stand_in(value, (name,)) for name, value in keywords.items()}
        if "lr" in arguments:  # The rate may be a tensor on the device, where the host cannot compute with it.
            arguments["lr"] = Value(node("lr", level=TENSOR))
        for name, slot in self.slots.items():
            if slot.when and isinstance(arguments[slot.when], Value):
                arguments[slot.when].truth = name in names
        new = {name: Value(node("slot", level=LEVELS[self.slots[name].per], detail=name)) for name in names}
        new |= {name: Value(node("common", level=TENSOR, detail=at)) for at, name in enumerate(self.commons)}
        state = State(self.slots, new)
        with tracing(ndim) as seen:
            result = self.function(Value(PARAM), Value(GRAD), state, **arguments)
        if not isinstance(result, (Value, numbers.Real)):
            self._refuse(f"returns {'nothing' if result is None else result!r}. End it with `return p - ...`.")
        for name, value in new.items():
            if value.updated_in_place_at:
                raise RuleError(
                    f"{value.updated_in_place_at}: this changes a variable, and leaves s.{name} as it was. "
                    f"Assign to the slot itself: s.{name} = ..."
                )
        slots, commons = (tuple((name, new[name].node) for name in own) for own in (names, self.commons))
        published = tuple(vars(state)["_published"].items())
        return _Trace(as_number(result), slots, commons, tuple(seen.totals), published), seen.has_read_ndim

    def _scheduled(self, trace: _Trace) -> RuleProgram:
        roots = [trace.param, *(value for _, value in (*trace.slots, *trace.commons)), *trace.totals]
        if not any(each.op == "orthogonal" for each in in_order(roots)):
            return self._one_program(trace)
        if trace.commons or trace.totals:
            self._refuse("cannot have both orthogonalize and values of the whole optimizer. Drop one of them.")

        def stage(param: Node, slots: Mapping[str, Node]) -> TracedProgram:
            key = _Trace(param, tuple(slots.items()), (), (), ())
            return self._stages.get(key) or self._stages.setdefault(key, self._one_program(key))

        return staged.cut(trace.param, dict(trace.slots), stage, self._refuse)

    def _one_program(self, trace: _Trace) -> TracedProgram:
        slots = {name: self.slots[name] for name, _ in trace.slots}
        places = {name: at for at, name in enumerate(slots)}

        def numbered(*roots: Node) -> list[Node]:
            return graph.rewritten(
                roots, lambda it: node("slot", level=it.level, detail=places[it.detail]) if it.op == "slot" else None
            )

        results = numbered(trace.param, *(value for _, value in trace.slots))
        published, commons = ({name: numbered(it)[0] for name, it in own} for own in (trace.published, trace.commons))
        layouts = tuple(SlotLayout(name, slot.per, slot.weights, slot.squares) for name, slot in slots.items())
        encodings = Encodings(layouts, [slot.encoding for slot in slots.values()], results, self.keywords)
        published |= encodings.guides
        return TracedProgram(self.name, encodings.slots, results, published, commons, numbered(*trace.totals))

    def _refuse(self, message: str) -> NoReturn:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        place = f'File "{code.co_filename}", line {code.co_firstlineno}: ' if code else ""
        raise RuleError(f"{place}the rule {self.name} {message}")


@overload
def rule(**slots: Slot) -> Callable[[Callable[..., Any]], TracedRule]: ...
@overload
def rule(function: Callable[..., Any], /) -> TracedRule: ...


def rule(*misplaced: Any, **slots: Slot) -> Any:
    """Makes a fused optimizer's rule of `function(p, g, s, *, lr=..., ...)`. Each keyword declares a slot.

    `p` is the weight, `g` its gradient and `s.step` its count of updates, from 1. The function assigns to
    `s.<slot>` and returns the new weight::

        @rule(momentum=Slot())
        def heavy_ball(p, g, s, *, lr=0.1, beta=0.9):
            s.momentum = beta * s.momentum + g
            return p - lr * s.momentum
    """
    if len(misplaced) == 1 and callable(misplaced[0]):
        return TracedRule(misplaced[0], slots)
    if misplaced:
        refuse("each slot needs a name. Write @rule(exp_avg=Slot()).")
    return functools.partial(TracedRule, slots=slots)


def _new_commons(trace: _Trace) -> tuple[Node, ...]:
    """The optimizer's new slots, with each sum over all parameters known only by its number."""

    def total(each: Node) -> Node | None:
        return node("total", level=TENSOR, detail=each.detail) if each.op == "sum_of_all" else None

    return tuple(graph.rewritten([value for _, value in trace.commons], total))


def _without_idle_slots(trace: _Trace) -> _Trace:
    """A tensor has none of the slots that only the branches for other shapes use."""
    assigned = {name: new for name, new in trace.slots if (new.op, new.detail) != ("slot", name)}
    roots = [trace.param, *assigned.values(), *(value for _, value in trace.commons), *trace.totals]
    used = assigned.keys() | {each.detail for each in in_order(roots) if each.op == "slot"}
    return trace._replace(slots=tuple(each for each in trace.slots if each[0] in used))


def _trace_key(value: Any) -> Any:
    """Returns the part of a keyword's value on which a trace depends. All numbers give the same trace."""
    if isinstance(value, (tuple, list)):
        return tuple(map(_trace_key, value))
    return value if value is None or isinstance(value, (bool, str)) else float


def _stand_in(value: Any, path: tuple[Any, ...]) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(_stand_in(item, (*path, index)) for index, item in enumerate(value))
    return Value(node("keyword", level=graph.GROUP, detail=path)) if _trace_key(value) is float else value
