"""Each family of GPU kernels: the schedule that it gets, that NVIDIA's assembler takes it, and its results."""

import random
import re
import shutil
import subprocess

import gpu_programs
import numpy as np
import pytest
from checks import assert_close
from emulator import emulated
from emulator.memory import Fault

import einloom as el
from conformance.entries import ENTRIES
from conformance.run import run
from einloom.compiler.gpu.thread import Grid
from einloom.core import tree
from einloom.core.formula import node, wrap
from einloom.core.operators import operator
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import DTYPES
from einloom.ir.index import make_axes

F = el.nn.functional


@pytest.fixture(scope="module", autouse=True)
def driver():
    with emulated() as made:
        yield made


def ints(*shape, below=50):
    return lambda rng: rng.integers(0, below, shape)


@operator
def up_to(a):
    i, j, k = make_axes([*a.shape, a.shape[1]])
    return wrap(graph.formula([i, j], ex.reduce("sum", [k], [node(a)[i.index, k.index]], [j.index - k.index])))


def rnn(x, w):
    return el.scan(lambda h, row: ((h @ w / 4 + row).tanh(),) * 2, x[0], x)


# The function, its operands, and what `explain` must say about it.
FAMILIES = {
    "pointwise": (lambda a, b: (a * b).tanh() + 1, [(60, 40), (40,)], r"pointwise \[60, 40\], 1x4"),
    "pointwise-odd": (lambda a: -a, [(530_001,)], r"pointwise \[530001\], 2x1"),
    "transpose": (lambda a, b: a + b.mT, [(2, 45, 70), (2, 70, 45)], "transpose"),
    "random": (lambda a: a + el.uniform(at=3), [(64, 64)], "4x1 points"),
    "rows": (lambda a: a.sum(1), [(37, 260)], r"rows \[37\], \d+ threads each: sum over \[260\] by 4"),
    "columns": (lambda a: a.prod(0), [(40, 70)], r"columns \[70\], 8 threads"),
    "whole": (lambda a: a.mean(), [(300, 500)], r"(?s)rows \[9\].*kernel 1"),
    "split-columns": (lambda a: a.min(0), [(3000, 33)], r"(?s)columns \[\d+, 33\].*kernel 1"),
    "positions": (lambda a: (a.round().max(1), a.round().argmin()), [(5, 9001)], "argmax over"),
    "several-axes": (lambda a: a.var((0, 2)), [(30, 5, 44)], r"sum over \[30, 44\]"),
    "norms": (lambda a, b: (a.renorm(2, 0, 3.0), a.dist(b, 3), a.std(0), a.norm(1)), [(20, 90)] * 2, "rows"),
    "softmax": (lambda a: a.softmax(1), [(70, 300)], r"(?s)\Akernel 0.*max over.*sum over(?!.*kernel).*memory: 0 B"),
    "softmax-columns": (lambda a: a.log_softmax(0), [(100, 70)], "columns.*max over.*sum over"),
    "softmax-long": (lambda a: a.softmax(1), [(2, 20_000)], "max over.*sum over"),
    "layer-norm": (el.grad(lambda a, w: F.layer_norm(a, [96], w).sin().sum(), (0, 1)), [(30, 96), (96,)], "rows"),
    "window": (lambda a: F.max_pool2d(a, 3, 2, 1), [(2, 3, 13, 15)], "1 threads each"),
    "matmul": (lambda a, b: (a @ b).relu(), [(70, 37), (37, 132)], r"tiles \[70, 132\] by 64x64, 4x4 in registers"),
    "matmul-large": (lambda a, b: a @ b.T, [(1500, 9), (1501, 9)], "by 128x128, 8x8"),
    "matmul-long": (lambda a, b: a.mT @ b, [(2, 700, 20), (700, 9)], r"(?s)tiles \[5, .*kernel 1"),
    "matmul-double": (lambda a, b: a.double() @ b.double(), [(40, 33), (33, 20)], "tiles"),
    "max-plus": (lambda a, b: el.tropical("i k, k j -> i j", a, b), [(40, 33), (33, 50)], "tiles.*max over"),
    "viterbi": (lambda a, b: (a[:, :, None] + b).max(1), [(40, 33), (33, 50)], "tiles.*argmax over"),
    "distances": (lambda a, b: el.cdist(a, b, 1), [(40, 33), (50, 33)], "tiles.*sum over"),
    "nearest": (
        lambda a, b: (a[:, None] - b).square().sum(-1).min(1),
        [(1000, 10), (270, 10)],
        r"(?s)then argmin over the columns.*memory: \d\d kB",
    ),
    "nearest-of-few": (lambda a, b: (a @ b).argmax(1), [(4200, 9), (9, 64)], "then argmax over the columns"),
    "nearest-by-column": (lambda a, b: (a @ b).exp().sum(0), [(600, 9), (9, 450)], "then sum over the columns"),
    "all-pairs": (
        lambda a, b, w: (-(a[:, None] - b).square().sum(-1)).exp() @ w,
        [(300, 3), (400, 3), (400,)],
        r"(?s)\Akernel 0(?!.*kernel).*memory: 0 B",
    ),
    "convolution": (lambda a, w: F.conv2d(a, w, padding=1), [(2, 5, 9, 11), (12, 5, 3, 3)], r"tiles.*\[5, 3, 3\]"),
    "convolution-gradient": (
        el.grad(lambda a, w: F.conv2d(a, w, stride=2, padding=1).square().sum(), (0, 1)),
        [(2, 9, 9, 11), (12, 9, 3, 3)],
        "tiles",
    ),
    "attention": (lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True), [(2, 40, 16)] * 2, "tiles"),
    "gather": (lambda a, i: a[i], [(50, 12), ints(7, 9)], "pointwise"),
    "scatter-in-order": (lambda a, i, v: a.index_add(0, i, v), [(50, 12), ints(30), (30, 12)], r"each over \[30\]"),
    "scatter-atomic": (lambda a, i, v: a.index_add(0, i, v), [(50, 12), ints(300), (300, 12)], "atomic add"),
    "scatter-last-wins": (lambda a, i, v: a.index_copy(0, i, v), [(50, 12), ints(300), (300, 12)], "atomic max"),
    "scatter-cells": (lambda a, i, v: a.scatter(1, i, v), [(6, 50), ints(6, 90), (6, 90)], "atomic max"),
    "running-sum": (lambda a: (a.cumsum(1), a.cummax(0)), [(3, 1000)], r"(?s)\A(?!.*repeat).*scan \["),
    "prefix-sum": (el.value_and_grad(lambda a: up_to(a).sin().sum()), [(9, 150)], r"32 threads each: running sum"),
    "prefix-sum-columns": (lambda a: up_to(a.T).T, [(45, 20)], "running sum"),
    "running-gradient": (el.grad(lambda a: a.cumprod(0).sum()), [(11, 300)], r"scan \[300\]"),
    "recurrent": (lambda x, w: el.grad(lambda w: rnn(x, w)[1].sum())(w), [(5, 3, 9), (9, 9)], "repeat 5 times"),
    "selection": (lambda a: (a.round().topk(20), a.double().topk(3, 0, False)), [(5, 1300)], "20 largest"),
    "sort": (lambda a: (a.round().sort(1), a.double().round().sort(0, True)), [(7, 300)], r"sort \[7, 300\]"),
    "sort-long": (lambda a: (a.double().round().argsort(1), a.median(1)), [(1, 4500)], "at 4096 apart"),
    "host": (lambda a: a.norm("nuc") + 1, [(9, 6)], "call NumPy"),
    "maths": (lambda a: (a.exp().sin() % a, a.double().erf() ** 2.5, a.half().log()), [(200,)], "pointwise"),
}


def operands(name):
    rng = np.random.default_rng(0)
    return [el.tensor(x(rng) if callable(x) else rng.standard_normal(x, np.float32)) for x in FAMILIES[name][1]]


def on_both(function, *tensors):
    found = tree.leaves(el.jit(function)(*(each.cuda() for each in tensors)))
    assert all(each.is_cuda for each in found)
    return [each.cpu() for each in found], tree.leaves(el.jit(function)(*tensors))


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    function, _, schedule = FAMILIES[name]
    assert re.search(schedule, text := repr(el.explain(function, *operands(name), target="cuda:sm_90"))), text
    assert_close(*on_both(function, *operands(name)), 1e-4)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not on the PATH")
@pytest.mark.parametrize(("name", "architecture"), [*((name, "sm_90") for name in FAMILIES), ("max-plus", "sm_75")])
def test_ptxas_assembles_into_registers(name, architecture, tmp_path):
    plan = el.explain(FAMILIES[name][0], *operands(name), target=f"cuda:{architecture}")
    for text in {kernel.assembly for kernel in plan.kernels}:
        (tmp_path / "kernel.ptx").write_text(text)
        command = ["ptxas", f"-arch={architecture}", "--verbose", "--warning-as-error", "kernel.ptx"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        # The assembler gives up a few words where that lets another block run.
        assert int(re.search(r"(\d+) bytes stack frame", result.stderr)[1]) <= 32, result.stderr


def assembly(function, *shapes):
    return el.explain(function, *map(el.zeros, shapes), target="cuda:sm_90").kernels[0].assembly


def test_the_instructions_are_the_intended_ones():
    chain = assembly(lambda a, b: a * b + a, 4096, 4096)
    assert "ld.global.v4" in chain and "st.global.v4" in chain
    assert "mul.rn" in chain and "fma" not in chain  # with `.rn`, the assembler may not fuse them either
    assert "shfl.sync" in assembly(lambda a: a.sum(1), (512, 512))
    product = assembly(el.matmul, (2048, 64), (64, 2048))
    assert product.count("fma.rn.f32") == 64 and "ld.shared.v4" in product and "div." not in product


def test_other_sizes_share_the_code():
    assert assembly(el.matmul, (2000, 60), (60, 3000)) == assembly(el.matmul, (2100, 70), (70, 3100))
    assert assembly(lambda a: a.softmax(1), (5000, 600)) == assembly(lambda a: a.softmax(1), (7000, 700))


def test_positions_past_32_bits_are_computed_in_64():
    (kernel,) = el.explain(lambda a: a + a.T, el.zeros(1 << 17)[:, None], target="cuda:sm_90").kernels
    assert kernel.blocks * kernel.threads * 16 >= 1 << 34 and re.search(r"div\.[su]64", kernel.assembly)


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)
def test_every_dtype(dtype, rng):
    def everything(a, i):
        return a.amax(1), a.argmin(0), a.T.clone(), a.index_add(0, i, a), a.topk(2).indices, a.argsort(), a == a[0, 0]

    a, i = el.tensor(rng.integers(0, 3, (40, 48))).to(dtype), el.tensor(rng.integers(0, 40, 40))
    assert_close(*on_both(everything, a, i), 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scalar_maths_has_the_bits_of_the_cpu(dtype, rng):
    limits = np.finfo(dtype)
    special = [
        0,
        -0.0,
        np.inf,
        -np.inf,
        np.nan,
        limits.max,
        limits.tiny,
        limits.smallest_subnormal,
        3 * limits.tiny / 8,
    ]
    x = np.append(rng.integers(0, 256, 400 * limits.bits // 8, np.uint8).view(dtype), np.array(special, dtype))
    x = np.append(x, rng.standard_normal(200).astype(dtype))
    a, b = np.append(x, np.repeat(x[400:409], 9)), np.append(rng.permutation(x), np.tile(x[400:409], 9))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(el.tensor(a).cuda().fmod(el.tensor(b).cuda()).cpu(), np.fmod(a, b))

    def functions(a, b):
        return a.exp(), a.log(), a.sin(), a.tanh(), a / b, a.sqrt(), a.maximum(b), a.round(), a.bfloat16().float()

    for found, wanted in zip(*on_both(functions, el.tensor(a), el.tensor(b))):
        np.testing.assert_array_max_ulp(np.nan_to_num(found, nan=7), np.nan_to_num(wanted, nan=7), 1)


def test_nan_passes_through_reductions_and_tiles(rng):
    a = el.tensor(rng.standard_normal((20, 300), np.float32))
    a[3, 77] = a[5, 299] = a[5, 8] = np.nan

    def best(a):
        return a.amax(1), a.min(1), a.median(1), a.topk(2).indices, el.tropical("i k, j k -> i j", a, a)

    assert_close(*on_both(best, a), 0)


def test_many_operands_fit_a_kernel():
    plan = el.explain(lambda *parts: sum(parts).softmax(1), *(el.zeros(70, 40) for _ in range(600)), target="cuda")
    assert max(len(each.launch.pointers + each.launch.params) for each in plan.kernels) <= 512


def test_a_long_sum_keeps_its_accuracy():
    values = el.tensor(np.full(1 << 20, 0.1, np.float32)).cuda()
    assert values.sum().item() == pytest.approx(float(np.float32(0.1)) * (1 << 20), rel=2e-7)


def test_the_emulator_notices_a_missing_barrier(driver, monkeypatch):
    if driver is None:
        pytest.skip("a real GPU might get it right by chance")
    monkeypatch.setattr(Grid, "barrier", lambda grid: None)
    with pytest.raises(Fault, match="race"):
        el.jit(lambda a: a.sum())(el.ones(4000, device="cuda"))


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_match_the_interpreter(seed):
    gpu_programs.check(seed)


@pytest.mark.parametrize("entry", random.Random(0).sample(sorted(ENTRIES), 30))
def test_pytorch_samples(entry):
    passed, excused, failures = run(entry, lambda checks: random.Random(entry).sample(checks, 1), on="cuda:0")
    assert passed + excused and not failures, "\n".join(failures)
