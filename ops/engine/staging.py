"""Lets one step work on copies of pinned tensors, which the copy engines bring to the GPU and take back.

A kernel that reached them over the bus would hold multiprocessors that backward needs, and would cross the bus again
for each of its passes.
"""

from torch import Tensor

from ... import torch_private
from ...accelerator import bus, pinned
from ..drivers.operands import Operands
from ..tensors.memory import is_dense


class Staging:
    def __init__(self, weights: dict[int, bus.Transfer]) -> None:
        """`weights` are copies that the model has fetched, by the parameter's id."""
        self._weights = weights
        self._fetching: list[tuple[bus.Transfer, Tensor]] = []
        self._sending: list[bus.Transfer] = []

    def take(self, operands: Operands) -> None:
        """Begins to fetch the operands' pinned tensors, and puts the copies in their place."""
        known = self._weights.pop(id(operands.param), None)
        # A copy that anyone else can still read, as deferred logits do, must keep its values.
        if known is None or not known.is_of(operands.param) or torch_private.alias_count(known.copy.untyped_storage()):
            known = None
        operands.param = self._copy_of(operands.param, known)
        operands.state = {key: self._copy_of(each, None) for key, each in operands.state.items()}

    def _copy_of(self, tensor: Tensor, known: bus.Transfer | None) -> Tensor:
        if not pinned.holds(tensor) or not is_dense(tensor):
            return tensor
        transfer = known or _bus_of(tensor).fetch(tensor)
        self._fetching.append((transfer, tensor))
        return transfer.copy

    def await_copies(self) -> None:
        for transfer, _ in self._fetching:
            transfer.wait()

    def send_back(self) -> None:
        fetched, self._fetching = self._fetching, []
        self._sending += [_bus_of(home).send(transfer.copy, home) for transfer, home in fetched]

    def await_return(self) -> None:
        """Makes the current stream wait until the pinned tensors have their new values."""
        for transfer in self._sending:
            transfer.wait()
        self._sending = []


def fetched_weight(param: Tensor) -> bus.Transfer | None:
    """The copy of an offloaded weight that the running backward pass has, if it has one."""
    return _bus_of(param).weights.get(id(param)) if pinned.holds(param) else None


def _bus_of(tensor: Tensor) -> bus.Bus:
    own = bus.bus_of(tensor.device)
    assert own is not None
    return own
