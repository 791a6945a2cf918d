"""How an optimizer works with GradScaler, which hands it `grad_scale` and `found_inf` for the length of a step."""

import functools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

_LIGHTNING = ("lightning.", "lightning_fabric.", "pytorch_lightning.")


class UnscalesInStep:
    """The attribute that asks GradScaler to leave unscaling and skipping to step(). It can be overwritten."""

    def __get__(self, optimizer: torch.optim.Optimizer | None, owner: type | None = None) -> bool:
        if optimizer is None:
            return True
        # Lightning refuses to clip for an optimizer that says yes. Told no, it calls unscale_() first.
        if optimizer.defaults.get("fused") is False or _lightning_may_clip(sys._getframe(1)):
            # unscale_() refuses fp16 gradients.
            grads = (param.grad for group in optimizer.param_groups for param in group["params"])
            return any(grad is not None and grad.dtype == torch.float16 for grad in grads)
        return True


def _lightning_may_clip(asking: FrameType) -> bool:
    while asking.f_code.co_name == "__getattr__" and asking.f_back is not None:  # a wrapper passes the question on
        asking = asking.f_back
    if not str(asking.f_globals.get("__name__")).startswith(_LIGHTNING):
        return False
    # A Trainer that scales but does not clip must not unscale: the user's own hooks may be doing that.
    for frame, _ in traceback.walk_stack(asking):
        trainer = frame.f_locals["self"] if frame.f_code.co_qualname == "Trainer._run" else None
        if trainer is not None:
            return trainer.scaler is None or bool(trainer.gradient_clip_val)
    return True


def forgetting_scale_on_error(step: Callable[..., Any]) -> Callable[..., Any]:
    """GradScaler cleans up only after a step that returns, and multiplies a leftover scale into the next one."""

    @functools.wraps(step)
    def guarded_step(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return step(optimizer, *args, **kwargs)
        except BaseException:
            if _returns_to_scaler(sys._getframe(), optimizer):
                vars(optimizer).pop("grad_scale", None)
                vars(optimizer).pop("found_inf", None)
            raise

    return guarded_step


def _returns_to_scaler(guard: FrameType, optimizer: Any) -> bool:
    """Whether a GradScaler set the two attributes. Those that were set by hand must stay."""
    frame = guard
    while frame.f_back is not None:
        frame = frame.f_back
        if frame.f_code is guard.f_code and frame.f_locals["optimizer"] is optimizer:
            return False  # a subclass's step may catch the error and try again
        if frame.f_code.co_name == "step" and isinstance(scaler := frame.f_locals.get("self"), torch.amp.GradScaler):
            return scaler.is_enabled()
    return False
