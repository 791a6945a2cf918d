"""Where a tensor of state lives. Where its kernel runs is another fact, which a launch's `Kind` holds."""

import enum
from typing import Any

import torch
from torch import Tensor

from ...accelerator import pinned
from ..tensors import sharding


class Residence(enum.Enum):
    DEVICE = "in the memory of the parameter's device"
    PINNED = "in pinned host memory, which a kernel on the parameter's GPU reaches over the bus"

    @classmethod
    def choose(cls, is_offloaded: bool, per: str, size: int) -> "Residence":
        """Headers and small tensors stay: they are little of the state, and would cross the bus in many transfers."""
        return cls.PINNED if is_offloaded and per == "element" and size >= pinned.SMALLEST_BYTES else cls.DEVICE

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        if self is Residence.DEVICE:
            return torch.empty(shape, dtype=dtype, device=device)
        return pinned.empty_like(torch.empty(shape, dtype=dtype, device="meta"), device)

    def empty_like(self, param: Tensor, dtype: torch.dtype, order: torch.memory_format) -> Tensor:
        """A tensor that is shaped and distributed as the parameter is."""
        if self is Residence.DEVICE:
            return torch.empty_like(param, dtype=dtype, memory_format=order)
        shard = sharding.local(param)
        layout = torch.empty_like(shard, dtype=dtype, memory_format=order, device="meta")
        return sharding.distributed(pinned.empty_like(layout, shard.device), sharding.placement_of(param), param.shape)

    @classmethod
    def of(cls, value: Any) -> "Residence":
        return cls.PINNED if isinstance(value, Tensor) and pinned.holds(sharding.local(value)) else cls.DEVICE
