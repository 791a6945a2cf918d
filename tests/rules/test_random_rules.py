"""Seeded random rules, on every backend, against the same expressions evaluated in float64."""

import random
from types import SimpleNamespace

import pytest
import torch
from support.checking import exact, give_grads, make_params

from opforge import rules
from opforge.ops import FusedOptimizer
from opforge.rules import Slot, rule

SLOTS = {"a": "element", "b": "element", "across": "row", "down": "column", "whole": "tensor"}
KEYWORDS = {"lr": 0.3, "rate": 0.7, "pair": (0.4, -1.3)}
SHAPES = [(), (5,), (0, 3), (3, 1), (2, 3, 8), (70, 19), (3, 1100)]


def as_matrices(tensor):
    return tensor if tensor.dim() > 1 else tensor.reshape(-1, 1)


def number(value):
    return torch.as_tensor(value, dtype=torch.float64)


def over(dim):
    return lambda x: number(x).mean(dim, keepdim=True) if number(x).dim() else number(x)


IN_FLOAT64 = SimpleNamespace(
    **{
        name: lambda x, name=name: getattr(number(x), name)()
        for name in ("sqrt", "rsqrt", "exp", "log", "tanh", "sign")
    },
    **{
        name: lambda a, b, name=name: getattr(torch, name)(number(a), number(b))
        for name in ("atan2", "maximum", "minimum")
    },
    lerp=lambda a, b, weight: a + weight * (b - a),
    where=lambda condition, a, b: torch.where(condition, number(a), number(b)),
    clamp=lambda x, low, high: number(x).clamp(low, high),
    total=lambda x: number(x).sum(),
    mean=lambda x: number(x).mean(),
    norm=lambda x: number(x).square().sum().sqrt(),
    largest=lambda x: number(x).max() if number(x).numel() else number(0),
    row_mean=over(-1),
    column_mean=over(-2),
)

# Each keeps values near 1 and is continuous, so that float32 stays within a few hundred roundings of float64.
# Tests and signs look only at stored numbers, which both sides have exactly.
FORMS = [
    "({0} + {1}) / 2",
    "({0} - {1}) * 0.5",
    "f.tanh({0} * {1})",
    "{0} / (1 + {1} ** 2)",
    "-{0}",
    "abs({0})",
    "f.sqrt(abs({0}) + 0.5)",
    "f.rsqrt({0} * {0} + 1)",
    "f.exp(-abs({0}))",
    "f.log(1.5 + abs({0}))",
    "f.atan2({0}, 1 + abs({1}))",
    "(1 + abs({0})) ** -1.5",
    "(2 + f.tanh({0})) ** f.tanh({1}) / 2",
    "f.tanh({0}) ** 3",
    "f.lerp({0}, {1}, rate)",
    "f.maximum({0}, {1})",
    "f.minimum({0}, 0.25)",
    "f.clamp({0}, -0.5, 0.75)",
    "f.sign({stored}) * {0}",
    "f.where({stored} > 0, {0}, {1})",
    "f.where(({stored} <= 0.5) & ~(s.step == 2) | (s.whole != s.whole), {0}, {1})",
    "f.where((s.step >= 2) | (rate < 0.1), {0}, {1})",
    "({stored} < pair[0]) * {0}",
    "{0} * (1 - rate**s.step)",
    "{0} * s.columns / (s.rows + s.columns) + 1 / s.numel",
    "{0} if s.ndim > 1 else {1} / 2",
    "f.tanh(f.total_of_all({0} + 0 * g) / 999 + s.shared)",
]
OVER_THE_TENSOR = ["f.mean({0})", "f.tanh(f.total(abs({0})) / 50)", "f.tanh(f.norm({0}) / 9)", "f.tanh(f.largest({0}))"]
OVER_LINES = ["f.row_mean({0})", "f.column_mean({0})"]


def random_source(seed):
    """Even seeds have no rows or columns, and so take the dense kernels."""
    chance = random.Random(seed)
    slots = {name: per for name, per in SLOTS.items() if seed % 2 or per in ("element", "tensor")}
    reductions = OVER_THE_TENSOR + OVER_LINES * 2 * (seed % 2)
    names = ["p", "g", *(f"s.{name}" for name in slots)]
    lines = ["def update(f, p, g, s, lr, rate, pair):"]

    def operand():
        return chance.choice(names[-6:] if chance.random() < 0.7 else [*names, "(g * lr)", "(p * pair[1])"])

    # Every form is used by one of each three seeds in a row.
    forms = [*FORMS[seed % 3 :: 3], *chance.sample(FORMS, 4), *reductions]
    for index, form in enumerate(chance.sample(forms, len(forms))):
        lines.append(f"    x{index} = {form.format(operand(), operand(), stored=chance.choice('pg'))}")
        names.append(f"x{index}")
        if chance.random() < 0.15:
            lines.append(f"    s.{chance.choice('ab')} = f.lerp(s.{chance.choice('ab')}, x{index}, 0.5) + 0 * g")
    narrowing = {
        "element": "{} + 0 * g",
        "row": "f.row_mean({})",
        "column": "f.column_mean({})",
        "tensor": "f.mean({})",
    }
    for name, per in slots.items():
        if name != "a":
            lines.append(f"    s.{name} = (s.{name} + {narrowing[per].format(operand())}) / 2")
    lines.append("    s.a = s.a + 0 * g")
    lines.append(f"    s.shared = s.shared / 2 + f.total_of_all(abs({operand()}) + 0 * g) / 9999")
    results = [name for name in names if name.startswith("x")]
    return "\n".join([*lines, f"    return p - ({' + '.join(results)}) / 4"]), slots


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.thorough_if(lambda backend: backend.id == "metal_stand_in")
def test_a_random_rule_matches_float64(backend, seed):
    source, slots = random_source(seed)
    exec(source, namespace := {})
    update = namespace["update"]

    @rule(**{name: Slot(per, init=0.25) for name, per in slots.items()}, shared=Slot("optimizer", init=0.5))
    def random_rule(p, g, s, *, lr, rate, pair):
        return update(rules, p, g, s, lr, rate, pair)

    params = make_params(SHAPES, backend)
    optimizer = type("Random", (FusedOptimizer,), {"RULE": random_rule})(params, **KEYWORDS)
    for step in (1, 2, 3):
        give_grads(params)
        before = {p: (exact(p), {name: exact(value) for name, value in optimizer.state[p].items()}) for p in params}
        shared = float(optimizer.param_groups[0]["shared"])
        optimizer.step()
        backend.assert_ran(optimizer)

        def in_float64(param, totals, step=step, shared=shared, before=before):
            """The expected tensors, and this parameter's share of each total."""
            weights, old = before[param]
            old = {name: old.get(name, number(0.25)) for name in slots}
            s = SimpleNamespace(**{name: as_matrices(it) if it.dim() else it for name, it in old.items()})
            s.step, s.shared, s.ndim, s.numel = number(step), number(shared), param.dim(), number(param.numel())
            s.rows, s.columns = map(number, as_matrices(weights).shape[-2:])
            shares = []

            def total_of_all(x):
                shares.append(x.sum())
                return totals[len(shares) - 1] if len(shares) <= len(totals) else number(0)

            functions = SimpleNamespace(**vars(IN_FLOAT64), total_of_all=total_of_all)
            for name in (name for name in slots if slots[name] != "tensor"):
                setattr(s, name, getattr(s, name).expand_as(as_matrices(optimizer.state[param][name])))
            new = update(functions, as_matrices(weights), as_matrices(exact(param.grad)), s, **KEYWORDS)
            return {"param": new, **{name: getattr(s, name) for name in (*slots, "shared")}}, shares

        filled, totals = [param for param in params if param.numel()], []
        for at in range(source.count("total_of_all")):
            totals.append(sum(in_float64(param, totals)[1][at] for param in filled))
        for param in filled:
            actual = {"param": param, "shared": optimizer.param_groups[0]["shared"]}
            actual = {name: exact(it) for name, it in (actual | optimizer.state[param]).items() if name != "step"}
            actual = {name: as_matrices(value) for name, value in actual.items()}
            expected = in_float64(param, totals)[0]
            expected = {name: number(expected[name]).expand_as(value) for name, value in actual.items()}
            torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, msg=lambda text: f"{text}\n{source}")
