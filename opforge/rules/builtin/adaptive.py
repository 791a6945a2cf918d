"""The rules that size each step by past gradients alone: Adagrad, RMSprop, Adadelta, Rprop and Adafactor."""

from typing import Any

from ..definition import TracedRule, rule
from ..functions import (
    clamp,
    column_mean,
    element_count,
    element_epsilon,
    lerp,
    maximum,
    minimum,
    norm,
    row_mean,
    rsqrt,
    sign,
    sqrt,
    where,
)
from ..state import Slot
from .adam import with_l2


def _make_adagrad(sum_per: str) -> TracedRule:
    @rule(sum=Slot(per=sum_per, squares=True))
    def adagrad(p: Any, g: Any, s: Any, *, lr: Any, weight_decay: Any, lr_decay: Any, eps: Any) -> Any:
        g = with_l2(g, p, weight_decay)
        s.sum += row_mean(g * g) if sum_per == "row" else g * g
        return p - lr / (1 + (s.step - 1) * lr_decay) * (g / (sqrt(s.sum) + eps))

    return adagrad


adagrad = _make_adagrad("element")
row_wise_adagrad = _make_adagrad("row")


@rule(square_avg=Slot(squares=True), momentum_buffer=Slot(when="momentum"), grad_avg=Slot(when="centered"))
def rmsprop(
    p: Any,
    g: Any,
    s: Any,
    *,
    lr: Any,
    alpha: Any = 0.99,
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    momentum: Any = 0.0,
    centered: bool = False,
) -> Any:
    g = with_l2(g, p, weight_decay)
    s.square_avg = variance = lerp(s.square_avg, g * g, 1 - alpha)
    if centered:
        s.grad_avg = lerp(s.grad_avg, g, 1 - alpha)
        variance = variance - s.grad_avg**2
    direction = g / (sqrt(variance) + eps)
    if momentum:
        s.momentum_buffer = direction = momentum * s.momentum_buffer + direction
    return p - lr * direction


@rule(square_avg=Slot(squares=True), acc_delta=Slot(squares=True))
def adadelta(p: Any, g: Any, s: Any, *, lr: Any, rho: Any = 0.9, eps: Any = 1e-6, weight_decay: Any = 0.0) -> Any:
    g = with_l2(g, p, weight_decay)
    s.square_avg = lerp(s.square_avg, g * g, 1 - rho)
    delta = sqrt(s.acc_delta + eps) / sqrt(s.square_avg + eps) * g
    s.acc_delta = lerp(s.acc_delta, delta * delta, 1 - rho)
    return p - lr * delta


def _learning_rate(p: Any, lr: Any) -> Any:
    return lr


@rule(prev=Slot(), step_size=Slot(squares=True, init=_learning_rate))
def rprop(p: Any, g: Any, s: Any, *, lr: Any, etas: Any = (0.5, 1.2), step_sizes: Any = (1e-6, 50.0)) -> Any:
    shrink, grow = etas
    agreement = g * s.prev
    size = where(s.step == 1, lr, s.step_size)  # A skipped step may have created the state under another lr.
    s.step_size = clamp(size * where(agreement > 0, grow, where(agreement < 0, shrink, 1)), *step_sizes)
    s.prev = where(agreement < 0, 0, g)
    return p - sign(s.prev) * s.step_size


def _make_adafactor(factored: bool) -> TracedRule:
    factors = {"row_var": Slot(per="row", squares=True), "col_var": Slot(per="column", squares=True)}

    @rule(**factors if factored else {"variance": Slot(squares=True)})
    def adafactor(
        p: Any,
        g: Any,
        s: Any,
        *,
        lr: Any,
        beta2_decay: Any = -0.8,
        eps1: Any = -1.0,
        eps2: Any = 1e-3,
        d: Any = 1.0,
        weight_decay: Any = 0.0,
    ) -> Any:
        """A negative `eps1` stands for the spacing of the type that the step is computed in."""
        least, gain = where(eps1 < 0, element_epsilon(), eps1), s.step**beta2_decay
        if factored:
            s.row_var = lerp(s.row_var, row_mean(g * g), gain)
            s.col_var = lerp(s.col_var, column_mean(g * g), gain)
            # The roots are taken for each row and column, so that an element costs only a product.
            scale = rsqrt(s.row_var) * rsqrt(s.col_var / maximum(column_mean(s.row_var), least))
        else:
            s.variance = lerp(s.variance, g * g, gain)
            scale = rsqrt(s.variance)
        update = g * minimum(scale, 1 / least)
        p_rms, update_rms = (norm(each) / sqrt(element_count()) for each in (p, update))
        rate = maximum(p_rms, eps2) * minimum(lr, rsqrt(s.step)) / maximum(update_rms / d, 1)
        return p * (1 - lr * weight_decay) - rate * update

    return adafactor


adafactor = _make_adafactor(factored=True)
unfactored_adafactor = _make_adafactor(factored=False)
