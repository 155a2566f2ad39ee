"""Merging one task's commit into a head, and resolving the conflicts that need no model."""

import asyncio
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import conflict_queries, queries
from swarm_ray.core.scheduler import get_task_locks
from swarm_ray.policy.insertions import has_duplicate_definition
from swarm_ray.policy.manifests import extract_dependencies
from swarm_ray.schema.plan import Task
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.verification.check_results import CheckResults
from swarm_ray.verification.lock_files import LOCK_COMMANDS, regenerate_lock_files
from swarm_ray.verification.test_reports.outcomes import decode_outcomes
from swarm_ray.workspace import MergeConflict
from swarm_ray.workspace.merge import TreeMerge, commit_edits, merge_trees


async def merge_change(worker: WorkerContext, head: str, commit: str, task_name: str) -> str | MergeConflict:
    """Merge `commit`, the result of the task `task_name`, into `head`. Return the new head or the conflict.

    A conflict in code may run checks.
    """
    repo = worker.node.repo
    result = await repo.merge_commit(head, commit, task_name)
    if not isinstance(result, MergeConflict):
        return result
    merge = await wrap_in_thread(merge_trees)(repo.git, head, commit, joins_prose=True)
    resolver = _ConflictResolver(worker, merge, head, commit, task_name)
    return await resolver.resolve_conflicts() or result


@dataclass
class _ConflictResolver:
    """Regenerates conflicting lock files, and keeps both sides' insertions in code if their checks verify them."""

    worker: WorkerContext
    merge: TreeMerge
    head: str
    commit: str
    task_name: str
    _resolutions: dict[str, bytes] = field(default_factory=dict, init=False)

    async def resolve_conflicts(self) -> str | None:
        """Return the merge commit, or None if any conflict needs the task's conversation."""
        file_merges = self.merge.file_merges
        if file_merges.keys() != set(self.merge.conflicts):
            return None
        lock_paths = [path for path in file_merges if PurePosixPath(path).name in LOCK_COMMANDS]
        code_paths = [path for path in file_merges if path not in lock_paths]
        for path in code_paths:
            file_merge = file_merges[path]
            if not file_merge.has_only_insertions or any(
                has_duplicate_definition(*pair) for pair in file_merge.insertions
            ):
                return None
            self._resolutions[path] = file_merge.resolve_insertions(operator.add)
        task_state = await self.worker.blackboard.query(queries.get_task_state, self.task_name)
        if lock_paths and not await self._regenerate_lock_files(lock_paths):
            return None
        merged_commit = await self._create_commit()
        for path in code_paths:
            if not await self._verify_insertions(path, task_state.task, merged_commit):
                return None
        return merged_commit

    async def _regenerate_lock_files(self, paths: Sequence[str]) -> bool:
        """Update the head's lock files for the merged manifests, and return whether that succeeded."""
        node = self.worker.node
        if not (node.setup.can_rerun_setup and await self._are_lock_files_reproducible(paths)):
            return False
        self._resolutions |= {path: await node.repo.read_file(self.head, path) or b"" for path in paths}
        contents = await regenerate_lock_files(node, await self._create_commit(), paths)
        self._resolutions |= contents
        return bool(contents)

    async def _are_lock_files_reproducible(self, paths: Sequence[str]) -> bool:
        """Return whether the task's manifests alone turn the base's lock files into the task's.

        Otherwise the task selected a version only in a lock file, and regenerating would discard that version.
        """
        node = self.worker.node
        git = node.repo.git
        base = await wrap_in_thread(git.run_for_text)("merge-base", self.head, self.commit)
        deltas = await wrap_in_thread(git.diff_trees)(base, self.commit)
        edits = {path: deltas[path].old for path in paths if path in deltas}
        commit = await wrap_in_thread(commit_edits)(git, [self.commit], edits, "Restore the lock files")
        contents = await regenerate_lock_files(node, commit, paths)
        for path, content in contents.items():
            expected_content = await node.repo.read_file(self.commit, path)
            if extract_dependencies(path, content) != extract_dependencies(path, expected_content):
                return False
        return bool(contents)

    async def _verify_insertions(self, path: str, task: Task, merged_commit: str) -> bool:
        """Return whether both sides' checks pass on `merged_commit`, and each fails without its lines in `path`."""
        worker = self.worker
        commits = await wrap_in_thread(worker.node.repo.git.run_for_text)("rev-list", self.head, f"^{self.commit}")
        earlier_tasks = await worker.blackboard.query(conflict_queries.list_tasks_changing_path, path, commits.split())
        held_locks = get_task_locks(task, worker.plan)
        if any(
            get_task_locks(other.model_copy(update={"assignee": None}), worker.plan) - held_locks
            for other in earlier_tasks
        ):
            return False  # A running task may hold that lock.
        results = await asyncio.gather(
            *(self._run_task_checks(other, merged_commit) for other in (task, *earlier_tasks))
        )
        if any(check.exit_code for checks in results for check in checks):
            return False
        verdicts = await asyncio.gather(
            self._are_lines_required([task], merged_commit, path, lambda ours, _: ours),
            self._are_lines_required(earlier_tasks, merged_commit, path, lambda _, theirs: theirs),
        )
        return all(verdicts)

    async def _are_lines_required(
        self, tasks: Sequence[Task], merged_commit: str, path: str, select_other_side: Callable[[bytes, bytes], bytes]
    ) -> bool:
        """Return whether `tasks`, or else the suite, have fewer passes with `select_other_side` applied to `path`."""
        content = self.merge.file_merges[path].resolve_insertions(select_other_side)
        reduced_commit = await self._create_commit({path: content})
        test_command = self.worker.settings.test_command
        for task in (*tasks, *([queries.make_plan_check_task((test_command,))] if test_command else [])):
            results = await asyncio.gather(
                *(self._run_task_checks(task, commit) for commit in (merged_commit, reduced_commit))
            )
            merged_passes, reduced_passes = map(_list_passes, results)
            if merged_passes != reduced_passes:
                return merged_passes > reduced_passes
        return False

    async def _run_task_checks(self, task: Task, commit: str) -> CheckResults:
        return await self.worker.run_checks(task, commit) if task.verification_commands and task.is_rechecked else ()

    async def _create_commit(self, overrides: dict[str, bytes] | None = None) -> str:
        return await wrap_in_thread(self.merge.create_commit)(
            self.worker.node.repo.git, [self.head, self.commit], self.task_name, self._resolutions | (overrides or {})
        )


def _list_passes(results: CheckResults) -> set[tuple[str, str]]:
    """Return (command, test id) for each test that passed, and (command, "") for each check that passed."""
    passes = {(check.command, "") for check in results if not check.exit_code}
    for check in results:
        outcomes = decode_outcomes(check.tests)
        passes.update((check.command, test_id) for test_id, outcome in outcomes.items() if outcome == "passed")
    return passes
