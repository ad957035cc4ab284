"""Draws docs/performance.svg from docs/performance.tsv, and prints the families' means as a table."""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"


def ratios(runner):
    """Each operator family's ratios to the fastest peer. Its cases are the ones that come in two sizes."""
    found = defaultdict(list)
    with (DOCS / "performance.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            if row["runner"] == runner and row["case"].endswith(("-small", "-large")):
                found[row["case"].partition("/")[0]].append(float(row["peer_seconds"]) / float(row["seconds"]))
    return found


def main():
    compiled = ratios("einloom")
    families = sorted(compiled, key=lambda family: geometric_mean(compiled[family]))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "einloom"}
    figure, axes = plt.subplots(figsize=(7, 5.5), layout="constrained")
    for row, family in enumerate(families):
        axes.plot(compiled[family], [row] * len(compiled[family]), "o", color="#7aa6d6", alpha=0.6, markersize=4)
        axes.plot(geometric_mean(compiled[family]), row, "|", color="#12365f", markersize=14, markeredgewidth=3)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xscale="log", yticks=range(len(families)), yticklabels=families)
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.set_xlabel("Speed against the fastest peer: a dot for each case, a bar for the geometric mean")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None})

    print("| Family | Cases | Worst | `jit` | Eager | `aten` | NumPy inputs |", "|---" * 7 + "|", sep="\n")
    interfaces = [compiled, *(ratios(f"einloom {name}") for name in ("eager", "aten", "numpy"))]
    for family in reversed(families):
        means = [f"{geometric_mean(each[family]):.2f}x" if family in each else "" for each in interfaces]
        print(f"| {family} | {len(compiled[family])} | {min(compiled[family]):.2f}x | {' | '.join(means)} |")
    means = [f"**{geometric_mean(map(geometric_mean, each.values())):.2f}x**" for each in interfaces]
    print(f"| **All, equally weighted** | {sum(map(len, compiled.values()))} | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
