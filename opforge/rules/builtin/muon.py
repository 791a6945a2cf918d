"""Muon and NorMuon. Switches are numbers, so one kernel serves every mode."""

from typing import Any

from ..definition import rule
from ..functions import column_mean, lerp, maximum, mean, row_mean, rsqrt, sqrt, where
from ..staged import is_a_stack, orthogonalize
from ..state import Slot

_USUAL = (3.4445, -4.775, 2.0315)
"""A keyword with this default would have to be three numbers, and could be no list of triples."""


def _ahead(g: Any, s: Any, momentum: Any, nesterov: Any) -> Any:
    s.momentum_buffer = lerp(s.momentum_buffer, g, 1 - momentum)
    return where(nesterov, lerp(g, s.momentum_buffer, momentum), s.momentum_buffer)


def _spectral_scale(s: Any, unclamped: Any, transposed: Any) -> Any:
    """Orthogonalizing commutes with transposing, so only the scale must know which side holds the outputs."""
    outputs_per_input = where(transposed, s.columns / s.rows, s.rows / s.columns)
    return sqrt(where(unclamped, outputs_per_input, maximum(outputs_per_input, 1)))


def _decayed(p: Any, update: Any, decay: Any, is_cautious: Any) -> Any:
    """Cautious decay spares a weight that the update moves away from 0."""
    return p * where(is_cautious, where(update * p >= 0, 1 - decay, 1), 1 - decay)


@rule(momentum_buffer=Slot())
def muon(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    weight_decay: Any = 0.1,
    momentum: Any = 0.95,
    nesterov: Any = 1.0,
    iterations: Any = None,
    ns_steps: Any = 5,
    eps: Any = 1e-7,
    flatten: bool | None = None,
    match_rms_adamw: Any = 0.0,
    unclamped: Any = 0.0,
    transposed: Any = 0.0,
    cautious_weight_decay: Any = 0.0,
) -> Any:
    update = orthogonalize(_ahead(g, s, momentum, nesterov), iterations or _USUAL, ns_steps, eps, flatten)
    scale = where(match_rms_adamw, 0.2 * sqrt(maximum(s.rows, s.columns)), _spectral_scale(s, unclamped, transposed))
    return _decayed(p, update, lr * weight_decay, cautious_weight_decay) - lr * scale * update


@rule(momentum_buffer=Slot(), row_var=Slot(per="row", squares=True), col_var=Slot(per="column", squares=True))
def normuon(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    weight_decay: Any = 0.1,
    momentum: Any = 0.95,
    beta2: Any = 0.95,
    nesterov: Any = 0.0,
    iterations: Any = None,
    ns_steps: Any = 5,
    eps: Any = 1e-7,
    flatten: bool | None = None,
    match_rms_adamw: Any = 1.0,
    unclamped: Any = 0.0,
    transposed: bool = False,
    cautious_weight_decay: Any = 0.0,
) -> Any:
    """Each output neuron's updates are brought to one size. The neurons are the rows, unless they are `transposed`."""
    update = orthogonalize(_ahead(g, s, momentum, nesterov), iterations or _USUAL, ns_steps, eps, flatten)
    squares = (column_mean if transposed else row_mean)(update * update)
    if transposed:
        s.col_var = variance = lerp(s.col_var, squares, 1 - beta2)
    else:
        s.row_var = variance = lerp(s.row_var, squares, 1 - beta2)
    of_neuron = 1 / (sqrt(variance) + 1e-10)

    def over_the_matrix(x: Any) -> Any:
        return column_mean(row_mean(x)) if is_a_stack(s.ndim, flatten) else mean(x)

    size = where(match_rms_adamw, 0.2, sqrt(over_the_matrix(squares)) * _spectral_scale(s, unclamped, transposed))
    scale = size * rsqrt(maximum(over_the_matrix(squares * of_neuron**2), 1e-30))
    return _decayed(p, update, lr * weight_decay, cautious_weight_decay) - lr * scale * of_neuron * update
