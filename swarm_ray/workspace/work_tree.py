"""A locked work tree that is reset from commit to commit.

Its directory contains `tree`, where commands run; `git`, the repository that those commands use; `objects`, its
read-only alternate; and `index`, the runtime's own git index. Commands may have modified `tree` and `git` arbitrarily,
so the runtime never reads `git`.
"""

import itertools
import os
import shutil
import stat
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from loguru import logger

from swarm_ray.policy.byproducts import is_binary_candidate
from swarm_ray.utils.file_locks import acquire_inheritable_lock
from swarm_ray.utils.file_removal import force_remove_path
from swarm_ray.utils.state_paths import HIDDEN_DIRECTORY_NAME
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace.commit_reader import write_base_record
from swarm_ray.workspace.file_metadata import BACKDATED_MTIME, is_compiled_file, refresh_old_mtime
from swarm_ray.workspace.git import EXECUTABLE_MODE, Delta, Git, GitError
from swarm_ray.workspace.history import HistorySource
from swarm_ray.workspace.private_repository import PrivateRepository
from swarm_ray.workspace.repo import Repo
from swarm_ray.workspace.snapshot import Snapshot
from swarm_ray.workspace.tree_cleanup import TreeCleaner


class WorkTree:
    """The files of a commit at `path`, in which one attempt or check runs at a time."""

    def __init__(self, repo: Repo, directory: Path, snapshot: Snapshot, history_source: HistorySource | None) -> None:
        """Lock the existing `directory`. Raises `BlockingIOError` if another checkout holds its lock."""
        self._lock = ExitStack()
        self._lock_descriptor = self._lock.enter_context(acquire_inheritable_lock(directory / "lock", blocking=False))
        self.path = directory / "tree"
        with suppress(OSError):
            (directory / HIDDEN_DIRECTORY_NAME).rename(self.path)
        self.git_directory = directory / "git"
        self.commit: str | None = None  # None while the index may not match any commit.
        self._repo = repo
        self._directory = directory
        self._ignore_rules = snapshot.ignore_rules
        self._base_commit = ""
        self._private_repository = PrivateRepository(repo, directory, snapshot, history_source)
        self._has_git_directory = True  # While false, only file tools modify the tree, and `git` is stale or absent.
        self._is_tree_clean = False  # Whether `commit_changes` was the last to write, so that no file can be dirty.
        self._copied_commit = ""  # The commit that the next index for commands has.
        self._displayed_commit = ""  # The commit whose new files that index gets as intent-to-add.
        self._last_diff: tuple[str, str, dict[str, Delta]] = ("", "", {})
        self._cleaner = TreeCleaner(self.path)
        # The ctime of each backdated file, in nanoseconds: git compares it only to the second.
        self._backdated_ctimes: dict[str, int] = {}

    @cached_property
    def _git(self) -> Git:
        return self._repo.git.with_work_tree(self.path, self._directory / "index", self._lock_descriptor)

    def has_stash(self) -> bool:
        """Return whether a command has left a stash in the checkout's private repository."""
        return self._has_git_directory and self._private_repository.has_stash()

    def release_lock(self) -> None:
        self._lock.close()

    def hide_tree(self) -> None:
        """Rename the tree to `HIDDEN_DIRECTORY_NAME` for the directory's next `Checkout`, ending this one's use."""
        with suppress(OSError):
            (self._directory / "tree").rename(self._directory / HIDDEN_DIRECTORY_NAME)

    def remove_files(self) -> None:
        """Delete the checkout's files, and release its lock. An overlay needs `hide_tree` first. Blocks."""
        with suppress(OSError):
            for path in self._directory.iterdir():
                if path.name != "lock":
                    force_remove_path(path)
        self.release_lock()

    async def begin_attempt(
        self, commit: str, base: str | None = None, *, is_for_checks: bool = False, allows_commands: bool = True
    ) -> None:
        """Reset the tree to `commit` for a new attempt, whose starting tree is `base`, or else `commit`.

        If `allows_commands` is false, only file tools may use the tree until `ensure_git_directory` is called.
        """
        self._has_git_directory = allows_commands
        await self.reset_to_commit(commit, base or commit, is_for_checks=is_for_checks)

    async def ensure_git_directory(self) -> None:
        """Create the private repository for commands, if this attempt has none yet."""
        if not self._has_git_directory:
            await wrap_in_thread(self._write_git_directory)()

    async def reset_to_commit(self, commit: str, base: str | None = None, *, is_for_checks: bool = False) -> None:
        """Make the tree match `commit` exactly, removing all untracked files. `base` replaces the starting tree.

        With `is_for_checks`, `git diff` in the tree also shows the files that the starting tree lacks.
        """
        await wrap_in_thread(self._reset_tree)(commit, base, is_for_checks=is_for_checks)

    async def reset_to_private_copy(self, *, is_for_checks: bool) -> bool:
        """If the tree shares directories that cannot be renamed, reset it to a copy of `commit` and return True."""
        return False

    def _reset_tree(self, commit: str, base: str | None, *, is_for_checks: bool) -> None:
        current_commit = self.commit
        self.commit = None
        self._base_commit = base or self._base_commit
        try:
            if current_commit:
                self._reset_tree_incrementally(current_commit, commit)
            else:
                self._reset_tree_fully(commit)
        except (GitError, OSError) as error:
            logger.debug("Recreating the checkout {}: {}", self.path, error)
            self._remove_tree()
            self._reset_tree_fully(commit)
        self._is_tree_clean = False
        self._copy_index(commit)
        self._recreate_git_directory(commit, shows_new_files=is_for_checks)

    def _list_dirty_files(self, paths: Collection[str] | None = None) -> dict[str, Delta]:
        """Return the result of `Git.list_dirty_files` for the tree and the runtime's index."""
        return self._git.list_dirty_files(paths)

    def _find_dirty_paths(self, paths: Collection[str] | None = None) -> tuple[list[str], list[str]]:
        """Return the tracked paths, among `paths` or all, that were deleted, and those that may have been modified."""
        deleted_paths: list[str] = []
        touched_paths: list[str] = []
        for path, delta in self._list_dirty_files(paths).items():
            is_deleted = delta.new is None or stat.S_ISDIR((self.path / path).lstat().st_mode)
            (deleted_paths if is_deleted else touched_paths).append(path)
        for path in self._backdated_ctimes.keys() - {*deleted_paths, *touched_paths}:
            if (self.path / path).lstat().st_ctime_ns != self._backdated_ctimes[path]:
                refresh_old_mtime(self.path / path)  # Otherwise git would consider it unchanged.
                touched_paths.append(path)
        return deleted_paths, touched_paths

    def _repair_root_directory(self) -> None:
        """Ensure that the tree's root is a writable directory without a `.git`."""
        if self.path.is_symlink() or not self.path.is_dir():
            force_remove_path(self.path)
            self.path.mkdir()
        self.path.chmod(0o755)
        force_remove_path(self.path / ".git")

    def _remove_tree(self) -> None:
        force_remove_path(self.path)
        force_remove_path(self._directory / "index")

    def _prepare_directory(self) -> None:
        """Create the files next to the tree that git needs, and remove the index lock of a killed process."""
        (self._directory / "index.lock").unlink(missing_ok=True)
        (self._directory / "empty").mkdir(exist_ok=True)
        (self._directory / "exclude").write_text(self._ignore_rules, "utf-8")

    def _reset_tree_fully(self, commit: str) -> None:
        """Reset the tree to `commit` from an unknown state, keeping the files that already match."""
        self._repair_root_directory()
        self._prepare_directory()
        blobs = self._git.list_blobs(commit)
        self._cleaner.set_tracked_paths(list(blobs))
        self._cleaner.remove_untracked_files()
        self._git.run("read-tree", "--reset", "-u", commit)
        self._backdated_ctimes.clear()
        self._record_written_files(
            [path for path, blob in blobs.items() if is_binary_candidate(path, blob.mode == EXECUTABLE_MODE)]
        )

    def _reset_tree_incrementally(self, current_commit: str, commit: str) -> None:
        """Reset the tree from `current_commit` to `commit`, writing only dirty and changed paths."""
        self._repair_root_directory()
        self._cleaner.remove_untracked_files()
        dirty_paths = set() if self._is_tree_clean else set(itertools.chain(*self._find_dirty_paths()))
        deltas = self._repo.git.diff_trees(current_commit, commit)
        self._git.stage_blobs({path: delta.new for path, delta in deltas.items()})
        self._update_tracked_paths(deltas)
        if any(delta.new is None for delta in deltas.values()):
            self._cleaner.remove_untracked_files()
        self._restore_paths_from_index(sorted((dirty_paths | deltas.keys()) & self._cleaner.tracked_paths))

    def _update_tracked_paths(self, deltas: dict[str, Delta]) -> None:
        for path, delta in deltas.items():
            if delta.new:
                self._cleaner.tracked_paths.add(path)
            else:
                self._cleaner.untrack_path(path)
                self._backdated_ctimes.pop(path, None)

    def _restore_paths_from_index(self, paths: list[str]) -> None:
        if paths:
            self._git.run_for_records("checkout-index", "--force", "--index", "-z", "--stdin", stdin=paths)
            self._record_written_files(paths)

    def _record_written_files(self, paths: list[str]) -> None:
        """Record that `paths` match the index. Compiled files are backdated, so that builds treat them as stale."""
        compiled_paths = [path for path in paths if is_compiled_file(self.path / path)]
        paths_to_backdate = [path for path in compiled_paths if (self.path / path).lstat().st_mtime != BACKDATED_MTIME]
        for path in paths_to_backdate:
            os.utime(self.path / path, (BACKDATED_MTIME, BACKDATED_MTIME))
        self._git.add_paths(paths_to_backdate)
        for path in paths:
            self._backdated_ctimes.pop(path, None)
        self._backdated_ctimes |= {path: (self.path / path).lstat().st_ctime_ns for path in compiled_paths}

    def _copy_index(self, commit: str) -> None:
        """Copy the runtime's index, which has `commit`, as the next index for commands."""
        (self._directory / "next.index.lock").unlink(missing_ok=True)
        shutil.copy2(self._directory / "index", self._directory / "next.index")
        self._copied_commit = commit

    def _recreate_git_directory(self, commit: str, *, shows_new_files: bool) -> None:
        """Recreate the private repository if commands are allowed.

        With `shows_new_files`, the files that `commit` adds to the starting tree are marked as intent-to-add.
        """
        self._displayed_commit = commit if shows_new_files else self._base_commit
        write_base_record(self._directory, self._repo.path, self._base_commit)
        if self._has_git_directory:
            self._write_git_directory()
        self.commit = commit

    def _diff_with_base(self, commit: str) -> dict[str, Delta]:
        if commit == self._base_commit:
            return {}
        if self._last_diff[:2] != (self._base_commit, commit):
            self._last_diff = (self._base_commit, commit, self._repo.git.diff_trees(self._base_commit, commit))
        return self._last_diff[2]

    def _write_git_directory(self) -> None:
        """Replace the private repository with a new one, whose index is the copied one reset to the starting tree."""
        self._is_tree_clean = False  # Commands may run from now on.
        git = self._git.with_env(GIT_INDEX_FILE=self._directory / "next.index", GIT_LITERAL_PATHSPECS="1")
        git.stage_blobs({path: delta.old for path, delta in self._diff_with_base(self._copied_commit).items()})
        deltas = self._diff_with_base(self._displayed_commit)
        if added_paths := [path for path, delta in deltas.items() if delta.old is None]:
            options = ("--intent-to-add", "--force", "--pathspec-from-file=-", "--pathspec-file-nul")
            git.run_for_records("add", *options, stdin=added_paths)
        self._private_repository.recreate_git_directory(self._base_commit, self._directory / "next.index")
        (self.path / ".git").write_bytes(b"gitdir: " + os.fsencode(self.git_directory) + b"\n")
        self._has_git_directory = True
