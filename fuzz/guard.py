"""Memory next to unreadable pages, so that an access past either end of a buffer crashes."""

import ctypes
import math
import mmap
import sys
from functools import partial

import numpy as np

from einloom.runtime import buffers

POISON = 0x7F  # a huge number in every dtype, or NaN
_mprotect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)


def fenced(shape, dtype, at_start):
    """An array of poison that starts, or else ends, at an unreadable page."""
    size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    block = buffers.Block(inner + 2 * page, np.uint8, mmap.mmap(-1, inner + 2 * page))
    block.is_shared, block.copies = False, {}
    for start in (0, page + inner):
        assert _mprotect(block.ctypes.data + start, page, 0) == 0
    block[page : page + inner] = POISON
    return np.ndarray(shape, dtype, block, page if at_start else page + inner - size)


class Fence:
    """Stands in for einloom's allocator for the rest of the process, for results and workspaces alike."""

    at_start = False

    def __init__(self):
        usual = buffers.allocator
        for name, module in list(sys.modules.items()):
            if name.startswith("einloom.") and vars(module).get("allocator") is usual:
                module.allocator = partial(partial, self.array)

    def array(self, shape, dtype):
        return fenced(shape, dtype, self.at_start)
