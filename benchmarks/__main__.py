"""Times einloom beside its peers, each in its own process, and checks that their results agree."""

import argparse
import math
import multiprocessing
import re
import sys
import time
from functools import cache

import numpy as np

from benchmarks import gpu, limits, report, worker
from benchmarks.cases import all_cases

SMALL = 5e-6  # under this time, the peer is PyTorch eager
SETTLE = 0.15  # long enough for the last library's threads to stop spinning


@cache
def _process(library, seed, device):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=worker.serve, args=(theirs, library, seed, device), daemon=True).start()
    return ours


def _library(runner):
    return runner.partition(" ")[0]


def _ask(action, case, runner, options):
    pipe = _process(_library(runner), options.seed, options.device)
    pipe.send((action, case.name, runner))
    if isinstance(answer := pipe.recv(), Exception):
        raise RuntimeError(f"{runner} failed on {case.name}") from answer
    return answer


def _agree(first, second, tolerance):
    def close(a, b):
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        return a.shape == b.shape and np.allclose(a, b, tolerance, tolerance * scale)

    return len(first) == len(second) and all(map(close, first, second))


def _runners(case, options):
    return [name for name in case.runners if not name.startswith(tuple(options.without))]


def _copy_bandwidth(case, options):
    """The bytes that a GPU reads and writes in a second, in the quickest library's copy."""
    runners = _runners(case, options)
    for name in runners:
        _ask("prepare", case, name, options)
    return case.nbytes / min(_ask("time", case, name, options) for name in runners)


def _peers(best):
    return {name: figure for name, figure in best.items() if _library(name) != "einloom"}


def _best_figures(case, runners, options):
    """The libraries take turns, so that a noisy moment does not fall on one. A peer that is far behind drops out."""
    best, last = {}, None
    for _ in range(options.rounds):
        for name in runners:
            if name in _peers(best) and best[name] >= 3 * min(_peers(best).values()):
                continue
            if _library(name) != last:
                time.sleep(SETTLE)
            best[name], last = min(_ask("time", case, name, options), best.get(name, math.inf)), _library(name)
    return best


def run(case, options, share_of):
    """Prints and returns a line for each of einloom's runners. It also returns whether all results agreed."""
    results = {name: _ask("prepare", case, name, options) for name in _runners(case, options)}
    agreeing = [name for name in results if _agree(results[name], results["einloom"], case.tolerance)]
    best = _best_figures(case, agreeing, options)
    peers, lines = _peers(best), []
    if peers:
        peer = "torch" if peers.get("torch", 1) < SMALL else min(peers, key=peers.get)
        ours = {name: figure for name, figure in best.items() if name not in peers}
        lines = [report.Line(case, name, each, peers, peer, share_of(case, each)) for name, each in ours.items()]
    else:
        print(f"{case.name:44} {report.shown(best['einloom'], case.unit):>9}  no peer")
    for line in lines:
        print(line, flush=True)
        if options.save:
            print(*line.fields(), sep="\t", file=options.save, flush=True)
    if options.verbose:
        print("    " + ", ".join(f"{name} {report.shown(figure, case.unit)}" for name, figure in peers.items()))
    if differing := [name for name in results if name not in agreeing]:
        print(f"    results differ from einloom's: {', '.join(differing)}")
    return lines, not differing


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="families or cases, as regular expressions for the start of their names; default: all"
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the sizes and the data")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without", action="append", default=[], metavar="PEER")
    parser.add_argument("--verbose", action="store_true", help="print every peer's time")
    parser.add_argument("--save", type=argparse.FileType("a"), help="add each line to this table too")
    parser.add_argument("--device", default="cpu", help="'cuda' runs the cases that can on a GPU, beside PyTorch")
    options = parser.parse_args()
    every = all_cases(options.seed) if options.device == "cpu" else gpu.cases(options.seed)
    cases = [case for case in every if re.match("|".join(options.names), case.name)]
    if not cases:
        parser.error(f"no such case; there are: {', '.join(case.name for case in every)}")

    if options.device == "cpu":
        print(f"limits: {limits.flops() / 1e9:.0f} GFLOP/s; {limits.bandwidth(8 << 20) / 1e9:.0f} GB/s from 8 MB")
        share_of = limits.share
    else:
        from einloom import cuda

        name, bandwidth = cuda.get_device_name(options.device), _copy_bandwidth(every[0], options)
        print(f"{name}; limit: {bandwidth / 1e9:.0f} GB/s in a copy")

        def share_of(case, seconds):
            return case.nbytes / bandwidth / seconds

    print(report.HEADING)
    lines, right = [], True
    for case in cases:
        found, agreed = run(case, options, share_of)
        lines += found
        right &= agreed
    print(*report.summary(lines, () if options.device == "cpu" else ("torch", "torch.compile")), sep="\n")
    sys.exit(not right)


if __name__ == "__main__":
    main()
