"""Per-test results of a check: collecting them from the test runners, and comparing them with a baseline."""

from swarm_ray.verification.test_reports.comparison import TestComparison, compare_test_reports, describe_failure
from swarm_ray.verification.test_reports.outcomes import list_failing_tests

__all__ = ["TestComparison", "compare_test_reports", "describe_failure", "list_failing_tests"]
