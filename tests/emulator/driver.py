"""The driver's functions that einloom calls, with the signatures, results and error codes of `cuda-bindings`."""

import ctypes
import os
import threading
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from unittest import mock

from cuda.bindings import driver as real

from einloom.runtime.cuda import driver, memory
from emulator.memory import Global
from emulator.ptx import Kernel

Status = real.CUresult
OK = Status.CUDA_SUCCESS
CAPABILITIES = [(9, 0), (7, 5)]
CAPACITY = 256 << 20


def _in_context(function):
    @wraps(function)
    def checked(self, *arguments):
        self.calls.append((function.__name__, arguments))
        return function(self, *arguments) if self.contexts else (Status.CUDA_ERROR_INVALID_CONTEXT,)

    return checked


class Driver:
    """Two GPUs over one memory. Kernels run at once, but a queued copy waits until other work has to follow it."""

    def __init__(self):
        self.memory, self.thread = Global(CAPACITY), threading.local()
        self.kernels, self.pinned, self.queued, self.events, self.calls = [], {}, [], set(), []

    @property
    def contexts(self):
        return vars(self.thread).setdefault("contexts", [])

    def count(self, name):
        return sum(called == name for called, _ in self.calls)

    def drain(self):
        while self.queued:
            address, source, size = self.queued.pop(0)
            ctypes.memmove(self.memory.region(address, size).ctypes.data, source, size)

    def cuInit(self, Flags):
        return (Status.CUDA_ERROR_INVALID_VALUE if Flags else OK,)

    def cuDeviceGetCount(self):
        return OK, len(CAPABILITIES)

    def cuDeviceGet(self, ordinal):
        return OK, real.CUdevice(ordinal)

    def cuDeviceGetName(self, length, dev):
        return OK, b"Emulated GPU".ljust(length, b"\0")

    def cuDeviceGetAttribute(self, attrib, dev):
        part = attrib.name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_")
        return OK, CAPABILITIES[int(dev)][["MAJOR", "MINOR"].index(part)]

    def cuDevicePrimaryCtxRetain(self, dev):
        return OK, real.CUcontext(1 + int(dev))

    def cuCtxPushCurrent(self, ctx):
        self.contexts.append(ctx)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    @_in_context
    def cuCtxSynchronize(self):
        self.drain()
        return (OK,)

    @_in_context
    def cuStreamSynchronize(self, hStream):
        self.drain()
        return (OK,)

    @_in_context
    def cuMemAlloc(self, bytesize):
        if not bytesize:
            return Status.CUDA_ERROR_INVALID_VALUE, None
        address = self.memory.allocate(bytesize)
        return (OK, real.CUdeviceptr(address)) if address else (Status.CUDA_ERROR_OUT_OF_MEMORY, None)

    @_in_context
    def cuMemFree(self, dptr):
        self.memory.free(int(dptr))
        return (OK,)

    @_in_context
    def cuMemGetInfo(self):
        return OK, CAPACITY - sum(self.memory.sizes.values()), CAPACITY

    @_in_context
    def cuMemHostAlloc(self, bytesize, Flags):
        block = (ctypes.c_int64 * -(-bytesize // 8))()
        self.pinned[ctypes.addressof(block)] = block
        return OK, ctypes.addressof(block)

    @_in_context
    def cuMemFreeHost(self, p):
        del self.pinned[p]
        return (OK,)

    @_in_context
    def cuMemcpyHtoD(self, dstDevice, srcHost, ByteCount):
        self.queued.append((int(dstDevice), srcHost, ByteCount))
        self.drain()
        return (OK,)

    @_in_context
    def cuMemcpyHtoDAsync(self, dstDevice, srcHost, ByteCount, hStream):
        self.queued.append((int(dstDevice), srcHost, ByteCount))
        return (OK,)

    @_in_context
    def cuMemcpyDtoH(self, dstHost, srcDevice, ByteCount):
        self.drain()
        ctypes.memmove(dstHost, self.memory.region(int(srcDevice), ByteCount).ctypes.data, ByteCount)
        return (OK,)

    @_in_context
    def cuEventCreate(self, Flags):
        self.events.add(number := max(self.events, default=0) + 1)
        return OK, real.CUevent(number)

    @_in_context
    def cuEventRecord(self, hEvent, hStream):
        return (OK if int(hEvent) in self.events else Status.CUDA_ERROR_INVALID_HANDLE,)

    @_in_context
    def cuEventQuery(self, hEvent):
        return (Status.CUDA_ERROR_NOT_READY if self.queued else OK,)

    @_in_context
    def cuEventDestroy(self, hEvent):
        self.events.remove(int(hEvent))
        return (OK,)

    @_in_context
    def cuStreamWaitEvent(self, hStream, hEvent, Flags):
        return (OK if int(hEvent) in self.events else Status.CUDA_ERROR_INVALID_HANDLE,)

    @_in_context
    def cuModuleLoadData(self, image):
        text = image[: image.index(b"\0")].decode()
        architecture = int(text.partition(".target sm_")[2].split()[0])
        if divmod(architecture, 10) > CAPABILITIES[int(self.contexts[-1]) - 1]:
            return Status.CUDA_ERROR_INVALID_PTX, None
        self.kernels.append((Kernel(text, self.memory), int(self.contexts[-1]), text))
        return OK, real.CUmodule(len(self.kernels))

    @_in_context
    def cuModuleGetFunction(self, hmod, name):
        found = f".entry {name.decode()}(" in self.kernels[int(hmod) - 1][2]
        return (OK, real.CUfunction(int(hmod))) if found else (Status.CUDA_ERROR_NOT_FOUND, None)

    @_in_context
    def cuLaunchKernel(
        self, f, gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes, hStream,
        kernelParams, extra,
    ):  # fmt: skip
        kernel, context, _ = self.kernels[int(f) - 1]
        if context != int(self.contexts[-1]):
            return (Status.CUDA_ERROR_INVALID_HANDLE,)
        assert (gridDimY, gridDimZ, blockDimY, blockDimZ, extra) == (1, 1, 1, 1, 0)
        fits = 0 < gridDimX < 1 << 31 and blockDimX <= kernel.most_threads and sharedMemBytes <= 48 << 10
        if not fits or 8 * kernel.parameters > 4096:
            return (Status.CUDA_ERROR_INVALID_VALUE,)
        pointers = (ctypes.c_void_p * kernel.parameters).from_address(kernelParams)
        self.drain()
        kernel.launch(gridDimX, blockDimX, sharedMemBytes, b"".join(ctypes.string_at(each, 8) for each in pointers))
        return (OK,)


_only = cache(Driver)  # compiled functions keep their kernels, so every test must see the same GPU


@contextmanager
def emulated():
    """Puts the emulator in the driver's place, and gives it. With EINLOOM_TEST_GPU set, leaves the real GPU there."""
    if os.environ.get("EINLOOM_TEST_GPU"):
        yield None
        return
    with ExitStack() as patches:
        for name in dir(Driver):
            if name.startswith("cu"):
                patches.enter_context(mock.patch.object(real, name, getattr(_only(), name)))
        # With no room to spare in a block, an access past the end of a tensor shows.
        patches.enter_context(mock.patch.object(memory, "block_size", lambda size: max(size + -size % 4, 4)))
        patches.callback(driver.bindings.cache_clear)
        driver.bindings.cache_clear()
        yield _only()
