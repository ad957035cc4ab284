"""Runs every OpInfo sample and error input of the given entries, or of all."""

import multiprocessing
import sys

from conformance.entries import ENTRIES
from conformance.run import run

if __name__ == "__main__":
    entries = [entry for entry in ENTRIES if not sys.argv[1:] or any(name in entry for name in sys.argv[1:])]
    totals = [0, 0, 0]
    with multiprocessing.get_context("spawn").Pool() as pool:
        for passed, excused, failures in pool.imap_unordered(run, entries):
            totals = [a + b for a, b in zip(totals, (passed, len(failures), excused))]
            for failure in failures:
                print(failure, flush=True)
    print("{} passed, {} failed, {} differ on purpose".format(*totals), f"({len(entries)} entries)")
    sys.exit(bool(totals[1]))
