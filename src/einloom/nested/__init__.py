"""Batches of sequences of different lengths, stored end to end."""

from einloom.nested import operations as _operations  # noqa: F401
from einloom.nested.tensor import (
    Nested,
    as_nested_tensor,
    from_mask,
    from_padded,
    nested_tensor,
    nested_tensor_from_jagged,
    to_padded_tensor,
)

__all__ = [
    "Nested", "as_nested_tensor", "from_mask", "from_padded", "nested_tensor", "nested_tensor_from_jagged",
    "to_padded_tensor",
]  # fmt: skip
