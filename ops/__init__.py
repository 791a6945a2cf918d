"""Fused optimizers."""

from . import caffe2
from .adagrad import DeepSpeedCPUAdagrad, FusedAdagrad
from .adam import Adam, AdamW, AdamW8bit, AdamWMode, CPUAdam, DeepSpeedCPUAdam, FusedAdam
from .lamb import FusedLamb
from .lars import FusedLARS
from .lion import DeepSpeedCPULion, FusedLion
from .optimizer import FusedOptimizer
from .sgd import FusedSGD
from .sparse_adam import RowWiseSparseAdam, SparseAdam

__all__ = [
    "Adam",
    "AdamW",
    "AdamW8bit",
    "AdamWMode",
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
    "RowWiseSparseAdam",
    "SparseAdam",
    "caffe2",
]
