"""`offload()`: checks a model, moves its weights into pinned memory, and hands its calls to a schedule."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..accelerator import bus, get_accelerator, pinned
from ..accelerator.room import Need
from ..ops.options.values import switch
from ..ops.tensors import labels
from ..signals import SignalsHeld
from . import calls, jobs
from .blocks import divide

Model = TypeVar("Model", bound=nn.Module)


def offload(
    model: Model,
    *,
    gpu_blocks: int = 0,
    activations: bool = False,
    blocks: Iterable[nn.Module] | None = None,
    device: torch.device | str | int | None = None,
) -> Model:
    """Takes the place of `model.cuda()`, and returns the same model. Call it before the optimizer is made.

    Weights and gradients then live in pinned host memory, and each block visits the GPU just before it is needed.
    Outputs and gradients are those of the model on the GPU. A model that is refused is left as it was.

    Args:
        model: any module, on the CPU or the GPU.
        gpu_blocks: how many blocks stay on the GPU, with their gradients and state.
        activations: the inputs of checkpointed blocks wait in pinned memory too. It is for long sequences.
        blocks: the modules that travel. By default they are the model's repeated layers, and its embeddings, head
            and other large weights travel too. If it is given, all else stays on the GPU.
        device: by default the current GPU. On any other kind of device the model is only moved there.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"offload() takes a torch.nn.Module, but got a {type(model).__name__}")
    _require_weights(model)
    jobs.require_one_gpu(model)
    parks, division, target = switch("activations", activations), divide(model, blocks, gpu_blocks), _device_of(device)
    if (own_bus := bus.bus_of(target)) is None:
        return model.to(target)
    _move(model, division.travellers, target)
    labels.learn_names(model)
    calls.install(model, division, own_bus, parks)
    return model


def _require_weights(model: nn.Module) -> None:
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                f"{name} has no values yet, since it is lazy or on the meta device. Load the whole model on the CPU, "
                "without device_map, and call offload() then."
            )


def _device_of(given: Any) -> torch.device:
    device = torch.device(get_accelerator().device_name() if given is None else given)
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ValueError(f"device={given!r}, but torch sees no CUDA device. Leave it out to run anywhere.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _move(model: nn.Module, travellers: Mapping[Tensor, int | None], device: torch.device) -> None:
    """Moves one tensor at a time, so that the host never holds two copies of the model."""
    blocks = {each: block for param, block in travellers.items() for each in _with_gradient(param)}
    to_pin = [each for each in blocks if not (pinned.holds(each) and each.device == device)]
    # A model that is offloaded again may have other blocks on the GPU than before.
    unpinned = [
        it for each in model.parameters() for it in _with_gradient(each) if pinned.holds(it) and it not in blocks
    ]
    homes = _devices_in(model)
    moved: list[tuple[Tensor, torch.device]] = []
    try:
        with _need_of(to_pin, blocks).being_met(), torch.no_grad():
            for tensor in to_pin:
                moved.append((tensor, tensor.device))
                tensor.data = _pinned_copy(tensor, device, blocks[tensor])
        for tensor in unpinned:
            tensor.data = tensor.detach().clone()
        model.to(device)
    except BaseException as error:
        with SignalsHeld():
            for tensor, home in moved:
                tensor.data = tensor.detach().to(home, copy=pinned.holds(tensor))
            _move_back(model, homes)
        if isinstance(error, torch.OutOfMemoryError):
            error.add_note("What offload() keeps on the GPU does not fit there. Lower gpu_blocks, or name more blocks.")
        raise


def _pinned_copy(tensor: Tensor, device: torch.device, block: int | None) -> Tensor:
    own = pinned.empty_like(torch.empty_like(tensor, device="meta"), device, block)
    (pinned.host_view(own) if tensor.is_cpu else own).copy_(tensor)
    return own


def _with_gradient(param: Tensor) -> list[Tensor]:
    return [param] if param.grad is None or param.grad.layout != torch.strided else [param, param.grad]


def _need_of(tensors: list[Tensor], blocks: Mapping[Tensor, int | None]) -> Need:
    # A tensor that torch has allocated gives its memory back. One that is mapped from a file cannot be resized.
    freed = sum(each.nbytes for each in tensors if each.is_cpu and each.untyped_storage().resizable())
    total, largest = sum(each.nbytes for each in tensors), max((each.nbytes for each in tensors), default=0)
    sizes = [(blocks[each], each.nbytes) for each in tensors]
    return Need("offload()", total, min(total, total - freed + largest), sizes)


def _devices_in(model: nn.Module) -> dict[str, torch.device]:
    return {name: each.device for name, each in itertools.chain(model.named_parameters(), model.named_buffers())}


def _move_back(model: nn.Module, homes: Mapping[str, torch.device]) -> None:
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        for each in _with_gradient(tensor) if name in homes else ():
            each.data = each.detach().to(homes[name])
