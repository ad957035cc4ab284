"""Native code for the start of every warm call: it makes the call's key, and tries the versions under that key.

A key has a part for each argument. Run-time values (tensors, floats and sometimes ints) are *leaves*, which the
version is called with.

| Argument | Part |
|---|---|
| A `Tensor` or a row-major NumPy array | Its layout |
| A tensor of a subclass | `(class, layout)` |
| A number that is a leaf | Its class |
| Any other int | Itself |
| A value of a class in `STATIC` | `(class, value)` |
| A tuple or a list | `(class, *parts)` |
| A keyword argument | `(name, part)` |
| Anything else | What `OTHER(value, leaves)` returns |

The functions return a new reference, or null if there is an exception.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from einloom.ir.dtype import bool_, int32, int64
from einloom.ir.loops import POINTER, Builder, Value
from einloom.runtime import cpython
from einloom.runtime.cpython import Words, call, fastcall, is_null, new_reference, release

# The `self` of the builtins. First come objects. `ROW_MAJOR(dtype, shape, writable)` gives a layout or None.
TENSOR, ARRAY, OPEN, MISS, ACTIVE, STATIC, OTHER, ROW_MAJOR, SHAPE, ZERO = range(10)
# Then whether ints are leaves, and the words of a tensor's fields.
INTEGERS, LAYOUT_WORD, ARRAY_WORD, STORAGE_WORD, OFFSET_WORD = range(10, 15)

MAX_DEPTH = 8  # deeper sequences are left to `OTHER`, so that Python's recursion limit covers them
_ROW_MAJOR_AND_ALIGNED, _WRITEABLE = 0x101, 0x400  # NumPy's flags


def _api(b: Builder, name: str, *arguments: Value) -> Value:
    return call(b, name, *arguments, result=POINTER)


def _set_item(b: Builder, items: Value, place: Value | int, item: Value) -> None:
    """Gives a reference to a new tuple."""
    call(b, "PyTuple_SetItem", items, b.value(place), item, result=int32)


def _call_with(b: Builder, function: Value, *arguments: Value) -> Value:
    stack = Words(b.effect("stack", [b.const(8 * len(arguments))], POINTER))
    for place, argument in enumerate(arguments):
        stack[place] = argument
    return _api(b, "PyObject_Vectorcall", function, stack.pointer, b.const(len(arguments)), b.const(0, POINTER))


def _pair() -> Builder:
    """`(first, second)`. It takes over the reference to the second, which may be null."""
    b = Builder("pair", [POINTER] * 2)
    (first, second), made = b.parameters, b.var(b.const(0, POINTER))
    with b.when(~is_null(second)):
        made.set(_api(b, "PyTuple_New", b.const(2)))
    with b.when(is_null(made.get())):
        release(second)
    with b.when(~is_null(made.get())):
        _set_item(b, made.get(), 0, new_reference(first))
        _set_item(b, made.get(), 1, second)
    b.result = made.get()
    return b


def _leaf() -> Builder:
    """Adds a value to the leaves, and gives its part."""
    b = Builder("leaf", [POINTER] * 3)
    leaves, value, part = b.parameters
    added = call(b, "PyList_Append", leaves, value, result=int32).eq(0)
    b.result = new_reference(added.where(part, b.const(0, POINTER)))
    return b


def _array_part() -> Builder:
    """Wraps a row-major array as a tensor. It gives None if the array's dtype has no layout."""
    b = Builder("array_part", [POINTER] * 3)
    settings, array, leaves = Words(b.parameters[0]), Words(b.parameters[1]), b.parameters[2]
    layout, part = b.var(b.const(0, POINTER)), b.var(b.const(0, POINTER))
    shape = _api(b, "PyObject_GetAttr", array.pointer, settings.address(SHAPE))
    with b.when(~is_null(shape)):
        writable = (
            (array[cpython.FLAGS] & _WRITEABLE).ne(0).where(*map(b.symbol, ("_Py_TrueStruct", "_Py_FalseStruct")))
        )
        layout.set(_call_with(b, settings.address(ROW_MAJOR), array.address(cpython.DESCRIPTOR), shape, writable))
    part.set(layout.get())
    with b.when(~is_null(layout.get()) & layout.get().ne(b.symbol("_Py_NoneStruct"))):
        tensor = Words(_api(b, "PyType_GenericAlloc", settings.address(TENSOR), b.const(0)))
        part.set(b.const(0, POINTER))
        with b.when(~is_null(tensor.pointer)):
            fields = layout.get(), array.pointer, array.pointer, settings.address(ZERO)
            for word, field in enumerate(fields, LAYOUT_WORD):
                tensor[settings[word]] = new_reference(field)
            part.set(_api(b, "leaf", leaves, tensor.pointer, layout.get()))
        release(tensor.pointer, layout.get())
    release(shape)
    b.result = part.get()
    return b


def _parts() -> Builder:
    """A tuple with the part of each item of a tuple, between `before` and `after` empty places."""
    b = Builder("parts", [POINTER] * 3 + [int64] * 3)
    settings, items, leaves, before, after, depth = b.parameters
    count = call(b, "PyTuple_Size", items, result=int64)
    made = b.var(_api(b, "PyTuple_New", before + count + after))
    with b.loop(0, count) as loop, b.when(~is_null(made.get())):
        part = _api(b, "part", settings, _api(b, "PyTuple_GetItem", items, loop.counter), leaves, depth)
        _set_item(b, made.get(), before + loop.counter, part)
        with b.when(is_null(part)):
            release(made.get())
            made.set(part)
    b.result = made.get()
    return b


def _part() -> Builder:
    b = Builder("part", [POINTER] * 3 + [int64])
    settings, (value, leaves, depth) = Words(b.parameters[0]), b.parameters[1:]
    kind, none = Words(value).address(cpython.TYPE), b.symbol("_Py_NoneStruct")
    part, pending = b.var(b.const(0, POINTER)), b.var(b.const(True, bool_))

    @contextmanager
    def case(test: Value) -> Iterator[None]:
        with b.when(pending.get() & test):
            pending.set(False)
            yield

    def tensor_layout() -> Value:
        return Words(value).address(settings[LAYOUT_WORD])

    with b.when(kind.eq(settings.address(TENSOR))), case(tensor_layout().ne(settings.address(OPEN))):
        part.set(_api(b, "leaf", leaves, value, tensor_layout()))
    with case(kind.eq(b.symbol("PyFloat_Type"))):
        part.set(_api(b, "leaf", leaves, value, kind))
    with case(kind.eq(b.symbol("PyLong_Type"))):
        overflow = b.effect("stack", [b.const(8)], POINTER)
        call(b, "PyLong_AsLongLongAndOverflow", value, overflow, result=int64)
        is_leaf = settings[INTEGERS].ne(0) & b.load(overflow, int32, changing=True).eq(0)
        with b.when(is_leaf):
            part.set(_api(b, "leaf", leaves, value, kind))
        with b.when(~is_leaf):
            part.set(new_reference(value))
    with case((kind.eq(b.symbol("PyTuple_Type")) | kind.eq(b.symbol("PyList_Type"))) & (depth < MAX_DEPTH)):
        items = _api(b, "PySequence_Tuple", value)  # a list could change while it is read
        with b.when(~is_null(items)):
            part.set(_api(b, "parts", settings.pointer, items, leaves, b.const(1), b.const(0), depth + 1))
        with b.when(~is_null(part.get())):
            _set_item(b, part.get(), 0, new_reference(kind))
        release(items)
    with b.when(kind.eq(settings.address(ARRAY))):
        flags = Words(value)[cpython.FLAGS] & _ROW_MAJOR_AND_ALIGNED
        with case(flags.eq(_ROW_MAJOR_AND_ALIGNED)):
            part.set(_api(b, "array_part", settings.pointer, value, leaves))
            with b.when(part.get().eq(none)):
                release(none)
                pending.set(True)
    with b.when(pending.get()), case(call(b, "PySet_Contains", settings.address(STATIC), kind, result=int32).ne(0)):
        part.set(_api(b, "pair", kind, new_reference(value)))
    with (
        b.when(pending.get()),
        b.when(call(b, "PyType_IsSubtype", kind, settings.address(TENSOR), result=int32).ne(0)),
        case(tensor_layout().ne(settings.address(OPEN))),
    ):
        part.set(_api(b, "pair", kind, _api(b, "leaf", leaves, value, tensor_layout())))
    with b.when(pending.get()):
        part.set(_call_with(b, settings.address(OTHER), value, leaves))
    b.result = part.get()
    return b


def _call_key() -> Builder:
    b = Builder("call_key", [POINTER] * 4)
    settings, args, kwargs, leaves = b.parameters
    count = call(b, "PyDict_Size", kwargs, result=int64)
    key = b.var(_api(b, "parts", settings, args, leaves, b.const(0), count, b.const(0)))
    cursor = Words(b.effect("stack", [b.const(24)], POINTER))  # a position, then the name and the value there
    cursor[0] = 0
    with b.loop(0, count) as loop, b.when(~is_null(key.get())):
        call(b, "PyDict_Next", kwargs, *map(cursor.at, range(3)), result=int32)
        part = _api(b, "pair", cursor.address(1), _api(b, "part", settings, cursor.address(2), leaves, b.const(0)))
        _set_item(b, key.get(), call(b, "PyTuple_Size", args, result=int64) + loop.counter, part)
        with b.when(is_null(part)):
            release(key.get())
            key.set(part)
    b.result = key.get()
    return b


def _key() -> Builder:
    """The builtin `key(args, kwargs, leaves)`. It appends to `leaves`."""
    b, settings, given, _ = fastcall("key")
    b.result = _api(b, "call_key", settings.pointer, *map(given.address, range(3)))
    return b


def _recall() -> Builder:
    """The builtin `recall(versions, args, kwargs)`, where `versions` maps a key to a tuple of functions.

    It gives the first of their results that is not `MISS`. Under a trace it tries none of them.
    """
    b, settings, given, _ = fastcall("recall")
    null, miss = b.const(0, POINTER), settings.address(MISS)
    trace = Words(b.effect("stack", [b.const(8)], POINTER))
    call(b, "PyContextVar_Get", settings.address(ACTIVE), null, trace.pointer, result=int32)
    result, leaves, key, versions = (b.var(null) for _ in range(4))
    with b.when(trace.address(0).eq(b.symbol("_Py_NoneStruct"))):
        leaves.set(_api(b, "PyList_New", b.const(0)))
    with b.when(~is_null(leaves.get())):
        key.set(_api(b, "call_key", settings.pointer, given.address(1), given.address(2), leaves.get()))
    with b.when(~is_null(key.get())):
        versions.set(new_reference(_api(b, "PyDict_GetItemWithError", given.address(0), key.get())))
    with b.when(is_null(versions.get())), b.when(is_null(_api(b, "PyErr_Occurred"))):
        result.set(new_reference(miss))
    with b.when(~is_null(versions.get())):
        result.set(new_reference(miss))
        with b.loop(0, call(b, "PyTuple_Size", versions.get(), result=int64)) as loop, b.when(result.get().eq(miss)):
            version, found = _api(b, "PyTuple_GetItem", versions.get(), loop.counter), Words(leaves.get())
            arguments = found.address(cpython.LIST_ITEMS), found[cpython.LIST_SIZE]
            release(miss)
            result.set(_api(b, "PyObject_Vectorcall", version, *arguments, null))
    release(trace.address(0), leaves.get(), key.get(), versions.get())
    b.result = result.get()
    return b


def functions() -> list[Builder]:
    return [_pair(), _leaf(), _array_part(), _parts(), _part(), _call_key(), _key(), _recall()]
