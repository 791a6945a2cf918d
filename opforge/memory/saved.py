"""What autograd keeps for backward, while it runs through an offloaded model."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from .stops import Loan, Stop


def _refusal(dtype: torch.dtype, shape: torch.Size) -> RuntimeError:
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: a {dtype} "
        f"tensor of shape {tuple(shape)} was written to between the forward and the backward pass."
    )


class Geometry(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def on(self, storage: torch.UntypedStorage, shift: int = 0) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset + shift // self.dtype.itemsize, self.shape, self.strides)


class SavedWeight:
    """A view of a weight, which backward gets on a fresh copy. It keeps no memory of the GPU alive."""

    def __init__(self, view: Tensor, loan: Loan, stop: Stop, reach: Callable[[Stop], None]) -> None:
        self._geometry, self._param, self._stop, self._reach = Geometry.of(view), loan.param, stop, reach
        self._version, self._storage = torch_private.version_of(loan.param), loan.home.untyped_storage()
        self._address = loan.home.data_ptr()

    def unpack(self) -> Tensor:
        param = self._param
        if torch_private.version_of(param) != self._version:
            raise _refusal(self._geometry.dtype, self._geometry.shape)
        if param.data_ptr() != self._address or torch_private.current_backward() < 0:
            return self._geometry.on(self._storage, self._address - self._storage.data_ptr())
        self._reach(self._stop)
        return self._geometry.on(self._stop.transfer_of(param).wait().untyped_storage())


class SavedTensor:
    """Any other tensor. With hooks on saved tensors torch no longer checks for writes, so this class does."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self._version = torch_private.version_of(tensor)

    @property
    def was_written(self) -> bool:
        return self.tensor is not None and torch_private.version_of(self.tensor) != self._version

    def unpack(self) -> Tensor:
        assert self.tensor is not None
        if self.was_written:
            raise _refusal(self.tensor.dtype, self.tensor.shape)
        return self.tensor
