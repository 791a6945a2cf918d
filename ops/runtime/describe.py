"""Reads the address and layout of many tensors, which each step compares with its launch plan."""

import ctypes
import functools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import compress, repeat
from operator import attrgetter, is_, is_not, itemgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ...op_builder import BuildError
from ...op_builder.tensor_reader import NO_MEMORY, host_table, tensor_reader_unit
from ...op_builder.toolchains.host import open_library
from .operands import span
from .snapshot import Snapshot, snapshot_of

Description = tuple["array[int]", "array[int]"]
"""Addresses, and digests of all else that a step's checks depend on: dtype, device, shape and strides, whether the
storage is large enough, and whether the memory means what it says. Both are 0 for None."""
Seal = int | Snapshot

_SHAPE, _DTYPE, _DEVICE = map(attrgetter, ("shape", "dtype", "device"))
_LAYOUTS_KEPT = 4096
_NO_SEAL = 2
"""The compiled reader's seals are odd."""

UNDESCRIBABLE = (KeyError, RuntimeError, TypeError, ValueError, BufferError)
"""What a reader raises for missing state, a sparse tensor, or anything else without plain memory."""


def flatten(tensors: list[Any], states: list[Any], names: list[str]) -> list[Any]:
    """The tensors, and then every state's entry under each name in turn."""
    everything = list(tensors)
    for name in names:
        everything += map(itemgetter(name), states)
    return everything


def _layouts(tensors: list[Tensor]) -> list[int]:
    """Fact by fact and not tensor by tensor, so that the loops run in C."""
    shapes, strides = map(_SHAPE, tensors), map(Tensor.stride, tensors)
    held = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
    flags = map(Tensor.is_neg, tensors), map(Tensor.is_conj, tensors)
    kinds = map(type, tensors), map(_DTYPE, tensors), map(_DEVICE, tensors)
    return list(map(_layout, *kinds, shapes, strides, map(Tensor.storage_offset, tensors), held, *flags))


@functools.lru_cache(maxsize=_LAYOUTS_KEPT)
def _layout(
    kind: type[Tensor],
    dtype: torch.dtype,
    device: torch.device,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    held: int,
    *flags: bool,
) -> int:
    lacks_memory = 0 not in shape and (offset + span(shape, strides)) * dtype.itemsize > held
    is_plain = kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return hash((dtype, device, shape, strides, lacks_memory, is_plain, flags)) | 1


def _with_gaps(tensors: list[Any], values: Iterator[int]) -> list[int]:
    return [0 if tensor is None else next(values) for tensor in tensors]


class Reader:
    """`describe` and `confirm` take what `flatten` does."""

    def describe(self, tensors: list[Any], states: list[Any], names: list[str]) -> Description:
        everything = flatten(tensors, states, names)
        present = list(compress(everything, map(is_not, everything, repeat(None))))
        addresses, layouts = list(map(Tensor.data_ptr, present)), _layouts(present)
        if 0 in addresses:
            layouts = [layout if address else ~layout | 1 for address, layout in zip(addresses, layouts, strict=True)]
            addresses = [address or NO_MEMORY for address in addresses]
        if len(present) < len(everything):
            addresses, layouts = (_with_gaps(everything, iter(each)) for each in (addresses, layouts))
        return array("Q", addresses), array("q", layouts)

    def confirm(self, tensors: list[Any], states: list[Any], names: list[str], known: Description, seal: Seal) -> Seal:
        """0 unless `known` describes them. Any other result may be the next call's `seal`, which makes that quicker."""
        everything = flatten(tensors, states, names)
        if isinstance(seal, Snapshot) and seal.shows(everything):
            return seal
        return (snapshot_of(everything) or _NO_SEAL) if self.describe(everything, [], []) == known else 0

    def grads_and_states(self, params: list[Tensor], state: Mapping[Tensor, Any]) -> tuple[list[Any], list[Any]]:
        """Each parameter's, or None."""
        # A tensor's hash is Python code, so look-ups are avoided where the state is in the parameters' order.
        in_order = len(state) == len(params) and all(map(is_, state, params))
        return [param.grad for param in params], list(state.values() if in_order else map(state.get, params))

    def count_changes(self, params: list[Tensor], grads: list[Any]) -> None:
        """Tells autograd that the parameters that have gradients, all of which have been described, will change."""
        torch.autograd.graph.increment_version(list(compress(params, map(is_not, grads, repeat(None)))))


class _CompiledReader(Reader):
    def __init__(self, host: Any) -> None:
        library = tensor_reader_unit().load(lambda binary: open_library(binary, ctypes.PyDLL))

        def bound(name: str, objects: int, pointers: int = 0, result: Any = None) -> Callable[..., Any]:
            types: list[Any] = [ctypes.c_void_p, *[ctypes.py_object] * objects, *[ctypes.c_void_p] * pointers]
            return functools.partial(ctypes.PYFUNCTYPE(result, *types)((name, library)), host)

        self._describe, self._seal = bound("describe", 3, 3, ctypes.c_int), bound("seal", 3, 0, ctypes.c_uint64)
        self._find_grads, self._find_in_order = bound("find_grads", 3), bound("find_in_order", 3)
        self._count_changes = bound("count_changes", 2)

    def describe(self, tensors: list[Any], states: list[Any], names: list[str], seal: Any = None) -> Description:
        total = len(tensors) * (1 + len(names))
        addresses, layouts = array("Q", (0,)) * total, array("q", (0,)) * total
        if self._describe(tensors, states, names, addresses.buffer_info()[0], layouts.buffer_info()[0], seal):
            raise TypeError("expected tensors")
        return addresses, layouts

    def confirm(self, tensors: list[Any], states: list[Any], names: list[str], known: Description, seal: Seal) -> Seal:
        if seal and seal != _NO_SEAL and self._seal(tensors, states, names) == seal:
            return seal
        new = ctypes.c_uint64(_NO_SEAL)
        return new.value if self.describe(tensors, states, names, ctypes.byref(new)) == known else 0

    def grads_and_states(self, params: list[Tensor], state: Mapping[Tensor, Any]) -> tuple[list[Any], list[Any]]:
        grads: list[Any] = []
        states: list[Any] = []
        self._find_grads(params, "grad", grads)
        if type(state) in (dict, defaultdict):  # another class may find its entries in its own way
            self._find_in_order(state, params, states)
        if len(states) < len(params):
            states += map(state.get, params[len(states) :])
        return grads, states

    def count_changes(self, params: list[Tensor], grads: list[Any]) -> None:
        self._count_changes(params, grads)


IN_PYTHON = Reader()


@functools.cache
def reader() -> Reader:
    """The compiled reader where there is a compiler or a prebuild. Python makes the same checks, more slowly."""
    try:
        return IN_PYTHON if (host := host_table()) is None else _CompiledReader(host)
    except (BuildError, ValueError, AttributeError):
        return IN_PYTHON
