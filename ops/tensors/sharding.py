"""DTensors: kernels run on the local shards, and norms are summed across the ranks that hold the rest."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import torch_private
from .norms import to_wide


def is_dtensor(tensor: object) -> bool:
    # Nobody holds a DTensor unless its module is loaded, and loading that takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def local(tensor: Any) -> Any:
    if not is_dtensor(tensor):
        return tensor
    return torch_private.local_shard(tensor)


def in_job() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def shards_among(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The local tensors of the DTensors."""
    if set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}:
        return []
    return [local(tensor) for tensor in tensors if is_dtensor(tensor)]


def whole(tensor: Any) -> Any:
    return local(tensor.full_tensor()) if is_dtensor(tensor) else tensor


def shard_like(param: Any, value: Any) -> Any:
    """This rank's part of `value`, which is whole or is distributed as `param` is. It needs no collective."""
    if is_dtensor(param) and not is_dtensor(value):
        value = torch.distributed.tensor.distribute_tensor(value, *placement_of(param), src_data_rank=None)
    return local(value)


def placement_of(tensor: Any) -> Any:
    """A value that is equal for tensors whose local shards correspond. It is None for a plain tensor."""
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def placed_like(label: str, param: Any, grad: Any) -> Any:
    """Redistributes `grad` as `param` is. This is a collective: tensor parallelism leaves some gradients unsummed."""
    if not (is_dtensor(param) and is_dtensor(grad) and param.device_mesh == grad.device_mesh):
        raise TypeError(f"{label} and its gradient must both be DTensors on one mesh, or both be plain tensors")
    _check_placements(label, param)
    return grad.redistribute(*placement_of(param))


def _check_placements(label: str, param: Any) -> None:
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError(f"{label} has the placements {param.placements}. Redistribute it to Shard or Replicate.")


class Shard(NamedTuple):
    """This rank's part of a parameter."""

    groups: tuple[Any, ...] = ()
    """The process groups across which a parameter is split."""
    column_groups: tuple[Any, ...] = ()
    """The process groups that split the rows of a matrix, and so each of its columns."""
    number: int = 0
    """A number for this shard, which its replicas share."""


def shard_of(label: str, param: Any) -> Shard:
    shard = Shard()
    if not is_dtensor(param):
        return shard
    _check_placements(label, param)
    mesh = param.device_mesh
    coordinate = mesh.get_coordinate()
    for dim, placement in enumerate(param.placements):
        if not placement.is_replicate() and coordinate is not None and mesh.size(dim) > 1:
            group = (mesh.get_group(dim),)
            cuts_columns = _sharded_dim(placement, param) == max(0, param.dim() - 2)
            number = shard.number * mesh.size(dim) + coordinate[dim]
            shard = Shard(shard.groups + group, shard.column_groups + group * cuts_columns, number)
    return shard


def require_whole_rows(label: str, param: Any, row_dims: int) -> None:
    """Raises if a row is sharded. A row is all of `param` from the dimension `row_dims` on."""
    if is_dtensor(param) and any(_sharded_dim(each, param) >= row_dims for each in param.placements):
        raise ValueError(f"the rule needs whole rows, but {label} has {param.placements}. Shard dimension 0.")


def cuts_of(param: Any) -> dict[int, int]:
    """The number of parts into which each sharded dimension is cut."""
    cuts: dict[int, int] = {}
    for at, placement in enumerate(param.placements if is_dtensor(param) else ()):
        if (dim := _sharded_dim(placement, param)) >= 0:
            cuts[dim] = cuts.get(dim, 1) * param.device_mesh.size(at)
    return cuts


def _sharded_dim(placement: Any, param: Any) -> int:
    return int(placement.dim % param.dim()) if hasattr(placement, "dim") else -1


def placement_without(param: Any, dim: int) -> Any:
    """The placement of state that is averaged over the dimension `dim`. If that was sharded, each rank has a copy."""
    if not is_dtensor(param):
        return None
    replicate = torch.distributed.tensor.Replicate()
    return param.device_mesh, tuple(
        replicate if _sharded_dim(each, param) == dim else each for each in param.placements
    )


def distributed(shard: Tensor, placement: Any, shape: Sequence[int]) -> Tensor:
    """The tensor of this shape of which `shard` is this rank's part."""
    if placement is None:
        return shard
    strides = torch.empty(shape, device="meta").stride()
    state: Tensor = torch.distributed.tensor.DTensor.from_local(
        shard, *placement, shape=torch.Size(shape), stride=strides
    )
    return state.to(shard.device)  # from_local moves an offloaded shard to the mesh's device.


def sum_across_shards(entries: Sequence[tuple[int, tuple[Any, ...], Tensor]], keeps_largest: bool = False) -> None:
    """Sums each (position, process groups, local sums) in place: one collective for each group and kind of mesh.

    Ranks may serve one tensor with different launches, so position alone decides the order.
    """
    by_groups: dict[tuple[Any, ...], list[Tensor]] = {}
    for _, groups, sums in sorted(entries, key=lambda entry: entry[0]):
        by_groups.setdefault(groups, []).append(sums.view(-1))
    for groups, tensors in by_groups.items():
        first = tensors[0]
        alike = all((tensor.device, tensor.dtype) == (first.device, torch.float64) for tensor in tensors)
        joined = torch.cat(tensors if alike else [to_wide(tensor, first.device) for tensor in tensors])
        for group in groups:
            joined = joined.to(device_served(group, first.device))
            if keeps_largest:
                joined = _largest_across(joined, group)
            else:
                torch.distributed.all_reduce(joined, group=group)
        torch_private.copy_each(tensors, joined.to(first.device).split([len(tensor) for tensor in tensors]))


def _largest_across(values: Tensor, group: Any) -> Tensor:
    """A collective's maximum may drop a NaN, so a flag travels beside each value."""
    is_nan = values.isnan()
    both = torch.stack([values.masked_fill(is_nan, 0), is_nan.to(values.dtype)])
    torch.distributed.all_reduce(both, torch.distributed.ReduceOp.MAX, group=group)
    return both[0].masked_fill(both[1] != 0, torch.nan)


def device_served(group: Any, device: torch.device) -> torch.device:
    """A device that the group serves. Offloaded shards are on the CPU, which a group such as NCCL's does not serve."""
    served = [pair.partition(":")[0] for pair in torch.distributed.get_backend_config(group).split(",")]
    return device if device.type in served else torch.device(served[0])
