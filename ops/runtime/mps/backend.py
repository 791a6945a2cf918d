"""Compiles an optimizer's shader, and admits each variant only once it has agreed with the fallback."""

from collections.abc import Sequence
from typing import Any

import torch

from ....op_builder import BuildError, IncompatibleError, LoadError, OptimizerBuilder, Rule, metal
from ....op_builder.variants import Variant
from ..launch import Backend, Launch
from ..operands import Operands
from .launch import THREADS, MetalLaunch, entry_points, groups_for
from .self_check import disagreement

MOST_THREADS = 2**32 - 1
"""Of one dispatch."""
_REPORT = f"Please report this, with your chip, your macOS and torch {torch.__version__}."


class MetalBackend(Backend):
    """A variant's library is its kernels by pass. Nothing goes to our disk cache: torch offers no binary."""

    @property
    def name(self) -> str:
        return MetalLaunch.backend

    def circumstances(self) -> tuple[Any, ...]:
        return (metal.find_shader_compiler(),)

    def readiness(self, builder: OptimizerBuilder) -> str:
        metal.find_shader_compiler()
        return "buildable"

    def load_ready(self, builder: OptimizerBuilder, variants: Sequence[Variant]) -> dict[Variant, Any]:
        return {}

    def build(self, builder: OptimizerBuilder, variants: Sequence[Variant], verbose: bool) -> dict[Variant, Any]:
        # Left in, a variant that Metal cannot express would fail the shader for all the others.
        outcomes: dict[Variant, Any] = {
            variant: error for variant in variants if (error := _inexpressible(builder.RULE, variant))
        }
        if others := sorted(set(variants) - set(outcomes)):
            library = metal.compile_library(builder.name, builder.source(self.name, others), verbose)
            for variant in others:
                try:
                    outcomes[variant] = self._admit(builder.RULE, variant, library)
                except BuildError as error:
                    outcomes[variant] = error.with_traceback(None)
        return outcomes

    def launch(self, rule: Rule, library: Any, members: Sequence[Operands]) -> Launch:
        return MetalLaunch(rule, library, members)

    def refusal(self, operands: Operands) -> BuildError | None:
        if groups_for(operands) * THREADS <= MOST_THREADS:
            return None
        return IncompatibleError(
            "a tensor needs more threads than one Metal dispatch has",
            "Split that parameter, or name fewer rows in one step; other tensors keep their kernel.",
        )

    def _admit(self, rule: Rule, variant: Variant, library: Any) -> dict[str, Any]:
        kernels = {role: _kernel(library, name) for role, name in entry_points(rule, variant).items()}
        if rule.fallback is None:
            return kernels
        try:
            differing = disagreement(rule, variant, kernels, self.device)
        except (RuntimeError, TypeError) as error:  # TypeError is how MPS refuses a dtype
            raise LoadError(f"the kernel {variant.symbol} could not run its self-check ({error})", _REPORT) from error
        if differing:
            raise LoadError(f"the kernel {variant.symbol} and the fallback disagree on {differing}", _REPORT)
        return kernels


def _inexpressible(rule: Rule, variant: Variant) -> BuildError | None:
    if "float64" in (variant.param, variant.grad, variant.state):
        return IncompatibleError("Metal has no float64", "Use float32, float16 or bfloat16.")
    if variant.rows and rule.needs_norms:
        return IncompatibleError("a rule that needs norms has no kernel for rows", "Use dense gradients.")
    return None


def _kernel(library: Any, name: str) -> Any:
    kernel = metal.find_kernel(library, name)
    if kernel.max_threads_per_threadgroup < THREADS:
        raise LoadError(f"this GPU cannot run {name} with {THREADS} threads in a group", _REPORT)
    return kernel
