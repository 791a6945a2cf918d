"""A TORCH_LIBRARY op with a fallback, under autograd and torch.compile. Run this file to try it."""

import functools
from types import SimpleNamespace

import torch

from opforge.op_builder import CPUOpBuilder


class SquaredReluBuilder(CPUOpBuilder):
    NAME = "squared_relu"

    def sources(self):
        return ["csrc/squared_relu.cpp"]

    def fallback(self):
        return SimpleNamespace(squared_relu=lambda x: x.relu().square())

    def sample(self, ops):
        return ops.squared_relu(torch.randn(1000))


@functools.cache
def load():
    """The function, with what autograd and torch.compile need to know about it."""
    ops = SquaredReluBuilder().load()
    if ops is torch.ops.example_ops:  # the fallback is plain torch, and needs neither
        torch.library.register_fake("example_ops::squared_relu", lambda x: x.new_empty(x.shape))
        torch.library.register_autograd(
            "example_ops::squared_relu",
            lambda ctx, grad: 2 * grad * ctx.saved_tensors[0].relu(),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
        )
    return ops.squared_relu


if __name__ == "__main__":
    squared_relu = load()
    x = torch.tensor([-1.0, 2.0, 3.0], requires_grad=True)
    total = torch.compile(lambda x: squared_relu(x).sum(), fullgraph=True)(x)
    total.backward()
    print(f"{squared_relu}: sum {total.item()}, gradient {x.grad.tolist()}")
