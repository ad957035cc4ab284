"""Single operators and short chains, small and large: under `jit`, eagerly, on NumPy arrays, and as gradients."""

from functools import partial

import numpy as np

from benchmarks.case import Case, einloom, jax, torch


def _jax_conv(lib, x, w, stride=1, groups=1):
    return lib.lax.conv_general_dilated(x, w, (stride,) * 2, [(1, 1)] * 2, feature_group_count=groups)


def _conv(lib, x, w, **options):
    return lib.nn.functional.conv2d(x, w, padding=1, **options)


def _jax_pool(lib, x):
    return lib.lax.reduce_window(x, -np.inf, lib.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")


def _formulas(rng, large):
    """A name, the formula for einloom and PyTorch, the one for JAX, and the operands' shapes."""
    rows, columns = (int(rng.integers(*bounds)) for bounds in (((1300, 1600),) * 2 if large else ((30, 50), (70, 130))))
    matrix = (rows, columns)
    batch, channels, side = (
        (int(rng.integers(*bounds)) for bounds in ((12, 20), (40, 60), (45, 56))) if large else (2, 12, 14)
    )
    images = (batch, channels, side, side)
    yield "add", lambda lib, a, b: a + b, None, matrix, matrix
    yield "add-transposed", lambda lib, a, b: a + b.T, None, matrix, matrix[::-1]
    yield "exp", lambda lib, a: a.exp(), lambda lib, a: lib.numpy.exp(a), matrix
    yield "gelu", lambda lib, a: lib.nn.functional.gelu(a), lambda lib, a: lib.nn.gelu(a, approximate=False), matrix
    yield "sum", lambda lib, a: (a * a).sum(), None, matrix
    yield "sum-rows", lambda lib, a: a.sum(1), None, matrix
    yield "sum-columns", lambda lib, a: a.sum(0), None, matrix
    yield "var-rows", lambda lib, a: a.var(1, correction=0), lambda lib, a: a.var(1), matrix
    yield "argmax", lambda lib, a: a.argmax(1), None, matrix
    yield "topk", lambda lib, a: a.topk(10)[0], lambda lib, a: lib.lax.top_k(a, 10)[0], matrix
    yield "cumsum", lambda lib, a: a.cumsum(1), None, matrix
    yield "softmax", lambda lib, a: a.softmax(1), lambda lib, a: lib.nn.softmax(a), matrix
    yield "matvec", lambda lib, a, b: a @ b, None, matrix, (columns,)
    yield "conv", _conv, _jax_conv, images, (channels + 3, channels, 3, 3)
    yield "conv-strided", partial(_conv, stride=2), partial(_jax_conv, stride=2), images, (channels + 3, channels, 3, 3)
    yield (
        "conv-depthwise",
        partial(_conv, groups=channels),
        partial(_jax_conv, groups=channels),
        images,
        (channels, 1, 3, 3),
    )
    yield "max-pool", lambda lib, x: lib.nn.functional.max_pool2d(x, 2), _jax_pool, images


def _squared_gradient(function):
    def gradient(lib, *operands):
        if lib.__name__ == "torch":
            operands = [each.detach().requires_grad_() for each in operands]
            return lib.autograd.grad((function(lib, *operands) ** 2).sum(), operands)
        return lib.grad(lambda *operands: (function(lib, *operands) ** 2).sum(), tuple(range(len(operands))))(*operands)

    return gradient


def _torch_compiled_gradient(function):
    def gradient(lib, *operands):
        return lib.func.grad(lambda *operands: (function(lib, *operands) ** 2).sum(), tuple(range(len(operands))))(
            *operands
        )

    return torch(gradient, compiled=True)


def _on_arrays(function):
    def runner(*arrays):
        import einloom as el

        return partial(el.jit(partial(function, el)), *arrays)

    return runner


def cases(rng):
    for size in ("small", "large"):
        for name, function, in_jax, *shapes in _formulas(rng, size == "large"):
            nbytes = 4 * sum(map(np.prod, shapes))
            runners = {
                "einloom": einloom(function),
                "einloom eager": einloom(function, compiled=False),
                "einloom numpy": _on_arrays(function),
                "torch": torch(function),
                "torch.compile": torch(function, compiled=True),
                "jax": jax(in_jax or function),
            }
            yield Case(f"operator/{name}-{size}", 0.9, tuple(shapes), runners, nbytes=nbytes)
            if name in ("gelu", "softmax", "conv", "conv-strided", "max-pool"):
                runners = {
                    "einloom": einloom(_squared_gradient(function)),
                    "torch": torch(_squared_gradient(function)),
                    "torch.compile": _torch_compiled_gradient(function),
                    "jax": jax(_squared_gradient(in_jax)),
                }
                yield Case(f"gradient/{name}-{size}", 0.9, tuple(shapes), runners, nbytes=nbytes)
