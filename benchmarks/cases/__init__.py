"""The cases, by family. The list only grows: a case is never dropped or resized to suit the compiler."""

import numpy as np

from benchmarks.cases import attention, overhead, products, training


def all_cases(seed):
    families = (training, products, attention, overhead)
    return [case for family in families for case in family.cases(np.random.default_rng(seed))]
