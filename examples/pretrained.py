"""What the examples that run public checkpoints share: finding a model's files, and loading its weights."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import einloom as el


def file_of(model, name):
    """The path of one of a model's files. `model` is a folder, or a name on the Hugging Face Hub."""
    if Path(model).is_dir():
        return Path(model, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


def settings(model, name="config.json"):
    return SimpleNamespace(**json.loads(file_of(model, name).read_text(encoding="utf-8")))


def tokenizer(model):
    """The model's tokenizer, without the padding and the truncation that its file may ask for."""
    from tokenizers import Tokenizer

    found = Tokenizer.from_file(str(file_of(model, "tokenizer.json")))
    found.no_padding()
    found.no_truncation()
    return found


def load(network, model):
    """A `network` class with the weights of `model`, in float32 and in evaluation mode.

    The class lists the `supported` value of each setting that it does not read. Its `renames` map patterns in the
    checkpoint's names to its own, or to None for tensors that it has no use for.
    """
    config, state = settings(model), {}
    for name, value in network.supported.items():
        if getattr(config, name, value) != value:
            raise ValueError(f"{model} has {name}={getattr(config, name)!r}, and this example needs {value!r}")
    for name, tensor in el.load(file_of(model, "model.safetensors")).items():
        for pattern, replacement in network.renames.items():
            if name and re.search(pattern, name):
                name = None if replacement is None else re.sub(pattern, replacement, name)
        if name:
            state[name] = tensor.float() if tensor.is_floating_point() else tensor
    module = el.nn.utils.skip_init(network, config)
    module.load_state_dict(state, assign=True)
    return module.eval()
