"""Calls header-free functions from Python, with each argument checked against the C prototype."""

import ctypes
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

from .prototypes import CType, Prototype
from .torch_build import import_torch

_NUMBERS: dict[str | None, Any] = {
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
    "bool": ctypes.c_bool,
    **{name: getattr(ctypes, f"c_{name}") for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
}
_STANDARD_TYPE = re.compile(r"\b(bool|char|short|int|long|signed|unsigned|float|double|(u?int\d+|size|ptrdiff)_t)\b")


def _pack(prototype: Prototype, arguments: Sequence[Any], device_type: str) -> tuple[list[Any], Any]:
    """The arguments as C values, and the tensors' device. Marks the tensors that the call will write."""
    if len(arguments) != len(prototype.parameters):
        expected = ", ".join(parameter.text or "?" for parameter in prototype.parameters)
        raise TypeError(f"{prototype.name}({expected}) was given {len(arguments)} arguments")
    values, written, device = [], [], None
    for position, (parameter, argument) in enumerate(zip(prototype.parameters, arguments, strict=True), start=1):
        label = (
            f"`{parameter.text}` of {prototype.name}" if parameter.text else f"argument {position} of {prototype.name}"
        )
        if "pointer" not in parameter.passing:
            values.append(_by_value(label, parameter, argument))
        elif argument is None:
            values.append(ctypes.c_void_p())
        else:
            _check_tensor(label, parameter, argument)
            if argument.device.type != device_type or device not in (None, argument.device):
                raise ValueError(f"{label} must be on {device or device_type}, but is on {argument.device}")
            device = argument.device
            values.append(ctypes.c_void_p(argument.data_ptr()))
            written += [argument] if parameter.passing == "pointer" else []
    if written:
        import_torch().autograd.graph.increment_version(written)
    return values, device


def _check_tensor(label: str, pointer: CType, argument: Any) -> None:
    torch = import_torch()
    if not isinstance(argument, torch.Tensor):
        raise TypeError(f"{label} must be a tensor or None, but got {type(argument).__name__}")
    if not _holds(pointer, argument.dtype):
        raise TypeError(f"{label} must be a {pointer.dtype} tensor, but is {argument.dtype}")
    if argument.layout != torch.strided or not argument.is_contiguous() or argument.is_neg() or argument.is_conj():
        raise ValueError(f"{label} must be dense and contiguous. Pass `.contiguous()`.")
    if argument.numel() and not argument.data_ptr() and not argument.is_meta:
        raise ValueError(f"{label} has no memory of its own. For a DTensor, pass `.to_local()`.")


def _holds(pointer: CType, dtype: Any) -> bool:
    if pointer.dtype is None or dtype == getattr(import_torch(), pointer.dtype):
        return True
    if not pointer.text or _STANDARD_TYPE.search(pointer.text):
        return False
    # A typedef may stand for another type's bits, as unsigned short does for bf16, or for a part of a complex number.
    if pointer.dtype.startswith("float"):
        return bool(dtype.is_complex and dtype.itemsize == 2 * pointer.size)
    return bool(dtype.is_floating_point or pointer.size in (1, dtype.itemsize))


def _by_value(label: str, parameter: CType, argument: Any) -> Any:
    scalar = _NUMBERS.get(parameter.dtype)
    if scalar is None:
        if parameter.passing != "value" or not isinstance(argument, (ctypes.Structure, ctypes._SimpleCData)):
            raise TypeError(f"{label} has a type that is not known here. Take it by value, and pass a ctypes object.")
        if ctypes.sizeof(argument) != parameter.size:
            raise TypeError(f"{label} has {parameter.size} bytes, but {argument!r} has {ctypes.sizeof(argument)}")
        return argument
    if isinstance(argument, ctypes._SimpleCData):
        argument = argument.value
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
        result = prototype.result
        function.restype = ctypes.c_void_p if "pointer" in result.passing else _NUMBERS.get(result.dtype)

    def __call__(self, *arguments: Any) -> Any:
        result = self._prototype.result
        if self._function.restype is None and result.dtype != "void":
            raise TypeError(
                f"{self._prototype.name} returns `{result.text}`. Return void, a pointer or a plain number."
            )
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
