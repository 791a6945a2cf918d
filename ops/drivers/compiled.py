"""The base of the CPU and CUDA drivers, which both use a toolchain and the disk cache."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...op_builder import LoadError, OptimizerBuilder, switches
from ...op_builder.cache.folder import cache_root
from ...op_builder.optimizers.variants import Variant
from ...op_builder.toolchains.base import Toolchain, Unit
from ...rules.program import Program
from .base import Driver


class CompiledDriver(Driver):
    @abstractmethod
    def make_toolchain(self) -> Toolchain: ...

    @abstractmethod
    def open(self, binary: Path) -> Any:
        """Loads the binary, or raises LoadError if it is refused."""

    @functools.cached_property
    def toolchain(self) -> Toolchain:
        return self.make_toolchain()

    def circumstances(self) -> tuple[Any, ...]:
        return (self.toolchain.targets()[0], self.toolchain.fingerprint(), switches.text("CXX"), cache_root())

    def readiness(self, builder: OptimizerBuilder) -> str:
        kinds = {self._readiness_of(builder, program) for program in builder.programs()}
        if kinds and "buildable" not in kinds:
            return "cached" if "cached" in kinds else "prebuilt"
        self.toolchain.probe()
        return "buildable"

    def load_ready(
        self, builder: OptimizerBuilder, program: Program, variants: Sequence[Variant]
    ) -> dict[Variant, Any]:
        for held, unit in self._standing_units(builder, program):
            if not set(held).isdisjoint(variants) and (library := unit.load_ready(self.open)) is not None:
                return dict.fromkeys(held, library)
        return {}

    def build(
        self, builder: OptimizerBuilder, program: Program, variants: Sequence[Variant], verbose: bool
    ) -> dict[Variant, Any]:
        plain = builder.standing_variants(program)
        if len(set(plain) & set(variants)) == 1 and any(each.walks_rows for each in (program, *builder.programs())):
            plain = ()  # Such an op takes over a second for each variant, so a step builds only its own.
        # A fixed order and a fixed plain unit let other processes find the same entries.
        batches = [plain] if not set(plain).isdisjoint(variants) else []
        if others := tuple(sorted(set(variants) - set(plain), key=lambda variant: variant.symbol)):
            batches.append(others)
        libraries: dict[Variant, Any] = {}
        for batch in batches:
            libraries |= dict.fromkeys(batch, builder.unit(program, batch, self.toolchain).load(self.open, verbose))
        return libraries

    def _standing_units(
        self, builder: OptimizerBuilder, program: Program
    ) -> Iterator[tuple[tuple[Variant, ...], Unit]]:
        """Yields the unit that a prebuild compiles and the unit that `load()` compiles, each with its variants."""
        for prebuilt in (True, False):
            if variants := builder.standing_variants(program, prebuilt):
                yield variants, builder.unit(program, variants, self.toolchain)

    def _readiness_of(self, builder: OptimizerBuilder, program: Program) -> str:
        for _, unit in self._standing_units(builder, program):
            for kind, binary in unit.ready_binaries():
                # The system may refuse a binary, so a CPU's is tried. Trying a GPU's would start a context.
                with contextlib.suppress(LoadError):
                    if self.device.type == "cpu":
                        self.open(binary)
                    return kind
        return "buildable"
