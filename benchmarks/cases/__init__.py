"""The cases, by family. The list only grows: a case is never dropped or resized to suit the compiler."""

import numpy as np

from benchmarks.cases import (
    attention,
    backend,
    checkpoints,
    kinds,
    models,
    operators,
    overhead,
    pairwise,
    products,
    sampling,
    scaling,
    sequences,
    training,
    variants,
)


def all_cases(seed):
    families = (training, products, attention, pairwise, sequences, sampling, operators, kinds, overhead, backend)
    families += (models, checkpoints, variants, scaling)
    return [case for family in families for case in family.cases(np.random.default_rng(seed))]
