"""A run's baselines: the results of its checks on the snapshot, stored so that all workers use the same results."""

import asyncio
from collections.abc import Collection, Sequence
from functools import partial
from typing import override

import msgspec

from swarm_ray.agent.activity import ActivityReporter
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import queries, test_queries
from swarm_ray.policy.test_files import TestOverlay, is_test_path
from swarm_ray.schema.plan import Task
from swarm_ray.utils.hashing import compute_digest
from swarm_ray.verification.check_results import CheckResults
from swarm_ray.verification.flake_triage import FlakeTriage
from swarm_ray.verification.outcome_comparator import CheckFunction, OutcomeComparator
from swarm_ray.verification.result_cache import run_cached_checks
from swarm_ray.verification.task_environment import TaskEnvironment
from swarm_ray.verification.test_overlay import find_overlay_failure


class _BaselineRecord(msgspec.Struct):
    setup_commands: tuple[str, ...]
    results: CheckResults


class RunComparator(OutcomeComparator):
    """An `OutcomeComparator` whose baselines are those of the snapshot, and are kept in the run's records."""

    def __init__(
        self, worker: WorkerContext, approved_paths: Sequence[str] = (), run_task_checks: CheckFunction | None = None
    ) -> None:
        run_task_checks = run_task_checks or worker.run_checks
        super().__init__(worker.node, run_task_checks, worker.node.snapshot, approved_paths)
        self._worker = worker

    @override
    async def compute_baseline(self, task: Task) -> CheckResults:
        """Return the stored baseline, or run and store it. New setup commands on the snapshot invalidate it."""
        worker = self._worker
        key = f"baselines/{compute_digest(self.compute_baseline_key(task))}"
        if (value := await worker.blackboard.run.get_record(key)) is not None:
            record = msgspec.convert(value, _BaselineRecord)
            # A setup that ran on a later commit may break the snapshot's tests, making them known failures.
            is_setup_later = worker.run_config.setup_commit != self.baseline_commit
            if is_setup_later or record.setup_commands == worker.plan.setup_commands:
                return record.results
        await worker.node.fetch_commit(self.baseline_commit)
        record = _BaselineRecord(worker.plan.setup_commands, await super().compute_baseline(task))
        await worker.blackboard.run.save_record(key, msgspec.to_builtins(record), False)
        return record.results


class GateComparator(RunComparator):
    """A `RunComparator` that triages failures, and also runs each list of checks with the tests of `overlay`."""

    def __init__(self, worker: WorkerContext, overlay: TestOverlay, intermittent_commands: Collection[str]) -> None:
        super().__init__(worker, overlay.approved_paths)
        self._overlay = overlay
        self._triage = FlakeTriage(
            self.run_task_checks, self.baseline_commit, worker.emit_notice, intermittent_commands
        )

    @override
    async def run_checks(
        self, task: Task, commit: str, tolerant_commands: Collection[str] = (), known_results: CheckResults = ()
    ) -> CheckResults:
        run_checks = partial(self._run_triaged_checks, task, tolerant_commands)
        results = await run_checks(commit, known_results)
        if commit == self.baseline_commit or not results or results[-1].exit_code:
            return results
        failure = await find_overlay_failure(self.node.repo, self._overlay, commit, results, run_checks)
        return (*results, failure) if failure else results

    async def _run_triaged_checks(
        self, task: Task, tolerant_commands: Collection[str], commit: str, results: CheckResults = ()
    ) -> CheckResults:
        if commit != self.baseline_commit or not results:
            results = await self._triage.run_checks(
                task,
                commit,
                [self.baseline_commit],
                results=results,
                reruns_new_failures=True,
                tolerant_commands=tolerant_commands,
            )
        return await super().run_checks(task, commit, tolerant_commands, results)


async def list_changeable_test_paths(worker: WorkerContext, commit: str) -> list[str]:
    """Return the files whose tests may be missing in an attempt's `commit`. Its own changes are reviewed afterwards."""
    overlay = await worker.blackboard.query(test_queries.get_merged_test_overlay)
    changes = await worker.node.repo.list_changes(worker.node.snapshot, commit)
    return [*overlay.approved_paths, *(change.path for change in changes if is_test_path(change.path))]


async def run_attempt_checks(
    worker: WorkerContext, task: Task, environment: TaskEnvironment, base_commit: str
) -> CheckResults:
    """Run the checks of an attempt at `task` in `environment`. Those of a fix task are judged as at the gate.

    A test that passed on `base_commit` and now fails is triaged.
    """
    node = worker.node
    rerun_lock = asyncio.Lock()  # The attempt holds its locks and resources once.

    async def run_on_clean_checkout(rerun_task: Task, commit: str) -> CheckResults:
        async with rerun_lock:
            return await node.run_checks(rerun_task, commit, ActivityReporter(worker, task.name), base_commit)

    results = await run_cached_checks(node, environment, task, is_attempt=True)
    if results and results[-1].exit_code and environment.has_repeatable_checks:
        triage = FlakeTriage(run_on_clean_checkout, node.snapshot, worker.emit_notice)
        results = await triage.run_checks(task, environment.commit, [base_commit], results=results)
    if not any(check.tests for check in results):
        return results
    if (await worker.blackboard.query(queries.get_task_state, task.name)).origin != "fix":
        return results
    await node.fetch_commit(node.snapshot)
    comparator = RunComparator(worker, await list_changeable_test_paths(worker, environment.commit), node.run_checks)
    tolerant_commands = await worker.blackboard.query(queries.list_tolerant_checks, task.name)
    return await comparator.run_checks(task, environment.commit, tolerant_commands, results)
