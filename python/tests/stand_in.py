"""An engine's side of the stand-in CUDA driver, for a process that has it on its library path."""

import ctypes
import os
import sys
import threading
import types

import numpy as np

_driver = ctypes.CDLL("libcuda.so")
_driver.standInCalls.restype = _driver.standInLongestRegistration.restype = ctypes.c_uint64
assert _driver.cuInit(0) == 0
DEVICE = int(os.environ.get("KVRACK_TEST_DEVICE", 1))


def call(name, *arguments):
    """Calls the driver on `DEVICE`, and leaves no context current."""
    context = ctypes.c_void_p()
    _driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), DEVICE)
    _driver.cuCtxPushCurrent_v2(context)
    words = [ctypes.c_uint64(it) if isinstance(it, int) else it for it in arguments]
    status = getattr(_driver, name)(*words)
    _driver.cuCtxPopCurrent_v2(None)
    assert status == 0, f"{name} gave {status}"


def create(name, argument):
    handle = ctypes.c_uint64()
    call(name, ctypes.byref(handle), argument)
    return handle.value


def longest_registration():
    return _driver.standInLongestRegistration()


def calls(name):
    return _driver.standInCalls(name.encode())


def ignore_event_waits():
    _driver.standInIgnoreWaits(1)


class Stream:
    def __init__(self):
        self.cuda_stream = create("cuStreamCreate", 1)
        self._callbacks = []

    def fill_later(self, array, byte):
        """Queues a write of all of `array`, which waits until the result is set."""
        gate = threading.Event()
        self._callbacks.append(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: gate.wait()))
        call("cuLaunchHostFunc", self.cuda_stream, self._callbacks[-1], None)
        call("cuMemsetD8Async", array.address, byte, array.nbytes, self.cuda_stream)
        return gate

    def synchronize(self):
        call("cuStreamSynchronize", self.cuda_stream)


class _OnDevice:
    """A copy of a C-contiguous array, in new memory or at `address`."""

    def __init__(self, array, address=None):
        self.dtype, self.shape, self.nbytes = array.dtype, array.shape, array.nbytes
        self.address, self.strides = address or create("cuMemAlloc_v2", array.nbytes), array.strides
        call("cuMemcpyHtoD_v2", self.address, array.ctypes.data, array.nbytes)

    def numpy(self):
        array = np.empty(self.shape, self.dtype)
        call("cuMemcpyDtoH_v2", array.ctypes.data, self.address, self.nbytes)
        return array


class Array(_OnDevice):
    """As CuPy exports one. `changes` are keys of its interface."""

    def __init__(self, array, stream=None, **changes):
        super().__init__(array)
        self.device = DEVICE
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address, False),
            "stream": stream and stream.cuda_stream,
        } | changes

    def __dlpack_device__(self):
        return 2, self.device


class Tensor(_OnDevice):
    """As much of a torch tensor on CUDA as kvrack asks for. `stream` becomes the current one."""

    is_cuda = True

    def __init__(self, array, stream, address=None):
        super().__init__(array, address)
        torch.cuda.current_stream = {DEVICE: stream}.__getitem__

    def untyped_storage(self):
        return types.SimpleNamespace(data_ptr=self.data_ptr, nbytes=lambda: self.nbytes)

    def get_device(self):
        return DEVICE

    def data_ptr(self):
        return self.address

    def element_size(self):
        return self.dtype.itemsize

    def stride(self):
        return tuple(stride // self.dtype.itemsize for stride in self.strides)


torch = sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace())
