"""Every private name of torch that opforge uses. tests/test_torch_private.py says which one has moved.

Modules that must import without torch import this one inside their functions.
"""

from typing import Any

import torch


def current_cuda_stream(device_index: int) -> int:
    """The stream's handle, in a tenth of the time that torch.cuda.current_stream() takes."""
    stream: int = torch._C._cuda_getCurrentRawStream(device_index)
    return stream


def operator_names() -> set[str]:
    """Of every registered operator, as "namespace::name"."""
    return set(torch._C._dispatch_get_all_op_names())


def is_namespace_defined(namespace: str) -> bool:
    """Whether a TORCH_LIBRARY block has claimed the namespace."""
    try:
        torch._C._dispatch_library("DEF", namespace, "").reset()
    except RuntimeError:
        return True
    return False


OPTIMIZER_INIT_ONLY = ("_warned_capturable_if_run_uncaptured",)
"""Attributes that torch's Optimizer sets in its constructor, but not in a copy."""


def load_state_dict_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """Those that run before a load and those that run after it, each in order."""
    before, after = optimizer._optimizer_load_state_dict_pre_hooks, optimizer._optimizer_load_state_dict_post_hooks
    return list(before.values()), list(after.values())
