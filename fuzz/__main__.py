"""Runs random programs, and prints each failure cut down to a few lines. A seed fixes the program and its target."""

import argparse
import multiprocessing
import os
import platform
import signal
import sys
import traceback
import warnings

import torch

import einloom as el
from fuzz.check import check, expected
from fuzz.generate import Generator
from fuzz.shrink import shrink
from fuzz.steps import STEPS

TARGETS = ["native", "haswell", "x86-64"] if platform.machine() == "x86_64" else ["native"]
BATCH = 600  # seeds between reports
PATIENCE = 300  # seconds of CPU time for one program


def generated(seed):
    return Generator(seed, STEPS).program()


def _work(target, programs, pipe):
    os.environ["EINLOOM_CPU"] = target
    el.set_num_threads(2)
    for program in programs:
        signal.setitimer(signal.ITIMER_PROF, PATIENCE)
        try:
            check(program, expected(program))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            return pipe.send(f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})")
        pipe.send(None)


def outcomes(target, programs):
    """None for each program that passes, until the first failure. They run in a child, so a crash is one too."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_work, args=(target, programs, theirs))
    child.start()
    theirs.close()
    try:
        while True:
            yield ours.recv()
    except EOFError:
        child.join()
    if child.exitcode:
        yield f"crash: exit code {child.exitcode}"


def report(seed, target, failure):
    def outcome(program):
        return [*outcomes(target, [program])][-1] or "passes when run alone"

    kind = failure.split(":")[0]
    program = shrink(generated(seed), lambda program: outcome(program).startswith(kind))
    print(f"seed {seed} on {target}: {failure}\ncut down: {outcome(program)}\n{program}", flush=True)


def run(seeds):
    """How many of them pass."""
    passed = 0
    for number, target in enumerate(TARGETS):
        pending = [seed for seed in seeds if seed % len(TARGETS) == number]
        while pending:
            for failure in outcomes(target, map(generated, tuple(pending))):
                seed, passed = pending.pop(0), passed + (failure is None)
                if failure:
                    report(seed, target, failure)
    return passed


def main():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000, help="how many programs")
    options = parser.parse_args()
    torch.set_num_threads(1)  # its thread pool does not survive a fork
    warnings.filterwarnings("ignore", module="(?!einloom)")
    torch.func.jvp(torch.func.grad(torch.sin), (torch.ones(()),), (torch.ones(()),))  # each child would import this
    seeds, passed = range(options.first, options.first + options.count), 0
    for start in range(0, len(seeds), BATCH):
        passed += run(seeds[start : start + BATCH])
        print(f"{passed} of {min(start + BATCH, len(seeds))} programs passed", flush=True)
    return passed < len(seeds)


if __name__ == "__main__":
    sys.exit(main())
