"""The builders of our own optimizers."""

import pkgutil
from collections.abc import Iterable

from ... import catalog
from ...rules.builtin import adam, adam_kin, adaptive, averaging, layerwise, muon, simple
from ...rules.program import Program
from ..toolchains.base import Toolchain, Unit
from .builder import FEWER_PREBUILT_PRECISIONS, Mode, OptimizerBuilder
from .variants import Variant

_FUNCTIONS = "opforge.ops.compat"


class FusedAdamBuilder(OptimizerBuilder):
    NAME = "fused_adam"
    RULE = adam.adam
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.FusedAdamFunctions"

    def modes(self, prebuilt: bool) -> list[Mode]:
        plain = Mode(self.program(slots=2))
        return [plain, Mode(self.program(slots=3))] if prebuilt else [plain]  # AMSGrad keeps the third slot.


class CPUAdamBuilder(FusedAdamBuilder):
    NAME = "cpu_adam"
    BACKEND = "cpu"
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.CPUAdamFunctions"


class SparseAdamBuilder(OptimizerBuilder):
    NAME = "sparse_adam"
    RULE = adam.adam
    ROW_RULE = adam.row_wise_adam
    FUNCTIONS = f"{_FUNCTIONS}.caffe2.Caffe2Functions"

    def modes(self, prebuilt: bool) -> list[Mode]:
        by_element = self.program(slots=2)
        modes = [Mode(by_element, names_rows=True)]
        if prebuilt:
            modes += [Mode(by_element), Mode(self.program(slots=2, row_state=True), names_rows=True)]
        return modes


class FusedLARSBuilder(OptimizerBuilder):
    NAME = "fused_lars"
    RULE = layerwise.lars


class FusedLambBuilder(OptimizerBuilder):
    NAME = "fused_lamb"
    RULE = layerwise.lamb
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.FusedLambFunctions"


class FusedLionBuilder(OptimizerBuilder):
    NAME = "fused_lion"
    RULE = simple.lion
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.FusedLionFunctions"


class CPULionBuilder(FusedLionBuilder):
    NAME = "cpu_lion"
    BACKEND = "cpu"
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.CPULionFunctions"


class FusedAdagradBuilder(OptimizerBuilder):
    NAME = "fused_adagrad"
    RULE = adaptive.adagrad


class CPUAdagradBuilder(FusedAdagradBuilder):
    NAME = "cpu_adagrad"
    BACKEND = "cpu"
    FUNCTIONS = f"{_FUNCTIONS}.deepspeed.CPUAdagradFunctions"


class FusedSGDBuilder(OptimizerBuilder):
    NAME = "fused_sgd"
    RULE = simple.sgd

    def modes(self, prebuilt: bool) -> list[Mode]:
        return [Mode(self.program(slots=0)), Mode(self.program(slots=1))]  # Only momentum needs a slot.


class _LessUsedBuilder(OptimizerBuilder):
    """The base of the builders that fewer people use, which are prebuilt in fewer precisions."""

    _PREBUILT_PRECISIONS = FEWER_PREBUILT_PRECISIONS


class SparseAdagradBuilder(_LessUsedBuilder):
    NAME = "sparse_adagrad"
    RULE = adaptive.adagrad
    ROW_RULE = adaptive.row_wise_adagrad

    def modes(self, prebuilt: bool) -> list[Mode]:
        modes = [Mode(self.program(slots=1, row_state=True), names_rows=True)]
        if prebuilt:
            by_element = self.program(slots=1)
            modes += [Mode(by_element), Mode(by_element, names_rows=True)]
        return modes


class FusedRMSpropBuilder(_LessUsedBuilder):
    NAME = "fused_rmsprop"
    RULE = adaptive.rmsprop

    def modes(self, prebuilt: bool) -> list[Mode]:
        choices = [{"momentum": value, "centered": centered} for centered in (False, True) for value in (0.0, 0.9)]
        return [Mode(self.RULE.program(keywords)) for keywords in (choices if prebuilt else choices[:1])]


class FusedAdadeltaBuilder(_LessUsedBuilder):
    NAME = "fused_adadelta"
    RULE = adaptive.adadelta


class FusedRpropBuilder(_LessUsedBuilder):
    NAME = "fused_rprop"
    RULE = adaptive.rprop


class FusedAdafactorBuilder(_LessUsedBuilder):
    NAME = "fused_adafactor"
    RULE = adaptive.unfactored_adafactor
    ROW_RULE = adaptive.adafactor

    def modes(self, prebuilt: bool) -> list[Mode]:
        return [Mode(self.program(slots=1)), Mode(self.program(slots=2, row_state=True))]


class FusedNAdamBuilder(_LessUsedBuilder):
    NAME = "fused_nadam"
    RULE = adam_kin.nadam


class FusedRAdamBuilder(_LessUsedBuilder):
    NAME = "fused_radam"
    RULE = adam_kin.radam


class FusedAdamaxBuilder(_LessUsedBuilder):
    NAME = "fused_adamax"
    RULE = adam_kin.adamax


class FusedAdEMAMixBuilder(_LessUsedBuilder):
    NAME = "fused_ademamix"
    RULE = adam_kin.ademamix


class FusedASGDBuilder(_LessUsedBuilder):
    NAME = "fused_asgd"
    RULE = averaging.asgd


class FusedScheduleFreeBuilder(_LessUsedBuilder):
    NAME = "fused_schedule_free"
    RULE = averaging.schedule_free_adamw


class FusedMuonBuilder(_LessUsedBuilder):
    NAME = "fused_muon"
    RULE = muon.muon

    def modes(self, prebuilt: bool) -> list[Mode]:
        """Only a prebuild holds the kernels for stacks of matrices. Vectors get those of fused_adam."""
        own = super().modes(prebuilt) if prebuilt else [Mode(self.RULE.program())]
        return own + FusedAdamBuilder().modes(prebuilt=False)

    def standing_variants(self, program: Program, prebuilt: bool = False) -> tuple[Variant, ...]:
        return FusedAdamBuilder().standing_variants(program, prebuilt) or super().standing_variants(program, prebuilt)

    def unit(
        self, program: Program, variants: Iterable[Variant], toolchain: Toolchain, target: str | None = None
    ) -> Unit:
        if program in (adamw := FusedAdamBuilder()).programs():
            return adamw.unit(program, variants, toolchain, target)
        return super().unit(program, variants, toolchain, target)


def _builder_of(entry: catalog.Entry) -> type[OptimizerBuilder]:
    rule = pkgutil.resolve_name(f"opforge.rules.builtin.{entry.rule}")
    base = FusedMuonBuilder if entry.steps_vectors_by_adamw else _LessUsedBuilder
    return type(f"Fused{entry.name}Builder", (base,), {"NAME": entry.op, "RULE": rule, "__module__": __name__})


CATALOGUED = {builder.RULE: builder for builder in map(_builder_of, catalog.ENTRIES)}
"""The builders of the catalog's optimizers, by their rules."""
globals().update({builder.__name__: builder for builder in CATALOGUED.values()})
