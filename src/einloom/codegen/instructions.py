"""LLVM's spelling of types, constants and scalar operations. No fast-math flag is ever set."""

from __future__ import annotations

import struct
from typing import Any

from einloom.ir.dtype import DType, bool_, float32, float64
from einloom.ir.loops import POINTER

# operation: its instruction for floats, for signed integers, and for unsigned integers and bools
BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", None, None),
    "quotient": (None, "sdiv", "udiv"),
    "fmod": ("frem", "srem", "urem"),
    "and": (None, "and", "and"),
    "or": (None, "or", "or"),
    "xor": (None, "xor", "xor"),
    "shl": (None, "shl", "shl"),
    "shr": (None, "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "ordered": ("fcmp ord", None, None),
}
INTRINSICS = {
    "abs": ("fabs", None, None),
    "maximum": (None, "smax", "umax"),
    "minimum": (None, "smin", "umin"),
    "muladd": ("fmuladd", None, None),
    "round": ("roundeven", None, None),
    **{name: (name, None, None) for name in ("fma", "sqrt", "floor", "ceil", "trunc", "copysign")},
}


def spelling(table: dict[str, Any], op: str, dtype: DType) -> str | None:
    return table[op][{"f": 0, "i": 1}.get(dtype.kind, 2)] if op in table else None


def scalar_type(dtype: DType) -> str:
    """Half types travel as integers."""
    special = {POINTER: "ptr", bool_: "i1", float32: "float", float64: "double"}
    return special.get(dtype) or f"i{dtype.bits}"


def vector_of(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def mangled(scalar: str, lanes: int) -> str:
    name = {"float": "f32", "double": "f64", "ptr": "p0"}.get(scalar, scalar)
    return name if lanes == 1 else f"v{lanes}{name}"


def literal(number: Any, dtype: DType) -> str:
    if dtype is POINTER:
        return "null"
    if dtype is bool_:
        return "true" if number else "false"
    if dtype in (float32, float64):
        return "0x" + struct.pack(">d", number).hex()
    if dtype.is_floating_point:
        return str(int.from_bytes(dtype.numpy.type(number).tobytes(), "little"))
    return str(number)


def constant(number: Any, dtype: DType, lanes: int) -> str:
    scalar = scalar_type(dtype)
    if isinstance(number, tuple):
        return "<" + ", ".join(f"{scalar} {literal(each, dtype)}" for each in number) + ">"
    return literal(number, dtype) if lanes == 1 else f"splat ({scalar} {literal(number, dtype)})"
