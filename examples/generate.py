"""Text generation with a GPT-2 checkpoint. The key/value cache is written in place, by one program for every token."""

import argparse
import itertools
from typing import ClassVar

import pretrained
from tokenizers.decoders import DecodeStream

import einloom as el
import einloom.nn.functional as F
from einloom import nn

MODEL = "distilbert/distilgpt2"


class Dense(nn.Module):
    """A linear layer that stores its weight as `(inputs, outputs)`, as GPT-2's checkpoints do."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = el.param(), el.param()

    def forward(self, x):
        return x @ self.weight + self.bias


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.ln_1, self.ln_2 = (nn.LayerNorm(config.n_embd, config.layer_norm_epsilon) for _ in range(2))
        self.split, self.merge, self.up, self.down = (Dense() for _ in range(4))

    def forward(self, x, keys, values, position):
        q, k, v = self.split(self.ln_1(x)).unflatten(2, (3, keys.shape[1], -1)).permute(2, 0, 3, 1, 4)
        keys.narrow(2, position, x.shape[1]).copy_(k)
        values.narrow(2, position, x.shape[1]).copy_(v)
        x = x + self.merge(F.cached_attention(q, keys, values, position).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.ln_2(x)), "tanh"))


class GPT2(nn.Module):
    supported: ClassVar = {
        "model_type": "gpt2",
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    }
    renames: ClassVar = {
        r"\.attn\.(masked_)?bias|^lm_head": None,
        r"^transformer\.": "",
        r"attn\.c_attn": "split",
        r"attn\.c_proj": "merge",
        r"mlp\.c_fc": "up",
        r"mlp\.c_proj": "down",
    }

    def __init__(self, config):
        super().__init__()
        self.heads, self.end_of_text = config.n_head, config.eos_token_id
        self.wte, self.wpe = (nn.Embedding(rows, config.n_embd) for rows in (config.vocab_size, config.n_positions))
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def new_cache(self, batch):
        """Room for each block's keys and values at every position."""
        shape = batch, self.heads, self.wpe.num_embeddings, self.wpe.embedding_dim // self.heads
        return [(el.zeros(shape), el.zeros(shape)) for _ in self.h]

    def forward(self, tokens, cache, position):
        x = self.wte(tokens) + self.wpe.weight.narrow(0, position, tokens.shape[1])
        for block, (keys, values) in zip(self.h, cache):
            x = block(x, keys, values, position)
        return F.linear(self.ln_f(x[:, -1]), self.wte.weight)


@el.jit
def advance(model, tokens, cache, position):
    """Adds tokens to the cache at `position`, a 0-d tensor that moves past them. Returns the next token's logits."""
    logits = model(tokens, cache, position)
    position += tokens.shape[1]
    return logits


@el.jit
def choose(logits, temperature):
    """The likeliest tokens, after Gumbel noise: that draws them from `softmax(logits / temperature)`."""
    if temperature > 0:
        logits = logits - (-el.rand_like(logits).log()).log() * temperature
    return logits.argmax(1, keepdim=True)


def generate(model, tokens, temperature=0.0):
    """Yields the next token of each row of `tokens`, until the model has no more positions."""
    cache, position = model.new_cache(len(tokens)), el.tensor(0)
    for _ in range(model.wpe.num_embeddings - tokens.shape[1] + 1):
        tokens = choose(advance(model, tokens, cache, position), temperature)
        yield tokens[:, 0].tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--tokens", type=int, default=50, help="the most to add")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    model, tokenizer = pretrained.load(GPT2, options.model), pretrained.tokenizer(options.model)
    prompt = tokenizer.encode(options.prompt).ids or [model.end_of_text]
    if len(prompt) > model.wpe.num_embeddings:
        parser.error(f"the prompt has {len(prompt)} tokens, and the model takes {model.wpe.num_embeddings}")
    el.manual_seed(options.seed)
    text = DecodeStream(skip_special_tokens=True)  # one character may take several tokens
    print(options.prompt, end="")
    for (token,) in itertools.islice(generate(model, el.tensor([prompt]), options.temperature), options.tokens):
        if token == model.end_of_text:
            break
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
