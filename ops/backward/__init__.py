"""`step_in_backward`: updates weights, and frees their gradients, while backward is still running."""

from .stepper import BackwardStepper

__all__ = ["BackwardStepper"]
