"""A stop is a module whose weights come to the GPU together. This file lends it their copies while it runs."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from ..accelerator import pinned
from ..accelerator.bus import Bus, Transfer
from ..accelerator.writes import uncounted_data


class Loan(NamedTuple):
    """For the length of a call, `param` has the memory of a copy on the GPU."""

    param: Tensor
    home: Tensor
    transfer: Transfer


def travellers_of(params: Iterable[Tensor]) -> list[Tensor]:
    """The parameters that are in pinned memory now. The user may replace, convert or move them at any time.

    One that step_in_backward has taken has another class until step(), and is left where it is.
    """
    return [param for param in params if type(param) is nn.Parameter and pinned.holds(param)]


class Stop:
    def __init__(self, module: nn.Module, is_a_block: bool, bus: Bus) -> None:
        self._module, self.is_a_block, self._bus = weakref.ref(module), is_a_block, bus
        # A lookup reads only its rows, and reads them once, so it does best to read pinned memory.
        self._is_a_lookup = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        self._copies: dict[int, Transfer] = {}
        self.after: Stop | None = None
        """The stop that came next in the last forward pass."""
        self.before: Stop | None = None
        self.is_read_in_backward = True
        """Whether the last backward pass needed its weights."""
        self.is_lent = False

    def params(self, part: nn.Module | None = None) -> list[Tensor]:
        module = self._module() if part is None else part
        return [] if module is None else travellers_of(module.parameters(recurse=self.is_a_block))

    def weights(self, part: nn.Module | None = None) -> list[Tensor]:
        """The parameters that a call needs on the GPU."""
        return [] if self._is_a_lookup else self.params(part)

    def fetch(self) -> None:
        for param in self.weights():
            self.transfer_of(param)

    def transfer_of(self, param: Tensor) -> Transfer:
        if (known := self._copies.get(id(param))) is None or not known.is_of(param):
            known = self._copies[id(param)] = self._bus.weights[id(param)] = self._bus.fetch(param)
        return known

    def drop_copies(self) -> None:
        """Whoever still has a view of a copy keeps its memory, so none is ever reused too soon."""
        self._copies = {}

    def lend(self, part: nn.Module, loans: list[Loan]) -> None:
        """Gives the parameters of the module, or of a part of it, their copies. A loan is listed before it is made."""
        for param in self.weights(part):
            transfer = self.transfer_of(param)
            loans.append(Loan(param, uncounted_data(param), transfer))
            param.data = transfer.wait()

    def take_back(self, loans: list[Loan]) -> None:
        """Gives the parameters their own memory again, with whatever the call has written to them."""
        for param, home, transfer in loans:
            now = uncounted_data(param)
            if (now.shape, now.dtype, now.device) != (home.shape, home.dtype, home.device):
                continue  # The call has assigned other data, with which the parameter stays on the GPU.
            param.data = home
            if now.data_ptr() not in (home.data_ptr(), transfer.copy.data_ptr()) or not transfer.is_of(param):
                home.copy_(now)
                self._copies.pop(id(param), None)
