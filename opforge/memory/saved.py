"""What autograd keeps for backward, in place of a weight's copy or a parked activation."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from ..accelerator import pinned
from ..accelerator.bus import Bus, Transfer
from ..accelerator.room import Need
from ..ops.tensors.memory import is_dense
from .stops import Loan, Stop

_PAGE_BYTES = 32 << 20
"""Activations are parked in pages of one size, so that sequences of any length reuse the same pinned memory."""
_BLOCKS_TO_LEAVE = 2
"""An activation keeps its memory on the GPU while this many blocks run, which gives its copy time."""
_OVERWRITTEN = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: a {} tensor "
    "of shape {} was written to between the forward and the backward pass."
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

    def refusal(self) -> RuntimeError:
        return RuntimeError(_OVERWRITTEN.format(self.dtype, tuple(self.shape)))


class SavedWeight:
    """A view of a weight, which backward gets on a fresh copy. It keeps no memory of the GPU alive."""

    def __init__(self, view: Tensor, loan: Loan, stop: Stop, reach: Callable[[Stop], None]) -> None:
        self._geometry, self._param, self._stop, self._reach = Geometry.of(view), loan.param, stop, reach
        self._version, self._storage = torch_private.version_of(loan.param), loan.home.untyped_storage()
        self._address = loan.home.data_ptr()

    def unpack(self) -> Tensor:
        param = self._param
        if torch_private.version_of(param) != self._version:
            raise self._geometry.refusal()
        if param.data_ptr() != self._address or torch_private.current_backward() < 0:
            return self._geometry.on(self._storage, self._address - self._storage.data_ptr())
        self._reach(self._stop)
        return self._geometry.on(self._stop.transfer_of(param).wait().untyped_storage())


class SavedTensor:
    """Any other tensor. With hooks on saved tensors torch no longer checks for writes, so this class does."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self._version = torch_private.version_of(tensor)
        self.parked: _Parked | None = None

    @property
    def was_written(self) -> bool:
        return self.tensor is not None and torch_private.version_of(self.tensor) != self._version

    def unpack(self) -> Tensor:
        if self.parked is not None:
            self.parked.fetch_earlier()
        if self.tensor is None:
            assert self.parked is not None
            return self.parked.take()
        if self.was_written:
            raise RuntimeError(_OVERWRITTEN.format(self.tensor.dtype, tuple(self.tensor.shape)))
        return self.tensor


class _Parked:
    """An activation's bytes in pinned pages."""

    def __init__(
        self, tensor: Tensor, pages: list[Tensor], bus: Bus, earlier: list["weakref.ref[SavedTensor]"]
    ) -> None:
        self._geometry, self._size = Geometry.of(tensor)._replace(offset=0), tensor.nbytes
        self._pages, self._bus, self._earlier = pages, bus, earlier
        pieces = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).split(_PAGE_BYTES)
        self.sending = [bus.send(piece, page[: len(piece)]) for piece, page in zip(pieces, pages, strict=True)]
        self._fetching: list[Transfer] = []

    def fetch(self) -> None:
        if not self._fetching:
            pieces = torch.empty(self._size, dtype=torch.uint8, device=self._bus.device).split(_PAGE_BYTES)
            pairs = zip(pieces, self._pages, strict=True)
            self._fetching = [self._bus.fetch_into(piece, page[: len(piece)]) for piece, page in pairs]

    def take(self) -> Tensor:
        self.fetch()
        pieces, self._fetching = [each.wait() for each in self._fetching], []
        return self._geometry.on(pieces[0].untyped_storage())

    def fetch_earlier(self) -> None:
        """Backward will next ask for the inputs of the block before this one."""
        for saved in (each for alive in self._earlier if (each := alive()) is not None):
            if saved.tensor is None and saved.parked is not None:
                saved.parked.fetch()


class Parking:
    """Sends the inputs that a checkpoint has saved for a block to pinned memory."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._free_pages: list[Tensor] = []
        self._page_count = 0
        self._recent: list[weakref.ref[SavedTensor]] = []
        """What has been saved since the last block."""
        self._leaving: deque[list[weakref.ref[SavedTensor]]] = deque()
        self._last_inputs: list[weakref.ref[Tensor]] = []
        self._last_addresses: set[int] = set()

    def note(self, saved: SavedTensor) -> None:
        self._recent.append(weakref.ref(saved))

    def before_block(self, arguments: Sequence[Any]) -> None:
        inputs = [each for each in arguments if type(each) is Tensor and each.layout == torch.strided]
        # An input that every block gets, such as a mask, stays on the GPU whatever we do.
        shared = {id(alive()) for alive in self._last_inputs}
        own = {each.data_ptr() for each in inputs if id(each) not in shared and self._is_worth_parking(each)}
        # A reentrant checkpoint saves a block's inputs only after the block has run.
        own, self._last_addresses = own | self._last_addresses, own
        earlier, leaving = self._leaving[-1] if self._leaving else [], []
        for saved in (each for alive in self._recent if (each := alive()) is not None):
            if type(saved.tensor) is Tensor and self._is_worth_parking(saved.tensor) and saved.tensor.data_ptr() in own:
                saved.parked = _Parked(saved.tensor, self._pages_for(saved), self._bus, earlier)
                leaving.append(weakref.ref(saved))
        self._recent, self._last_inputs = [], list(map(weakref.ref, inputs))
        if leaving:
            self._leaving.append(leaving)
        if len(self._leaving) > _BLOCKS_TO_LEAVE:
            self._release(self._leaving.popleft())

    def after_forward(self) -> None:
        """The last blocks' inputs stay on the GPU, since backward needs them first."""
        for leaving in self._leaving:
            self._release(leaving, keeps_memory=True)
        self._recent, self._leaving, self._last_inputs, self._last_addresses = [], deque(), [], set()

    @staticmethod
    def _release(leaving: list["weakref.ref[SavedTensor]"], keeps_memory: bool = False) -> None:
        for saved in (each for alive in leaving if (each := alive()) is not None):
            assert saved.parked is not None
            saved.parked.sending = []
            if not (keeps_memory or saved.was_written):
                saved.tensor = None

    def _is_worth_parking(self, tensor: Tensor) -> bool:
        is_plain = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
        return (
            is_plain
            and tensor.device == self._bus.device
            and tensor.nbytes >= pinned.SMALLEST_BYTES
            and is_dense(tensor)
        )

    def _pages_for(self, saved: SavedTensor) -> list[Tensor]:
        assert saved.tensor is not None
        count = -(-saved.tensor.nbytes // _PAGE_BYTES)
        if (lacking := count - len(self._free_pages)) > 0:
            layout = torch.empty(_PAGE_BYTES, dtype=torch.uint8, device="meta")
            with Need(
                "activations=True", (self._page_count + lacking) * _PAGE_BYTES, lacking * _PAGE_BYTES
            ).being_met():
                self._free_pages += [pinned.empty_like(layout, self._bus.device) for _ in range(lacking)]
            self._page_count += lacking
        pages = [self._free_pages.pop() for _ in range(count)]
        weakref.finalize(saved, self._free_pages.extend, pages).atexit = False
        return pages
