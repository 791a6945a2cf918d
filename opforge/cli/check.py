"""`opforge report --check`: builds an op, and runs it against its fallback."""

import inspect
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from ..op_builder import KernelBuilder, OpBuilder, OptimizerBuilder
from ..ops import FusedOptimizer, Muon
from ..ops.drivers.library import home_device

# These parameters fill several chunks and a tail, less than one vector, and one element.
_SHAPES = ((67, 259), (3, 5), (1,))
_SETTINGS = {"lr": 0.1, "weight_decay": 0.1, "momentum": 0.9, "relative_step": False}


def check(builder: type[OpBuilder]) -> str:
    """Says what was compared, or raises if the op is wrong or not native."""
    if issubclass(builder, KernelBuilder):
        return _check_each_device(builder())
    with _with_fallback_policy("never"):
        ops = builder().load()
    if issubclass(builder, OptimizerBuilder):
        return _check_optimizer(builder)
    if builder.sample is OpBuilder.sample:
        return "loads natively; not run, since it defines no sample()"
    actual = _sample(builder(), ops)
    if builder.fallback is OpBuilder.fallback:
        return "runs natively; not compared, since it has no fallback"
    torch.testing.assert_close(actual, _sample(builder(), builder().fallback()))
    return "equals its fallback"


def _check_each_device(builder: KernelBuilder) -> str:
    ops, devices = builder.jit_load(), builder.devices()
    where = " and ".join(devices)
    if type(builder).sample is OpBuilder.sample:
        return f"loads natively on {where}; not run, since it defines no sample()"
    has_fallback = type(builder).fallback is not OpBuilder.fallback
    with _with_fallback_policy("always"):
        fallback = builder.load()
    for device in devices:
        with torch.device(device):
            actual = _sample(builder, ops)
            if device not in _device_types_in(actual):
                raise AssertionError(
                    f"sample() returned no tensor on {device}. Make its tensors on torch's default device."
                )
            if has_fallback:
                torch.testing.assert_close(actual, _sample(builder, fallback), msg=f"on {device}: {{}}".format)
    return (
        f"equals its fallback on {where}"
        if has_fallback
        else f"runs natively on {where}; not compared, since it has no fallback"
    )


def _device_types_in(result: Any) -> set[str]:
    if isinstance(result, (list, tuple, dict)):
        return set().union(*map(_device_types_in, result.values() if isinstance(result, dict) else result))
    return {result.device.type} if isinstance(result, torch.Tensor) else set()


def _with_fallback_policy(value: str) -> Any:
    return mock.patch.dict(os.environ, OPFORGE_FALLBACK=value)


def _sample(builder: OpBuilder, ops: Any) -> Any:
    torch.manual_seed(0)
    return builder.sample(ops)


def _check_optimizer(builder: type[OptimizerBuilder]) -> str:
    optimizer = next((cls for cls in _descendants(FusedOptimizer) if getattr(cls, "BUILDER", None) is builder), None)
    if optimizer is None:
        return "loads natively; not run, since its module defines no optimizer"
    device = home_device(builder())
    is_sparse = device.type != "mps" and any(mode.names_rows for mode in builder().modes(prebuilt=False))
    # In 16 bits, two right answers may round apart and then drift, so those dtypes take one step.
    for dtype, steps in ((torch.float32, 3), (torch.bfloat16, 1), (torch.float16, 1)):
        with _with_fallback_policy("never"):
            actual = _train(optimizer, device, dtype, steps, is_sparse, device.type)
        with _with_fallback_policy("always"):
            torch.testing.assert_close(actual, _train(optimizer, device, dtype, steps, is_sparse, "foreach"))
    return f"equals its fallback on {device.type}"


def _descendants(cls: type[FusedOptimizer]) -> Iterator[type[FusedOptimizer]]:
    for child in cls.__subclasses__():
        if not child.__name__.startswith("_"):
            yield child
        yield from _descendants(child)


def _train(cls: Any, device: torch.device, dtype: torch.dtype, steps: int, is_sparse: bool, backend: str) -> Any:
    generator = torch.Generator().manual_seed(0)

    def random(shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    params = [random(shape).requires_grad_() for shape in _SHAPES]
    # Muon's products are torch's, and in 16 bits they would magnify a last bit. So it takes no iteration here.
    groups = [{"params": params[:2], "ns_steps": 0}, {"params": params[2:], "use_muon": False}]
    accepted = inspect.signature(cls).parameters
    optimizer = cls(
        groups if issubclass(cls, Muon) else params,
        **{name: value for name, value in _SETTINGS.items() if name in accepted},
    )
    getattr(optimizer, "train", int)()  # A schedule-free optimizer steps only in this mode.
    for _ in range(steps):
        for param in params:
            grad = random(param.shape)
            param.grad = grad.to_sparse(1) if is_sparse and grad.dim() > 1 else grad
        optimizer.step()
    if optimizer.backends != {backend}:
        raise AssertionError(f"{dtype} ran on {sorted(optimizer.backends)}, not on {backend}")
    return params, optimizer.state_dict()["state"]
