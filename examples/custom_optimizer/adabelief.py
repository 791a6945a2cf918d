from opforge.ops import FusedOptimizer
from opforge.rules import Slot, lerp, rule, sqrt


@rule(exp_avg=Slot(), exp_avg_var=Slot(squares=True))
def adabelief(p, g, s, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-16, weight_decay=0.0):
    beta1, beta2 = betas
    s.exp_avg = lerp(s.exp_avg, g, 1 - beta1)
    s.exp_avg_var = lerp(s.exp_avg_var, (g - s.exp_avg) ** 2, 1 - beta2) + eps
    size = sqrt(s.exp_avg_var / (1 - beta2**s.step)) + eps
    return p * (1 - lr * weight_decay) - lr / (1 - beta1**s.step) * s.exp_avg / size


class AdaBelief(FusedOptimizer):  # Zhuang et al., "AdaBelief Optimizer" (2020), with decoupled weight decay
    RULE = adabelief
