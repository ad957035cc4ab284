"""What native code needs to work with Python's objects: their fields, and calls of the C API."""

from __future__ import annotations

from einloom.ir.dtype import DType, bool_, int64
from einloom.ir.loops import POINTER, Builder, Cells, Value

# Words of any object, of a list, and of a NumPy array. Its rank and its flags are the low halves of theirs.
TYPE = 1
LIST_SIZE, LIST_ITEMS = 2, 3
DATA, DIMENSIONS, DESCRIPTOR, FLAGS = 2, 4, 7, 8


class Words(Cells):
    """An array of 64-bit words, which threads may share."""

    def address(self, place: Value | int) -> Value:
        return self[place].cast(POINTER)

    def atomic(self, op: str, place: int, *operands: Value | int) -> Value:
        return self.builder.effect("atomic", [self.at(place), *map(self.builder.value, operands)], int64, 1, op)


def call(builder: Builder, name: str, *arguments: Value, result: DType | None = None) -> Value:
    """Calls a function of this module or of the process."""
    return builder.effect("call", arguments, result or bool_, 1 if result else 0, name)


def is_null(pointer: Value) -> Value:
    return pointer.cast(int64).eq(0)


def new_reference(pointer: Value) -> Value:
    call(pointer.builder, "Py_IncRef", pointer)
    return pointer


def release(*pointers: Value) -> None:
    """Gives up references. Any of them may be null."""
    for pointer in pointers:
        call(pointer.builder, "Py_DecRef", pointer)


def fastcall(name: str) -> tuple[Builder, Words, Words, Value]:
    """Starts a builtin. With the builder come the words of its `self`, its arguments, and their number."""
    b = Builder(name, [POINTER, POINTER, int64])
    return b, Words(Words(b.parameters[0]).address(DATA)), Words(b.parameters[1]), b.parameters[2]
