"""DTensors: kernels run on the local shards, and norms are summed across the ranks that hold the rest."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .hyperparameters import to_wide


def is_dtensor(tensor: object) -> bool:
    # Nobody holds one unless the module is loaded, and loading it takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def local(tensor: Any) -> Any:
    if not is_dtensor(tensor):
        return tensor
    shard = tensor._local_tensor
    # The result of a redistribution may still be in flight.
    return shard.wait() if type(shard).__name__ == "AsyncCollectiveTensor" else shard


def shards_among(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The local tensors of the DTensors. Outside a distributed job it looks at none."""
    in_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not in_job or set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}:
        return []
    return [local(tensor) for tensor in tensors if is_dtensor(tensor)]


def whole(tensor: Any) -> Any:
    return local(tensor.full_tensor()) if is_dtensor(tensor) else tensor


def placement_of(tensor: Any) -> Any:
    """Equal for tensors whose local shards correspond; None for a plain tensor."""
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def placed_like(label: str, param: Any, grad: Any) -> Any:
    """`grad`, redistributed as `param` is. This is a collective: tensor parallelism leaves some gradients unsummed."""
    if not (is_dtensor(param) and is_dtensor(grad) and param.device_mesh == grad.device_mesh):
        raise TypeError(f"{label} and its gradient must both be DTensors on one mesh, or both be plain tensors")
    _check_placements(label, param)
    return grad.redistribute(*placement_of(param))


def _check_placements(label: str, param: Any) -> None:
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError(f"{label} has the placements {param.placements}. Redistribute it to Shard or Replicate.")


def shard_of(label: str, param: Any) -> tuple[tuple[Any, ...], int]:
    """The process groups across which `param` is split, and a number for this shard that its replicas share."""
    if not is_dtensor(param):
        return (), 0
    _check_placements(label, param)
    mesh = param.device_mesh
    coordinate = mesh.get_coordinate()
    groups, ordinal = [], 0
    for dim, placement in enumerate(param.placements):
        if not placement.is_replicate() and coordinate is not None and mesh.size(dim) > 1:
            groups.append(mesh.get_group(dim))
            ordinal = ordinal * mesh.size(dim) + coordinate[dim]
    return tuple(groups), ordinal


def new_row_state(label: str, param: Any, dtype: torch.dtype) -> Tensor:
    """An uninitialized DTensor with one value for each row of `param`."""
    if any(getattr(placement, "dim", 0) != 0 for placement in param.placements):
        raise ValueError(f"row-wise state needs whole rows, but {label} has {param.placements}. Shard dimension 0.")
    shard = local(param)
    state: Tensor = torch.distributed.tensor.DTensor.from_local(
        shard.new_empty(shard.shape[:1], dtype=dtype),
        *placement_of(param),
        shape=param.shape[:1],
        stride=(1,),
    )
    return state.to(shard.device)  # from_local moves an offloaded shard to the mesh's device


def sum_across_shards(entries: Sequence[tuple[int, tuple[Any, ...], Tensor]]) -> None:
    """Sums each (position, process groups, local sums) in place: one collective for each group and kind of mesh.

    Ranks may serve one tensor with different launches, so position alone decides the order.
    """
    buckets: dict[tuple[Any, ...], list[Tensor]] = {}
    for _, groups, sums in sorted(entries, key=lambda entry: entry[0]):
        buckets.setdefault(groups, []).append(sums)
    for groups, tensors in buckets.items():
        # Offloaded shards are on the CPU, where NCCL cannot read them.
        on_nccl = tensors[0].is_cpu and torch.distributed.get_backend_config(groups[0]) == "cuda:nccl"
        device = torch.device("cuda", torch.cuda.current_device()) if on_nccl else tensors[0].device
        same_device = all(tensor.device == tensors[0].device for tensor in tensors)
        stacked = torch.stack(tensors if same_device else [to_wide(tensor, device) for tensor in tensors]).to(device)
        for group in groups:
            torch.distributed.all_reduce(stacked, group=group)
        torch._foreach_copy_(tensors, stacked.to(tensors[0].device).unbind())
