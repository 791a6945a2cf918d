"""Runs a variant's kernels on a few elements before they see a model, and compares them with the fallback.

The fallback runs on the CPU, so that the verdict does not rest on the GPU that is being judged.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ....op_builder import Rule
from ....op_builder.variants import Variant
from ..fallback.launch import FallbackLaunch
from ..fallback.rounding import param_of_master
from ..hyperparameters import Settings, wide_dtype
from ..launch import Launch
from ..operands import HALF_DTYPES, Operands
from ..rows import TILE, RowGradient
from .launch import GROUP_ELEMENTS, MetalLaunch

_CPU = torch.device("cpu")
_NOT_FRACTIONS = {"decay_mode": 1.0, "max_coeff": 10.0}
"""Every other hyperparameter gets its own value between 0 and 1, so that two cannot be swapped unseen."""
_MASTER_KEY = 0x9ABCDEF0
_TOLERANCE = 1e-4


def disagreement(rule: Rule, variant: Variant, kernels: dict[str, object], device: torch.device) -> str | None:
    """What differs, or None."""
    with torch.no_grad():
        got = _results(rule, variant, device, lambda members: MetalLaunch(rule, kernels, members))
        expected = _results(rule, variant, _CPU, lambda members: FallbackLaunch(rule, members))
        if variant.master:
            # The last bit of a master decides its parameter's rounding noise.
            expected["param"] = param_of_master(got["master"], got["param"].dtype, variant.stochastic, _MASTER_KEY)
        return next((name for name in expected if not _agree(got[name], expected[name])), None)


def _agree(got: Tensor, expected: Tensor) -> bool:
    # A last bit of float32 can tip a rounding to 16 bits, but only rarely.
    rounded = got.dtype in HALF_DTYPES
    if rounded and (got != expected).sum() > 1 + got.numel() // 20:
        return False
    relative = torch.finfo(got.dtype).eps if rounded else _TOLERANCE
    return torch.allclose(got.float(), expected.float(), rtol=relative, atol=_TOLERANCE / 10, equal_nan=True)


def _results(
    rule: Rule, variant: Variant, device: torch.device, make_launch: Callable[[Sequence[Operands]], Launch]
) -> dict[str, Tensor]:
    members = _members(variant, device)
    # No round numbers: they give exact ties, which a fused multiply-add would round the other way.
    hyper = tuple(_NOT_FRACTIONS.get(name, 1 / (math.pi + index)) for index, name in enumerate(rule.fields))
    control = torch.tensor([0.5, 0], dtype=wide_dtype(device), device=device)
    launch = make_launch(members)
    launch.configure([Settings(torch.tensor(0.7193, dtype=torch.float32, device=device), 1.3719, hyper)], 0)
    results = {"gradient norm": launch.square_grads(control).cpu().float()}
    if rule.needs_norms:
        results["norms"] = launch.measure(control).cpu().float()
    launch.update(control)
    if rule.needs_norms:
        results["ratio"] = launch.ratios().to(_CPU, torch.float32, copy=True)
    if not variant.output:  # the operators that have an output are never skipped
        skip = torch.ones_like(control)
        if rule.needs_norms:
            launch.measure(skip)
        launch.update(skip)
    for name, *tensors in zip(("param", *members[0].state), *(member.written for member in members), strict=True):
        results[name] = torch.cat([tensor.cpu().reshape(-1) for tensor in tensors])
    return results


def _members(variant: Variant, device: torch.device) -> list[Operands]:
    """The same on every device. They span two threadgroups, or repeat a row for more than a tile."""
    generator = torch.Generator().manual_seed(0)

    def values(shape: Sequence[int], dtype: str, low: float = -1) -> Tensor:
        uniform = torch.empty(shape, dtype=torch.float32, device=_CPU).uniform_(low, 1, generator=generator)
        # In 64ths, so that sums of rows are exact in any order.
        return uniform.mul_(64).round_().div_(64).to(getattr(torch, dtype))

    def member(position: int, shape: tuple[int, ...], ids: list[int] | None = None) -> Operands:
        grad_shape = shape if ids is None else (len(ids), *shape[1:])
        param, grad = values(shape, variant.param), values(grad_shape, variant.grad)
        shapes = [shape] * (variant.slots - variant.row_state) + [shape[:1]] * variant.row_state
        state = {f"state {slot}": values(each, variant.state, low=0.25) for slot, each in enumerate(shapes)}
        if variant.master:
            state["master"] = param.float() * (1 + 2**-14)
        if variant.output:
            state["output"] = torch.zeros_like(grad)
        state["step"] = torch.tensor(2 + position, dtype=torch.float32, device=_CPU)
        state = {name: tensor.to(device) for name, tensor in state.items()}
        rows = None if ids is None else RowGradient(torch.tensor(ids, device=device), shape[0], shape[1])
        operands = Operands(position, 0, variant, param.to(device), grad.to(device), state, rows)
        operands.tensor_key, operands.master_key = 0x89ABCDEF + position, _MASTER_KEY
        return operands

    if variant.rows:
        return [member(0, (6, 37), [4, 0, *[2] * (2 * TILE), 4, 5])]
    return [member(0, (GROUP_ELEMENTS + 3,)), member(1, (5,))]
