"""Running a list of checks, and judging its tests against their outcomes on a baseline commit."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.verification.check_results import CheckResults
from swarm_ray.verification.environment import NodeEnvironment
from swarm_ray.verification.test_reports import compare_test_reports
from swarm_ray.verification.test_reports.outcomes import decode_outcomes

type CheckFunction = Callable[[Task, str], Awaitable[CheckResults]]

# Starts the output of a check that failed by comparison with its baseline.
REGRESSION_PREFIX = "Compared with the baseline: "
# These need a baseline even without a test report, since the change may have stopped the runner from writing one.
_TEST_RUNNER_PATTERN = re.compile(
    r"\b(?:(?:pytest|unittest|tox|jest|vitest|mocha|ctest)(?![\w-]*/)"  # Not part of a directory's name.
    r"|(?:npm|pnpm|yarn|bun|go|cargo|c?make|just|node)(?: [^;&|\n]*)? (?:--)?test)\b"
)


@dataclass
class OutcomeComparator:
    """Runs checks with `run_task_checks`, and compares their tests with those of `baseline_commit`.

    Tests that are declared in `approved_paths` may be removed or skipped. In the results, a non-zero `exit_code` means
    that the check is not acceptable, whatever its command exited with.
    """

    node: NodeEnvironment
    run_task_checks: CheckFunction
    baseline_commit: str
    approved_paths: Collection[str] = ()
    _baselines: dict[str, CheckResults] = field(default_factory=dict, init=False)
    _locks: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock), init=False)

    async def run_checks(
        self, task: Task, commit: str, tolerant_commands: Collection[str] = (), known_results: CheckResults = ()
    ) -> CheckResults:
        """Return the results of the checks of `task` on `commit`, up to the first that is not acceptable.

        `known_results` replaces the first run. A command in `tolerant_commands` that runs the whole suite may keep the
        failures of its baseline, and the list then runs again without it.
        """
        results = known_results or await self.run_task_checks(task, commit)
        judged: dict[str, ev.CheckResult] = {}
        commands = list(task.verification_commands)
        while results:
            for check in results:
                judged[check.command] = await self._judge_check(task, check, check.command in tolerant_commands)
                if judged[check.command].exit_code:
                    return tuple(judged.values())
            if not results[-1].exit_code or len(results) >= len(commands):
                break
            del commands[len(results) - 1]
            results = await self._run_commands(task, commit, commands)
        return tuple(judged.values())

    async def load_baseline(self, task: Task) -> CheckResults:
        """Return the result of each check of `task` on `baseline_commit`. They are run at most once."""
        key = self.compute_baseline_key(task)
        async with self._locks[key]:
            if key not in self._baselines:
                self._baselines[key] = await self.compute_baseline(task)
        return self._baselines[key]

    async def compute_baseline(self, task: Task) -> CheckResults:
        """Run the checks of `task` on `baseline_commit`. After a failure, run the list again without that command."""
        baseline: dict[str, ev.CheckResult] = {}
        commands = list(task.verification_commands)
        while True:
            results = await self._run_commands(
                task.model_copy(update={"exit_condition": ""}), self.baseline_commit, commands
            )
            baseline |= {check.command: check for check in results}
            if not results or not results[-1].exit_code or len(results) >= len(commands):
                return tuple(baseline.values())
            del commands[len(results) - 1]

    def compute_baseline_key(self, task: Task) -> str:
        """Return a string that is equal for tasks whose checks have the same baseline."""
        return repr((task.verification_commands, self.node.get_grants(task), task.resources, task.timeout_seconds))

    async def _run_commands(self, task: Task, commit: str, commands: Sequence[str]) -> CheckResults:
        return await self.run_task_checks(task.model_copy(update={"verification_commands": tuple(commands)}), commit)

    async def _judge_check(self, task: Task, check: ev.CheckResult, is_tolerant: bool) -> ev.CheckResult:
        if check.exit_code and not is_tolerant:
            return check
        if not (check.tests or is_tolerant or _TEST_RUNNER_PATTERN.search(check.command)):
            return check
        baseline = next((result for result in await self.load_baseline(task) if result.command == check.command), None)
        if check.exit_code and not (baseline and await self._covers_suite(baseline)):
            return check
        comparison = compare_test_reports(baseline, check, await self._read_approved_files())
        if comparison.is_acceptable:
            if not check.exit_code:
                return check
            note = f"It exited with {check.exit_code}, but only tests that already failed before the run fail."
            return replace(check, exit_code=0, output=f"{note}\n{check.output}")
        if not is_tolerant and comparison.newly_failing and not (comparison.missing or comparison.newly_skipped):
            outcomes = decode_outcomes(baseline.tests if baseline else None)
            if all(outcomes.get(test_id) != "passed" for test_id in comparison.newly_failing):
                return check  # Such as `! pytest test_new.py`, which requires that a new test fails.
        output = f"{REGRESSION_PREFIX}{comparison.reason}\n{check.output}"
        return replace(check, exit_code=check.exit_code or 1, output=output)

    async def _covers_suite(self, baseline: ev.CheckResult) -> bool:
        """Return whether `baseline` has at least as many tests as the test command.

        A narrower check selects the tests that the work must fix, so it has to exit with 0.
        """
        test_command = self.node.settings.test_command
        if not test_command or baseline.command == test_command:
            return bool(test_command)
        [suite] = await self.load_baseline(Task.model_construct(name="", verification_commands=(test_command,)))
        return 0 < _count_executed_tests(suite) <= _count_executed_tests(baseline)

    async def _read_approved_files(self) -> dict[str, str]:
        contents = {path: await self.node.repo.read_file(self.baseline_commit, path) for path in self.approved_paths}
        return {path: content.decode(errors="replace") for path, content in contents.items() if content}


def _count_executed_tests(check: ev.CheckResult) -> int:
    return check.tests.passed + check.tests.failed if check.tests else 0
