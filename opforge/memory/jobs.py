"""Refuses to offload a model that several GPUs train together."""

from collections.abc import Callable

import torch
from torch import nn

from .. import torch_private
from ..accelerator import pinned
from ..ops.tensors import sharding

_ONE_GPU = (
    "offload() serves one GPU, but this model is under {}. For several GPUs, drop offload(), shard the model with "
    "fully_shard(..., offload_policy=CPUOffloadPolicy()), and give it AdamW(state_dtype='int8', master_bits=24). "
    "For one GPU, start the program without torchrun, and with CUDA_VISIBLE_DEVICES=0."
)


def require_one_gpu(model: nn.Module) -> None:
    modules = list(model.modules())
    if any(isinstance(each, nn.parallel.DistributedDataParallel | nn.DataParallel) for each in modules):
        raise RuntimeError(_ONE_GPU.format("DistributedDataParallel or DataParallel"))
    if any(map(torch_private.is_managed_by_fsdp, modules)) or any(map(sharding.is_dtensor, model.parameters())):
        raise RuntimeError(_ONE_GPU.format("FSDP or tensor parallelism"))
    is_an_engine = any(type(each).__name__ == "DeepSpeedEngine" for each in modules)
    if is_an_engine or any(hasattr(param, "ds_id") or hasattr(param, "_hp_mapping") for param in model.parameters()):
        raise RuntimeError(_ONE_GPU.format("DeepSpeed"))
    if (
        sharding.in_job()
        and torch.distributed.get_world_size() > 1
        and any(p.requires_grad for p in model.parameters())
    ):
        raise RuntimeError(_ONE_GPU.format(f"a job of {torch.distributed.get_world_size()} processes"))


def refuse_to_replicate(model: nn.Module, replicate: Callable[[], nn.Module]) -> nn.Module:
    if any(map(pinned.holds, model.parameters())):
        raise RuntimeError(_ONE_GPU.format("DataParallel, which the Trainer uses when it sees several GPUs"))
    return replicate()


def require_one_gpu_still(model: nn.Module) -> None:
    """A model may be wrapped after it was offloaded, so this is asked before each forward pass."""
    if sharding.in_job():
        if torch_private.is_inside_ddp():
            raise RuntimeError(_ONE_GPU.format("DistributedDataParallel"))
        require_one_gpu(model)
