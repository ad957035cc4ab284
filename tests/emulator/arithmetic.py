"""PTX's arithmetic instructions, as NumPy functions over the registers of many threads."""

import ctypes
import operator
from functools import cache

import ml_dtypes
import numpy as np

from einloom.ir.dtype import as_dtype, int64
from einloom.ir.loops import POINTER, Builder, Cells
from einloom.runtime.cache import link

TYPES = {"pred": np.dtype(bool), "bf16": np.dtype(ml_dtypes.bfloat16)}
TYPES |= {f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)}
TYPES |= {f"{k}{bits}": np.dtype(f"{'i' if k == 's' else 'u'}{bits // 8}") for k in "bus" for bits in (8, 16, 32, 64)}
U32 = TYPES["u32"]

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_SAME_TYPE = {
    "add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "rcp": np.reciprocal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "rem": np.fmod,
    "copysign": lambda sign, size: np.copysign(size, sign),
}  # fmt: skip


@cache
def _fused(dtype):
    """NumPy has no multiply-add with one rounding."""
    builder = Builder("fused", [POINTER, int64])
    cells, count = Cells(builder.parameters[0], as_dtype(dtype)), builder.parameters[1]
    with builder.loop(0, count) as loop:
        at = loop.counter
        cells[at] = cells[at].apply("fma", cells[at + count], cells[at + count * 2])
    (address,) = link(f"emulated fma {dtype}", lambda: [builder], ["fused"])
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)


def _fma(a, b, c):
    operands = np.empty((3, max(len(a), len(b), len(c))), a.dtype)
    operands[0], operands[1], operands[2] = a, b, c
    _fused(a.dtype)(operands.ctypes.data, operands.shape[1])
    return operands[0]


def _doubled(dtype):
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _product(mode, dtype):
    if mode == "wide":
        return lambda a, b: a.astype(_doubled(dtype)) * b
    if mode == "hi":
        wide = object if dtype.itemsize == 8 else _doubled(dtype)
        return lambda a, b: (a.astype(wide) * b.astype(wide) >> 8 * dtype.itemsize).astype(dtype)
    return np.multiply


def _quotient(a, b):
    return (a - np.fmod(a, b)) // b


def _shift(function, dtype):
    return lambda a, count: function(a, np.minimum(count, 8 * dtype.itemsize).astype(dtype))


def _funnel(left, wraps):
    def shifted(low, high, count):
        both, count = high.astype(np.uint64) << 32 | low, count & 31 if wraps else np.minimum(count, 32)
        return ((both << count) >> 32 if left else both >> count).astype(U32)

    return shifted


def _field(a, start, length):
    bits = 8 * a.itemsize
    return (a << (bits - start - length).astype(a.dtype)) >> (bits - length).astype(a.dtype)


def _with_field(field, a, start, length):
    mask = ((a.dtype.type(1) << length.astype(a.dtype)) - 1) << start.astype(a.dtype)
    return a & ~mask | (field << start.astype(a.dtype)) & mask


def _permuted(a, b, selector):
    both, result = b.astype(np.uint64) << 32 | a, 0
    for place in range(4):
        nibble = selector >> 4 * place
        byte = both >> (nibble & 7) * 8 & 255
        result = result | np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result.astype(U32)


def _comparison(name, dtype):
    if dtype.kind in "iu":
        return _COMPARISONS[name]
    if name in ("nan", "num"):
        return lambda a, b: ((a != a) | (b != b)) == (name == "nan")
    if name.endswith("u"):
        return lambda a, b: _COMPARISONS[name[:-1]](a, b) | (a != a) | (b != b)
    return lambda a, b: _COMPARISONS[name](a, b) & (a == a) & (b == b)


def _conversion(to, source, modes):
    rounded = next((_ROUNDINGS[mode] for mode in modes if mode in _ROUNDINGS), None)
    if rounded is None or to.kind not in "iu":
        return lambda x: (rounded(x) if rounded else x).astype(to)

    def saturated(x):
        whole, limits = np.nan_to_num(rounded(x).astype(np.float64)), np.iinfo(to)
        return np.where(whole >= limits.max, to.type(limits.max), np.maximum(whole, limits.min).astype(to))

    return saturated


def instruction(name, modes, types):
    """A function for an instruction, and the types of its operands; the last of those serves for any more."""
    dtype = types[-1]
    if name in _SAME_TYPE:
        return _SAME_TYPE[name], [dtype]
    match name:
        case "mul":
            return _product(modes[0], dtype), [dtype]
        case "mad":
            product, addend = _product(modes[0], dtype), _doubled(dtype) if modes[0] == "wide" else dtype
            return lambda a, b, c: product(a, b) + c, [dtype, dtype, addend]
        case "fma":
            return _fma, [dtype]
        case "div":
            return _quotient if dtype.kind in "iu" else np.divide, [dtype]
        case "max" | "min":
            keeping, dropping = (np.maximum, np.fmax) if name == "max" else (np.minimum, np.fmin)
            best = keeping if "NaN" in modes else dropping
            return (lambda a, b: np.maximum(best(a, b), 0)) if "relu" in modes else best, [dtype]
        case "shl" | "shr":
            return _shift(np.left_shift if name == "shl" else np.right_shift, dtype), [dtype, U32]
        case "shf":
            return _funnel(modes[0] == "l", modes[1] == "wrap"), [U32]
        case "bfe":
            return _field, [dtype, U32]
        case "bfi":
            return _with_field, [dtype, dtype, U32]
        case "prmt" if not modes:
            return _permuted, [U32]
        case "selp":
            return lambda a, b, test: np.where(test, a, b), [dtype, dtype, TYPES["pred"]]
        case "setp" if len(modes) == 1:
            return _comparison(modes[0], dtype), [dtype]
        case "cvt" if set(modes) <= {"rn", *_ROUNDINGS}:
            return _conversion(*types, modes), [dtype]
        case "mov" | "cvta":
            return lambda x: x, [dtype]
    raise NotImplementedError(f"the emulator lacks the instruction {name} {modes}")
