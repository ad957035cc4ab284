"""A classifier's training step in PyTorch and in JAX."""

from functools import partial

RATE = 1e-3


def in_torch(model, rule, x, labels, compiled=False, channels_last=False):
    """`rule` names the optimiser."""
    import torch

    x, labels = torch.tensor(x), torch.tensor(labels)
    if channels_last:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    optimiser = getattr(torch.optim, rule)(model.parameters(), RATE, fused=True)

    def loss_of(x, labels):
        return torch.nn.functional.cross_entropy(model(x), labels)

    torch.compiler.reset()
    forward = torch.compile(loss_of, dynamic=False) if compiled else loss_of

    def step():
        optimiser.zero_grad()
        loss = forward(x, labels)
        loss.backward()
        optimiser.step()
        return loss

    return step


def in_jax(network, params, rule, x, labels):
    """`network(params, x)` gives the logits, and `rule` is "Adam" or "SGD"."""
    import jax
    import jax.numpy as jnp

    def loss_of(params, x, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(network(params, x)), labels[:, None], 1).mean()

    def sgd(grads, params):
        return (jax.tree.map(lambda p, g: p - RATE * g, params, grads),)

    def adam(grads, params, means, squares, count):
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, grads)
        rate, second = RATE / (1 - 0.9**count), 1 - 0.999**count
        params = jax.tree.map(lambda p, m, v: p - rate * m / (jnp.sqrt(v / second) + 1e-8), params, means, squares)
        return params, means, squares, count + 1

    @partial(jax.jit, donate_argnums=0)
    def update(state, x, labels):
        loss, grads = jax.value_and_grad(loss_of)(state[0], x, labels)
        return (adam if rule == "Adam" else sgd)(grads, *state), loss

    state, x, labels = (params,), jnp.asarray(x), jnp.asarray(labels)
    if rule == "Adam":
        state += (*(jax.tree.map(jnp.zeros_like, params) for _ in range(2)), jnp.float32(1))

    def step():
        nonlocal state
        state, loss = update(state, x, labels)
        return loss.block_until_ready()

    return step


def runners(einloom, torch, jax, images):
    """`torch` takes the options of `in_torch`."""
    found = {"einloom": einloom, "torch": torch, "torch.compile": partial(torch, compiled=True), "jax": jax}
    return found | ({"torch channels-last": partial(torch, channels_last=True)} if images else {})
