"""A seeded part of PyTorch's own samples. `make conformance` runs them all."""

import random
import re
from pathlib import Path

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


def test_every_operator_without_an_entry_is_named_by_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    alone = [row["operator"] for row in OPERATORS if row["opinfo"] == "-"]
    assert len(OPERATORS) == 285
    assert not [name for name in alone if not re.search(rf'("|aten\.|el\.){name}_?\b', tests)]
