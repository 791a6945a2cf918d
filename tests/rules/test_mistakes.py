"""A mistake in a rule gets an error at the user's own line, which says what to write instead."""

import math
import numbers
from pathlib import Path

import pytest
import torch

from opforge import rules
from opforge.ops import FusedOptimizer
from opforge.rules import RuleError, Slot, rule

MISTAKES = {
    "if g > 0: p = -p": r"where\(condition",
    "if eps: p = -p": r"where\(condition",
    "p = p if s.step > 1 and g > 0 else g": r"& \| ~",
    "p = max(p, 0.5)": r"maximum\(a, b\)",
    "p = math.sqrt(p)": r"sqrt\(x\)",
    "p = p * float(s.step)": "functions of opforge.rules",
    "p = torch.sqrt(p)": r"torch's sqrt.*sqrt\(x\)",
    "p = torch.nn.functional.relu(p)": "torch's relu",
    "p = torch.ones(3) * p": "cannot compute with a Tensor",
    "p = g.abs()": "has no .abs",
    "s.m.mul_(0.9)": "has no .mul_",
    "p = p / p.shape[0]": "one element.*no .shape.*s.ndim",
    "p = p / g.numel()": "one element.*no .numel.*s.numel",
    "p = p if p.dtype else g": "every dtype.*no .dtype.*groups",
    "p = where((g > 0) & ~True, p, g)": "Write `not flag`",
    "p = where(~track | (g > 0), p, g)": "Write `not flag`",
    "p = where(~True, p, g)": "Write `not flag`",
    "p = where(s.step & 1, p, g)": "do not work on bits",
    "p = where(2 & (g > 0), p, g)": "do not work on bits",
    "p = g[0]": "cannot be indexed",
    "p = s.step % 2": "no such operator",
    "s.mm = g": r"Declare it: @rule\(mm=Slot\(\)\). Did you mean s.m\?",
    "p = s.other": "no slot s.other",
    "p = s.peak": "only when track is true",
    "s.step = 1": "counted for you",
    "s.size = g": r"one value for each tensor.*mean\(\)",
    "s.rows = column_mean(g)": r"row_mean\(\)",
    "s.m = None": "cannot compute with a NoneType",
    "m = s.m; m *= 0.9": "Assign to the slot itself",
}


def construct(body):
    source = f"""
@rule(m=Slot(), size=Slot("tensor"), rows=Slot("row"), peak=Slot(when="track"))
def mine(p, g, s, *, lr=0.1, eps=1e-8, track=False):
    {body}
"""
    names = {"math": math, "torch": torch, **vars(rules), "__name__": "mine"}
    exec(compile(source, "mine.py", "exec"), names)
    return type("Mine", (FusedOptimizer,), {"RULE": names["mine"]})([torch.ones(3)])


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_shown_at_its_line(line):
    with pytest.raises(RuleError, match=rf'^File "mine.py", line 4: .*{MISTAKES[line]}'):
        construct(f"{line}\n    return p")


@pytest.mark.parametrize("body", ["p -= g", "return p, s"])
def test_a_missing_return(body):
    with pytest.raises(RuleError, match=r'(?s)^File "mine.py", line 2: the rule mine returns .*`return p'):
        construct(body)


@pytest.mark.parametrize(
    ("define", "named"),
    [
        (lambda: Slot("rows"), "per='rows'"),
        (lambda: Slot(init="0"), "init must be a number"),
        (lambda: rule(Slot()), "needs a name"),
        (lambda: rule(m=Slot)(lambda p, g, s: p), r"Write m=Slot\(\)"),
        (lambda: rule(step=Slot())(lambda p, g, s: p), "named 'step'"),
        (lambda: rule(m=Slot(when="on"))(lambda p, g, s: p), "no keyword 'on'"),
        (lambda: rule(lambda p, g, *, lr: p), "must take p, g and s"),
        (lambda: rule(lambda p, g, s, **keywords: p), "each keyword by name"),
        (lambda: rule(**{f"s{at}": Slot() for at in range(17)})(lambda p, g, s: p), "at most 16"),
    ],
)
def test_a_wrong_declaration(define, named):
    with pytest.raises(RuleError, match=rf'^File ".*{Path(__file__).name}", line \d+: .*{named}'):
        define()


@pytest.mark.parametrize(
    ("value", "named"),
    [(lambda p, g, s: p, "Put @rule"), (rule(lambda p, g, s, seed=1: p), "'seed'"), (None, "has no rule")],
)
def test_a_wrong_class(value, named):
    with pytest.raises(TypeError, match=named):
        type("Mine", (FusedOptimizer,), {"RULE": value})([torch.ones(1)], {"lr": 1.0})


def test_a_rule_past_the_limit_is_refused():
    with pytest.raises(RuleError, match="Keep to 10000"):
        construct("for _ in range(6000): p = p * g + 1\n    return p")


def test_tracing_stops_at_the_limit():
    turns = []

    @rule
    def endless(p, g, s):
        for turn in range(30_000):
            turns.append(turn)
            p = p * g
        return p

    with pytest.raises(RuleError, match=rf"{Path(__file__).name}.*Keep to 10000"):
        endless.source()
    assert len(turns) <= 10_001
    assert rule(lambda p, g, s: p * g).source()  # the next rule has a count of its own


def stepped_once(function, **keywords):
    param = torch.zeros(2, requires_grad=True)
    param.grad = torch.tensor([1.0, -1.0])
    type("Mine", (FusedOptimizer,), {"RULE": rule(function)})([param], **keywords).step()
    return param.tolist()


@pytest.mark.parametrize(("limit", "expected"), [(0.5, [-0.5, 0.5]), ((-0.25, 0.5), [-0.5, 0.25]), (None, [-1, 1])])
def test_a_rule_may_ask_what_kind_of_value_a_keyword_has(limit, expected):
    def clipped(p, g, s, *, lr=1.0, limit=None):
        assert isinstance(lr, numbers.Real) and not isinstance(lr, (bool, str, torch.Tensor))
        if isinstance(limit, float):
            g = rules.where(limit, rules.clamp(g, -limit, limit**lr), g)
        elif isinstance(limit, tuple):
            g = rules.clamp(g, *limit)
        return p - lr * g

    assert stepped_once(clipped, limit=limit) == expected


@pytest.mark.parametrize(("flag", "expected"), [(True, [0, 0]), (False, [-1, 0])])
def test_a_bool_joins_a_condition(flag, expected):
    assert stepped_once(lambda p, g, s, flag=True: p - ((g > 0) & (not flag)), flag=flag) == expected
