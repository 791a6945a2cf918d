"""Write an optimizer's math as one Python function, and get fused kernels for it.

This package imports without torch.
"""

from .definition import TracedRule, rule
from .functions import (
    atan2,
    clamp,
    column_mean,
    exp,
    largest,
    lerp,
    log,
    maximum,
    mean,
    minimum,
    norm,
    row_mean,
    rsqrt,
    sign,
    sqrt,
    tanh,
    total,
    total_of_all,
    where,
)
from .staged import orthogonalize
from .state import Slot
from .trace import RuleError

__all__ = [
    "RuleError",
    "Slot",
    "TracedRule",
    "atan2",
    "clamp",
    "column_mean",
    "exp",
    "largest",
    "lerp",
    "log",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "orthogonalize",
    "row_mean",
    "rsqrt",
    "rule",
    "sign",
    "sqrt",
    "tanh",
    "total",
    "total_of_all",
    "where",
]
