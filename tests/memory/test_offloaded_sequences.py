"""Random sequences of steps, accumulation, evaluation, exceptions, saves and loads, on an offloaded model."""

import pytest
from offloaded_sequences import OffloadedSequence
from support.peers import MUONS, USUAL, Followed
from support.storage import STORAGES

OPTIMIZERS = {each.id: each for each in (Followed("adamw", "AdamW", {"lr": 0.01}), *USUAL, *MUONS)}
USUAL_RUNS = [
    ("adamw", "fp32", "in_backward"),
    ("adamw", "compact", "after"),
    ("adamw", "compact", "in_backward"),
    ("prodigy", "stochastic_bf16", "after"),
    ("prodigy_plus", "fp32", "in_backward"),
    ("muon", "fp32", "after"),
]
"""Other tests build the same kernels."""
ALL_RUNS = [
    (name, storage, when)
    for name in OPTIMIZERS
    for storage in STORAGES
    for when in ("after", "in_backward")
    if (name, when) != ("prodigy", "in_backward")
]


@pytest.mark.parametrize(
    ("name", "storage", "when"),
    [pytest.param(*run, marks=() if run in USUAL_RUNS else pytest.mark.thorough) for run in ALL_RUNS],
)
def test_a_random_offloaded_sequence(place, name, storage, when):
    OffloadedSequence(place, OPTIMIZERS[name], storage, when == "in_backward", seed=0).run(events=30)
