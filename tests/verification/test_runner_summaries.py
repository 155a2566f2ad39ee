"""Parsing of the summary lines that test runners print."""

import pytest

from swarm_ray.verification.test_counts import count_tests


@pytest.mark.parametrize(
    ("output", "passed", "failed", "skipped"),
    [
        ("..F\n=== 1 failed, 2 passed, 3 skipped, 1 error in 0.1s ===", 2, 2, 3),
        ("Ran 6 tests in 0.0s\n\nFAILED (failures=1, errors=1, skipped=1)", 3, 2, 1),
        ("Test Suites: 1 passed, 1 total\nTests: 1 failed, 4 passed, 5 total", 4, 1, 0),
        ("# tests 3\n# pass 2\n# fail 0\n# skipped 1", 2, 0, 1),
        ("Ran 0 tests in 0.0s\n\nOK (skipped=1)", 0, 0, 1),
        ("Ran 1 test in 0.0s\n\nOK (expected failures=1)", 0, 0, 1),
        ("1 skipped, 1 xfailed in 0.01s", 0, 0, 2),
        ("no tests ran in 0.01s", 0, 0, 0),
        (" Test Files  1 skipped (1)\n      Tests  2 skipped (2)", 0, 0, 2),
        ("  0 passing (1ms)\n  2 pending", 0, 0, 2),
        ("75% tests passed, 1 tests failed out of 4\n\t  3 - slow (Skipped)", 2, 1, 1),
        ("test result: ok. 3 passed; 0 failed; 1 ignored\ntest result: ok. 0 passed; 0 failed; 0 ignored", 3, 0, 1),
    ],
)
def test_counts_are_parsed_from_runner_summary(output, passed, failed, skipped):
    assert count_tests(output) == {"passed": passed, "failed": failed, "skipped": skipped}


@pytest.mark.parametrize("output", ["0 errors, 0 warnings", "Imported 5 rows, 2 skipped, 0 failed", "all good"])
def test_output_without_runner_summary_has_no_counts(output):
    assert count_tests(output) is None
