"""Copies between pinned tensors and a GPU's memory, on the copy engines and beside its work."""

import functools
import os
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from .. import torch_private
from . import pinned
from .streams import current_stream
from .writes import stamp_of


class Transfer:
    """One copy. It begins after the work that the current stream had when it was made."""

    def __init__(self, copy: Tensor, source: Tensor, make_wait: Callable[[], object]) -> None:
        self.copy = copy
        """The tensor in the GPU's memory. Until `wait`, only the bus may use it."""
        self._source = stamp_of(source)
        self._make_wait = make_wait
        # The stream must wait before the copy's memory can be given out again. With record_stream() instead, the host
        # would run ahead and allocate a copy of every block.
        self._unawaited = weakref.finalize(self, _await_in, os.getpid(), make_wait, copy)
        self._unawaited.atexit = False

    def wait(self) -> Tensor:
        """Makes the current stream wait for the copy. The host does not wait."""
        if self._unawaited.alive:
            self._make_wait()
            self._unawaited.detach()
        return self.copy

    def is_of(self, source: Tensor) -> bool:
        """Whether the tensor is the one that was copied, with no sign of a write since."""
        return self._source == stamp_of(source)


def _await_in(process: int, make_wait: Callable[[], object], kept: Tensor) -> None:
    if process == os.getpid():  # A forked worker cannot use CUDA.
        make_wait()


class Bus:
    """Each direction has a stream, so that both run at once. Copies in one direction run in order."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.weights: weakref.WeakValueDictionary[int, Transfer] = weakref.WeakValueDictionary()
        """The copies of weights that a model has fetched for the pass that is running, by the parameter's id."""

    def fetch(self, home: Tensor) -> Transfer:
        """Begins to copy a dense pinned tensor into new memory on the GPU."""
        with torch_private.unobserved():
            return self.fetch_into(torch.empty_like(home, requires_grad=False), home)

    def fetch_into(self, copy: Tensor, home: Tensor) -> Transfer:
        with torch_private.unobserved():
            return Transfer(copy, home, self.start(copy, pinned.host_view(home), is_upload=True))

    def send(self, copy: Tensor, home: Tensor) -> Transfer:
        """Begins to copy a tensor into a pinned one with the same strides."""
        with torch_private.unobserved():
            held = copy.detach()
            return Transfer(held, copy, self.start(pinned.host_view(home), held, is_upload=False))

    def start(self, target: Tensor, source: Tensor, is_upload: bool) -> Callable[[], object]:
        """Returns a function that makes this stream wait for the copy, and also the one that is current by then."""
        lane, own = self._lanes[is_upload], current_stream(self.device.index)
        lane.wait_stream(own)
        with torch.cuda.stream(lane):
            target.copy_(source, non_blocking=True)
        return functools.partial(_wait_for, lane.record_event(), own)

    @functools.cached_property
    def _lanes(self) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
        return torch.cuda.Stream(self.device), torch.cuda.Stream(self.device)


def _wait_for(event: torch.cuda.Event, own: torch.cuda.Stream) -> None:
    own.wait_event(event)
    if (current := current_stream(own.device_index)) != own:
        current.wait_event(event)


@functools.cache
def bus_of(device: torch.device) -> Bus | None:
    """The bus to a device, or None if it has no memory of its own that we can stream through."""
    return Bus(device) if device.type == "cuda" and torch.version.hip is None else None
