"""Other libraries' optimizers, for tests that compare with them."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from opforge import ops
from opforge.catalog import ENTRIES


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


def over(cases):
    return pytest.mark.parametrize("followed", cases, ids=lambda each: each.id)
