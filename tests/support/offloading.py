"""Twins of a model: one that lies on the device, and one that is offloaded."""

import copy
import gc
import re
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from opforge.accelerator import bus, pinned
from opforge.memory import offload
from opforge.ops import AdamW
from support.checking import assert_same_bits

_CYCLES = 400_000
"""A GPU idles this long, a quarter of a millisecond, in which the host can queue much else."""


def slow_down(patch, bus_is_slow):
    """Delays each copy, or else the computing stream before and after it. A copy's target is poisoned meanwhile."""
    start = bus.Bus.start

    def delayed(self, target, source, is_upload):
        if is_upload:
            target.as_strided((target.numel(),), (1,)).view(torch.uint8).fill_(0xFF)
        lane = self._lanes[is_upload] if bus_is_slow else torch.cuda.current_stream()
        lane.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(lane):
            torch.cuda._sleep(_CYCLES)
        wait = start(self, target, source, is_upload)
        return wait if bus_is_slow else lambda: (wait(), torch.cuda._sleep(_CYCLES))

    patch.setattr(bus.Bus, "start", delayed)


class Place(NamedTuple):
    device: torch.device

    def twins(self, model, **options):
        resident, offloaded = copy.deepcopy(model).to(self.device), offload(model, device=self.device, **options)
        assert offloaded is model and any(map(pinned.holds, model.parameters()))
        return resident, offloaded

    def moved(self, inputs):
        return {name: each.to(self.device) for name, each in inputs.items()}


class ProductsOverTheBus(TorchDispatchMode):
    """Lists the products and convolutions that read pinned memory. They are right, but many times too slow."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        is_a_product = re.search("mm|convolution", operator.__name__)
        if is_a_product and any(
            type(each) in (torch.Tensor, nn.Parameter) and pinned.holds(each) for each in arguments
        ):
            self.seen.append(operator)
        return operator(*arguments, **keywords or {})


WIDTH = 24


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).tanh())


class Stack(nn.Module):
    """A language model whose blocks run in the `order` that a call gives."""

    def __init__(self, depth=5, reentrant=None, block=Block):
        super().__init__()
        self.embedding = nn.Embedding(37, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head, self.reentrant = nn.Linear(WIDTH, 37), reentrant

    def forward(self, seed, order=None, length=12):
        tokens = torch.randint(37, (length,), generator=torch.Generator().manual_seed(seed)).to(self.head.bias.device)
        hidden = self.embedding(tokens)
        for block in self.blocks if order is None else map(self.blocks.__getitem__, order):
            is_checkpointed = self.reentrant is not None and torch.is_grad_enabled()
            hidden = checkpoint(block, hidden, use_reentrant=self.reentrant) if is_checkpointed else block(hidden)
        return nn.functional.cross_entropy(self.head(hidden).float(), tokens)


def snapshot(model):
    weights = {name: each.detach().clone() for name, each in model.state_dict().items()}
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return weights | {f"{name}.grad": each.detach().to_dense().clone() for name, each in grads.items()}


def assert_same(resident, offloaded, program):
    """Runs the program on both. Its result, the weights and the gradients must have the same bits."""
    results = []
    for model in (resident, offloaded):
        torch.manual_seed(1)
        results.append([program(model) or [], snapshot(model)])
    assert_same_bits(results[1], results[0])


def assert_at_home(model):
    """Between uses, every large weight that was offloaded and its gradient are in pinned memory."""
    for param in filter(pinned.holds, model.parameters()):
        assert type(param) is nn.Parameter and (param.grad is None or pinned.holds(param.grad))


def training(loss_of, steps=2, batches=2, make=AdamW, **options):
    """A program that accumulates, clips and steps, and leaves the gradients of its last step."""

    def program(model):
        optimizer, seen = make(model.parameters(), **{"lr": 0.01, "max_grad_norm": 0.05} | options), []
        for step in range(steps):
            optimizer.zero_grad()
            for batch in range(batches):
                (loss := loss_of(model, step * batches + batch)).backward()
                seen.append(loss.detach())
            assert_at_home(model)
            optimizer.step()
            seen.append(optimizer.grad_norm)
        return seen

    return program


def live_pinned_bytes():
    """The models of earlier tests are collected first, because their memory would return in the middle of a count."""
    gc.collect()
    return pinned.bytes_held()
