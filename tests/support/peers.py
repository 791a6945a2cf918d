"""Other libraries' optimizers, for tests that compare with them."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from unittest import mock

import pytest


@functools.cache
def timms_optimizers():
    """`timm.optim`. `make test` installs timm apart and without torchvision, which the rest of timm needs."""
    if importlib.util.find_spec("timm") and importlib.util.find_spec("torchvision"):
        return importlib.import_module("timm.optim")
    spec = importlib.machinery.PathFinder.find_spec("timm", [str(Path(sys.prefix, "peers"))])
    if spec is None:
        pytest.skip("needs timm")
    sys.modules.update({"timm": importlib.util.module_from_spec(spec), "timm.models": mock.Mock()})
    try:
        return importlib.import_module("timm.optim")
    finally:
        del sys.modules["timm"], sys.modules["timm.models"]  # transformers would take them for a whole timm.
