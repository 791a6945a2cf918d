"""The ways to train that the planner weighs, and the program that each one stands for."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from .models import Architecture

_COMPACT = {"state_dtype": "int8", "master_bits": 24}
_IN_BACKWARD = {"step_in_backward": True, "clipping": "running"}


class Offloading(NamedTuple):
    """The arguments of `offload()`."""

    gpu_blocks: int = 0
    keeps_ends: bool = False
    """Whether the blocks are named, so that the embeddings and the head stay on the GPU."""
    activations: bool = False


class Recipe(NamedTuple):
    name: str
    options: Mapping[str, Any] = {}
    offloading: Offloading | None = None
    optimizer: str = "AdamW"
    checkpoints: bool = True

    @property
    def steps_in_backward(self) -> bool:
        return bool(self.options.get("step_in_backward"))


RECIPES = (
    Recipe("no checkpoints", checkpoints=False),
    Recipe("default"),
    Recipe("compact", _COMPACT),
    Recipe("in backward", _COMPACT | _IN_BACKWARD),
    Recipe("offloaded model", _COMPACT, Offloading()),
    Recipe("offloaded model, in backward", _COMPACT | _IN_BACKWARD, Offloading()),
    Recipe("offloaded model, Adafactor", _IN_BACKWARD, Offloading(), "Adafactor"),
)
"""From the best down: a recipe is slower than those before it, or departs further from exactly clipped AdamW."""


def program(recipe: Recipe, model: Architecture, fuses_loss: bool) -> str:
    """The lines that make `model` and `optimizer`. A model with no `source` is left to the user to make."""
    imports = {"opforge.ops": recipe.optimizer}
    lines = []
    if model.source is not None:
        imports["transformers"] = model.loader
        lines.append(f'model = {model.loader}.from_pretrained({_literal(model.source)}, dtype="bfloat16").train()')
    if recipe.checkpoints:
        lines.append('model.gradient_checkpointing_enable({"use_reentrant": False})')
    if model.lora is not None:
        imports["peft"] = "LoraConfig, get_peft_model"
        lines.append(f'adapters = LoraConfig(r={model.lora}, target_modules="all-linear")')
        lines.append("model = get_peft_model(model, adapters, autocast_adapter_dtype=False)")
    if fuses_loss:
        imports["opforge.integrations.transformers"] = "fuse_loss"
        lines.append("fuse_loss(model)")
    if (offloading := recipe.offloading) is None:
        imports["opforge.accelerator"] = "get_accelerator"
        lines.append("model.to(get_accelerator().device_name())")
    else:
        imports["opforge.memory"] = "offload"
        arguments = f", blocks={model.blocks_in_code}" * offloading.keeps_ends
        arguments += ", activations=True" * offloading.activations
        lines.append(f"offload(model, gpu_blocks={offloading.gpu_blocks}{arguments})")
    rate = 1e-3 if recipe.optimizer == "Adafactor" else 1e-5 if model.lora is None else 1e-4
    options = {"lr": rate, "max_grad_norm": 1.0, **recipe.options}
    keywords = ", ".join(f"{name}={_literal(value)}" for name, value in options.items())
    lines.append(f"optimizer = {recipe.optimizer}(model.parameters(), {keywords})")
    heading = ["# Run it with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, which the plan assumes."]
    heading += [f"from {module} import {names}" for module, names in sorted(imports.items())]
    return "\n".join([*heading, "", *lines])


def _literal(value: object) -> str:
    """JSON's strings are Python's too, and have the quotes that most code uses."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
