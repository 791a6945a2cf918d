"""The ways to hold AdamW's weights and state that the benchmarks of compact state compare, and their switches."""

import argparse
import importlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Recipe(NamedTuple):
    module: str
    name: str
    options: dict[str, Any]
    dtype: torch.dtype = torch.bfloat16
    """Of weights and gradients."""

    @property
    def is_ours(self) -> bool:
        return self.module == "opforge.ops"

    def load(self) -> Any:
        return getattr(importlib.import_module(self.module), self.name)

    def make(self, params: list[Tensor], **options: Any) -> Any:
        return self.load()(params, **self.options | options)


RECIPES = {
    "opforge compact": Recipe("opforge.ops", "AdamW", {"state_dtype": "int8", "master_bits": 24}),
    "opforge AdamW8bit": Recipe("opforge.ops", "AdamW8bit", {}),
    "opforge masters": Recipe("opforge.ops", "AdamW", {"master_weights": True}),
    "torch fused": Recipe("torch.optim", "AdamW", {"fused": True}, torch.float32),
    "FlashOptim": Recipe("flashoptim", "FlashAdamW", {"master_weight_bits": 24}),
    "bitsandbytes": Recipe("bitsandbytes.optim", "AdamW8bit", {}),
    "torchao": Recipe("torchao.optim", "AdamW8bit", {}),
}


def require_native(optimizer: Any, device: str) -> None:
    if optimizer.backends != {device} or optimizer.skipped_steps:
        raise AssertionError(f"opforge ran on {optimizer.backends} and skipped {optimizer.skipped_steps} steps")


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", help="run the optimizers whose names contain one of these")
    parser.add_argument("--without", nargs="+", default=[], help="leave out those whose names contain one of these")
    parser.add_argument("--limit", type=float, default=90, help="the seconds that an optimizer may take for a row")
    parser.add_argument("--json", type=Path)
    return parser


def chosen(names: Iterable[str], arguments: argparse.Namespace) -> list[str]:
    """The 8-bit peers are made for GPUs, so on a CPU they run only if --only asks for them."""
    only = arguments.only or (["opforge", "torch fused", "alone"] if arguments.device == "cpu" else [""])
    kept = [
        name
        for name in names
        if any(text in name for text in only) and not any(text in name for text in arguments.without)
    ]
    if not kept:
        raise SystemExit("--only and --without leave no optimizer to run")
    return kept
