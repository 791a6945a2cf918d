"""`opforge memory`: the bytes of AdamW's recipes for a number of parameters alone, or else the plan of a job."""

import argparse
import importlib.util
import os
import re
from typing import NamedTuple

from ..formats.blocks import BLOCK
from .amounts import read_count

_OF_A_JOB = ("tokens", "batch", "accumulate", "gpu", "host", "lora", "json")
_HEADERS = 2 * 4 / BLOCK


class BytesPerParameter(NamedTuple):
    """A recipe's options, and the bytes that it needs for each parameter."""

    options: str
    weights: float
    gradients: float
    state: float
    host: float = 0


RECIPES = {
    "fp32": BytesPerParameter("fp32 weights, and no option", 4, 4, 8),
    "masters": BytesPerParameter("bf16 weights, master_weights=True", 2, 2, 12),
    "bf16": BytesPerParameter("bf16 weights, and no option", 2, 2, 4),
    "compact": BytesPerParameter('bf16 weights, state_dtype="int8", master_bits=24', 2, 2, 3 + _HEADERS),
    "AdamW8bit": BytesPerParameter("bf16 weights, with the class AdamW8bit", 2, 2, 2 + _HEADERS),
    "in backward": BytesPerParameter("compact, and step_in_backward=True", 2, 0, 3 + _HEADERS),
    "offloaded": BytesPerParameter("compact, step_in_backward=True and offload=True", 2, 0, _HEADERS, 3),
    "offload alone": BytesPerParameter("compact, and offload=True", 2, 2, _HEADERS, 3),
    "offloaded model": BytesPerParameter("compact, on opforge.memory.offload(model)", 0, 0, _HEADERS, 7),
}


def run(options: argparse.Namespace) -> int:
    text = " ".join(options.model).strip()
    is_a_count = re.match(r"\.?\d|$", text) and "/" not in text and not os.path.exists(text)
    if is_a_count and all(getattr(options, name) is None for name in _OF_A_JOB):
        _print_table(read_count(text))
        return 0
    name_or_count = read_count(text) if is_a_count else text
    for package in ["transformers", *["peft"] * (options.lora is not None)]:
        if importlib.util.find_spec(package) is None:
            raise ValueError(f"planning this run needs {package}. Install it with `pip install {package}`.")
    code: int = importlib.import_module(".plan", __package__).run(options, name_or_count)
    return code


def _print_table(count: int) -> None:
    unit, size = ("GiB", 2**30) if count >= 10**8 else ("MiB", 2**20)
    print(f"AdamW on {count:,} parameters, in {unit}:\n")
    print(f"{'recipe':<22}" + "".join(f"{name:>11}" for name in ("weights", "gradients", "state", "device", "host")))
    for name, (_, weights, gradients, state, host) in RECIPES.items():
        columns = (weights, gradients, state, weights + gradients + state, host)
        print(f"{name:<22}" + "".join(f"{each * count / size:>11,.2f}" for each in columns))
    print()
    for name, recipe in RECIPES.items():
        print(f"{name:<22}{recipe.options}")
    print(
        "\nActivations and logits come on top. With step_in_backward so do the gradients in flight: up to two buckets,"
        "\neach of at most 512 MiB and one more tensor. Accumulating several batches keeps all the gradients."
        "\nAn offloaded model also has a few of its layers on the GPU, and fuse_loss does without the logits."
        "\nTo count all of these, give a model's name, or add --tokens."
    )
