"""Calls a header-free function through ctypes, with every check. It works without torch and without the call shim."""

import ctypes
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..errors import LoadError
from ..host.units import address_of
from ..torch_build import import_torch
from .arguments import Packed, choose_scalar, label_of, pack, result_type, three_sizes, unpack
from .prototypes import Prototype
from .tensors import StrayIndices

if TYPE_CHECKING:
    from .shim import Shortcut


class Compiled(NamedTuple):
    """One variant of a source, loaded."""

    binary: Any
    """The loaded binary, which is a ctypes library or a CudaModule."""
    prototypes: dict[str, Prototype]


Variants = Callable[[str | None, int | None], Compiled]
"""Loads or builds the variant for a scalar_t and a GPU. The scalar_t is None unless the source leaves it open."""


class Function:
    DEVICE_TYPE: ClassVar[str]

    shortcut: "Shortcut | None" = None
    """The shortcut is told of each call that has passed the checks, so that the next one like it can skip them."""

    def __init__(
        self, prototype: Prototype, variants: Variants, has_open_scalar: bool, checks_bounds: bool = False
    ) -> None:
        self.prototype = prototype
        """The function's prototype in the first variant of its source."""
        self._variants = variants
        self._has_open_scalar = has_open_scalar
        self._checks_bounds = checks_bounds
        self._has_warned = False

    def variant_for(self, dtypes: Sequence[Any], gpu: int | None) -> tuple[Any, Prototype]:
        """Builds or loads the binary for arguments of these dtypes. Returns it with the function's prototype there."""
        first = self.prototype
        scalar = choose_scalar(first, dtypes) if self._has_open_scalar else None
        binary, prototypes = self._variants(scalar, gpu)
        own = prototypes.get(first.name)
        if own is None or [each.passing for each in own.parameters] != [each.passing for each in first.parameters]:
            raise LoadError(
                f"{first.name} is absent, or has other pointers, when it is built for {scalar or 'this GPU'}",
                "Give it the same pointers in every build.",
            )
        return binary, own

    def _record_of_strays(self, gpu: int | None) -> StrayIndices | None:
        return StrayIndices(import_torch().device(self.DEVICE_TYPE, gpu)) if self._checks_bounds else None

    def _announce(self, packed: Packed) -> bool:
        """Tells autograd and the user of a coming call. Returns whether a similar call would need no warning."""
        if not packed.tensors:
            return True
        torch = import_torch()
        from ... import torch_private

        loses_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in packed.tensors)
        if loses_gradient and torch_private.current_node() is None:
            self.warn_of_lost_gradient()
        torch.autograd.graph.increment_version(packed.written)
        return self._has_warned or not loses_gradient

    def warn_of_lost_gradient(self) -> None:
        if not self._has_warned:
            warnings.warn(
                f"opforge: {self.prototype.name} was given a tensor that requires grad, but records no gradient. "
                "Call it inside a torch.autograd.Function, or under torch.no_grad() if none is wanted.",
                stacklevel=5,
            )
            self._has_warned = True


class CpuFunction(Function):
    DEVICE_TYPE = "cpu"

    def __call__(self, *arguments: Any) -> Any:
        library, prototype = self.variant_for(_dtypes_of(arguments), None)
        function = library[prototype.name]
        function.restype = result_type(prototype)
        strays = self._record_of_strays(None)
        packed = pack(prototype, arguments, self.DEVICE_TYPE, strays)
        may_repeat = self._announce(packed)
        result = function(*packed.values)
        if strays:
            _raise_if_strayed(strays, prototype, arguments)
        elif may_repeat and self.shortcut is not None:
            table = (ctypes.c_void_p * (prototype.definition + 1)).in_dll(library, "opforge_trampolines")
            self.shortcut.learn(arguments, prototype, address_of(function), trampoline=table[prototype.definition])
        return unpack(prototype.result, result)


class CudaKernel(Function):
    """A kernel runs on its tensors' device, on torch's current stream there."""

    DEVICE_TYPE = "cuda"

    def variant_for(self, dtypes: Sequence[Any], gpu: int | None) -> tuple[Any, Prototype]:
        return super().variant_for(dtypes, current_gpu() if gpu is None else gpu)

    def __call__(
        self, *arguments: Any, grid: int | Sequence[int], block: int | Sequence[int], shared_bytes: int = 0
    ) -> None:
        blocks, threads = three_sizes("grid", grid), three_sizes("block", block)
        gpus = (each.device.index for each in arguments if isinstance(each, import_torch().Tensor) and each.is_cuda)
        gpu = next(gpus, None)
        module, prototype = self.variant_for(_dtypes_of(arguments), gpu)
        strays = self._record_of_strays(gpu)
        packed = pack(prototype, arguments, self.DEVICE_TYPE, strays)
        room = module.make_room(prototype.name, shared_bytes)
        may_repeat = self._announce(packed)
        if not all(blocks):
            return
        pointers = (ctypes.c_void_p * max(1, len(arguments)))(*map(ctypes.addressof, packed.values))
        module.launch(prototype.name, blocks, threads, pointers, shared_bytes)
        if strays:
            _raise_if_strayed(strays, prototype, arguments)
        # A kernel without a tensor runs on the current GPU, which the shim does not ask for.
        elif may_repeat and packed.tensors and self.shortcut is not None:
            function = int(module.function(prototype.name))
            self.shortcut.learn(arguments, prototype, function, launching=(*module.context.addresses, room))


def _dtypes_of(arguments: Sequence[Any]) -> list[Any]:
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
    return [each.dtype if isinstance(each, tensor_type) else None for each in arguments]


def _raise_if_strayed(strays: StrayIndices, prototype: Prototype, arguments: Sequence[Any]) -> None:
    strays.raise_if_any([label_of(prototype, position) for position in range(len(arguments))], arguments)


def current_gpu() -> int:
    cuda = import_torch().cuda
    return int(cuda.current_device()) if cuda.is_initialized() else 0
