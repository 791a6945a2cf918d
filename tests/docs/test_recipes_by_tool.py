"""The manual's lines for timm and for kohya's scripts, read from the page itself."""

import ast
import copy
import pkgutil
import re
import shlex
import sys
from pathlib import Path

import torch
from support.peers import timms_optimizers

from opforge import ops

PAGE = (Path(__file__).parents[2] / "docs/trainers.md").read_text()


def block_under(heading):
    return re.search(rf"^## {heading}\n.*?^```\w+\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)[1]


def train(model, optimizer):
    torch.manual_seed(0)
    for _ in range(3):
        model(torch.randn(4, 64, dtype=model.weight.dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_timms_factory_makes_ours_with_its_own_groups(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm.optim", timm := timms_optimizers())
    model = torch.nn.Linear(64, 64)
    twin, names = copy.deepcopy(model), {"model": model}
    exec(block_under("timm"), names)
    train(model, optimizer := names["optimizer"])
    train(twin, timm.create_optimizer_v2(twin, "adamw", lr=1e-3, weight_decay=0.05))
    assert type(optimizer) is ops.AdamW and optimizer.backends == {"cpu"}
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0, 0.05]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)


def test_kohyas_arguments_are_a_dotted_name_and_literals():
    """sd-scripts is in no package registry. This reads the two flags as it does."""
    words = shlex.split(block_under("kohya's scripts").replace("\\\n", ""))
    cls = pkgutil.resolve_name(words[words.index("--optimizer_type") + 1])
    pairs = (word.split("=") for word in words[words.index("--optimizer_args") + 1 :])
    model = torch.nn.Linear(64, 64).bfloat16()
    optimizer = cls([{"params": model.parameters()}], lr=1e-3, **{key: ast.literal_eval(text) for key, text in pairs})
    train(model, optimizer)
    assert optimizer.backends == {"cpu"} and "exp_avg_sq:squares" in optimizer.state[model.weight]
