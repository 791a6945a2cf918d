"""The two small host libraries that read tensors, and what they need of Python and torch."""

import ctypes
import functools
from typing import Any

from .sources import CSRC, inline_includes
from .toolchains.base import Unit
from .toolchains.host import HostToolchain
from .torch_build import import_torch

NO_MEMORY = 16
"""Stands for the address of an empty tensor, since 0 means that there is no tensor."""

_PYTHON_FUNCTIONS = "PyList_GetItem PyDict_GetItem PyDict_Next PyObject_GetAttr PyList_Append Py_DecRef"


def _host_unit(name: str) -> Unit:
    """A library of csrc/host, which runs on any CPU of this kind."""
    return Unit(name, inline_includes(CSRC / "host" / f"{name}.cpp"), HostToolchain(["baseline"]))


def tensor_reader_unit() -> Unit:
    return _host_unit("tensor_reader")


def call_shim_unit() -> Unit:
    return _host_unit("call_shim")


class _ExchangeApi(ctypes.Structure):
    """DLPack's DLPackExchangeAPI."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("others", ctypes.c_void_p * 4),
        ("view_tensor", ctypes.c_void_p),
        ("current_stream", ctypes.c_void_p),
    )


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def python_function(name: str) -> int:
    return address_of(ctypes.pythonapi[name])


@functools.cache
def host_table() -> "ctypes.Array[ctypes.c_void_p] | None":
    """The `Host` of csrc/host/tensors.h; None if this torch keeps its tensors in a way that is not known."""
    torch = import_torch()
    from .. import torch_private

    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    places = torch_private.tensor_places()
    if capsule is None or places is None:
        return None
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    api = _ExchangeApi.from_address(
        open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    )
    if api.major != 1 or not api.view_tensor:
        return None
    words = (
        *map(python_function, _PYTHON_FUNCTIONS.split()),
        api.view_tensor,
        *map(id, (None, torch.Tensor, torch.nn.Parameter)),
        python_function("PyType_IsSubtype"),
        api.current_stream,
        NO_MEMORY,
        object.__basicsize__ // 8 - 1,  # the type is the last field that all objects share
        *places,
    )
    return (ctypes.c_void_p * len(words))(*words)
