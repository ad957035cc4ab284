"""Scans: recurrent layers, and the CRF of examples/crf.py."""

import importlib
import itertools

import numpy as np

from benchmarks.case import Case, example, jax, torch

TAGS, STEPS, BATCH = 50, 200, 32


def _transitions(rng):
    return np.where(rng.random((TAGS, TAGS)) < 0.1, -np.inf, rng.standard_normal((TAGS, TAGS))).astype(np.float32)


def _torch_runners(name):
    """The loop stays in Python, around a step that `torch.compile` may compile: unrolling 200 takes it minutes."""

    def runner(compiled):
        def prepare(*arrays):
            import torch as lib

            lib.compiler.reset()
            wrap = lib.compile if compiled else lambda function: function
            soft = wrap(
                lambda scores, transitions, emission: (scores[:, :, None] + transitions).logsumexp(1) + emission
            )
            hard = wrap(lambda scores, transitions, emission: (scores[:, :, None] + transitions).amax(1) + emission)

            def history(step, emissions, transitions):
                found = [emissions[0]]
                for emission in emissions[1:]:
                    found.append(step(found[-1], transitions, emission))
                return found

            def log_partition(lib, emissions, transitions):
                return history(soft, emissions, transitions)[-1].logsumexp(1)

            def marginals(lib, emissions, transitions):
                return lib.autograd.grad(log_partition(lib, emissions.requires_grad_(), transitions).sum(), emissions)

            def viterbi(lib, emissions, transitions):
                *earlier, final = history(hard, emissions, transitions)
                score, *path = final.max(1)
                for scores in reversed(earlier):
                    path.append((scores + transitions.T[path[-1]]).argmax(1))
                return lib.stack(path[::-1]), score

            return torch({"log_partition": log_partition, "marginals": marginals, "viterbi": viterbi}[name])(*arrays)

        return prepare

    return {"torch": runner(False), "torch.compile": runner(True)}


def _log_partition(lib, emissions, transitions):
    def step(scores, emission):
        return lib.nn.logsumexp(scores[:, :, None] + transitions, 1) + emission, None

    return lib.nn.logsumexp(lib.lax.scan(step, emissions[0], emissions[1:])[0], 1)


def _marginals(lib, emissions, transitions):
    return lib.grad(lambda emissions: _log_partition(lib, emissions, transitions).sum())(emissions)


def _viterbi(lib, emissions, transitions):
    def step(scores, emission):
        return (scores[:, :, None] + transitions).max(1) + emission, scores

    def back(following, scores):
        return ((scores + transitions.T[following]).argmax(1),) * 2

    final, history = lib.lax.scan(step, emissions[0], emissions[1:])
    path = lib.lax.scan(back, final.argmax(1), history, reverse=True)[1]
    return lib.numpy.concatenate([path, final.argmax(1)[None]]), final.max(1)


def _recurrent(name, gradient):
    """A layer with weights from the inputs, forward or with the gradient of its outputs' sum of squares."""

    def runner(library):
        def prepare(x, *weights):
            lib = importlib.import_module(library)
            layer, x = getattr(lib.nn, name)(x.shape[-1], weights[1].shape[1]), lib.tensor(x)
            layer.load_state_dict(dict(zip(layer.state_dict(), (lib.tensor(each / 10) for each in weights))))
            if library == "einloom":
                grad = lib.grad(lambda layer: (layer(x)[0] ** 2).sum())
                return lib.jit(lambda: list(grad(layer).values()) if gradient else layer(x)[0])
            if gradient:
                return lambda: lib.autograd.grad((layer(x)[0] ** 2).sum(), list(layer.parameters()))
            return lib.no_grad()(lambda: layer(x)[0])

        return prepare

    return {library: runner(library) for library in ("einloom", "torch")}


def cases(rng):
    for size, bounds in (("small", (8, 20)), ("large", (100, 200))):
        steps, batch, width = (int(rng.integers(*bounds)) // share for share in (2, 4, 1))
        for (name, gates), gradient in itertools.product((("LSTM", 4), ("GRU", 3)), (False, True)):
            shapes = (steps, batch, width), *[(gates * width, width)] * 2, *[(gates * width,)] * 2
            flops = (12 if gradient else 4) * steps * batch * gates * width**2
            case = f"rnn/{name.lower()}{'-gradient' * gradient}-{size}"
            yield Case(case, 0.9, shapes, _recurrent(name, gradient), flops, tolerance=1e-3)
    for name, in_jax in {"log_partition": _log_partition, "marginals": _marginals, "viterbi": _viterbi}.items():
        runners = {"einloom": example("crf", name), **_torch_runners(name), "jax": jax(in_jax)}
        yield Case(f"crf/{name}", 3, ((STEPS, BATCH, TAGS), _transitions), runners, tolerance=1e-3)
