"""Finds the files that a delivery removes or replaces, and that the user's own repository cannot restore."""

import os
from pathlib import Path

from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace.git import SAFE_DIRECTORY_OPTIONS, create_isolated_git
from swarm_ray.workspace.repo import Repo


@wrap_in_thread
def list_untracked_deletions(repo: Repo, workspace: Path, snapshot: str, old: str, new: str) -> list[str]:
    """Return the untracked files of `snapshot` that are still in `workspace`, and that `new` deletes from `old`.

    A renamed file is not deleted. Outside a git repository, the list is empty.
    """
    options = ("-r", "-z", "-M", "--name-only", "--diff-filter=D")
    deleted_paths = repo.git.run_for_records("diff-tree", *options, old, new, "--")
    if not deleted_paths:
        return []
    user_git = create_isolated_git(workspace)
    if user_git.run_unchecked(*SAFE_DIRECTORY_OPTIONS, "rev-parse", "--git-dir").returncode:
        return []
    tracked_paths = user_git.run_for_records(*SAFE_DIRECTORY_OPTIONS, "ls-files", "-z", "--recurse-submodules")
    untracked_paths = set(repo.git.list_files(snapshot)).difference(tracked_paths)
    return [path for path in deleted_paths if path in untracked_paths and os.path.lexists(workspace / path)]


@wrap_in_thread
def has_only_copy(repo: Repo, workspace: Path, old: str, new: str) -> bool:
    """Return whether `old` has content that `new` removed, and that the repository of `workspace` does not have."""
    deltas = repo.git.diff_trees(old, new).values()
    blob_ids = {delta.old.id for delta in deltas if delta.old} - {delta.new.id for delta in deltas if delta.new}
    if not blob_ids:
        return False
    # Without a transport, a partial clone cannot fetch a missing object.
    user_git = create_isolated_git(workspace).with_env(GIT_ALLOW_PROTOCOL="")
    request = "".join(f"{blob_id}\n" for blob_id in blob_ids).encode()
    result = user_git.run_unchecked(*SAFE_DIRECTORY_OPTIONS, "cat-file", "--batch-check", stdin=request)
    return bool(result.returncode) or b" missing" in result.stdout
