"""Joins a program, its variants and a driver into the one text that a compiler sees."""

import functools
from collections.abc import Iterable
from pathlib import Path

from ...rules import cpp
from ...rules.program import Program
from ...rules.schedule import TracedProgram
from ..sources import CSRC, inline_includes
from .variants import Variant

DRIVERS = {"cpu": "cpu/driver.h", "cuda": "cuda/driver.cuh", "mps": "mps/driver.metal"}
CHUNK_ELEMENTS = {"cpu": 16384, "cuda": 2048}
"""A chunk is the unit of parallel work and of partial sums. A CPU thread, or a GPU block, takes one at a time."""
FIRST_METAL_SLOT_BUFFER = 15


def kernels_of(program: Program, variant: Variant, backend: str) -> dict[str, tuple[str, ...]]:
    """Maps each kernel's role to the driver's function and to the template arguments that follow the form.

    In those arguments, `{}` stands for the form.
    """
    in_strips = backend == "cuda" and program.has_columns
    walk = "strip" if in_strips else "rows" if variant.rows else "dense"
    kernels: dict[str, tuple[str, ...]] = {}
    if backend != "mps":
        kernels["prepare"] = ("prepare_tensor",)
    elif program.slots_per("tensor") or program.commons:
        kernels["tensor_state"] = ("store_tensor_state",)
    if variant.rows and not program.has_columns:
        kernels["tiles"] = ("sum_tiles",)
    kernels["grad_norm"] = (f"measure_{walk}", "GradientNorm<{}>")
    for index, measure in enumerate(program.measures):
        kernels[f"measure{index}"] = (f"measure_{walk}", f"Measure{index}<{{}}>")
        if measure.column_sums:
            kernels[f"bands{index}"] = ("sum_bands", f"Measure{index}<{{}}>")
    averages = any(slot.is_average for slot in program.slots)
    in_blocks = variant.rows and variant.blocked and backend != "mps"
    update = "update_row_blocks" if in_blocks else f"update_{walk}"
    kernels["update"] = (update, "Averaging<opforge::Update<{}>>" if averages else "Update<{}>")
    if in_blocks and not in_strips:
        kernels[f"row_values{len(program.measures)}"] = ("keep_row_values", "Update<{}>")
    if program.slots_per("column"):
        kernels["columns"] = ("update_columns" if in_strips else "update_rows", "UpdateColumns<{}>")
    for index, means in enumerate(program.new_row_means if in_strips else ()):
        is_first = index == 0
        if means or (is_first and program.slots_per("row")):
            kernels[f"row_values{index}"] = ("find_row_values", f"NewRowValues<{means}, {int(is_first)}>")
    return kernels


def kernel_name(program: Program, variant: Variant, role: str) -> str:
    # A rule's coefficients depend only on the math's type, so variants share that kernel.
    return f"{variant.math_dtype if role == 'prepare' else variant.symbol}_{role}"


def source(program: Program, variants: Iterable[Variant], backend: str) -> str:
    forms, kernels = [], {}
    for variant in variants:
        form = f"{variant.symbol}_form"
        forms.append(f"typedef {variant.cpp} {form};")
        if backend == "mps":
            buffers = enumerate(variant.blocked, FIRST_METAL_SLOT_BUFFER + len(variant.slots))
            forms.append(f"#define {form}_EACH_HEADER_BUFFER(X) {' '.join(f'X({slot}, {at})' for at, slot in buffers)}")
        for role, (function, *passes) in kernels_of(program, variant, backend).items():
            name = kernel_name(program, variant, role)
            arguments = ", ".join([form, *(f"opforge::{each.format(form)}" for each in passes)])
            macro = "OPFORGE_TENSOR_KERNEL" if role == "prepare" else "OPFORGE_CHUNK_KERNEL"
            kernels[name] = f"{macro}({name}, {form}, {function}<{arguments}>)"
    return "\n".join([_shared_text(program, backend), *forms, *kernels.values(), ""])


@functools.lru_cache(maxsize=64)
def _shared_text(program: Program, backend: str) -> str:
    driver: Path = CSRC / DRIVERS[backend]
    return "\n".join(
        [
            f"#define OPFORGE_CHUNK {CHUNK_ELEMENTS.get(backend, 0)}",
            *_loops(program),
            inline_includes(driver.with_stem("number")),
            inline_includes(CSRC / "common/math.h"),
            "namespace opforge {",
            _counts(program),
            inline_includes(CSRC / "common/program.h"),
            '#line 1 "generated rule"',
            cpp.emit(_traced(program)),
            *(_halves(program) if backend == "cpu" else ()),
            "}",
            inline_includes(driver),
        ]
    )


def _traced(program: Program) -> TracedProgram:
    assert isinstance(program.rule_program, TracedProgram)
    return program.rule_program


def _halves(program: Program) -> list[str]:
    text, handed_count = cpp.emit_halves(_traced(program))
    return [f"enum {{ HANDED_COUNT = {handed_count} }};", inline_includes(CSRC / "cpu/halves.h"), text]


def _counts(program: Program) -> str:
    counts = {
        "SLOT_COUNT": len(program.slots),
        "NUMBER_COUNT": program.number_count,
        "COEFFICIENT_COUNT": program.coefficient_count,
        "MEASURE_COUNT": len(program.measures),
        "SUM_WIDTH": program.sum_width,
        "ROW_MEAN_COUNT": program.row_mean_count,
        "COLUMN_SUM_COUNT": program.column_sum_count,
        "COMMON_COUNT": len(program.commons),
        "CONTINUES_A_STEP": int(program.continues_a_step),
        "HAS_COLUMNS": int(program.has_columns),
        "HAS_RATIO": int(program.has_ratio),
        # These masks hold the bits of READS and WRITES that stand for each kind of slot.
        "ROW_STATE": sum(4 << slot for slot in program.slots_per("row")),
        "COLUMN_STATE": sum(4 << slot for slot in program.slots_per("column")),
        "AVERAGE_STATE": sum(4 << at for at, slot in enumerate(program.slots) if slot.is_average),
    }
    maxima = "".join(f"pass == {at} ? {each.maxima} : " for at, each in enumerate(program.measures) if each.maxima)
    lines = [f"enum {{ {name} = {count} }};" for name, count in counts.items()]
    return "\n".join([*lines, f"constexpr int maxima_in(int pass) {{ return {maxima}0; }}"])


def _corrections(program: TracedProgram) -> list[str]:
    """The calls of the functions in csrc/common/corrections.h that the program needs."""
    calls = []
    for name, slot, other, guides in program.corrections:
        numbers = "".join(f", float(rule.{cpp.member_for(program, guide)})" for guide in guides)
        calls.append(f"{name}<{slot}, {other}>(share, team{numbers});")
    return calls


def _loops(program: Program) -> list[str]:
    every_slot = range(len(program.slots))
    slots = {f"{per.upper()}_SLOTS": program.slots_per(per) for per in ("element", "row", "column", "tensor")}
    macros = {
        f"{name}(...)": [f"{{ enum {{ SLOT = {slot} }}; __VA_ARGS__; }}" for slot in indices]
        for name, indices in slots.items()
    }
    macros["ROW_MEANS(...)"] = [
        f"{{ enum {{ MEAN = {at} }}; typedef RowMean{at}<F> Mean; __VA_ARGS__; }}"
        for at in range(program.row_mean_count)
    ]
    macros["CORRECT(share, team, rule)"] = _corrections(_traced(program))
    macros["EACH_ELEMENT_SLOT(X)"] = [f"X({slot})" for slot in slots["ELEMENT_SLOTS"]]
    macros["EACH_SLOT_BUFFER(X, F)"] = [f"X(F, {slot}, {FIRST_METAL_SLOT_BUFFER + slot})" for slot in every_slot]
    return [f"#define OPFORGE_{name} {' '.join(parts)}" for name, parts in macros.items()]
