"""The checkpoint examples against `transformers`, on small random models of the same architectures."""

import itertools
import json
import sys

import classify
import embed
import generate
import numpy as np
import pretrained
import pytest
import tokenizers
import torch
import transformers
from checks import assert_close, check_gradients
from PIL import Image

import einloom as el
import einloom.nn.functional as F

WORDS = ["pad", "a", "b", "c", "d", "e", "f", "end"]


def saved(kind, folder, **settings):
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval().requires_grad_(False)
    for name, value in model.state_dict().items():
        if value.is_floating_point():
            value.add_(torch.rand_like(value) if "running_var" in name else torch.randn_like(value) / 5)
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "pad"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def output(example, *arguments):
        monkeypatch.setattr(sys, "argv", ["example", "--model", *map(str, [tmp_path, *arguments])])
        example.main()
        return capsys.readouterr().out.splitlines()

    return output


def test_embeddings(tmp_path, run):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 12, "max_position_embeddings": 4}
    theirs = saved(transformers.BertModel, tmp_path, vocab_size=8, num_hidden_layers=2, **sizes)
    sentences = ["a b c d e f", "f e"]
    found = embed.encode(pretrained.load(embed.Bert, tmp_path), pretrained.tokenizer(tmp_path), sentences)
    means = torch.cat([theirs(torch.tensor([ids]))[0].mean(1) for ids in ([1, 2, 3, 4], [6, 5])])
    assert_close(found, torch.nn.functional.normalize(means))
    assert run(embed, *sentences)[0] == " 1.000  a b c d e f"
    with pytest.raises(ValueError, match="model_type='bert', and this example needs 'gpt2'"):
        pretrained.load(generate.GPT2, tmp_path)


def test_generation_takes_one_plan_for_every_position(tmp_path, run):
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 2, "n_positions": 12, "bos_token_id": 7, "eos_token_id": 7}
    theirs = saved(transformers.GPT2LMHeadModel, tmp_path, vocab_size=8, **sizes)
    model, tokens, traces = pretrained.load(generate.GPT2, tmp_path), np.arange(12)[None] * 5 % 7 + 1, []
    model.register_forward_hook(lambda *_: traces.append(None))
    cache, position = model.new_cache(1), el.tensor(0)
    found = [generate.advance(model, part.copy(), cache, position) for part in np.split(tokens, range(3, 12), 1)]
    assert_close(el.stack(found, 1), theirs(torch.tensor(tokens)).logits[:, 2:])
    assert len(traces) == 2
    with pytest.raises(IndexError):
        generate.advance(model, tokens[:, :1].copy(), cache, position)
    text = [*tokens[0, :3], *(token for (token,) in generate.generate(model, el.tensor(tokens[:, :3])))]
    assert text[3:] == theirs(torch.tensor([text[:-1]])).logits[0, 2:].argmax(1).tolist()
    prompt, added = " ".join(WORDS[n] for n in text[:3]), itertools.takewhile(lambda n: n != 7, text[3:])
    (line,) = run(generate, prompt, "--temperature", 0)
    assert line.removeprefix(prompt).split() == [WORDS[n] for n in added]


def test_sampling_follows_the_softmax():
    el.manual_seed(0)
    drawn = generate.choose(el.tensor([1.0, 4, 9]).log().expand(6000, 3), 2.0)
    assert_close(np.bincount(drawn.numpy()[:, 0]) / 6000, np.array([1, 2, 3]) / 6, 0.015)


def test_cached_attention_ignores_the_rest_of_the_cache(rng):
    q, k, v = (rng.standard_normal(shape) for shape in ((4, 2, 3), (2, 7, 3), (2, 7, 5)))
    check_gradients(lambda *operands: F.cached_attention(*operands, 3), q, k, v, order=1)
    wanted = F.scaled_dot_product_attention(q, k, v, np.tri(2, 7, 3, bool), enable_gqa=True)
    k[:, 5:] = v[:, 5:] = np.nan
    assert_close(F.cached_attention(q, k, v, el.tensor(3)), wanted)
    with pytest.raises(IndexError, match="leave the cache"):
        F.cached_attention(q, k, v, el.tensor(6))


def test_classification(tmp_path, run, rng):
    sizes = {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1], "num_labels": 3}
    theirs = saved(transformers.ResNetForImageClassification, tmp_path, **sizes)
    settings = {"size": 16, "crop_pct": 0.875, "resample": 3, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    image = Image.fromarray(rng.integers(0, 256, (41, 30, 3), np.uint8))
    image.save(tmp_path / "image.png")
    pixels = classify.prepare(image, pretrained.settings(tmp_path, "preprocessor_config.json"))[None]
    wanted = theirs(transformers.ConvNextImageProcessorPil(**settings)(image, return_tensors="pt").pixel_values).logits
    assert_close(classify.classify(pretrained.load(classify.ResNet, tmp_path), pixels), wanted)
    assert run(classify, tmp_path / "image.png")[1].endswith(f"LABEL_{wanted.argmax()}")
