"""The node tests of the installed `onnx` package: each gives the right values or is refused."""

from pathlib import Path

from conformance import outcomes, page

# So that a change which refuses more does not pass unnoticed.
LEAST_PASSED = 2176


def test_no_node_test_gives_a_wrong_value():
    assert not outcomes().wrong


def test_nearly_all_node_tests_pass():
    assert len(outcomes().passed) >= LEAST_PASSED


def test_no_refusal_is_a_fault():
    assert not [name for name, why in outcomes().refused.items() if "internal error" in str(why)]


def test_the_page_of_ops_is_current():
    assert (Path(__file__).parents[2] / "docs" / "onnx-ops.md").read_text() == page()
