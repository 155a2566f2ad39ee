"""Selects the winner among a task's finalists, by running each one's code against the tests of all of them."""

import asyncio
from collections.abc import Mapping, Sequence
from itertools import product

from swarm_ray.agent.activity import ActivityReporter
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard.messages import Lease
from swarm_ray.blackboard.resources import get_task_requirements
from swarm_ray.core.scheduler import get_task_locks
from swarm_ray.policy.test_files import is_test_path
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.verification.check_results import CheckResults
from swarm_ray.verification.test_reports import compare_test_reports
from swarm_ray.workspace import Repo
from swarm_ray.workspace.merge import commit_edits


async def run_selection(worker: WorkerContext, lease: Lease) -> None:
    """Rank `lease.finalists`, and report the ranking to the blackboard."""
    leases = worker.blackboard.leases
    try:
        scores = await _TestRunner(worker, lease.task).score_finalists(lease.finalists)
    except (SwarmError, OSError) as error:
        result = ev.AttemptResult(lease.base_commit, lease.base_commit, error=str(error))
        worker.blackboard.call_nowait(leases.finish_lease, lease.task.name, lease.epoch, "lost", result, b"")
    else:
        worker.blackboard.call_nowait(leases.finish_selection, lease.task.name, lease.epoch, rank_scores(scores))


def rank_scores(scores: Sequence[ev.CandidateScore]) -> tuple[ev.CandidateScore, ...]:
    """Return `scores`, best first. Smaller changes break ties, except that an empty change ranks last."""
    return tuple(
        sorted(
            scores,
            key=lambda score: (
                score.breaks_suite,
                len(score.failed_against),
                score.failed_test_count,
                not score.changed_line_count,
                score.changed_line_count,
                score.changed_character_count,
                score.epoch,
            ),
        )
    )


class _TestRunner:
    """Runs the checks of `task`, and the run's test suite, on combinations of the finalists' code and tests."""

    def __init__(self, worker: WorkerContext, task: Task) -> None:
        self._worker = worker
        self._task = task
        self._suite = tuple(filter(None, [worker.settings.test_command]))
        self._runs: dict[tuple[tuple[str, ...], str], asyncio.Task[CheckResults]] = {}
        self._group = asyncio.TaskGroup()
        self._exclusive_lock = asyncio.Lock()

    async def score_finalists(self, finalists: Mapping[int, ev.AttemptResult]) -> list[ev.CandidateScore]:
        """Return a score for each of `finalists`, which maps epochs to results."""
        if len(finalists) == 1:
            return [ev.CandidateScore(epoch) for epoch in finalists]
        for result in finalists.values():
            await self._worker.node.fetch_commit(result.commit)
        try:
            async with self._group:
                tasks = [self._group.create_task(self._score_finalist(epoch, finalists)) for epoch in finalists]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _score_finalist(self, epoch: int, finalists: Mapping[int, ev.AttemptResult]) -> ev.CandidateScore:
        repo = self._worker.node.repo
        result = finalists[epoch]
        async with self._worker.node.open_environment(result.commit, self._task) as environment:
            commands = self._task.verification_commands if environment.has_repeatable_checks else ()
        command_lists = [commands] if {*self._suite} <= {*commands} else [commands, self._suite]
        failure_counts: dict[int, int] = {}
        for (author_epoch, author), commands in product(finalists.items(), filter(None, command_lists)):
            if author_epoch != epoch and any(map(is_test_path, author.changed)):
                commit = await _replace_tests(repo, result, author)
                if failure_count := await self._count_new_failures(commands, author.commit, commit):
                    failure_counts[author_epoch] = max(failure_count, failure_counts.get(author_epoch, 0))
        breaks_suite = False
        if len(command_lists) > 1:
            commit = await _replace_tests(repo, result, None)
            breaks_suite = bool(await self._count_new_failures(self._suite, result.base, commit))
        code_paths = [path for path in result.changed if not is_test_path(path)]
        diff = await repo.get_diff(result.base, result.commit, code_paths) if code_paths else ""
        lines = [line for line in diff.splitlines() if line.startswith(("+", "-", "Binary "))]
        lines = [line for line in lines if not line.startswith(("+++ ", "--- "))]
        return ev.CandidateScore(
            epoch=epoch,
            breaks_suite=breaks_suite,
            failed_against=tuple(failure_counts),
            failed_test_count=sum(failure_counts.values()),
            changed_line_count=max(len(lines), len(code_paths)),
            changed_character_count=sum(map(len, lines)),
        )

    async def _count_new_failures(self, commands: tuple[str, ...], reference_commit: str, commit: str) -> int:
        """Return how many tests pass on `reference_commit` but not on `commit`. A check with no report is one test."""
        reference_run, run = (self._start_checks(commands, target) for target in (reference_commit, commit))
        for reference, check in zip(await reference_run, await run, strict=False):
            comparison = compare_test_reports(reference, check)
            if check.exit_code and (comparison.newly_failing or not reference.exit_code):
                return max(1, len(comparison.newly_failing) + len(comparison.missing))
        return 0

    def _start_checks(self, commands: tuple[str, ...], commit: str) -> asyncio.Task[CheckResults]:
        if (commands, commit) not in self._runs:
            self._runs[commands, commit] = self._group.create_task(self._run_checks(commands, commit))
        return self._runs[commands, commit]

    async def _run_checks(self, commands: tuple[str, ...], commit: str) -> CheckResults:
        worker = self._worker
        task = self._task.model_copy(update={"verification_commands": commands, "exit_condition": ""})
        try:
            if not (get_task_locks(task, worker.plan) or get_task_requirements(task, worker.plan, worker.settings)):
                return await worker.run_checks(task, commit)
            async with self._exclusive_lock:  # This lease holds the task's locks and resources, which fit one check.
                return await worker.node.run_checks(task, commit, ActivityReporter(worker, task.name))
        except SwarmError as error:  # One combination of code and tests may be the cause.
            return (ev.CheckResult(commands[0], 1, str(error)),)


@wrap_in_thread
def _replace_tests(repo: Repo, result: ev.AttemptResult, author: ev.AttemptResult | None) -> str:
    """Return the commit of `result` without its own changes to tests, and with those of `author`.

    If `author` is None, its changes to `approved_paths` are kept, since the user accepted them as part of the suite.
    """
    edits = {path: delta.old for path, delta in repo.git.diff_trees(result.base, result.commit).items()}
    if author:
        edits |= {path: delta.new for path, delta in repo.git.diff_trees(author.base, author.commit).items()}
    kept_paths = () if author else result.approved_paths
    edits = {path: blob for path, blob in edits.items() if is_test_path(path) and path not in kept_paths}
    return commit_edits(repo.git, [result.commit], edits, "Replace the tests") if edits else result.commit
