"""The Python side of csrc/host/call_shim.cpp, which repeats a call that has been checked without ctypes."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ... import torch_private
from ..errors import BuildError
from ..host.dlpack import exchange_api
from ..host.units import address_of, host_unit
from ..toolchains.host import open_library
from .arguments import is_number
from .prototypes import Prototype

_METH_FASTCALL_WITH_KEYWORDS = 0x82
_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter, type(None), int, float, bool})
# These two lists are in the order of the struct `Python` in csrc/host/call_shim.cpp.
_PYTHON_FUNCTIONS = """
    PyObject_Vectorcall PyObject_GetAttr PyObject_Type PyTuple_GetItem PyList_GetItem PyDict_GetItem
    PyObject_Size PyBytes_AsString PyUnicode_CompareWithASCIIString
    PyFloat_AsDouble PyLong_AsLongLong PyLong_AsUnsignedLongLong
    PyFloat_FromDouble PyLong_FromLongLong PyLong_FromUnsignedLongLong PyBool_FromLong
    PyList_New PyList_Append Py_IncRef Py_DecRef PyErr_Occurred PyErr_Clear PyEval_SaveThread PyEval_RestoreThread
"""
_PYTHON_OBJECTS = (
    *(None, True, int, tuple, list, torch.Tensor, torch.nn.Parameter),
    *("requires_grad", torch.is_grad_enabled, torch_private.increment_versions),
    *(torch.Tensor.is_neg, torch.Tensor.is_conj, torch.Tensor.storage_offset),
    *(torch.Tensor.untyped_storage, torch.UntypedStorage.nbytes),
    *(torch_private.has_function_mode, torch_private.without_torch_function),
    *(torch_private.without_torch_function.__enter__, torch_private.without_torch_function.__exit__),
)


class _MethodDefinition(ctypes.Structure):
    """Python's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


class _Shim(NamedTuple):
    key_of: _MethodDefinition
    call_kernel: _MethodDefinition
    python_table: Any
    """The library keeps the address of this table, so it must stay alive."""


@functools.cache
def load_shim() -> _Shim | None:
    """The shim, or None where there is neither a compiler nor a prebuild. Every call then goes through ctypes."""
    if (api := exchange_api()) is None:
        return None
    try:
        library = host_unit("call_shim").load(lambda binary: open_library(binary, ctypes.PyDLL))
    except BuildError:
        return None
    functions = (address_of(ctypes.pythonapi[name]) for name in _PYTHON_FUNCTIONS.split())
    words = (*functions, api.view_tensor, api.current_stream, *map(id, _PYTHON_OBJECTS))
    table = (ctypes.c_void_p * len(words))(*words)
    library.set_up(table)

    def define(name: str) -> _MethodDefinition:
        return _MethodDefinition(name.encode(), address_of(library[name]), _METH_FASTCALL_WITH_KEYWORDS)

    shim = _Shim(define("key_of"), define("call_kernel"), table)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(shim))  # Functions point into the shim for as long as Python runs.
    return shim


def _bound(definition: _MethodDefinition, owner: object) -> Callable[..., Any]:
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    function: Callable[..., Any] = kind(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.byref(definition), owner, None)
    return function


class Shortcut:
    """The shim's entry to one function. Its `call` hands to `checked` every call for which it has no plan."""

    def __init__(self, shim: _Shim, checked: Callable[..., Any]) -> None:
        self._plans: dict[int, bytes] = {}
        self._key_of = _bound(shim.key_of, None)
        self.call = _bound(shim.call_kernel, (self._plans, checked))

    def learn(
        self,
        arguments: Sequence[Any],
        prototype: Prototype,
        function: int,
        trampoline: int | None = None,
        launching: tuple[int, int, int, int] = (0, 0, 0, 0),
    ) -> None:
        """Leaves a plan for calls like this one, which passed the checks. The other arguments are the plan's fields."""
        # The key holds the types' addresses. Any other type may die, and leave its address to a new one.
        is_plain = _PLAIN_TYPES.issuperset(map(type, arguments))
        result = prototype.result
        if not (is_plain and (trampoline or any(launching)) and (is_number(result) or result.code == "v")):
            return
        if (key := self._key_of(*arguments)) is not None:
            types = (
                struct.pack("cB", each.code.encode(), (each.rank or 0) if each.takes_tensor else each.size)
                for each in (result, *prototype.parameters)
            )
            self._plans[key] = struct.pack("6Q", function, trampoline or 0, *launching) + b"".join(types)
