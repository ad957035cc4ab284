"""The notation against brute force, NumPy and einops."""

import itertools
import math
import random
import string
from functools import partial

import einops
import numpy as np
import pytest
import torch
from checks import assert_close

import einloom as el

REDUCE = {
    "sum": (torch.sum, 0.0),
    "mean": (torch.mean, 0.0),
    "prod": (torch.prod, 1.0),
    "max": (torch.amax, -math.inf),
    "min": (torch.amin, math.inf),
    "logsumexp": (lambda terms: terms.logsumexp(0), -math.inf),
    "argmax": (torch.argmax, 0),
    "any": (torch.any, False),
    "all": (torch.all, True),
}
COMBINE = {
    "mul": lambda *xs: math.prod(xs),
    "add": lambda *xs: sum(xs),
    "custom": lambda *xs: abs(xs[0]) - sum(xs[1:]) ** 2,
}


class RandomSpec:
    """A spec in words. Each item is its text, its length, and its position as a function of the axes' values."""

    def __init__(self, seed):
        self.random = choose = random.Random(seed)
        self.sizes = {name: choose.randint(1, 3) for name in ("i", "j", "kk", "é")}
        self.read = []
        self.row = tuple(choose.choices([1, 2], k=choose.randint(0, 2)))
        self.has_row = False
        self.terms = [[self.operand_item() for _ in range(choose.randint(0, 2))] for _ in range(choose.randint(1, 3))]
        self.kept = []
        self.result = [self.result_item() for _ in range(choose.randint(0, 2))]
        if choose.random() < 0.3:
            self.has_row = True
            self.sizes |= {f"row{n}": size for n, size in enumerate(self.row)}
            axes = [("", size, lambda at, n=n: at[f"row{n}"]) for n, size in enumerate(self.row)]
            self.read = [f"row{n}" for n in range(len(self.row))] + self.read
            for term, names in ((self.terms[0], []), (self.result, self.kept))[: choose.randint(1, 2)]:
                term[:0] = [("..r..", None, None), *axes]
                names += self.read[: len(self.row)]
        self.names = list(dict.fromkeys(self.read + self.kept))

    def forms(self):
        a, b = self.random.sample(["i", "j", "kk", "é"], 2)
        (n, k), s, d = (self.sizes[a], self.sizes[b]), self.random.randint(1, 3), self.random.randint(1, 2)
        c, span = self.random.randrange(s), d * (k - 1) + 1
        return {
            "name": ([a], a, n, lambda at: at[a]),
            "group": ([a, b], f"({a} {b})", n * k, lambda at: at[a] * k + at[b]),
            "fixed": ([], f"[{c}]", c + 1, lambda at: c),
            "one": ([], "1", 1, lambda at: 0),
            "slice": ([a], f"{s}*{a}+{c}", s * n, lambda at: s * at[a] + c),
            "window": ([a, b], f"{s}*{a} + {d}*{b}", s * (n - 1) + span, lambda at: s * at[a] + d * at[b]),
            "centred": ([a, b], f"~{s}*{a}+{d}*{b}", s * n - c, lambda at: s * at[a] + d * at[b] - (span - 1) // 2),
            "segment": ([a], f"{c}^{a}^{d}", c + n + d, lambda at: c + at[a]),
        }

    def item(self, names, without=""):
        forms = self.forms()
        used, *item = forms[self.random.choice(["name"] * 4 + [form for form in forms if form != without])]
        names += used
        return tuple(item)

    def operand_item(self):
        return self.item(self.read)

    def result_item(self):
        return self.item(self.kept, without="centred")

    @property
    def text(self):
        *operands, result = (" " + " ".join(item[0] for item in term) for term in (*self.terms, self.result))
        return f"{','.join(operands)} -> {result}"

    def shape(self, term):
        return tuple(length for _, length, _ in term if length is not None)

    def brute_force(self, operands, combine, reduce):
        cells = {}
        for values in itertools.product(*(range(self.sizes[name]) for name in self.names)):
            at = dict(zip(self.names, values))
            *reads, cell = (tuple(place(at) for _, _, place in term if place) for term in (*self.terms, self.result))
            if all(0 <= i < n for read, x in zip(reads, operands) for i, n in zip(read, x.shape)):
                cells.setdefault(cell, []).append(combine(*(x[read] for x, read in zip(operands, reads))))
        function, neutral = REDUCE[reduce]
        shape = self.shape(self.result)
        found = [function(torch.stack(cells[c])) if c in cells else torch.tensor(neutral) for c in np.ndindex(shape)]
        return torch.stack(found).reshape(shape)


@pytest.mark.parametrize("seed", range(250))
def test_random_specs_match_brute_force(seed):
    spec, rng = RandomSpec(seed), np.random.default_rng(seed)
    combine, reduce = spec.random.choice(list(COMBINE)), spec.random.choice(["sum", *REDUCE])
    if reduce == "argmax" and ("~" in spec.text or "+" in spec.text.partition("->")[2]):
        reduce = "max"  # brute force would have to count the positions that no term reaches
    operands = [torch.tensor(rng.integers(-4, 5, spec.shape(term)) / 2, requires_grad=True) for term in spec.terms]
    wanted = spec.brute_force(operands, COMBINE[combine], reduce)
    sizes = {name: spec.sizes[name] for name in spec.names if not name.startswith("row")}
    # The first character keeps a spec of single letters from being read as NumPy's.
    text = (
        spec.text if not spec.text.replace(" ", "").replace(",", "").replace("->", "").isalpha() else spec.text + " ()"
    )

    def function(*xs):
        found = el.einsum(
            text, *xs, combine=COMBINE[combine] if combine == "custom" else combine, reduce=reduce, **sizes
        )
        return found.reshape(wanted.shape)

    arrays = [x.detach().numpy() for x in operands]
    assert_close(function(*arrays), wanted, 1e-10)
    if wanted.requires_grad:
        weights = rng.standard_normal(wanted.shape)
        gradients = torch.autograd.grad(
            wanted, operands, torch.tensor(weights).to(wanted.dtype), materialize_grads=True
        )
        assert_close(el.vjp(function, *arrays)[1](np.asarray(weights)), gradients, 1e-10)


@pytest.mark.parametrize("seed", range(80))
def test_letters_match_numpy(seed, rng):
    choose = random.Random(seed)
    sizes = {letter: choose.randint(1, 4) for letter in "abcZ"}
    terms, arrays = [], []
    for _ in range(choose.randint(1, 4)):
        letters = choose.choices("abcZ", k=choose.randint(0, 3))
        own = {letter: choose.choice([size, size, size, 1]) for letter, size in sizes.items()}
        shape = [own[letter] for letter in letters]
        if choose.random() < 0.3:
            place = choose.randint(0, len(letters))
            letters.insert(place, "...")
            shape[place:place] = [choose.choice([1, size]) for size in (2, 3)][choose.randint(0, 2) :]
        terms.append("".join(letters))
        arrays.append(np.asarray(rng.standard_normal(shape)))
    spec = ", ".join(terms)
    if choose.random() < 0.7:
        used = sorted(set(spec) & set(sizes))
        spec += " -> ..." + "".join(choose.sample(used, choose.randint(0, len(used))))
    assert_close(el.einsum(spec, *arrays), np.einsum(spec, *arrays), 1e-10)


@pytest.mark.parametrize(
    ("pattern", "reduction", "sizes"),
    [
        ("b c h w -> b h w c", None, {}),
        ("b c h w -> (w b) (h c)", None, {}),
        ("b (c r) (h p) w -> b (p c) h (r w) 1", None, {"r": 2, "p": 3}),
        ("b ... w -> w (...) () b", None, {}),
        ("... h w -> ... (w h)", None, {}),
        ("b c (h 2) (w p) -> b c h w", "max", {"p": 5}),
        ("b c h w -> 1 c () 1", "mean", {}),
        ("b ... -> b", "sum", {}),
        ("b c h w -> (w c)", "min", {}),
        ("b c h w -> b (r c) (h 2) w 3", "repeat", {"r": 2}),
    ],
)
def test_patterns_match_einops(pattern, reduction, sizes, rng):
    x = rng.standard_normal((2, 4, 6, 5))
    wanted = einops.reduce(x, pattern, reduction or "rearrange", **sizes)
    assert_close(el.einsum(pattern, x, reduce=reduction if reduction in REDUCE else "sum", **sizes), wanted, 1e-12)


@pytest.mark.parametrize(
    ("spec", "operands", "options", "expected"),
    [
        ("a, b -> a^b", [[1, 2], [3]], {}, [1, 2, 3]),
        ("a -> 2^a^1", [[5]], {"reduce": "max"}, [-(2**63)] * 2 + [5, -(2**63)]),
        ("a^b -> b^a", [[1, 2, 3]], {"a": 1}, [2, 3, 1]),
        ("a k, b k, k -> a^b", [[[1, 2]], [[3, 4], [5, 6]], [1, 10]], {}, [21, 43, 65]),
        ("a c, b d -> a^b c^d", [[[1]], [[2, 3]]], {}, [[1, 0, 0], [0, 2, 3]]),
        ("a^b, b ->", [[1, 2, 3], [1, 10]], {}, 32),
        ("batch, batch ->", [[1, 2], [3, 4]], {}, 11),
        ("i->ii", [[1, 2]], {}, [[1, 0], [0, 2]]),
        ("...i->i", [[[1, 2], [3, 4]]], {}, [4, 6]),
        ("..b.. ..i.., ..i.. o -> ..b.. o", [[[[1, 2]]], [[[1], [10]]]], {}, [[21]]),
        ("..b.. ..i.. -> ..b..", [[[1, 2], [3, 4]]], {"b": (2,)}, [3, 7]),
        ("j i -> ", [[[1, 7], [7, 2]]], {"reduce": "argmax"}, 1),
        ("~o+k -> o", [[3.0, 1, 2]], {"reduce": "mean", "k": 3}, [2, 2, 1.5]),
        ("~o+k -> o", [[3, 1, 2]], {"reduce": "argmin", "k": 3}, [2, 1, 0]),
        ("i j -> i", [np.zeros((2, 0))], {"reduce": "min"}, [math.inf] * 2),
        ("i, -> i", [[1, 2], 2.5], {}, [2.5, 5]),
        ("i, i ->", [[1, 2], [1, 3]], {"combine": el.eq}, 1),
    ],
)
def test_worked_examples(spec, operands, options, expected):
    assert (
        el.einsum(spec, *(x if isinstance(x, float) else el.tensor(x) for x in operands), **options).tolist()
        == expected
    )


def test_a_rearrangement_is_a_view_and_keeps_its_dtype():
    x = el.arange(12, dtype=el.int8).reshape(2, 6)
    el.einsum("b (h d) -> h b d", x, h=2)[1, 0].zero_()
    assert x[0].tolist() == [0, 1, 2, 0, 0, 0]
    assert [el.einsum(spec, x).dtype for spec in ("b n -> (n b)", "b n -> b n^1", "b n -> b")] == [
        el.int8,
        el.int8,
        el.int64,
    ]


def test_combine_is_keyed_by_what_it_computes():
    x, settings = el.tensor([1.0, 2.0]), {"power": 2}

    def combine(a):
        return a ** settings["power"] * scale

    scale = el.tensor(1.0)
    assert el.einsum("i ->", x, combine=combine).item() == 5
    settings["power"], scale = 3, el.tensor(2.0)
    assert el.einsum("i ->", x, combine=combine).item() == 18
    assert el.grad(lambda s: el.einsum("i ->", x, combine=lambda a: a * s))(scale).item() == 3


def test_a_long_product_is_ordered(rng):
    chain = [el.zeros(shape) for shape in ((500, 500), (500, 500), (500, 500), (500,))]
    for options in ({}, {"combine": "add", "reduce": "max"}, {"combine": "add", "reduce": "logsumexp"}):
        plan = el.explain(lambda *xs, options=options: el.einsum("i j, j k, k l, l -> i", *xs, **options), *chain)
        assert plan.plan.cycles < 3e6


@pytest.mark.parametrize(
    ("spec", "shapes", "sizes", "message", "column"),
    [
        ("i mid, mid j -> i j", [(2, 3), (4, 5)], {}, "axis 'mid' is 3 in operand 1 but 4 in operand 2", 7),
        ("i j, j -> i", [(2, 3), (1,)], {}, "axis 'j' is 3 in operand 1 but 1 in operand 2", 5),
        ("ii->i", [(2, 1)], {}, "axis 'i' is 2 in operand 1 but 1 in operand 1", 1),
        ("i -> i r", [(2,)], {}, "nothing determines the size of axis 'r'", 7),
        ("o+k -> o", [(5,)], {"o": 3}, "size of axis 'k'", 0),
        ("o+k, k -> o", [(2,), (3,)], {}, "window of span 3 does not fit", 0),
        ("b (h d) -> b h d", [(2, 7)], {"h": 2}, "cannot be made from h=2", 2),
        ("i -> i", [(2,)], {"k": 3}, "names no axis", 0),
        ("i j", [(2, 2)], {}, "expected '->'", 3),
        ("i j -> i", [(2,)], {}, "operand 1 has 1 axes", 0),
        ("..a.. ..b.. -> ..a..", [(2, 2)], {}, "how many axes the row 'a'", 0),
        ("i -> 2*i+2", [(2,)], {}, "less than its stride", 5),
        ("[2] -> ", [(2,)], {}, "position 2 is outside", 0),
        ("i $ -> i", [(2,)], {}, "found '\\$'", 2),
    ],
)
def test_errors_point_at_their_cause(spec, shapes, sizes, message, column):
    with pytest.raises(el.NotationError, match=message) as raised:
        el.einsum(spec, *map(el.zeros, shapes), **sizes)
    assert str(raised.value).splitlines()[1:] == ["    " + spec, " " * (4 + column) + "^"]


def test_errors_use_labels():
    with pytest.raises(el.NotationError, match=r"2 in operand 1 \('keys'\) but 3 in operand 2"):
        el.einsum("i, i ->", el.label(el.zeros(2), "keys"), el.zeros(3))


def test_damaged_specs_raise_only_the_notations_error():
    refused = 0
    for seed in range(3000):
        spec = RandomSpec(seed)
        text, choose = list(spec.text), spec.random
        for _ in range(choose.randint(1, 3)):
            place = choose.randrange(len(text))
            text[place : place + choose.randint(0, 1)] = [
                choose.choice([*"ij0123()[]^~*+,. ²\n\0", "", "...", "->", "..r..", "9" * 14])
            ]
        sizes = {
            name: choose.choice([spec.sizes[name]] * 9 + [0, -1, 1.5, (2,)])
            for name in spec.names
            if choose.random() < 0.8
        }
        try:
            el.explain(partial(el.einsum, "".join(text), **sizes), *(np.zeros(spec.shape(t)) for t in spec.terms))
        except el.NotationError as error:
            assert str(error).endswith("^")
            refused += 1
    assert refused > 2000


def test_limits_are_refused_at_once():
    many = " ".join(f"{a}{b}" for a in "xyz" for b in string.ascii_lowercase)
    tangled = ",".join(" ".join(f"..r{n}{m}.." for m in range(9)) for n in range(2)) + ", ..r00.. ..r00.. ->"
    for spec, ranks, sizes in (
        ("i " * 10**6, [1], {}),
        (f"-> ({many})", [0], dict.fromkeys(many.split(), 1)),
        (tangled, [40, 40, 1], {}),
    ):
        with pytest.raises(el.NotationError, match=r"at most|tangled|does not fit"):
            el.einsum(spec, *(np.zeros((1,) * rank) for rank in ranks), **sizes)
