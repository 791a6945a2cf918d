"""Tells that tensors are as they were from the bytes of torch's records, several times sooner than asking torch.

It is to the reader in Python what the seal of csrc/host/tensor_reader.cpp is to the compiled one.
"""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ... import torch_private


class _Windows(NamedTuple):
    """Onto the same words of many records, and what they showed. They may be read only while those records live."""

    windows: list[Any]
    contents: bytes

    def are_unchanged(self) -> bool:
        return b"".join(self.windows) == self.contents


def _windows(records: Sequence[int], first_word: int, last_word: int) -> _Windows:
    window = ctypes.c_uint64 * (last_word + 1 - first_word)
    windows = [window.from_address(record + 8 * first_word) for record in records]
    return _Windows(windows, b"".join(windows))


class Snapshot(NamedTuple):
    impl_addresses: list[int]
    impls: _Windows
    storages: _Windows

    def shows(self, tensors: list[Any]) -> bool:
        # Each test proves that the records which the next one reads are still alive.
        are_the_same = list(map(torch_private.impl_address, tensors)) == self.impl_addresses
        return are_the_same and self.impls.are_unchanged() and self.storages.are_unchanged()


@functools.cache
def _places() -> tuple[torch_private.TensorPlaces | None, int]:
    places = torch_private.tensor_places()
    return places, 0 if places is None else torch_private.most_dims_in_record(places)


def snapshot_of(tensors: list[Tensor]) -> Snapshot | None:
    """Of tensors that have storages. None if one could miss a change."""
    places, most_dims = _places()
    if places is None or max(map(Tensor.dim, tensors), default=0) > most_dims:
        return None
    addresses = list(map(torch_private.impl_address, tensors))
    impls = _windows(addresses, places.storage_word, places.keys_word)
    storages = array("Q", impls.contents)[:: places.keys_word + 1 - places.storage_word]
    return Snapshot(addresses, impls, _windows(storages, places.data_word, places.bytes_word + 1))  # flags follow
