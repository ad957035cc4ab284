"""Adam training steps of a ResNet, a transformer and an LSTM, from the same weights in every library."""

import importlib
import zlib
from functools import partial

import numpy as np

from benchmarks.case import Case
from benchmarks.cases import steps

WORDS, CLASSES = 1000, 10
BLOCKS = ((16, 16), (16, 16), (16, 32), (32, 32), (32, 64), (64, 64))  # ResNet-14; each widening halves the image
WIDTH, HEADS, LAYERS = 128, 4, 4
HIDDEN = 200


def _initial(name, shape):
    values = np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if len(shape) == 1:
        return (values / 10 + name.endswith("weight")).astype(np.float32)
    return (values / np.prod(shape[1:]) ** 0.5).astype(np.float32)


def _resnet(lib, side):
    nn = lib.nn

    def convolution(inputs, outputs, size, stride=1):
        return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.first, self.second = (
                convolution(inputs, outputs, 3, outputs // inputs),
                convolution(outputs, outputs, 3),
            )
            self.shortcut = nn.Identity() if inputs == outputs else convolution(inputs, outputs, 1, 2)

        def forward(self, x):
            return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()

    body = convolution(3, 16, 3), nn.ReLU(), *(Block(*sizes) for sizes in BLOCKS)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))


def _transformer(lib, length):
    nn = lib.nn
    mask = nn.Transformer.generate_square_subsequent_mask(length)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(length, WIDTH)
            layer = partial(nn.TransformerEncoderLayer, WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True)
            self.layers, self.head = nn.ModuleList(layer() for _ in range(LAYERS)), nn.Linear(WIDTH, WORDS)

        def forward(self, tokens):
            x = self.words(tokens) + self.places.weight
            for layer in self.layers:
                x = layer(x, mask, is_causal=True)
            return self.head(x).flatten(0, 1)

    return Model()


def _lstm(lib, batch):
    nn = lib.nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(WORDS, HIDDEN), nn.Linear(HIDDEN, WORDS)
            self.lstm = nn.LSTM(HIDDEN, HIDDEN, 2)

        def forward(self, tokens):
            return self.head(self.lstm(self.words(tokens))[0]).flatten(0, 1)

    return Model()


def _built(library, network, x):
    lib = importlib.import_module(library)
    model = network(lib, x.shape[-1])
    weights = {name: lib.tensor(_initial(name, tuple(each.shape))) for name, each in model.named_parameters()}
    model.load_state_dict(weights, strict=False)
    return lib, model


def _einloom(network, x, labels):
    el, model = _built("einloom", network, x)
    optimiser = el.optim.Adam(model.parameters(), steps.RATE)

    @el.jit
    def step(x, labels):
        loss, grads = el.value_and_grad(lambda model: el.nn.functional.cross_entropy(model(x), labels))(model)
        optimiser.step(grads)
        return loss

    return partial(step, el.tensor(x), el.tensor(labels))


def _torch(network, x, labels, **options):
    return steps.in_torch(_built("torch", network, x)[1], "Adam", x, labels, **options)


# The same networks in JAX. `get(name, *shape)` gives a parameter, with the axes after the second moved to the front.


def _dense(get, name, x, outputs):
    return x @ get(f"{name}weight", outputs, x.shape[-1]).T + get(f"{name}bias", outputs)


def _normalised(jax, get, name, x, axes):
    normal = (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)
    return normal * get(f"{name}.weight", x.shape[-1]) + get(f"{name}.bias", x.shape[-1])


def _jax_resnet(jax, get, x):
    def convolution(name, x, outputs, size, stride=1):
        kernel, margins = get(f"{name}.0.weight", outputs, x.shape[-1], size, size), [(size // 2,) * 2] * 2
        x = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, margins, dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return _normalised(jax, get, f"{name}.1", x, (0, 1, 2))

    x = jax.nn.relu(convolution("0", x.transpose(0, 2, 3, 1), 16, 3))
    for number, (inputs, outputs) in enumerate(BLOCKS, 2):
        inner = jax.nn.relu(convolution(f"{number}.first", x, outputs, 3, outputs // inputs))
        x = x if inputs == outputs else convolution(f"{number}.shortcut", x, outputs, 1, 2)
        x = jax.nn.relu(convolution(f"{number}.second", inner, outputs, 3) + x)
    return _dense(get, f"{len(BLOCKS) + 4}.", x.mean((1, 2)), CLASSES)


def _jax_transformer(jax, get, tokens):
    x = get("words.weight", WORDS, WIDTH)[tokens] + get("places.weight", tokens.shape[1], WIDTH)
    for layer in (f"layers.{number}" for number in range(LAYERS)):
        parts = _dense(get, f"{layer}.self_attn.in_proj_", x, 3 * WIDTH).reshape(*tokens.shape, 3, HEADS, -1)
        mixed = jax.nn.dot_product_attention(*(parts[:, :, n] for n in range(3)), is_causal=True).reshape(x.shape)
        x = _normalised(jax, get, f"{layer}.norm1", x + _dense(get, f"{layer}.self_attn.out_proj.", mixed, WIDTH), -1)
        inner = jax.nn.gelu(_dense(get, f"{layer}.linear1.", x, 4 * WIDTH), approximate=False)
        x = _normalised(jax, get, f"{layer}.norm2", x + _dense(get, f"{layer}.linear2.", inner, WIDTH), -1)
    return _dense(get, "head.", x, WORDS).reshape(-1, WORDS)


def _jax_lstm(jax, get, tokens):
    def step(weight, state, given):
        i, f, g, o = jax.numpy.split(given + state[0] @ weight.T, 4, 1)
        cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jax.numpy.tanh(g)
        output = jax.nn.sigmoid(o) * jax.numpy.tanh(cell)
        return (output, cell), output

    x = get("words.weight", WORDS, HIDDEN)[tokens]
    for layer in range(2):
        entry, recurrent = (get(f"lstm.weight_{part}_l{layer}", 4 * HIDDEN, HIDDEN) for part in ("ih", "hh"))
        bias = sum(get(f"lstm.bias_{part}_l{layer}", 4 * HIDDEN) for part in ("ih", "hh"))
        x = jax.lax.scan(partial(step, recurrent), (jax.numpy.zeros_like(x[0]),) * 2, x @ entry.T + bias)[1]
    return _dense(get, "head.", x, WORDS).reshape(-1, WORDS)


def _jax(network, x, labels):
    import jax
    import jax.numpy as jnp

    params = {}

    def made(name, *shape):
        values = _initial(name, shape)
        params[name] = jnp.asarray(values.transpose(2, 3, 1, 0) if values.ndim == 4 else values)
        return params[name]

    def logits(params, x):
        return network(jax, lambda name, *shape: params[name], x)

    network(jax, made, jnp.asarray(x))
    return steps.in_jax(logits, params, "Adam", x, labels)


def _integers(bound, *shape):
    return lambda rng: rng.integers(0, bound, shape)


def _case(name, network, in_jax, inputs, products):
    """`products` counts the multiply-adds of the forward pass."""
    libraries = partial(_einloom, network), partial(_torch, network), partial(_jax, in_jax)
    runners = steps.runners(*libraries, images=network is _resnet)
    return Case(f"model/{name}", 1.5, inputs, runners, 6 * products, tolerance=1e-3, calls=2)


def cases(rng):
    batch, side = 32, 32
    each = sum((9 * (i + o) + i * (i != o)) * o * (side * 16 // o) ** 2 for i, o in BLOCKS) + 9 * 16 * side**2
    inputs = (batch, 3, side, side), _integers(CLASSES, batch)
    yield _case("resnet", _resnet, _jax_resnet, inputs, batch * each)

    batch, length = 16, int(rng.integers(60, 100))
    each = LAYERS * (12 * WIDTH + length) * WIDTH + WIDTH * WORDS
    inputs = _integers(WORDS, batch, length), _integers(WORDS, batch * length)
    yield _case("transformer", _transformer, _jax_transformer, inputs, batch * length * each)

    batch, length = 20, 35
    inputs = _integers(WORDS, length, batch), _integers(WORDS, batch * length)
    yield _case("lstm", _lstm, _jax_lstm, inputs, batch * length * (16 * HIDDEN + WORDS) * HIDDEN)
