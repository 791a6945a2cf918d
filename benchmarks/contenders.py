"""Each benchmark's optimizers: ours, and whichever peers are installed."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from opforge import ops

Step = Callable[[], object]
Make = Callable[[list[Tensor], bool], Step | None]
"""Takes the parameters, and whether each gets a group and a rate of its own. None stands for a missing peer."""


def optimizer(cls: Any, **options: Any) -> Make:
    def make(params: list[Tensor], grouped: bool) -> Step:
        groups = [{"params": [param], "lr": 1e-3 * 0.999**index} for index, param in enumerate(params)]
        step: Step = cls(groups if grouped else params, **{"lr": 1e-3} | options).step
        return step

    return make


def peer(module: str, name: str, **options: Any) -> Make:
    def make(params: list[Tensor], grouped: bool) -> Step | None:
        if importlib.util.find_spec(module.partition(".")[0]) is None:
            return None
        return optimizer(getattr(importlib.import_module(module), name), **options)(params, grouped)

    return make


ADAMW = {"weight_decay": 0.01}
ours = optimizer(ops.AdamW, **ADAMW)
torch_fused = optimizer(torch.optim.AdamW, fused=True, **ADAMW)
torch_foreach = optimizer(torch.optim.AdamW, foreach=True, **ADAMW)


def in_the_fallback(make: Make) -> Make:
    def make_and_plan(params: list[Tensor], grouped: bool) -> Step:
        """The step that this returns has run once."""
        with mock.patch.dict(os.environ, OPFORGE_FALLBACK="always"):
            step: Any = make(params, grouped)
            step()
        assert step.__self__.backends == {"foreach"}
        return step

    return make_and_plan


def without_a_compiler(params: list[Tensor], grouped: bool) -> Step:
    """A GPU's kernels need no host compiler, but the library that reads the tensors' layouts does."""
    with mock.patch("opforge.ops.engine.watch.load_tensor_reader", return_value=None):
        step = ours(params, grouped)
        assert step is not None
        step()
    return step


def torch_clipped(params: list[Tensor], grouped: bool) -> Step:
    step = torch_fused(params, grouped)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True), step())


def torch_with_masters(params: list[Tensor], grouped: bool) -> Step:
    masters = [param.detach().float() for param in params]
    for master in masters:
        master.grad = torch.empty_like(master)
    step = torch_fused(masters, grouped)

    @torch.no_grad()
    def with_copies() -> None:
        torch._foreach_copy_([master.grad for master in masters], [param.grad for param in params])
        step()
        torch._foreach_copy_(params, masters)

    return with_copies


@functools.cache
def contenders(kind: str, device: str) -> dict[str, Make]:
    deepspeed_adam = "FusedAdam" if device == "cuda" else "DeepSpeedCPUAdam"
    return {
        "AdamW and fallback": {"opforge": ours, "our fallback": in_the_fallback(ours), "torch foreach": torch_foreach},
        "AdamW, no host compiler": {"opforge": without_a_compiler, "torch fused": torch_fused},
        "AdamW": {
            "opforge": ours,
            "torch fused": torch_fused,
            "torch foreach": torch_foreach,
            "DeepSpeed": peer("deepspeed.ops.adam", deepspeed_adam, **ADAMW),
        },
        "clip + AdamW": {
            "opforge": optimizer(ops.AdamW, max_grad_norm=1.0, **ADAMW),
            "torch fused": torch_clipped,
            "ours unclipped": ours,
        },
        "AdamW + master": {
            "opforge": optimizer(ops.AdamW, master_weights=True, **ADAMW),
            "torch fused": torch_with_masters,
        },
        "AdamW, to nearest": {"opforge": optimizer(ops.AdamW, stochastic_rounding=False, **ADAMW)},
        "LARS": {
            "opforge": optimizer(ops.FusedLARS),
            "timm": peer("timm.optim", "Lars", momentum=0.9, weight_decay=5e-4),
        },
        "LAMB": {"opforge": optimizer(ops.FusedLamb, **ADAMW)}
        | ({"DeepSpeed": peer("deepspeed.ops.lamb", "FusedLamb", **ADAMW)} if device == "cuda" else {}),
        "Lion": {"opforge": optimizer(ops.FusedLion, **ADAMW)}
        | ({"DeepSpeed": peer("deepspeed.ops.lion", "FusedLion", **ADAMW)} if device == "cuda" else {}),
        "sparse Adam": {"opforge": optimizer(ops.SparseAdam), "torch": optimizer(torch.optim.SparseAdam)},
        "sparse SGD": {"opforge": optimizer(ops.SGD), "torch": optimizer(torch.optim.SGD)},
        "sparse Adagrad": {"opforge": optimizer(ops.Adagrad), "torch": optimizer(torch.optim.Adagrad)},
        "row-wise Adagrad": {"opforge": optimizer(ops.RowWiseAdagrad)},
        "row-wise Adam": {"opforge": optimizer(ops.RowWiseSparseAdam)},
        "dense row-wise Adam": {"opforge": optimizer(ops.RowWiseSparseAdam), "our AdamW": ours},
    }[kind]
