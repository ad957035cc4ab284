"""The lines of the benchmark's table, and their means."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks.case import Case

HEADING = f"{'case':44} {'einloom':>9} {'peer':>9} {'':20} {'ratio':>7} {'target':>6} {'limit':>5}"
INTERFACES = {"einloom": "jit", "einloom eager": "eager", "einloom aten": "aten", "einloom numpy": "NumPy inputs"}


def shown(figure, unit):
    if unit == "B":
        return f"{figure / 1e6:.0f} MB"
    unit, scale = next(each for each in (("s", 1), ("ms", 1e3), ("µs", 1e6), ("ns", 1e9)) if figure * each[1] >= 1)
    return f"{figure * scale:.3g} {unit}"


@dataclass
class Line:
    """The figure of one of einloom's runners, with those of its `peers`. `peer` names the one that counts."""

    case: Case
    runner: str
    figure: float
    peers: dict[str, float]
    peer: str
    share: float

    @property
    def ratio(self):
        return self.peers[self.peer] / self.figure

    def __str__(self):
        case, ratio, share = self.case, self.ratio, self.share
        met = ratio >= case.target or (share >= 0.8 and ratio >= 0.9)
        return (
            f"{case.name + self.runner.removeprefix('einloom'):44} {shown(self.figure, case.unit):>9} "
            f"{shown(self.peers[self.peer], case.unit):>9} {self.peer:20} {ratio:6.2f}x {case.target:5.2f}x "
            f"{f'{share:.0%}' if share else '':>5}{'' if met else '  MISSED'}"
        )

    def fields(self):
        """A row of docs/performance.tsv."""
        figures = f"{self.figure:.4g}", f"{self.peers[self.peer]:.4g}"
        return self.case.name, self.runner, *figures, self.peer, self.case.target, f"{self.share:.2f}"


def _family_means(lines):
    ratios = defaultdict(list)
    for line in lines:
        ratios[line.case.name.partition("/")[0]].append(line.ratio)
    return {family: geometric_mean(each) for family, each in ratios.items()}


def _interfaces(lines):
    """The operators' lines, by how they were called. Their cases are the ones that come in two sizes."""
    found = defaultdict(list)
    for line in lines:
        if line.case.name.endswith(("-small", "-large")) and line.runner in INTERFACES:
            found[INTERFACES[line.runner]].append(line)
    return found | {"jit of grad": [line for line in found["jit"] if "-gradient-" in line.case.name]}


def summary(lines, against=()):
    """The mean of each family, of each interface, and of all cases against each of some peers."""
    main = [line for line in lines if line.runner == "einloom"]
    yield "geometric means: " + ", ".join(f"{family} {mean:.2f}x" for family, mean in _family_means(main).items())
    for interface, own in _interfaces(lines).items():
        if means := _family_means(own):
            worst = min(own, key=lambda line: line.ratio)
            yield (
                f"operators, {interface}: {geometric_mean(means.values()):.2f}x over {len(means)} equally weighted "
                f"families; the worst of {len(own)} cases is {worst.case.name}, {worst.ratio:.2f}x"
            )
    for peer in against:
        if ratios := [line.peers[peer] / line.figure for line in main if peer in line.peers]:
            yield f"all against {peer}: {geometric_mean(ratios):.2f}x"
