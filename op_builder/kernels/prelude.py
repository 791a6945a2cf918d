"""Puts our headers before a user's source. Those that the source does not need are left out, to keep builds quick."""

import re
from collections.abc import Mapping

from ..sources import CSRC, inline_includes
from .prototypes import DescribedSource

SCALARS = {"float32": "float", "float64": "double", "bfloat16": "opforge::bfloat16", "float16": "opforge::float16"}
"""The C++ types that scalar_t can stand for, by torch's names for them."""
FIRST_SCALAR = next(iter(SCALARS))
"""`load()` builds the variant for this dtype, and reads the prototypes from it."""


def uses(source: DescribedSource, pattern: str) -> bool:
    """Whether the source may use one of our names that match the pattern."""
    return all(re.search(rf"\b({each})\b", source.code) for each in ("opforge", pattern))


def whole_text(
    source: DescribedSource, backend: str, scalar: str | None, checks_bounds: bool, constants: Mapping[str, str]
) -> str:
    on_cpu, has_numbers = backend == "cpu", scalar is not None or uses(source, "bfloat16|float16|opmath")
    is_needed = {
        "prototypes.h": True,
        "trampolines.h": on_cpu,
        "parallel.h": on_cpu and uses(source, "parallel_for"),
        "functions.h": uses(source, "exp|log|tanh"),
        "numbers.h": has_numbers,
        "number_limits.h": has_numbers and on_cpu and "numeric_limits" in source.code,
        "tensor.h": uses(source, "Tensor"),
        "block.cuh": not on_cpu and uses(source, "block_sum|block_max"),
    }
    lines = [f"#define OPFORGE_DEFINITION_COUNT {max(1, source.definition_count)}"]
    lines += ["#define OPFORGE_INDICES_ARE_CHECKED 1"] if checks_bounds else []
    lines += [inline_includes(CSRC / "kernels" / header) for header in is_needed if is_needed[header]]
    lines += [] if scalar is None else [f"typedef {SCALARS[scalar]} scalar_t;"]
    # The constants follow our headers, whose own names they might otherwise replace.
    lines += [f"#define {name} {literal}" for name, literal in constants.items()]
    return "\n".join([*lines, source.text])
