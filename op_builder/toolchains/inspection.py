"""Compiles a unit outside the cache, to learn what its CUDA kernels use or to read its code."""

import re
from pathlib import Path
from typing import NamedTuple

from ..cache.entries import LOG
from .base import Unit
from .nvrtc import nvrtc_version

_FIRST_WITH_A_CACHE = (12, 9)


class Usage(NamedTuple):
    """What one kernel uses. All but the registers are bytes."""

    registers: int
    spill_stores: int
    spill_loads: int
    stack: int
    shared_memory: int


_REPORTED_AS = ("registers", "bytes spill stores", "bytes spill loads", "bytes stack frame", "bytes smem")


def usage(unit: Unit, folder: Path) -> dict[str, Usage]:
    """Asks NVIDIA's assembler about each kernel of a unit for `sm_XY`."""
    unit.check()
    # The assembler would not run, and so would say nothing, for a text that NVRTC finds in its own cache.
    afresh = ["--no-cache"] if nvrtc_version() >= _FIRST_WITH_A_CACHE else []
    unit.toolchain.compile(unit.source, [*unit.flags, "--ptxas-options=--verbose", *afresh], folder)
    reports = re.findall(
        r"Function properties for (\S+)\n([^\n]*\n[^\n]*Used \d+ registers[^\n]*)", (folder / LOG).read_text("utf-8")
    )

    def count(what: str, report: str) -> int:
        return int(found[1]) if (found := re.search(rf"(\d+) {what}", report)) else 0

    return {name: Usage(*(count(what, report) for what in _REPORTED_AS)) for name, report in sorted(reports)}


def assembly(unit: Unit, folder: Path) -> str:
    """The unit's PTX, or its assembly for the CPU."""
    unit.check()
    if unit.toolchain.BACKEND == "cuda":
        flags = [flag.replace("-arch=sm_", "-arch=compute_") for flag in unit.flags]
        return unit.toolchain.compile(unit.source, flags, folder).binary.read_text("utf-8").rstrip("\0")
    unit.toolchain.compile(unit.source, [*unit.flags, "-save-temps"], folder)
    return "".join(file.read_text("utf-8", "replace") for file in folder.glob("*.s"))
