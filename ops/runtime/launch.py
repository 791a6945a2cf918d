"""What every backend offers a step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...op_builder import BuildError, OptimizerBuilder, Rule
from ...op_builder.variants import Variant
from .hyperparameters import Settings
from .operands import Operands


class Launch(ABC):
    """Tensors of one device and variant, updated together.

    A step calls `configure`, then `square_grads` if it clips, then `measure` if the rule needs norms, then
    `update`. Nothing of the user's changes before `measure`. `control` is None, or a wide tensor on the
    device: a factor for all gradients, and a flag that skips the step.
    """

    backend: ClassVar[str]

    def __init__(self, rule: Rule, members: Sequence[Operands]) -> None:
        self.rule = rule
        self.device = members[0].param.device
        self.variant = members[0].variant
        self.positions = [member.position for member in members]
        self.shard_groups = members[0].shard_groups

    @abstractmethod
    def configure(self, settings: Sequence[Settings], step: int) -> None:
        """Takes every group's settings, and the step count for members that keep none."""

    @abstractmethod
    def square_grads(self, control: Tensor | None) -> Tensor:
        """Each member's sum of squared gradients, after their factors."""

    @abstractmethod
    def measure(self, control: Tensor | None) -> Tensor:
        """Each member's two sums of squares. The caller may add other shards' to them in place."""

    @abstractmethod
    def update(self, control: Tensor | None) -> None: ...

    @abstractmethod
    def ratios(self) -> Tensor:
        """Each member's `ratio` at the last update of a rule that needs norms."""


class Backend(ABC):
    """Builds and launches native kernels on one device."""

    KEEPS_TABLES: ClassVar[bool] = False
    """Its dense launches are TableLaunches, which later steps use again, and may hold members without a gradient."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def circumstances(self) -> tuple[Any, ...]:
        """Whatever, beside the source, could change the outcome of a build."""

    @abstractmethod
    def readiness(self, builder: OptimizerBuilder) -> str:
        """One of "prebuilt", "cached" and "buildable", or raises BuildError. Compiles no op."""

    @abstractmethod
    def load_ready(self, builder: OptimizerBuilder, variants: Sequence[Variant]) -> dict[Variant, Any]:
        """Libraries that need no compiling, for as many of `variants` as have one, and any that come along."""

    @abstractmethod
    def build(self, builder: OptimizerBuilder, variants: Sequence[Variant], verbose: bool) -> dict[Variant, Any]:
        """Libraries for `variants` and any that come along, or raises BuildError.

        A variant that fails alone has its BuildError in place of a library.
        """

    @abstractmethod
    def launch(self, rule: Rule, library: Any, members: Sequence[Operands]) -> Launch: ...

    @property
    def name(self) -> str:
        """As `backends` reports it, and as the builder names the driver."""
        return self.device.type

    def refusal(self, operands: Operands) -> BuildError | None:
        """Why these tensors, though dense, are beyond this backend's kernels."""
        return None
