"""The functions of `cuda.bindings.driver` that opforge calls. A cubin is a library from compiler.py."""

import ctypes
import functools
import hashlib
import math
import threading

from support import fibres

from . import memory

R525, R530, R580 = 12000, 12010, 13000
"""What cuDriverGetVersion says on these drivers."""
H100_L2_BYTES = 50 << 20
_H100_SHARED_BYTES = 232448
_PRIMARY_CONTEXT = 1


@functools.cache
def _open(image):
    path = fibres.folder_for() / f"{hashlib.sha256(image).hexdigest()[:24]}.so"
    if not path.exists():
        fibres.publish(path, lambda output: output.write_bytes(image))
    return fibres.Binary(path)


def _in_a_context(function):
    @functools.wraps(function)
    def checked(driver, *arguments):
        if driver.contexts[-1:] != [_PRIMARY_CONTEXT]:
            return driver.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        return function(driver, *arguments)

    return checked


class Driver(threading.local):
    """Each thread starts without a context. A launch has finished when it returns."""

    def __init__(self, real, version=R580, l2_bytes=H100_L2_BYTES):
        self.CUresult, self.CUdevice_attribute = real.CUresult, real.CUdevice_attribute
        self.CUfunction_attribute = real.CUfunction_attribute
        self._success, self._version = real.CUresult.CUDA_SUCCESS, version
        self._attributes = {
            real.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: l2_bytes,
            real.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: _H100_SHARED_BYTES,
        }
        self.contexts = []

    def cuDriverGetVersion(self):
        return self._success, self._version

    def cuDeviceGet(self, index):
        return self._success, 0

    def cuDeviceGetAttribute(self, attribute, device):
        return self._success, self._attributes[attribute]

    def cuDevicePrimaryCtxRetain(self, device):
        return self._success, _PRIMARY_CONTEXT

    def cuCtxGetCurrent(self):
        return self._success, self.contexts[-1] if self.contexts else 0

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (self._success,)

    def cuCtxPopCurrent(self):
        return self._success, self.contexts.pop()

    @_in_a_context
    def cuModuleLoadData(self, image):
        return self._success, _open(image)

    @_in_a_context
    def cuModuleGetFunction(self, module, name):
        name = name.decode()
        if not hasattr(module.symbols, f"run_{name}"):
            return self.CUresult.CUDA_ERROR_NOT_FOUND, None
        return self._success, (module, name, ctypes.c_long.in_dll(module.symbols, f"bytes_of_{name}").value)

    def cuFuncGetAttribute(self, attribute, function):
        assert attribute == self.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        return self._success, 0  # Static shared memory is not counted here.

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == self.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        return (self._success,)

    @_in_a_context
    def cuLaunchKernel(self, function, *launch):
        module, name, argument_bytes = function
        *sizes, shared_bytes, _stream, arguments, extra = launch
        blocks, threads = math.prod(sizes[:3]), math.prod(sizes[3:])
        if hasattr(module.symbols, "stand_in_sizes"):
            (ctypes.c_uint * 6).in_dll(module.symbols, "stand_in_sizes")[:] = sizes
            # Shared memory starts as NaN, so that reading what no thread has written shows.
            ctypes.memset(module.symbols.stand_in_shared, 0xFF, _H100_SHARED_BYTES)
        else:
            assert (blocks, threads, shared_bytes) == (sizes[0], sizes[3], 0), "the optimizers' kernels need no more"
        assert not extra, "the stand-in has no packed arguments"
        if not (0 < blocks < 2**31 and 0 < threads <= fibres.MOST_THREADS_IN_A_GROUP) or argument_bytes > 32764:
            return (self.CUresult.CUDA_ERROR_INVALID_VALUE,)
        if argument_bytes > 4096 and self._version < R530:
            return (self.CUresult.CUDA_ERROR_NOT_SUPPORTED,)
        module.run(name, arguments, memory.regions(), blocks * threads, threads)
        return (self._success,)
