"""The CPU kernels are cross-compiled and linked for Windows and for macOS on arm64, so that a break there shows."""

from pathlib import Path

import pytest

from opforge import op_builder
from opforge.op_builder import registry
from opforge.op_builder.host.units import host_unit
from opforge.op_builder.kernels.prelude import whole_text
from opforge.op_builder.kernels.prototypes import DescribedSource
from opforge.op_builder.optimizers.variants import Precision, choose_variant
from opforge.op_builder.toolchains import zig
from opforge.op_builder.toolchains.host import HostToolchain
from opforge.system import MacOS, Windows

pytestmark = pytest.mark.skipif(not zig.find_zig(), reason="needs ziglang")
PLATFORMS = {
    "windows": (Windows(), "AMD64", ("avx512", "avx2", "baseline"), b"MZ"),
    "macos": (MacOS(), "arm64", ("neon", "baseline"), bytes.fromhex("cffaedfe0c000001")),
}
RMS_NORM = Path(__file__).parents[2] / "examples" / "rms_norm" / "rms_norm" / "rms_norm.cpp"


@pytest.fixture(params=PLATFORMS)
def build(request, tmp_path_factory, monkeypatch):
    system, machine, levels, signature = PLATFORMS[request.param]

    def build(source, symbols, isa=levels[0]):
        folder = tmp_path_factory.mktemp("cross")
        monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(folder / "zigs own"))
        flags = HostToolchain().flags(f"{machine}-{isa}")
        binary = zig.compile_library(zig.find_zig(), source, flags, folder, system, machine).binary.read_bytes()
        assert binary.startswith(signature) and all(symbol.encode() in binary for symbol in symbols)
        assert not (folder / "zigs own").exists()  # the system's C library was enough

    build.levels = levels
    return build


def build_variants(build, builder, program, variants, *isa):
    build(builder.unit(program, variants, HostToolchain()).source, [f"{each.symbol}_update" for each in variants], *isa)


def test_the_optimizers(build, thorough):
    # Between them: norms, rows, row and column slots, and the C library's pow.
    builders = [
        getattr(op_builder, f"{name}Builder") for name in ("FusedLamb", "SparseAdam", "FusedAdafactor", "FusedASGD")
    ]
    for builder in (each() for each in (registry.own_builders() if thorough else builders)):
        for program in builder.programs(thorough)[0 if thorough else -1 :]:
            variants = builder.standing_variants(program, thorough)
            build_variants(build, builder, program, variants if thorough else variants[-1:])


def test_the_storage_formats_at_every_level(build):
    builder = op_builder.FusedAdamBuilder()
    (program,) = builder.programs()
    precisions = (
        Precision("float16", "float16", "float16", stochastic=True),
        Precision("bfloat16", "bfloat16", "bfloat16", stochastic=True),
        Precision("bfloat16", "bfloat16", "int8", master=True, master_bits=24),
    )
    for isa in build.levels:
        build_variants(build, builder, program, [choose_variant(program, each) for each in precisions], isa)


def test_the_call_shim_and_a_users_kernel(build):
    build(host_unit("call_shim").source, ["call_kernel"], "baseline")
    source = DescribedSource(RMS_NORM.read_text(), False, [])
    build(whole_text(source, "cpu", "float16", True, {}), ["opforge_threads"])
