"""Sentence embeddings from a BERT checkpoint. Prints how similar each sentence is to the first."""

import argparse
import math
from typing import ClassVar

import numpy as np
import pretrained

import einloom as el
import einloom.nn.functional as F
from einloom import nn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the sofa.", "The kitten is napping on a couch.", "Interest rates rose again in March."]


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, config.intermediate_size), nn.Linear(config.intermediate_size, width)
        self.norm1, self.norm2 = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))

    def forward(self, x, mask):
        q, k, v = (
            part(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        x = self.norm1(x + self.merge(mixed.transpose(1, 2).flatten(2)))
        return self.norm2(x + self.down(F.gelu(self.up(x))))


class Bert(nn.Module):
    supported: ClassVar = {
        "model_type": "bert",
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "is_decoder": False,
    }
    renames: ClassVar = {
        r"pooler\.|position_ids|^cls\.": None,
        r"^(bert\.)?(embeddings|encoder)\.|attention\.self\.|_embeddings": "",
        r"attention\.output\.dense": "merge",
        r"attention\.output\.LayerNorm": "norm1",
        r"intermediate\.dense": "up",
        r"output\.dense": "down",
        r"output\.LayerNorm": "norm2",
        "LayerNorm": "norm",
    }

    def __init__(self, config):
        super().__init__()
        self.word = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type = nn.Embedding(config.type_vocab_size, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.layer = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))

    def forward(self, tokens, mask):
        x = self.norm(self.word(tokens) + self.token_type.weight[0] + self.position.weight[: tokens.shape[1]])
        for layer in self.layer:
            x = layer(x, mask)
        return x


@el.jit
def embed(model, tokens, mask):
    """The mean of each sentence's token vectors, at unit length. `mask` is false on padding."""
    return F.normalize((model(tokens, mask) * mask[..., None]).sum(1))


def encode(model, tokenizer, sentences):
    """An embedding for each sentence. Tokens past the model's last position are left out."""
    tokenizer.enable_truncation(longest := model.position.num_embeddings)
    tokenizer.enable_padding(pad_to_multiple_of=math.gcd(8, longest))  # each new shape needs a plan, so have fewer
    batch = tokenizer.encode_batch(sentences)
    return embed(model, np.array([each.ids for each in batch]), np.array([each.attention_mask for each in batch], bool))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    options = parser.parse_args()
    vectors = encode(pretrained.load(Bert, options.model), pretrained.tokenizer(options.model), options.sentences)
    for similarity, sentence in zip(vectors.numpy() @ vectors.numpy()[0], options.sentences):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
