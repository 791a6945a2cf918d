"""Trains a model that is larger than the GPU's memory, in an ordinary loop."""

from .placement import offload

__all__ = ["offload"]
