"""Prebuilds the kernels: `TORCH_CUDA_ARCH_LIST="8.0;9.0" pip wheel --no-build-isolation --no-deps .`"""

import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).absolute().parent))

from rms_norm.builders import RMSNormBuilder

setup(
    ext_modules=[RMSNormBuilder().builder()],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},  # the kernels serve every version of Python
)
