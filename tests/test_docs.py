from pathlib import Path

from tools import operator_docs


def test_the_list_of_operators_is_current():
    page = (Path(__file__).parent.parent / "docs" / "operators.md").read_text()
    assert page == operator_docs.page(), "run: python tools/operator_docs.py > docs/operators.md"
    assert "|  |" not in page, "a public name has no docstring"
