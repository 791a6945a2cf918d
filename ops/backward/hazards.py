"""Finds, before any weight moves, the gradients that are not final when their hooks run."""

import gc
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ... import torch_private
from ..runtime import sharding
from ..runtime.operands import extents_of, overlapping

SCALER_REFUSAL = (
    "step_in_backward cannot work with a GradScaler, which must see every gradient before it allows the step. "
    "Train in bf16, which needs no scaler, or drop step_in_backward."
)


def refuse_loss_scaling() -> None:
    """A scaler first shows itself to an optimizer at step(), which is too late. So this looks for one in use."""
    if _is_a_scaler_in_use():
        gc.collect()
        if _is_a_scaler_in_use():
            raise RuntimeError(f"{SCALER_REFUSAL} If the scaler is left over from other work, delete it.")


def _is_a_scaler_in_use() -> bool:
    classes = [torch.amp.GradScaler]
    for each in classes:
        classes += each.__subclasses__()
    return any(type(each) in classes and torch_private.has_scaled_a_loss(each) for each in gc.get_referrers(*classes))


def refuse_replicas(params: Sequence[Tensor]) -> None:
    if sharding.in_job() and not any(map(sharding.is_dtensor, params)):
        raise RuntimeError(
            "in a distributed job step_in_backward needs FSDP2. DistributedDataParallel, FSDP1 and DeepSpeed average a "
            "gradient over the ranks only after its hook has run, so each rank would step on its own. Shard the model "
            "with fully_shard, or drop step_in_backward."
        )


def must_wait(params: Sequence[Tensor]) -> set[int]:
    """The ids of the parameters that are safe to update only in step()."""
    shards = {id(param): sharding.local(param) for param in params if not is_lazy(param)}
    dense = ((key, shard) for key, shard in shards.items() if shard.layout == torch.strided and not shard.is_meta)
    # Updating one of two that share memory would change the other before its backward has run.
    waiting, _ = overlapping((*extent, key) for key, shard in dense for extent in extents_of([shard]))
    if sharding.in_job():
        # Others average a plain tensor's gradient later. That of a shard on the CPU may still be on its way there.
        waiting |= {
            id(param)
            for param in params
            if not sharding.is_dtensor(param)
            or sharding.local(param).device.type != sharding.placement_of(param)[0].device_type
        }
    return waiting
