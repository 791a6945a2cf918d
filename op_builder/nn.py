"""The builders of our differentiable ops, which are written on the public builder as a user's would be."""

from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from .kernels.builders import KernelBuilder
from .sources import CSRC
from .torch_build import import_torch

if TYPE_CHECKING:
    from torch import Tensor

_FALLBACK_ELEMENTS = 2**22
"""The fallback widens this many logits at a time, so that its temporaries stay small beside the logits."""


class LinearCrossEntropyBuilder(KernelBuilder):
    """The kernels of `opforge.ops.linear_cross_entropy`."""

    NAME = "linear_cross_entropy"

    def cpu_sources(self) -> list[Path]:
        return [CSRC / "nn" / "cross_entropy.cpp"]

    def cuda_sources(self) -> list[Path]:
        return [CSRC / "nn" / "cross_entropy.cu"]

    def nvcc_args(self) -> list[str]:
        return ["--ftz=true"]  # A probability below 1e-38 is then 0, which spares three instructions for each logit.

    def fallback(self) -> Any:
        return SimpleNamespace(logits_to_gradient=_logits_to_gradient, scale_unless_by_one=_scale)

    def sample(self, ops: Any) -> Any:
        torch = import_torch()
        logits, weights, losses = 3 * torch.randn(4, 1003), torch.rand(4), torch.empty(4)
        targets = torch.tensor([0, -100, 517, 1002])
        options = (-100, 0.5, 30.0, 0.1, True, 1024)
        ops.logits_to_gradient(logits, targets, weights, losses, *options, grid=4, block=64, shared_bytes=1024)
        ops.scale_unless_by_one(logits, logits.numel(), weights, grid=2, block=64)
        return logits, losses


def _logits_to_gradient(
    logits: "Tensor",
    targets: "Tensor",
    weights: "Tensor",
    losses: "Tensor",
    ignore_index: int,
    scale: float,
    cap: float,
    smoothing: float,
    wants_gradient: bool,
    cached_bytes: int,
) -> None:
    class_count = logits.shape[1]
    pieces = (each.split(max(1, _FALLBACK_ELEMENTS // class_count)) for each in (logits, targets, weights, losses))
    for stored, target, weight, loss in zip(*pieces, strict=True):
        scaled = stored.to(loss.dtype) * scale
        capped = (scaled / cap).tanh() if cap else None
        log_shares = (scaled if capped is None else capped * cap).log_softmax(1)
        classes, is_ignored = target.clamp(0, class_count - 1)[:, None], (target == ignore_index)[:, None]
        log_shares.masked_fill_(classes != target[:, None], float("nan"))
        own = -log_shares.gather(1, classes)
        if smoothing:
            own = (1 - smoothing) * own - smoothing * log_shares.mean(1, keepdim=True)
        loss.copy_(own.masked_fill_(is_ignored, 0)[:, 0])
        if wants_gradient:
            gradient = log_shares.exp_().sub_(smoothing / class_count)
            gradient.scatter_(1, classes, gradient.gather(1, classes) - (1 - smoothing)).mul_(weight[:, None])
            stored.copy_((gradient if capped is None else gradient * (1 - capped**2)).masked_fill_(is_ignored, 0))


def _scale(values: "Tensor", count: int, factor: "Tensor") -> None:
    values.view(-1).mul_(factor.flatten()[:1])  # A GPU would round a factor without dimensions to 16 bits.
