"""A rule with a reduction: Liang et al., "Cautious Optimizers" (2024), applied to AdamW."""

from opforge.ops import FusedOptimizer
from opforge.rules import Slot, clamp, lerp, mean, rule, sqrt


@rule(exp_avg=Slot(), exp_avg_sq=Slot(squares=True))
def cautious_adamw(p, g, s, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2):
    beta1, beta2 = betas
    s.exp_avg = lerp(s.exp_avg, g, 1 - beta1)
    s.exp_avg_sq = lerp(s.exp_avg_sq, g * g, 1 - beta2)
    # Only the elements whose momentum agrees with their gradient move, and further, to make up for the others.
    agrees = s.exp_avg * g > 0
    scale = agrees / clamp(mean(agrees), min=1e-3)
    size = sqrt(s.exp_avg_sq / (1 - beta2**s.step)) + eps
    return p * (1 - lr * weight_decay) - lr / (1 - beta1**s.step) * scale * s.exp_avg / size


class CautiousAdamW(FusedOptimizer):
    RULE = cautious_adamw
