"""Packed copies of weights. Each is kept with the memory that it was made from, until that is written or shared."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import lru_cache

from einloom.codegen.machine import host_target
from einloom.compiler.pipeline import make_plan
from einloom.ir.graph import Node
from einloom.runtime.buffers import Array, allocator, private_block
from einloom.runtime.executable import Argument, load

MAX_BYTES = 4  # the copies of a block may take this many times its size

_word_at = ctypes.c_size_t.from_address


@lru_cache(1024)
def _packer(packing: Node, shift: int) -> Callable[[Array], Array]:
    run = load(make_plan(host_target(), packing.sources, [packing]), [Argument(shift=shift)])
    new = allocator(packing.shape, packing.dtype.numpy)

    def pack(array: Array) -> Array:
        run(array, made := new())
        return made

    return pack


def packed(array: Array, packing: Node, shift: int) -> Array:
    """What the formula `packing` gives for the memory that starts `shift` bytes from `array`."""
    if (block := private_block(array)) is None:
        return _packer(packing, shift)(array)
    key = _word_at(id(array) + object.__basicsize__).value + shift, packing  # the first field is the data's address
    if (found := block.copies.get(key)) is None:
        if sum(each.nbytes for each in list(block.copies.values())) >= MAX_BYTES * block.nbytes:
            block.copies.clear()
        found = block.copies[key] = _packer(packing, shift)(array)
    return found
