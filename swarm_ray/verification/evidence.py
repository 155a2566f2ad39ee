"""Classifies what an attempt's passing checks prove, by comparing them with the same checks without its change."""

import posixpath
import re
from collections.abc import Collection, Iterator
from typing import Literal

from msgspec import Struct

from swarm_ray.policy.test_files import is_test_path
from swarm_ray.schema import events as ev
from swarm_ray.verification.test_reports.comparison import TEST_ID_FILE_PATTERN
from swarm_ray.verification.test_reports.outcomes import FAILING_OUTCOMES, Outcome, decode_outcomes

type EvidenceLevel = Literal["tested", "self_tested", "regression", "none"]

# A command that only runs one script, such as `python -u check.py 5` or `./check`.
_SCRIPT_COMMAND_PATTERN = re.compile(
    r"(?:(?:\S*/)?(?:python[\d.]*|node|(?:ba)?sh|ruby|perl|php)\s+(?:-\w\s+)*)?(?P<path>[\w./-]+)(?:\s[^|<>$]*)?"
)


class Evidence(Struct, frozen=True):
    """What a task's checks prove. `level` is None if they were not run on its base.

    `fixed_tests` and `own_tests` went from failing to passing. The task wrote the latter, and not the former.
    """

    level: EvidenceLevel | None
    fixed_tests: tuple[str, ...] = ()
    own_tests: tuple[str, ...] = ()


def classify_evidence(result: ev.AttemptResult) -> Evidence:
    """Return the evidence for `result`, whose checks passed."""
    if not result.checks:
        return Evidence("none")
    if result.commit == result.base:
        return Evidence("regression")
    if not result.base_checks:
        return Evidence(None)
    fixed_tests: dict[str, None] = {}
    own_tests: dict[str, None] = {}
    levels: set[EvidenceLevel] = set()
    for base_check, check in _pair_failed_checks(result.base_checks, result.checks):
        base_outcomes = decode_outcomes(base_check.tests)
        test_ids = _list_newly_passing_tests(base_check, check)
        for test_id in test_ids:
            is_own_test = _is_own_test(test_id, base_outcomes, result)
            (own_tests if is_own_test else fixed_tests)[test_id] = None
        if not test_ids and not (check.tests and check.tests.failed):
            levels.add("self_tested" if _is_own_check(check.command, result.changed) else "tested")
    if result.old_code_checks:  # They show which of the task's own tests need its change.
        failed_pairs = list(_pair_failed_checks(result.old_code_checks, result.checks))
        own_tests = {
            test_id: None
            for old_check, check in failed_pairs
            for test_id in _list_newly_passing_tests(old_check, check)
            if test_id not in fixed_tests
        }
        if not failed_pairs:
            levels.clear()
        elif any(not (check.tests and check.tests.failed) for _, check in failed_pairs):  # Not a known failure.
            levels.add("self_tested")
    if fixed_tests or "tested" in levels:
        return Evidence("tested", tuple(fixed_tests), tuple(own_tests))
    return Evidence("self_tested" if own_tests or levels else "regression", own_tests=tuple(own_tests))


def _list_newly_passing_tests(before: ev.CheckResult, after: ev.CheckResult) -> list[str]:
    """Return the tests that pass in `after`, if they, their file or the whole runner failed in `before`."""
    before_outcomes = decode_outcomes(before.tests)
    has_run_tests = before.tests is not None and before.tests.passed + before.tests.failed > 0
    return [
        test_id
        for test_id, outcome in decode_outcomes(after.tests).items()
        if outcome == "passed"
        if not has_run_tests
        or before_outcomes.get(test_id, before_outcomes.get(test_id.partition("::")[0])) in FAILING_OUTCOMES
    ]


def _pair_failed_checks(
    earlier_checks: tuple[ev.CheckResult, ...], checks: tuple[ev.CheckResult, ...]
) -> Iterator[tuple[ev.CheckResult, ev.CheckResult]]:
    """Yield each of `earlier_checks` that failed, with the result of the same command in `checks`."""
    check_by_command = {check.command: check for check in checks}
    for earlier_check in earlier_checks:
        if earlier_check.exit_code and earlier_check.command in check_by_command:
            yield earlier_check, check_by_command[earlier_check.command]


def _is_own_test(test_id: str, base_outcomes: dict[str, Outcome], result: ev.AttemptResult) -> bool:
    """Return whether `result` added or changed the test. If `test_id` has no file, any test change counts."""
    # A test that was in the base is protected, so a change to it is among the approved paths.
    is_in_base = test_id in base_outcomes
    paths = result.approved_paths if is_in_base else result.changed
    file_name = test_id.partition("::")[0]
    if TEST_ID_FILE_PATTERN.fullmatch(file_name):
        return any(f"/{path}".endswith(f"/{file_name}") for path in paths)
    return bool(paths) if is_in_base else any(is_test_path(path) or path.endswith(".rs") for path in paths)


def _is_own_check(command: str, changed_paths: Collection[str]) -> bool:
    """Return whether `command`, which names no test, may take its verdict from one of `changed_paths`."""
    match = _SCRIPT_COMMAND_PATTERN.fullmatch(command.strip())
    return any(map(is_test_path, changed_paths)) or bool(match and posixpath.normpath(match["path"]) in changed_paths)
