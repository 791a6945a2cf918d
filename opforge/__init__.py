"""JIT op builders for PyTorch, and fused optimizers built on them.

Importing this package imports nothing else, so that setup.py and the report work without torch.
"""

__version__ = "0.1.0"
