"""What `offload=True` asks of the host, and how offloaded state appears in a checkpoint."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import psutil
import torch
from torch import Tensor

from .runtime import pinned, sharding

if TYPE_CHECKING:
    from .optimizer import FusedOptimizer

_GIB = 2**30


def _bytes_to_pin(optimizer: "FusedOptimizer", state: Mapping[Any, Any]) -> tuple[int, int]:
    """In all, and what `state` still lacks of that."""
    total = lacking = 0
    for parameter in optimizer._parameters(optimizer.param_groups):
        if parameter.tensor.requires_grad and parameter.is_offloaded:
            held = state.get(parameter.tensor) or {}
            for key in filter(parameter.offloads, parameter.expected):
                total += parameter.expected[key].nbytes
                lacking += 0 if _is_pinned(held.get(key)) else parameter.expected[key].nbytes
    return total, lacking


def _refusal(total: int, cause: str) -> MemoryError:
    return MemoryError(
        f"offload=True needs {total / _GIB:.2f} GiB of pinned host memory ({total:,} bytes), but {cause}. Free some "
        "memory, or keep less state: `opforge memory` lists what each recipe needs."
    )


def require_room(optimizer: "FusedOptimizer", state: Mapping[Any, Any]) -> None:
    """Asks first, because Linux kills a process that takes too much, with no error."""
    if not optimizer._stepping_mode.offload:
        return
    total, lacking = _bytes_to_pin(optimizer, state)
    if lacking > (available := psutil.virtual_memory().available):
        raise _refusal(total, f"the host can give only {(available + total - lacking) / _GIB:.2f} GiB")


@contextlib.contextmanager
def naming_the_need(optimizer: "FusedOptimizer") -> Iterator[None]:
    try:
        yield
    except pinned.PinningError as error:
        raise _refusal(_bytes_to_pin(optimizer, {})[0], f"the system refused to pin it ({error})") from error


def _is_pinned(value: Any) -> bool:
    return isinstance(value, Tensor) and pinned.holds(sharding.local(value))


def on_host(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter's state as CPU tensors, once the GPU has written it. What was offloaded is not copied."""
    shards = {key: sharding.local(value) for key, value in entry.items() if isinstance(value, Tensor)}
    for device in {shard.device for shard in shards.values() if shard.is_cuda}:
        torch.cuda.synchronize(device)
    views = {key: pinned.host_view(shard) if pinned.holds(shard) else shard.cpu() for key, shard in shards.items()}
    return {**entry} | {
        key: sharding.distributed(view, sharding.placement_of(entry[key]), entry[key].shape)
        for key, view in views.items()
    }
