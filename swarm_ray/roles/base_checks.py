"""Runs a task's checks without its change, which `classify_evidence` compares with the attempt's own results."""

import asyncio
import math
from contextlib import suppress

from msgspec.structs import replace

from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.core.scheduler import get_task_locks
from swarm_ray.pipeline.baselines import RunComparator
from swarm_ray.policy.test_files import is_test_path
from swarm_ray.sandbox.backend import ISOLATED_LOOPBACK
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.verification.check_results import CheckResults
from swarm_ray.verification.evidence import classify_evidence
from swarm_ray.verification.result_cache import make_rerun_task
from swarm_ray.verification.task_environment import TaskEnvironment
from swarm_ray.workspace import Repo
from swarm_ray.workspace.commit_reader import get_commit_reader
from swarm_ray.workspace.merge import commit_edits

# A check may never end on the base, so the wait is bounded by its duration on the attempt's commit.
WAIT_DURATION_FACTOR = 3
MIN_WAIT_SECONDS = 60


class BaseCheckRunner:
    """Runs the checks of one attempt on `base_commit`. The caller must await `close`."""

    def __init__(self, worker: WorkerContext, task: Task, base_commit: str, environment: TaskEnvironment) -> None:
        self._worker = worker
        self._task = task
        self._base_commit = base_commit
        self._environment = environment
        self._base_run: asyncio.Task[CheckResults] | None = None
        self._base_rerun: asyncio.Task[CheckResults] | None = None
        self._is_isolated = False

    def start_file_inspections(self) -> None:
        """Start the base checks on this node if they are all file inspections, which cost less than a request."""
        task = self._task
        commands = task.verification_commands
        if commands and task.task_type != "loop" and self._environment.are_file_inspections(commands):
            self._base_run = asyncio.create_task(self._inspect_base())

    async def start_if_isolated(self) -> None:
        """Start the checks on the base, unless they could interfere with the attempt's own commands."""
        task = self._task
        if self._base_run or not task.verification_commands or task.task_type == "loop" or task.resources:
            return
        if self._environment.has_external_effects or task.locks:
            return
        if (await self._worker.node.load_sandbox()).backend.guarantees[ISOLATED_LOOPBACK]:
            self._is_isolated = True
            self._base_run = asyncio.create_task(self._run_on_base())
            self._base_rerun = asyncio.create_task(self._rerun_failed_tests(self._base_run))

    async def add_base_results(self, result: ev.AttemptResult) -> ev.AttemptResult:
        """Return `result`, whose checks passed, with the `base_checks` and `old_code_checks` that ended in time."""
        if self._task.objective:  # The loop measures its baseline once, and the selection adds those results.
            return result
        is_repeatable = self._environment.has_repeatable_checks
        if result.commit == result.base or not (self._task.verification_commands and is_repeatable):
            return result
        timeout = MIN_WAIT_SECONDS + WAIT_DURATION_FACTOR * sum(check.seconds for check in result.checks)
        with suppress(TimeoutError, SwarmError):
            self._base_run = base_run = self._base_run or asyncio.create_task(self._run_on_base())
            result = replace(result, base_checks=_remove_output(await asyncio.wait_for(base_run, timeout)))
            if classify_evidence(result).fixed_tests:
                base_checks = await asyncio.wait_for(self._base_rerun or self._rerun_failed_tests(base_run), timeout)
                result = replace(result, base_checks=_remove_output(base_checks))
            test_paths = [path for path in result.changed if is_test_path(path)]
            if (
                0 < len(test_paths) < len(result.changed)
                and result.checks
                and not classify_evidence(result).fixed_tests
            ):
                commit = await _commit_tests_on_base(self._worker.node.repo, result)
                old_code_checks = await asyncio.wait_for(self._run_checks(self._task, commit), timeout)
                result = replace(result, old_code_checks=_remove_output(old_code_checks))
        return result

    async def close(self) -> None:
        """Stop the checks if they are still running."""
        runs = [run for run in (self._base_run, self._base_rerun) if run]
        for run in runs:
            run.cancel()
        await asyncio.gather(*runs, return_exceptions=True)

    async def _inspect_base(self) -> CheckResults:
        node = self._worker.node
        # Acquire the attempt's checkout first, and cache the file list, so that its first tool call waits for neither.
        await self._environment.get_files()
        await asyncio.to_thread(lambda: get_commit_reader(node.repo.path, self._base_commit).files)
        async with node.open_environment(self._base_commit, self._task) as environment:
            return await environment.run_checks(self._task.verification_commands, self._task.timeout_seconds)

    async def _run_on_base(self) -> CheckResults:
        if self._base_commit == self._worker.node.snapshot and not self._task.exit_condition:
            return await RunComparator(self._worker, (), self._run_checks).load_baseline(self._task)
        return await self._run_checks(self._task, self._base_commit)

    async def _rerun_failed_tests(self, base_run: asyncio.Task[CheckResults]) -> CheckResults:
        """Return the results of `base_run`, or of a rerun with fewer failing tests: a flaky test proves nothing."""
        checks = await asyncio.shield(base_run)
        if not any(check.tests and check.tests.failed for check in checks):
            return checks
        rerun_task = make_rerun_task(self._task, 1)
        reruns = {check.command: check for check in await self._run_checks(rerun_task, self._base_commit)}
        return tuple(min(check, reruns.get(check.command, check), key=_count_failing_tests) for check in checks)

    async def _run_checks(self, task: Task, commit: str) -> CheckResults:
        """Run the checks of `task` on any node, or on this one if the lease holds locks or resources that they need."""
        worker = self._worker
        is_local = not self._is_isolated or get_task_locks(task, worker.plan)
        return await (worker.node.run_checks if is_local else worker.run_checks)(task, commit)


@wrap_in_thread
def _commit_tests_on_base(repo: Repo, result: ev.AttemptResult) -> str:
    """Return a commit with the test files of `result.commit`, and all other files of `result.base`."""
    deltas = repo.git.diff_trees(result.base, result.commit)
    edits = {path: delta.new for path, delta in deltas.items() if is_test_path(path)}
    return commit_edits(repo.git, [result.base], edits, "Add the new tests to the old code")


def _count_failing_tests(check: ev.CheckResult) -> float:
    return check.tests.failed if check.tests and not check.tests.is_incomplete else math.inf


def _remove_output(checks: CheckResults) -> CheckResults:
    return tuple(replace(check, output="") for check in checks)
