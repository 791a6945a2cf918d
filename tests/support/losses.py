"""What the tests of the head's loss share."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opforge.integrations.logit_forms import Product
from opforge.ops.nn import kernels
from support.backends import BACKENDS

LOSS_BACKENDS = [each for each in BACKENDS if each.name != "mps"]


@pytest.fixture(params=LOSS_BACKENDS, ids=lambda backend: backend.id)
def device(request):
    """A device, on which the loss is known to run natively or as the fallback, as the backend's name says."""
    backend = request.param
    with backend.active(), pytest.MonkeyPatch.context() as patch:
        if backend.is_stand_in:  # Its block is no whole number of warps, and caches only part of most rows.
            patch.setattr(kernels, "_block_for", lambda _, row_bytes: (48, min(row_bytes, 96)))
        kernels.loaded.cache_clear()
        yield backend.device
        assert kernels.loaded().backend(backend.device) == backend.name.replace("foreach", "fallback")
    kernels.loaded.cache_clear()


@contextlib.contextmanager
def kernel_calls():
    """Records each launch of the kernel that stands between the products."""
    with mock.patch.object(kernels, "logits_to_gradient", wraps=kernels.logits_to_gradient) as spy:
        yield spy


@contextlib.contextmanager
def without_logits():
    """Fails if deferred logits, or a gradient of them, are computed inside it. No dispatch mode would see that."""
    with (
        mock.patch.object(Product, "logits", side_effect=AssertionError),
        mock.patch.object(Product, "gradients", side_effect=AssertionError),
    ):
        yield


class LargestTensor(TorchDispatchMode):
    """Finds the most elements that any operator's result has in memory."""

    elements = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        real = (each for each in tree_leaves(result) if type(each) is torch.Tensor and not each.is_meta)
        self.elements = max([self.elements, *(each.numel() for each in real)])
        return result


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())
