"""A compiled CUDA module, launched through the driver API on torch's current stream."""

import ctypes
import functools
import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...torch_private import current_cuda_stream
from ..errors import IncompatibleError, LoadError
from .nvrtc import NvrtcToolchain, nvrtc_version

_OLDEST_INTERFACE = 12000
_FIRST_WITH_LARGE_ARGUMENTS = 12010  # This is CUDA 12.1, which came with driver R530.


def toolchain_for(device: torch.device) -> NvrtcToolchain:
    if torch.version.hip is not None:
        raise IncompatibleError(
            "this torch is built for ROCm, which NVRTC does not serve",
            "Set OPFORGE_FALLBACK=always to silence this.",
        )
    if not torch.cuda.is_available():
        raise IncompatibleError(
            "torch sees no CUDA device",
            "Install a CUDA build of torch and a driver, or set DS_ACCELERATOR=cpu.",
        )
    major, minor = torch.cuda.get_device_capability(device)
    return NvrtcToolchain(10 * major + minor)


class DriverError(RuntimeError):
    """The CUDA driver refused a call."""


class CudaContext:
    """Calls the driver in the context that torch uses on a GPU."""

    def __init__(self, device: torch.device) -> None:
        try:
            from cuda.bindings import driver
        except ImportError:
            nvrtc_version()  # This raises the error that names the extra to install.
            raise
        self.driver = driver
        torch.cuda.init()
        self.device = _call(driver.cuDeviceGet, [device.index])
        self._context = _call(driver.cuDevicePrimaryCtxRetain, [self.device])
        self._context_handle = int(self._context)

    @functools.cached_property
    def addresses(self) -> tuple[int, int, int]:
        """The addresses of cuLaunchKernel, of cuCtxGetCurrent and of this context, for a caller in C."""

        def find(name: bytes) -> int:
            return int(_call(self.driver.cuGetProcAddress, [name, _OLDEST_INTERFACE, 0]))

        return find(b"cuLaunchKernel"), find(b"cuCtxGetCurrent"), self._context_handle

    def call(self, function: Any, *arguments: Any) -> Any:
        """Calls a function of the driver in this context, and returns its first result."""
        # A new thread has no context, and the current one may be another GPU's.
        driver = self.driver
        if int(driver.cuCtxGetCurrent()[1]) == self._context_handle:
            return _call(function, arguments)
        _call(driver.cuCtxPushCurrent, [self._context])
        try:
            return _call(function, arguments)
        finally:
            driver.cuCtxPopCurrent()


def start_bindings(device: torch.device) -> None:
    """Makes the first calls to NVRTC and the driver, which cuda-bindings may not survive from two threads at once."""
    nvrtc_version()
    CudaContext(device)


def _call(function: Any, arguments: Sequence[Any]) -> Any:
    result = function(*arguments)
    if result[0]:
        raise DriverError(f"{function.__name__} failed with {result[0].name}")
    return result[1] if len(result) > 1 else None


class CudaModule:
    def __init__(self, binary: Path, device: torch.device) -> None:
        self._index = device.index
        self._functions: dict[str, Any] = {}
        self._shared_room: dict[str, int] = {}
        try:
            self.context = context = CudaContext(device)
            self._driver, self._call = context.driver, context.call
            self._module = self._call(self._driver.cuModuleLoadData, binary.read_bytes())
        except IncompatibleError:
            raise
        except (RuntimeError, OSError) as error:
            raise LoadError(
                f"the CUDA driver refused the kernels ({error})",
                "Update the driver, or install the NVRTC of torch's CUDA version.",
            ) from error

    @functools.cached_property
    def takes_large_arguments(self) -> bool:
        """Whether a kernel's arguments may exceed 4 KB. CUDA 12's wheels also run on drivers where they may not."""
        return bool(self._call(self._driver.cuDriverGetVersion) >= _FIRST_WITH_LARGE_ARGUMENTS)

    @functools.cached_property
    def l2_bytes(self) -> int:
        size = self._driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
        return int(self._call(self._driver.cuDeviceGetAttribute, size, self.context.device))

    def function(self, name: str) -> Any:
        if name not in self._functions:
            self._functions[name] = self._call(self._driver.cuModuleGetFunction, self._module, name.encode())
        return self._functions[name]

    def make_room(self, name: str, shared_bytes: int) -> int:
        """Lets a kernel have this much dynamic shared memory. Returns how much it may have now."""
        if not isinstance(shared_bytes, numbers.Integral) or shared_bytes < 0:
            raise ValueError(f"shared_bytes must be an integer from 0, but got {shared_bytes!r}")
        if shared_bytes and name not in self._shared_room:
            # Beyond 48 KB a kernel must ask. Asking for all costs nothing: a launch takes only what it names.
            driver, function = self._driver, self.function(name)
            of_function, of_device = driver.CUfunction_attribute, driver.CUdevice_attribute
            most = of_device.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            room = self._call(driver.cuDeviceGetAttribute, most, self.context.device)
            room -= self._call(driver.cuFuncGetAttribute, of_function.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            dynamic = of_function.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call(driver.cuFuncSetAttribute, function, dynamic, room)
            self._shared_room[name] = room
        if shared_bytes > (room := self._shared_room.get(name, 0)):
            raise ValueError(f"{name} asks for shared_bytes={shared_bytes}, but this GPU can give it {room}. Use less.")
        return int(room)

    def launch(self, name: str, grid: tuple[int, ...], block: tuple[int, ...], arguments: Any, shared: int = 0) -> None:
        """Launches a kernel. `grid` and `block` have three sizes, and `arguments` is a ctypes array of pointers."""
        function, stream = self._functions.get(name) or self.function(name), current_cuda_stream(self._index)
        everything = (function, *grid, *block, shared, stream, ctypes.addressof(arguments), 0)
        self.context.call(self._driver.cuLaunchKernel, *everything)
