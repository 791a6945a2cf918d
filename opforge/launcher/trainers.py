"""Gives each Hugging Face Trainer of the program our optimizer, and its model `fuse_loss` and `offload`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from ..integrations.trainer_hooks import optimizer_made, ours_within, wrap
from ..integrations.transformers import adopt_optimizer, fuse_loss, use_optimizer
from ..memory import offload
from . import bitsandbytes, counterparts, log
from .settings import Settings


def patch(trainer_class: Any, settings: Settings) -> None:
    initialize = trainer_class.__init__

    @functools.wraps(initialize)
    def initialize_with_ours(trainer: Any, /, *arguments: Any, **keywords: Any) -> None:
        call = inspect.signature(initialize).bind(trainer, *arguments, **keywords)
        given = call.arguments
        if settings.fuse_loss or settings.gpu_blocks is not None:
            # The constructor would move the whole model to the GPU, so the model is offloaded before it runs.
            prepare = functools.partial(_prepared, settings, given.get("args"))
            if given.get("model") is not None:
                prepare(given["model"])
            if (make := given.get("model_init")) is not None:
                given["model_init"] = functools.wraps(make)(lambda *trial: prepare(make(*trial)))
        initialize(*call.args, **call.kwargs)
        _choose_optimizer(trainer, settings)

    trainer_class.__init__ = initialize_with_ours


def _prepared(settings: Settings, arguments: Any, model: nn.Module) -> nn.Module:
    if settings.fuse_loss:
        fuse_loss(model)
        log.replaced(log.MODEL, f"{type(model).__name__} has fuse_loss")
    if settings.gpu_blocks is not None:
        offload(model, gpu_blocks=settings.gpu_blocks, device=None if arguments is None else arguments.device)
        log.replaced(log.MODEL, f"{type(model).__name__} has offload(gpu_blocks={settings.gpu_blocks})")
    return model


def _choose_optimizer(trainer: Any, settings: Settings) -> None:
    if settings.optimizer and trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None:
        declared = inspect.signature(cls := counterparts.class_named(settings.optimizer)).parameters
        defaults = {name: declared[name].default for name in settings.dropped & declared.keys()}
        use_optimizer(trainer, cls, **defaults | settings.options)
        log.replaced(log.OPTIMIZER, f"{type(trainer).__name__} uses opforge.ops.{cls.__name__}")
    else:
        adopt_optimizer(trainer, settings.options)
        wrap(trainer, "create_optimizer", functools.partial(_create_own_optimizer, settings))


def _create_own_optimizer(
    settings: Settings, trainer: Any, create: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    token = bitsandbytes.TRAINERS_MODEL.set(trainer.model)
    try:
        returned = create(*arguments, **keywords)
    finally:
        bitsandbytes.TRAINERS_MODEL.reset(token)
    if settings.options and ours_within(made := optimizer_made(trainer, returned)) is None:
        raise TypeError(
            f"the Trainer's optimizer is a {type(made).__module__}.{type(made).__name__}, which opforge does not "
            f"replace, so --set {next(iter(settings.options))} has no effect. Choose one of ours with --optimizer."
        )
    return returned
