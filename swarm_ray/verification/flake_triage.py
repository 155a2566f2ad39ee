"""Distinguishes a flaky test from a regression by rerunning it.

The same rules serve a task's own checks, the merge queue and the gate. A check with no per-test report is one test.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.verification.check_results import CheckResults
from swarm_ray.verification.outcome_comparator import CheckFunction
from swarm_ray.verification.result_cache import make_rerun_task
from swarm_ray.verification.test_reports.outcomes import decode_outcomes, list_failing_tests

MAX_RERUNS = 10
REGRESSION_FAILURE_COUNT = 3
# A test is flaky after this many passes with no failure, unless its command is already known to be intermittent.
MIN_PASS_COUNT = 4
# The number of extra runs of a command that a change has caused to fail intermittently.
SAMPLE_COUNT = 5
# A base whose failure rate is at least this share of the change's rate fails as often.
MIN_BASE_RATE_RATIO = 1 / 3
INTERMITTENT_KEY_PREFIX = "intermittent "
WHOLE_CHECK_ID = ""


@dataclass(frozen=True)
class FlakeTriage:
    """Runs checks with `run_task_checks`, and names flaky tests through `emit_notice`.

    Reruns are numbered in `RERUN_VARIABLE`, so the result cache shares each among the callers that need it.
    One pass of a command in `intermittent_commands` is insufficient, so it runs `SAMPLE_COUNT` more times.
    """

    run_task_checks: CheckFunction
    snapshot: str
    emit_notice: Callable[[ev.Noticed], None]
    intermittent_commands: Collection[str] = ()

    async def run_checks(
        self,
        task: Task,
        commit: str,
        reference_commits: Sequence[str],
        *,
        results: CheckResults = (),
        reruns_new_failures: bool = False,
        tolerant_commands: Collection[str] = (),
    ) -> CheckResults:
        """Return the results of the checks of `task` on `commit`, with a rerun in place of each flaky failure.

        `results` are those of the first run, if the caller has them. A failing test is rerun if it passed on one of
        `reference_commits`. With `reruns_new_failures` any is, but for the known failures of `tolerant_commands`.
        """
        results = results or await self.run_task_checks(task, commit)
        if task.task_type == "loop":
            return results
        results = await self._sample_intermittent_commands(task, commit, results)
        triaged_count = 0
        while len(results) > triaged_count and results[-1].exit_code and results[-1].seconds < task.timeout_seconds:
            triaged_count = len(results)
            check = results[-1]
            regressions = await self.find_regressions(task, results, reference_commits)
            test_ids = set(list_failures(check) if reruns_new_failures else regressions)
            if reruns_new_failures and check.command in tolerant_commands:
                reference = await self._run_command(task, triaged_count, reference_commits[0])
                test_ids.difference_update(list_failing_tests(reference))
            rerun = await self._find_passing_rerun(task, triaged_count, commit, test_ids, regressions)
            if rerun is None:
                break
            results = (*results[:-1], rerun)
            if not rerun.exit_code and triaged_count < len(task.verification_commands):
                results = await self.run_task_checks(task, commit)  # The cache now holds the rerun.
        return results

    async def find_regressions(
        self, task: Task, results: CheckResults, reference_commits: Sequence[str]
    ) -> dict[str, str]:
        """Map each failure in `results` to the first of `reference_commits` that ran its test, if it passed there."""
        regressions: dict[str, str] = {}
        unresolved_ids = set(list_failures(results[-1]))
        for reference_commit in reference_commits:
            if not unresolved_ids:
                break
            reference = await self._run_command(task, len(results), reference_commit)
            outcomes = decode_outcomes(reference.tests)
            outcomes[WHOLE_CHECK_ID] = "failed" if WHOLE_CHECK_ID in list_failures(reference) else "passed"
            regressions |= {
                test_id: reference_commit for test_id in unresolved_ids if outcomes.get(test_id) == "passed"
            }
            unresolved_ids -= outcomes.keys()
        return regressions

    async def _sample_intermittent_commands(self, task: Task, commit: str, results: CheckResults) -> CheckResults:
        """Return `results`, or those up to the first intermittent command that has more failures in a sample."""
        for index, check in enumerate(results):
            if check.command in self.intermittent_commands:
                samples = await self._rerun_command(task, index + 1, commit, range(1, SAMPLE_COUNT + 1))
                worst_check = max(check, *samples, key=lambda sample: len(list_failures(sample)))
                if worst_check is not check:
                    return (*results[:index], worst_check)
        return results

    async def _find_passing_rerun(
        self, task: Task, command_count: int, commit: str, test_ids: set[str], regressions: dict[str, str]
    ) -> ev.CheckResult | None:
        """Return the best rerun if every test in `test_ids` is flaky, or None if `commit` causes one to fail."""
        if not test_ids:
            return None
        reruns, test_id, failure_count = await self._rerun_until_conclusive(task, command_count, commit, test_ids)
        if failure_count >= REGRESSION_FAILURE_COUNT:
            rate = failure_count / len(reruns)
            if await self._is_caused_by_change(task, command_count, regressions.get(test_id), test_id, rate):
                return None
            reruns = await self._rerun_command(task, command_count, commit, range(1, MAX_RERUNS + 1))
        passing_reruns = [rerun for rerun in reruns if list_failures(rerun).isdisjoint({*test_ids, WHOLE_CHECK_ID})]
        for test_id in sorted(test_ids) if passing_reruns else ():
            text = f"Flaky: {_describe_test(test_id, reruns[0].command)} both failed and passed on the same files."
            self.emit_notice(ev.Noticed("flaky", text, key=text))
        return min(passing_reruns, key=lambda rerun: len(list_failures(rerun)), default=None)

    async def _rerun_until_conclusive(
        self, task: Task, command_count: int, commit: str, test_ids: set[str]
    ) -> tuple[list[ev.CheckResult], str, int]:
        """Rerun until all `test_ids` have enough passes, or one has `REGRESSION_FAILURE_COUNT` failures.

        Return the reruns, and the id and the failure count of the test that failed most often.
        """
        reruns: list[ev.CheckResult] = []
        is_intermittent = task.verification_commands[command_count - 1] in self.intermittent_commands
        failure_counts = Counter(dict.fromkeys(test_ids, 0))
        while True:
            [(test_id, failure_count)] = failure_counts.most_common(1)
            needs_all_reruns = is_intermittent or failure_count
            required_pass_count = MAX_RERUNS - REGRESSION_FAILURE_COUNT + 1 if needs_all_reruns else MIN_PASS_COUNT
            missing_pass_count = required_pass_count - (len(reruns) - failure_count)
            if (batch_size := min(REGRESSION_FAILURE_COUNT - failure_count, missing_pass_count)) <= 0:
                return reruns, test_id, failure_count
            numbers = range(len(reruns) + 1, len(reruns) + batch_size + 1)
            for rerun in await self._rerun_command(task, command_count, commit, numbers):
                reruns.append(rerun)
                failures = list_failures(rerun)
                failure_counts.update(test_ids if WHOLE_CHECK_ID in failures else test_ids & failures)

    async def _is_caused_by_change(
        self, task: Task, command_count: int, base: str | None, test_id: str, rate: float
    ) -> bool:
        """Return whether the change on `base` causes `test_id` to fail at `rate`.

        If that failure is intermittent and the snapshot lacks it, emit the notice that marks the command.
        """
        is_base_flaky = base is not None and await self._has_comparable_failure_rate(
            task, command_count, base, test_id, rate
        )
        if rate < 1 and not (
            is_base_flaky and await self._has_comparable_failure_rate(task, command_count, self.snapshot, test_id, rate)
        ):
            command = task.verification_commands[command_count - 1]
            text = (
                f"A change made {_describe_test(test_id, command)} fail intermittently. "
                f"From then on, the command ran {SAMPLE_COUNT} more times for each merge."
            )
            self.emit_notice(ev.Noticed("flaky", text, key=INTERMITTENT_KEY_PREFIX + command))
        return not is_base_flaky

    async def _has_comparable_failure_rate(
        self, task: Task, command_count: int, base: str, test_id: str, rate: float
    ) -> bool:
        """Return whether the failure rate of `test_id` on `base` is comparable to `rate`."""
        if rate == 1 and test_id not in list_failures(await self._run_command(task, command_count, base, 1)):
            return False
        reruns = await self._rerun_command(task, command_count, base, range(1, MAX_RERUNS + 1))
        return sum(test_id in list_failures(rerun) for rerun in reruns) >= MAX_RERUNS * rate * MIN_BASE_RATE_RATIO

    async def _rerun_command(self, task: Task, command_count: int, commit: str, numbers: range) -> list[ev.CheckResult]:
        runs = [asyncio.create_task(self._run_command(task, command_count, commit, number)) for number in numbers]
        try:
            return await asyncio.gather(*runs)  # A `TaskGroup` would wrap the errors that callers handle.
        finally:
            for run in runs:
                run.cancel()
            await asyncio.wait(runs)

    async def _run_command(self, task: Task, command_count: int, commit: str, rerun_number: int = 0) -> ev.CheckResult:
        """Return the result of the last of the first `command_count` checks. If an earlier one fails, it runs alone."""
        commands = task.verification_commands[:command_count]
        task = task.model_copy(update={"verification_commands": commands})
        if rerun_number:
            task = make_rerun_task(task, rerun_number)
        results = await self.run_task_checks(task, commit)
        if len(results) < len(commands):
            task = task.model_copy(update={"verification_commands": commands[-1:]})
            results = await self.run_task_checks(task, commit)
        return results[-1]


def list_failures(check: ev.CheckResult) -> frozenset[str]:
    """Return the ids of the tests for which `check` failed, and `WHOLE_CHECK_ID` if they do not explain that."""
    if not check.exit_code:
        return frozenset()
    test_ids = frozenset(list_failing_tests(check))
    is_explained = test_ids and check.tests and not check.tests.has_other_failure
    return test_ids if is_explained else test_ids | {WHOLE_CHECK_ID}


def _describe_test(test_id: str, command: str) -> str:
    return f"the test {test_id} of `{command}`" if test_id else f"the check `{command}`"
