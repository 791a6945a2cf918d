"""Trains a small model with each of the two optimizers beside this file."""

import torch
from adabelief import AdaBelief
from cautious import CautiousAdamW

for optimizer_class in (AdaBelief, CautiousAdamW):
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 1, dtype=torch.bfloat16)
    optimizer = optimizer_class(model.parameters(), lr=0.02, master_weights=True, max_grad_norm=1.0)
    inputs, losses = torch.randn(256, 16, dtype=torch.bfloat16), []
    for _ in range(200):
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"{optimizer_class.__name__} on {optimizer.backends}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")
