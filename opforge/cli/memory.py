"""`opforge memory`: prints the memory that each of AdamW's recipes needs for a model of some size."""

import argparse
import re
from typing import NamedTuple

from ..formats.blocks import BLOCK

_UNITS = {"": 1, "k": 1e3, "m": 1e6, "million": 1e6, "b": 1e9, "bn": 1e9, "g": 1e9, "billion": 1e9, "t": 1e12}
_COUNT = re.compile(r"((?:[1-9]\d{0,2}(?:[,_ ]\d{3})+|\d*)(?:\.\d*)?(?:e[+-]?\d{1,3})?)\s*([a-z]*)", re.ASCII)
_MOST_PARAMETERS = 1e15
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


def read_count(text: str) -> int:
    found = _COUNT.fullmatch(text.strip().lower())
    digits = re.sub("[,_ ]", "", found[1]) if found else ""
    # In 1,235B the comma may well be a decimal one.
    if found and re.match(r"\.?\d", digits) and found[2] in _UNITS and not (found[2] and "," in found[1]):
        count = float(digits) * _UNITS[found[2]]
        if 1 <= count <= _MOST_PARAMETERS and abs(count - round(count)) <= 1e-9 * count:
            return round(count)
    raise ValueError(
        f"{text!r} is not a whole number of parameters from 1 to {_MOST_PARAMETERS:g}. "
        "Write it as 8B, 350m or 1.2e9, with a point for decimals."
    )


def run(options: argparse.Namespace) -> int:
    count = read_count(" ".join(options.parameters))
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
    )
    return 0
