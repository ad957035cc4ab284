"""Prints src/einloom/compiler/lower/coefficients.py: Chebyshev fits, computed with mpmath."""

import mpmath as mp

mp.mp.dps = 60
LN2, QUARTER_TURN = mp.log(2), mp.pi / 4
LOG_RANGE = (3 - 2 * mp.sqrt(2)) ** 2


def of_square(function):
    return lambda z: function(mp.sqrt(z))


# name: (what is fitted, function, interval, terms in float32, terms in float64)
FITS = {
    "EXP": ("(exp(r) - 1 - r) / r**2", lambda r: (mp.expm1(r) - r) / r**2, (-LN2 / 2 - 1e-3, LN2 / 2), 5, 11),
    "EXPM1": ("the same, more finely", lambda r: (mp.expm1(r) - r) / r**2, (-LN2 / 2 - 1e-3, LN2 / 2), 6, 11),
    "LOG": (
        "(2 atanh(s) - 2 s) / s**3, in s**2",
        of_square(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        (0, LOG_RANGE),
        3,
        7,
    ),
    "LOG1P": (
        "(log(1 + x) - x) / x**2, in x - 0.5",
        lambda t: (mp.log(t + 1.5) - t - 0.5) / (t + 0.5) ** 2,
        (-0.5, 0.5),
        10,
        22,
    ),
    "SIN": ("(sin(r) - r) / r**3, in r**2", of_square(lambda r: (mp.sin(r) - r) / r**3), (0, QUARTER_TURN**2), 4, 7),
    "COS": (
        "(cos(r) - 1 + r**2 / 2) / r**4, in r**2",
        of_square(lambda r: (mp.cos(r) - 1 + r**2 / 2) / r**4),
        (0, QUARTER_TURN**2),
        3,
        6,
    ),
    "TANH": ("(tanh(x) - x) / x**3, in x**2", of_square(lambda x: (mp.tanh(x) - x) / x**3), (0, 0.625**2), 6, 12),
    "ATAN": ("(atan(x) - x) / x**3, in x**2", of_square(lambda x: (mp.atan(x) - x) / x**3), (0, 1), 10, 22),
    "ERF": ("erf(x) / x - 1, in x**2", of_square(lambda x: mp.erf(x) / x - 1), (0, 1), 7, 13),
    "ERFC": (
        "erfc(x) exp(x**2), in 1 / x - 0.5",
        lambda t: mp.erfc(1 / (t + 0.5)) * mp.exp((t + 0.5) ** -2),
        (mp.mpf(1) / 6 - 0.5, 0.5),
        10,
        25,
    ),
    "NORMAL": (
        "Phi(-x) exp(x**2 / 2) / t, in t - 0.5 with t = 4 / (4 + x)",
        lambda u: mp.ncdf(4 - 4 / (u + 0.5)) * mp.exp((4 / (u + 0.5) - 4) ** 2 / 2) / (u + 0.5),
        (mp.mpf(1) / 11 - 0.5, 0.5),
        10,
        23,
    ),
}

print('"""Polynomial coefficients by float width, highest power first. Made by tools/fit_polynomials.py."""\n')
print("# fmt: off")
for name, (meaning, function, interval, *counts) in FITS.items():
    print(f"{name} = {{  # {meaning}")
    for bits, count in zip((32, 64), counts):
        numbers = [f"{float(c):.{9 if bits == 32 else 17}g}" for c in mp.chebyfit(function, interval, count)]
        print(f"    {bits}: (")
        for start in range(0, count, 4):
            print("        " + ", ".join(numbers[start : start + 4]) + ",")
        print("    ),")
    print("}")
with mp.workprec(1400):
    digits = f"{int(2 / mp.pi * 2**1216):x}"
    print("TWO_OVER_PI = int(  # its first 1216 bits")
    for start in range(0, len(digits), 76):
        print(f'    "{digits[start : start + 76]}"' + ", 16" * (start + 76 >= len(digits)))
    print(")")
    print(f"LOG_TWO = {int(mp.log(2) * 2**160):#x}  # times 2**160")
