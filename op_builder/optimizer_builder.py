"""Builds a rule into fused multi-tensor kernels."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self, cast

from .builder import OpBuilder, Readiness
from .sources import CSRC, inline_includes
from .toolchains.base import Toolchain, Unit
from .variants import PLAIN_STORAGE, PREBUILT_STORAGE, Rule, Shape, Variant, combine

DRIVERS = {"cpu": "cpu/driver.h", "cuda": "cuda/driver.cuh", "mps": "mps/driver.metal"}
CHUNK_ELEMENTS = {"cpu": 16384, "cuda": 2048}
"""The unit of parallel work and of partial sums: a thread's turn on the CPU, a block on a GPU."""


class OptimizerBuilder(OpBuilder):
    """Declares a fused optimizer op. Subclasses set NAME, RULE and SHAPES."""

    RULE: ClassVar[Rule]
    SHAPES: ClassVar[tuple[Shape, ...]]
    """The state shapes that `load()` builds; others are built when a step first meets them."""
    MORE_PREBUILT_SHAPES: ClassVar[tuple[Shape, ...]] = ()
    FUNCTIONS: ClassVar[str] = "opforge.ops.runtime.functions.base.Functions"
    BACKEND: ClassVar[str | None] = None
    """Where `load()` builds at once; None follows the accelerator. The functions follow their tensors."""

    @classmethod
    def for_backend(cls, backend: str) -> type[Self]:
        return cls if cls.BACKEND is not None else cast("type[Self]", _pinned(cls, backend))

    def absolute_name(self) -> str:
        return self.FUNCTIONS

    def sources(self) -> list[Path]:
        return [self.header()]

    def header(self) -> Path:
        return self.resolve_path(self.RULE.header, "RULE")

    def plain_variants(self) -> tuple[Variant, ...]:
        return combine(PLAIN_STORAGE, self.SHAPES)

    def prebuilt_variants(self) -> tuple[Variant, ...]:
        return combine(PREBUILT_STORAGE, self.SHAPES + self.MORE_PREBUILT_SHAPES)

    def source(self, backend: str, variants: Iterable[Variant]) -> str:
        """The whole text that a compiler sees."""
        return "\n".join([self._prelude(backend), *(variant.declaration() for variant in variants), ""])

    def unit(self, variants: Iterable[Variant], toolchain: Toolchain, target: str | None = None) -> Unit:
        # Named after the op that declares the rule, so that cpu_adam shares fused_adam's binaries.
        owner = next(cls for cls in type(self).__mro__ if "RULE" in vars(cls))
        return Unit(getattr(owner, "NAME", self.name), self.source(toolchain.BACKEND, variants), toolchain, target)

    def units(self, toolchain: Toolchain) -> Iterator[tuple[tuple[Variant, ...], Unit]]:
        """The two standing units, larger first, each with the variants that it holds."""
        for variants in (self.prebuilt_variants(), self.plain_variants()):
            yield variants, self.unit(variants, toolchain)

    def load(self, verbose: bool = False) -> Any:
        return self._load_native(verbose)  # the functions fall back by themselves, for each device

    def jit_load(self, verbose: bool = False) -> Any:
        """The same as `load()`: only OPFORGE_FALLBACK=never keeps an optimizer from falling back."""
        return self.load(verbose)

    def builder(self) -> Any:
        raise TypeError(f"{self.name} is not a torch extension. Build it ahead of time with `opforge build`.")

    def _readiness(self) -> Readiness:
        return cast("Readiness", self._runtime().readiness(self))

    def _load_native(self, verbose: bool) -> Any:
        return pkgutil.resolve_name(self.absolute_name())(self, verbose)

    def _require_own_consent(self) -> None:
        """Builders of one rule share their kernels, so none of them can veto a build."""

    def _has_fallback(self) -> bool:
        return self.RULE.fallback is not None

    def _unit_to_prebuild(self, toolchain: Toolchain, target: str) -> Unit | None:
        if self.BACKEND not in (None, toolchain.BACKEND):
            return None
        return self.unit(self.prebuilt_variants(), toolchain, target)

    @staticmethod
    def _runtime() -> Any:
        # By name, because this package must import without torch.
        return importlib.import_module("opforge.ops.runtime.kernels")

    @functools.cached_property
    def _preludes(self) -> dict[str, str]:
        return {}

    def _prelude(self, backend: str) -> str:
        if backend not in self._preludes:
            driver = CSRC / DRIVERS[backend]
            self._preludes[backend] = "\n".join(
                [
                    f"#define OPFORGE_RULE {self.RULE.name}",
                    f"#define OPFORGE_HYPERPARAMETERS {', '.join(self.RULE.fields)}",
                    f"#define OPFORGE_NEEDS_NORMS {int(self.RULE.needs_norms)}",
                    f"#define OPFORGE_CHUNK {CHUNK_ELEMENTS.get(backend, 0)}",
                    inline_includes(driver.with_stem("number")),
                    inline_includes(CSRC / "common/rule.h"),
                    inline_includes(self.header(), [*self._paths("include_paths"), CSRC]),
                    inline_includes(driver),
                ]
            )
        return self._preludes[backend]


@functools.cache
def _pinned(builder: type[OptimizerBuilder], backend: str) -> type[OptimizerBuilder]:
    return type(builder.__name__, (builder,), {"BACKEND": backend, "__module__": builder.__module__})
