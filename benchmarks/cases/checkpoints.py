"""The three public checkpoints of examples/, beside `transformers` and beside its export to ONNX Runtime.

PyTorch and ONNX Runtime have different targets, so each has a case of its own. The first run downloads 520 MB.
"""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case

EXAMPLES = Path(__file__).parents[2] / "examples"
MODELS = {
    "embed": ("sentence-transformers/all-MiniLM-L6-v2", "Bert", "AutoModel"),
    "generate": ("distilbert/distilgpt2", "GPT2", "AutoModelForCausalLM"),
    "classify": ("microsoft/resnet-50", "ResNet", "AutoModelForImageClassification"),
}


@cache
def _folder(task):
    from huggingface_hub import snapshot_download

    return snapshot_download(MODELS[task][0], allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"])


def _einloom(task, given):
    """A function, and the arguments that it takes for the input `given`. So too for the other libraries."""
    import einloom as el

    sys.path.append(str(EXAMPLES))
    example = importlib.import_module(task)
    model, given = example.pretrained.load(getattr(example, MODELS[task][1]), _folder(task)), el.tensor(given)
    if task == "embed":
        return partial(example.embed, model), (given, el.ones(given.shape, dtype=el.bool))
    if task == "classify":
        return partial(example.classify, model), (given,)
    past, position = model.new_cache(len(given)), el.tensor(0)
    example.advance(model, given[:, :-1], past, position)
    return el.jit(model), (given[:, -1:].clone(), past, position)


def _transformers(task, given):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = getattr(transformers, MODELS[task][2]).from_pretrained(_folder(task)).requires_grad_(False)
    given = torch.tensor(given)
    past = model(given[:, :-1]).past_key_values if task == "generate" else None

    class Task(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x, *rest):
            if task == "embed":
                return torch.nn.functional.normalize((self.model(x, rest[0])[0] * rest[0][..., None]).sum(1))
            if task == "classify":
                return self.model(x).logits
            for layer, keys, values in zip(past.layers, rest[::2], rest[1::2]):
                layer.keys, layer.values = keys, values
            return self.model(x, past_key_values=past).logits[:, 0]

    if task == "generate":
        return Task().eval(), (given[:, -1:], *(each for layer in past.layers for each in (layer.keys, layer.values)))
    return Task().eval(), (given, torch.ones_like(given)) if task == "embed" else (given,)


def _torch(task, given, compiled=False, channels_last=False, dynamic=False):
    import torch
    import torch._inductor.config

    module, arguments = _transformers(task, given)
    if channels_last:
        module, *arguments = (each.to(memory_format=torch.channels_last) for each in (module, *arguments))
    if not compiled:
        return torch.inference_mode()(module), arguments
    torch.compiler.reset()
    # Freezing lets Inductor fold batch norms and pack weights, as einloom and ONNX Runtime do.
    return torch._inductor.config.patch(freezing=True)(
        torch.no_grad()(torch.compile(module, dynamic=dynamic))
    ), arguments


def _onnx(task, given, dynamic=False):
    import onnxruntime
    import torch

    module, arguments = _transformers(task, given)
    names = [f"input{place}" for place in range(len(arguments))]
    axes = {name: {1: "length"} for name in names if dynamic}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        torch.onnx.export(module, arguments, path, input_names=names, dynamic_axes=axes, dynamo=False)
        session = onnxruntime.InferenceSession(path, options)
    return lambda *arrays: session.run(None, dict(zip(names, arrays)))[0], [each.numpy() for each in arguments]


def _warm(library, task, **options):
    def runner(given):
        function, arguments = library(task, given, **options)
        return partial(function, *arguments)

    return runner


def _stream(library, **options):
    """The mean time to embed one sentence of a length that this process has not seen, whatever that takes."""

    def runner(tokens):
        function, arguments = library("embed", tokens, **options)
        function(*arguments)
        shifts = iter(range(20))

        def seconds():
            lengths = range(8 + next(shifts), 128, 20)
            cut = [[each[:, :length] for each in arguments] for length in lengths]
            batches = [[each.copy() if isinstance(each, np.ndarray) else each.clone() for each in part] for part in cut]
            started = time.perf_counter()
            for batch in batches:
                function(*batch)
            return (time.perf_counter() - started) / len(batches)

        return seconds

    return runner


FIRST_EMBEDDING = {
    "einloom": """
import embed, pretrained
embed.encode(pretrained.load(embed.Bert, folder), pretrained.tokenizer(folder), embed.SENTENCES[:1]).tolist()
""",
    "torch": """
import torch, transformers
batch = transformers.AutoTokenizer.from_pretrained(folder)("A cat sleeps on the sofa.", return_tensors="pt")
with torch.inference_mode():
    torch.nn.functional.normalize(transformers.AutoModel.from_pretrained(folder)(**batch)[0].mean(1)).tolist()
""",
}
# The child reports for itself: `getrusage` would count the memory of the process that started it.
REPORT = """
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
print(time.time() - float(started), int(status["VmHWM"].split()[0]) * 1024)
"""


def _start(library, figure):
    """A new process's time to its first embedding (figure 0), or its peak memory (figure 1), with warm caches."""

    def measure():
        source = f"import sys, time\n_, folder, started = sys.argv{FIRST_EMBEDDING[library]}{REPORT}"
        command = [sys.executable, "-c", source, _folder("embed"), str(time.time())]
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
        return float(
            subprocess.check_output(command, cwd=EXAMPLES, env=environment, stderr=subprocess.PIPE).split()[figure]
        )

    measure()
    return measure


def _tokens(*shape):
    return lambda rng: rng.integers(1000, 30000, shape)


def cases(rng):
    length, position = int(rng.integers(20, 50)), int(rng.integers(100, 150))
    for task in MODELS:
        for batch in (1, 16):
            given, products = {
                "embed": (_tokens(batch, length), 6 * length * 384 * (12 * 384 + 2 * length)),
                "generate": (_tokens(batch, position + 1), 768 * (6 * (12 * 768 + 2 * position) + 50257)),
                "classify": ((batch, 3, 224, 224), 4.09e9),
            }[task]
            nbytes = 4 * (products + (batch - 1) * 12 * 768 * position) if task == "generate" else 0
            case = partial(Case, inputs=(given,), flops=2 * batch * products, nbytes=nbytes)
            ours = {"einloom": _warm(_einloom, task)}
            peers = {"torch": _warm(_torch, task), "torch.compile": _warm(_torch, task, compiled=True)}
            if task == "classify":
                peers["torch channels-last"] = _warm(_torch, task, channels_last=True)
            yield case(f"checkpoint/{task}-{batch}", 1.5, runners=ours | peers)
            yield case(f"onnx/{task}-{batch}", 1, runners=ours | {"onnxruntime": _warm(_onnx, task)})

    ours, case = {"einloom": _stream(_einloom)}, partial(Case, inputs=(_tokens(1, 128),), measured=True)
    peers = {"torch": _stream(_torch), "torch.compile": _stream(_torch, compiled=True, dynamic=True)}
    yield case("checkpoint/embed-unseen-lengths", 1.5, runners=ours | peers)
    yield case("onnx/embed-unseen-lengths", 1, runners=ours | {"onnxruntime": _stream(_onnx, dynamic=True)})
    for figure, (name, target, unit) in enumerate((("first-embedding", 3, "s"), ("peak-memory", 2, "B"))):
        runners = {library: partial(_start, library, figure) for library in FIRST_EMBEDDING}
        yield Case(f"start/{name}", target, (), runners, measured=True, unit=unit)
