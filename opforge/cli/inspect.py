"""`opforge inspect`: says what each CUDA kernel of an op uses, or prints its code. It needs no GPU."""

import argparse
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..launcher.settings import value_of
from ..op_builder import OpBuilder, OptimizerBuilder
from ..op_builder.errors import naming_errors
from ..op_builder.kernels.builders import libraries_of
from ..op_builder.kernels.constants import check_names
from ..op_builder.kernels.prelude import SCALARS
from ..op_builder.toolchains import architectures, cpu_isa, inspection
from ..op_builder.toolchains.base import Toolchain, Unit
from ..op_builder.toolchains.host import HostToolchain
from ..op_builder.toolchains.nvrtc import NvrtcToolchain, supported_capabilities
from .lookup import chosen_builders

_WITHOUT_GPU_OR_LIST = "sm_90"
_SHORT_DTYPES = {"fp32": "float32", "fp64": "float64", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_HEADINGS = ("kernel", "target", "registers", "spill stores", "spill loads", "stack", "shared memory")


def run(options: argparse.Namespace) -> int:
    (cls,) = chosen_builders([options.op]).builders
    builder, dtype, constants = cls(), _dtype(options.dtype), dict(map(_constant, options.set))
    rows: list[Sequence[object]] = []
    for toolchain, target in _places(options.arch, builder, options.assembly):
        if toolchain.BACKEND == "cpu" and not options.assembly:
            raise ValueError("only a CUDA kernel has such a table. For the CPU's code, add --assembly.")
        if not (units := _units(builder, toolchain, target, dtype, constants)):
            advice = "Name a GPU with --arch." if toolchain.BACKEND == "cpu" else "Try --arch cpu --assembly."
            raise ValueError(
                f"{builder.name} has no kernels for {toolchain.BACKEND}{f' in {dtype}' if dtype else ''}. {advice}"
            )
        for scalar, unit in units:
            with naming_errors(builder.name), tempfile.TemporaryDirectory(prefix="opforge-inspect-") as folder:
                if options.assembly:
                    print(f"// {builder.name}{scalar} for {target}\n{inspection.assembly(unit, Path(folder))}")
                else:
                    rows += [
                        (name + scalar, target, *usage) for name, usage in inspection.usage(unit, Path(folder)).items()
                    ]
    if not options.assembly:
        print(
            _table([_HEADINGS, *dict.fromkeys(rows)]),
            "All but the registers are bytes. Shared memory leaves out shared_bytes=.",
            sep="\n\n",
        )
    return 0


def _places(listed: str | None, builder: OpBuilder, wants_assembly: bool) -> list[tuple[Toolchain, str]]:
    """The toolchains and targets that --arch names. By default, those of TORCH_CUDA_ARCH_LIST or of the GPUs here."""
    word = (listed or "").strip().lower()
    is_only_for_the_cpu = list(libraries_of(builder)) == ["cpu"]
    if word in ("cpu", *cpu_isa.platform_isas()) or (not word and wants_assembly and is_only_for_the_cpu):
        host = HostToolchain([word] if word in cpu_isa.platform_isas() else None)
        return [(host, host.targets()[0])]
    named = architectures.parse(re.sub(r"\b(?:sm_?)?(\d\d?)(\d[af]?)\b(?!\.)", r"\1.\2", word), "--arch")
    present = (f"sm_{capability}" for capability in architectures.present_capabilities())
    targets = named or architectures.requested() or list(present) or [_WITHOUT_GPU_OR_LIST]
    known = [f"sm_{capability}" for capability in supported_capabilities()]
    if unknown := [each for each in targets if f"sm_{architectures.capability_of(each)}" not in known]:
        raise ValueError(f"this NVRTC cannot compile for {unknown[0]}. Give --arch one of {', '.join(known)}.")
    return [(NvrtcToolchain(architectures.capability_of(each)), each) for each in targets if each.startswith("sm_")]


def _units(
    builder: OpBuilder, toolchain: Toolchain, target: str, dtype: str | None, constants: dict[str, Any]
) -> list[tuple[str, Unit]]:
    """The op's units, each with what follows its kernels' names."""
    if libraries := libraries_of(builder):
        if (library := libraries.get(toolchain.BACKEND)) is None:
            return []
        check_names(constants, [library.source.code])
        scalars = [each for each in library.scalars() if each is None or dtype in (None, each)]
        return [
            (f"<{each}>" if each else "", library.specialized(constants).unit(each, toolchain, target))
            for each in scalars
        ]
    if not isinstance(builder, OptimizerBuilder):
        raise ValueError(
            f"{builder.name} is neither a header-free kernel nor an optimizer. Use its compiler's own tools."
        )
    if constants:
        raise ValueError(f"{builder.name} is an optimizer, which has no constants. Drop --set.")
    units = []
    for program in builder.programs(prebuilt=True) if builder.BACKEND in (None, toolchain.BACKEND) else []:
        variants = builder.standing_variants(program, prebuilt=True)
        if chosen := [each for each in variants if each.weights.visible.dtype == (dtype or "float32")]:
            units.append(("", builder.unit(program, chosen, toolchain, target)))
    return units


def _dtype(typed: str | None) -> str | None:
    if typed is None:
        return None
    name = typed.strip().lower().removeprefix("torch.")
    if (name := _SHORT_DTYPES.get(name, name)) not in SCALARS:
        raise ValueError(f"--dtype {typed} is not understood. Use one of {', '.join(SCALARS)}.")
    return name


def _constant(typed: str) -> tuple[str, Any]:
    name, _, text = map(str.strip, typed.partition("="))
    if not isinstance(value := value_of(text), (int, float)):
        raise ValueError(f"--set {typed} is not understood. Give a name and a number, such as WIDTH=128.")
    return name, value


def _table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{'>' if at > 1 else '<'}{widths[at]}}" for at, cell in enumerate(row)) for row in rows
    )
