"""Checkpoints of every released format must open, and go on as they did. Never rewrite those files.

`python tests/optimizers/test_released_checkpoints.py` (with tests/ on PYTHONPATH) saves a new format's.
"""

import copy
from pathlib import Path

import pytest
import torch
from support.cases import CASE
from support.checking import assert_same_bits, clone_params, everything

from opforge import ops
from opforge.ops.checkpoint import FORMAT

FOLDER = Path(__file__).parents[1] / "checkpoints"
MASTERS = {"master_weights": True, "stochastic_rounding": True, "seed": 3}
SAVED = {
    "adamw": {},
    "amsgrad": MASTERS,
    "transformers": {"stochastic_rounding": True, "grad_multiplier": 0.5},
    "cpu_adam": {"maximize": True},
    "sparse_adam": {"state_dtype": torch.float32},
    "row_wise": {},
    "lars": {"exclude_from_weight_decay": ["half"]},
    "lamb_apex": {},
    "lion": {"stochastic_rounding": True},
    "adagrad": {},
    "nesterov": MASTERS,
}


def step_with(optimizer, grads):
    for param, grad in zip(optimizer.param_groups[0]["params"], grads, strict=True):
        param.grad = grad.to(param.device)
    optimizer.step()


def save_current_format():
    records = {}
    for name, options in SAVED.items():
        params = [torch.nn.Parameter(torch.randn(3, 8, dtype=dtype)) for dtype in (torch.float32, torch.bfloat16)]
        optimizer = CASE[name].make(list(zip(["full", "half"], params, strict=True)), **options)
        grads = [torch.randn_like(param) for param in params]
        step_with(optimizer, grads)
        record = {"class": type(optimizer).__name__, "params": clone_params(params), "grads": grads}
        record |= {"checkpoint": copy.deepcopy(optimizer.state_dict()), "loaded": everything(optimizer)}
        step_with(optimizer, grads)
        records[name] = record | {"stepped": everything(optimizer)}
    with (FOLDER / f"format{FORMAT}.pt").open("xb") as file:
        torch.save(records, file)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("name", SAVED)
def test_opens_whole_and_takes_the_same_next_step(backend, version, name):
    record = torch.load(FOLDER / f"format{version}.pt", weights_only=True)[name]
    optimizer = getattr(ops, record["class"])(clone_params(record["params"], backend.device))
    optimizer.load_state_dict(record["checkpoint"])
    assert_same_bits(everything(optimizer), record["loaded"])
    step_with(optimizer, record["grads"])
    backend.assert_ran(optimizer)
    stepped, expected = everything(optimizer), record["stepped"]
    if "1.master" in expected:
        # The noise hashes the master's bits, whose last may differ between backends.
        same = stepped["1.master"] == expected["1.master"]
        assert same.float().mean() > 0.5
        stepped["1.param"], expected["1.param"] = stepped["1.param"][same], expected["1.param"][same]
    # Far below one step of bf16, so that a change in the rounding noise would show.
    torch.testing.assert_close(stepped, expected, rtol=1e-5, atol=1e-6)


if __name__ == "__main__":
    save_current_format()
