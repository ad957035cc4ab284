"""Kernels of every family compile for AArch64. Nothing here runs them."""

from dataclasses import fields

import pytest

import einloom as el
import einloom.nn.functional as F
from einloom.codegen.machine import llvm, object_code
from einloom.codegen.printer import print_module
from einloom.compiler.kernel import Routine
from einloom.compiler.lower.nest import lower
from einloom.compiler.target import Target
from einloom.core.dispatch import Dispatcher
from einloom.core.explain import KernelReport
from einloom.runtime import builtin, routines
from einloom.runtime.executable import load

ARM = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
SPARSE = el.sparse_csr_tensor([0, 1, 2], [3, 5], [1.0, 2.0], (2, 70))
FIELDS = [field.name for field in fields(Routine)]
FAMILIES = {
    "maths": lambda x: x.exp().log1p().tanh().sin().erf().rsqrt() ** x,
    "float64 maths": lambda x: x.double().exp().cos().log(),
    "halves": lambda x: (x.half() * 2).bfloat16().sum(0),
    "integers": lambda x: (x.long() // (x.int() | 1) << 2).to(el.uint8) > 3,
    "reductions": lambda x: (x.sum(), x.var(0), x.argmax(1), x.norm(), x.softmax(1)),
    "products": lambda x: (x @ x.T, x @ x[0], el.tropical("i k, j k -> i j", x, x)),
    "transposes": lambda x: x.T.contiguous(),
    "windows": lambda x: F.max_pool2d(F.conv2d(x.view(2, 70, 45), x[:8, :18].reshape(8, 2, 3, 3), padding=1), 2),
    "resampling": lambda x: F.interpolate(x[None, None], scale_factor=1.5, mode="bilinear"),
    "attention": el.grad(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True).sum()),
    "look-ups": el.grad(lambda x: (x[x[:, 0].long()] ** 2).sum()),
    "selection": lambda x: (x.topk(3), x.sort()),
    "scans": lambda x: (x.cumsum(0), el.scan(lambda c, row: ((c + row).tanh(), c), x[0], x)),
    "random numbers": lambda x: (el.randn_like(x), el.poisson(x)),
    "sparse times dense": lambda x: SPARSE @ x,
    "quantised": lambda x: F.linear(x, el.quantize_per_tensor(x, 0.1, 0, el.qint8)),
}


def assert_compiles(text):
    llvm().initialize_all_targets()
    llvm().initialize_all_asmprinters()
    assert "x86" not in text
    assert object_code(text, ARM)[18] == 183  # ELF's number for the architecture


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_compiles(family):
    recording, _ = Dispatcher(FAMILIES[family], guarded=True).record((el.zeros(70, 90),), {})
    launches = recording.plan(ARM).launches
    assert launches
    for launch in launches:
        assert_compiles(KernelReport(launch).llvm)


def test_sparse_kernels_compile(monkeypatch):
    """Their sizes depend on the data, so they are collected from a run."""
    sparse, plans = el.eye(50).to_sparse_csr(), []
    monkeypatch.setattr(routines, "load", lambda plan, inputs: plans.append(plan) or load(plan, inputs))
    sparse @ sparse
    assert plans
    for plan in plans:
        (launch,) = plan.launches
        assert_compiles(print_module([lower(Routine(ARM, *map(vars(launch.kernel).get, FIELDS[1:])))], ARM))


def test_the_runner_and_the_thread_pool_compile():
    assert_compiles(print_module(builtin.functions(), ARM))
