"""Tells whether a parameter may have been written, also through `.data`, of which torch keeps no record.

A copy of an offloaded weight must not outlive a write to the weight, and a write to the copy must reach the weight.
So from the first `stamp_of` on, `Parameter.data` is a property that counts its uses before it does what it always did.
A function mode would slow every operation, and a checksum would read each copy twice more.
"""

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from .. import torch_private

_DATA: Any = Tensor.data
_USES: dict[int, int] = {}
"""How often `.data` has been used, for each parameter that has been stamped, by its id."""


def stamp_of(tensor: Tensor) -> tuple[int, int, int]:
    """While the stamp stays the same, so do the tensor's values, unless an earlier alias or a kernel writes them."""
    uses = 0
    if isinstance(tensor, Parameter):
        uses = _USES.setdefault(id(tensor), 0)
        if "data" not in vars(Parameter):
            Parameter.data = property(_counted_data, _DATA.__set__)  # type: ignore[assignment]
    return tensor.data_ptr(), torch_private.version_of(tensor), uses


def uncounted_data(tensor: Tensor) -> Tensor:
    data: Tensor = _DATA.__get__(tensor)
    return data


def _counted_data(param: Parameter) -> Tensor:
    if id(param) in _USES:
        _USES[id(param)] += 1
    return uncounted_data(param)
