"""The ways in which weights and state are stored, in memory and in a file."""

import io

import torch

from support.compact import COMPACT

STORAGES = {
    "fp32": (torch.float32, {}),
    "stochastic_bf16": (torch.bfloat16, {}),
    "fp32_masters": (torch.bfloat16, {"master_weights": True}),
    "split_masters": (torch.bfloat16, {"master_bits": 32}),
    "8_bit_state": (torch.float32, {"state_dtype": "int8", "min_8bit_size": 200}),
    "compact": (torch.bfloat16, COMPACT),
}
"""The weights' dtype, and the optimizer's options."""


def through_a_file(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
