"""What the CPU and CUDA backends share: a toolchain and the disk cache."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...op_builder import LoadError, OptimizerBuilder, switches
from ...op_builder.cache.folder import cache_root
from ...op_builder.toolchains.base import Toolchain
from ...op_builder.variants import Variant
from .launch import Backend


class CompiledBackend(Backend):
    KEEPS_TABLES = True

    @abstractmethod
    def make_toolchain(self) -> Toolchain: ...

    @abstractmethod
    def open(self, binary: Path) -> Any:
        """Raises LoadError if the binary is refused."""

    @functools.cached_property
    def toolchain(self) -> Toolchain:
        return self.make_toolchain()

    def circumstances(self) -> tuple[Any, ...]:
        return (self.toolchain.targets()[0], self.toolchain.fingerprint(), switches.text("CXX"), cache_root())

    def readiness(self, builder: OptimizerBuilder) -> str:
        for _, unit in builder.units(self.toolchain):
            for kind, binary in unit.ready_binaries():
                # The system may refuse a binary, but asking a GPU would start a context.
                with contextlib.suppress(LoadError):
                    if self.device.type == "cpu":
                        self.open(binary)
                    return kind
        self.toolchain.probe()
        return "buildable"

    def load_ready(self, builder: OptimizerBuilder, variants: Sequence[Variant]) -> dict[Variant, Any]:
        for held, unit in builder.units(self.toolchain):
            if not set(held).isdisjoint(variants) and (library := unit.load_ready(self.open)) is not None:
                return dict.fromkeys(held, library)
        return {}

    def build(self, builder: OptimizerBuilder, variants: Sequence[Variant], verbose: bool) -> dict[Variant, Any]:
        plain = builder.plain_variants()
        # A fixed order and a fixed plain unit let other processes find the same entries.
        batches = [plain] if not set(plain).isdisjoint(variants) else []
        if others := tuple(sorted(set(variants) - set(plain))):
            batches.append(others)
        libraries: dict[Variant, Any] = {}
        for batch in batches:
            unit = builder.unit(batch, self.toolchain)
            libraries |= dict.fromkeys(batch, unit.load(self.open, verbose))
        return libraries
