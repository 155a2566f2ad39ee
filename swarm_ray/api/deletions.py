"""Rejects a delivery that would delete the user's untracked files without approval."""

from pathlib import Path
from typing import TYPE_CHECKING

from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.core.state import RunState
from swarm_ray.reporting.event_text import format_count, format_list
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.path_patterns import is_path_in_scope, split_path
from swarm_ray.utils.text import replace_surrogates
from swarm_ray.workspace.unversioned_files import list_untracked_deletions

if TYPE_CHECKING:
    from swarm_ray.workspace import Repo

ALLOW_DELETIONS_OPTION = "--allow-deletions"


async def reject_unapproved_deletions(state: RunState, repo: Repo, workspace: Path, old: str, new: str) -> None:
    """Raise `SwarmError` if the change from `old` to `new` deletes an untracked file without approval."""
    paths = await list_untracked_deletions(repo, workspace, state.workspace_commit, old, new)
    if unapproved_paths := _exclude_approved_paths(state, paths):
        raise SwarmError(
            f"Nothing was written, because it would delete {format_count(len(unapproved_paths), 'file')} that git "
            f"does not track and no task's writable_files name: {format_list(unapproved_paths)}. "
            f"To accept that: `swarm-ray apply {ALLOW_DELETIONS_OPTION}`. To keep a file, move it elsewhere first."
        )


def _exclude_approved_paths(state: RunState, paths: list[str]) -> list[str]:
    """Omit the `paths` changed by the user's own command, or by a task whose write scope is narrower than `.`."""
    remaining_paths = set(map(replace_surrogates, paths))  # As the log stores them.
    for task_state in state.graph.tasks.values():
        if remaining_paths and task_state.status == "completed":
            task = task_state.task
            is_user_command = bool(task.command) and task_state.added_by == USER_ADDRESS and state.settings.trust_plan
            patterns = [
                pattern
                for pattern in task.declared_writable_paths
                if any(part.strip("*") for part in split_path(pattern))
            ]
            changed_paths = task_state.latest_result.changed if task_state.latest_result else ()
            remaining_paths -= {path for path in changed_paths if is_user_command or is_path_in_scope(patterns, path)}
    return sorted(remaining_paths)
