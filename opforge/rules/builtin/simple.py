"""The rules that keep at most a momentum: SGD and Lion."""

from typing import Any

from ..definition import rule
from ..functions import lerp, sign, where
from ..state import Slot
from .adam import with_l2


@rule(momentum_buffer=Slot(when="momentum"))
def sgd(p: Any, g: Any, s: Any, *, lr: Any, weight_decay: Any, momentum: Any, dampening: Any, nesterov: Any) -> Any:
    g = with_l2(g, p, weight_decay)
    if momentum:
        # The first gradient starts the buffer undamped.
        s.momentum_buffer = momentum * s.momentum_buffer + where(s.step == 1, 1, 1 - dampening) * g
        g = where(nesterov, g + momentum * s.momentum_buffer, s.momentum_buffer)
    return p - lr * g


@rule(exp_avg=Slot())
def lion(p: Any, g: Any, s: Any, *, lr: Any, weight_decay: Any, gain1: Any, gain2: Any) -> Any:
    direction = sign(lerp(s.exp_avg, g, gain1))
    s.exp_avg = lerp(s.exp_avg, g, gain2)
    return p * (1 - lr * weight_decay) - lr * direction
