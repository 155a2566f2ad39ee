"""Comparing the tests of a check with those of its baseline, and describing the difference."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from swarm_ray.schema import events as ev
from swarm_ray.verification.test_reports.outcomes import FAILING_OUTCOMES, decode_outcomes, list_failing_tests

MAX_LISTED_TESTS = 10
MAX_TEST_ID_CHARACTERS = 200
# The part of a test id before `::`, for the runners that report a file there.
TEST_ID_FILE_PATTERN = re.compile(r".+\.(?:py|[cm]?[jt]sx?)")


@dataclass(frozen=True)
class TestComparison:
    """Test ids by change of outcome. `reason` says why the check is not acceptable, and is empty if it is.

    `newly_failing` and `newly_passing` include the tests that the baseline does not have.
    """

    newly_failing: tuple[str, ...] = ()
    newly_skipped: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    still_failing: tuple[str, ...] = ()
    newly_passing: tuple[str, ...] = ()
    reason: str = ""

    @property
    def is_acceptable(self) -> bool:
        return not self.reason


def compare_test_reports(
    baseline: ev.CheckResult | None, current: ev.CheckResult, approved_files: Mapping[str, str] | None = None
) -> TestComparison:
    """Compare two results of one command.

    `current` is acceptable if no test newly fails, every test that ran in `baseline` still runs, and it either exits
    with 0 or fails only as `baseline` did. `approved_files` maps the path of each file whose tests may be removed or
    skipped to its text in the baseline.
    """
    approved_files = approved_files or {}
    before = decode_outcomes(baseline.tests if baseline else None)
    after = decode_outcomes(current.tests)
    failing = [test_id for test_id, outcome in after.items() if outcome in FAILING_OUTCOMES]
    newly_failing = tuple(test_id for test_id in failing if before.get(test_id) not in FAILING_OUTCOMES)
    not_run = [
        test_id
        for test_id, outcome in before.items()
        if outcome in ("passed", "failed")
        and after.get(test_id, "skipped") == "skipped"
        and not _is_declared_in(test_id, approved_files)
    ]
    newly_skipped = tuple(test_id for test_id in not_run if test_id in after)
    missing = tuple(test_id for test_id in not_run if test_id not in after)
    reasons = [
        _format_test_list("Newly failing tests", newly_failing),
        _format_test_list("Newly skipped tests", newly_skipped),
        _format_test_list("Tests that no longer run", missing),
    ]
    if baseline and not before and not approved_files:
        reasons.append(_describe_count_decrease(baseline, current))
    if current.exit_code and not newly_failing:
        reasons.append(_describe_unexplained_exit(baseline, current))
    return TestComparison(
        newly_failing=newly_failing,
        newly_skipped=newly_skipped,
        missing=missing,
        still_failing=tuple(test_id for test_id in failing if before.get(test_id) in FAILING_OUTCOMES),
        newly_passing=tuple(
            test_id for test_id, outcome in after.items() if outcome == "passed" and before.get(test_id) != "passed"
        ),
        reason=" ".join(filter(None, reasons)),
    )


def describe_failure(check: ev.CheckResult, comparison: TestComparison | None = None) -> str:
    """Return one line with the command and exit code of `check`, and its failing tests or `comparison.reason`."""
    details = (comparison and comparison.reason) or _format_test_list("Failing tests", list_failing_tests(check))
    headline = f"The check `{check.command}` exited with {check.exit_code}"
    return f"{headline}. {details}" if details else f"{headline}:"


def _is_declared_in(test_id: str, files: Mapping[str, str]) -> bool:
    """Return whether `test_id` is in one of `files`: by its path, or by its name if the runner reports no file."""
    container, separator, name = re.sub(r" #\d+$", "", test_id).partition("::")
    if container in files or TEST_ID_FILE_PATTERN.fullmatch(container):
        return container in files
    # The last component of a qualified name, without a Go subtest or parameters.
    function_name = re.split(r"[/\[(]", name.rpartition("::")[2] if separator else container)[0].strip()
    pattern = re.compile(rf"(?<!\w){re.escape(function_name)}(?!\w)")
    return bool(function_name) and any(pattern.search(text) for text in files.values())


def _describe_count_decrease(baseline: ev.CheckResult, current: ev.CheckResult) -> str:
    """Return a sentence if the counts show that a test of `baseline` does not run in `current`, or else ""."""
    before, after = (check.tests or ev.TestReport(0, 0, 0) for check in (baseline, current))
    if after.passed < before.passed:
        return f"The number of passing tests fell from {before.passed} to {after.passed}."
    if after.passed == before.passed and before.failed and not (after.failed or current.exit_code):
        return f"The failing tests no longer run: the number of passing tests is still {after.passed}."
    return ""


def _describe_unexplained_exit(baseline: ev.CheckResult | None, current: ev.CheckResult) -> str:
    """Return why the failures in `baseline` do not explain the non-zero exit code of `current`, or "" if they do."""
    if not (baseline and baseline.tests and baseline.tests.outcomes) or baseline.tests.is_incomplete:
        return "It has no complete per-test baseline, so it must exit with 0."
    if not (current.tests and current.tests.outcomes) or current.tests.is_incomplete:
        return "The test runner crashed or stopped before its last test."
    if current.tests.has_other_failure:
        return "Another of its commands failed, or may not have run after the tests that already failed."
    if baseline.tests.has_other_failure and current.tests.failed:
        return ""  # The baseline's exit code is that of the other command.
    # Mocha's exit code is the number of failures.
    is_failure_count = (baseline.exit_code, current.exit_code) == (baseline.tests.failed, current.tests.failed)
    if not current.tests.failed or not (current.exit_code == baseline.exit_code or is_failure_count):
        return "The tests that already failed do not explain this exit code."
    return ""


def _format_test_list(label: str, test_ids: Sequence[str]) -> str:
    if not test_ids:
        return ""
    listed_ids = ", ".join(test_id[:MAX_TEST_ID_CHARACTERS] for test_id in test_ids[:MAX_LISTED_TESTS])
    omitted_count = len(test_ids) - MAX_LISTED_TESTS
    return f"{label}: {listed_ids}{f' and {omitted_count} more' if omitted_count > 0 else ''}."
