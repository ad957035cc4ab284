"""One GPU: its context, its cache of memory, and the errors that its kernels have yet to report."""

from __future__ import annotations

import ctypes
import gc
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from einloom.runtime.cuda.driver import NOT_READY, STREAM, CudaError, OutOfMemoryError, bindings, call, failure
from einloom.runtime.device import Device

Complaints = Sequence[Callable[[int], Exception]]

OLDEST = (7, 0)  # the compute capability that brought independent threads and atomic halves
MIN_BLOCK = 512
MAX_UNREPORTED = 1024  # programs with checks that may run between two synchronisations


def block_size(nbytes: int) -> int:
    """Nearby sizes share blocks, at a cost of at most an eighth."""
    unit = max(MIN_BLOCK, 1 << max(nbytes.bit_length() - 4, 0))
    return max(-(-nbytes // unit), 1) * unit


class Gpu:
    """Inside `with gpu:`, this thread alone uses the GPU, and its context is the current one."""

    def __init__(self, device: Device) -> None:
        count = call("cuDeviceGetCount")
        if (device.index or 0) >= count:
            raise CudaError(f"there is no device {str(device)!r}: this machine has {count} GPU{'s' * (count != 1)}")
        self.device, self.handle = device, call("cuDeviceGet", device.index)
        self.name = call("cuDeviceGetName", 256, self.handle).partition(b"\0")[0].decode()
        self.capability = self._capability("MAJOR"), self._capability("MINOR")
        if self.capability < OLDEST:
            raise CudaError(f"the {self.name} has compute capability {self.capability}, and einloom needs {OLDEST}")
        # The primary context is the one that PyTorch and CuPy use, so their pointers are valid here.
        self.context = call("cuDevicePrimaryCtxRetain", self.handle)
        self.lock = threading.RLock()
        self.functions: dict[str, Any] = {}
        self.free: dict[int, list[int]] = defaultdict(list)
        self.reserved = 0
        self.unreported: dict[int, tuple[Complaints, list[int]]] = {}
        self.in_flight: deque[tuple[Any, Any]] = deque()
        with self:
            # The first check to fail leaves its program's ticket, its own number and its word here.
            self.status = int(call("cuMemAlloc", MIN_BLOCK))
            self._clear_status()

    def _capability(self, part: str) -> int:
        attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}")
        return call("cuDeviceGetAttribute", attribute, self.handle)

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self.context)
        self.lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self.lock.release()
        bindings().cuCtxPopCurrent()

    def _clear_status(self) -> None:
        zeros = (ctypes.c_int64 * 3)()
        self.upload(self.status, ctypes.addressof(zeros), ctypes.sizeof(zeros))

    @property
    def allocated(self) -> int:
        return self.reserved - sum(size * len(blocks) for size, blocks in list(self.free.items()))

    def take(self, size: int) -> int:
        """The address of a block. Work runs in order on one stream, so a block is free as soon as it is dropped."""
        try:
            return self.free[size].pop()
        except IndexError:
            pass
        with self:
            try:
                address = self._allocate(size)
            except OutOfMemoryError:
                gc.collect()
                self.empty_cache()
                address = self._allocate(size)
            self.reserved += size
        return address

    def _allocate(self, size: int) -> int:
        try:
            return int(call("cuMemAlloc", min(size, 1 << 62)))
        except OutOfMemoryError:
            free, total = call("cuMemGetInfo")
            raise OutOfMemoryError(
                f"{self.device} is out of memory: {size:,} bytes are needed, and {free:,} of {total:,} are free. "
                f"einloom's tensors hold {self.allocated:,}"
            ) from None

    def empty_cache(self) -> None:
        with self:
            call("cuStreamSynchronize", STREAM)
            self._retire()
            for size, blocks in list(self.free.items()):
                while True:
                    try:
                        address = blocks.pop()
                    except IndexError:
                        break
                    self.reserved -= size
                    call("cuMemFree", address)

    def upload(self, address: int, source: int, nbytes: int) -> None:
        """Copies from the host, which may change its memory as soon as this returns."""
        if nbytes:
            with self:
                call("cuMemcpyHtoD", address, source, nbytes)

    def start_upload(self, address: int, source: int, nbytes: int, owner: Any) -> None:
        """Queues a copy from pinned memory, and keeps its `owner` alive until the copy is done."""
        with self:
            call("cuMemcpyHtoDAsync", address, source, nbytes, STREAM)
            self.in_flight.append((self._event(), owner))
            self._retire()

    def _event(self) -> Any:
        event = call("cuEventCreate", bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        call("cuEventRecord", event, STREAM)
        return event

    def _retire(self) -> None:
        while self.in_flight:
            (status,) = bindings().cuEventQuery(self.in_flight[0][0])
            if status == NOT_READY:
                return
            if status:
                raise failure("cuEventQuery", status)
            call("cuEventDestroy", self.in_flight.popleft()[0])

    def fetch(self, target: int, address: int, nbytes: int) -> None:
        """Copies to the host, once all earlier work is done."""
        if nbytes:
            with self:
                call("cuMemcpyDtoH", target, address, nbytes)

    def download(self, target: int, address: int, nbytes: int) -> None:
        """`fetch`, and then `report`. That retires every ticket, so no program may be partly queued."""
        with self:
            self.fetch(target, address, nbytes)
            self.report()

    def hand_over(self, stream: int) -> None:
        """Has another stream wait for the work so far."""
        with self:
            event = self._event()
            call("cuStreamWaitEvent", stream, event, 0)
            call("cuEventDestroy", event)

    def synchronize(self) -> None:
        with self:
            call("cuCtxSynchronize")
            self._retire()
            self.report()

    def ticket(self, complaints: Complaints, numbers: Iterable[int]) -> int:
        """The number under which a program's checks report. `numbers` gives each one's place in `complaints`."""
        if len(self.unreported) >= MAX_UNREPORTED:
            self.report()
        self.unreported[id(complaints)] = complaints, list(numbers)
        return id(complaints)

    def report(self) -> None:
        """Raises the error of the first check that has failed since the last report."""
        if not self.unreported:
            return
        status = (ctypes.c_int64 * 3)()
        self.fetch(ctypes.addressof(status), self.status, ctypes.sizeof(status))
        (ticket, number, word), unreported, self.unreported = status, self.unreported, {}
        if ticket:
            self._clear_status()
            complaints, numbers = unreported[ticket]
            error = complaints[numbers[number]](word)
            error.add_note(f"An earlier operation on {self.device} met this; the GPU reports when Python waits for it.")
            raise error


_opening = threading.Lock()
opened: dict[Device, Gpu] = {}


def gpu_of(device: Device) -> Gpu:
    if device not in opened:
        with _opening:
            opened[device] = opened.get(device) or Gpu(device)
    return opened[device]
