"""Selects the changes in a work tree under the write policy, and stores them as checkpoints and commits."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import override

from swarm_ray.policy.base_tree import FileEdit
from swarm_ray.policy.byproducts import (
    DEPENDENCY_DIRECTORIES,
    is_disposable_path,
    list_parent_directories,
)
from swarm_ray.policy.secret_files import is_credential_path
from swarm_ray.policy.secret_masking import EMPTY_SECRET_MASKER, SecretMasker
from swarm_ray.policy.write_policy import WritePolicy
from swarm_ray.schema.plan import Task
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace import ignore, loose_objects
from swarm_ray.workspace.checkpoints import CheckpointWriter, get_file_stat, read_blob
from swarm_ray.workspace.commit_reader import CommitReader, get_commit_reader
from swarm_ray.workspace.file_metadata import (
    is_compiled_file,
    refresh_old_mtime,
    restore_owner_permissions,
)
from swarm_ray.workspace.git import SYMLINK_MODE, Blob, Delta, GitError
from swarm_ray.workspace.history import HistorySource
from swarm_ray.workspace.repo import Repo
from swarm_ray.workspace.required_files import find_imported_sources, find_migrated_databases
from swarm_ray.workspace.secret_scanner import SecretScanner
from swarm_ray.workspace.snapshot import Snapshot, is_credential_file
from swarm_ray.workspace.work_tree import WorkTree


@dataclass(frozen=True)
class CommitResult:
    """The outcome of committing an attempt's changes."""

    commit: str  # The base commit, if nothing changed.
    changed_paths: tuple[str, ...]
    excluded_paths: tuple[str, ...]  # Not committed: generated files, ignored files, new files outside the write scope.
    violations: tuple[str, ...]  # Error messages. If there are any, the attempt has failed.


class Checkout(WorkTree):
    """A work tree whose changes can be checkpointed and committed."""

    def __init__(self, repo: Repo, directory: Path, snapshot: Snapshot, history_source: HistorySource | None) -> None:
        super().__init__(repo, directory, snapshot, history_source)
        # Non-empty once `commit_changes` has masked a secret. No later attempt may build on those files.
        self.secret_violations: list[str] = []
        self._initial_commit = ""
        self._checkpoints: CheckpointWriter | None = None
        self._rewound_paths: set[str] = set()  # Changed by the commits that `_rewind_index` has undone.
        self._is_ignored_by_path: dict[str, bool] = {}

    @override
    async def begin_attempt(
        self, commit: str, base: str | None = None, *, is_for_checks: bool = False, allows_commands: bool = True
    ) -> None:
        self.secret_violations = []
        self._initial_commit = commit
        self._checkpoints = None
        await super().begin_attempt(commit, base, is_for_checks=is_for_checks, allows_commands=allows_commands)

    @override
    def _reset_tree(self, commit: str, base: str | None, *, is_for_checks: bool) -> None:
        self._rewound_paths = set()
        self._is_ignored_by_path = {}
        super()._reset_tree(commit, base, is_for_checks=is_for_checks)

    def get_reverted_paths(self) -> tuple[str, ...]:
        """Return the paths that equalled the user's HEAD but not the base, at the last `create_checkpoint`."""
        return self._checkpoints.reverted_paths if self._checkpoints else ()

    @wrap_in_thread
    def create_checkpoint(
        self,
        base: str,
        secrets: SecretMasker = EMPTY_SECRET_MASKER,
        write_policy: WritePolicy | None = None,
        *,
        excluded_paths: Collection[str] = (),
    ) -> str | None:
        """Commit the files on disk as a child of `base`.

        The tree and the private repository's index are not modified.

        Return None if nothing changed since the last checkpoint, or since the attempt began. Changes that
        `write_policy` refuses are included, and so are stashed files and ignored files that a file tool wrote. Other
        ignored files, generated files, `excluded_paths` and files that add `secrets` are not.
        """
        if self._checkpoints is None or self._checkpoints.base != base:
            last_commit = self._checkpoints.last_commit if self._checkpoints else self._initial_commit
            self._checkpoints = CheckpointWriter(self._repo.git, self.path, base, last_commit)
        base_blobs = self._find_candidate_changes(
            base, write_policy or WritePolicy(Task(name="checkpoint"), ()), excluded_paths, with_ignored_writes=True
        )
        may_have_run_commands = self._has_git_directory or self._initial_commit != base
        head_blobs = self._private_repository.get_head_blobs(base) if may_have_run_commands else {}
        scanner = SecretScanner(self._repo.git, base, self.path, secrets)
        return self._checkpoints.write_checkpoint(
            base_blobs, scanner.has_new_secret, head_blobs, has_stash=self.has_stash()
        )

    @wrap_in_thread
    def find_violations(
        self, base: str, write_policy: WritePolicy, *, excluded_paths: Collection[str] = ()
    ) -> tuple[str, ...]:
        """Return a message for each change that `commit_changes` would refuse or drop because of `write_policy`.

        The tree is not modified. Ignored and generated files and `excluded_paths` are not reported.
        """
        base_tree = get_commit_reader(self._repo.path, base)
        violations = []
        for path, base_blob in sorted(self._find_candidate_changes(base, write_policy, excluded_paths).items()):
            with suppress(OSError):  # The file is unreadable, or a background command has just replaced it.
                file_stat = get_file_stat(self.path, path)
                blob, content = read_blob(self.path / path, file_stat) if file_stat else (None, None)
                link_target = os.fsdecode(content) if content and blob and blob.mode == SYMLINK_MODE else None
                edit = FileEdit(path, lambda content=content: content, link_target)  # type: ignore[misc]
                if blob != base_blob and (reason := write_policy.get_refusal_reason(edit, base_tree)):
                    violations.append(reason)
        return tuple(violations)

    def _find_candidate_changes(
        self,
        base: str,
        write_policy: WritePolicy,
        excluded_paths: Collection[str],
        *,
        with_ignored_writes: bool = False,
    ) -> dict[str, Blob | None]:
        """Map each path that may differ from `base` to its version there, omitting ignored and generated files.

        `with_ignored_writes` adds the ignored files that a file tool wrote, except those named like credential files.
        """
        self._rewind_index(base, write_policy)
        base_tree = get_commit_reader(self._repo.path, base)
        untracked_paths = self._cleaner.list_untracked_files(
            lambda directory: _is_dependency_directory(directory) and not write_policy.has_artifacts_in(directory)
        )
        new_paths, dropped_paths = self._filter_untracked_files(untracked_paths, write_policy, base_tree)
        if with_ignored_writes:
            ignored_writes = write_policy.explicit_writes.intersection(dropped_paths)
            new_paths += [path for path in ignored_writes if not is_credential_path(path)]
        base_blobs = dict.fromkeys(new_paths) | {
            path: delta.old
            for path, delta in self._list_dirty_files(self._get_written_paths(write_policy)).items()
            if not (delta.new and write_policy.is_generated_file(path, is_compiled_file(self.path / path)))
        }
        base_blobs |= dict.fromkeys(
            find_imported_sources(self.path, base_tree, dropped_paths, base_blobs, write_policy.is_explicit_write)
        )
        excluded_path_set = set(excluded_paths)
        return {
            path: blob
            for path, blob in base_blobs.items()
            if excluded_path_set.isdisjoint((path, *list_parent_directories(path)))
        }

    def _rewind_index(self, base: str, write_policy: WritePolicy) -> None:
        """Reset the runtime's index to `base`, so that every difference from `base` counts as uncommitted."""
        current_commit = self.commit
        if current_commit is None:
            raise GitError(f"The checkout {self.path} was left unfinished by an error. Reset it first.")
        self.commit = None
        self._is_tree_clean = False
        deltas = self._repo.git.diff_trees(current_commit, base)
        self._git.stage_blobs({path: delta.new for path, delta in deltas.items()})
        self._update_tracked_paths(deltas)
        for path in deltas:
            self._backdated_ctimes.pop(path, None)
        self.commit = base
        self._rewound_paths.update(deltas)
        for path in self._rewound_paths:  # Generated files are never committed, so these are not generated.
            write_policy.record_explicit_write(path)

    @wrap_in_thread
    def commit_changes(
        self, base: str, write_policy: WritePolicy, message: str, secrets: SecretMasker = EMPTY_SECRET_MASKER
    ) -> CommitResult:
        """Commit the files on disk as a child of `base`, and leave a clean tree of that commit.

        Changes that `write_policy` refuses, and added `secrets`, are reported in the result's `violations`.
        File tools must not write again until the next reset.
        """
        self._rewind_index(base, write_policy)
        self.commit = None
        self._base_commit = base
        self._repair_root_directory()
        self._copy_index(base)
        base_tree = get_commit_reader(self._repo.path, base)
        added_paths, dropped_paths = self._classify_untracked_files(write_policy, base_tree)
        deleted_paths, touched_paths = self._find_dirty_paths(self._get_written_paths(write_policy))
        reverted_paths = [
            path for path in touched_paths if write_policy.is_generated_file(path, is_compiled_file(self.path / path))
        ]
        changed_paths = {*added_paths, *touched_paths} - {*reverted_paths}
        required_paths = find_imported_sources(
            self.path, base_tree, dropped_paths, changed_paths, write_policy.is_explicit_write
        ) | find_migrated_databases(self.path, base_tree, reverted_paths, changed_paths, write_policy.task)
        dropped_paths = [path for path in dropped_paths if path not in required_paths]
        reverted_paths = [path for path in reverted_paths if path not in required_paths]
        written_paths = sorted(changed_paths | required_paths)
        for path in written_paths:
            restore_owner_permissions(self.path / path)
            refresh_old_mtime(self.path / path)
        scanner = SecretScanner(self._repo.git, base, self.path, secrets)
        written_paths = [path for path in written_paths if scanner.sanitize_file(path)]
        self.secret_violations += scanner.violations
        self._git.stage_blobs(dict.fromkeys(deleted_paths))
        self._git.add_paths(written_paths)

        tree, deltas = self._write_tree(base, deleted_paths + written_paths)
        commit = loose_objects.write_commit(self._git, tree, message, [base]) if deltas else base
        self._update_tracked_paths(deltas)
        self._cleaner.remove_untracked_files()
        self._restore_paths_from_index(reverted_paths)
        self._record_written_files(written_paths)
        self._last_diff = (base, commit, deltas)
        self._is_tree_clean = not self.secret_violations
        self._recreate_git_directory(commit, shows_new_files=True)
        refusals = (
            write_policy.get_refusal_reason(self._create_file_edit(path, is_deleted=not delta.new), base_tree)
            for path, delta in deltas.items()
        )
        excluded_paths = tuple(sorted(map(secrets.mask_secrets, dropped_paths + reverted_paths)))
        return CommitResult(
            commit=commit,
            changed_paths=tuple(deltas),
            excluded_paths=excluded_paths,
            violations=(*filter(None, refusals), *self.secret_violations),
        )

    def _write_tree(self, base: str, staged_paths: list[str]) -> tuple[str, dict[str, Delta]]:
        """Return the index's tree and its deltas from `base`, reusing the last checkpoint if it has the same files."""
        checkpoints = (
            None if self._has_git_directory else self._checkpoints
        )  # A command could race with the comparison.
        if checkpoints and checkpoints.is_up_to_date(base, staged_paths):
            return self._git.get_tree_id(checkpoints.last_commit), checkpoints.last_deltas
        tree = self._git.run_for_text("write-tree") if staged_paths else base
        return tree, self._repo.git.diff_trees(base, tree)

    def _classify_untracked_files(
        self, write_policy: WritePolicy, base_tree: CommitReader
    ) -> tuple[list[str], list[str]]:
        """Return the untracked files to commit, and the dropped files to report. Caches are in neither list."""
        new_paths, dropped_paths = self._filter_untracked_files(
            self._cleaner.scan_untracked_files(), write_policy, base_tree
        )
        added_paths = []
        for path in new_paths:
            if write_policy.is_in_scope(path) or write_policy.get_protection_reason(
                self._create_file_edit(path), base_tree
            ):
                added_paths.append(path)
            else:
                dropped_paths.append(path)
        return added_paths, dropped_paths

    def _filter_untracked_files(
        self, untracked_paths: list[str], write_policy: WritePolicy, base_tree: CommitReader
    ) -> tuple[list[str], list[str]]:
        """Split `untracked_paths` into new files, and ignored or generated files. Caches are in neither list."""
        venvs = tuple(path.removesuffix("pyvenv.cfg") for path in untracked_paths if path.endswith("/pyvenv.cfg"))
        candidate_paths = [
            path
            for path in untracked_paths
            if write_policy.is_expected_artifact(path) or not (path.startswith(venvs) or is_disposable_path(path))
        ]
        unknown_paths = [path for path in candidate_paths if path not in self._is_ignored_by_path]
        ignored_paths = ignore.find_ignored_paths(
            self._repo.git, self._directory / "empty", self._directory / "exclude", unknown_paths
        )
        self._is_ignored_by_path |= {path: path in ignored_paths for path in unknown_paths}
        new_paths = []
        dropped_paths = []
        for path in candidate_paths:
            is_ignored = self._is_ignored_by_path[path] and not write_policy.is_expected_artifact(path)
            is_ignored = is_ignored or self._is_unrequested_credential_file(path, write_policy, base_tree)
            if is_ignored or write_policy.is_generated_file(path, self._is_build_output(path, base_tree)):
                dropped_paths.append(path)
            else:
                new_paths.append(path)
        return new_paths, dropped_paths

    def _is_build_output(self, path: str, base_tree: CommitReader) -> bool:
        """Return whether the new file `path` is compiled, and is not a moved or copied file of `base_tree`."""
        return is_compiled_file(self.path / path) and not self._is_copied_file(path, base_tree)

    def _is_unrequested_credential_file(self, path: str, write_policy: WritePolicy, base_tree: CommitReader) -> bool:
        """Return whether a command, such as a login, stored a new credential at `path` without the task naming it."""
        return (
            is_credential_path(path)
            and not write_policy.is_requested_file(path)
            and is_credential_file(self.path, path)
            and not self._is_copied_file(path, base_tree)
        )

    def _is_copied_file(self, path: str, base_tree: CommitReader) -> bool:
        return base_tree.has_blob(self._git.run_for_text("hash-object", "--", path, allowed_exit_codes=(0, 128)))

    def _create_file_edit(self, path: str, *, is_deleted: bool = False) -> FileEdit:
        file = self.path / path
        if is_deleted:
            return FileEdit(path, lambda: None)
        if file.is_symlink():
            target = os.readlink(file)  # noqa: PTH115
            return FileEdit(path, lambda: os.fsencode(target), link_target=target)
        restore_owner_permissions(file)
        return FileEdit(path, file.read_bytes)

    def _get_written_paths(self, write_policy: WritePolicy) -> Collection[str] | None:
        """Return the tracked paths that file tools wrote, or None if a command may have written any path."""
        return None if self._has_git_directory else write_policy.explicit_writes & self._cleaner.tracked_paths


def _is_dependency_directory(directory: str) -> bool:
    return directory.split("/")[-2] in (".git", *DEPENDENCY_DIRECTORIES)
