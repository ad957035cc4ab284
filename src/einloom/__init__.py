"""Tensors as index formulas: differentiated, fused and compiled to machine code through LLVM."""

from importlib import import_module as _import_module
from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi
from typing import TYPE_CHECKING
from typing import Any as _Any

from einloom import conversions as _conversions  # noqa: F401
from einloom import nested as nested
from einloom import nn as nn
from einloom import optim as optim
from einloom import random as random
from einloom import sparse as sparse
from einloom.checkpoint import *
from einloom.core.autodiff import grad as grad
from einloom.core.autodiff import jvp as jvp
from einloom.core.autodiff import value_and_grad as value_and_grad
from einloom.core.autodiff import vjp as vjp
from einloom.core.control import scan as scan
from einloom.core.control import vmap as vmap
from einloom.core.dlpack import from_dlpack as from_dlpack
from einloom.core.explain import explain as explain
from einloom.core.explain import label as label
from einloom.core.formula import broadcast_shapes as broadcast_shapes
from einloom.core.formula import result_type as result_type
from einloom.core.jit import jit as jit
from einloom.core.kind import TensorLayout as layout
from einloom.core.layout import MemoryFormat as memory_format
from einloom.core.tensor import Tensor as Tensor
from einloom.core.tensor import TraceError as TraceError
from einloom.ir import dtype as _dtypes
from einloom.ir.dtype import promote_types as promote_types
from einloom.nn.parameter import param as param
from einloom.notation.einsum import *
from einloom.notation.parse import NotationError as NotationError
from einloom.ops.activation import *
from einloom.ops.aliases import *
from einloom.ops.arrange import *
from einloom.ops.batchnorm import *
from einloom.ops.cast import *
from einloom.ops.compare import *
from einloom.ops.create import *
from einloom.ops.cumulative import *
from einloom.ops.dynamic import *
from einloom.ops.dynamic import where as where  # Jedi ignores `__all__`, and would find another first
from einloom.ops.gather import *
from einloom.ops.join import *
from einloom.ops.linalg import *
from einloom.ops.logic import *
from einloom.ops.matrices import *
from einloom.ops.norm import *
from einloom.ops.nuclear import *
from einloom.ops.pointwise import *
from einloom.ops.quantiles import *
from einloom.ops.query import *
from einloom.ops.random import *
from einloom.ops.reduce import *
from einloom.ops.samplers import *
from einloom.ops.scatter import *
from einloom.ops.shuffle import *
from einloom.ops.softmax import *
from einloom.ops.sort import *
from einloom.ops.special import *
from einloom.ops.statistics import *
from einloom.ops.storage import *
from einloom.ops.view import *
from einloom.quantized.fake import *
from einloom.quantized.tensor import *
from einloom.quantized.tensor import QuantizedType as _QuantizedType
from einloom.runtime.cache import cache_info as cache_info
from einloom.runtime.device import as_device as _as_device
from einloom.runtime.threads import get_num_threads as get_num_threads
from einloom.runtime.threads import set_num_threads as set_num_threads
from einloom.sparse.create import sparse_coo_tensor as sparse_coo_tensor
from einloom.sparse.create import sparse_csr_tensor as sparse_csr_tensor
from einloom.sparse.products import hspmm as hspmm

if TYPE_CHECKING:  # for editors; `__getattr__` imports these
    from einloom import aten as aten
    from einloom import cuda as cuda
    from einloom import distributed as distributed
    from einloom.interop.autograd import to_torch as to_torch

__version__ = "0.1.0"

dtype = _dtypes.DType
device = _as_device
bool = _dtypes.bool_
uint8, uint32, uint64 = _dtypes.uint8, _dtypes.uint32, _dtypes.uint64
int8, int16, int32, int64 = _dtypes.int8, _dtypes.int16, _dtypes.int32, _dtypes.int64
float16, bfloat16, float32, float64 = _dtypes.float16, _dtypes.bfloat16, _dtypes.float32, _dtypes.float64
half, float, double, int, long = float16, float32, float64, int32, int64
contiguous_format, preserve_format = memory_format.contiguous_format, memory_format.preserve_format
channels_last, channels_last_3d = memory_format.channels_last, memory_format.channels_last_3d
strided, sparse_coo, sparse_csr, jagged = layout.strided, layout.sparse_coo, layout.sparse_csr, layout.jagged
qint8, quint8, qint32 = _QuantizedType.qint8, _QuantizedType.quint8, _QuantizedType.qint32

_ADVICE = {  # for the names of PyTorch that are missing on purpose
    **dict.fromkeys(
        ("no_grad", "inference_mode", "enable_grad", "set_grad_enabled"),
        "only `grad` and its relatives record, so leave it out. Inside them, `.detach()` stops a gradient",
    ),
    **dict.fromkeys(("FloatTensor", "LongTensor"), "use `tensor(data, dtype=...)`"),
    "autograd": "use `grad`, `vjp` or `jvp` on a function",
    "compile": "use `jit`",
}


def __getattr__(name: str) -> _Any:
    """What needs an optional dependency, or would only slow the start of most programs, is imported at first use."""
    if name in ("aten", "cuda", "distributed"):
        return _import_module(f"einloom.{name}")
    if name == "to_torch":
        return _import_module("einloom.interop.autograd").to_torch
    advice = f": {_ADVICE[name]}" if name in _ADVICE else ""
    raise AttributeError(f"module 'einloom' has no attribute {name!r}{advice}")
