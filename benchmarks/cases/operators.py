"""Every family of operators, forward and gradient, small and large."""

from functools import partial

import numpy as np

from benchmarks.case import Case, Formula, einloom, jax, torch

# Name, operands, the formula for einloom and PyTorch, and for JAX where it has the operator. A formula that starts
# with ! has no gradient. In the operands, m is a matrix, t its transpose, v a row of it, i indexes its rows, k is a
# matrix of small integers, p a set of points, x a batch of images, w and d their full and depthwise filters, and c one
# value a channel.
FORMULAS = [
    ("pointwise/add", "m m", "a + b", "a + b"),
    ("pointwise/add-transposed", "m t", "a + b.T", "a + b.T"),
    ("pointwise/where", "m m", "lib.where(a > 0, a, b)", "jnp.where(a > 0, a, b)"),
    ("pointwise/exp", "m", "a.exp()", "jnp.exp(a)"),
    ("pointwise/bits", "k k", "!(a << 2) ^ b", "(a << 2) ^ b"),
    ("activation/gelu", "m", "F.gelu(a)", "lib.nn.gelu(a, approximate=False)"),
    ("activation/softplus", "m", "F.softplus(a)", "lib.nn.softplus(a)"),
    ("activation/elu", "m", "F.elu(a)", "lib.nn.elu(a)"),
    ("activation/softmax", "m", "a.softmax(1)", "lib.nn.softmax(a)"),
    ("reduce/sum", "m", "a.sum()", "a.sum()"),
    ("reduce/sum-rows", "m", "a.sum(1)", "a.sum(1)"),
    ("reduce/sum-columns", "m", "a.sum(0)", "a.sum(0)"),
    ("reduce/var-rows", "m", "a.var(1)", "a.var(1, ddof=1)"),
    ("reduce/var-columns", "m", "a.var(0)", "a.var(0, ddof=1)"),
    ("reduce/norm", "m", "a.norm()", "jnp.linalg.norm(a)"),
    ("reduce/argmax", "m", "!a.argmax(1)", "a.argmax(1)"),
    ("reduce/median", "m", "a.median(1).values", None),
    ("reduce/topk", "m", "a.topk(10).values", "lib.lax.top_k(a, 10)[0]"),
    ("reduce/cumsum", "m", "a.cumsum(1)", "a.cumsum(1)"),
    ("loss/huber", "m m", "F.huber_loss(a, b)", None),
    (
        "loss/soft-margin",
        "m m",
        "F.soft_margin_loss(a, b.detach())",
        "lib.nn.softplus(-a * lib.lax.stop_gradient(b)).mean()",
    ),
    (
        "loss/cross-entropy",
        "t i",
        "F.cross_entropy(a, b)",
        "-jnp.take_along_axis(lib.nn.log_softmax(a), b[:, None], 1).mean()",
    ),
    (
        "pool/max",
        "x",
        "F.max_pool2d(a, 2)",
        "lib.lax.reduce_window(a, -np.inf, lib.lax.max, *[(1, 1, 2, 2)] * 2, 'VALID')",
    ),
    ("pool/average", "x", "F.avg_pool2d(a, 3, 2, 1)", None),
    ("pool/adaptive", "x", "F.adaptive_avg_pool2d(a, (6, 11))", None),
    ("pad/reflect", "x", "F.pad(a, (2, 2, 2, 2), 'reflect')", "jnp.pad(a, [(0, 0)] * 2 + [(2, 2)] * 2, 'reflect')"),
    ("pad/constant", "x", "F.pad(a, (1, 1, 1, 1))", "jnp.pad(a, [(0, 0)] * 2 + [(1, 1)] * 2)"),
    ("resample/bilinear", "x", "F.interpolate(a, scale_factor=1.5, mode='bilinear')", None),
    ("resample/bicubic", "x", "F.interpolate(a, scale_factor=1.5, mode='bicubic')", None),
    ("resample/nearest", "x", "F.interpolate(a, scale_factor=2)", "a.repeat(2, 2).repeat(2, 3)"),
    ("norm/batch", "x c", "F.batch_norm(a, None, None, b, b, True).relu()", None),
    ("norm/layer", "m v", "F.layer_norm(a, b.shape, b, b)", "lib.nn.standardize(a) * b + b"),
    ("conv/3x3", "x w", "F.conv2d(a, b, padding=1)", "lib.lax.conv(a, b, (1, 1), 'SAME')"),
    ("conv/strided", "x w", "F.conv2d(a, b, stride=2)", "lib.lax.conv(a, b, (2, 2), 'VALID')"),
    ("conv/depthwise", "x d", "F.conv2d(a, b, padding=1, groups=len(b))", None),
    ("conv/transposed", "x w", "F.conv_transpose2d(a[:, :, :20, :20], b, stride=2)", None),
    ("distance/cdist", "p p", "lib.cdist(a, b)", "jnp.sqrt(((a[:, None] - b) ** 2).sum(-1))"),
    ("distance/pdist", "p", "F.pdist(a)", None),
    ("linalg/matvec", "m v", "a @ b", "a @ b"),
    ("linalg/addmm", "p p", "lib.addmm(a[:, 0], a, b.T)", "a[:, 0] + a @ b.T"),
    ("linalg/nuclear", "p", "a.norm('nuc')", "jnp.linalg.norm(a, 'nuc')"),
    ("shape/flip", "m", "a.flip(0, 1)", "a[::-1, ::-1]"),
    ("shape/roll", "m", "a.roll((3, 5), (0, 1))", "jnp.roll(a, (3, 5), (0, 1))"),
    ("shape/pixel-shuffle", "x", "F.pixel_shuffle(a, 2)", None),
    ("shape/cat", "m m", "lib.cat([a, b], 1)", "jnp.concatenate([a, b], 1)"),
    ("index/select", "m i", "a.index_select(0, b)", "a[b]"),
    ("index/fill", "m i", "a.index_fill(0, b[:20], 1.0)", "a.at[b[:20]].set(1.0)"),
    ("index/masked-fill", "m", "a.masked_fill(a > 1, 0.0)", "jnp.where(a > 1, 0, a)"),
    ("index/sort", "m", "a.sort(1).values", None),
    ("unique/values", "k", "!lib.unique(a, return_counts=True)", None),
    ("create/zeros", "m", "!lib.zeros_like(a)", "jnp.zeros_like(a)"),
    ("storage/clone", "m", "!a.clone()", None),
    ("storage/to-half", "m", "!a.to(lib.float16)", "a.astype('float16')"),
    ("storage/channels-last", "x", "!a.clone(memory_format=lib.channels_last)", None),
]
# The same formulas, called eagerly by ATen's names.
IN_ATEN = {
    "pointwise/add": "aten.add.Tensor(a, b)",
    "pointwise/add-transposed": "aten.add.Tensor(a, aten.t(b))",
    "pointwise/where": "aten.where(aten.gt(a, 0), a, b)",
    "pointwise/exp": "aten.exp(a)",
    "pointwise/bits": "aten.bitwise_xor(aten.bitwise_left_shift(a, 2), b)",
    "activation/gelu": "aten.gelu(a)",
    "activation/softplus": "aten.softplus(a)",
    "activation/elu": "aten.elu(a)",
    "activation/softmax": "aten._softmax(a, 1, False)",
    "reduce/sum": "aten.sum(a)",
    "reduce/sum-rows": "aten.sum.dim_IntList(a, [1])",
    "reduce/sum-columns": "aten.sum.dim_IntList(a, [0])",
    "reduce/var-rows": "aten.var.correction(a, [1], correction=1)",
    "reduce/var-columns": "aten.var.correction(a, [0], correction=1)",
    "reduce/norm": "aten.linalg_vector_norm(a)",
    "reduce/argmax": "aten.argmax(a, 1)",
    "reduce/median": "aten.median.dim(a, 1)[0]",
    "reduce/topk": "aten.topk(a, 10)[0]",
    "reduce/cumsum": "aten.cumsum(a, 1)",
    "loss/huber": "aten.huber_loss(a, b)",
    "loss/soft-margin": "aten.soft_margin_loss(a, b)",
    "loss/cross-entropy": "aten.nll_loss(aten._log_softmax(a, 1, False), b)",
    "pool/max": "aten.max_pool2d_with_indices(a, [2, 2])[0]",
    "pool/average": "aten.avg_pool2d(a, [3, 3], [2, 2], [1, 1])",
    "pool/adaptive": "aten._adaptive_avg_pool2d(a, [6, 11])",
    "pad/reflect": "aten.reflection_pad2d(a, [2, 2, 2, 2])",
    "pad/constant": "aten.constant_pad_nd(a, [1, 1, 1, 1])",
    "resample/bilinear": "aten.upsample_bilinear2d.vec(a, None, False, [1.5, 1.5])",
    "resample/bicubic": "aten.upsample_bicubic2d.vec(a, None, False, [1.5, 1.5])",
    "resample/nearest": "aten.upsample_nearest2d.vec(a, None, [2.0, 2.0])",
    "norm/batch": "aten.relu(aten.native_batch_norm(a, b, b, None, None, True, 0.1, 1e-5)[0])",
    "norm/layer": "aten.native_layer_norm(a, b.shape, b, b, 1e-5)[0]",
    "conv/3x3": "aten.convolution(a, b, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)",
    "conv/strided": "aten.convolution(a, b, None, [2, 2], [0, 0], [1, 1], False, [0, 0], 1)",
    "conv/depthwise": "aten.convolution(a, b, None, [1, 1], [1, 1], [1, 1], False, [0, 0], len(b))",
    "conv/transposed": "aten.convolution(a[:, :, :20, :20], b, None, [2, 2], [0, 0], [1, 1], True, [0, 0], 1)",
    "distance/cdist": "aten._cdist_forward(a, b, 2.0, None)",
    "distance/pdist": "aten._pdist_forward(a)",
    "linalg/matvec": "aten.mv(a, b)",
    "linalg/addmm": "aten.addmm(aten.select(a, 1, 0), a, aten.t(b))",
    "linalg/nuclear": "aten.nuclear_norm(a)",
    "shape/flip": "aten.flip(a, [0, 1])",
    "shape/roll": "aten.roll(a, [3, 5], [0, 1])",
    "shape/pixel-shuffle": "aten.pixel_shuffle(a, 2)",
    "shape/cat": "aten.cat([a, b], 1)",
    "index/select": "aten.index_select(a, 0, b)",
    "index/fill": "aten.index_fill(a, 0, aten.slice(b, 0, 0, 20), 1.0)",
    "index/masked-fill": "aten.masked_fill(a, aten.gt(a, 1), 0.0)",
    "index/sort": "aten.sort(a, 1)[0]",
    "unique/values": "aten._unique2(a, True, False, True)[::2]",
    "create/zeros": "aten.zeros_like(a)",
    "storage/clone": "aten.clone(a)",
    "storage/to-half": "aten._to_copy(a, dtype=lib.float16)",
    "storage/channels-last": "aten.clone(a, memory_format=lib.channels_last)",
}
EAGER_ONLY = ("unique/",)  # the size of the result depends on the data


def _operands(rng, large):
    def size(big, small):
        return int(rng.integers(*(big if large else small)))

    rows, columns, side = size((1300, 1600), (30, 50)), size((1300, 1600), (70, 130)), size((45, 56), (13, 16))
    batch, channels = size((12, 20), (2, 3)), 4 * size((10, 15), (3, 4))
    return {
        "m": (rows, columns),
        "t": (columns, rows),
        "v": (columns,),
        "p": (size((900, 1100), (30, 50)), size((50, 80), (10, 20))),
        "i": lambda rng: rng.integers(0, rows, columns),
        "k": lambda rng: rng.integers(0, 1000, (rows, columns), np.int32),
        "x": (batch, channels, side, side),
        "w": (channels, channels, 3, 3),
        "d": (channels, 1, 3, 3),
        "c": (channels,),
    }


def _bound(source, count):
    def bind(lib):
        names = {"lib": lib, "np": np, "F": getattr(lib.nn, "functional", None), "jnp": getattr(lib, "numpy", None)}
        names["aten"] = getattr(lib, "aten", None)
        return eval(f"lambda {', '.join('ab'[:count])}: {source.removeprefix('!')}", names)

    return Formula(bind)


def _gradient(bound, places, eager=False):
    """The gradient of the sum of squares, by the floating-point operands."""

    def bind(lib):
        function = bound.bind(lib)

        def loss(*operands):
            return (function(*operands) ** 2).sum()

        def with_autograd(*operands):
            leaves = [each.detach().requires_grad_() if n in places else each for n, each in enumerate(operands)]
            return lib.autograd.grad(loss(*leaves), [leaves[n] for n in places], materialize_grads=True)

        return with_autograd if eager else getattr(lib, "func", lib).grad(loss, places)

    return Formula(bind)


def _on_arrays(bound, compiled):
    def runner(*arrays):
        import einloom as el

        return partial(el.jit(bound.bind(el)) if compiled else bound.bind(el), *arrays)

    return runner


def _forward_runners(name, ours, count):
    compiles = not name.startswith(EAGER_ONLY)
    return {
        "einloom": einloom(ours, compiles),
        "einloom eager": compiles and einloom(ours, compiled=False),
        "einloom aten": einloom(_bound(IN_ATEN[name], count), compiled=False),
        "einloom numpy": _on_arrays(ours, compiles),
        "torch": torch(ours),
        "torch.compile": compiles and torch(ours, compiled=True),
    }


def _gradient_runners(ours, theirs, places):
    return {
        "einloom": einloom(_gradient(ours, places)),
        "torch": torch(_gradient(ours, places, eager=True)),
        "torch.compile": torch(_gradient(ours, places), compiled=True),
        "jax": theirs and jax(_gradient(theirs, places)),
    }


def _case(name, inputs, runners, **options):
    return Case(name, 0.9, inputs, {library: runner for library, runner in runners.items() if runner}, **options)


def cases(rng):
    for size in ("small", "large"):
        kinds = _operands(rng, size == "large")
        for name, letters, source, in_jax in FORMULAS:
            inputs = tuple(kinds[letter] for letter in letters.split())
            ours, theirs = (each and _bound(each, len(inputs)) for each in (source, in_jax))
            places = tuple(n for n, each in enumerate(inputs) if not callable(each))
            nbytes = 4 * sum(np.prod(inputs[place]) for place in places)
            runners = _forward_runners(name, ours, len(inputs)) | {"jax": theirs and jax(theirs)}
            yield _case(f"{name}-{size}", inputs, runners, nbytes=nbytes)
            if not source.startswith("!"):
                runners = _gradient_runners(ours, theirs, places)
                yield _case(f"{name}-gradient-{size}", inputs, runners, nbytes=2 * nbytes, tolerance=1e-3)
