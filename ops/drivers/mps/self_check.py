"""Steps a few elements with a variant's kernels before they see a model, and compares them with the fallback.

The fallback runs on the CPU, so that the verdict does not rest on the GPU that is being judged.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ....formats import blocks
from ....formats.masters import LOW_KEY, Mastered, Split
from ....op_builder.optimizers.variants import Variant
from ....rules.program import Program, trial_fraction
from ...tensors.checks import HALF_DTYPES
from ...tensors.norms import wide_dtype
from ...tensors.rows import TILE, matrices_of
from ..base import Launch
from ..columns import Columns
from ..foreach.launch import FallbackLaunch
from ..operands import Operands, make_operands
from ..settings import Settings
from .launch import GROUP_ELEMENTS, MetalLaunch

_CPU = torch.device("cpu")
_MASTER_KEY = 0x9ABCDEF0
_TOLERANCE = 1e-4

MakeLaunch = Callable[[Columns, Tensor | None], Launch]


def disagreement(program: Program, variant: Variant, kernels: dict[str, object], device: torch.device) -> str | None:
    """The name of a result on which the kernels and the fallback differ, or None."""
    # The kernels of a second stage find the step counted, where the fallback counts it again by itself.
    counted = int(program.continues_a_step)
    for numbers in program.trial_numbers():
        got = _results(program, variant, numbers, device, counted, lambda *each: MetalLaunch(kernels, *each))
        expected = _results(program, variant, numbers, _CPU, 0, lambda *each: FallbackLaunch(None, *each))
        if isinstance(variant.weights, Mastered):
            # The last bit of a master decides its parameter's rounding noise.
            expected["param"] = variant.weights.param_of(got["master"], _MASTER_KEY)
        if differing := next((name for name in expected if not _agree(got[name], expected[name])), None):
            return differing
    return None


def _agree(got: Tensor, expected: Tensor) -> bool:
    # A last bit of float32 can tip a rounding to fewer bits, but only rarely.
    if not got.is_floating_point():
        return bool((got != expected).sum() <= 1 + got.numel() // 20)
    rounded = got.dtype in HALF_DTYPES
    if rounded and ((got != expected) & ~expected.isnan()).sum() > 1 + got.numel() // 20:
        return False
    relative = torch.finfo(got.dtype).eps if rounded else _TOLERANCE
    return torch.allclose(got.float(), expected.float(), rtol=relative, atol=_TOLERANCE / 10, equal_nan=True)


def _results(
    program: Program,
    variant: Variant,
    numbers: tuple[float, ...],
    device: torch.device,
    counted: int,
    make_launch: MakeLaunch,
) -> dict[str, Tensor]:
    """The results of a step that is unscaled and clipped, and then of one that is skipped."""
    operands, record = _operands(program, variant, device), torch.zeros(2, dtype=wide_dtype(device), device=device)
    for each in operands:
        each.state["step"].add_(counted)
    ratios = torch.ones(len(operands), dtype=torch.float32, device=device)
    lr = torch.tensor(0.7193, dtype=torch.float32, device=device)
    for overflowed in (0.0,) if variant.output else (0.0, 1.0):  # The operators that have an output never skip.
        launch = make_launch(Columns.of(operands), ratios if program.has_ratio else None)
        launch.configure([Settings(lr, 1.3719, {(program, False): numbers})], 0)
        unscaling, scaling = (record.new_tensor([0.5, skip]) for skip in (0.0, overflowed))
        control = launch.clip(launch.grad_measures(unscaling), 11.3, scaling, record)
        for commons in (launch.commons, launch.new_commons) if program.commons else ():
            assert commons is not None
            commons.copy_(torch.tensor([trial_fraction(at) for at in range(len(program.commons))], device=_CPU))
        for index in range(len(program.measures) + 1):
            for task in launch.tasks(index, control):
                task()
    results = {"gradient norm": record[0], "skipped steps": record[1], "ratio": ratios}
    written = {name: torch.as_tensor(value, device=_CPU).float() for name, value in results.items()}
    for name, *tensors in zip(
        ("param", *operands[0].state), *((each.param, *each.state.values()) for each in operands), strict=True
    ):
        written[name] = torch.cat([tensor.cpu().reshape(-1) for tensor in tensors])
    for key in (blocks.headers_key(operands[0].member.kind.keys[at]) for at in variant.blocked):
        written[key] = written[key].view(torch.float32)  # A scale's last bits may differ.
    if isinstance(variant.weights, Split):
        written["master"] = variant.weights.decode(written.__getitem__, 0)
        del written[LOW_KEY]
    return written


def _operands(program: Program, variant: Variant, device: torch.device) -> list[Operands]:
    """Trial operands, which are the same on every device.

    They span two threadgroups or two bands, or repeat a row for more than a tile.
    """
    generator = torch.Generator(_CPU).manual_seed(0)

    def values(shape: Sequence[int], dtype: str, low: float = -1) -> Tensor:
        uniform = torch.empty(shape, dtype=torch.float32, device=_CPU).uniform_(low, 1, generator=generator)
        # The values are multiples of 1/64, so that sums of rows are exact in any order.
        return uniform.mul_(64).round_().div_(64).to(getattr(torch, dtype))

    def one(position: int, shape: tuple[int, ...], ids: list[int] | None = None) -> Operands:
        param = values(shape, variant.weights.visible.dtype)
        grad = values(shape if ids is None else (len(ids), *shape[1:]), variant.grad.dtype)
        shapes = {"element": shape, "row": (shape[0], 1), "column": (1, shape[-1]), "tensor": ()}
        formats = zip(program.slots, variant.slots, strict=True)
        state = {
            slot.name: values(shapes[slot.per], "float32" if form.dtype == "uint8" else form.dtype, low=0.25)
            for slot, form in formats
        }
        plain, halfway = list(state.values()), torch.full(shape, blocks.HALFWAY, dtype=torch.int32, device=_CPU)
        encoded = blocks.encode_slots(variant.slots, {at: plain[at] for at in variant.blocked}, lambda _: halfway)
        for at, (codes, headers) in encoded.items():
            state |= {program.slots[at].name: codes, blocks.headers_key(program.slots[at].name): headers}
        if isinstance(variant.weights, Split):
            state[LOW_KEY] = (param * 100).to(getattr(torch, variant.weights.state[LOW_KEY]))
        if isinstance(variant.weights, Mastered):
            state["master"] = param.float() * (1 + 2**-14)
        if variant.output:
            state["output"] = torch.zeros_like(grad)
        state["step"] = torch.tensor(2 + position, dtype=torch.float32, device=_CPU)
        operands = make_operands(
            *(
                program,
                variant,
                param.to(device),
                grad.to(device),
                {key: each.to(device) for key, each in state.items()},
            ),
            position=position,
            rows=matrices_of(shape) if variant.rows else None,
            ids=None if ids is None else torch.tensor(ids, device=device),
            keys=(0x89ABCDEF + position, _MASTER_KEY),
        )
        operands.index = position
        return operands

    width = 2 * blocks.BLOCK if variant.blocked else 37
    if program.has_columns:
        return [one(0, (70, width))]
    if variant.rows and variant.blocked:
        return [one(0, (9, width))]
    if variant.rows:
        return [one(0, (6, width), [4, 0, *[2] * (2 * TILE), 4, 5])]
    return [one(0, (GROUP_ELEMENTS + 3,)), one(1, (5,))]
