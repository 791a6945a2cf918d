"""Registers header-free functions as torch operators, and routes each call to the operator or directly."""

import hashlib
import itertools
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ... import torch_private
from ...torch_private import dispatch_mode_count, has_function_mode, is_jit_tracing, is_profiling
from ..loading import memo
from . import sharing
from .arguments import CtypesScalar, is_number
from .functions import CudaKernel, Function
from .prototypes import CType, Prototype
from .shim import Shortcut, load_shim
from .tensors import may_overlap_itself

_NAMESPACES_OWN = ("name", "_dir")
_NUMBER_TYPES = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_SIZES = ("grid", "block")
_LAUNCH = "*, SymInt[] grid, SymInt[] block, SymInt shared_bytes=0"


def connect(op: str, functions: Mapping[str, Function]) -> dict[str, Callable[..., Any]]:
    """Returns the callable that `load()` hands out for each function.

    Its attribute `operator` is torch's operator, or None.
    """
    schemas = {name: _schema(each) for name, each in functions.items()}
    short = "opforge_" + re.sub(r"\W", "_", op, flags=re.ASCII)
    library = _new_library(short, schemas)
    shim, connected = load_shim(), {}
    for index, (name, function) in enumerate(functions.items()):
        direct: Any = function
        if shim is not None:
            function.shortcut = shortcut = Shortcut(shim, direct)
            direct = shortcut.call
        is_usable = name.isascii() and not keyword.iskeyword(name) and name not in _NAMESPACES_OWN
        registered, packet = name if is_usable else f"function_{index}", None
        if (schema := schemas[name]) is not None:
            packet = _register(library, registered, schema, function, direct)
            setattr(getattr(torch.ops, short), registered, packet)
        connected[name] = _routed(function.prototype, f"{library.ns}::{registered}", direct, packet)
    return connected


def _new_library(short: str, schemas: Mapping[str, str | None]) -> torch.library.Library:
    # torch.compile keeps graphs on disk by the operators' names, so a name must change with what it writes.
    # And torch cannot replace an operator, so each edit that this process loads needs a name of its own.
    digest = hashlib.sha256(repr(schemas).encode()).hexdigest()[:6]
    libraries = memo("operator libraries")
    with libraries.lock:
        names = (f"{short}_{digest}" + f"_{count}" * bool(count) for count in itertools.count())
        name = next(each for each in names if each not in libraries.loaded)
        libraries.loaded[name] = library = torch.library.Library(name, "FRAGMENT")
    return library


def _schema(function: Function) -> str | None:
    """The function's schema as an operator, or None if torch has no type for a parameter or for the result."""
    parameters, result = function.prototype.parameters, function.prototype.result
    if not all(each.takes_tensor or is_number(each) for each in parameters):
        return None
    if not (is_number(result) or result.code == "v"):
        return None
    listed = [f"{_schema_type(each, at)} {_schema_name(each, at)}" for at, each in enumerate(parameters)]
    listed += [_LAUNCH] if isinstance(function, CudaKernel) else []
    return f"({', '.join(listed)}) -> {'Tensor' if is_number(result) else '()'}"


def _schema_type(parameter: CType, position: int) -> str:
    if parameter.takes_tensor:
        return f"Tensor(a{position}!)?" if parameter.is_written else "Tensor?"
    if parameter.dtype == "uint64":
        return "Scalar"  # torch's integers end at 2**63.
    # Unlike a float, a Scalar may be a result of the graph itself.
    return {"b": "bool", "i": "SymInt", "u": "SymInt"}.get(parameter.code, "Scalar")


def _schema_name(parameter: CType, position: int) -> str:
    # With its position added, a name is never a keyword, and never another parameter's name.
    words = re.findall(r"\b[A-Za-z]\w*", parameter.text.partition("[")[0], flags=re.ASCII)
    return f"{words[-1] if words else 'argument'}_{position}"


def _register(library: torch.library.Library, name: str, schema: str, function: Function, direct: Any) -> Any:
    result = function.prototype.result
    # A compiled graph carries a number as a tensor.
    wide = {"b": torch.bool, "i": torch.int64, "u": torch.uint64 if result.size == 8 else torch.int64}
    dtype = wide.get(result.code, torch.float64) if is_number(result) else None

    def as_tensor(*arguments: Any) -> torch.Tensor:
        return torch.tensor(direct(*arguments), dtype=dtype, device="cpu")

    def fake(*arguments: Any, **launch: Any) -> torch.Tensor | None:
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in arguments):
            function.warn_of_lost_gradient()
        return None if dtype is None else torch.empty((), dtype=dtype, device="cpu")

    written = [each.is_written for each in function.prototype.parameters]
    run = direct if dtype is None else as_tensor

    def run_traced(owners: Sequence[int], originals: Sequence[torch.Tensor], *arguments: Any, **launch: Any) -> Any:
        sharing.refill_copies(sharing.targets_among(arguments, written), originals)
        tensors = sharing.as_in_eager_mode(_tensors_among(arguments), written, owners)
        return run(*(given if each is None else each for each, given in zip(tensors, arguments, strict=True)), **launch)

    traced_schema = "(int[] owners, Tensor[] originals" + ("" if schema.startswith("()") else ", ") + schema[1:]
    for overload, signature, kernel in ((name, schema, run), (f"{name}.traced", traced_schema, run_traced)):
        library.define(overload + signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        library.impl(overload, kernel, "CompositeExplicitAutograd")
        library.impl(overload, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"{library.ns}::{overload}", fake, lib=library)
    return getattr(getattr(torch.ops, library.ns), name)


def _tensors_among(arguments: Sequence[Any]) -> list[torch.Tensor | None]:
    return [each if isinstance(each, torch.Tensor) else None for each in arguments]


def _routed(prototype: Prototype, label: str, direct: Any, packet: Any) -> Callable[..., Any]:
    returns_number = is_number(prototype.result)
    takes_tensor = [each.takes_tensor for each in prototype.parameters]
    sees_shape = [each.rank is not None for each in prototype.parameters]
    written = [each.is_written for each in prototype.parameters]
    # A function that neither writes a tensor nor returns a number about one can only be acting on memory of its own. A
    # compiler would drop its call, or move it.
    is_traceable = packet is not None and any(takes_tensor if returns_number else written)
    operator = packet.traced if is_traceable else None
    why_not = f"{prototype.name} writes a tensor that partly overlaps itself or another of its arguments. Pass a clone."

    @torch_private.disable_dynamo
    def outside_the_graph(*arguments: Any, **launch: Any) -> Any:
        # A numpy number that the graph has computed leaves it as an array.
        return direct(*(each[()] if type(each).__name__ == "ndarray" else each for each in arguments), **launch)

    def traced(arguments: Sequence[Any], launch: dict[str, Any]) -> Any:
        plain = [each.value if isinstance(each, CtypesScalar) else each for each in arguments]
        # torch.compile makes a tensor of a numpy number. Arguments that do not fit go to the checked call, which says
        # best what is wrong.
        fits = len(plain) == len(takes_tensor) and all(
            (each is None or isinstance(each, torch.Tensor)) if takes_tensor[at] else isinstance(each, _NUMBER_TYPES)
            for at, each in enumerate(plain)
        )
        if operator is None or not fits:
            return (outside_the_graph if is_dynamo_compiling() else direct)(*arguments, **launch)
        tensors = _tensors_among(plain)
        owners = list(range(1, len(plain) + 1))
        if sum(takes_tensor) > 1:
            owners = sharing.owners_of(tensors, written, sees_shape)
        targets = sharing.targets_among(tensors, [written[at] and sees_shape[at] for at in range(len(plain))])
        overlaps = [may_overlap_itself(each) for each in targets]  # torch 2.14 fails to trace a generator here.
        if sharing.OVERLAPS in owners or any(overlaps):
            if not is_dynamo_compiling():
                raise ValueError(why_not)
            torch_private.break_graph(why_not)
            return outside_the_graph(*arguments, **launch)
        once: list[Any] = [each if owners[at] == at + 1 else None for at, each in enumerate(plain)]
        lists = {key: [size] for key, size in launch.items() if key in _SIZES and not isinstance(size, Sequence)}
        given: list[Any] = [
            sharing.unless_a_view(each, sees_shape[at]) if written[at] else each for at, each in enumerate(once)
        ]
        result = operator(owners, sharing.targets_among(given, written), *given, **{**launch, **lists})
        for at, each in enumerate(once):
            if written[at] and given[at] is not each:
                each.detach().copy_(given[at].detach())
        return result.item() if returns_number else None

    def call(*arguments: Any, **launch: Any) -> Any:
        # Only a traced call takes the operator. torch's dispatcher would more than double the cost of an eager one.
        if is_dynamo_compiling():
            return traced(arguments, launch)
        if (dispatch_mode_count() or has_function_mode() or is_jit_tracing()) and torch_private.is_tracing():
            return traced(arguments, launch)
        if is_profiling():
            with torch_private.profiled_range(label, arguments):
                return direct(*arguments, **launch)
        return direct(*arguments, **launch)

    call.__name__ = call.__qualname__ = prototype.name
    call.__doc__ = f"{prototype.result.text} {prototype.name}({', '.join(each.text for each in prototype.parameters)})"
    vars(call)["operator"] = packet and packet.default
    return call
