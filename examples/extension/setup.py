"""Builds the op at install time: `pip install --no-build-isolation .` where torch and opforge are installed.

The sources are not installed, so after a torch upgrade this op falls back until it is reinstalled.
"""

import sys
from pathlib import Path

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension

sys.path.insert(0, str(Path(__file__).absolute().parent))

from squared_relu import SquaredReluBuilder

setup(
    name="squared-relu",
    version="1.0",
    py_modules=["squared_relu"],
    ext_modules=[SquaredReluBuilder().builder()],
    cmdclass={"build_ext": BuildExtension},
    entry_points={"opforge.builders": ["squared_relu = squared_relu:SquaredReluBuilder"]},
)
