"""Trains one small model through the kernels: eagerly, compiled as one graph, and on a GPU also as a CUDA graph."""

import torch
from rms_norm.layer import rms_norm

from opforge.ops import AdamW

STEPS, WARM_UP_STEPS = 100, 3


class RMSNorm(torch.nn.RMSNorm):
    def forward(self, x):
        return rms_norm(x, self.weight, self.eps)


def train(device, mode, norm=RMSNorm):
    """Returns the last loss."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), norm(64, eps=1e-6), torch.nn.Linear(64, 1)).to(device)
    inputs = torch.randn(256, 32, device=device)
    targets = inputs[:, :1] / inputs.norm(dim=1, keepdim=True)
    optimizer = AdamW(model.parameters(), lr=3e-3)
    forward = torch.compile(model, fullgraph=True) if mode == "compiled" else model

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(forward(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    if mode != "graph":
        return [step() for _ in range(STEPS)][-1].item()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()
    for _ in range(STEPS - WARM_UP_STEPS):
        graph.replay()
    return loss.item()


if __name__ == "__main__":
    for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
        print(f"{device}, torch's RMSNorm: loss {train(device, 'eager', torch.nn.RMSNorm):.5f}")
        for mode in ("eager", "compiled", "graph") if device == "cuda" else ("eager", "compiled"):
            print(f"{device}, {mode}: loss {train(device, mode):.5f}")
