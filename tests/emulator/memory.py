"""A GPU's main memory, and the shared memory of the blocks that are running."""

import numpy as np

BASE = 1 << 44  # nothing of the host's is mapped here, so code that reads a GPU's pointer crashes
POISON = 0x7B


class Fault(AssertionError):
    """What a GPU would stop at, or get wrong without stopping."""


def _aligned(addresses, size):
    if (addresses & (size - 1)).any():
        raise Fault(f"an access of {size} bytes is not aligned")


class Global:
    def __init__(self, capacity):
        self.bytes, self.sizes, self.bounds = np.zeros(capacity, np.uint8), {}, None

    def allocate(self, size):
        """The first gap that has room, with space on either side that belongs to nothing."""
        start = 256
        for other in sorted(self.sizes):
            if start + size + 256 <= other:
                break
            start = (other + self.sizes[other] + 511) // 256 * 256
        if start + size > len(self.bytes):
            return None
        self.sizes[start], self.bounds = size, None
        self.bytes[start : start + size] = POISON
        return BASE + start

    def free(self, address):
        del self.sizes[address - BASE]
        self.bounds = None

    def checked(self, addresses, size):
        if self.bounds is None:
            starts = sorted(self.sizes)
            self.bounds = np.array(starts), np.array([-(1 << 63), *(start + self.sizes[start] for start in starts)])
        offsets = addresses.astype(np.int64) - BASE
        if (offsets + size > self.bounds[1][np.searchsorted(self.bounds[0], offsets, "right")]).any():
            raise Fault(f"an access of {size} bytes lies outside every allocation")
        return offsets

    def region(self, address, size):
        (start,) = self.checked(np.array([address]), size)
        return self.bytes[start : start + size]

    def cells(self, threads, addresses, dtype, count, writes):
        """The memory as `dtype`, and the position in it of each thread's first element."""
        _aligned(addresses, dtype.itemsize * count)
        return self.bytes.view(dtype), self.checked(addresses, dtype.itemsize * count) // dtype.itemsize


class Shared:
    """Remembers which thread has written and which has read each byte since its block's last barrier."""

    NOBODY, SEVERAL = -1, -2

    def __init__(self, blocks, threads, size):
        self.threads, self.size, self.pitch = threads, size, -(-size // 16) * 16
        self.bytes = np.full(blocks * self.pitch, POISON, np.uint8)
        self.users = np.full((2, blocks, self.pitch), self.NOBODY, np.int32)

    def barrier(self, blocks):
        self.users[:, blocks] = self.NOBODY

    def cells(self, threads, addresses, dtype, count, writes):
        _aligned(addresses, dtype.itemsize * count)
        if (addresses > self.size - dtype.itemsize * count).any():
            raise Fault("an access lies outside shared memory")
        offsets = threads // self.threads * self.pitch + addresses.astype(np.int64)
        writer, reader = self.users.reshape(2, -1)
        for element in range(count):
            places = offsets + element * dtype.itemsize
            for earlier in (writer[places], reader[places]) if writes else (writer[places],):
                if ((earlier != self.NOBODY) & (earlier != threads)).any():
                    raise Fault("two threads race in shared memory: there is no barrier between them")
            own = writer if writes else reader
            before = own[places]
            own[places] = threads
            shared = (own[places] != threads) | ((before != self.NOBODY) & (before != threads))
            if writes and shared.any():
                raise Fault("two threads write one place in shared memory")
            own[places[shared]] = self.SEVERAL
        return self.bytes.view(dtype), offsets // dtype.itemsize
