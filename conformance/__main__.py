"""Runs every OpInfo sample and error input of the given entries, or of all."""

import argparse
import multiprocessing
import sys
from functools import partial

import einloom as el
from conformance.entries import ENTRIES
from conformance.run import run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="make conformance ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of entries' names")
    parser.add_argument("--dtype", help="another dtype, for the entries that PyTorch supports in it")
    parser.add_argument("--strided", action="store_true", help="make the samples non-contiguous")
    parser.add_argument("--transforms", action="store_true", help="also run the samples under jit, vmap and jvp")
    parser.add_argument("--device", dest="on", default="cpu", help="where einloom runs; PyTorch stays on the CPU")
    options = vars(parser.parse_args())
    el.zeros(0, device=options["on"])  # without the device, one error is enough
    names = options.pop("names") or [""]
    entries = [entry for entry in ENTRIES if any(name in entry for name in names)]
    totals = [0, 0, 0]
    with multiprocessing.get_context("spawn").Pool(None if options["on"] == "cpu" else 4) as pool:
        for passed, excused, failures in pool.imap_unordered(partial(run, **options), entries):
            totals = [a + b for a, b in zip(totals, (passed, len(failures), excused))]
            for failure in failures:
                print(failure, flush=True)
    print("{} passed, {} failed, {} differ on purpose".format(*totals), f"({len(entries)} entries)")
    sys.exit(bool(totals[1]))
