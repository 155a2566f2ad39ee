"""Judges each mutant by its checks' results, and aggregates the verdicts by line. It does no I/O."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

from swarm_ray.schema import events as ev
from swarm_ray.schema.mutation import MutationReport, SurvivingMutant
from swarm_ray.verification.mutants import ChangedLine, Mutant
from swarm_ray.verification.test_reports.outcomes import FAILING_OUTCOMES, Outcome, decode_outcomes

MAX_REPORTED_SURVIVORS = 100

type Verdict = Literal["killed", "survived", "invalid"]

_COMPILE_ERROR_PATTERN = re.compile(
    r"(?i)syntax ?error|IndentationError|parse error|error\[E\d+\]|error (?:TS|CS)\d+|\[build failed\]"
    r"|could not compile|compilation (?:failed|error)|\.\w+:\d+(?::\d+)?: (?:fatal )?error:"
)


def judge_mutant(
    original_checks: Sequence[ev.CheckResult],
    mutant_checks: Sequence[ev.CheckResult],
    flaky_tests: Collection[str] = (),
) -> Verdict:
    """Compare the results of one list of checks. A mutant that does not compile or load is "invalid".

    Failures of `flaky_tests`, which are ids without parameters, are ignored.
    """
    for original, mutated in zip(original_checks, mutant_checks, strict=False):
        if not mutated.exit_code:
            continue
        if _COMPILE_ERROR_PATTERN.search(mutated.output) and not _COMPILE_ERROR_PATTERN.search(original.output):
            return "invalid"
        failures = _find_new_failures(original, mutated)
        outcomes = {outcome for test_id, outcome in failures.items() if strip_parameters(test_id) not in flaky_tests}
        if outcomes or (not failures and mutated.exit_code != original.exit_code):
            return "invalid" if outcomes == {"error"} else "killed"
    return "invalid" if len(mutant_checks) < len(original_checks) else "survived"


def list_new_failures(original_checks: Sequence[ev.CheckResult], mutant_checks: Sequence[ev.CheckResult]) -> set[str]:
    """Return the ids of the tests that fail only on the mutant. A failed check that has none counts as its command."""
    return {
        failure
        for original, mutated in zip(original_checks, mutant_checks, strict=False)
        if mutated.exit_code
        for failure in _find_new_failures(original, mutated) or [mutated.command]
    }


def strip_parameters(test_id: str) -> str:
    """Return `test_id` without its parameters, since the cases of one test share the cause of a flaky result."""
    return re.sub(r"(::[^\[]*)\[.*", r"\1", test_id)


def _find_new_failures(original: ev.CheckResult, mutated: ev.CheckResult) -> dict[str, Outcome]:
    original_outcomes = decode_outcomes(original.tests)
    return {
        test_id: outcome
        for test_id, outcome in decode_outcomes(mutated.tests).items()
        if outcome in FAILING_OUTCOMES and original_outcomes.get(test_id) not in FAILING_OUTCOMES
    }


def build_mutation_report(commit: str, mutants: Sequence[Mutant], verdicts: Mapping[Mutant, Verdict]) -> MutationReport:
    """Return the report for `mutants`, of which those without an entry in `verdicts` were not run."""
    survivors = [mutant for mutant in mutants if verdicts.get(mutant) == "survived"]
    unnoticed_lines = _collect_lines(survivors)
    unmeasured_lines = _collect_lines(mutant for mutant in mutants if mutant not in verdicts) - unnoticed_lines
    # A killed revert of several lines does not show which of them a check notices.
    killed_lines = _collect_lines(
        mutant for mutant in mutants if verdicts.get(mutant) == "killed" and len(mutant.lines) == 1
    )
    return MutationReport(
        commit=commit,
        line_count=len(_collect_lines(mutants)),
        noticed_line_count=len(killed_lines - unnoticed_lines - unmeasured_lines),
        unnoticed_lines=_group_by_path(unnoticed_lines),
        unmeasured_lines=_group_by_path(unmeasured_lines),
        survivors=[
            SurvivingMutant(mutant.description, mutant.is_new_behaviour)
            for mutant in survivors[:MAX_REPORTED_SURVIVORS]
        ],
    )


def _collect_lines(mutants: Iterable[Mutant]) -> set[ChangedLine]:
    return {line for mutant in mutants for line in mutant.lines}


def _group_by_path(lines: Iterable[ChangedLine]) -> dict[str, list[int]]:
    numbers_by_path: dict[str, list[int]] = {}
    for path, number in sorted(lines):
        numbers_by_path.setdefault(path, []).append(number)
    return numbers_by_path
