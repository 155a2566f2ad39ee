"""The warning for a check that fails on the snapshot."""

import pytest

from swarm_ray.pipeline.plan_baseline import format_baseline_failure
from swarm_ray.pipeline.step_data import CheckRecord


def make_check(passed_count):
    counts = {"passed": passed_count, "failed": 24, "skipped": 0}
    return CheckRecord(command="pytest", exit_code=1, counts=counts, failing_tests=("test_a", "test_b"))


def test_suite_warning_counts_known_failures():
    assert format_baseline_failure(make_check(100), is_suite=True) == (
        "24 of the tests of `pytest` failed before any work, and may still fail after it. The first is test_a"
    )


@pytest.mark.parametrize(("passed_count", "is_suite"), [(100, False), (0, True)])
def test_other_warnings_list_failing_tests(passed_count, is_suite):
    text = format_baseline_failure(make_check(passed_count), is_suite=is_suite)

    assert text == "The check `pytest` fails before any work: test_a, test_b"
