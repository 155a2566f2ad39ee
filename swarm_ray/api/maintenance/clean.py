"""Remove old runs, and the shared data that only they used."""

import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from swarm_ray.api.run import Run
from swarm_ray.api.state_access import TrustedStateDirectory
from swarm_ray.sandbox.layer_cache import LayerCache
from swarm_ray.sandbox.trees import remove_path
from swarm_ray.schema import events as ev
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.file_locks import acquire_inheritable_lock
from swarm_ray.utils.state_paths import HIDDEN_DIRECTORY_NAME
from swarm_ray.workspace import Repo
from swarm_ray.workspace.git import GitError
from swarm_ray.workspace.unversioned_files import has_only_copy


@dataclass(frozen=True)
class CleanupResult:
    """The run ids that a cleanup removed or retained.

    `spared` runs are old, but unfinished or undelivered, or contain the only copy of a file that their delivery deleted
    or replaced. `unreadable` runs are also retained. Their references are unknown, so all shared data is retained too.
    """

    removed: list[str]
    spared: list[str]
    unreadable: list[str]
    freed_bytes: int


async def remove_old_runs(
    workspace: Path, *, keep_count: int, include_undelivered: bool = False, dry_run: bool = False
) -> CleanupResult:
    """Remove all but the latest `keep_count` runs. Lessons and the backlog are kept."""
    state_directory = TrustedStateDirectory.from_workspace(workspace)
    if not state_directory.path.is_dir():
        return CleanupResult(removed=[], spared=[], unreadable=[], freed_bytes=0)
    with state_directory.acquire_lock():
        runs = []
        unreadable = []
        for run_directory in state_directory.list_runs():
            try:
                runs.append(Run(workspace, run_directory, {}))
            except SwarmError:
                unreadable.append(run_directory.id)
        old_runs = runs[: max(0, len(runs) - keep_count)]
        removable_runs = [
            run
            for run in old_runs
            if not run.job_handle_path.exists()
            and (include_undelivered or not (_has_undelivered_work(run) or await _has_only_copy(run, state_directory)))
        ]
        initial_bytes = _get_state_size(state_directory)
        if not dry_run:
            for run in removable_runs:
                with run.directory.open_log_for_writing():
                    run.directory.database_path.unlink()  # First, so that a partly removed run is never listed.
                remove_path(run.directory.path)
            if not unreadable:
                await _remove_unused_shared_data(state_directory, [run for run in runs if run not in removable_runs])
        return CleanupResult(
            removed=[run.id for run in removable_runs],
            spared=[run.id for run in old_runs if run not in removable_runs],
            unreadable=unreadable,
            freed_bytes=max(0, initial_bytes - _get_state_size(state_directory)),
        )


def _has_undelivered_work(run: Run) -> bool:
    state = run.state
    delivered_commits = {state.start_event.snapshot, *(delivery.head for delivery in state.deliveries)}
    has_unmerged_changes = any(
        checkpoint.commit != checkpoint.base
        for task_state in state.graph.tasks.values()
        if task_state.status != "completed" and not task_state.is_cancelled
        for checkpoint in task_state.candidate_checkpoints.values()
    )
    is_head_delivered = state.graph.head_commit in delivered_commits
    return state.status in ("running", "paused") or has_unmerged_changes or not is_head_delivered


async def _has_only_copy(run: Run, state_directory: TrustedStateDirectory) -> bool:
    """Return whether only `undo` of `run` can restore a file that it deleted or replaced."""
    repo = Repo(state_directory.git_directory)
    for delivery in run.state.deliveries:
        with suppress(GitError):  # The store has lost the commit, so the run holds no copy.
            if not delivery.branch and await has_only_copy(repo, run.workspace, delivery.old, delivery.new):
                return True
    return False


async def _remove_unused_shared_data(state_directory: TrustedStateDirectory, kept_runs: list[Run]) -> None:
    """Remove unlocked slots, compiler caches, and the git objects that `kept_runs` do not need.

    Of the setup layers, those of unfinished runs stay, and the latest that a later run can reuse.
    """
    slots_directory = state_directory.slots_directory
    for lock_path in [*slots_directory.glob("*/lock"), *slots_directory.glob(f"{HIDDEN_DIRECTORY_NAME}/*/lock")]:
        with suppress(BlockingIOError), acquire_inheritable_lock(lock_path, blocking=False):
            remove_path(lock_path.parent)
    remove_path(state_directory.sandbox_directory / "caches")
    layer_cache = LayerCache(state_directory.sandbox_directory / "layers")
    kept_run_ids = {run.id for run in kept_runs}
    unfinished_run_ids = {run.id for run in kept_runs if run.state.status in ("running", "paused")}
    reusable_layers = [
        layer
        for layer in layer_cache.list_layers()
        if layer.reuse_record_path.exists() and layer.read_last_run_id() in kept_run_ids
    ]
    layer_cache.remove_layers(
        lambda layer: layer in reusable_layers[:1] or layer.read_last_run_id() in unfinished_run_ids
    )
    if state_directory.git_directory.exists():
        commits = {
            commit for run in kept_runs for event in run.events for commit in _list_referenced_commits(event) if commit
        }
        await Repo(state_directory.git_directory).prune_objects(sorted(commits))


def _list_referenced_commits(event: ev.Event) -> Iterator[str]:
    for record in (event, getattr(event, "work", None)):
        yield from (
            getattr(record, name, "")
            for name in ("snapshot", "held_out_commit", "base", "commit", "head", "old", "new")
        )


def _get_state_size(state_directory: TrustedStateDirectory) -> int:
    """Return the disk space of `state_directory` and its cache, without files that have a hard link elsewhere."""
    roots = {state_directory.path, state_directory.cache_directory}
    total_bytes = 0
    link_counts: Counter[int] = Counter()
    for parent, directory_names, file_names in chain.from_iterable(map(Path.walk, roots)):
        for name in (*directory_names, *file_names):
            with suppress(OSError):  # A run that has just ended may be removing its checkouts.
                file_stat = os.lstat(f"{parent}/{name}")
                link_counts[file_stat.st_ino] += 1
                if stat.S_ISDIR(file_stat.st_mode) or link_counts[file_stat.st_ino] == file_stat.st_nlink:
                    total_bytes += file_stat.st_blocks * 512
    return total_bytes
