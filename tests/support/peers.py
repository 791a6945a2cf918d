"""Other libraries' optimizers, for tests that compare with them."""

import functools
import importlib
import importlib.util
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from opforge import ops
from opforge.catalog import ENTRIES
from support import reference
from support.checking import exact


@functools.cache
def timms_optimizers():
    """`timm.optim`. `make test` installs timm apart and without torchvision, which the rest of timm needs."""
    if importlib.util.find_spec("timm") and importlib.util.find_spec("torchvision"):
        return importlib.import_module("timm.optim")
    spec = importlib.machinery.PathFinder.find_spec("timm", [str(Path(sys.prefix, "peers"))])
    if spec is None:
        pytest.skip("needs timm")
    sys.modules.update({"timm": importlib.util.module_from_spec(spec), "timm.models": mock.Mock()})
    try:
        return importlib.import_module("timm.optim")
    finally:
        del sys.modules["timm"], sys.modules["timm.models"]  # transformers would take them for a whole timm.


class Followed(NamedTuple):
    """One of our optimizers, with keywords under which its adaptive parts move within a few dozen steps."""

    id: str
    name: str
    keywords: dict

    @property
    def ours(self):
        return getattr(ops, self.name)

    @property
    def theirs(self):
        library, _, name = next(each.replaces for each in ENTRIES if each.name == self.name).partition(":")
        return getattr(timms_optimizers() if library == "timm.optim" else pytest.importorskip(library), name)

    def make(self, params, cls=None, **options):
        optimizer = (cls or self.ours)(params, **self.keywords | options)
        getattr(optimizer, "train", int)()
        return optimizer


class FollowedByFormula(Followed):
    """No package computes these in float64: torch's Muon iterates in bf16, and NorMuon has no package."""

    @property
    def theirs(self):
        return functools.partial(_ByFormula, formula=getattr(reference, self.name.lower()))


class _ByFormula(torch.optim.Optimizer):
    def __init__(self, params, formula, **options):
        super().__init__(params, options)
        self._formula = formula

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            options = {name: value for name, value in group.items() if name != "params"}
            for param in (each for each in group["params"] if each.grad is not None):
                state = self.state[param] = defaultdict(int, self.state[param])
                state["step"] += 1
                weights, slots = self._formula(param, param.grad, state, state["step"], **options)
                param.copy_(weights)
                state |= slots


_FIXED_RATE = {"lr": 0.01, "relative_step": False, "scale_parameter": False}
_NO_TRITON = {"triton": False}  # Where Triton is installed, optimi would use it even for CPU tensors.
_SLOW_PRODIGY = {"decouple": False, "use_bias_correction": True, "safeguard_warmup": True, "growth_rate": 1.5}
USUAL = [
    Followed("adan", "Adan", {"lr": 0.01}),
    Followed("adopt", "ADOPT", {"lr": 0.01}),
    Followed("came", "CAME", {"lr": 0.003}),
    Followed("prodigy", "Prodigy", {"d0": 1e-4}),
    Followed("prodigy_plus", "ProdigyPlusScheduleFree", {"d0": 1e-3}),
    Followed("radam_schedule_free", "RAdamScheduleFree", {"lr": 0.1}),
    Followed("stable_adamw", "StableAdamW", _NO_TRITON | {"lr": 0.01}),
    Followed("adafactor", "TransformersAdafactor", {}),
]
MUONS = [FollowedByFormula("muon", "Muon", {"lr": 0.02}), FollowedByFormula("normuon", "NorMuon", {"lr": 0.02})]
MODES = [
    Followed("adan_cautious", "Adan", {"lr": 0.01, "no_prox": True, "caution": True}),
    Followed(
        "adopt_decoupled", "ADOPT", {"lr": 0.01, "decoupled": True, "corrected_weight_decay": True, "clip_exp": None}
    ),
    Followed("adopt_cautious", "ADOPT", {"lr": 0.01, "caution": True}),
    Followed(
        "came_clipped", "CAME", {"lr": 0.003, "clip_threshold": 3.0, "betas": (0.8, 0.9, 0.95), "eps": (1e-3, 1e-2)}
    ),
    Followed("prodigy_safeguarded", "Prodigy", _SLOW_PRODIGY | {"d0": 1e-3, "d_coef": 2.0, "beta3": 0.9}),
    Followed("prodigy_sliced", "Prodigy", {"d0": 1e-4, "slice_p": 7, "eps": 0.01}),
    Followed("prodigy_without_momentum", "Prodigy", {"d0": 1e-4, "betas": (0.0, 0.99)}),
    Followed("prodigy_plus_joined", "ProdigyPlusScheduleFree", {"d0": 1e-3, "split_groups": False, "factored": False}),
    Followed(
        "prodigy_plus_frozen",
        "ProdigyPlusScheduleFree",
        {"d0": 1e-3, "prodigy_steps": 12, "schedulefree_c": 20, "d_limiter": False, "use_stableadamw": False},
    ),
    Followed("radam_sgd_phase", "RAdamScheduleFree", {"lr": 0.1, "silent_sgd_phase": False, "r": 0.5}),
    Followed("stable_adamw_decoupled", "StableAdamW", _NO_TRITON | {"lr": 0.01, "decouple_lr": True, "max_lr": 2.0}),
    Followed("adafactor_as_in_the_trainer", "TransformersAdafactor", _FIXED_RATE),
    Followed("adafactor_momentum", "TransformersAdafactor", {"beta1": 0.8, "warmup_init": True, "decay_rate": -0.5}),
]


def assert_moved_alike(actual, expected, starts, share=2e-4):
    """Each element is held to a share of the farthest that any in its tensor has moved."""
    for own, theirs, start in zip(actual, expected, starts, strict=True):
        moved = float((theirs - exact(start)).abs().max())
        torch.testing.assert_close(own, theirs, rtol=3e-6, atol=share * moved)


def over(cases):
    return pytest.mark.parametrize("followed", cases, ids=lambda each: each.id)
