"""Builds a rule into fused multi-tensor kernels."""

import functools
import pkgutil
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, cast

from ...formats.plain import HALF_TYPES
from ...rules import TracedRule
from ...rules.program import Program
from ..builder import OpBuilder
from ..cache.entries import Readiness
from ..host.units import host_unit
from ..toolchains.base import Toolchain, Unit
from ..wheels import prebuilt_extension
from . import codegen
from .staged import stages_of
from .variants import Precision, Variant, choose_variant

PLAIN_PRECISIONS = (
    Precision("float32", "float32", "float32"),
    Precision("bfloat16", "bfloat16", "bfloat16"),
    Precision("float16", "float16", "float32"),
)
"""`load()` builds each of its programs in these precisions."""

_DEFAULT_PRECISIONS = tuple(
    each._replace(stochastic=True)
    for each in (
        *PLAIN_PRECISIONS,
        Precision("bfloat16", "bfloat16", "float32", master=True),
        # The compact recipe keeps 8-bit state for large tensors, and fp32 state for small ones.
        *(Precision("bfloat16", "bfloat16", state, master=True, master_bits=24) for state in ("int8", "float32")),
    )
)
"""The optimizer classes need these precisions for the recipes in the guide."""

FEWER_PREBUILT_PRECISIONS = (*PLAIN_PRECISIONS, *_DEFAULT_PRECISIONS)
"""A rule that fewer people use is prebuilt only in these precisions, so that prebuilding every op stays quick."""

PREBUILT_PRECISIONS = (
    *FEWER_PREBUILT_PRECISIONS,
    Precision("float64", "float64", "float64"),
    Precision("float16", "float16", "float16"),
    Precision("float32", "float32", "int8"),
    Precision("bfloat16", "bfloat16", "int8", stochastic=True),
    *(Precision("bfloat16", "bfloat16", "float32", stochastic=stochastic) for stochastic in (False, True)),
    *(
        Precision(half, grad, "float32", master=True, stochastic=stochastic)
        for half in HALF_TYPES
        for grad in (half, "float32")
        for stochastic in (False, True)
    ),
    *(Precision("bfloat16", "bfloat16", state, master=True, master_bits=24) for state in ("int8", "float32")),
)
"""A prebuilt wheel and `opforge build` hold every other rule in these precisions."""


class Mode(NamedTuple):
    """One way in which a builder's kernels are used: a program, with dense gradients or with those that name rows."""

    program: Program
    names_rows: bool = False


class OptimizerBuilder(OpBuilder):
    """Declares a fused optimizer op. A subclass sets NAME, and RULE to a function made with `opforge.rules.rule`."""

    RULE: ClassVar[TracedRule]
    ROW_RULE: ClassVar[TracedRule | None] = None
    """This rule takes the place of RULE for a parameter that keeps its state by row."""
    FUNCTIONS: ClassVar[str] = "opforge.ops.compat.functions.Functions"
    """`load()` returns an instance of this class. It is named and not imported, because it needs torch."""
    BACKEND: ClassVar[str | None] = None
    """`load()` builds for this backend, or for the accelerator's if it is None. A call runs where its tensors are."""

    _PREBUILT_PRECISIONS: ClassVar[tuple[Precision, ...]] = PREBUILT_PRECISIONS

    @classmethod
    def for_backend(cls, backend: str) -> type[Self]:
        return cls if cls.BACKEND is not None else cast("type[Self]", _subclass_for_backend(cls, backend))

    def absolute_name(self) -> str:
        return self.FUNCTIONS

    def sources(self) -> list[Path]:
        return []

    def modes(self, prebuilt: bool) -> list[Mode]:
        """Lists the modes that `load()` builds, or that a prebuild holds. A step builds any other that it meets."""
        return [Mode(program) for program in dict.fromkeys(self.RULE.programs())]

    def program(self, slots: int, row_state: bool = False) -> Program:
        """Returns the rule's program that keeps this many state tensors."""
        return self._rule(row_state).program({}, slots)

    def bind(
        self, hyperparameters: Mapping[str, Any], weight_decay: float, slots: int, row_state: bool = False
    ) -> tuple[Program, tuple[float, ...]]:
        """Returns a program and its numbers. Switches become numbers too, so that changing one needs no build."""
        values: dict[str, Any] = {
            name: tuple(map(float, value)) if isinstance(value, (tuple, list)) else float(value)
            for name, value in hyperparameters.items()
        }
        return self._rule(row_state).bind(values | {"weight_decay": weight_decay}, slots)[-1]

    def programs(self, prebuilt: bool = False) -> list[Program]:
        """Lists the programs that `load()` builds, or that a prebuild holds."""
        return list(dict.fromkeys(program for program, _ in self._standing_kernels(prebuilt)))

    def standing_variants(self, program: Program, prebuilt: bool = False) -> tuple[Variant, ...]:
        """Returns the program's variants that `load()`, or a prebuild, compiles together. There may be none."""
        return tuple(dict.fromkeys(variant for each, variant in self._standing_kernels(prebuilt) if each is program))

    def unit(
        self, program: Program, variants: Iterable[Variant], toolchain: Toolchain, target: str | None = None
    ) -> Unit:
        """Returns the source that compiles into one binary with these variants of the program."""
        # The unit is named after the op that declares the rule, so that cpu_adam shares fused_adam's binaries.
        owner = next(cls for cls in type(self).__mro__ if "RULE" in vars(cls))
        text = codegen.source(program, variants, toolchain.BACKEND)
        return Unit(getattr(owner, "NAME", self.name), text, toolchain, target)

    def load(self, verbose: bool = False) -> Any:
        return self._load_native(verbose)  # The functions fall back by themselves, for each device.

    def jit_load(self, verbose: bool = False) -> Any:
        """Does the same as `load()`: only OPFORGE_FALLBACK=never keeps an optimizer from falling back."""
        return self.load(verbose)

    def builder(self) -> Any:
        """Returns a setuptools extension that puts the kernels into a wheel, for every CPU level and listed GPU."""
        return prebuilt_extension(self)

    def _rule(self, row_state: bool) -> TracedRule:
        return self.ROW_RULE if row_state and self.ROW_RULE is not None else self.RULE

    def _standing_kernels(self, prebuilt: bool) -> list[tuple[Program, Variant]]:
        """Lists each mode in each precision. A gradient that names rows cannot update 8-bit blocks."""
        return [
            stage
            for program, names_rows in self.modes(prebuilt)
            for precision in self._precisions(prebuilt)
            if not (names_rows and precision.state == "int8")
            for on_cpu in (True, False)
            for stage in stages_of(program, choose_variant(program, precision, names_rows), on_cpu)
        ]

    def _precisions(self, prebuilt: bool) -> tuple[Precision, ...]:
        return self._PREBUILT_PRECISIONS if prebuilt else PLAIN_PRECISIONS

    def _readiness(self) -> Readiness:
        return cast("Readiness", pkgutil.resolve_name(OptimizerBuilder.FUNCTIONS).readiness(self))

    def _load_native(self, verbose: bool) -> Any:
        return pkgutil.resolve_name(self.absolute_name())(self, verbose)

    def _require_own_consent(self) -> None:
        """Builders of one rule share their kernels, so none of them can veto a build."""

    def _has_fallback(self) -> bool:
        return True

    def helper_units_to_prebuild(self) -> list[Unit]:
        return [host_unit("tensor_reader")]

    def units_to_prebuild(self, toolchain: Toolchain, target: str) -> list[Unit]:
        programs = self.programs(prebuilt=True) if self.BACKEND in (None, toolchain.BACKEND) else []
        return [self.unit(each, self.standing_variants(each, prebuilt=True), toolchain, target) for each in programs]


@functools.cache
def _subclass_for_backend(builder: type[OptimizerBuilder], backend: str) -> type[OptimizerBuilder]:
    # The subclass keeps its base's module, because a wheel's prebuilt kernels are found beside that module.
    return type(builder.__name__, (builder,), {"BACKEND": backend, "__module__": builder.__module__})


class _OnDemandBuilder(OptimizerBuilder):
    """This builder lists no modes, so it builds only the kernels that an optimizer's parameters need."""

    def modes(self, prebuilt: bool) -> list[Mode]:
        return []


def builder_for(rule: TracedRule, class_name: str) -> OptimizerBuilder:
    """Makes the builder for an optimizer that sets RULE and no BUILDER."""
    members = {"NAME": re.sub(r"\W", "", rule.name, flags=re.ASCII) or "rule", "RULE": rule}
    builder: OptimizerBuilder = type(class_name, (_OnDemandBuilder,), members)()
    return builder
