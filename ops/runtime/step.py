"""Runs one step's launches."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from . import sharding
from .launch import Launch
from .plan import Request


def run_update(request: Request, launches: Sequence[Launch], controls: Mapping[torch.device, Tensor]) -> None:
    """The launches are configured. This is where the user's tensors change."""
    changed = [param for param, grad in zip(request.params, request.grads, strict=True) if grad is not None]
    changed += sharding.shards_among(changed)
    torch.autograd.graph.increment_version(changed)

    shard_sums = []
    for launch in launches:
        if launch.rule.needs_norms:
            sums = launch.measure(controls.get(launch.device))
            if launch.shard_groups:
                shard_sums += [
                    (position, launch.shard_groups, row)
                    for position, row in zip(launch.positions, sums.unbind(), strict=True)
                    if request.grads[position] is not None
                ]
    if shard_sums:
        sharding.sum_across_shards(shard_sums)
    for launch in launches:
        launch.update(controls.get(launch.device))
