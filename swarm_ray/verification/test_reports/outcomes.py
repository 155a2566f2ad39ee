"""Test outcomes, and their compact encoding in a `TestReport`."""

import base64
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from swarm_ray.schema import events as ev

type Outcome = Literal["passed", "skipped", "failed", "error"]
"""`error` is the failure of a file, package or fixture. Unlike a test, it leaves the report once it is fixed."""

OUTCOMES: tuple[Outcome, ...] = ("passed", "skipped", "failed", "error")
FAILING_OUTCOMES = ("failed", "error")


class TestResult(msgspec.Struct, frozen=True):
    """The outcome of one test. `id` is `file::name` if the runner reports the file."""

    id: str
    outcome: Outcome
    skip_reason: str = ""


@dataclass
class RunnerReport:
    """The results of one invocation of a test runner.

    `is_complete` is false if it crashed or stopped early. `deferred_exit_code` is the non-zero exit code that a hook
    replaced with 0, so that the commands after the runner ran too. `may_explain_exit` is true if tests failed, their
    runner kept its exit code, and the check reached its last command. `has_maven_failure` is true if a test of Maven
    failed in a check that defers failures.
    """

    results: list[TestResult] = field(default_factory=list)
    is_complete: bool = True
    deferred_exit_code: int = 0
    may_explain_exit: bool = False
    has_maven_failure: bool = False


def build_test_report(results: Iterable[TestResult], *, is_complete: bool = True) -> ev.TestReport:
    """Return the report of `results`. A repeated id gets a number, which does not depend on the order of `results`."""
    ids_by_outcome: dict[Outcome, list[str]] = {outcome: [] for outcome in OUTCOMES}
    occurrences: Counter[str] = Counter()
    for result in sorted(results, key=lambda result: (result.id, OUTCOMES.index(result.outcome))):
        occurrences[result.id] += 1
        suffix = f" #{occurrences[result.id]}" if occurrences[result.id] > 1 else ""
        ids_by_outcome[result.outcome].append(result.id + suffix)
    return ev.TestReport(
        passed=len(ids_by_outcome["passed"]),
        failed=len(ids_by_outcome["failed"]) + len(ids_by_outcome["error"]),
        skipped=len(ids_by_outcome["skipped"]),
        outcomes=base64.b64encode(zlib.compress(msgspec.json.encode(ids_by_outcome))).decode(),
        is_incomplete=not is_complete,
    )


def decode_outcomes(report: ev.TestReport | None) -> dict[str, Outcome]:
    """Return the outcome of each test in `report` by id. It is empty if `report` is None or has only counts."""
    if not (report and report.outcomes):
        return {}
    encoded_ids = zlib.decompress(base64.b64decode(report.outcomes))
    ids_by_outcome = msgspec.json.decode(encoded_ids, type=dict[Outcome, list[str]])
    return {test_id: outcome for outcome, test_ids in ids_by_outcome.items() for test_id in test_ids}


def list_failing_tests(check: ev.CheckResult) -> list[str]:
    """Return the ids of the tests that failed in `check`, and of the files that failed to load."""
    return [test_id for test_id, outcome in decode_outcomes(check.tests).items() if outcome in FAILING_OUTCOMES]
