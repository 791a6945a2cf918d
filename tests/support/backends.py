"""The backends that the shared tests run on."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

ALL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@dataclass(frozen=True)
class Backend:
    id: str
    name: str
    """As `optimizer.backends` reports it."""
    device: str
    dtypes: tuple = ALL_DTYPES

    @contextlib.contextmanager
    def active(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OPFORGE_FALLBACK", "always" if self.name == "foreach" else "never")
            yield

    def require(self, *dtypes):
        if not set(dtypes) <= set(self.dtypes):
            pytest.skip(f"{self.id} has no such dtype")

    def assert_ran(self, optimizer):
        assert optimizer.backends == {self.name}


BACKENDS = [Backend("cpu", "cpu", "cpu"), Backend("foreach", "foreach", "cpu")]
if torch.cuda.is_available():
    BACKENDS += [Backend("cuda", "cuda", "cuda"), Backend("gpu_foreach", "foreach", "cuda")]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
