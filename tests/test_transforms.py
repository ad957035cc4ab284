"""`grad`, `vjp`, `jvp`, `vmap` and `scan`, alone and composed."""

import numpy as np
import pytest
from checks import assert_close, check_gradients

import einloom as el


def test_gradients_follow_the_structure_of_their_arguments():
    def loss(params, scale, unused):
        return (params["w"] * params["pair"][0]).sum() * scale, {"note": params["w"] + 1}

    params = {"w": el.tensor([1.0, 2.0]), "pair": (np.array([3.0, 4.0], np.float32), None)}
    (value, aux), grads = el.value_and_grad(loss, (0, 1, 2), has_aux=True)(params, 2.0, el.ones(2))
    assert grads[0]["pair"][1] is None
    assert_close(
        [value, aux["note"], grads[0]["w"], grads[0]["pair"][0], *grads[1:]],
        [22, np.array([2, 3]), np.array([6, 8]), np.array([2, 4]), 11, np.zeros(2)],
    )
    assert el.grad(loss, has_aux=True)(params, 1.0, None)[1]["note"].tolist() == [2, 3]


def test_a_closure_over_the_argument_is_a_constant():
    x = el.tensor(3.0)
    assert el.grad(lambda a: a * x)(x).item() == 3
    assert el.grad(lambda a: a * el.grad(lambda b: a * b)(a))(x).item() == 6
    assert el.grad(lambda a: a * el.stop_gradient(a))(x).item() == 3


def test_python_may_branch_on_values_under_grad():
    history = []

    def halve_until_small(x):
        while x > 1:
            x = x / 2
            history.append(x)
        return x * x

    assert el.grad(halve_until_small)(el.tensor(12.0)).item() == 2 * 0.75 / 16
    assert [each.item() for each in history] == [6, 3, 1.5, 0.75]


def test_buffers_are_written_once_under_grad():
    count, scratch = el.zeros(()), np.zeros(2, np.float32)

    def function(x):
        count.add_(1)
        total = 0.0
        for value in (1, 2):
            scratch[:] = value
            total = total + (x * scratch).sum()
        return total + count.item()

    value, gradient = el.value_and_grad(function)(el.ones(2))
    assert (value.item(), gradient.tolist(), count.item()) == (7, [3, 3], 1)


def test_gradients_through_writes(rng):
    def function(x, v):
        y = x * x
        y[1:, 0] *= v
        y[el.tensor([0, 2, 0]), 1] = x[:, 0].sin()
        return y

    check_gradients(function, rng.standard_normal((3, 2)), rng.standard_normal(2))


def test_overwritten_elements_get_no_gradient(rng):
    def function(x, y):
        twice = el.tensor([[[1, 1, 4]]])
        return el.as_strided_scatter(x, y, (3,), (2,)) + el.nn.functional.max_unpool1d(y[None, None], twice, 2)[0, 0]

    check_gradients(function, rng.standard_normal(6), rng.standard_normal(3))


def test_a_pullback_outlives_changes_to_its_inputs():
    x = el.tensor([1.0, 2.0])
    (square, total), pullback = el.vjp(lambda x: (x * x, x.sum()), x)
    x.zero_()
    assert square.tolist() == [1, 4] and total.item() == 3
    assert pullback((el.ones(2), 1.0))[0].tolist() == [3, 5]
    jacobian = el.jit(el.vmap(lambda row: pullback((row, 0.0))[0]))(el.eye(2))
    assert jacobian.tolist() == [[2, 0], [0, 4]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: el.grad(lambda x: x)(el.ones(2)), TypeError, "one floating-point number"),
        (lambda: el.grad(el.sum)(el.arange(2)), TypeError, "must be floating-point"),
        (lambda: el.grad(el.sum, 1)(el.ones(2)), ValueError, "argnums"),
        (lambda: el.grad(el.sum, has_aux=True)(el.ones(2)), TypeError, "pair"),
        (lambda: el.jvp(el.sum, (el.ones(2),), (el.ones(3),)), ValueError, "tangent has shape"),
        (lambda: el.vmap(el.add)(el.ones(2), el.ones(3)), ValueError, "one size"),
        (lambda: el.vmap(lambda x: x.item())(el.ones(2)), el.TraceError, "reads the value"),
        (lambda: el.vmap(el.zeros(()).add_)(el.ones(2)), el.TraceError, "unmapped"),
        (lambda: el.vmap(el.ones(2).__getitem__)(el.tensor([1, 5])), IndexError, "index 5"),
        (lambda: el.scan(lambda c, x: (x, x), el.ones(2), el.ones(3)), TypeError, "a carry starts as"),
        (lambda: el.scan(lambda c, x: c, 0.0, el.ones(3)), TypeError, "pair"),
        (lambda: el.scan(lambda c, x: (c, el.ones(2)[x]), 0.0, el.tensor([0, 7, 1])), IndexError, "index 7"),
    ],
)
def test_misuse_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_vmap_dims_nesting_and_writes(rng):
    a, b = rng.standard_normal((4, 3)), rng.standard_normal((4, 5))
    assert_close(el.vmap(el.vmap(el.dot, (None, 1)), (1, None), out_dims=1)(a, b), b.T @ a)
    assert_close(el.vmap(el.grad(lambda x, w: (x * w).sin().sum(), 1), (0, None))(a, a[0]), np.cos(a * a[0]) * a)
    x = el.zeros(2, 3)
    el.vmap(lambda row, i: row.__setitem__(i, 1.0))(x, el.tensor([2, 0]))
    assert x.tolist() == [[0, 0, 1], [1, 0, 0]]


def _python_scan(step, carry, xs, reverse=False):
    ys = {}
    for t in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[t] = step(carry, xs[t])
    return carry, el.stack([ys[t] for t in range(len(xs))])


def _recurrence(scan, reverse):
    def function(h, xs, w, u, bias):
        def step(carry, x):
            h, count = carry
            h = el.tanh(x @ w + h @ u + bias) + (u * count).sum() * 0.01
            return (h, count + 1), h * h

        (h, _), ys = scan(step, (h, el.tensor(0)), xs, reverse)
        return ys + h

    return function


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 4])
def test_scan_matches_a_python_loop_to_second_order(reverse, length, rng):
    arrays = [rng.standard_normal(shape) for shape in ((2, 3), (length, 2, 5), (5, 3), (3, 3), (3,))]
    function = _recurrence(el.scan, reverse)
    assert_close(function(*map(el.tensor, arrays)), _recurrence(_python_scan, reverse)(*map(el.tensor, arrays)), 1e-12)
    check_gradients(function, *arrays)


@pytest.mark.parametrize("mapped", range(4))
def test_vmap_of_the_gradient_of_a_scan(mapped, rng):
    shapes = (2, 3), (4, 2, 5), (5, 3), (3, 3), (3,)
    arrays = [rng.standard_normal((2,) * (place == mapped) + shape) for place, shape in enumerate(shapes)]
    gradient = el.grad(lambda *args: _recurrence(el.scan, False)(*args).sum(), 3)
    found = el.vmap(gradient, tuple(0 if place == mapped else None for place in range(5)))(*arrays)
    assert_close(found, np.stack([gradient(*arrays[:mapped], row, *arrays[mapped + 1 :]) for row in arrays[mapped]]))


def test_nested_scans(rng):
    def function(xs, gain):
        def row(total, x):
            return el.scan(lambda c, v: ((c * gain + v).sin(), c), total, x)

        return el.scan(row, gain * 2, xs)[1]

    check_gradients(function, rng.standard_normal((3, 4)), np.array(0.5))


def test_scan_with_no_steps_or_no_items():
    carry, ys = el.scan(lambda c, x: (c + x, c), el.ones(2), el.zeros(0, 2))
    assert (carry.tolist(), ys.shape) == ([1, 1], (0, 2))
    assert el.scan(lambda c, _: (c * 2, None), 1, length=10) == (1024, None)


def test_scan_writes_outside_state_at_each_step():
    log = el.zeros(4)

    def step(position, x):
        log[position] = x + log.sum()
        return position + 1, None

    el.scan(step, 0, el.tensor([1.0, 2.0, 3.0]))
    assert log.tolist() == [1, 3, 7, 0]


def test_a_scan_is_compiled_once_and_its_products_move_out():
    def bodies(length):
        arrays = [el.zeros(shape) for shape in ((16, 64), (length, 16, 32), (32, 64), (64, 64), (64,))]
        plan = el.explain(el.grad(lambda *args: _recurrence(el.scan, False)(*args).sum(), (2, 3)), *arrays)
        assert len(plan.kernels) < 25
        return [[each.kernel for each in step.body.launches] for step in plan.plan.steps if hasattr(step, "body")]

    assert bodies(10) == bodies(100_000)
    products = [sum(nest.tiled for kernel in body for nest in kernel.body) for body in bodies(10)]
    assert products == [1, 1]  # one for each step forward, and one for each step back
