"""csrc/rules again, in torch.

A rule is constructed with the hyperparameters, the learning rate and a tensor of step counts, one for each
parameter. Attributes that are tensors hold one value a parameter; the launch spreads them over the elements.
`update` assigns new tensors to the element's fields, and never writes into the old ones.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..hyperparameters import DecayMode

Scalar = float | Tensor


@dataclass(slots=True)
class Element:
    param: Tensor
    grad: Tensor
    state: list[Tensor]
    row_mean_square: Tensor | None = None
    output: Tensor | None = None


def bias_correction(gain: float, step: Tensor) -> Tensor:
    """1 - (1 - gain)^step, without cancelling in float32."""
    return -torch.expm1(step * torch.full_like(step, -gain).log1p())


def average(gain: float, old: Tensor, fresh: Tensor) -> Tensor:
    return (old * (1 - gain)).add_(fresh * gain)


def _corrections(h: Any, step: Tensor) -> tuple[Scalar, Scalar]:
    if not h.bias_correction:
        return 1.0, 1.0
    return bias_correction(h.gain1, step), bias_correction(h.gain2, step).sqrt()


def _with_l2(e: Element, l2: float) -> Tensor:
    return (e.param * l2).add_(e.grad) if l2 else e.grad


class Adam:
    def __init__(self, h: Any, lr: Scalar, step: Tensor) -> None:
        correction1, root2 = _corrections(h, step)
        self.h = h
        self.decay = 1 - lr * h.weight_decay
        self.root_scale = 1.0 if h.corrects_eps else 1 / root2
        self.direction_scale = (root2 if h.corrects_eps else 1) / correction1
        self.step_size = lr * self.direction_scale

    def update(self, e: Element) -> None:
        h = self.h
        grad = _with_l2(e, h.weight_decay if h.decay_mode == DecayMode.GRADIENT else 0)
        e.state[0] = average(h.gain1, e.state[0], grad)
        e.state[1] = average(h.gain2, e.state[1], grad * grad if e.row_mean_square is None else e.row_mean_square)
        if len(e.state) == 3:
            e.state[2] = torch.maximum(e.state[2], e.state[1])
        quotient = e.state[0] / e.state[-1].sqrt().mul_(self.root_scale).add_(h.eps)
        if e.output is not None:
            e.output = quotient * self.direction_scale
        if h.weight_decay and h.decay_mode == DecayMode.BEFORE:
            e.param = e.param * self.decay
        e.param = e.param - quotient.mul_(self.step_size)
        if h.weight_decay and h.decay_mode == DecayMode.AFTER:
            e.param = e.param * self.decay


class Lion:
    def __init__(self, h: Any, lr: Scalar, step: Tensor) -> None:
        self.h, self.lr, self.decay = h, lr, 1 - lr * h.weight_decay

    def update(self, e: Element) -> None:
        blend = average(self.h.gain1, e.state[0], e.grad)
        # torch's sign of NaN is 0, which would hide a diverged run.
        e.param = e.param * self.decay - torch.where(blend.isnan(), blend, blend.sign()) * self.lr
        e.state[0] = average(self.h.gain2, e.state[0], e.grad)


class Adagrad:
    def __init__(self, h: Any, lr: Scalar, step: Tensor) -> None:
        self.h, self.lr = h, lr / (1 + (step - 1) * h.lr_decay)

    def update(self, e: Element) -> None:
        grad = _with_l2(e, self.h.weight_decay)
        e.state[0] = e.state[0] + grad * grad
        e.param = e.param - grad / e.state[0].sqrt().add_(self.h.eps) * self.lr


class Sgd:
    def __init__(self, h: Any, lr: Scalar, step: Tensor) -> None:
        self.h, self.lr = h, lr
        self.gain = 1 - h.dampening * (step != 1).to(step.dtype) if h.dampening else 1.0

    def update(self, e: Element) -> None:
        direction = _with_l2(e, self.h.weight_decay)
        if e.state:
            e.state[0] = e.state[0] * self.h.momentum + direction * self.gain
            direction = direction + e.state[0] * self.h.momentum if self.h.nesterov else e.state[0]
        e.param = e.param - direction * self.lr


class Lars:
    def __init__(self, h: Any, lr: Scalar, step: Tensor) -> None:
        self.h, self.lr, self.ratio = h, lr, torch.ones_like(step)

    def advance(self, e: Element) -> None:
        """The buffer depends on the ratio, so it waits for update()."""

    def measure(self, e: Element) -> tuple[Tensor, Tensor]:
        return e.param, e.grad

    def adapt(self, param_norm: Tensor, grad_norm: Tensor) -> None:
        h = self.h
        if h.adapts:
            ratio = h.lars_coeff * param_norm / (grad_norm + h.weight_decay * param_norm + h.eps)
            self.ratio = torch.where((param_norm > 0) & (grad_norm > 0), ratio, 1)

    def update(self, e: Element) -> None:
        e.state[0] = e.state[0] * self.h.momentum + _with_l2(e, self.h.weight_decay) * (self.ratio * self.lr)
        e.param = e.param - e.state[0]


class Lamb:
    def __init__(self, h: Any, lr: Scalar, step: Tensor) -> None:
        correction1, root2 = _corrections(h, step)
        self.h, self.ratio = h, torch.ones_like(step)
        self.first_scale, self.root_scale = (1 / correction1, 1 / root2) if h.apex else (1.0, 1.0)
        self.step_size = lr if h.apex else lr * root2 / correction1

    def advance(self, e: Element) -> None:
        e.state[0] = average(self.h.gain1, e.state[0], e.grad)
        e.state[1] = average(self.h.gain2, e.state[1], e.grad * e.grad)

    def _direction(self, e: Element) -> Tensor:
        inner, outer = (self.h.eps, 0) if self.h.eps_inside_sqrt else (0, self.h.eps)
        root = (e.state[1] + inner).sqrt_().mul_(self.root_scale).add_(outer)
        return (e.state[0] * self.first_scale).div_(root).add_(e.param * self.h.weight_decay)

    def measure(self, e: Element) -> tuple[Tensor, Tensor]:
        return e.param, self._direction(e)

    def adapt(self, param_norm: Tensor, direction_norm: Tensor) -> None:
        h = self.h
        if h.weight_decay or not h.apex:
            ratio = (param_norm / direction_norm).clamp(h.min_coeff, h.max_coeff)
            self.ratio = torch.where((param_norm != 0) & (direction_norm != 0), ratio, 1)

    def update(self, e: Element) -> None:
        e.param = e.param - self._direction(e).mul_(self.ratio * self.step_size)
