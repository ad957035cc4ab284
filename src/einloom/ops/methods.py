"""The methods and Python operators of `Tensor`. Each is one of the functions, or is derived from one here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from einloom.core.dlpack import dlpack_device, to_dlpack
from einloom.core.formula import store_result
from einloom.core.layout import MemoryFormat
from einloom.core.operators import operator, pointwise_operator
from einloom.core.tensor import Tensor
from einloom.ops import (
    activation,
    cast,
    cumulative,
    dynamic,
    index,
    join,
    linalg,
    logic,
    matrices,
    naming,
    pointwise,
    quantiles,
    reduce,
    samplers,
    shuffle,
    special,
    statistics,
    ufuncs,
)
from einloom.ops import gather as gathers
from einloom.ops import norm as norms
from einloom.ops import scatter as scatters
from einloom.ops import softmax as softmaxes
from einloom.ops import sort as sorts
from einloom.ops import storage as storages
from einloom.ops import view as views

Method = Callable[..., Tensor]
Infix = Callable[[Any, Any], Tensor]


@functools.cache
def _in_place(function: Any) -> Method:
    def write(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return store_result(input, function(input, *args, **kwargs))

    functools.update_wrapper(write, function, updated=())
    write.__name__, write.__doc__ = f"{function.__name__}_", f"`{function.__name__}`, in place.\n\n{function.__doc__}"
    return (pointwise_operator if function.is_pointwise else operator)(write)


def _infix(function: Any) -> Infix:
    return function.binary


def _reflected(function: Method) -> Infix:
    return _infix(pointwise_operator(lambda input, other: function(other, input)))


def _arithmetic(function: Method) -> tuple[Infix, Infix, Infix]:
    """The methods behind `tensor + other`, `other + tensor` and `tensor += other`."""
    return _infix(function), _reflected(function), _infix(_in_place(function))


class Methods:
    """Type checkers see this as a base of `Tensor`; at run time `install` copies its entries there.

    `name = name_ = function` also declares the in-place form. Editors show it as `function`, and `install` derives it.
    """

    __getitem__: ClassVar[Callable[[Any, Any], Tensor]] = index.getitem
    __setitem__: ClassVar[Callable[[Any, Any, Any], None]] = index.setitem
    __array_ufunc__, __array_function__ = ufuncs.apply, ufuncs.apply_function
    __dlpack__: ClassVar[Callable[..., Any]] = to_dlpack
    __dlpack_device__ = dlpack_device

    @property
    def T(self: Any) -> Tensor:
        """A view with the dimensions reversed."""
        return views.permute(self, *range(self.ndim - 1, -1, -1))

    @property
    def mT(self: Any) -> Tensor:
        """A view with the last two dimensions swapped."""
        return views.transpose(self, -2, -1)

    def fill_(self: Any, value: Any) -> Tensor:
        """Overwrites every element with one value."""
        return index.copy_(self, value)

    def zero_(self: Any) -> Tensor:
        """Overwrites every element with 0."""
        return index.copy_(self, 0)

    def cpu(self: Any, memory_format: MemoryFormat | None = None) -> Tensor:
        """The tensor on the CPU: itself if it is there, or else a copy, which waits for the GPU."""
        if memory_format is None and type(self._array) is np.ndarray:
            return self
        return cast.to(self, device="cpu", memory_format=memory_format)

    def cuda(
        self: Any, device: Any = None, non_blocking: bool = False, memory_format: MemoryFormat | None = None
    ) -> Tensor:
        """The tensor on a GPU: itself if it is there, or else a copy."""
        if device is None:
            device = self.device if self.is_cuda else "cuda"
        return cast.to(self, device=device, non_blocking=non_blocking, memory_format=memory_format)

    def where(self: Any, condition: Any, other: Any) -> Tensor:
        """This tensor where `condition` is true, and `other` elsewhere."""
        return pointwise.where(condition, self, other)

    def __contains__(self: Any, value: Any) -> bool:
        return bool((self == value).any())

    __pos__ = special.positive

    copy_ = index.copy_
    clone = cast.clone
    to = cast.to
    view = views.strict_view
    expand = views.expand
    contiguous = views.contiguous
    flip = join.flip
    rename, refine_names, align_to = naming.rename, naming.refine_names, naming.align_to
    cummax, cummin, logcumsumexp = cumulative.cummax, cumulative.cummin, cumulative.logcumsumexp
    cumprod = cumprod_ = cumulative.cumprod
    cumsum = cumsum_ = cumulative.cumsum
    gather, index_select, topk = gathers.gather, gathers.index_select, gathers.topk
    take, unfold, as_strided, pin_memory = gathers.take, views.unfold, storages.as_strided, storages.pin_memory
    storage, storage_offset, set_ = storages.storage, storages.storage_offset, storages.set_
    resize_, resize_as_, as_strided_scatter = storages.resize_, storages.resize_as_, storages.as_strided_scatter
    std, var, norm, dist = statistics.std, statistics.var, norms.norm, norms.dist
    sort, argsort, median, nonzero = sorts.sort, sorts.argsort, sorts.median, dynamic.nonzero
    unique, unique_consecutive, bincount = dynamic.unique, dynamic.unique_consecutive, dynamic.bincount
    repeat, repeat_interleave, tile = shuffle.repeat, shuffle.repeat_interleave, shuffle.tile
    roll, rot90, frexp, fmax, fmin = shuffle.roll, shuffle.rot90, special.frexp, special.fmax, special.fmin
    random_, uniform_, normal_ = samplers.random_, samplers.uniform_, samplers.normal_
    bernoulli, multinomial = samplers.bernoulli, samplers.multinomial
    kthvalue, nanmedian, quantile = quantiles.kthvalue, quantiles.nanmedian, quantiles.quantile
    masked_select, diagonal_scatter = scatters.masked_select, scatters.diagonal_scatter
    select_scatter, slice_scatter = scatters.select_scatter, scatters.slice_scatter
    renorm = renorm_ = norms.renorm
    addmm = addmm_ = linalg.addmm
    index_add = index_add_ = scatters.index_add
    index_copy = index_copy_ = scatters.index_copy
    index_fill = index_fill_ = scatters.index_fill
    masked_scatter = masked_scatter_ = scatters.masked_scatter
    put = put_ = scatters.put
    scatter = scatter_ = scatters.scatter
    scatter_add = scatter_add_ = scatters.scatter_add
    scatter_reduce = scatter_reduce_ = scatters.scatter_reduce
    tril = tril_ = matrices.tril
    triu = triu_ = matrices.triu
    acos = acos_ = special.acos
    acosh = acosh_ = special.acosh
    addcdiv = addcdiv_ = special.addcdiv
    addcmul = addcmul_ = special.addcmul
    asin = asin_ = special.asin
    asinh = asinh_ = special.asinh
    atan = atan_ = special.atan
    atan2 = atan2_ = special.atan2
    atanh = atanh_ = special.atanh
    copysign = copysign_ = special.copysign
    cosh = cosh_ = special.cosh
    deg2rad = deg2rad_ = special.deg2rad
    erfc = erfc_ = special.erfc
    exp2 = exp2_ = special.exp2
    frac = frac_ = special.frac
    heaviside = heaviside_ = special.heaviside
    hypot = hypot_ = special.hypot
    lerp = lerp_ = special.lerp
    log10 = log10_ = special.log10
    logit = logit_ = special.logit
    nan_to_num = nan_to_num_ = special.nan_to_num
    rad2deg = rad2deg_ = special.rad2deg
    signbit = special.signbit
    sinh = sinh_ = special.sinh
    tan = tan_ = special.tan
    xlogy = xlogy_ = special.xlogy
    broadcast_to = views.broadcast_to
    chunk = views.chunk
    detach = views.detach
    diagonal = views.diagonal
    flatten = views.flatten
    movedim = views.movedim
    narrow = views.narrow
    permute = views.permute
    reshape = views.reshape
    select = views.select
    split = views.split
    squeeze = views.squeeze
    t = views.t
    transpose = views.transpose
    unbind = views.unbind
    unflatten = views.unflatten
    unsqueeze = views.unsqueeze

    all = reduce.all
    amax = reduce.amax
    amin = reduce.amin
    aminmax = reduce.aminmax
    any = reduce.any
    argmax = reduce.argmax
    argmin = reduce.argmin
    logsumexp = reduce.logsumexp
    max = reduce.max
    mean = reduce.mean
    min = reduce.min
    nanmean = reduce.nanmean
    nansum = reduce.nansum
    prod = reduce.prod
    sum = reduce.sum
    bmm = linalg.bmm
    dot = linalg.dot
    matmul = linalg.matmul
    mm = linalg.mm
    mv = linalg.mv
    outer = linalg.outer
    softmax = softmaxes.softmax
    log_softmax = softmaxes.log_softmax

    abs = abs_ = pointwise.abs
    add = add_ = pointwise.add
    ceil = ceil_ = pointwise.ceil
    clamp = clamp_ = pointwise.clamp
    cos = cos_ = pointwise.cos
    div = div_ = pointwise.div
    erf = erf_ = pointwise.erf
    exp = exp_ = pointwise.exp
    expm1 = expm1_ = pointwise.expm1
    floor = floor_ = pointwise.floor
    floor_divide = floor_divide_ = pointwise.floor_divide
    fmod = fmod_ = pointwise.fmod
    log = log_ = pointwise.log
    log1p = log1p_ = pointwise.log1p
    log2 = log2_ = pointwise.log2
    logaddexp = pointwise.logaddexp
    masked_fill = masked_fill_ = pointwise.masked_fill
    maximum = pointwise.maximum
    minimum = pointwise.minimum
    mul = mul_ = pointwise.mul
    neg = neg_ = pointwise.neg
    pow = pow_ = pointwise.pow
    reciprocal = reciprocal_ = pointwise.reciprocal
    remainder = remainder_ = pointwise.remainder
    round = round_ = pointwise.round
    rsqrt = rsqrt_ = pointwise.rsqrt
    sign = sign_ = pointwise.sign
    sin = sin_ = pointwise.sin
    sqrt = sqrt_ = pointwise.sqrt
    square = square_ = pointwise.square
    sub = sub_ = pointwise.sub
    tanh = tanh_ = pointwise.tanh
    trunc = trunc_ = pointwise.trunc
    relu = relu_ = activation.relu
    sigmoid = sigmoid_ = activation.sigmoid
    bitwise_and = bitwise_and_ = logic.bitwise_and
    bitwise_left_shift = bitwise_left_shift_ = logic.bitwise_left_shift
    bitwise_not = bitwise_not_ = logic.bitwise_not
    bitwise_or = bitwise_or_ = logic.bitwise_or
    bitwise_right_shift = bitwise_right_shift_ = logic.bitwise_right_shift
    bitwise_xor = bitwise_xor_ = logic.bitwise_xor
    eq = eq_ = logic.eq
    ge = ge_ = logic.ge
    gt = gt_ = logic.gt
    isfinite = logic.isfinite
    isinf = logic.isinf
    isnan = logic.isnan
    le = le_ = logic.le
    logical_and = logical_and_ = logic.logical_and
    logical_not = logical_not_ = logic.logical_not
    logical_or = logical_or_ = logic.logical_or
    logical_xor = logical_xor_ = logic.logical_xor
    lt = lt_ = logic.lt
    ne = ne_ = logic.ne

    __add__, __radd__, __iadd__ = _arithmetic(add)
    __sub__, __rsub__, __isub__ = _arithmetic(sub)
    __mul__, __rmul__, __imul__ = _arithmetic(mul)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(div)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(remainder)
    __pow__, __rpow__, __ipow__ = _arithmetic(pow)
    __and__, __rand__, __iand__ = _arithmetic(bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(bitwise_right_shift)
    __matmul__, __rmatmul__ = _infix(matmul), _reflected(matmul)
    __lt__, __le__, __gt__, __ge__ = _infix(lt), _infix(le), _infix(gt), _infix(ge)
    __eq__: Any = _infix(eq)
    __ne__: Any = _infix(ne)
    __neg__, __abs__, __invert__ = neg, abs, bitwise_not


def install(methods: type) -> None:
    """Gives `Tensor` the entries of a class."""
    members = vars(methods)
    for name, member in members.items():
        if name.endswith("_") and name[:-1] in members and members[name[:-1]] is member:
            setattr(Tensor, name, _in_place(member))
        elif name not in ("__module__", "__doc__", "__dict__", "__weakref__", "__hash__", "__annotations__"):
            setattr(Tensor, name, member)


install(Methods)
