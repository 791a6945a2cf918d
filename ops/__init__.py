"""Fused optimizers, and the head's loss. `import opforge.ops as optim` stands in for `import torch.optim as optim`."""

from typing import Any

import torch.optim
from torch.optim import Optimizer, lr_scheduler, swa_utils

from . import caffe2
from .adafactor import Adafactor
from .adagrad import Adagrad, DeepSpeedCPUAdagrad, FusedAdagrad, RowWiseAdagrad
from .adam import Adam, AdamW, AdamW8bit, AdamWMode, CPUAdam, DeepSpeedCPUAdam, FusedAdam
from .adam_kin import Adamax, AdEMAMix, NAdam, RAdam
from .adam_variants import ADOPT, Adan, StableAdamW
from .adaptive import Adadelta, RMSprop, Rprop
from .factored import CAME, TransformersAdafactor
from .lamb import FusedLamb
from .lars import FusedLARS
from .lion import DeepSpeedCPULion, FusedLion
from .muon import Muon, NorMuon
from .nn.cross_entropy import linear_cross_entropy
from .optimizer import FusedOptimizer
from .options.muon_groups import muon_groups
from .prodigy import Prodigy, ProdigyPlusScheduleFree
from .schedule_free import AdamWScheduleFree, RAdamScheduleFree
from .sgd import ASGD, SGD, FusedSGD
from .sparse_adam import RowWiseSparseAdam, SparseAdam

LAMB = FusedLamb
LARS = FusedLARS
Lion = FusedLion

__all__ = [
    "ADOPT",
    "ASGD",
    "CAME",
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamW8bit",
    "AdamWMode",
    "AdamWScheduleFree",
    "Adamax",
    "Adan",
    "CPUAdam",
    "DeepSpeedCPUAdagrad",
    "DeepSpeedCPUAdam",
    "DeepSpeedCPULion",
    "FusedAdagrad",
    "FusedAdam",
    "FusedLARS",
    "FusedLamb",
    "FusedLion",
    "FusedOptimizer",
    "FusedSGD",
    "Lion",
    "Muon",
    "NAdam",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "ProdigyPlusScheduleFree",
    "RAdam",
    "RAdamScheduleFree",
    "RMSprop",
    "RowWiseAdagrad",
    "RowWiseSparseAdam",
    "Rprop",
    "SparseAdam",
    "StableAdamW",
    "TransformersAdafactor",
    "caffe2",
    "linear_cross_entropy",
    "lr_scheduler",
    "muon_groups",
    "swa_utils",
]


def __getattr__(name: str) -> Any:
    """Reached only for names that this package lacks."""
    if name not in torch.optim.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(torch.optim, name)
    if not (isinstance(value, type) and issubclass(value, Optimizer)):
        return value
    reason = ", whose line search and history are no update of single elements" if name == "LBFGS" else ""
    raise AttributeError(f"opforge has no fused {name}{reason}. Use torch.optim.{name}.")
