"""Makes a Hugging Face Trainer use one of our optimizers, and a model our loss."""

import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..ops import (
    ADOPT,
    CAME,
    AdamW,
    Adan,
    FusedOptimizer,
    Muon,
    ProdigyPlusScheduleFree,
    StableAdamW,
    TransformersAdafactor,
    muon_groups,
)
from ..ops.backward.sources import awaits_sharding
from ..ops.optimizer import stepper_of
from ..ops.options.owner import params_of
from ..ops.schedule_free import ScheduleFree
from ..ops.tensors import labels
from . import trainer_weights
from .fused_loss import fuse_loss
from .trainer_hooks import (
    CLIP_GRAD_NORM,
    GET_GRAD_NORM,
    argument_set,
    defining_classes,
    optimizer_made,
    ours_within,
    wrap,
)

__all__ = ["fuse_loss", "use_optimizer"]

_TRAINING_ARGUMENTS = {"lr": "learning_rate", "weight_decay": "weight_decay", "max_grad_norm": "max_grad_norm"}
_ADAM_ARGUMENTS = {"adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}
_WITH_OWN_BETAS = (Adan, ADOPT, CAME, ProdigyPlusScheduleFree, StableAdamW)
"""Adam's betas and eps would mean something else to these, or would spoil them."""
_NAME_PATTERNS = "exclude_from_weight_decay"
_GROUP_KEYWORDS = ("params", "model", "optimizer_dict")
"""Under these keywords, get_optimizer_cls_and_kwargs can give the Trainer other groups than the model's."""


def use_optimizer(trainer: Any, optimizer_class: type[FusedOptimizer] | None = None, **options: Any) -> None:
    """Makes the Trainer use `optimizer_class`. Call it between `Trainer(...)` and `trainer.train()`.

    By default that is AdamW, or for `optim="adafactor"` TransformersAdafactor.
    The optimizer takes its learning rate, decay groups and clipping from the TrainingArguments, and also
    `adam_beta1`, `adam_beta2` and `adam_epsilon` if it has both betas and eps. `options` go to its constructor.
    Muon gets the groups of `muon_groups`, and those three arguments go to its AdamW groups.
    An argument that was set but has no effect warns.

    With schedule-free or `ema_decay`, the Trainer evaluates, predicts with and saves the averaged weights.
    """
    if not hasattr(trainer, "create_optimizer"):
        raise TypeError(f"use_optimizer got a {type(trainer).__name__}. Pass it the transformers Trainer.")
    if optimizer_class is None:
        optimizer_class = TransformersAdafactor if trainer.args.optim == "adafactor" else AdamW
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, FusedOptimizer)):
        raise TypeError(f"optimizer_class must be a class of opforge.ops, such as AdamW, but got {optimizer_class!r}")
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise ValueError(
            "this Trainer has an optimizer already. Construct it without optimizers= and "
            "optimizer_cls_and_kwargs=, and call use_optimizer before train()."
        )
    if trainer.is_deepspeed_enabled and "optimizer" in trainer.accelerator.state.deepspeed_plugin.deepspeed_config:
        raise ValueError(
            "the DeepSpeed config names an optimizer, which the Trainer would use instead. Remove its "
            '"optimizer" section, or keep it and call opforge.integrations.deepspeed.install().'
        )
    _follow_options(trainer, options)
    trainer.create_optimizer = functools.partial(_create_optimizer, trainer, optimizer_class, options)
    wrap(trainer, "create_scheduler", _create_scheduler)
    trainer_weights.install(trainer)


def adopt_optimizer(trainer: Any, options: dict[str, Any]) -> None:
    """As `use_optimizer`, but the Trainer makes its optimizer as ever, and the launcher turns that into ours."""
    _follow_options(trainer, options)
    wrap(trainer, "create_optimizer", functools.partial(_adopt_when_made, options))
    trainer_weights.install(trainer)


def _adopt_when_made(options: dict[str, Any], trainer: Any, create: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_new, model = trainer.optimizer is None, _model_to_train(trainer, *args, *kwargs.values())
    returned = create(*args, **kwargs)
    if (optimizer := ours_within(optimizer_made(trainer, returned))) and (is_new or options.get("step_in_backward")):
        _choose_who_clips(trainer, optimizer, model)
    return returned


def _model_to_train(trainer: Any, *given: Any) -> torch.nn.Module:
    """The model that create_optimizer was given, or else the Trainer's. Errors will use its parameters' names."""
    model = next((each for each in given if isinstance(each, torch.nn.Module)), trainer.model)
    labels.learn_names(model)
    return model


def _follow_options(trainer: Any, options: dict[str, Any]) -> None:
    for option, argument in _TRAINING_ARGUMENTS.items():
        if option in options:
            raise ValueError(f"{option} comes from the Trainer. Set TrainingArguments({argument}=...) instead.")
    if options.get("step_in_backward"):
        _check_stepping_in_backward(trainer, options)
        trainer.training_step = functools.partial(_training_step, trainer)
        # The Trainer's own way to find the norm would scale the few gradients that are left.
        setattr(trainer, GET_GRAD_NORM, lambda _, grad_norm=None: grad_norm)


def _check_stepping_in_backward(trainer: Any, options: dict[str, Any]) -> None:
    if not getattr(trainer.accelerator, "is_fsdp2", False) and awaits_sharding(list(trainer.model.parameters())):
        raise ValueError(
            "in a distributed job step_in_backward needs FSDP2, and this Trainer does not use it. Turn it on with "
            'the TrainingArguments fsdp and fsdp_config={"version": 2}, or drop step_in_backward.'
        )
    if trainer.args.max_grad_norm and not defining_classes(trainer, CLIP_GRAD_NORM):
        raise ValueError(
            "before transformers 5.3 the Trainer always clips by itself, which is too late for step_in_backward. "
            "Install transformers>=5.3 and pass clipping='running', or set TrainingArguments(max_grad_norm=0)."
        )
    if trainer.args.max_grad_norm and str(options.get("clipping")).lower() != "running":
        raise ValueError(
            f"the Trainer clips at max_grad_norm={trainer.args.max_grad_norm}, but step_in_backward updates weights "
            "before the norm is known. Pass clipping='running' too, or set TrainingArguments(max_grad_norm=0)."
        )
    if trainer.accelerator.scaler is not None:
        raise ValueError("step_in_backward cannot work with fp16's loss scaling. Set TrainingArguments(bf16=True).")


def _training_step(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Lets only the last of the accumulated batches step, and gives the optimizer its limit before backward."""
    optimizer = ours_within(trainer.optimizer)
    assert optimizer is not None, "create_optimizer has checked it"
    optimizer.max_grad_norm = trainer.args.max_grad_norm or None
    with contextlib.nullcontext() if trainer.accelerator.sync_gradients else optimizer.accumulating():
        return type(trainer).training_step(trainer, *args, **kwargs)


def _create_optimizer(
    trainer: Any, optimizer_class: type[FusedOptimizer], options: dict[str, Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Reads the TrainingArguments only now, because a hyperparameter search edits them for each trial."""
    arguments = trainer.args
    settings = {"lr": arguments.learning_rate}
    keywords, is_muon = inspect.signature(optimizer_class).parameters, issubclass(optimizer_class, Muon)
    model = _model_to_train(trainer, *args, *kwargs.values())
    if ({"betas", "eps"} <= keywords.keys() and not issubclass(optimizer_class, _WITH_OWN_BETAS)) or is_muon:
        defaults = getattr(keywords.get("betas"), "default", ())
        further = defaults[2:] if isinstance(defaults, tuple) else ()  # AdEMAMix has a third beta.
        settings |= {"betas": (arguments.adam_beta1, arguments.adam_beta2, *further), "eps": arguments.adam_epsilon}
    if issubclass(optimizer_class, TransformersAdafactor):
        settings |= {"scale_parameter": False, "relative_step": False}  # The Trainer's own Adafactor has these.
    previous = trainer.optimizer
    if previous is None:
        _warn_of_dropped(arguments, optimizer_class, settings.keys() - options.keys())
        settings |= _chosen_by_subclass(trainer, model, optimizer_class, settings)
    make: Any = optimizer_class
    if is_muon:
        adamw = {"betas": options.get("betas", settings.pop("betas")), "eps": settings.pop("eps")}
        make, options = _muon_for(optimizer_class, model, adamw), {k: v for k, v in options.items() if k != "betas"}
    settings |= options
    # The Trainer's groups have no names, so the patterns are applied once they have been given some.
    patterns = settings.pop(_NAME_PATTERNS, None) if _NAME_PATTERNS in keywords else None
    # A subclass's own create_optimizer may ask for the class in either way.
    trainer.optimizer_cls_and_kwargs = (make, settings)
    trainer.get_optimizer_cls_and_kwargs = lambda *_, **__: (make, dict(settings))
    returned = type(trainer).create_optimizer(trainer, *args, **kwargs)

    if (optimizer := ours_within(made := optimizer_made(trainer, returned))) is None:
        trainer.optimizer = previous
        raise TypeError(
            f"{type(trainer).__name__}.create_optimizer gave {type(made).__module__}.{type(made).__name__}, not "
            f"opforge's {optimizer_class.__name__}. Have it take the class and its keywords from "
            "self.get_optimizer_cls_and_kwargs(self.args), or construct ours there and drop use_optimizer."
        )
    if not isinstance(optimizer, optimizer_class):
        warnings.warn(
            f"{type(trainer).__name__}.create_optimizer made its own {type(optimizer).__name__}, so the class and "
            "options given to use_optimizer have no effect.",
            stacklevel=2,
        )
    elif patterns and previous is None:
        _exclude_by_name(optimizer, model, patterns)
    if previous is None:
        _choose_who_clips(trainer, optimizer, model)
    return returned


def _chosen_by_subclass(
    trainer: Any, model: torch.nn.Module, optimizer_class: type[FusedOptimizer], settings: dict[str, Any]
) -> dict[str, Any]:
    """The groups and the keywords that a subclass's get_optimizer_cls_and_kwargs adds to the Trainer's, or changes."""
    name = "get_optimizer_cls_and_kwargs"
    *overriding, base = defining_classes(trainer, name)
    if not overriding:
        return {}
    own = vars(overriding[0])[name].__get__(trainer, type(trainer))
    takes_model = list(inspect.signature(own).parameters) != ["args"]
    # Another optim, which has no effect here, might need a package or choose groups of its own.
    with argument_set(trainer, "optim", "adamw_torch"):
        usual = getattr(base, name)(trainer.args, model)[1]
        given = (own(trainer.args, model) if takes_model else own(trainer.args))[1]
    changed = {key: value for key, value in given.items() if key not in usual or value != usual[key]}
    known = {*_GROUP_KEYWORDS, *settings, *inspect.signature(optimizer_class).parameters}
    if unknown := sorted(changed.keys() - known):
        warnings.warn(
            f"{optimizer_class.__name__} ignores these keywords of {type(trainer).__name__}.{name}: "
            f"{', '.join(unknown)}. Give the optimizer's own keywords to use_optimizer.",
            stacklevel=3,
        )
    return {key: value for key, value in changed.items() if key in known}


def _create_scheduler(trainer: Any, create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Schedule-free's average takes the place of a decay, so the Trainer's default schedule keeps only its warm-up."""
    if not isinstance(ours_within(trainer.optimizer), ScheduleFree) or trainer.args.lr_scheduler_type != "linear":
        return create(*args, **kwargs)
    with argument_set(trainer, "lr_scheduler_type", "constant_with_warmup"):
        return create(*args, **kwargs)


def _muon_for(muon: Any, model: torch.nn.Module, adamw: dict[str, Any]) -> Any:
    """A stand-in for the class `muon`, which divides each of the Trainer's groups as `muon_groups` does the model."""
    kinds = muon_groups(model, **adamw)

    def divided(params: Any) -> list[dict[str, Any]]:
        given, groups = list(params), []
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            left = dict.fromkeys(group["params"])
            for kind in [] if "use_muon" in group else kinds:
                own = [param for param in kind["params"] if left.pop(param, False) is None]
                groups += [kind | group | {"params": own}] if own else []
            groups += [{"use_muon": False} | group | {"params": list(left)}] if left else []
        return groups

    # The Trainer calls only a subclass of Optimizer in the usual way. Its instances are of the class that was given.
    def construct(_: type, params: Any, **settings: Any) -> Any:
        return muon(divided(params), **settings)

    return type(muon.__name__, (muon,), {"__new__": construct})


def _warn_of_dropped(arguments: Any, optimizer_class: type[FusedOptimizer], taken: set[str]) -> None:
    unused = [name for name, option in _ADAM_ARGUMENTS.items() if option not in taken]
    unused += ["optim_args", "optim_target_modules"]
    # The class holds the defaults of its fields.
    dropped = [name for name in unused if getattr(arguments, name, None) != getattr(type(arguments), name, None)]
    if arguments.optim not in (
        "adamw_torch",
        "adamw_torch_fused",
        *["adafactor"] * issubclass(optimizer_class, TransformersAdafactor),
    ):
        dropped.append("optim")
    if dropped:
        warnings.warn(
            f"{optimizer_class.__name__} ignores these TrainingArguments: {', '.join(dropped)}. "
            "Leave them unset, and give the optimizer's own keywords to use_optimizer.",
            stacklevel=3,
        )


def _exclude_by_name(optimizer: FusedOptimizer, model: torch.nn.Module, patterns: Any) -> None:
    names = {param: name for name, param in model.named_parameters()}
    for group in optimizer.param_groups:
        group.setdefault("param_names", [names.get(param, "") for param in group["params"]])
        group[_NAME_PATTERNS] = (patterns,) if isinstance(patterns, str) else tuple(patterns)


def _choose_who_clips(trainer: Any, optimizer: FusedOptimizer, model: torch.nn.Module) -> None:
    """Moves clipping into the step, wherever the step finds the same norm as the Trainer would."""
    # The TrainingArguments decide how to clip. A limit that has been assigned, even None, wins over a checkpoint's.
    optimizer.max_grad_norm = optimizer.max_grad_norm
    # DeepSpeed and FSDP1 show the optimizer flat pieces of the gradients, so only they can find the norm.
    flattens = trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2)
    # The Trainer leaves other parameters than the model's, such as a loss's, out of the norm.
    trains_more = not set(params_of(optimizer.param_groups)) <= set(model.parameters())
    if stepper_of(optimizer).options.mode.step_in_backward or not (flattens or trains_more):
        setattr(trainer, CLIP_GRAD_NORM, functools.partial(_clip_in_step, trainer))


def _clip_in_step(trainer: Any, model: Any) -> Any:
    """Takes the place of the Trainer's clipping. A Trainer that never calls this clips by itself, so only once."""
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # Accelerate wraps the optimizer.
    if not isinstance(optimizer, FusedOptimizer):
        return getattr(type(trainer), CLIP_GRAD_NORM)(trainer, model)
    optimizer.max_grad_norm = trainer.args.max_grad_norm
    if trainer.accelerator.scaler is not None and not stepper_of(optimizer).unscales_in_step:
        trainer.accelerator.unscale_gradients()  # The Trainer's own clipping unscales too, and callbacks rely on that.
    # The Trainer logs this tensor after the step, which fills it in. A scaler calls no step after an overflow.
    logged = torch.full((), math.nan, device=trainer.args.device)

    def report(*_: Any) -> None:
        if (norm := optimizer.grad_norm) is not None:
            logged.copy_(norm)

    if (previous := getattr(trainer, "opforge_norm_hook", None)) is not None:
        previous.remove()
    trainer.opforge_norm_hook = optimizer.register_step_post_hook(report)
    return logged
