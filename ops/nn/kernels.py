"""Launches the kernels of the head's loss."""

import functools
from typing import Any

import torch
from torch import Tensor

from ... import torch_private
from ...op_builder import LinearCrossEntropyBuilder

_PACK_BYTES = 16
_THREADS = 1024
"""The registers of a multiprocessor hold this many of the kernel's threads."""
_STATIC_SHARED_BYTES = 2048
"""This much of a block's shared memory is left to its sums and to the driver."""
_SCALING_THREADS, _MOST_SCALING_BLOCKS = 256, 4096


@functools.cache
def loaded() -> Any:
    return LinearCrossEntropyBuilder().load()


@functools.lru_cache(maxsize=64)
def _block_for(device: torch.device, row_bytes: int) -> tuple[int, int]:
    """The threads of a row's block, and how many of the row's bytes wait in shared memory."""
    if device.type != "cuda" or torch.version.hip is not None:
        return 0, 0
    properties: Any = torch.cuda.get_device_properties(device)
    room = properties.shared_memory_per_block_optin
    # Blocks share a multiprocessor where enough of their rows still fit, so that one reads while another writes.
    blocks = 4 if row_bytes <= room / 3 else 2 if row_bytes <= 1.25 * room else 1
    return _THREADS // blocks, min(row_bytes, room // blocks - _STATIC_SHARED_BYTES)


def logits_to_gradient(
    logits: Tensor, targets: Tensor, weights: Tensor | None, losses: Tensor, *settings: float
) -> None:
    """Without the rows' `weights` it finds only the losses. `settings` are the kernel's, from ignore_index on."""
    if isinstance(logits, torch_private.FakeTensor):  # The planner runs the loss only to see what it allocates.
        return
    threads, cached = _block_for(logits.device, logits.shape[1] * logits.element_size())
    wants_gradient = weights is not None
    if weights is None:
        weights, cached = losses.new_empty(losses.shape), 0
    launch = {"grid": len(logits), "block": threads, "shared_bytes": cached}
    loaded().logits_to_gradient(logits, targets, weights, losses, *settings, wants_gradient, cached, **launch)


def scale_unless_by_one(values: Tensor, factor: Tensor) -> None:
    if isinstance(values, torch_private.FakeTensor):
        return
    blocks = min(_MOST_SCALING_BLOCKS, -(-values.nbytes // (_PACK_BYTES * _SCALING_THREADS)))
    loaded().scale_unless_by_one(values, values.numel(), factor, grid=blocks, block=_SCALING_THREADS)
