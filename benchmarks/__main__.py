"""Times einloom beside its peers, each in its own process, and checks that their results agree."""

import argparse
import multiprocessing
import re
import statistics
import sys
import time
from collections import defaultdict
from functools import cache

import numpy as np

from benchmarks import gpu, limits, worker
from benchmarks.cases import all_cases

SMALL = 5e-6  # under this time, the peer is PyTorch eager
SETTLE = 0.15  # long enough for the last library's threads to stop spinning


@cache
def _process(library, seed, device):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=worker.serve, args=(theirs, library, seed, device), daemon=True).start()
    return ours


def _ask(action, case, runner, options):
    pipe = _process(runner.partition(" ")[0], options.seed, options.device)
    pipe.send((action, case.name, runner))
    if isinstance(answer := pipe.recv(), Exception):
        raise RuntimeError(f"{runner} failed on {case.name}") from answer
    return answer


def _agree(first, second, tolerance):
    def close(a, b):
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        return a.shape == b.shape and np.allclose(a, b, tolerance, tolerance * scale)

    return len(first) == len(second) and all(map(close, first, second))


def _show(seconds, unit="s"):
    if unit == "B":
        return f"{seconds / 1e6:.0f} MB"
    unit, scale = next(each for each in (("s", 1), ("ms", 1e3), ("µs", 1e6), ("ns", 1e9)) if seconds * each[1] >= 1)
    return f"{seconds * scale:.3g} {unit}"


def _copy_bandwidth(case, options):
    """The bytes that a GPU reads and writes in a second, in the quickest library's copy."""
    runners = [name for name in case.runners if not name.startswith(tuple(options.without))]
    for name in runners:
        _ask("prepare", case, name, options)
    return case.nbytes / min(_ask("time", case, name, options) for name in runners)


def run(case, options, share_of):
    """Prints a line for each of einloom's runners. Returns the first one's ratios, and whether all agreed.

    The ratios are to each peer, and under "" to the one that counts.
    """
    runners = [name for name in case.runners if not any(name.startswith(skipped) for skipped in options.without)]
    results = {name: _ask("prepare", case, name, options) for name in runners}
    agreeing = [name for name in runners if _agree(results[name], results["einloom"], case.tolerance)]
    times = defaultdict(list)
    for round_number in range(options.rounds):
        for name in agreeing:  # turn about, so that a noisy moment does not fall on one library
            if not round_number or name.startswith("einloom") or min(times[name]) < 3 * min(peers(times).values()):
                time.sleep(SETTLE)
                times[name].append(_ask("time", case, name, options))
    best = {name: min(samples) for name, samples in times.items()}
    others = peers(times)
    if not others:
        print(
            f"{case.name:36} {_show(best['einloom'], case.unit):>9}  no peer {'agrees' if len(runners) > 1 else 'ran'}"
        )
        return {}, agreeing == runners
    peer = "torch" if others.get("torch", 1) < SMALL else min(others, key=others.get)
    for name in (name for name in best if name not in others):
        ratio, share = others[peer] / best[name], share_of(case, best[name])
        met = ratio >= case.target or (share >= 0.8 and ratio >= 0.9)
        print(
            f"{case.name + name.removeprefix('einloom'):36} {_show(best[name], case.unit):>9} "
            f"{_show(others[peer], case.unit):>9} "
            f"{peer:20} {ratio:6.2f}x {case.target:5.2f}x {f'{share:.0%}' if share else '':>5}"
            f"{'' if met else '  MISSED'}",
            flush=True,
        )
        if options.save:
            fields = case.name, name, f"{best[name]:.4g}", f"{others[peer]:.4g}", peer, case.target, f"{share:.2f}"
            print(*fields, sep="\t", file=options.save, flush=True)
    if options.verbose:
        print("    " + ", ".join(f"{name} {_show(seconds, case.unit)}" for name, seconds in others.items()))
    if differing := [name for name in runners if name not in agreeing]:
        print(f"    results differ from einloom's: {', '.join(differing)}")
    return {name: each / best["einloom"] for name, each in (others | {"": others[peer]}).items()}, not differing


def peers(times):
    return {name: min(samples) for name, samples in times.items() if not name.startswith("einloom")}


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

    print(f"{'case':36} {'einloom':>9} {'peer':>9} {'':20} {'ratio':>7} {'target':>6} {'limit':>5}")
    ratios, right = defaultdict(list), True
    for case in cases:
        found, agreed = run(case, options, share_of)
        ratios[case.name.partition("/")[0]] += [found[""]] if found else []
        for peer in ("torch", "torch.compile") if options.device != "cpu" else ():
            ratios[f"all against {peer}"] += [found[peer]] if peer in found else []
        right &= agreed
    means = {family: statistics.geometric_mean(each) for family, each in ratios.items() if each}
    print("geometric means: " + ", ".join(f"{family} {mean:.2f}x" for family, mean in means.items()))
    sys.exit(not right)


if __name__ == "__main__":
    main()
