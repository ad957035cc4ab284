"""A seeded part of PyTorch's own samples. `make conformance` runs them all."""

import random

import pytest

import einloom as el
from conformance.entries import ENTRIES, OPERATORS
from conformance.run import run


@pytest.mark.parametrize("entry", ENTRIES)
def test_samples(entry):
    passed, excused, failures = run(
        entry, lambda checks: random.Random(entry).sample(checks, min(len(checks), 3)), transforms=True
    )
    assert passed + excused and not failures, "\n".join(failures)


def test_every_operator_is_there_under_both_names():
    for row in OPERATORS:
        assert row["operator"] in el.aten.FAMILIES[row["family"]]
        for name in set(row["public"].split(",")) - {"-"}:
            found = el
            for part in name.removeprefix("torch.").split("."):
                found = getattr(found, part)
            assert callable(found)
