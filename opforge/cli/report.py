"""`opforge report`: prints how each op would load, and what this machine has."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from typing import Any

from ..op_builder import CUDAKernelBuilder, KernelBuilder, OpBuilder, OptimizerBuilder, prebuild
from ..op_builder.builder import Status
from ..op_builder.cache import contents
from ..op_builder.cache.folder import cache_root
from ..op_builder.toolchains import architectures, cpu_isa
from ..system import HERE
from . import machine
from .lookup import chosen_builders

_COLOURS = {"prebuilt": 32, "cached": 32, "buildable": 32, "fallback": 33, "unavailable": 31}


def run(options: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # Other packages' builders may print.
        builders, broken = chosen_builders(options.ops)
        facts = machine.describe()
        ops = [_describe(builder, options.check, bool(options.ops)) for builder in builders]
    for name, reason in broken.items():
        ops.append(_row(name, Status("unavailable", reason, "Reinstall or remove its package.")))
        if options.check:
            ops[-1]["check"] = {"passed": False, "detail": "it cannot be loaded"}
    print(json.dumps({"ops": ops, "machine": facts}, indent=2) if options.json else _text(ops, facts))
    return int(options.check and not all(op["check"]["passed"] for op in ops))


def _describe(builder: type[OpBuilder], checks: bool, is_named: bool) -> dict[str, Any]:
    verdict = {"check": _check(builder, is_named)} if checks else {}
    try:
        status = builder().status()
        if status.state == "buildable" and issubclass(builder, OptimizerBuilder) and _has_cached_variants(builder()):
            status = Status("cached", "for the dtypes and options that have run; others are built on first use")
    except Exception as error:
        remedy = "Install a working torch." if "torch" not in sys.modules else ""
        status = Status("unavailable", f"{type(error).__name__}: {error}", remedy)
    return _row(builder.NAME, status) | verdict


def _has_cached_variants(builder: OptimizerBuilder) -> bool:
    """Whether the cache holds any of the builder's kernels.

    An optimizer builds only the variants that it meets, and status() asks only about those that load() builds.
    """
    gpus = [f"sm_{capability}" for capability in architectures.present_capabilities()]
    units = prebuild.units_of(builder, cpu_isa.usable_isas()[:1], gpus)
    usable = {(unit.op, unit.toolchain.targets()[0], unit.compiler_fingerprint()) for unit in units}
    return any((entry.op, entry.target, entry.compiler) in usable for entry in contents.entries(cache_root()))


def _check(builder: type[OpBuilder], is_named: bool) -> dict[str, Any]:
    # A package registers its CUDA kernels on every machine, and nothing is wrong with one that has no GPU.
    if not is_named and _needs_a_gpu(builder) and not architectures.present_capabilities():
        return {"passed": True, "detail": "not run, since there is no CUDA device"}
    print(f"opforge: checking {builder.NAME}", file=sys.stderr)
    try:
        from .check import check

        return {"passed": True, "detail": check(builder)}
    except Exception as error:
        return {"passed": False, "detail": " ".join(str(error).split()) or type(error).__name__}


def _needs_a_gpu(builder: type[OpBuilder]) -> bool:
    if issubclass(builder, KernelBuilder):
        return (
            builder.cpu_sources is KernelBuilder.cpu_sources and builder.cuda_sources is not KernelBuilder.cuda_sources
        )
    return issubclass(builder, CUDAKernelBuilder)


def _row(name: str, status: Status) -> dict[str, Any]:
    return {"name": name, **dataclasses.asdict(status)}


def _text(ops: list[dict[str, Any]], facts: dict[str, str]) -> str:
    width = max(map(len, [*facts, *(op["name"] for op in ops)])) + 2
    lines, explained = [f"{'op':<{width}}state"], None
    for op in ops:
        line = f"{op['name']:<{width}}{_paint(op['state'], _COLOURS[op['state']])}"
        if check := op.get("check"):
            verdict = _paint("ok", 32) if check["passed"] else _paint("FAILED", 31)
            line += f"{' ' * (13 - len(op['state']))}{verdict}: {check['detail']}"
        lines.append(line)
        if op["reason"]:
            explanation = f"{op['reason'].rstrip('.')}. {op['remedy']}".rstrip()
            lines.append(" " * width + ("as above" if explanation == explained else explanation))
            explained = explanation
    return "\n".join([*lines, "", *(f"{name:<{width}}{value}" for name, value in facts.items())])


def _paint(text: str, colour: int) -> str:
    plain = not sys.stdout.isatty() or os.environ.get("NO_COLOR") or not HERE.shows_colour()
    return text if plain else f"\033[{colour}m{text}\033[0m"
