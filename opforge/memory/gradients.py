"""Brings a gradient to the GPU for autograd to add to, and sends it to pinned memory afterwards.

At every moment `.grad` is whole and current for the stream that computes. It has the memory of the GPU from just
before autograd adds to it until that stream has waited for its copy to the host. So a backward pass that raises
leaves right gradients behind, and hooks see what they would see without offloading.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import Tensor

from .. import torch_private
from ..accelerator import pinned
from ..accelerator.bus import Bus, Transfer
from ..accelerator.room import Need
from ..ops.backward import hooks
from ..ops.tensors.memory import is_dense


@dataclass
class _Away:
    """A gradient that has the memory of the GPU."""

    param: Tensor
    grad: Tensor
    home: Tensor | None
    """The pinned memory that it came from, or is being sent to."""
    is_complete: bool = False
    sending: Transfer | None = None
    due: int = 0
    """When this many bytes have been sent in all, the stream waits for it."""


class Gradients:
    def __init__(self, bus: Bus, params: Sequence[Tensor], lag_bytes: int) -> None:
        """A gradient gets as long to reach the host as backward takes to make the next `lag_bytes` of them."""
        self._bus, self._params, self._lag_bytes = bus, params, lag_bytes
        self._fetched: dict[int, Transfer] = {}
        self._away: dict[int, _Away] = {}
        self._homes: dict[int, Tensor] = {}
        """Each parameter's pinned memory for gradients. It outlasts zero_grad(), since pinning is slow."""
        self._sent_bytes = 0

    def need(self) -> Need:
        """The pinned memory that the gradients will take, unless an optimizer uses them up during backward."""
        kept = [each for each in self._params if each.requires_grad and not hooks.is_stepped_in_backward(each)]
        total = sum(each.nbytes for each in kept)
        lacking = sum(each.nbytes for each in kept if id(each) not in self._homes and each.grad is None)
        sizes = [(pinned.block_of(each), 2 * each.nbytes) for each in kept]
        return Need("keeping the gradients", total, lacking, sizes, {"step_in_backward=True": total})

    def fetch_only(self, params: Sequence[Tensor]) -> None:
        """Begins to fetch the gradients that these parameters have so far, and drops any others that were fetched."""
        held = (each for each in params if each.requires_grad and _is_at_home(each.grad))
        self._fetched = {id(param): self._transfer_of(param, param.grad) for param in held}

    def _transfer_of(self, param: Tensor, grad: Tensor | None) -> Transfer:
        assert grad is not None
        known = self._fetched.pop(id(param), None)
        return known if known is not None and known.is_of(grad) else self._bus.fetch(grad)

    def before_adding(self, param: Tensor) -> None:
        grad, away = param.grad, self._away.pop(id(param), None)
        self._send_complete()
        if away is not None and away.grad is grad:
            self._away[id(param)] = _Away(param, away.grad, away.home)
            if away.sending is not None:
                away.sending.wait()
        elif _is_at_home(grad):
            copy = self._transfer_of(param, grad).wait()
            self._away[id(param)] = _Away(param, grad, grad.data)
            grad.data = copy

    def after_adding(self, param: Tensor) -> None:
        """The gradient is sent at the next event, so that the parameter's other hooks can still edit or take it."""
        grad, away = param.grad, self._away.pop(id(param), None)
        if grad is not None:
            self._away[id(param)] = _Away(param, grad, away.home if away and away.grad is grad else None, True)

    def finish(self) -> None:
        """Gives every gradient its pinned memory."""
        self._fetched = {}
        for away in self._away.values():
            away.is_complete = True
        self._send_complete()
        for key in list(self._away):
            self._settle(key)

    def recover(self) -> None:
        """After a backward pass that raised, the user may have edited the gradients in any way, so all go again."""
        for away in self._away.values():
            away.sending = None
        self.finish()

    def _send_complete(self) -> None:
        for key, away in list(self._away.items()):
            if away.is_complete and away.sending is None:
                if _stays_on_the_gpu(away):
                    del self._away[key]
                    continue
                away.home = self._home_for(away)
                away.sending = self._bus.send(away.grad, away.home)
                self._sent_bytes += away.grad.nbytes
                away.due = self._sent_bytes + self._lag_bytes
        for key in [key for key, away in self._away.items() if away.sending and away.due <= self._sent_bytes]:
            self._settle(key)

    def _settle(self, key: int) -> None:
        away = self._away[key]
        assert away.sending is not None and away.home is not None
        away.sending.wait()
        if away.param.grad is away.grad and _are_alike(away.grad, away.home):
            if not away.sending.is_of(away.grad):
                away.home.copy_(away.grad)
            away.grad.data = away.home
        del self._away[key]

    def _home_for(self, away: _Away) -> Tensor:
        if away.home is not None and _are_alike(away.grad, away.home):
            return away.home
        home = self._homes.get(id(away.param))
        # The user may still hold the last gradient, which must keep its values.
        if home is None or not _are_alike(away.grad, home) or torch_private.alias_count(home.untyped_storage()):
            try:
                home = self._homes[id(away.param)] = pinned.empty_like(away.grad, self._bus.device).data
            except pinned.PinningError as error:
                raise self.need().refusal_to_pin(error) from error
        return home.data


def _is_at_home(grad: Tensor | None) -> TypeGuard[Tensor]:
    return grad is not None and pinned.holds(grad) and is_dense(grad)


def _are_alike(grad: Tensor, home: Tensor) -> bool:
    return (grad.shape, grad.stride(), grad.dtype, grad.device) == (home.shape, home.stride(), home.dtype, home.device)


def _stays_on_the_gpu(away: _Away) -> bool:
    param, grad = away.param, away.grad
    if param.grad is not grad or type(grad) is not Tensor or grad.layout != torch.strided or grad.requires_grad:
        return True
    return not is_dense(grad) or pinned.holds(grad) or hooks.is_claimed(param)
