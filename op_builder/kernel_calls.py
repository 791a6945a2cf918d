"""Calls header-free functions from Python, with each argument checked against the C prototype."""

import ctypes
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .sources import without_comments
from .torch_build import import_torch

_DEFINITION = re.compile(
    r'extern\s*"C"\s+((?:__launch_bounds__\s*\([^()]*\)|[\w\s*:])+?)\b(\w+)\s*\(([^()]*)\)\s*(?:noexcept\s*)?\{'
)
_IGNORED = re.compile(r"\b(const|volatile|__restrict__|__restrict|__global__|std::)\b|__launch_bounds__\s*\([^()]*\)")
_SPELLINGS: dict[tuple[Any, str], tuple[str, ...]] = {
    (ctypes.c_float, "float32"): ("float",),
    (ctypes.c_double, "float64"): ("double",),
    (ctypes.c_bool, "bool"): ("bool",),
    (ctypes.c_int8, "int8"): ("int8_t", "signed char"),
    (ctypes.c_uint8, "uint8"): ("uint8_t", "unsigned char"),
    (ctypes.c_int16, "int16"): ("int16_t", "short"),
    (ctypes.c_uint16, "uint16"): ("uint16_t", "unsigned short"),
    (ctypes.c_int32, "int32"): ("int32_t", "int"),
    (ctypes.c_uint32, "uint32"): ("uint32_t", "unsigned", "unsigned int"),
    (ctypes.c_int64, "int64"): ("int64_t", "long", "long long", "ptrdiff_t"),
    (ctypes.c_uint64, "uint64"): ("uint64_t", "unsigned long", "unsigned long long", "size_t"),
}
_SCALARS = {spelling: scalar for (scalar, _), spellings in _SPELLINGS.items() for spelling in spellings}
_DTYPES = {spelling: dtype for (_, dtype), spellings in _SPELLINGS.items() for spelling in spellings}


class Parameter(NamedTuple):
    text: str
    type: str
    is_pointer: bool
    is_written: bool


class Prototype(NamedTuple):
    name: str
    result: str
    parameters: list[Parameter]
    is_kernel: bool


def find_prototypes(source: str) -> list[Prototype]:
    prototypes = []
    for before, name, inside in _DEFINITION.findall(without_comments(source)):
        texts = [" ".join(text.split()) for text in inside.split(",") if text.strip() not in ("", "void")]
        prototypes.append(Prototype(name, _plain(before), [*map(_parameter, texts)], "__global__" in before))
    return prototypes


def _plain(text: str) -> str:
    return " ".join(_IGNORED.sub(" ", text).split())


def _parameter(text: str) -> Parameter:
    if "*" in text:
        pointee = text.rpartition("*")[0]
        return Parameter(text, _plain(pointee), True, not re.search(r"\bconst\b", pointee))
    plain = _plain(text)
    return Parameter(text, plain if plain in _SCALARS else plain.rpartition(" ")[0], False, False)


def _pack(prototype: Prototype, arguments: Sequence[Any], device_type: str) -> tuple[list[Any], Any]:
    """The arguments as C values, and the tensors' device. Marks the tensors that the call will write."""
    if len(arguments) != len(prototype.parameters):
        expected = ", ".join(parameter.text for parameter in prototype.parameters)
        raise TypeError(f"{prototype.name}({expected}) was given {len(arguments)} arguments")
    values, written, device = [], [], None
    for parameter, argument in zip(prototype.parameters, arguments, strict=True):
        label = f"`{parameter.text}` of {prototype.name}"
        if not parameter.is_pointer:
            values.append(_scalar(label, parameter.type, argument))
        elif argument is None:
            values.append(ctypes.c_void_p())
        else:
            _check_tensor(label, parameter.type, argument)
            if argument.device.type != device_type or device not in (None, argument.device):
                raise ValueError(f"{label} must be on {device or device_type}, but is on {argument.device}")
            device = argument.device
            values.append(ctypes.c_void_p(argument.data_ptr()))
            written += [argument] if parameter.is_written else []
    if written:
        import_torch().autograd.graph.increment_version(written)
    return values, device


def _check_tensor(label: str, pointee: str, argument: Any) -> None:
    torch = import_torch()
    if not isinstance(argument, torch.Tensor):
        raise TypeError(f"{label} must be a tensor or None, but got {type(argument).__name__}")
    if pointee in _DTYPES and argument.dtype != getattr(torch, _DTYPES[pointee]):
        raise TypeError(f"{label} must be a {_DTYPES[pointee]} tensor, but is {argument.dtype}")
    if argument.layout != torch.strided or not argument.is_contiguous() or argument.is_neg() or argument.is_conj():
        raise ValueError(f"{label} must be dense and contiguous. Pass `.contiguous()`.")
    if argument.numel() and not argument.data_ptr() and not argument.is_meta:
        raise ValueError(f"{label} has no memory of its own. For a DTensor, pass `.to_local()`.")


def _scalar(label: str, c_type: str, argument: Any) -> Any:
    scalar = _SCALARS.get(c_type)
    if scalar is None:
        if "&" not in c_type and isinstance(argument, (ctypes.Structure, ctypes._SimpleCData)):
            return argument
        raise TypeError(f"{label} has a type that is not known here. Take it by value, and pass a ctypes object.")
    is_real = scalar in (ctypes.c_float, ctypes.c_double)
    if not isinstance(argument, numbers.Real if is_real else numbers.Integral):
        raise TypeError(f"{label} must be {'a number' if is_real else 'an integer'}, but got {argument!r}")
    value = scalar(argument)
    if not is_real and value.value != argument:
        raise OverflowError(f"{label} cannot hold {argument}. Declare a wider type.")
    return value


class CpuFunction:
    def __init__(self, prototype: Prototype, function: Any) -> None:
        self._prototype = prototype
        self._function = function
        function.restype = ctypes.c_void_p if "*" in prototype.result else _SCALARS.get(prototype.result)

    def __call__(self, *arguments: Any) -> Any:
        result = self._prototype.result
        if self._function.restype is None and result != "void":
            raise TypeError(f"{self._prototype.name} returns `{result}`. Return void, a pointer or a plain number.")
        return self._function(*_pack(self._prototype, arguments, "cpu")[0])


class CudaKernel:
    """Runs on its tensors' device, on torch's current stream there."""

    def __init__(self, prototype: Prototype, module_on: Callable[[int], Any]) -> None:
        self._prototype = prototype
        self._module_on = module_on

    def __call__(
        self, *arguments: Any, grid: int | Sequence[int], block: int | Sequence[int], shared_bytes: int = 0
    ) -> None:
        blocks, threads = _three_sizes("grid", grid), _three_sizes("block", block)
        values, device = _pack(self._prototype, arguments, "cuda")
        if all(blocks):
            module = self._module_on(import_torch().cuda.current_device() if device is None else device.index)
            pointers = (ctypes.c_void_p * max(1, len(values)))(*map(ctypes.addressof, values))
            module.launch(self._prototype.name, blocks, threads, pointers, shared_bytes)


def _three_sizes(name: str, value: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, Sequence) else (value,)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int) and 0 <= size < 2**31 for size in sizes):
        raise ValueError(f"{name} must be one to three integers from 0 to 2**31 - 1, but got {value!r}")
    return (*sizes, 1, 1)[:3]
