"""The operations of OCANNL's expression language that PyTorch lacks, and open operands."""

import numpy as np
import pytest
from checks import assert_close, check_gradients

import einloom as el
from einloom import nn

# Each is a function, the same in NumPy, and the operands' shapes. tests/test_operators.py has the PyTorch ones.
CASES = {
    "compose": (lambda a, b: el.compose(a, b, axes=2), lambda a, b: np.tensordot(a, b, 2), (2, 3, 4), (3, 4, 5)),
    "compose 0": (lambda a, b: el.compose(a, b, axes=0), np.multiply.outer, (2,), (3,)),
    "fma": (el.fma, lambda a, b, c: a * b + c, (5,), (5,), ()),
    "neg": (lambda a: el.neg(a) * el.logical_not(a > 0), lambda a: -a * (a <= 0), (9,)),
    "sat01": (el.sat01, lambda a: a.clip(0, 1), (20,)),
    "outer_sum": (
        lambda a, b: el.outer_sum("i k, j -> i j", a, b),
        lambda a, b: (a[:, None] + b[:, None]).sum(2),
        (2, 3),
        (4,),
    ),
    "einmax": (lambda a: el.einmax("i j -> j", a), lambda a: a.max(0), (3, 4)),
    "tropical": (
        lambda a, b: el.tropical("o+k, k -> o", a, b),
        lambda a, b: np.maximum(a[:-1] + b[0], a[1:] + b[1]),
        (5,),
        (2,),
    ),
    "concat_sum": (
        lambda a, b: el.concat_sum("a k, b -> a^b", a, b, negated=True),
        lambda a, b: -np.r_[a.sum(1), b],
        (2, 3),
        (4,),
    ),
    "stack": (lambda a, b: el.stack([a, b], 1), lambda a, b: np.stack([a, b], 1), (3,), (3,)),
    "interleave": (el.interleave, lambda a, b: np.stack([a, b], -1).reshape(2, -1), (2, 3), (2, 3)),
    "deinterleave_even": (el.deinterleave_even, lambda a: a[:, ::2], (2, 5)),
    "deinterleave_odd": (el.deinterleave_odd, lambda a: a[:, 1::2], (2, 5)),
    "stretch": (lambda a, b: el.einsum("i j, j -> i", a, el.stretch(b)), lambda a, b: a.sum(1) * b, (2, 3), ()),
    "offsets": (lambda a: a * (el.offsets() + 1), lambda a: a * np.arange(1, 7).reshape(2, 3), (2, 3)),
    "label": (lambda a: el.label(a * a, "square"), np.square, (3,)),
    "position": (lambda a: a[el.tensor(1)], lambda a: a[1], (3, 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_value_gradient_and_batching(name, rng):
    function, reference, *shapes = CASES[name]
    batches = [rng.standard_normal((2, *shape)) for shape in shapes]
    rows = [[np.asarray(batch[n]) for batch in batches] for n in range(2)]
    assert_close(function(*map(el.tensor, rows[0])), reference(*rows[0]), 1e-12)
    assert_close(el.vmap(function)(*batches), np.stack([reference(*row) for row in rows]), 1e-12)
    check_gradients(function, *rows[0])


def test_a_64_bit_integer_never_passes_through_a_float():
    big = 2**62 + 1
    for run in (lambda f: f, el.jit):
        assert run(lambda x: (x + big, el.stretch(big) + x, el.full((1,), big)))(el.tensor([0])) == (big,) * 3


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = el.param(), el.param()

    def forward(self, x):
        return el.einsum("b ..in.., ..in.. hidden -> b hidden", x, self.w, hidden=50) + el.einsum(
            "h -> h", self.b, h=50
        )


@pytest.mark.parametrize("wrap", [lambda function: function, el.jit], ids=["eager", "jit"])
def test_an_open_parameter_is_filled_once_and_trained(wrap):
    model, x = Lazy(), el.ones(1, 4, 25)
    optimiser = el.optim.Adam(model.parameters(), lr=1e-3)
    with pytest.raises(ValueError, match="'w' has no shape yet"):
        model.state_dict()
    step = wrap(lambda: optimiser.step(el.grad(lambda model: model(x).sum())(model)))
    step()
    first = model.w.clone()
    assert (first.shape, first.dtype, model.b.shape) == ((4, 25, 50), el.float32, (50,))
    assert 0.099 < (first + 1e-3).abs().max().item() <= 0.1 + 1e-6
    step()
    assert_close(model.w, first - 1e-3)

    other = Lazy()
    other.load_state_dict(model.state_dict())
    assert_close(other(x), model(x), 0)
    with pytest.raises(el.NotationError, match="axis"):
        model(el.ones(1, 4, 24))


def test_an_open_parameter_as_an_argument_and_inside_a_scan():
    w = el.param()
    gradient = el.jit(el.grad(lambda w: (w * el.arange(3.0)).sum()))
    assert gradient(w).tolist() == gradient(w).tolist() == [0, 1, 2] and w.shape == (3,)
    model = Lazy()
    grads = el.grad(lambda m: el.scan(lambda c, x: (c + m(x).sum(), None), 0.0, el.ones(7, 1, 2))[0])(model)
    assert_close(grads, [np.full((2, 50), 7), np.full(50, 7)])


def test_pointwise_operations_keep_an_operand_open():
    draw = el.uniform()
    mask = (draw > 0.5) & (draw * 2 > 1.0)
    assert repr(mask) == "tensor(<open>)"
    assert (el.ones(4, 100) * mask).tolist() == (draw > 0.5).float().tolist()
    with pytest.raises(el.NotationError, match="size of axis 'p'"):
        el.tropical("2*h+p, p -> h", el.ones(4), el.stretch(0.0))
    with pytest.raises(ValueError, match="open"):
        el.offsets().sum()
