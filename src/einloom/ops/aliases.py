"""Other names for operators. They are imports, which editors follow to the docstring."""

from einloom.ops.create import asarray as as_tensor
from einloom.ops.dynamic import nonzero as argwhere
from einloom.ops.join import cat as concat
from einloom.ops.join import cat as concatenate
from einloom.ops.logic import ge as greater_equal
from einloom.ops.logic import gt as greater
from einloom.ops.logic import le as less_equal
from einloom.ops.logic import lt as less
from einloom.ops.logic import ne as not_equal
from einloom.ops.pointwise import abs as absolute
from einloom.ops.pointwise import clamp as clip
from einloom.ops.pointwise import div as divide
from einloom.ops.pointwise import div as true_divide
from einloom.ops.pointwise import mul as multiply
from einloom.ops.pointwise import neg as negative
from einloom.ops.pointwise import sub as subtract
from einloom.ops.special import acos as arccos
from einloom.ops.special import asin as arcsin
from einloom.ops.special import atan as arctan
from einloom.ops.special import atan2 as arctan2
from einloom.ops.view import detach as stop_gradient
from einloom.ops.view import movedim as moveaxis
from einloom.ops.view import split as split_with_sizes
from einloom.ops.view import split as unsafe_split
from einloom.ops.view import split as unsafe_split_with_sizes
from einloom.ops.view import transpose as swapaxes
from einloom.ops.view import transpose as swapdims

__all__ = [
    "absolute", "arccos", "arcsin", "arctan", "arctan2", "argwhere", "as_tensor", "clip", "concat", "concatenate",
    "divide", "greater", "greater_equal", "less", "less_equal", "moveaxis", "multiply", "negative", "not_equal",
    "split_with_sizes", "stop_gradient", "subtract", "swapaxes", "swapdims", "true_divide", "unsafe_split",
    "unsafe_split_with_sizes",
]  # fmt: skip
