"""Python operators for scalar values, shared by graph expressions and loop values."""

from __future__ import annotations

from typing import Any, Self

from einloom.ir.dtype import SIGNED, DType


class Arithmetic:
    """Spells scalar operations as operators. `==` keeps its identity meaning: use `eq`."""

    dtype: DType

    def call(self, name: str, *operands: Any) -> Self:
        """The operation `name` on `operands`. Python numbers take the dtype of the values beside them."""
        raise NotImplementedError

    def cast(self, dtype: DType) -> Self:
        raise NotImplementedError

    def bitcast(self, dtype: DType) -> Any:
        raise NotImplementedError

    def order_key(self) -> Any:
        """A signed integer of the same width that sorts as this does, with NaN last and the two zeros equal."""
        signed = SIGNED[self.dtype.bits]
        if not self.dtype.is_floating_point:
            return self.cast(signed) if self.dtype.is_signed else self.cast(signed) ^ signed.lowest
        bits = (self + 0.0).bitcast(signed)
        return self.isnan().where(signed.highest, (bits < 0).where(bits ^ signed.highest, bits))

    def apply(self, name: str, *others: Any) -> Self:
        return self.call(name, self, *others)

    def where(self, chosen: Any, otherwise: Any) -> Self:
        return self.call("where", self, chosen, otherwise)

    def eq(self, other: Any) -> Self:
        return self.call("eq", self, other)

    def ne(self, other: Any) -> Self:
        return self.call("ne", self, other)

    def isnan(self) -> Self:
        return self.ne(self)

    def maximum(self, other: Any) -> Self:
        return self.call("maximum", self, other)

    def minimum(self, other: Any) -> Self:
        return self.call("minimum", self, other)

    def __add__(self, other: Any) -> Self:
        return self.call("add", self, other)

    def __radd__(self, other: Any) -> Self:
        return self.call("add", other, self)

    def __sub__(self, other: Any) -> Self:
        return self.call("sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self.call("sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self.call("mul", self, other)

    def __rmul__(self, other: Any) -> Self:
        return self.call("mul", other, self)

    def __truediv__(self, other: Any) -> Self:
        return self.call("div", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self.call("div", other, self)

    def __neg__(self) -> Self:
        return self.call("neg", self)

    def __abs__(self) -> Self:
        return self.call("abs", self)

    def __lt__(self, other: Any) -> Self:
        return self.call("lt", self, other)

    def __le__(self, other: Any) -> Self:
        return self.call("le", self, other)

    def __gt__(self, other: Any) -> Self:
        return self.call("lt", other, self)

    def __ge__(self, other: Any) -> Self:
        return self.call("le", other, self)

    def __and__(self, other: Any) -> Self:
        return self.call("and", self, other)

    def __or__(self, other: Any) -> Self:
        return self.call("or", self, other)

    def __xor__(self, other: Any) -> Self:
        return self.call("xor", self, other)

    def __invert__(self) -> Self:
        return self.call("not", self)

    def __lshift__(self, other: Any) -> Self:
        return self.call("shl", self, other)

    def __rshift__(self, other: Any) -> Self:
        return self.call("shr", self, other)


def operand_dtype(name: str, operands: tuple[Any, ...]) -> DType:
    """The dtype that the operands of an operation share. The selector of `where` is not one of them."""
    values = operands[1:] if name == "where" else operands
    return next(value.dtype for value in values if isinstance(value, Arithmetic))
