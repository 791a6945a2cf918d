"""The Python side of csrc/host/call_shim.cpp, which repeats a call that has been checked without ctypes."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ... import torch_private
from ..errors import BuildError
from ..tensor_reader import address_of, call_shim_unit, host_table, python_function
from ..toolchains.host import open_library
from .arguments import is_number
from .prototypes import Prototype

_METH_FASTCALL_WITH_KEYWORDS = 0x82
_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter, type(None), int, float, bool})
_PYTHON_FUNCTIONS = """
    PyObject_Vectorcall PyTuple_GetItem PyObject_Size PyBytes_AsString PyUnicode_CompareWithASCIIString
    PyFloat_AsDouble PyLong_AsLongLong PyLong_AsUnsignedLongLong
    PyFloat_FromDouble PyLong_FromLongLong PyLong_FromUnsignedLongLong PyBool_FromLong
    PyList_New Py_IncRef PyErr_Occurred PyErr_Clear PyEval_SaveThread PyEval_RestoreThread
"""
_PYTHON_OBJECTS = (True, int, tuple, list, "requires_grad", torch.is_grad_enabled, torch_private.increment_versions)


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
    """The library keeps its address."""


@functools.cache
def load_shim() -> _Shim | None:
    """None where there is neither a compiler nor a prebuild. Every call then takes the way through ctypes."""
    if (host := host_table()) is None:
        return None
    try:
        library = call_shim_unit().load(lambda binary: open_library(binary, ctypes.PyDLL))
    except BuildError:
        return None
    words = (*map(python_function, _PYTHON_FUNCTIONS.split()), *map(id, _PYTHON_OBJECTS))
    table = (ctypes.c_void_p * len(words))(*words)
    library.set_up(host, table)

    def define(name: str) -> _MethodDefinition:
        return _MethodDefinition(name.encode(), address_of(library[name]), _METH_FASTCALL_WITH_KEYWORDS)

    shim = _Shim(define("key_of"), define("call_kernel"), table)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(shim))  # functions point into it for as long as Python runs
    return shim


def _bound(definition: _MethodDefinition, owner: object) -> Callable[..., Any]:
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    function: Callable[..., Any] = kind(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.byref(definition), owner, None)
    return function


class Shortcut:
    """`call` takes the arguments of `checked`, and hands it every call for which it has no plan."""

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
        """Takes the fields of the shim's `Plan`."""
        # Other types may die and leave their address, which is in the key, to another.
        is_plain = _PLAIN_TYPES.issuperset(map(type, arguments))
        result = prototype.result
        if not (is_plain and (trampoline or any(launching)) and (is_number(result) or result.code == "v")):
            return
        if (key := self._key_of(*arguments)) is not None:
            types = (
                struct.pack("cB", each.code.encode(), 0 if each.is_pointer else each.size)
                for each in (result, *prototype.parameters)
            )
            self._plans[key] = struct.pack("6Q", function, trampoline or 0, *launching) + b"".join(types)
