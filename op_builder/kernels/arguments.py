"""Checks the arguments of a header-free function against its C prototype, and turns them into C values.

The call shim skips these checks for a call that looks like an earlier one. So a new check must depend only on what
csrc/host/call_shim.cpp puts into its key, or be repeated there.
"""

import ctypes
import numbers
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..torch_build import import_torch
from .prelude import FIRST_SCALAR, SCALARS
from .prototypes import CType, Prototype
from .tensors import StrayIndices, may_overlap_itself, span_of, tensor_value

CtypesScalar: Any = ctypes._SimpleCData  # noqa: SLF001
"""ctypes has no public name for the base of c_int, c_float and their kin."""
_HALVES = ("bfloat16", "float16")
_NUMBERS: dict[str | None, Any] = {
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
    "bool": ctypes.c_bool,
    **dict.fromkeys(_HALVES, ctypes.c_uint16),
    **{name: getattr(ctypes, f"c_{name}") for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
}
_STANDARD_TYPE = re.compile(r"\b(bool|char|short|int|long|signed|unsigned|float|double|(u?int\d+|size|ptrdiff)_t)\b")
_POINTS_TO_A_HALF = {
    "float16": re.compile(r"\b(_Float16|__fp16|(__)?half2?)\b(\s+const)?\s*[*,]"),
    "bfloat16": re.compile(r"\b(__bf16|(__)?nv_bfloat162?)\b(\s+const)?\s*[*,]"),
}
"""These match CUDA's and the compilers' own 16-bit types, which prototypes.h cannot name, since they may not exist."""


class Packed(NamedTuple):
    values: list[Any]
    tensors: list[Any]
    written: list[Any]


def pack(prototype: Prototype, arguments: Sequence[Any], device_type: str, strays: StrayIndices | None) -> Packed:
    if len(arguments) != len(prototype.parameters):
        expected = ", ".join(parameter.text or "?" for parameter in prototype.parameters)
        raise TypeError(f"{prototype.name}({expected}) was given {len(arguments)} arguments")
    packed = Packed([], [], [])
    for position, (parameter, argument) in enumerate(zip(prototype.parameters, arguments, strict=True)):
        label = label_of(prototype, position)
        if not parameter.takes_tensor:
            packed.values.append(_by_value(label, parameter, argument))
            continue
        if argument is not None:
            _check_tensor(label, parameter, argument)
            device = packed.tensors[0].device if packed.tensors else None
            if argument.device.type != device_type or device not in (None, argument.device):
                raise ValueError(f"{label} must be on {device or device_type}, but is on {argument.device}")
            packed.tensors.append(argument)
            if parameter.is_written:
                packed.written.append(argument)
        if parameter.rank is None:
            packed.values.append(ctypes.c_void_p(None if argument is None else argument.data_ptr()))
        else:
            packed.values.append(tensor_value(argument, parameter.rank, position, strays))
    return packed


def label_of(prototype: Prototype, position: int) -> str:
    text = prototype.parameters[position].text
    return f"`{text}` of {prototype.name}" if text else f"argument {position + 1} of {prototype.name}"


def choose_scalar(first: Prototype, dtypes: Sequence[Any]) -> str:
    """Returns the dtype that scalar_t stands for in a call: that of the first tensor given for a parameter of it.

    `dtypes` has None for each argument that is no tensor.
    The source's text only picks the variant. The variant's own compiled prototype then checks every argument.
    """
    pointers = [
        (at, each) for at, each in enumerate(first.parameters) if each.takes_tensor and each.dtype == FIRST_SCALAR
    ]
    named = [at for at, each in pointers if each.is_scalar]
    behind_other_names = [at for at, each in pointers if not _STANDARD_TYPE.search(each.text)]
    for position in named or behind_other_names:
        if position < len(dtypes) and dtypes[position] is not None:
            dtype = str(dtypes[position]).removeprefix("torch.")
            if dtype in SCALARS:
                return dtype
            if named:
                raise TypeError(f"{label_of(first, position)} takes {', '.join(SCALARS)} tensors, but got {dtype}")
    return FIRST_SCALAR


def is_number(value: CType) -> bool:
    return value.passing == "value" and value.dtype in _NUMBERS


def result_type(prototype: Prototype) -> Any:
    """The ctypes type of the function's result."""
    result = prototype.result
    if not (result.is_pointer or is_number(result) or result.dtype == "void"):
        raise TypeError(f"{prototype.name} returns `{result.text}`. Return void, a pointer or a plain number.")
    return ctypes.c_void_p if result.is_pointer else _NUMBERS.get(result.dtype)


def unpack(result: CType, value: Any) -> Any:
    """Converts the value that ctypes has returned to a Python number."""
    if not (is_number(result) and result.dtype in _HALVES):
        return value
    torch = import_torch()
    return torch.tensor(value, dtype=torch.uint16, device="cpu").view(getattr(torch, result.dtype)).item()


def _check_tensor(label: str, parameter: CType, argument: Any) -> None:
    torch = import_torch()
    if not isinstance(argument, torch.Tensor):
        raise TypeError(f"{label} must be a tensor or None, but got {type(argument).__name__}")
    if not _holds(parameter, argument.dtype):
        raise TypeError(
            f"{label} must be a {_pointee(parameter)} tensor, but is {argument.dtype}. "
            "Convert it; or to pass its bits as they are, use `.view(dtype)` or declare a void pointer."
        )
    is_plain = argument.layout == torch.strided and not (argument.is_neg() or argument.is_conj())
    if parameter.rank is not None:
        _check_geometry(label, parameter, argument, is_plain)
    elif not (is_plain and argument.is_contiguous()):
        raise ValueError(f"{label} must be dense and contiguous. Pass `.contiguous()`.")
    start = argument.storage_offset() * argument.element_size()
    # A symbolic tensor's storage begins at null, so the address of a view of it is only the view's offset.
    if argument.numel() and argument.data_ptr() <= start and not argument.is_meta:
        raise ValueError(f"{label} has no memory of its own. For a DTensor, pass `.to_local()`.")
    end = start + span_of(argument) * argument.element_size()
    if argument.numel() and end > argument.untyped_storage().nbytes():
        raise ValueError(f"{label} reaches past the end of its storage, which has been shrunk or freed.")


def _check_geometry(label: str, parameter: CType, argument: Any, is_plain: bool) -> None:
    if not is_plain:
        raise ValueError(f"{label} must be dense, and not lazily negated or conjugated. Pass `.to_dense().clone()`.")
    if argument.element_size() != parameter.size:
        raise TypeError(f"{label} has elements of {parameter.size} bytes, but got {argument.dtype}. Convert it.")
    if argument.dim() != parameter.rank:
        raise ValueError(
            f"{label} must have {parameter.rank} dimension{'s' * (parameter.rank != 1)}, "
            f"but has the shape {tuple(argument.shape)}. Reshape it."
        )
    if parameter.is_written and may_overlap_itself(argument):
        raise ValueError(
            f"{label} is written, but its elements may overlap, with the shape {tuple(argument.shape)} and the "
            f"strides {argument.stride()}. Pass a clone, or declare its elements const."
        )


def _pointee(pointer: CType) -> str | None:
    """The dtype that a pointer is meant for, or None if it takes any."""
    return pointer.dtype or next((name for name, text in _POINTS_TO_A_HALF.items() if text.search(pointer.text)), None)


def _holds(pointer: CType, dtype: Any) -> bool:
    pointee = _pointee(pointer)
    if pointee is None or dtype == getattr(import_torch(), pointee):
        return True
    if not pointer.text or pointer.is_scalar or pointee in (*_HALVES, "bool") or _STANDARD_TYPE.search(pointer.text):
        return False
    # A typedef may stand for a part of a complex number, or for the bits of a number that C has no type for.
    if pointee.startswith("float"):
        return bool(dtype.is_complex and dtype.itemsize == 2 * pointer.size)
    if dtype.itemsize != pointer.size or dtype.is_complex:
        return False
    return not dtype.is_floating_point or pointee in ("uint8", "uint16")


def _by_value(label: str, parameter: CType, argument: Any) -> Any:
    scalar = _NUMBERS.get(parameter.dtype)
    if parameter.passing == "reference":
        raise TypeError(
            f"{label} is a reference or a pointer to an opforge::Tensor. Take it by value, or take a plain pointer."
        )
    if scalar is None:
        if not isinstance(argument, (ctypes.Structure, CtypesScalar)):
            raise TypeError(f"{label} has a type that is not known here. Pass a ctypes object.")
        if ctypes.sizeof(argument) != parameter.size:
            raise TypeError(f"{label} has {parameter.size} bytes, but {argument!r} has {ctypes.sizeof(argument)}")
        return argument
    if isinstance(argument, CtypesScalar):
        argument = argument.value
    is_real = "float" in str(parameter.dtype)
    if not isinstance(argument, numbers.Real if is_real else numbers.Integral):
        raise TypeError(f"{label} must be {'a number' if is_real else 'an integer'}, but got {argument!r}")
    if parameter.dtype in _HALVES:
        torch = import_torch()
        single = torch.tensor(ctypes.c_float(float(argument)).value, dtype=torch.float32, device="cpu")
        return scalar(single.to(getattr(torch, parameter.dtype)).view(torch.uint16).item())
    value = scalar(argument)
    if not is_real and value.value != argument:
        raise OverflowError(f"{label} cannot hold {argument}. Declare a wider type.")
    return value


def three_sizes(name: str, value: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, Sequence) else (value,)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int) and 0 <= size < 2**31 for size in sizes):
        raise ValueError(f"{name} must be one to three integers from 0 to 2**31 - 1, but got {value!r}")
    return (*sizes, 1, 1)[:3]
