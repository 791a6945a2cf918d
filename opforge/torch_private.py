"""Every private name of torch that opforge uses. tests/test_torch_private.py says which one has moved.

Modules that must import without torch import this one inside their functions.
"""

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
