"""Decides which weights a Hugging Face Trainer evaluates, saves and resumes from.

With schedule-free or `ema_decay`, the model to use is an average of the weights that are trained. The Trainer
evaluates and saves that average, in checkpoints too. So a checkpoint gets one more file, with the trained weights.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..accelerator.room import Need
from ..ops import FusedOptimizer
from ..ops.optimizer import stepper_of
from ..ops.options.owner import params_of
from ..ops.schedule_free import ScheduleFree
from ..ops.state.master_keeper import MASTER_KEYS
from ..ops.tensors import sharding
from ..rules.program import AVERAGE
from .adapters import adapters_keeping_their_dtype
from .trainer_hooks import (
    LOAD_BEST_MODEL,
    LOAD_MODEL,
    LOAD_OPTIMIZER,
    SAVE_OPTIMIZER,
    defining_classes,
    ours_within,
    wrap,
)

_TRAINED_WEIGHTS_FILE, _OPTIMIZER_FILE, _SCHEDULER_FILE = "trained_weights.pt", "optimizer.pt", "scheduler.pt"


def install(trainer: Any) -> None:
    for name in ("evaluate", "predict", "save_model"):
        wrap(trainer, name, _with_average)
    wrap(trainer, "train", _train)
    wrap(trainer, SAVE_OPTIMIZER, _save_training_state)
    wrap(trainer, LOAD_OPTIMIZER, _load_training_state)
    wrap(trainer, LOAD_MODEL, _load_model)
    wrap(trainer, LOAD_BEST_MODEL, _load_best_model)


def _with_average(trainer: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    optimizer = ours_within(trainer.optimizer)
    with contextlib.ExitStack() as stack:
        # The caller may be inside averaged() already, as is evaluate() when it calls itself for each data set.
        if optimizer is not None and stepper_of(optimizer).store.lent_averages is None:
            if isinstance(optimizer, ScheduleFree) and _holds_training_point(optimizer):
                stack.enter_context(_in_eval_mode(optimizer))
            if _moving_averages(optimizer):
                stack.enter_context(optimizer.averaged())
        return method(*args, **kwargs)


@contextlib.contextmanager
def _in_eval_mode(optimizer: ScheduleFree) -> Iterator[None]:
    """Enters eval mode, and afterwards restores the weights from copies.

    train() would undo eval() only within rounding, and a run would then depend on how often it is saved.
    """
    params = params_of(optimizer.param_groups)
    # eval() would convert masters that have just been loaded in another form, and the copies would no longer fit.
    stepper_of(optimizer).store.settle_masters()
    masters = [optimizer.state.get(param, {}).get(key) for param in params for key in MASTER_KEYS]
    moved = [param for param in params if optimizer.state.get(param)] + [each for each in masters if each is not None]
    size = sum(_shard(tensor).nbytes for tensor in moved)
    Need("keeping schedule-free's trained weights while the Trainer evaluates or saves", size, size).require()
    copies = [_shard(tensor).to("cpu", copy=True) for tensor in moved]
    optimizer.eval()
    try:
        yield
    finally:
        optimizer.train()
        for tensor, copy in zip(moved, copies, strict=True):
            _shard(tensor).copy_(copy)


def _train(trainer: Any, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = train(*args, **kwargs)
    _leave_train_mode(ours_within(trainer.optimizer))
    return result


def _save_training_state(trainer: Any, save: Callable[..., Any], /, output_dir: str, *args: Any, **kwargs: Any) -> None:
    save(output_dir, *args, **kwargs)
    optimizer, path = ours_within(trainer.optimizer), Path(output_dir, _TRAINED_WEIGHTS_FILE)
    # Under FSDP the Trainer has just saved the trained weights itself, and resumes from those.
    if optimizer is None or trainer.is_fsdp_enabled:
        return
    if _holds_training_point(optimizer) or _moving_averages(optimizer):
        params = (param.detach() for param in params_of(optimizer.param_groups))
        weights = [sharding.whole(param).cpu() if sharding.is_dtensor(param) else param for param in params]
        if trainer.args.should_save:
            torch.save(weights, path)
    elif trainer.args.should_save:
        path.unlink(missing_ok=True)  # An earlier run may have written to this folder.


def _load_training_state(trainer: Any, load: Callable[..., Any], /, checkpoint: str | None) -> None:
    if checkpoint is None or (optimizer := ours_within(trainer.optimizer)) is None:
        load(checkpoint)
        return
    folder = Path(checkpoint)
    if (folder / _TRAINED_WEIGHTS_FILE).is_file():
        _load_trained_weights(optimizer, folder / _TRAINED_WEIGHTS_FILE)
    is_overridden = len(defining_classes(trainer, LOAD_OPTIMIZER)) > 1
    has_files = all((folder / name).is_file() for name in (_OPTIMIZER_FILE, _SCHEDULER_FILE))
    if has_files and not (is_overridden or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        # The Trainer would read the whole file into memory, and with several ranks into each GPU's.
        trainer.optimizer.load_state_dict(_mapped(folder / _OPTIMIZER_FILE))
        trainer.lr_scheduler.load_state_dict(torch.load(folder / _SCHEDULER_FILE, weights_only=True))
    else:
        load(checkpoint)


def _load_trained_weights(optimizer: FusedOptimizer, path: Path) -> None:
    params, weights = params_of(optimizer.param_groups), _mapped(path)
    if [weight.shape for weight in weights] != [param.shape for param in params]:
        raise ValueError(
            f"the tensors in {path} do not have the shapes of the parameters that are being trained. "
            "Resume with the model, the trainable parameters and the optimizer class that the run was saved with."
        )
    for param, weight in zip(params, weights, strict=True):
        _shard(param).copy_(sharding.shard_like(param, weight))


def _load_model(trainer: Any, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Makes the loaded weights the average too. Otherwise the last run's average would be evaluated in their place."""
    optimizer = ours_within(trainer.optimizer)
    _leave_train_mode(optimizer)
    with adapters_keeping_their_dtype(trainer.model):
        load(*args, **kwargs)
    for param, average in _moving_averages(optimizer).items():
        _shard(average).copy_(_shard(param))


def _load_best_model(trainer: Any, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    optimizer = ours_within(trainer.optimizer)
    has_average = _holds_training_point(optimizer) or bool(_moving_averages(optimizer))
    # A parameter that the checkpoint lacks, as an adapter's file lacks most, must end with its average too.
    for param, average in _moving_averages(optimizer).items():
        _shard(param).copy_(_shard(average))
    _load_model(trainer, load, *args, **kwargs)
    if optimizer is None or not (has_average and trainer.is_fsdp_enabled):
        return
    # FSDP has loaded the trained weights, and their average is in the optimizer that was saved with them.
    getattr(trainer, LOAD_OPTIMIZER)(trainer.state.best_model_checkpoint)
    _leave_train_mode(optimizer)
    if params := list(_moving_averages(optimizer)):
        with optimizer.averaged():
            averages = [_shard(param).to("cpu", copy=True) for param in params]
        for param, average in zip(params, averages, strict=True):
            _shard(param).copy_(average)


def _holds_training_point(optimizer: FusedOptimizer | None) -> bool:
    return isinstance(optimizer, ScheduleFree) and any(group["train_mode"] for group in optimizer.param_groups)


def _leave_train_mode(optimizer: FusedOptimizer | None) -> None:
    if isinstance(optimizer, ScheduleFree):
        optimizer.eval()


def _moving_averages(optimizer: FusedOptimizer | None) -> dict[Tensor, Tensor]:
    """The averages of `ema_decay`, by parameter. A user's rule may have a slot of the same name, which is not one."""
    if optimizer is None:
        return {}
    return {
        param: average
        for group in optimizer.param_groups
        if AVERAGE not in optimizer.state_names(group)
        for param in group["params"]
        if (average := optimizer.state.get(param, {}).get(AVERAGE)) is not None
    }


def _mapped(path: Path) -> Any:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)


def _shard(tensor: Tensor) -> Tensor:
    shard: Tensor = sharding.local(tensor)
    return shard.detach()
