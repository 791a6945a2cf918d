"""Checks the built-in optimizers' hyperparameters, and names them as their rules do."""

import math
from typing import Any

from ..rules.adam import DecayMode
from .runtime.settings import number, switch


def gains(betas: Any) -> dict[str, float]:
    """Each 1 - beta."""
    try:
        first, second = betas
    except (TypeError, ValueError):
        raise TypeError(f"betas must be a pair of numbers, but got {betas!r}") from None
    return {"gain1": 1 - number("betas[0]", first, below=1), "gain2": 1 - number("betas[1]", second, below=1)}


def adam(
    betas: Any, eps: Any, bias_correction: Any, decay_mode: DecayMode, corrects_eps: bool = False
) -> dict[str, float]:
    return {
        **gains(betas),
        "eps": number("eps", eps),
        "bias_correction": switch("bias_correction", bias_correction),
        "corrects_eps": corrects_eps,
        "decay_mode": decay_mode,
    }


def lamb(
    betas: Any,
    eps: Any,
    eps_inside_sqrt: Any,
    bias_correction: Any,
    min_coeff: Any,
    max_coeff: Any,
    apex: bool,
) -> dict[str, float]:
    lowest = number("min_coeff", min_coeff)
    highest = max_coeff if max_coeff == math.inf else number("max_coeff", max_coeff, low=lowest)
    return {
        **gains(betas),
        "eps": number("eps", eps),
        "eps_inside_sqrt": switch("eps_inside_sqrt", eps_inside_sqrt),
        "bias_correction": switch("bias_correction", bias_correction),
        "min_coeff": 0.0 if apex else lowest,
        "max_coeff": math.inf if apex else highest,
        "apex": apex,
    }
