"""The optimizers' formulas in float64, written from the papers' equations and sharing nothing with opforge.

Each takes the parameter, gradient, state, step count and constructor arguments, and returns the new
parameter and state.
"""

import math

import torch


def _moments(g, state, betas, square=None):
    m = betas[0] * state["exp_avg"] + (1 - betas[0]) * g
    v = betas[1] * state["exp_avg_sq"] + (1 - betas[1]) * (g**2 if square is None else square)
    return m, v


def _corrections(betas, t, enabled=True):
    return (1 - betas[0] ** t, 1 - betas[1] ** t) if enabled else (1, 1)


def adam(p, g, state, t, *, lr, betas, eps, weight_decay, mode, bias_correction=True, amsgrad=False, **_):
    m, v = _moments(g + weight_decay * p if mode == "l2" else g, state, betas)
    new = {"exp_avg": m, "exp_avg_sq": v}
    if amsgrad:
        v = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], v)
    c1, c2 = _corrections(betas, t, bias_correction)
    if mode == "transformers":
        return (p - lr * math.sqrt(c2) / c1 * m / (v.sqrt() + eps)) * (1 - lr * weight_decay), new
    if mode == "torch":
        p = p * (1 - lr * weight_decay)
    return p - lr * (m / c1) / ((v / c2).sqrt() + eps), new


def sparse_adam(p, g, state, t, *, lr, betas, eps, weight_decay=0.0, row_wise=False, touched=None, **_):
    """`touched` is a mask of rows; None means all."""
    by_row = row_wise and p.dim() > 1
    m, v = _moments(g, state, betas, (g**2).flatten(1).mean(1).nan_to_num() if by_row else None)
    c1, c2 = _corrections(betas, t)
    root = v.sqrt().reshape(-1, *[1] * (p.dim() - 1)) if by_row else v.sqrt()
    new_p = p * (1 - lr * weight_decay) - lr * math.sqrt(c2) / c1 * m / (root + eps)
    if touched is not None:
        for new, old in ((new_p, p), (m, state["exp_avg"]), (v, state["exp_avg_sq"])):
            new[~touched] = old[~touched]
    return new_p, {"exp_avg": m, "exp_avg_sq": v}


def lion(p, g, state, t, *, lr, betas, weight_decay, **_):
    m = state["exp_avg"]
    new_p = p * (1 - lr * weight_decay) - lr * (betas[0] * m + (1 - betas[0]) * g).sign()
    return new_p, {"exp_avg": betas[1] * m + (1 - betas[1]) * g}


def adagrad(p, g, state, t, *, lr, eps, weight_decay, lr_decay=0, initial_accumulator_value=0, **_):
    g = g + weight_decay * p
    total = state["sum"] + g**2 + (initial_accumulator_value if t == 1 else 0)
    return p - lr / (1 + (t - 1) * lr_decay) * g / (total.sqrt() + eps), {"sum": total}


def sgd(p, g, state, t, *, lr, weight_decay, momentum=0, dampening=0, nesterov=False, **_):
    g = g + weight_decay * p
    if not momentum:
        return p - lr * g, {}
    buffer = g if t == 1 else momentum * state["momentum_buffer"] + (1 - dampening) * g
    return p - lr * (g + momentum * buffer if nesterov else buffer), {"momentum_buffer": buffer}


def lars(p, g, state, t, *, lr, momentum, lars_coeff, weight_decay, eps, adapt=True, **_):
    local, p_norm, g_norm = lr, p.norm(), g.norm()
    if adapt and p_norm > 0 and g_norm > 0:
        local = lr * lars_coeff * p_norm / (g_norm + weight_decay * p_norm + eps)
    buffer = momentum * state["momentum_buffer"] + local * (g + weight_decay * p)
    return p - buffer, {"momentum_buffer": buffer}


def lamb(p, g, state, t, *, lr, betas, eps, weight_decay, variant="deepspeed", ratios=None, **options):
    adapts = variant == "deepspeed" or weight_decay or options.get("use_nvlamb")
    if not options.get("adam_w_mode", True):
        g, weight_decay = g + weight_decay * p, 0
    m, v = _moments(g, state, betas)
    if not options.get("grad_averaging", True):
        m = betas[0] * state["exp_avg"] + g
    c1, c2 = _corrections(betas, t, options.get("bias_correction", True))
    if variant == "apex":
        u = (m / c1) / ((v / c2).sqrt() + eps) + weight_decay * p
    else:
        u = m / ((v + eps).sqrt() if options.get("eps_inside_sqrt") else v.sqrt() + eps) + weight_decay * p
        lr = lr * math.sqrt(c2) / c1
    ratio = 1.0
    if p.norm() > 0 and u.norm() > 0 and adapts:
        ratio = float(p.norm() / u.norm())
        if variant == "deepspeed":
            ratio = min(max(ratio, options.get("min_coeff", 0.01)), options.get("max_coeff", 10.0))
    if ratios is not None:
        ratios.append(ratio)
    return p - lr * ratio * u, {"exp_avg": m, "exp_avg_sq": v}
