"""NVRTC needs no GPU, so the CUDA driver is compiled wherever the tests run."""

import re

import pytest

from opforge import op_builder
from opforge.op_builder.toolchains.base import Unit
from opforge.op_builder.toolchains.nvrtc import NvrtcToolchain
from opforge.op_builder.variants import Variant

pytest.importorskip("cuda.bindings.nvrtc")


def compile_for(target, builder, variants):
    unit = Unit(builder.name, builder.source("cuda", variants), NvrtcToolchain(90), target)
    return unit.load(lambda binary: binary.read_bytes())


@pytest.mark.parametrize("name", ["FusedLARS", "FusedLamb", "FusedLion", "FusedAdagrad", "FusedSGD", "SparseAdam"])
def test_each_rules_plain_variants(name):
    builder = getattr(op_builder, f"{name}Builder")()
    cubin = compile_for("sm_90", builder, builder.plain_variants())
    assert all(f"{variant.symbol}_update".encode() in cubin for variant in builder.plain_variants())


@pytest.mark.parametrize("target", ["sm_75", "sm_120"])
def test_each_storage_format(target):
    variants = [
        Variant("bfloat16", "float32", "float32", 3, master=True, stochastic=True),
        Variant("float16", "float16", "float16", 2, stochastic=True, output=True),
        Variant("float64", "float32", "bfloat16", 2),
        Variant("bfloat16", "bfloat16", "bfloat16", 2, stochastic=True, rows=True, row_state=True, output=True),
    ]
    cubin = compile_for(target, op_builder.FusedAdamBuilder(), variants)
    assert all(f"{variant.symbol}_update".encode() in cubin for variant in variants)


def test_adam_moves_16_bytes_at_a_time_and_keeps_nothing_in_local_memory():
    builder = op_builder.FusedAdamBuilder()
    ptx = compile_for("compute_90", builder, builder.plain_variants()[:2]).decode()
    updates = [kernel for kernel in ptx.split(".entry ") if re.match(r"\w+_update\(", kernel)]
    assert len(updates) == 2
    for kernel in updates:
        assert re.search(r"ld\.global\S*\.v4\.[bfu]32", kernel)
        assert re.search(r"st\.global\S*\.v4\.[bfu]32", kernel)
        assert ".local" not in kernel
