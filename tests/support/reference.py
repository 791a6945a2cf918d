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


def row_wise_adagrad(p, g, state, t, *, lr, eps, weight_decay, lr_decay=0, touched=None, **options):
    g, start = g + weight_decay * p, options.get("initial_accumulator_value", 0) if t == 1 else 0
    total = state["sum"] + start + ((g**2).flatten(1).mean(1).nan_to_num() if p.dim() > 1 else g**2)
    root = total.sqrt().reshape(-1, *[1] * (p.dim() - 1)) if p.dim() > 1 else total.sqrt()
    new_p = p - lr / (1 + (t - 1) * lr_decay) * g / (root + eps)
    if touched is not None:
        new_p[~touched], total[~touched] = p[~touched], state["sum"][~touched] + start
    return new_p, {"sum": total}


def rmsprop(p, g, state, t, *, lr, alpha, eps, weight_decay, momentum=0, centered=False, **_):
    g = g + weight_decay * p
    new = {"square_avg": alpha * state["square_avg"] + (1 - alpha) * g**2}
    if centered:
        new["grad_avg"] = alpha * state["grad_avg"] + (1 - alpha) * g
    step = g / ((new["square_avg"] - new.get("grad_avg", 0) ** 2).sqrt() + eps)
    if momentum:
        step = new["momentum_buffer"] = momentum * state["momentum_buffer"] + step
    return p - lr * step, new


def adadelta(p, g, state, t, *, lr, rho, eps, weight_decay, **_):
    g = g + weight_decay * p
    v = rho * state["square_avg"] + (1 - rho) * g**2
    delta = ((state["acc_delta"] + eps) / (v + eps)).sqrt() * g
    return p - lr * delta, {"square_avg": v, "acc_delta": rho * state["acc_delta"] + (1 - rho) * delta**2}


def rprop(p, g, state, t, *, lr, etas, step_sizes, **_):
    size, turn = torch.full_like(p, lr) if t == 1 else state["step_size"].clone(), (g * state["prev"]).sign()
    size[turn < 0] *= etas[0]
    size[turn > 0] *= etas[1]
    size, g = size.clamp(*step_sizes), g * (turn >= 0)
    return p - size * g.sign(), {"prev": g, "step_size": size}


def _decayed(p, g, lr, weight_decay, decoupled_weight_decay=False, **_):
    return (p * (1 - lr * weight_decay), g) if decoupled_weight_decay else (p, g + weight_decay * p)


def nadam(p, g, state, t, *, lr, betas, eps, momentum_decay, **options):
    p, g = _decayed(p, g, lr, **options)
    m, v = _moments(g, state, betas)
    mu, next_mu = (betas[0] * (1 - 0.96 ** (each * momentum_decay) / 2) for each in (t, t + 1))
    product = (state["mu_product"] + (t == 1)) * mu
    ahead = next_mu * m / (1 - product * next_mu) + (1 - mu) * g / (1 - product)
    new = {"exp_avg": m, "exp_avg_sq": v, "mu_product": product}
    return p - lr * ahead / ((v / (1 - betas[1] ** t)).sqrt() + eps), new


def radam(p, g, state, t, *, lr, betas, eps, **options):
    p, g = _decayed(p, g, lr, **options)
    (m, v), (c1, c2) = _moments(g, state, betas), _corrections(betas, t)
    limit = 2 / (1 - betas[1]) - 1
    rho, step = limit - 2 * t * betas[1] ** t / c2, m / c1
    if rho > 5:
        step *= math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho) * c2) / (v.sqrt() + eps)
    return p - lr * step, {"exp_avg": m, "exp_avg_sq": v}


def adamax(p, g, state, t, *, lr, betas, eps, weight_decay, **_):
    g = g + weight_decay * p
    m, u = betas[0] * state["exp_avg"] + (1 - betas[0]) * g, torch.maximum(betas[1] * state["exp_inf"], g.abs() + eps)
    return p - lr * m / (1 - betas[0] ** t) / u, {"exp_avg": m, "exp_inf": u}


def ademamix(p, g, state, t, *, lr, betas, alpha, eps, weight_decay, beta3_warmup=None, alpha_warmup=None, **_):
    beta1, beta2, beta3 = betas
    alpha = min(t * alpha / alpha_warmup, alpha) if alpha_warmup else alpha
    if beta3_warmup and t < beta3_warmup:
        done, start, end = t / beta3_warmup, math.log(beta1), math.log(beta3)
        beta3 = min(math.exp(start * end / ((1 - done) * end + done * start)), beta3)
    fast, slow = (
        beta * state[key] + (1 - beta) * g for beta, key in ((beta1, "exp_avg_fast"), (beta3, "exp_avg_slow"))
    )
    v = beta2 * state["exp_avg_sq"] + (1 - beta2) * g**2
    step = (fast / (1 - beta1**t) + alpha * slow) / ((v / (1 - beta2**t)).sqrt() + eps)
    return p - lr * (step + weight_decay * p), {"exp_avg_fast": fast, "exp_avg_slow": slow, "exp_avg_sq": v}


def asgd(p, g, state, t, *, lr, lambd, alpha, t0, weight_decay, **_):
    eta, mu = (lr, 1.0) if t == 1 else (state["eta"], state["mu"])
    p = p - eta * (g + (lambd + weight_decay) * p)
    rates = p.new_tensor([lr / (1 + lambd * lr * t) ** alpha, 1 / max(1, t - t0)])
    return p, {"ax": (1 - mu) * state["ax"] + mu * p, "eta": rates[0], "mu": rates[1]}


def schedule_free(y, g, state, t, *, lr, betas, eps, weight_decay, warmup_steps=0, r=0, weight_lr_power=2, **_):
    """By way of the average x, which the optimizer never forms."""
    z, before, lr = y if t == 1 else state["z"], float(state["lr_max"]), lr * min(1, t / (warmup_steps or 1))
    x, highest = (y - (1 - betas[0]) * z) / betas[0], max(before, lr)
    weight = t**r * highest**weight_lr_power
    points = 1 + float(state["points_averaged"]) * (t - 1) ** r * before**weight_lr_power / weight
    v = betas[1] * state["exp_avg_sq"] + (1 - betas[1]) * g**2
    z = z - lr * (g / ((v / (1 - betas[1] ** t)).sqrt() + eps) + weight_decay * y)
    x = (1 - 1 / points) * x + z / points
    new = {"z": z, "exp_avg_sq": v, "lr_max": y.new_tensor(highest), "points_averaged": y.new_tensor(points)}
    return (1 - betas[0]) * z + betas[0] * x, new


def adafactor(p, g, state, t, *, lr, beta2_decay, eps, d, weight_decay, **_):
    beta2 = 1 - t**beta2_decay
    if p.dim() > 1:
        means = {"row_var": (g**2).mean(-1, keepdim=True), "col_var": (g**2).mean(-2, keepdim=True)}
        new = {key: beta2 * state[key] + (1 - beta2) * mean.nan_to_num() for key, mean in means.items()}
        v = new["row_var"] @ new["col_var"] / new["row_var"].mean(-2, keepdim=True).clamp(min=eps[0])
    else:
        v = beta2 * state["variance"] + (1 - beta2) * g**2
        new = {"variance": v}
    u = g / v.sqrt().clamp(min=eps[0])
    rate = p.square().mean().sqrt().clamp(min=eps[1]) * min(lr, t**-0.5)
    return p * (1 - lr * weight_decay) - rate * u / (u.square().mean().sqrt() / d).clamp(min=1), new


def orthogonalized(matrices, coefficients=((3.4445, -4.775, 2.0315),) * 5, eps=1e-7):
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=eps)
    # The iteration is an odd polynomial of the singular values.
    left, values, right = torch.linalg.svd(x, full_matrices=False)
    for a, b, c in coefficients:
        values = a * values + b * values**3 + c * values**5
    return left @ (values[..., None] * right)


def muon(p, g, state, t, *, lr, weight_decay, momentum=0.95, nesterov=True, adjust_lr_fn=None, **options):
    if p.dim() < 2:
        return adam(p, g, state, t, lr=lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=weight_decay, mode="torch")
    buffer = momentum * state["momentum_buffer"] + (1 - momentum) * g
    u = (1 - momentum) * g + momentum * buffer if nesterov else buffer
    u = u.flatten(1) if options.get("flatten", p.dim() > 3) else u
    rows, columns = u.shape[-2:]
    k = 0.2 * max(rows, columns) ** 0.5 if adjust_lr_fn == "match_rms_adamw" else max(1, rows / max(1, columns)) ** 0.5
    step = orthogonalized(u).reshape(p.shape) if p.numel() else 0
    return p * (1 - lr * weight_decay) - lr * k * step, {"momentum_buffer": buffer}


def normuon(p, g, state, t, *, lr, weight_decay, momentum=0.95, beta2=0.95):
    if p.dim() < 2:
        return muon(p, g, state, t, lr=lr, weight_decay=weight_decay)
    buffer = momentum * state["momentum_buffer"] + (1 - momentum) * g
    x = orthogonalized(buffer.flatten(1) if p.dim() > 3 else buffer)
    v = beta2 * state["v"] + (1 - beta2) * x.square().mean(-1, keepdim=True)
    n = x / v.sqrt()
    step = 0.2 * n / n.square().mean((-2, -1), keepdim=True).sqrt()
    return p * (1 - lr * weight_decay) - lr * step.reshape(p.shape), {"momentum_buffer": buffer, "v": v}
