"""Reads optimi's checkpoints, whose moments are already corrected for bias and whose weights carry a Kahan sum."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from ...tensors.checks import HALF_DTYPES
from . import algorithms
from .tensors import dense
from .writer import Algorithm, Decoder, Entry, Misfit, SavedGroup, Writer, keys

REQUIRED = "weight_decay decouple_lr kahan_sum setup"
_WITHOUT_EFFECT_HERE = "triton gradient_release foreach torch_init"
OPTIONAL = keys(f"{_WITHOUT_EFFECT_HERE} step")


def translate_shared_options(saved: SavedGroup) -> bool:
    """Translates the options that optimi's classes share, and returns whether the weight decay bypasses the moments."""
    options = saved.options
    decoupled, by_max_lr = options.pop("decouple_wd", False), options.pop("decouple_lr")
    if by_max_lr:
        options["weight_decay"] = options["weight_decay"] / options["max_lr"]
    if options.get("max_lr") is None:  # A max_lr that is a number stays, since it may be OneCycleLR's too.
        options.pop("max_lr", None)
    if options.pop("kahan_sum") and "kahan_comp" in saved.state_keys:
        options["master_bits"] = 32
    for key in keys(f"{_WITHOUT_EFFECT_HERE} setup"):
        options.pop(key, None)
    if "beta1" in options:
        options["betas"] = options.pop("beta1"), options.pop("beta2")
    return bool(decoupled or by_max_lr)


def _from_adam(saved: SavedGroup, live: Mapping[str, Any]) -> Decoder:
    saved.options["decoupled_weight_decay"] = translate_shared_options(saved)
    return partial(_with_bias, betas=saved.options["betas"])


def _from_lion(saved: SavedGroup, live: Mapping[str, Any]) -> Decoder:
    translate_shared_options(saved)
    return with_master


def _from_sgd(saved: SavedGroup, live: Mapping[str, Any]) -> Decoder:
    options = saved.options
    if translate_shared_options(saved) and options["weight_decay"]:
        raise Misfit("it has decouple_wd or decouple_lr, but SGD here adds the weight decay to the gradient.")
    options.update(dampening=options["momentum"] if options["dampening"] else 0, nesterov=False)
    for entry in saved.entries:
        if (buffer := entry.pop("exp_avg", None)) is not None and options["momentum"]:
            entry["momentum_buffer"] = buffer
    return with_master


def _with_bias(entry: Entry, param: Tensor, betas: tuple[float, float]) -> Entry:
    if "step" in entry:
        for name, beta in zip(("exp_avg", "exp_avg_sq"), betas, strict=True):
            entry[name] = _widened(dense(entry, name, param)) * (1 - beta ** float(entry["step"]))
    return with_master(entry, param)


def with_master(entry: Entry, param: Tensor) -> Entry:
    """The Kahan sum is what the weight lacks of its master, so `param` must already hold the saved weights."""
    result = {key: value for key, value in entry.items() if key not in ("kahan_comp", "group")}
    # Where there is no sum, optimi's Triton kernels keep one byte in its place.
    if (
        "kahan_comp" in entry
        and param.dtype in HALF_DTYPES
        and (lack := dense(entry, "kahan_comp", param)).is_floating_point()
    ):
        if lack.shape != param.shape:
            raise Misfit(f"kahan_comp has shape {tuple(lack.shape)}, but must have {tuple(param.shape)}")
        result["master"] = param.detach().float() + lack
    return result


def _widened(values: Tensor) -> Tensor:
    return values.float() if values.dtype in HALF_DTYPES else values


def _writer(algorithm: Algorithm, own: str, translate: Any) -> Writer:
    return Writer(f"optimi's {algorithm.name}", algorithm, keys(f"{own} {REQUIRED}"), OPTIONAL, translate=translate)


WRITERS = (
    # optimi's Adam and RAdam save the same keys, so the class that loads decides.
    _writer(algorithms.ADAM, "beta1 beta2 eps decouple_wd", _from_adam),
    _writer(algorithms.RADAM, "beta1 beta2 eps decouple_wd", _from_adam),
    _writer(algorithms.LION, "beta1 beta2", _from_lion),
    _writer(algorithms.SGD, "momentum dampening decouple_wd", _from_sgd),
)
