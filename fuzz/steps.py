"""The kinds of line that a program may have. Each takes the generator and an operand."""

import math

from fuzz.generate import MAX_SIZE, Memory, need
from fuzz.reference import DTYPES, INTEGERS, largest

STEPS = []


def step(weight):
    return lambda function: STEPS.extend([function] * weight) or function


def _key(g, x):
    """A basic index."""

    def part(size):
        if size and g.chance(0.2):
            return str(g.between(-size, size - 1))
        start, stop = (g.between(0, size // 2), g.between(size // 2, size + 1))
        return g.pick([":", ":", f"{start}:", f":{stop}", f"{start}:{stop}", f"{start}::{g.between(2, 5)}", ":-1"])

    count = g.between(0, x.ndim)
    parts = [*map(part, x.shape[:count]), "..."] if g.chance(0.6) else ["...", *map(part, x.shape[count:])]
    if g.chance(0.1):
        parts.insert(g.between(0, len(parts)), "None")
    return ", ".join(parts)


def _places(g, size, shape, low=0):
    need(size)
    return g.input(shape, "int64", g.rng.integers(low, size, shape))


def _factors(g, size):
    factor = g.pick([n for n in range(1, 40) if size % n == 0])
    return tuple(g.random.sample([factor, size // factor], 2))


def _slice_of(g, x, dim, length):
    start = g.between(0, x.shape[dim] - length)
    return f".narrow({dim}, {start}, {length})"


@step(4)
def index(g, x):
    g.define(f"{x}[{_key(g, x)}]", base=x)


@step(4)
def view(g, x):
    dim, other = g.dim(x), g.dim(x)
    choices = [
        f"transpose({dim}, {other})",
        f"permute({g.random.sample(range(x.ndim), x.ndim)})",
        f"movedim({dim}, {other})",
        f"unsqueeze({dim})",
        f"squeeze({dim})",
        f"diagonal({g.between(-2, 2)}, {dim}, {other})",
        f"unflatten({dim}, {_factors(g, x.shape[dim])})",
        f"chunk({g.between(1, 3)}, {dim})[-1]",
    ]
    g.define(f"{x}.{g.pick(choices)}", base=x)


@step(2)
def repeating_view(g, x):
    if g.chance(0.5):
        shape = [g.size(5) for _ in range(x.ndim < 4)] + [g.size(9) if size == 1 else size for size in x.shape]
        return g.define(f"{x}.expand({shape})", base=x, repeats=True)
    need(x.ndim < 5)
    g.define(f"{x}.unfold({g.dim(x)}, {g.between(1, 4)}, {g.between(1, 3)})", base=x, repeats=True)


@step(2)
def reshape(g, x):
    """Whether these share memory depends on strides, which differ from PyTorch's, so neither side is written later."""
    choices = [(f"{x}.reshape({_factors(g, x.size)})", None), (f"{x}.flatten({g.dim(x)})", None)]
    choices += [(f"{x}[::-1]", f"{x}.flip(0)"), (f"{x}[..., ::-2]", f"{x}.flip(-1)[..., ::2]")]
    g.define(*g.pick(choices), base=x)
    x.memory.depth = None


@step(3)
def rearrange(g, x):
    dim = g.dim(x)
    choices = [
        f"{x}.flip({g.dims(x)})",
        f"{x}.roll({g.between(-9, 9)}, {dim})",
        f"{x}.repeat({[g.between(1, 2) for _ in x.shape]})",
        f"{x}.repeat_interleave({g.between(1, 3)}, {dim})",
        f"{x}.{g.pick(['tril', 'triu'])}({g.between(-2, 2)})",
        f"F.pad({x}, {[g.between(-1, 3) for _ in range(2 * g.between(1, x.ndim))]}, value=1)",
        f"F.pad({x}[None], {[g.between(0, 2) for _ in range(2 * max(x.ndim - 1, 1))]}, "
        f"{g.pick(['reflect', 'replicate'])!r})",
        f"{x}.clone(memory_format=el.contiguous_format).view({_factors(g, x.size)})",
    ]
    g.define(g.pick(choices))


@step(2)
def join(g, x):
    dim, shape, function = g.dim(x), list(x.shape), g.pick(["cat", "cat", "stack"])
    if function == "cat" and g.chance(0.7):
        shape[dim] = g.size(20)
    parts = [x, g.partner(shape, broadcast=False), x][: g.between(2, 3)]
    g.define(f"el.{function}([{', '.join(map(str, g.random.sample(parts, len(parts))))}], {dim})")


@step(2)
def convert(g, x):
    dtype = g.pick(DTYPES)
    if x.is_float and "int" in dtype:  # out of range, the result is undefined
        need(not g.depth and largest(x.value) < 128 and (dtype[0] != "u" or bool((x.value >= 0).all())))
    g.define(f"{x}.to(el.{dtype}, copy=True)")


@step(6)
def arithmetic(g, x):
    y = g.pick([2, 3, 1.0, -2.0, True]) if g.chance(0.25) else g.partner(x.shape)
    a, b = g.random.sample([x, y], 2)
    g.define(g.pick([f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"{a} * {b}", f"-{x}", f"{x} ** 2"]))


@step(4)
def piecewise(g, x):
    y = g.partner(x.shape)
    g.need_exact()
    compare = f"{x} {g.pick(['<', '<=', '==', '!=', '>'])} {y}"
    choices = [compare, f"el.where({compare}, {x}, {y})", f"{x}.masked_fill({compare}, 1)", f"{x}.clamp(0, 2)"]
    choices += [f"el.maximum({x}, {y})", f"el.minimum({x}, {y})", f"{x}.abs()", f"{x}.relu()", f"{x}.sign()"]
    choices += [f"el.logical_xor({x}, {y})", f"{x} % 3", f"{x}.fmod(2)"]
    if not (x.is_float or y.is_float):
        choices += [f"{x} & {y}", f"{x} | {y}", f"{x} ^ {y}", f"~{x}", f"{x} // ({y} | 1)", f"{x} << 2", f"{x} >> 1"]
    g.define(g.pick(choices))


@step(3)
def smooth(g, x):
    need(largest(x.value) < 50)
    choices = [f"{x}.{name}()" for name in ("tanh", "sigmoid", "sin", "cos", "exp", "erf", "atan")]
    choices += [f"({x} * {x} + 1.0).{name}()" for name in ("log", "sqrt", "rsqrt", "reciprocal")]
    g.define(g.pick([*choices, f"F.gelu({x})", f"F.silu({x})", f"F.softplus({x})", f"{x} / 3"]), rounds=True)


@step(3)
def total(g, x):
    need(x.dtype != "uint64")  # PyTorch sums it as int64, which cannot hold it
    choices = [f"sum({g.dims(x)}, {g.chance(0.4)})"] * 3 + ["sum()", f"cumsum({g.dim(x)})"]
    g.define(f"{x}.{g.pick(choices)}")


@step(3)
def select(g, x):
    g.need_exact()
    dim, keep = g.dim(x), g.chance(0.4)
    choices = [f"{name}({g.dims(x)}, {keep})" for name in ("amax", "amin")]
    choices += [f"{name}({dim}, {keep})" for name in ("argmax", "argmin")]
    choices += [f"ne(0).{name}({dim}, {keep})" for name in ("any", "all")]
    choices += [f"{name}({dim})[{g.between(0, 1)}]" for name in ("max", "min", "cummax")]
    choices += [f"sort(dim={dim}, descending={keep}, stable=True)[{g.between(0, 1)}]", "argmax()"]
    if not g.depth:  # which of equal values these take is not specified, and a gradient would tell
        choices += [f"topk({g.between(0, 5)}, {dim}, {keep}).values", f"median({dim}).values"]
    call = g.pick(choices)
    # PyTorch's median reads the wrong elements along an expanded dimension.
    g.define(f"{x}.{call}", f"{x}.contiguous().{call}" if call.startswith("median") else None)


@step(3)
def statistic(g, x):
    need(x.is_float and largest(x.value) < 50)
    dim, dims, keep = g.dim(x), g.dims(x), g.chance(0.4)
    if g.chance(0.12):  # PyTorch's own variance loses digits as the terms grow in number
        terms = math.prod(x.shape[each] for each in dims)
        squares = f"(({x} - {x}.mean({dims}, True)) ** 2).sum({dims}, {keep})"
        need(terms > 1)
        return g.define(f"{x}.var({dims}, keepdim={keep})", f"{squares} / {terms - 1}", rounds=True)
    choices = [f"{x}.{name}({dim})" for name in ("softmax", "log_softmax", "logcumsumexp")]
    choices += [f"{x}.{name}({dims}, keepdim={keep})" for name in ("mean", "logsumexp")]
    choices += [f"F.layer_norm({x}, {x.shape[-1:]}, eps=0.5)", f"({x} * {x} + 1).norm(2, {dim})"]
    text = g.pick([*choices, f"({x} / 4).cos().prod({dim})"])
    need("logcumsumexp" not in text or x.dtype != "float64" or x.shape[dim] < 1000)  # past that, PyTorch drifts
    g.define(text, rounds=True)


@step(4)
def product(g, x):
    need(x.ndim)
    other = g.size(min(MAX_SIZE // max(x.size // max(x.shape[-1], 1), 1), 300))
    if g.chance(0.6):
        batch = x.shape[:-2] * g.between(0, 1)
        y = g.partner(g.pick([(*batch, x.shape[-1], other)] * 3 + [x.shape[-1:]]), x.dtype, False)
        return g.define(f"{x} @ {y}")
    need(x.ndim > 1 and x.size * other < 10 * MAX_SIZE)
    y, rows = g.input((other, x.shape[-1]), x.dtype), f"{x}.unsqueeze(-2)"
    if g.chance(0.5):
        text = f"el.einsum('... d, k d -> ... k', {x}, {y}, combine=lambda a, b: (a - b) * (a - b))"
        need(x.is_float)
        return g.define(text, f"(({rows} - {y}) ** 2).sum(-1)")
    g.need_exact()
    g.define(f"({rows} + {y}).amax(-1)")


@step(3)
def window(g, x):
    need(x.is_float and x.size and 2 <= x.ndim <= 4)
    rank = min(x.ndim - 1, 2)
    kernel, stride = ([g.between(1, 3) for _ in range(rank)] for _ in range(2))
    padding, channels, kind = [g.between(0, size // 2) for size in kernel], x.shape[-rank - 1], g.between(0, 5)
    if kind < 3:
        filters, transposed = g.between(1, 20), kind == 2
        weight = g.input([*[filters, channels][:: -1 if transposed else 1], *kernel], x.dtype)
        name = f"conv{'_transpose' * transposed}{rank}d"
        g.define(f"F.{name}({x}, {weight}, None, {stride}, {padding}, dilation={g.between(1, 2)})")
    elif kind == 3:
        g.need_exact()
        g.define(f"F.max_pool{rank}d({x}, {kernel}, {stride}, {padding}, ceil_mode={g.chance(0.3)})")
    elif kind == 4:
        g.define(f"F.avg_pool{rank}d({x}, {kernel}, {stride}, {padding}, {g.chance(0.3)})", rounds=True)
    else:
        g.define(f"F.adaptive_avg_pool{rank}d({x}, {[g.between(1, 9) for _ in kernel]})", rounds=True)


@step(3)
def look_up(g, x):
    dim = g.dim(x) % x.ndim
    size, kind, shape = x.shape[dim], g.between(0, 4), [*x.shape[:dim], g.size(20), *x.shape[dim + 1 :]]
    if kind == 0:
        g.define(f"{x}[{':, ' * dim}{_places(g, size, g.pick([[shape[dim]], [2, 3]]), -size)}]")
    elif kind == 1:
        g.define(f"{x}.gather({dim}, {_places(g, size, shape)})")
    elif kind == 2:
        g.define(f"{x}.index_select({dim}, {_places(g, size, [shape[dim]])})")
    elif kind == 3:
        g.define(f"{x}.scatter_add({dim}, {_places(g, size, shape)}, {g.partner(shape, x.dtype, False)})")
    else:
        g.define(f"{x}[{':, ' * dim}{_places(g, size, [], -size)}]", base=x)


@step(3)
def assign(g, x):
    key = _key(g, x)
    shape = eval(f"value[{key}].shape", {"value": x.value})
    symbol = g.pick(["=", "=", "+=", "*="])
    if g.chance(0.2):
        return g.write(x, f"{x}[{key}] {symbol} {g.between(0, 2)}")
    y = g.partner(shape)
    need(x.is_float or not y.is_float)
    g.write(x, f"{x}[{key}] {symbol} {{}}", y)


@step(2)
def overlap(g, x):
    """A write that reads the same memory somewhere else."""
    dim = g.dim(x)
    length = g.between(x.shape[dim] // 2, x.shape[dim])
    to, source = _slice_of(g, x, dim, length), "{}" + _slice_of(g, x, dim, length)
    source += g.pick(["", "", f".flip({dim})", f".sum({dim}, True)", f".transpose({dim}, {g.dim(x)})"])
    g.write(x, f"{x}{to}.{g.pick(['copy_', 'add_', 'mul_', 'sub_'])}({source})", x)


@step(3)
def history(g, x):
    """Writes to part of a tensor, with copies of the values that it has in between."""
    for _ in range(g.between(2, 3)):
        g.used = [x]
        g.pick([assign, overlap, scatter])(g, x)
        if g.chance(0.6):
            g.define(f"{x}.clone()")


@step(1)
def exchange(g, x):
    """Two tensors take each other's values, one of them changed in part."""
    y = g.partner(x.shape, x.dtype, False)
    need(y.memory.depth == x.memory.depth == g.depth and not (x.repeats or y.repeats))
    g.define(f"{x}.clone()")
    spare = g.variables[-1]
    g.write(spare, f"{spare}[{_key(g, x)}] = 1")
    g.write(x, f"{x}.copy_({{}})", y)
    g.write(y, f"{y}.copy_({{}})", spare)


@step(3)
def update(g, x):
    y, kind = g.partner(x.shape), g.between(0, 3)
    need(x.is_float or not y.is_float)
    if kind == 0:
        g.write(x, f"{x}.{g.pick(['add_', 'mul_', 'copy_'])}({{}})", y)
    elif kind == 1:
        need(x.dtype != "bool" and x.size)
        call = f"el.{g.pick(['add', 'mul'])}({{}}, {{}}"
        g.write(x, f"{call}, out={x})", g.partner(x.shape, x.dtype, False), y, reference=f"{x}.copy_({call}))")
    elif kind == 2:
        need(y.is_exact)
        g.write(x, f"{x}.masked_fill_({{}} > 0, 2)", y)
    else:
        need(x.ndim > 1 and x.size and x.shape[-1] < 300)
        square = g.partner([x.shape[-1]] * 2, x.dtype, False)
        g.write(x, f"el.matmul({{}}, {{}}, out={x})", x, square, reference=f"{x}.copy_({{}} @ {{}})")


@step(2)
def scatter(g, x):
    dim = g.dim(x) % x.ndim
    size, kind = x.shape[dim], g.between(0, 2)
    shape = [*x.shape[:dim], g.between(0, min(size, 20)), *x.shape[dim + 1 :]]
    if kind == 0:
        places = g.input([shape[dim]], "int64", g.rng.permutation(size)[: shape[dim]])
        g.write(x, f"{x}[{':, ' * dim}{places}] = {{}}", g.partner(shape, x.dtype))
    elif kind == 1:
        places = g.input([shape[dim]], g.pick(INTEGERS[:2]), g.rng.integers(0, max(size, 1), shape[dim]))
        g.write(x, f"{x}.index_add_({dim}, {places}, {{}})", g.partner(shape, x.dtype, False))
    else:
        source = g.partner(shape[:dim] + shape[dim + 1 :], x.dtype)
        g.write(x, f"{x}[{':, ' * dim}{_places(g, size, [], -size)}] = {{}}", source)


@step(3)
def derivative(g, x):
    need(x.is_float and g.depth < 3)
    kind = g.pick(["grad", "grad", "jvp", "vjp"])
    with g.function((x, x.memory)) as (name, _, y):
        need(y.is_float)
        g.finish(f"({y} * {y} * {g.partner(y.shape, y.dtype)}).sum()" if kind == "grad" else y)
    if kind == "grad":
        call = f"el.grad({name})({{}})"
    elif kind == "jvp":  # PyTorch widens the tangent of a 0-d tensor
        call = f"el.jvp({name}, ({{}},), ({g.partner(x.shape, x.dtype, False)} + 1,))[1].to(el.{y.dtype})"
    else:
        call = f"el.vjp({name}, {{}})[1]({g.partner(y.shape, y.dtype, False)})[0]"
    g.define(call.format(x) + " + 0", call.format(f"{x}.clone()") + " + 0", rounds=True)


@step(2)
def vmap(g, x):
    dim = g.dim(x)
    need(x.size and g.depth < 3)
    with g.function((f"{x}.select({dim}, 0)", x.memory)) as (name, _, y):
        need(y.size * x.shape[dim] <= MAX_SIZE)
        g.finish(y)
    out = g.between(0, y.ndim)  # PyTorch misplaces it when the result does not depend on the argument
    reference = f"el.vmap({name}, {dim})({x}).movedim(0, {out}).clone()"
    g.define(f"el.vmap({name}, {dim}, {out})({x}).clone()", reference, rounds=True)


@step(1)
def scan(g, x):
    need(x.is_float and x.ndim and 0 < x.shape[0] < 20 and g.depth < 3)
    start = g.partner(x.shape[1:], x.dtype, False)
    rounded = Memory(None, max(x.memory.epsilon, start.memory.epsilon, math.ulp(1)))
    with g.function((start, rounded), (f"{x}[0]", x.memory)) as (name, (carry, row), y):
        need(y.size * x.shape[0] <= MAX_SIZE)
        change = f"{y}.to(el.{x.dtype})" + ".mean()" * (y.shape != carry.shape)
        g.finish(f"({carry} * {row} / 4 + {change}).tanh(), {y}")
    g.define(f"el.scan({name}, {start}, {x}, {g.chance(0.3)})[{g.between(0, 1)}].clone()", rounds=True)
