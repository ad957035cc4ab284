"""Attention, built in and written by hand."""

from benchmarks.case import Case, einloom, everywhere, jax, torch

HEADS, WIDTH = 8, 64


def _built_in(lib, q, k, v, bias=None):
    return lib.nn.functional.scaled_dot_product_attention(q, k, v, bias)


def _by_hand(lib, q, k, v, bias=0.0):
    scores = q @ k.mT * WIDTH**-0.5 + bias
    return (lib.nn.softmax(scores) if lib.__name__ == "jax" else scores.softmax(-1)) @ v


def _jax_built_in(lib, q, k, v, bias=None):
    q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
    return lib.nn.dot_product_attention(q, k, v, bias).swapaxes(1, 2)


def _causal(lib, q, k, v):
    return lib.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def cases(rng):
    for length in (int(rng.integers(400, 450)), int(rng.integers(600, 800)), 1000):
        shapes, flops = ((1, HEADS, length, WIDTH),) * 3, 4 * HEADS * length**2 * WIDTH
        peers = everywhere(_by_hand, numpy=None) | {
            "torch built-in": torch(_built_in),
            "jax built-in": jax(_jax_built_in),
        }
        yield Case(f"attention/built-in-{length}", 1.5, shapes, peers | {"einloom": einloom(_built_in, False)}, flops)
        yield Case(f"attention/bias-{length}", 1.5, (*shapes, (1, HEADS, length, length)), peers, flops)
        causal = everywhere(_causal, jax=None, numpy=None)
        yield Case(f"attention/causal-{length}", 1.5, shapes, causal, flops / 2)
