"""Reads from the DS_BUILD_* variables which of opforge's own ops its setup.py prebuilds."""

import os
from collections.abc import Sequence
from pathlib import Path

from . import registry, switches
from .builder import OpBuilder
from .optimizers.builder import OptimizerBuilder
from .prebuild import fill, notice
from .toolchains import architectures, host, zig

EVERY_OP = "DS_BUILD_OPS"
_ONLY_IN_CUDA_13 = (88, 110)


def requested_ops() -> dict[type[OpBuilder], bool]:
    """The builders that DS_BUILD_* asks for, and for each whether it was asked for by name."""
    every = switches.flag(EVERY_OP)
    wishes = {builder: switches.flag(builder.BUILD_VAR) for builder in registry.own_builders()}
    return {builder: bool(wish) for builder, wish in wishes.items() if wish or (every and wish is None)}


def build_requirements() -> list[str]:
    """The packages that the build environment needs beside setuptools."""
    builders = requested_ops()
    needs = ["ninja", "psutil"] if builders else []
    if builders and not host.has_own_compiler():
        needs.append(zig.REQUIREMENT)
    if any(not issubclass(each, OptimizerBuilder) or each.BACKEND is None for each in builders):
        capabilities = {architectures.capability_of(target) for target in architectures.requested()}
        # CUDA 12's cubins run under the drivers of both 12 and 13.
        if not capabilities.isdisjoint(_ONLY_IN_CUDA_13):
            needs += ["cuda-bindings>=13,<14", "nvidia-cuda-nvrtc>=13,<14"]
        elif capabilities:
            needs += ["cuda-bindings>=12.9,<13", "nvidia-cuda-nvrtc-cu12>=12.9"]
    return needs


def prebuild(folder: Path) -> None:
    """Makes `folder` hold what DS_BUILD_* asks for, and nothing else."""
    mention_unknown_switches(registry.own_builders())
    fill(folder, {builder(): named for builder, named in requested_ops().items()})


def mention_unknown_switches(builders: Sequence[type[OpBuilder]]) -> None:
    """Prints a notice for each unknown DS_BUILD_*. That is no error, since DeepSpeed reads these variables too."""
    known = {EVERY_OP, *(builder.BUILD_VAR for builder in builders)}
    for name in sorted(os.environ.keys() - known):
        if name.startswith("DS_BUILD_") and switches.text(name):
            near = registry.nearest(builders, name.removeprefix("DS_BUILD_"))
            advice = f"Did you mean {near.BUILD_VAR}?" if near else f"Ours are {', '.join(sorted(known))}."
            notice(f"{name} names none of our ops, and is ignored. {advice}")
