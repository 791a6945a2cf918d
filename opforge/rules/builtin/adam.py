"""Adam in all its modes. A gain is 1 - beta.

The built-in rules take their modes as numbers, so that one kernel serves every mode and a prebuilt wheel stays small.
"""

import enum
from typing import Any

from ..definition import TracedRule, rule
from ..functions import lerp, maximum, row_mean, sqrt, where
from ..state import Slot, publish


class DecayMode(enum.IntEnum):
    """Says where weight decay enters: through the gradient, or on the weight before or after its update."""

    GRADIENT = 0
    BEFORE = 1
    AFTER = 2


def with_l2(g: Any, p: Any, l2: Any) -> Any:
    """Adds L2 decay to the gradient. Without decay, a weight that is infinite must not make its gradient NaN."""
    return where(l2, g + l2 * p, g)


def corrections(s: Any, gain1: Any, gain2: Any, enabled: Any) -> tuple[Any, Any]:
    """The bias corrections of the first moment, and of the second moment's root."""
    return where(enabled, 1 - (1 - gain1) ** s.step, 1), where(enabled, sqrt(1 - (1 - gain2) ** s.step), 1)


def _make_rule(second_moment_per: str) -> TracedRule:
    @rule(
        exp_avg=Slot(),
        exp_avg_sq=Slot(per=second_moment_per, squares=True),
        max_exp_avg_sq=Slot(squares=True, when="amsgrad"),
    )
    def adam(
        p: Any,
        g: Any,
        s: Any,
        *,
        lr: Any,
        weight_decay: Any,
        gain1: Any,
        gain2: Any,
        eps: Any,
        bias_correction: Any,
        corrects_eps: Any,
        decay_mode: Any,
        amsgrad: bool = False,
    ) -> Any:
        g = with_l2(g, p, where(decay_mode == DecayMode.GRADIENT, weight_decay, 0))
        s.exp_avg = lerp(s.exp_avg, g, gain1)
        s.exp_avg_sq = second = lerp(s.exp_avg_sq, row_mean(g * g) if second_moment_per == "row" else g * g, gain2)
        if amsgrad:
            s.max_exp_avg_sq = second = maximum(s.max_exp_avg_sq, second)

        # Correcting the whole quotient corrects eps too; torch's Adam corrects the root alone.
        correction1, correction2 = corrections(s, gain1, gain2, bias_correction)
        quotient = s.exp_avg / (sqrt(second) * where(corrects_eps, 1, 1 / correction2) + eps)
        scale = where(corrects_eps, correction2, 1) / correction1
        publish(s, "output", scale * quotient)

        decay = 1 - lr * weight_decay
        before, after = (where(decay_mode == mode, decay, 1) for mode in (DecayMode.BEFORE, DecayMode.AFTER))
        return (p * before - lr * scale * quotient) * after

    return adam


adam = _make_rule("element")
row_wise_adam = _make_rule("row")
