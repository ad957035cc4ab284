"""Times einloom beside its peers, each in its own process, and checks that their results agree."""

import argparse
import math
import multiprocessing
import statistics
import sys
import time
from collections import defaultdict
from functools import cache

import numpy as np

from benchmarks import limits, worker
from benchmarks.cases import all_cases

SMALL = 5e-6  # under this time, the peer is PyTorch eager
SETTLE = 0.15  # long enough for the last library's threads to stop spinning


@cache
def _process(library, seed):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=worker.serve, args=(theirs, seed), daemon=True).start()
    return ours


def _ask(action, case, runner, seed):
    pipe = _process(runner.partition(" ")[0], seed)
    pipe.send((action, case.name, runner))
    if isinstance(answer := pipe.recv(), Exception):
        raise RuntimeError(f"{runner} failed on {case.name}") from answer
    return answer


def _agree(first, second, tolerance):
    def close(a, b):
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        return a.shape == b.shape and np.allclose(a, b, tolerance, tolerance * scale)

    return len(first) == len(second) and all(map(close, first, second))


def _show(seconds):
    unit, scale = next(each for each in (("s", 1), ("ms", 1e3), ("µs", 1e6), ("ns", 1e9)) if seconds * each[1] >= 1)
    return f"{seconds * scale:.3g} {unit}"


def run(case, options):
    """Prints a line for each of einloom's runners. Returns the first one's ratio, and whether all agreed."""
    runners = [name for name in case.runners if not any(name.startswith(skipped) for skipped in options.without)]
    results = {name: _ask("prepare", case, name, options.seed) for name in runners}
    agreeing = [name for name in runners if _agree(results[name], results["einloom"], case.tolerance)]
    times = defaultdict(list)
    for round_number in range(options.rounds):
        for name in agreeing:  # turn about, so that a noisy moment does not fall on one library
            if round_number < 2 or name.startswith("einloom") or min(times[name]) < 3 * min(peers(times).values()):
                time.sleep(SETTLE)
                times[name].append(_ask("time", case, name, options.seed))
    best = {name: min(samples) for name, samples in times.items()}
    others = peers(times)
    if not others:
        print(f"{case.name:36} {_show(best['einloom']):>9}  no peer {'agrees' if len(runners) > 1 else 'ran'}")
        return math.nan, agreeing == runners
    peer = "torch" if others.get("torch", 1) < SMALL else min(others, key=others.get)
    for name in best.keys() - others.keys():
        ratio, share = others[peer] / best[name], limits.share(case, best[name])
        met = ratio >= case.target or (share >= 0.8 and ratio >= 0.9)
        print(
            f"{case.name + name.removeprefix('einloom'):36} {_show(best[name]):>9} {_show(others[peer]):>9} "
            f"{peer:20} {ratio:6.2f}x {case.target:5.2f}x {f'{share:.0%}' if share else '':>5}"
            f"{'' if met else '  MISSED'}",
            flush=True,
        )
    if options.verbose:
        print("    " + ", ".join(f"{name} {_show(seconds)}" for name, seconds in others.items()))
    if differing := [name for name in runners if name not in agreeing]:
        print(f"    results differ from einloom's: {', '.join(differing)}")
    return others[peer] / best["einloom"], not differing


def peers(times):
    return {name: min(samples) for name, samples in times.items() if not name.startswith("einloom")}


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", help="families or cases, by the start of their names; default: all")
    parser.add_argument("--seed", type=int, default=0, help="chooses the sizes and the data")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without", action="append", default=[], metavar="PEER")
    parser.add_argument("--verbose", action="store_true", help="print every peer's time")
    options = parser.parse_args()
    every = all_cases(options.seed)
    cases = [case for case in every if case.name.startswith(tuple(options.names or [""]))]
    if not cases:
        parser.error(f"no such case; there are: {', '.join(case.name for case in every)}")

    print(f"limits: {limits.flops() / 1e9:.0f} GFLOP/s; {limits.bandwidth(8 << 20) / 1e9:.0f} GB/s from 8 MB")
    print(f"{'case':36} {'einloom':>9} {'peer':>9} {'':20} {'ratio':>7} {'target':>6} {'limit':>5}")
    ratios, right = defaultdict(list), True
    for case in cases:
        ratio, agreed = run(case, options)
        ratios[case.name.partition("/")[0]] += [ratio] * (not math.isnan(ratio))
        right &= agreed
    means = {family: statistics.geometric_mean(each) for family, each in ratios.items() if each}
    print("geometric means: " + ", ".join(f"{family} {mean:.2f}x" for family, mean in means.items()))
    sys.exit(not right)


if __name__ == "__main__":
    main()
