"""The building blocks of einloom's random numbers."""

from einloom.ops.random import bits_to_uniform, fresh_key, threefry4x32

__all__ = ["bits_to_uniform", "fresh_key", "threefry4x32"]
