"""Users' rules in 8 bits: each slot gets an encoding in which one unusual element cannot spoil its block."""

import math

import pytest
import torch
from support.checking import assert_same_bits
from support.compact import EIGHT_BIT, encodings
from support.traced import ADABELIEF, CAUTIOUS

from opforge import ops
from opforge.rules import Slot, lerp, minimum, rule, sqrt, where

MOMENTS = {"m": Slot(), "v": Slot(squares=True)}


@rule(**MOMENTS)
def scaled_adam(p, g, s, *, lr=1.0, decay=0.1):
    g = g + decay * p
    s.m, s.v = 0.9 * s.m + g / 10, 0.99 * s.v + 0.01 * g * g + 1e-16
    return p - lr * s.m / sqrt(s.v)


@rule(**MOMENTS)
def fourth_power(p, g, s, *, lr=1.0):
    s.m, s.v = lerp(s.m, g, 0.1), lerp(s.v, g**4, 0.01)
    return p - lr * s.m / (sqrt(sqrt(s.v)) + 1e-30)


@rule(**MOMENTS)
def frozen_variance(p, g, s, *, lr=1.0):
    s.m, s.v = lerp(s.m, g, 0.1), where(s.step < 20, lerp(s.v, g * g, 0.01), s.v)
    return p - lr * s.m / sqrt(s.v)


@rule(**MOMENTS)
def centred(p, g, s, *, lr=1.0):
    s.m, s.v = lerp(s.m, g, 0.01), lerp(s.v, g * g, 0.01)
    return p - lr * g / (sqrt(s.v - s.m * s.m) + 1e-8)


@rule(least=Slot(init=math.inf), first=Slot())
def keeping(p, g, s, *, lr=1.0):
    s.least, s.first = minimum(s.least, abs(g)), where(s.step == 1, g, s.first)
    return p - lr * (s.least + s.first)


def start(function, **options):
    cls = type("Own", (ops.FusedOptimizer,), {"RULE": function})
    param = torch.nn.Parameter(torch.zeros(512))
    return param, cls([param], **EIGHT_BIT, **options)


def moves(param, optimizer, gradient, steps):
    for _ in range(steps):
        before, param.grad = param.detach().clone(), gradient()
        optimizer.step()
        yield (param.detach() - before).abs()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (scaled_adam, ["over_v", "squares"]),
        (CAUTIOUS.cls.RULE, ["over_exp_avg_sq", "squares"]),
        (ADABELIEF.cls.RULE, ["signed", "squares"]),
        (fourth_power, ["signed", "squares"]),
        (frozen_variance, ["signed", "squares"]),
        (keeping, ["signed", "signed"]),
        (centred, []),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_choice(monkeypatch, function, expected):
    monkeypatch.setenv("OPFORGE_FALLBACK", "always")
    param, optimizer = start(function)
    list(moves(param, optimizer, lambda: torch.randn(512), 1))
    assert list(encodings(optimizer.state[param]).values()) == expected


def test_a_tiny_neighbour_inflates_no_update():
    sizes = torch.full((512,), 1e-2)
    sizes[::128] = 1e-7
    param, optimizer = start(fourth_power)
    assert max(each.max() for each in moves(param, optimizer, lambda: sizes * torch.randn(512), 300)) < 2
    assert optimizer.backends == {"cpu"}


def test_a_centred_variance_stays_positive():
    means, (param, optimizer) = torch.randn(512), start(centred)
    assert all(each.isfinite().all() for each in moves(param, optimizer, lambda: means + 0.3 * torch.randn(512), 500))


def test_infinity_is_kept_and_a_held_value_stays():
    param, optimizer = start(keeping)
    list(moves(param, optimizer, lambda: torch.randn(512), 2))
    first = optimizer.full_state(param)["first"]
    list(moves(param, optimizer, lambda: torch.randn(512), 300))
    assert param.isfinite().all()
    assert_same_bits(optimizer.full_state(param)["first"], first)


def test_a_remainder_is_ignored_once_the_model_is_fp32():
    model = torch.nn.Linear(8, 8, dtype=torch.bfloat16)
    optimizer = ops.AdamW(model.parameters(), master_bits=32)
    for dtype in (torch.bfloat16, torch.float32):
        model.to(dtype)(torch.ones(8, dtype=dtype)).sum().backward()
        optimizer.step()
    assert_same_bits(optimizer.master_state_dict(model), model.state_dict())


@pytest.mark.parametrize("options", [{"master_weights": True}, {"master_bits": 32}])
def test_a_split_master_converts_when_the_model_is_loaded_second(options):
    old, new = (torch.nn.Linear(8, 8, dtype=torch.bfloat16) for _ in range(2))
    first, second = ops.AdamW(old.parameters(), master_bits=24), ops.AdamW(new.parameters(), **options)
    old(torch.ones(8, dtype=torch.bfloat16)).sum().backward()
    first.step()
    second.load_state_dict(first.state_dict())
    new.load_state_dict(old.state_dict())
    second.param_groups[0]["lr"], new.weight.grad = 0.0, torch.ones_like(new.weight)
    second.step()
    assert_same_bits(second.master_state_dict(new), first.master_state_dict(old))
