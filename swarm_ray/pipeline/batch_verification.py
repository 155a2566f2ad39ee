"""Deciding whether a batch of the merge queue may become the head."""

import asyncio
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import merge_queries, queries
from swarm_ray.core.merge_queue import Change
from swarm_ray.pipeline.baselines import RunComparator
from swarm_ray.policy.test_files import is_test_path
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.utils.text import truncate_middle
from swarm_ray.verification.flake_triage import FlakeTriage
from swarm_ray.verification.test_reports import describe_failure

MAX_OUTPUT_CHARACTERS = 5000


async def find_batch_failure(worker: WorkerContext, changes: Sequence[Change], head_commit: str, commit: str) -> str:
    """Return why `commit`, which adds `changes` to `head_commit`, must not become the head, or "" if it may."""
    blackboard = worker.blackboard
    if changes[0].epoch == 1 and changes[0].result.commit == commit and not worker.settings.test_command:
        return ""  # The task's own checks have passed on this commit, as for every task in a chain.
    task_names = tuple(change.name for change in changes)
    checks = await blackboard.query(merge_queries.get_batch_checks, task_names, commit)
    if not (checks.batch_tasks or checks.merged_tasks or worker.settings.test_command):
        return ""

    def record_status(status: Literal["testing", "passed", "failed", "cancelled"]) -> None:
        batch = ev.BatchUpdated(commit, task_names, status, by="pm")
        blackboard.call_nowait(blackboard.merges.record_batch_status, batch)

    record_status("testing")
    try:
        error = await _BatchVerifier(worker, checks, head_commit, commit).find_failure(changes)
    except asyncio.CancelledError:
        record_status("cancelled")
        raise
    record_status("failed" if error else "passed")
    return error


class _BatchVerifier:
    """Runs a batch's checks on `commit`. Each `find` method returns an error message, or "" if its checks pass."""

    def __init__(self, worker: WorkerContext, checks: merge_queries.BatchChecks, head_commit: str, commit: str) -> None:
        self._worker = worker
        self._checks = checks
        self._head_commit = head_commit
        self._commit = commit
        self._comparator = RunComparator(worker, checks.approved_paths)
        self._triage = FlakeTriage(
            self._comparator.run_task_checks, worker.node.snapshot, worker.emit_notice, checks.intermittent_commands
        )

    async def find_failure(self, changes: Sequence[Change]) -> str:
        """Run all checks concurrently, and cancel the others at the first failure."""
        async with asyncio.TaskGroup() as group:
            check_tasks = [
                *([group.create_task(self._find_suite_failure(changes))] if self._worker.settings.test_command else []),
                *(group.create_task(self._find_check_failure(task)) for task in self._checks.batch_tasks),
                *(group.create_task(self._find_check_regression(task)) for task in self._checks.merged_tasks),
            ]
            for next_result in asyncio.as_completed(check_tasks):
                if error := await next_result:
                    break
            for check_task in check_tasks:
                check_task.cancel()
        return error

    async def _find_check_failure(self, task: Task) -> str:
        tolerant_commands = self._checks.tolerant_commands.get(task.name, ())
        results = await self._triage.run_checks(
            task, self._commit, [self._head_commit], reruns_new_failures=True, tolerant_commands=tolerant_commands
        )
        if tolerant_commands and results[-1].exit_code:
            results = await self._comparator.run_checks(task, self._commit, tolerant_commands, results)
        return _describe_rejection(task, results[-1]) if results[-1].exit_code else ""

    async def _find_check_regression(self, task: Task) -> str:
        results = await self._triage.run_checks(task, self._commit, [self._head_commit])
        regressions = await self._triage.find_regressions(task, results, [self._head_commit])
        return _describe_rejection(task, results[-1]) if regressions else ""

    async def _find_suite_failure(self, changes: Sequence[Change]) -> str:
        """Reject a test that passed on the head or in its own change and now fails, or that no longer runs.

        A test that has never passed may precede its implementation, so only the gate rejects it.
        """
        task = queries.make_plan_check_task((self._worker.settings.test_command or "",))
        test_commits = [change.result.commit for change in changes if any(map(is_test_path, change.result.changed))]
        reference_commits = [self._head_commit, *(commit for commit in test_commits if commit != self._commit)]
        results = await self._triage.run_checks(task, self._commit, reference_commits)
        if await self._triage.find_regressions(task, results, reference_commits):
            return _describe_rejection(task, results[-1])
        known_results = (replace(results[-1], exit_code=0),)
        *_, check = await self._comparator.run_checks(task, self._commit, known_results=known_results)
        return _describe_rejection(task, check) if check.exit_code else ""


def _describe_rejection(task: Task, check: ev.CheckResult) -> str:
    subject = f'a check of "{task.name}"' if task.name else "the test suite"
    output = truncate_middle(check.output, MAX_OUTPUT_CHARACTERS)
    return f"Merged with the work ahead of it, the change breaks {subject}. {describe_failure(check)}\n{output}"
