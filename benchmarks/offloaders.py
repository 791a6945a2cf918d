"""The ways to train on one card that finetune.py compares. Each takes a model on the CPU, and returns a step."""

import importlib
import inspect
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opforge import ops
from opforge.integrations.transformers import fuse_loss
from opforge.memory import offload

Step = Callable[[Tensor], Tensor]
"""Takes tokens of shape (batches, rows, length), updates the weights once, and returns the mean loss."""

ADAMW: dict[str, Any] = {"lr": 1e-5, "betas": (0.9, 0.95), "weight_decay": 0.1}
COMPACT: dict[str, Any] = {"state_dtype": "int8", "master_bits": 24}


def load_libraries(name: str, device: str) -> None:
    """Imports and compiles what a contender needs, which all of them can do at once."""
    importlib.import_module("transformers.models.llama.modeling_llama")
    if "LoRA" in name:
        importlib.import_module("peft")
    if "ZeRO" in name:
        importlib.import_module("deepspeed.ops.op_builder").CPUAdamBuilder().load(verbose=False)
    for place in {device, "cpu"} if name.startswith("opforge") else ():
        ops.AdamW([torch.zeros(8192, dtype=torch.bfloat16, device=place, requires_grad=True)], **COMPACT)


def ordinary_loop(model: Any, update: Callable[[], object]) -> Step:
    def step(batches: Tensor) -> Tensor:
        losses = []
        for tokens in batches:
            loss = model(input_ids=tokens, labels=tokens).loss / len(batches)
            loss.backward()
            losses.append(loss.detach())
        update()
        model.zero_grad()
        return torch.stack(losses).sum()

    return step


def ours(
    model: Any,
    gpu_blocks: int | None = 0,
    ends_stay: bool = False,
    activations: bool = False,
    in_backward: bool = False,
    lora: bool = False,
    optimizer: str = "AdamW",
) -> Step:
    """`gpu_blocks=None` puts the whole model on the GPU. With `ends_stay` the embedding and the head stay there."""
    model.gradient_checkpointing_enable({"use_reentrant": False})
    blocks, device = model.model.layers if ends_stay else None, "cuda" if torch.cuda.is_available() else "cpu"
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"), autocast_adapter_dtype=False)
    fuse_loss(model)
    model.to(device) if gpu_blocks is None else offload(
        model, gpu_blocks=gpu_blocks, blocks=blocks, activations=activations
    )
    options = ADAMW | COMPACT if optimizer == "AdamW" else {"lr": 1e-3}
    # At the whole model's rate, a bf16 pass rounds away what new adapters add, so the loss would not fall.
    options |= {"lr": 1e-3} if lora else {}
    options |= {"step_in_backward": True, "clipping": "running"} if in_backward else {}
    made = getattr(ops, optimizer)(
        [each for each in model.parameters() if each.requires_grad], max_grad_norm=1.0, **options
    )

    def update() -> None:
        made.step()
        assert device in made.backends and "foreach" not in made.backends, f"opforge ran on {made.backends}"

    return ordinary_loop(model, update)


def _start_a_job_of_one() -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    store = torch.distributed.FileStore(os.path.join(tempfile.mkdtemp(), "store"), 1)
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=0, world_size=1)


def _with_ligers_loss(model: Any) -> Any:
    from liger_kernel.transformers.model.llama import lce_forward

    model.forward = lce_forward.__get__(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def fsdp2(model: Any, is_compact: bool) -> Step:
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    _start_a_job_of_one()
    model = _with_ligers_loss(model)
    for module in (*model.model.layers, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy())
    if is_compact:
        return ordinary_loop(model, ops.AdamW(model.parameters(), **ADAMW, **COMPACT, max_grad_norm=1.0).step)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)
    return ordinary_loop(model, lambda: (torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0), optimizer.step()))


def zero3(model: Any) -> Step:
    import deepspeed

    _start_a_job_of_one()
    pinned = {"device": "cpu", "pin_memory": True}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": 3, "offload_optimizer": pinned, "offload_param": pinned},
    }
    engine = deepspeed.initialize(model=_with_ligers_loss(model), model_parameters=model.parameters(), config=config)[0]

    def step(batches: Tensor) -> Tensor:
        engine.set_train_batch_size(4 * len(batches))
        losses = []
        for at, tokens in enumerate(batches):
            engine.set_gradient_accumulation_boundary(at == len(batches) - 1)
            engine.backward(loss := engine(input_ids=tokens, labels=tokens).loss)
            engine.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    return step


def roundpipe(model: Any) -> Step:
    """Its step runs beside the next pass, which so trains on weights that are a step old."""
    from roundpipe import RoundPipeRunConfig, wrap_model_to_roundpipe
    from roundpipe.models import llama

    # Its preset for Llama calls this function with the keywords of transformers 4.
    make_mask, known = llama.create_causal_mask, inspect.signature(llama.create_causal_mask).parameters
    llama.create_causal_mask = lambda input_embeds, **rest: make_mask(
        inputs_embeds=input_embeds, **{name: value for name, value in rest.items() if name in known}
    )
    piped = wrap_model_to_roundpipe(model, use_sequential_preset=True, optim_dtype=torch.float32, pin_model="register")
    params = list(piped.optim_parameters())
    optimizer = torch.optim.AdamW(params, **ADAMW, fused=True)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def step(batches: Tensor) -> Tensor:
        tokens, pieces = batches.flatten(0, 1).cpu(), 2 * len(batches)
        loss = piped.forward_backward(
            input_kwargs={"input_ids": tokens, "labels": tokens, "return_logits": False},
            loss_fn=lambda outputs, _: outputs.loss / pieces,
            run_config=RoundPipeRunConfig(num_microbatch=pieces),
        )
        piped.step(update)
        return loss.detach()

    return step
