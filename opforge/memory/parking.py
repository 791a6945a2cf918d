"""`activations=True`: the inputs that a checkpoint saves for a block wait in pinned memory."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..accelerator import pinned
from ..accelerator.bus import Bus, Transfer
from ..accelerator.room import Need
from ..ops.tensors.memory import span
from .saved import Geometry, SavedTensor

PAGE_BYTES = 32 << 20
"""Activations are parked in pages of one size, so that sequences of any length reuse the same pinned memory."""
BLOCKS_TO_LEAVE = 2
"""An activation keeps its memory on the GPU while this many blocks run, which gives its copy time."""
_ALIGNMENT = 256
"""A tensor comes back as far from a multiple of this as it was, since torch chooses its kernels by alignment."""

Group = list["weakref.ref[SavedActivation]"]
"""The parked inputs of one block. Autograd owns them, and drops them with its graph."""


def _living(group: Iterable["weakref.ref[SavedActivation]"]) -> Iterator["SavedActivation"]:
    return (each for alive in group if (each := alive()) is not None)


class Pages:
    def __init__(self, bus: Bus) -> None:
        self.bus, self._count = bus, 0
        self._free: list[Tensor] = []

    def lend(self, size: int, borrower: object) -> list[Tensor]:
        """Pages for this many bytes, which return when the borrower dies."""
        count = -(-size // PAGE_BYTES)
        if (lacking := count - len(self._free)) > 0:
            layout = torch.empty(PAGE_BYTES, dtype=torch.uint8, device="meta")
            with Need("activations=True", (self._count + lacking) * PAGE_BYTES, lacking * PAGE_BYTES).being_met():
                self._free += [pinned.empty_like(layout, self.bus.device) for _ in range(lacking)]
            self._count += lacking
        pages = [self._free.pop() for _ in range(count)]
        weakref.finalize(borrower, self._free.extend, pages).atexit = False
        return pages


class SavedActivation(SavedTensor):
    """A saved tensor that may be parked."""

    _earlier: Sequence["weakref.ref[SavedActivation]"] = ()
    _fetching: Sequence[Transfer] = ()

    def park(self, pages: Pages, earlier: Group) -> None:
        """Begins to send all the bytes from the tensor's first to its last, so that its strides can stay."""
        tensor = self.tensor
        assert tensor is not None
        lead = int(tensor.storage_offset()) % (_ALIGNMENT // tensor.itemsize)
        whole = tensor.as_strided((lead + span(tensor.shape, tensor.stride()),), (1,), tensor.storage_offset() - lead)
        self._geometry, self._size = Geometry.of(tensor)._replace(offset=lead), whole.nbytes
        self._bus, self._pages, self._earlier = pages.bus, pages.lend(self._size, self), earlier
        self._sending = [self._bus.send(*pair) for pair in self._with_pages(whole.view(torch.uint8))]

    def release(self, keeps_memory: bool) -> None:
        self._sending = []
        if not (keeps_memory or self.was_written):
            self.tensor = None

    def fetch(self) -> None:
        if self.tensor is None and not self._fetching:
            room = torch.empty(self._size, dtype=torch.uint8, device=self._bus.device)
            self._fetching = [self._bus.fetch_into(*pair) for pair in self._with_pages(room)]

    def unpack(self) -> Tensor:
        self.fetch()
        for each in _living(self._earlier):  # Backward will next ask for the inputs of the block before this one.
            each.fetch()
        if self.tensor is not None:
            return super().unpack()
        pieces, self._fetching = [each.wait() for each in self._fetching], ()
        return self._geometry.on(pieces[0].untyped_storage())

    def _with_pages(self, raw: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [(piece, page[: len(piece)]) for piece, page in zip(raw.split(PAGE_BYTES), self._pages, strict=True)]


class Parking:
    """A checkpoint saves a block's inputs before the block is called, inside the call, or after it."""

    def __init__(self, bus: Bus) -> None:
        self._pages = Pages(bus)
        self._recent: Group = []
        """What has been saved since the last block began, and is none of its inputs."""
        self._leaving: deque[Group] = deque()
        self._inputs: list[weakref.ref[Tensor]] = []
        self._addresses: set[int] = set()
        """The addresses of those inputs of the last block that are yet to be parked."""

    def save(self, tensor: Tensor) -> SavedTensor:
        if not self._is_worth_parking(tensor):
            return SavedTensor(tensor)
        with torch_private.unobserved():
            self._consider(saved := SavedActivation(tensor))
        return saved

    def before_block(self, arguments: Iterable[Any]) -> None:
        inputs = list(filter(self._is_worth_parking, arguments))
        # An input that every block gets, such as a mask, stays on the GPU whatever we do.
        shared = {id(alive()) for alive in self._inputs}
        self._addresses = {each.data_ptr() for each in inputs if id(each) not in shared}
        self._inputs = list(map(weakref.ref, inputs))
        self._leaving.append([])
        for saved in list(_living(self._recent)):
            self._consider(saved)
        self._recent = []
        if len(self._leaving) > BLOCKS_TO_LEAVE:
            for saved in _living(self._leaving.popleft()):
                saved.release(keeps_memory=False)

    def after_forward(self) -> None:
        """The last blocks' inputs stay on the GPU, since backward needs them first."""
        for saved in (each for group in self._leaving for each in _living(group)):
            saved.release(keeps_memory=True)
        self._recent, self._leaving, self._inputs, self._addresses = [], deque(), [], set()

    def _consider(self, saved: SavedActivation) -> None:
        assert saved.tensor is not None
        if (address := saved.tensor.data_ptr()) in self._addresses:
            self._addresses.remove(address)
            saved.park(self._pages, self._leaving[-2] if len(self._leaving) > 1 else [])
            self._leaving[-1].append(weakref.ref(saved))
        else:
            self._recent.append(weakref.ref(saved))

    def _is_worth_parking(self, value: Any) -> bool:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
            return False
        is_plain = value.device == self._pages.bus.device and not (value.is_conj() or value.is_neg())
        return is_plain and value.nbytes >= pinned.SMALLEST_BYTES
