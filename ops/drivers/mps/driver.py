"""Compiles an optimizer's shader, and admits each variant only once it has agreed with the fallback."""

from collections.abc import Sequence
from typing import Any

import torch

from ....formats.blocks import BLOCK
from ....op_builder import BuildError, IncompatibleError, LoadError, OptimizerBuilder, metal
from ....op_builder.optimizers import codegen
from ....op_builder.optimizers.variants import Variant
from ....rules.program import Program
from ..base import Driver
from ..operands import Operands
from .launch import THREADS, MetalLaunch, entry_points, groups_for
from .self_check import disagreement

MOST_THREADS = 2**32 - 1
"""One Metal dispatch can have at most this many threads."""
_MOST_BUFFERS = 31
_REPORT = f"Please report this, with your chip, your macOS and torch {torch.__version__}."


class MetalDriver(Driver):
    """A variant's library here is its kernels by role. Nothing goes to our disk cache, since torch offers no binary."""

    LAUNCH = MetalLaunch

    def circumstances(self) -> tuple[Any, ...]:
        return (metal.find_shader_compiler(),)

    def readiness(self, builder: OptimizerBuilder) -> str:
        metal.find_shader_compiler()
        return "buildable"

    def build(
        self, builder: OptimizerBuilder, program: Program, variants: Sequence[Variant], verbose: bool
    ) -> dict[Variant, Any]:
        # A variant that Metal cannot express is left out, since it would fail the shader for all the others.
        outcomes: dict[Variant, Any] = {variant: error for variant in variants if (error := _inexpressible(variant))}
        if others := sorted(set(variants) - set(outcomes), key=lambda variant: variant.symbol):
            library = metal.compile_library(builder.name, codegen.source(program, others, self.name), verbose)
            for variant in others:
                try:
                    outcomes[variant] = self._admit(program, variant, library)
                except BuildError as error:
                    outcomes[variant] = error.with_traceback(None)
        return outcomes

    def takes_rows_of(self, width: int, variant: Variant) -> bool:
        """The team that has a row must have the whole of each block in it."""
        return not (variant.rows and variant.blocked and width % BLOCK)

    def refusal(self, operands: Operands) -> BuildError | None:
        if groups_for(operands) * THREADS <= MOST_THREADS:
            return None
        return IncompatibleError(
            "a tensor needs more threads than one Metal dispatch has",
            "Split that parameter, or name fewer rows in one step; other tensors keep their kernel.",
        )

    def _admit(self, program: Program, variant: Variant, library: Any) -> dict[str, Any]:
        kernels = {role: _kernel(library, name) for role, name in entry_points(program, variant).items()}
        try:
            differing = disagreement(program, variant, kernels, self.device)
        except (RuntimeError, TypeError) as error:  # MPS refuses a dtype with a TypeError.
            raise LoadError(f"the kernel {variant.symbol} could not run its self-check ({error})", _REPORT) from error
        if differing:
            raise LoadError(f"the kernel {variant.symbol} and the fallback disagree on {differing}", _REPORT)
        return kernels


def _inexpressible(variant: Variant) -> BuildError | None:
    if any(each.dtype == "float64" for each in (variant.weights.visible, variant.grad, *variant.slots)):
        return IncompatibleError("Metal has no float64", "Use float32, float16 or bfloat16.")
    if codegen.FIRST_METAL_SLOT_BUFFER + len(variant.slots) + len(variant.blocked) > _MOST_BUFFERS:
        return IncompatibleError("Metal cannot bind this many slots in 8 bits", "Keep at most 8.")
    return None


def _kernel(library: Any, name: str) -> Any:
    kernel = metal.find_kernel(library, name)
    if kernel.max_threads_per_threadgroup < THREADS:
        raise LoadError(f"this GPU cannot run {name} with {THREADS} threads in a group", _REPORT)
    return kernel
