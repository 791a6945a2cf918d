"""Makes a Hugging Face Trainer use one of our optimizers."""

import functools
import inspect
from typing import Any

import torch

from ..ops import AdamW, FusedOptimizer

__all__ = ["use_optimizer"]

_TRAINING_ARGUMENTS = {"lr": "learning_rate", "weight_decay": "weight_decay", "max_grad_norm": "max_grad_norm"}


def use_optimizer(trainer: Any, optimizer_class: type[FusedOptimizer] = AdamW, **options: Any) -> None:
    """Call it between `Trainer(...)` and `trainer.train()`.

    The optimizer takes its learning rate, decay groups and clipping from the TrainingArguments, and also
    `adam_beta1`, `adam_beta2` and `adam_epsilon` if it has both betas and eps. `options` go to its constructor.
    """
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, FusedOptimizer)):
        raise TypeError(f"optimizer_class must be a class of opforge.ops, such as AdamW, but got {optimizer_class!r}")
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise ValueError(
            "this Trainer has an optimizer already. Construct it without optimizers= and "
            "optimizer_cls_and_kwargs=, and call use_optimizer before train()."
        )
    for option, argument in _TRAINING_ARGUMENTS.items():
        if option in options:
            raise ValueError(f"{option} comes from the Trainer. Set TrainingArguments({argument}=...) instead.")
    if trainer.is_deepspeed_enabled and "optimizer" in trainer.accelerator.state.deepspeed_plugin.deepspeed_config:
        raise ValueError(
            "the DeepSpeed config names an optimizer, which the Trainer would use instead. Remove its "
            '"optimizer" section, or keep it and call opforge.integrations.deepspeed.install().'
        )
    trainer.create_optimizer = functools.partial(_create_optimizer, trainer, optimizer_class, options)
    # DeepSpeed and FSDP1 show the optimizer flat pieces of the gradients, so only they can find the norm.
    flattens = trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2)
    if not flattens:
        trainer._clip_grad_norm = functools.partial(_clip_in_step, trainer)


def _create_optimizer(
    trainer: Any, optimizer_class: type[FusedOptimizer], options: dict[str, Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Reads the TrainingArguments only now, because a hyperparameter search edits them for each trial."""
    arguments = trainer.args
    settings = {"lr": arguments.learning_rate}
    if {"betas", "eps"} <= inspect.signature(optimizer_class).parameters.keys():
        settings |= {"betas": (arguments.adam_beta1, arguments.adam_beta2), "eps": arguments.adam_epsilon}
    trainer.optimizer_cls_and_kwargs = (optimizer_class, settings | options)
    return type(trainer).create_optimizer(trainer, *args, **kwargs)


def _clip_in_step(trainer: Any, model: Any) -> Any:
    """Takes the place of the Trainer's clipping. A Trainer that never calls it clips by itself, and still once."""
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # Accelerate wraps it
    if not isinstance(optimizer, FusedOptimizer):
        return type(trainer)._clip_grad_norm(trainer, model)
    optimizer.max_grad_norm = trainer.args.max_grad_norm
    # The Trainer logs this tensor after the step, which fills it in.
    logged = torch.zeros((), device=trainer.args.device)

    def report(*_: Any) -> None:
        if (norm := optimizer.grad_norm) is not None:
            logged.copy_(norm)

    if (previous := getattr(trainer, "_opforge_norm_hook", None)) is not None:
        previous.remove()
    trainer._opforge_norm_hook = optimizer.register_step_post_hook(report)
    return logged
