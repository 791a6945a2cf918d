"""A small model, and twin runs of it: one with ordinary steps, and one with the options under test."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.checking import assert_same_bits, everything


class Model(nn.Module):
    """Its output head is its embedding. `layers` lists which block runs when, and `reentrant` checkpoints each."""

    def __init__(self, width=24, layers=(0, 1, 2), reentrant=None):
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(11, width))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(3))
        self.layers, self.reentrant = layers, reentrant

    def forward(self, seed):
        inputs = torch.randn(4, 11, generator=torch.Generator().manual_seed(seed)).to(self.embedding)
        hidden = inputs @ self.embedding
        for block in map(self.blocks.__getitem__, self.layers):
            hidden = (
                block(hidden) if self.reentrant is None else checkpoint(block, hidden, use_reentrant=self.reentrant)
            )
        return (hidden @ self.embedding.T - inputs).float().square().mean()


class Run:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def train(self, steps):
        for step in steps:
            self.model(step).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def step_blocks(self, inputs):
        """A step that a CUDA graph can capture, since it makes nothing on the host."""
        self.optimizer.zero_grad()
        nn.Sequential(*self.model.blocks)(inputs).sum().backward()
        self.optimizer.step()

    def counts(self):
        return [int(self.optimizer.state.get(param, {}).get("step", 0)) for param in self.model.parameters()]


def twins(case, model, mode, **options):
    """The ordinary run, and the one with `mode`."""
    other = copy.deepcopy(model)
    ordinary = Run(model, case.make(model.named_parameters(), **options))
    return ordinary, Run(other, case.make(other.named_parameters(), **options, **mode))


def step_eagerly_and_by_graph(eager, graphed, inputs, steps):
    """The second run takes its first step on a side stream, and the others as replays of a CUDA graph."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graphed.step_blocks(inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step_blocks(inputs)
    for _ in range(steps - 1):
        graph.replay()
    for _ in range(steps):
        eager.step_blocks(inputs)


def assert_runs_equal(first, second):
    assert_same_bits(everything(second.optimizer), everything(first.optimizer))
