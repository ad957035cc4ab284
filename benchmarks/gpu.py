"""The benchmark on a GPU: which cases run there, and what they are compared with.

Any case runs whose einloom runner puts its inputs on the device. Its peers are PyTorch eager and `torch.compile`.
"""

from dataclasses import replace

from benchmarks.case import Case, einloom, torch
from benchmarks.cases import all_cases

SIDE = 8192  # a matrix of this side is far larger than any GPU's cache

# Name, operands, how many matrices pass through memory at least, and the formula.
STREAMS = [
    ("copy", 1, 2, "a.clone()"),
    ("chain", 2, 3, "(a * b + 1).tanh() * a"),
    ("sum", 1, 1, "a.sum()"),
    ("sum-rows", 1, 1, "a.sum(1)"),
    ("sum-columns", 1, 1, "a.sum(0)"),
    ("var-rows", 1, 1, "a.var(1)"),
    ("norm", 1, 1, "a.norm()"),
    ("max-rows", 1, 1, "a.max(1).values"),
    ("dist", 2, 2, "a.dist(b)"),
    ("softmax", 1, 2, "a.softmax(1)"),
]


def _streams():
    for name, count, passes, source in STREAMS:
        formula = eval(f"lambda lib, {', '.join('ab'[:count])}: {source}")
        runners = {"einloom": einloom(formula), "torch": torch(formula), "torch.compile": torch(formula, compiled=True)}
        yield Case(f"memory/{name}", 1, ((SIDE, SIDE),) * count, runners, nbytes=4 * passes * SIDE**2, tolerance=1e-3)


def cases(seed):
    """The first is a copy, whose speed is the limit for the others."""
    found = list(_streams())
    for case in all_cases(seed):
        runners = {name: runner for name, runner in case.runners.items() if getattr(runner, "is_portable", False)}
        if case.inputs and "einloom" in runners:
            found.append(replace(case, runners=runners))
    return found


def waiter(library, device):
    """A function that waits until a library's work on the device is done."""
    if library == "einloom":
        import einloom as el

        return lambda: el.cuda.synchronize(device)
    import torch

    torch.backends.cudnn.allow_tf32 = False  # or its convolutions would not be float32 ones
    return lambda: torch.cuda.synchronize(device)
