"""Delivery of a run's changes to the workspace. It never overwrites content that the store does not hold."""

import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from swarm_ray.policy.byproducts import list_parent_directories
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.file_locks import acquire_inheritable_lock
from swarm_ray.utils.file_removal import force_remove_path
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace.git import EXECUTABLE_MODE, SYMLINK_MODE, Blob, Delta, Git, fsync_path
from swarm_ray.workspace.held_out_files import remove_withheld_paths
from swarm_ray.workspace.merge import MergeConflict, commit_edits, merge_three_way
from swarm_ray.workspace.repo import Repo
from swarm_ray.workspace.snapshot import take_snapshot

_MAX_REPORTED_PATHS = 10


class ContentId(NamedTuple):
    """The identity of a file's content, regardless of its permissions."""

    is_symlink: bool
    blob_id: str


@dataclass(frozen=True)
class DeliveryResult:
    """The paths that a delivery changed.

    `removed_path_modes` has the permissions of the removed files and of their parent directories (keys that end in
    "/"). Commits do not store permissions, so an undo needs them.
    """

    changed_paths: tuple[str, ...] = ()
    removed_path_modes: dict[str, int] = field(default_factory=dict)


class DeliveryBlockedError(SwarmError):
    """Delivery would overwrite the user's own version of `paths`."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = tuple(paths)
        super().__init__(self.paths)

    def __str__(self) -> str:
        summary = ", ".join(self.paths[:_MAX_REPORTED_PATHS])
        if len(self.paths) > _MAX_REPORTED_PATHS:
            summary += f" and {len(self.paths) - _MAX_REPORTED_PATHS} more"
        return (
            f"Nothing was written, because it would overwrite your own version of {summary}. "
            "Move yours away and try again, or combine the two with `swarm-ray apply --merge`."
        )


@wrap_in_thread
def deliver_changes(
    repo: Repo, workspace: Path, old: str, new: str, restored_modes: Mapping[str, int] | None = None
) -> DeliveryResult:
    """Update `workspace` from commit `old` to commit `new`. A second call completes an interrupted one.

    A moved file keeps its permissions. To undo a delivery, swap the commits and pass its `removed_path_modes` as
    `restored_modes`. Raises `DeliveryBlockedError`, before any write, if the user has changed an affected path.
    """
    deltas = repo.git.diff_trees(old, new)
    if not deltas:
        return DeliveryResult()
    workspace = workspace.resolve()
    staging_directory = workspace / ".swarm/delivery"
    staged_tree = staging_directory / "tree"
    try:
        staging_directory.parent.mkdir(exist_ok=True)
        with acquire_inheritable_lock(staging_directory.with_suffix(".lock")) as lock_descriptor:
            force_remove_path(staging_directory)
            staged_tree.mkdir(parents=True)
            try:
                # Stage first: a full disk then changes nothing, and the workspace is read just before the writes.
                _stage_files(repo.git.with_work_tree(staged_tree, staging_directory / "index", lock_descriptor), deltas)
                pending_paths = _find_pending_paths(workspace, deltas)
                removed_modes = _read_removed_path_modes(workspace, deltas)
                _apply_deltas(
                    workspace, staged_tree, deltas, pending_paths, {**removed_modes, **(restored_modes or {})}
                )
            finally:
                force_remove_path(staging_directory)
    except OSError as error:
        raise SwarmError(f"Could not deliver to {workspace}: {error}. Fix that, and try again.") from error
    return DeliveryResult(tuple(deltas), removed_modes)


@wrap_in_thread
def exclude_reverted_changes(repo: Repo, workspace: Path, old: str, new: str) -> str:
    """Return the delivered commit `new` without the changes that the user has since reverted to `old`."""
    reverted_blobs = {
        path: delta.old
        for path, delta in repo.git.diff_trees(old, new).items()
        if _get_content_id(delta.old) == _read_content_id(workspace, path) != _get_content_id(delta.new)
    }
    return commit_edits(repo.git, [new, old], reverted_blobs, "Apply the user's reverts") if reverted_blobs else new


@wrap_in_thread
def merge_with_workspace(
    repo: Repo, workspace: Path, old: str, new: str, withheld_patterns: Sequence[str] = ()
) -> tuple[str, str] | MergeConflict:
    """Return a new snapshot of `workspace`, and that snapshot merged with the changes from `old` to `new`."""
    snapshot = remove_withheld_paths(repo.git, take_snapshot(repo.git, workspace).commit, withheld_patterns)
    if ignored_blobs := {  # An earlier delivery can have written files that a snapshot omits.
        path: delta.old
        for path, delta in repo.git.diff_trees(old, snapshot).items()
        if delta.new is None and _read_content_id(workspace, path) == _get_content_id(delta.old)
    }:
        snapshot = commit_edits(repo.git, [snapshot], ignored_blobs, "Add delivered files that are ignored")
    if snapshot == old:
        return snapshot, new
    merged = merge_three_way(repo.git, old, snapshot, new, "Merge with later edits in the workspace")
    return merged if isinstance(merged, MergeConflict) else (snapshot, merged)


def _stage_files(git: Git, deltas: dict[str, Delta]) -> None:
    """Write the new version of each changed file to the work tree of `git`, and flush it to disk."""
    blobs = {path: delta.new for path, delta in deltas.items() if delta.new}
    git.stage_blobs(blobs)
    git.run("checkout-index", "--all")
    for path, blob in blobs.items():
        if blob.mode != SYMLINK_MODE:
            fsync_path(git.cwd / path)


def _find_pending_paths(workspace: Path, deltas: dict[str, Delta]) -> set[str]:
    """Return the paths that still have their old content.

    Raises `DeliveryBlockedError` if a path has neither its old nor its new content, or another file blocks it, and
    `PermissionError` if its directory is read-only.
    """
    pending_paths: set[str] = set()
    blocked_paths: set[str] = set()
    for path, (old, new) in deltas.items():
        content_id = _read_content_id(workspace, path)
        if content_id == _get_content_id(new):
            continue
        pending_paths.add(path)
        if content_id != _get_content_id(old):
            blocked_paths.add(path)
        elif new:
            parent = _find_non_directory_parent(workspace, path)
            blockers = [parent] if parent else _iter_files_recursively(workspace, path)
            blocked_paths.update(blocker for blocker in blockers if blocker not in deltas or deltas[blocker].new)
    if blocked_paths:
        raise DeliveryBlockedError(sorted(blocked_paths))
    for path in pending_paths:
        parents = [*reversed(list_parent_directories(path)), ""]
        directory = next(workspace / parent for parent in parents if _is_real_directory(workspace, parent))
        if not os.access(directory, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, "The directory is read-only", str(directory))
    return pending_paths


def _read_removed_path_modes(workspace: Path, deltas: dict[str, Delta]) -> dict[str, int]:
    """Return the permissions of the files that `deltas` remove, and of their parent directories."""
    files = [path for path, delta in deltas.items() if delta.new is None]
    directories = {f"{directory}/" for path in files for directory in list_parent_directories(path)}
    return {
        _to_mode_key(path): stat.S_IMODE((workspace / path).stat().st_mode)
        for path in (*files, *directories)
        if (workspace / path).exists() and not (workspace / path).is_symlink()
    }


def _apply_deltas(
    workspace: Path, staged_tree: Path, deltas: dict[str, Delta], pending_paths: set[str], modes: Mapping[str, int]
) -> None:
    """Remove deleted files, then move the staged files into `workspace`. `modes` apply to the paths it creates."""
    removed_paths = [path for path, delta in deltas.items() if delta.new is None]
    required_directories = {
        directory for path, delta in deltas.items() if delta.new for directory in list_parent_directories(path)
    }
    for path in removed_paths:
        if path in pending_paths:
            (workspace / path).unlink()
        for directory in reversed(list_parent_directories(path)):
            if directory not in required_directories and _is_real_directory(workspace, directory):
                with suppress(OSError):
                    (workspace / directory).rmdir()
    for directory in sorted(required_directories):
        if (mode := modes.get(_to_mode_key(f"{directory}/"))) and not os.path.lexists(workspace / directory):
            (workspace / directory).mkdir(parents=True)
            (workspace / directory).chmod(mode)
    mode_by_removed_blob = {deltas[path].old: modes.get(_to_mode_key(path)) for path in removed_paths}
    for path, (old, new) in deltas.items():
        if new and path in pending_paths:
            if not old and (mode := modes.get(_to_mode_key(path)) or mode_by_removed_blob.get(new)):
                (staged_tree / path).chmod(mode)
            _install_file(staged_tree / path, workspace / path, old, new)
        elif old and new and old.mode != new.mode and SYMLINK_MODE not in (old.mode, new.mode):
            (workspace / path).chmod(_compute_permissions(workspace / path, old, new))
    for directory in {"", *(directory for path in deltas for directory in list_parent_directories(path))}:
        if _is_real_directory(workspace, directory):
            fsync_path(workspace / directory)


def _install_file(source: Path, target: Path, old: Blob | None, new: Blob) -> None:
    """Move `source` to `target` atomically, replacing a file or a tree of empty directories."""
    if not target.is_symlink() and target.is_dir():
        for directory, _, _ in os.walk(target, topdown=False):
            Path(directory).rmdir()
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        _replace_file(source, target, old, new)
    except OSError as error:
        if error.errno != errno.EXDEV:  # A rename cannot cross mounts, even on the same disk.
            raise
        # The name is fixed, so that a retry removes the copy that a crash left in the user's directory.
        temporary_path = target.with_name(".swarm-delivery")
        try:
            temporary_path.unlink(missing_ok=True)
            shutil.copy(source, temporary_path, follow_symlinks=False)
            if new.mode != SYMLINK_MODE:
                fsync_path(temporary_path)
            _replace_file(temporary_path, target, old, new)
        finally:
            temporary_path.unlink(missing_ok=True)


def _replace_file(source: Path, target: Path, old: Blob | None, new: Blob) -> None:
    """Rename `source` to `target`, keeping the permissions and the owner of `target`."""
    if old and SYMLINK_MODE not in (old.mode, new.mode):
        source.chmod(_compute_permissions(target, old, new))
        with suppress(PermissionError):
            os.chown(source, target.stat().st_uid, target.stat().st_gid)
    source.replace(target)


def _compute_permissions(file: Path, old: Blob, new: Blob) -> int:
    """Return the permissions of `file`, with the executable bits changed only if `old` and `new` differ in them."""
    mode = stat.S_IMODE(file.stat().st_mode)
    if old.mode == new.mode:
        return mode
    return mode | (mode & 0o444) >> 2 if new.mode == EXECUTABLE_MODE else mode & ~0o111


def _to_mode_key(path: str) -> str:
    """Return `path` with undecodable bytes escaped, since the event log stores only UTF-8."""
    return path.encode(errors="backslashreplace").decode()


def _find_non_directory_parent(workspace: Path, path: str) -> str | None:
    """Return the first parent of `path` that is a file or a symlink, if any."""
    for parent in list_parent_directories(path):
        parent_path = workspace / parent
        if parent_path.is_symlink() or (parent_path.exists() and not parent_path.is_dir()):
            return parent
    return None


def _is_real_directory(workspace: Path, path: str) -> bool:
    """Return whether `path` is a directory that is reached without following a symlink."""
    return not _find_non_directory_parent(workspace, f"{path}/x") and (workspace / path).is_dir()


def _iter_files_recursively(workspace: Path, path: str) -> Iterator[str]:
    if _is_real_directory(workspace, path):
        for child in (workspace / path).iterdir():
            child_path = f"{path}/{child.name}"
            if _is_real_directory(workspace, child_path):
                yield from _iter_files_recursively(workspace, child_path)
            else:
                yield child_path


def _get_content_id(blob: Blob | None) -> ContentId | None:
    return ContentId(blob.mode == SYMLINK_MODE, blob.id) if blob else None


def _read_content_id(workspace: Path, path: str) -> ContentId | None:
    """Hash the file or symlink at `path` as git would. Return None if it is absent or a directory."""
    if _find_non_directory_parent(workspace, path):
        return None
    file = workspace / path
    if file.is_symlink():
        target = os.readlink(os.fsencode(file))  # noqa: PTH115
        return ContentId(is_symlink=True, blob_id=hashlib.sha1(b"blob %d\0%s" % (len(target), target)).hexdigest())
    if not file.is_file():
        return None if file.is_dir() or not file.exists() else ContentId(is_symlink=False, blob_id="special")
    with file.open("rb") as stream:
        header = b"blob %d\0" % file.stat().st_size
        digest = hashlib.file_digest(stream, lambda: hashlib.sha1(header))
    return ContentId(is_symlink=False, blob_id=digest.hexdigest())
