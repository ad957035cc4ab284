"""Whole training steps. Every library starts from the same weights, and its first two losses are compared."""

from functools import partial

import numpy as np

from benchmarks.case import Case
from benchmarks.cases import steps


def _layers(nn, side):
    if not side:
        return nn.Sequential(nn.Linear(20, 48), nn.Tanh(), nn.Linear(48, 10))
    first, second = ([nn.Conv2d(*sizes, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)] for sizes in ((1, 32), (32, 64)))
    return nn.Sequential(
        *first, *second, nn.Flatten(), nn.Linear(64 * (side // 4) ** 2, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def _einloom(side, rule, x, labels, *weights):
    import einloom as el
    from examples.digits import network, training_step

    model = network(side, side, 10) if side else _layers(el.nn, 0)
    model.load_state_dict(dict(zip(model.state_dict(), weights)))
    optimiser = getattr(el.optim, rule)(model.parameters(), steps.RATE)
    return partial(training_step(model, optimiser), el.tensor(x), el.tensor(labels))


def _torch(side, rule, x, labels, *weights, **options):
    import torch

    model = _layers(torch.nn, side)
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, weights))))
    return steps.in_torch(model, rule, x, labels, **options)


def _jax(side, rule, x, labels, *weights):
    import jax
    import jax.numpy as jnp

    weights = list(weights)
    if side:  # channels last, which XLA prefers
        x, weights[4] = x.transpose(0, 2, 3, 1), weights[4].reshape(128, 64, -1).swapaxes(1, 2).reshape(128, -1)
    params = [jnp.asarray(w.transpose(2, 3, 1, 0) if w.ndim == 4 else w.T) for w in weights]

    def network(params, x):
        for kernel, bias in zip(params[:-4:2], params[1:-4:2]):
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            x = jax.lax.reduce_window(jax.nn.relu(x + bias), -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        hidden = (jax.nn.relu if side else jnp.tanh)(x.reshape(len(x), -1) @ params[-4] + params[-3])
        return hidden @ params[-2] + params[-1]

    return steps.in_jax(network, params, rule, x, labels)


def _case(name, target, batch, side):
    hidden = 64 * (side // 4) ** 2
    shapes = [(32, 1, 3, 3), (64, 32, 3, 3), (128, hidden), (10, 128)] if side else [(48, 20), (10, 48)]
    uses = [side**2 * 2 / 3, (side // 2) ** 2, 1, 1] if side else [2 / 3, 1]  # the first layer needs no input gradient

    def weight(shape, fan_in):
        return lambda rng: rng.uniform(-1, 1, shape).astype(np.float32) / np.float32(fan_in**0.5)

    weights = [weight(each, np.prod(shape[1:])) for shape in shapes for each in (shape, shape[:1])]
    inputs = ((batch, 1, side, side) if side else (batch, 20), lambda rng: rng.integers(0, 10, batch), *weights)
    rule = "Adam" if side else "SGD"
    runners = steps.runners(*(partial(each, side, rule) for each in (_einloom, _torch, _jax)), images=bool(side))
    flops = 6 * batch * sum(np.prod(shape) * count for shape, count in zip(shapes, uses))
    return Case(f"train/{name}", target, inputs, runners, flops, tolerance=1e-3, calls=2)


def cases(rng):
    return [_case("digits", 2, 32, 8), _case("fashion", 2, 64, 28), _case("20-48-10", 3, 16, 0)]
