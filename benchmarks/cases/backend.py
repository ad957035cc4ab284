"""PyTorch programs through `torch.compile(backend="einloom")`: `transformers` architectures with random weights, and
a few operators. Warm calls are held against eager PyTorch, and a cold first step against Inductor's."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np

from benchmarks.case import Case

_STILL = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
_TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
_TOKENS = {"vocab_size": 50, "bos_token_id": None, "eos_token_id": None}

# The class, its settings, and what makes it tiny for the tests. Dropout is off, so that results can be compared.
ARCHITECTURES = {
    "bert": (  # as all-MiniLM-L6-v2
        "BertForSequenceClassification",
        {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536, **_STILL},
        _TINY | _TOKENS,
    ),
    "gpt2": (  # as distilgpt2
        "GPT2LMHeadModel",
        {"n_layer": 6, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False},
        {"n_embd": 32, "n_layer": 1, "n_head": 4, **_TOKENS},
    ),
    "llama": (  # the layers of SmolLM-135M, but 8 of its 30
        "LlamaForCausalLM",
        {
            "hidden_size": 576,
            "num_hidden_layers": 8,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "intermediate_size": 1536,
            "use_cache": False,
        },
        _TINY | _TOKENS | {"num_key_value_heads": 2},
    ),
    "vit": (  # as ViT-S/16
        "ViTForImageClassification",
        {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, **_STILL},
        _TINY | {"image_size": 24, "patch_size": 8},
    ),
    "resnet": (  # as ResNet-18
        "ResNetForImageClassification",
        {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2]},
        {"embedding_size": 8, "hidden_sizes": [8, 12], "depths": [1, 1], "image_size": 24},
    ),
}


def _multiply_adds(name, length):
    """Of one sample's forward pass."""

    def layers(count, width, weights, tokens=length):
        return count * tokens * (weights + 2 * tokens * width)

    return {
        "bert": layers(6, 384, 12 * 384**2),
        "gpt2": layers(6, 768, 12 * 768**2) + length * 768 * 50257,
        "llama": layers(8, 576, 576 * (2 * 576 + 2 * 192 + 3 * 1536)) + length * 576 * 32000,
        "vit": layers(12, 384, 12 * 384**2, 197) + 196 * 768 * 384,
        "resnet": 1.8136e9,
    }[name]


def build(name, tiny=False):
    import torch
    import transformers

    kind, settings, smaller = ARCHITECTURES[name]
    kind = getattr(transformers, kind)
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings | (smaller if tiny else {})))
    if model.can_generate():  # or else GPT-2 logs that it chose this loss, which breaks the graph
        model.loss_type = "ForCausalLM"
    return model


def batch_for(model, count, length):
    """Images, or `length` tokens a row of which some are padding; and their labels."""
    import torch

    labels, config = torch.randint(2, (count,)), model.config
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        return {"pixel_values": torch.randn(count, 3, side, side), "labels": labels}
    tokens = torch.randint(config.vocab_size, (count, length))
    mask = (torch.arange(length) < length - torch.arange(count)[:, None]).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens if model.can_generate() else labels}


def _compiled(function, backend):
    import torch

    torch.compiler.reset()
    return torch.compile(function, backend=backend, dynamic=False) if backend else function


def model_call(name, count, length, training, backend):
    import torch

    model = build(name).train(training)
    batch, forward = batch_for(model, count, length), _compiled(model, backend)
    if not training:
        del batch["labels"]
        return torch.no_grad()(lambda: forward(**batch).logits)

    # No biases: the gradient of a key's bias is zero, so all that could be compared is its rounding error.
    compared = [each for each in model.parameters() if each.ndim > 1][::5]

    def step():
        model.zero_grad()
        loss = forward(**batch).loss
        loss.backward()
        return loss, *(each.grad for each in compared)

    return step


def print_first_step(*settings):
    step, started = model_call(*settings), time.perf_counter()
    step()
    print(time.perf_counter() - started)


def _cold(*settings):
    """Times the first training step of a new process, whose caches are empty."""

    def run():
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"EINLOOM_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
            script = f"from benchmarks.cases.backend import print_first_step; print_first_step{settings}"
            return float(subprocess.check_output([sys.executable, "-c", script], env=environment))

    return run


def _operator(function, backend, *arrays):
    import torch

    return partial(_compiled(partial(function, torch), backend), *map(torch.tensor, arrays))


def _sample(result):
    """Enough of a large gradient to compare."""
    return np.ravel(result)[:: max(np.size(result) // 10_000, 1)]


def cases(rng):
    length, rows = int(rng.integers(120, 136)), int(rng.integers(2000, 2100))
    for name in ARCHITECTURES:
        count = {"bert": 8, "resnet": 8}.get(name, 4)
        for label, training in (("infer", False), ("train", True)):
            call = partial(model_call, name, count, length, training)
            runners = {"einloom": partial(call, "einloom"), "torch": partial(call, None)}
            flops = 2 * count * _multiply_adds(name, length) * (3 if training else 1)
            tolerance = 1e-2 if training else 1e-4  # a unit that rounds to the other side of 0 changes a gradient
            yield Case(f"backend/{name}-{label}", 1.3, (), runners, flops, tolerance=tolerance, summary=_sample)
        first = partial(_cold, name, count, length, True)
        runners = {"einloom": partial(first, "einloom"), "torch.compile": partial(first, "inductor")}
        yield Case(f"backend-cold/{name}", 5, (), runners, measured=True)

    def attention(torch, q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def norm(torch, x, y, weight):
        return torch.nn.functional.layer_norm(x + y, weight.shape, weight)

    for name, function, shapes in (
        ("gated-unit", lambda torch, x, y: torch.nn.functional.silu(x) * y + 1, [(rows, 771)] * 2),
        ("residual-norm", norm, [(rows, 771), (rows, 771), (771,)]),
        ("linear-gelu", lambda torch, x, w: torch.nn.functional.gelu(x @ w.T), [(rows, 389), (771, 389)]),
        ("attention", attention, [(2, 8, 4 * length, 64)] * 3),
    ):
        runners = {"einloom": "einloom", "torch": None, "torch.compile": "inductor"}
        yield Case(
            f"backend/{name}", 1, shapes, {key: partial(_operator, function, each) for key, each in runners.items()}
        )
