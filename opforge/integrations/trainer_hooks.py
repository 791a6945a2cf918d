"""The means by which use_optimizer changes one Hugging Face Trainer, and leaves its class alone."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ..ops import FusedOptimizer

# These are all the Trainer's private methods that opforge replaces or calls. transformers has no public hook for them.
CLIP_GRAD_NORM, GET_GRAD_NORM = "_clip_grad_norm", "_get_grad_norm"
SAVE_OPTIMIZER, LOAD_OPTIMIZER = "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"
LOAD_MODEL, LOAD_BEST_MODEL = "_load_from_checkpoint", "_load_best_model"


def wrap(trainer: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Turns each later call of the method into `wrapper(trainer, method, *args, **kwargs)`."""
    method = getattr(trainer, name)
    setattr(trainer, name, functools.update_wrapper(functools.partial(wrapper, trainer, method), method))


def defining_classes(trainer: Any, name: str) -> list[Any]:
    """The Trainer's classes that define the method. The last is that of transformers, and any others override it."""
    return [cls for cls in type(trainer).__mro__ if name in vars(cls)]


@contextlib.contextmanager
def argument_set(trainer: Any, name: str, value: Any) -> Iterator[None]:
    """Changes one of the TrainingArguments only for a while, since other Trainers may share them."""
    previous = getattr(trainer.args, name)
    setattr(trainer.args, name, type(previous)(value))  # The Trainer holds such choices as enums.
    try:
        yield
    finally:
        setattr(trainer.args, name, previous)


def optimizer_made(trainer: Any, returned: Any) -> Any:
    """Some subclasses' create_optimizer returns the optimizer, and others only assign it."""
    return trainer.optimizer if returned is None else returned


def ours_within(optimizer: Any, depth: int = 4) -> FusedOptimizer | None:
    """Finds the FusedOptimizer inside any wrappers, such as Accelerate's and Lookahead."""
    if isinstance(optimizer, FusedOptimizer):
        return optimizer
    members = getattr(optimizer, "__dict__", {}).values() if depth else ()
    found = (ours_within(member, depth - 1) for member in members if hasattr(member, "zero_grad"))
    return next((each for each in found if each is not None), None)
