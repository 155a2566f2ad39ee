"""The write policy: a task may change its write scope, except for the files that its checks depend on."""

import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from swarm_ray.policy.base_tree import BaseTree, FileEdit
from swarm_ray.policy.byproducts import DEPENDENCY_DIRECTORIES, is_disposable_path, is_likely_generated_file
from swarm_ray.policy.protected_files import ProtectedFiles
from swarm_ray.policy.test_files import is_test_path, is_test_pattern
from swarm_ray.policy.test_tampering import find_test_tampering
from swarm_ray.schema.plan import Task
from swarm_ray.utils.path_patterns import is_glob, is_path_in_scope, split_path

# "extended": an existing test file gained lines, so the checks must also pass with its earlier version.
type TestChangeStatus = Literal["extended", "needs_approval", "approved"]


@dataclass(frozen=True)
class Approvals:
    """What the user has approved for a task. The defaults are those of a task that the user wrote.

    If a model wrote the task, `unapproved_tree` is the run's snapshot. Naming a file that is protected there then lifts
    its protection only if it is in `approved_paths`. `allows_protected_files` approves every request in advance.
    No approval lets a task write `withheld_patterns`.
    """

    unapproved_tree: BaseTree | None = None
    approved_paths: Collection[str] = ()
    allows_protected_files: bool = False
    can_ask_user: bool = False
    withheld_patterns: Collection[str] = ()


class WritePolicy:
    """The rules for one attempt. File tools consult it before each write, and the commit for every change."""

    def __init__(self, task: Task, checks: Sequence[str], approvals: Approvals | None = None) -> None:
        """Initialize the policy for `task`.

        `checks` are all commands that verify `task`: the task's own and the plan's.
        """
        self._task = task
        self._checks = tuple(checks)
        self._writable_patterns = task.declared_writable_paths
        self._approvals = approvals or Approvals()
        self._status_by_path: dict[str, TestChangeStatus | None] = {}
        self._explicit_writes: set[str] = set()
        self._protected_files_cache: tuple[BaseTree, ProtectedFiles] | None = None

    def get_refusal_reason(self, edit: FileEdit, base: BaseTree) -> str | None:
        """Return the refusal message for `edit`, addressed to the model and the user, or None if it is allowed."""
        path = edit.path
        if is_path_in_scope(self._approvals.withheld_patterns, path):
            return f"{path} is reserved for the user's held-out checks. Use another path."
        if self._is_read_only(path):
            return f"{path} is one of this task's read_only_files. Leave it as it is."
        reason, status = self._classify_edit(edit, base)
        self._status_by_path[path] = status
        if reason and not (status == "needs_approval" and self._approvals.can_ask_user and self.is_in_scope(path)):
            field = "also_writable" if self._task.writable_files is None else "writable_files"
            option = "with `--allow protected_files` or " if status == "needs_approval" else ""
            return (
                f"{path} is protected: {reason}. Change the code under test instead; "
                f"only the user can allow this, {option}by naming the file in {field}."
            )
        if not self.is_in_scope(path):
            allowed = ", ".join(dict.fromkeys(self._writable_patterns + self._task.expected_artifacts)) or "nothing"
            return f"{path} is outside this task's writable_files. It may change: {allowed}."
        if reason := self._find_test_tampering(edit, base):
            return f"{path} {reason}, which would disable the existing tests. Remove that code, and make them pass."
        if (
            edit.link_target is not None
            and _escapes_workspace(path, edit.link_target)
            and not _has_exact_pattern(self._writable_patterns, path)
        ):
            return (
                f"{path} is a link to {edit.link_target}. "
                "Use a relative link that stays inside the workspace, or a copy."
            )
        return None

    def get_protection_reason(self, edit: FileEdit, base: BaseTree) -> str | None:
        """Return how `edit` would affect the checks, or None if it would not or the plan allows it."""
        return self._classify_edit(edit, base)[0]

    def filter_changed_paths(self, paths: Sequence[str], status: TestChangeStatus) -> tuple[str, ...]:
        """Return the `paths` whose latest edit, as passed to `get_refusal_reason`, has `status`."""
        return tuple(path for path in paths if self._status_by_path.get(path) == status)

    def _classify_edit(self, edit: FileEdit, base: BaseTree) -> tuple[str | None, TestChangeStatus | None]:
        """Return why `edit` is not allowed without approval, if so, and its status if it affects the checks."""
        path = edit.path
        protected_files = self._get_protected_files(base)
        is_artifact = _has_exact_pattern(self._task.expected_artifacts, path)
        is_test_file = protected_files.is_existing_test_file(path)
        is_named = self._is_named(path)
        configuration_reason = protected_files.get_configuration_reason(edit, is_artifact)
        if configuration_reason and not is_named:
            return configuration_reason, None
        reason = configuration_reason or protected_files.get_test_change_reason(edit)
        if not (reason or is_test_file):
            return None, None
        if self._approvals.allows_protected_files or self._is_protection_overridden(edit):
            return None, "approved"
        return reason, "needs_approval" if reason else "extended"

    def is_in_scope(self, path: str) -> bool:
        """Return whether `path` is in the task's write scope, regardless of protection."""
        return self._task.writable_files is None or is_path_in_scope(
            self._writable_patterns + self._task.expected_artifacts, path
        )

    def is_expected_artifact(self, path: str) -> bool:
        """Return whether `path` is an expected artifact, which is committed even if it is ignored.

        Caches inside an artifact directory are not artifacts.
        """
        if ".git" in split_path(path.lower()) or split_path(path)[:1] == (".swarm",):
            return False
        return any(
            _is_specific_pattern(pattern)
            and is_path_in_scope([pattern], path)
            and (not is_disposable_path(path) or _is_cache_pattern(pattern))
            for pattern in self._task.expected_artifacts
        )

    def has_artifacts_in(self, directory: str) -> bool:
        """Return whether an expected artifact is named inside `directory`."""
        parts = split_path(directory)
        return any(split_path(pattern)[: len(parts)] == parts for pattern in self._task.expected_artifacts)

    def is_generated_file(self, path: str, is_compiled: bool = False) -> bool:
        """Return whether a file that a command wrote, such as data.db, is excluded from the attempt's commit."""
        if (
            not is_likely_generated_file(path, is_compiled)
            or path in self._explicit_writes
            or self.is_expected_artifact(path)
        ):
            return False
        if is_compiled:  # Builds write next to the sources, so `src/` does not keep the file; `lib/*.so` does.
            name = posixpath.basename(path)
            check_tokens = re.findall(r"[\w./+-]+", " ".join(self._task.verification_commands))
            return not any(
                is_path_in_scope([pattern], path) and _matches_filename(pattern, name)
                for pattern in (*self._writable_patterns, *check_tokens)
            )
        return not is_path_in_scope(filter(_is_specific_pattern, self._writable_patterns), path)

    def is_requested_file(self, path: str) -> bool:
        """Return whether `path` is test data, was written with a file tool, or has a specific pattern in the task."""
        return (
            path in self._explicit_writes
            or is_test_path(path)
            or is_path_in_scope(
                filter(_is_specific_pattern, self._writable_patterns + self._task.expected_artifacts), path
            )
        )

    @property
    def task(self) -> Task:
        return self._task

    def is_explicit_write(self, path: str) -> bool:
        return path in self._explicit_writes

    def record_explicit_write(self, path: str) -> None:
        """Record that the model wrote `path` with a file tool, so that it never counts as generated."""
        self._explicit_writes.add(path)

    @property
    def explicit_writes(self) -> frozenset[str]:
        """The paths passed to `record_explicit_write`."""
        return frozenset(self._explicit_writes)

    def _find_test_tampering(self, edit: FileEdit, base: BaseTree) -> str | None:
        """Return a description of how `edit` would disable existing tests, or None.

        Listing the edited file as writable does not permit such an edit; only permission to change every affected test
        does.
        """
        violation, tests = find_test_tampering(edit, base) or (None, [])
        return (
            None if all(self._is_protection_overridden(FileEdit(test, lambda: None)) for test in tests) else violation
        )

    def _get_protected_files(self, base: BaseTree) -> ProtectedFiles:
        cached = self._protected_files_cache
        if cached is None or cached[0] is not base:
            cached = self._protected_files_cache = base, ProtectedFiles(self._checks, base)
        return cached[1]

    def _is_protection_overridden(self, edit: FileEdit) -> bool:
        """Return whether the task's scope names the file, and the user approved that or the run wrote its tests."""
        if not self._is_named(edit.path):
            return False
        snapshot = self._approvals.unapproved_tree
        if snapshot is None or edit.path in self._approvals.approved_paths:
            return True
        protected_files = ProtectedFiles(self._checks, snapshot)
        is_artifact = _has_exact_pattern(self._task.expected_artifacts, edit.path)
        return not (
            protected_files.is_existing_test_file(edit.path) or protected_files.get_protection_reason(edit, is_artifact)
        )

    def _is_named(self, path: str) -> bool:
        return any(_overrides_protection(pattern, path) for pattern in self._writable_patterns)

    def _is_read_only(self, path: str) -> bool:
        """Return whether `path` is read-only.

        A file listed as writable remains writable inside a read-only directory.
        """
        if _has_exact_pattern(self._task.read_only_files, path):
            return True
        is_listed = _has_exact_pattern(self._writable_patterns + self._task.expected_artifacts, path)
        return not is_listed and is_path_in_scope(self._task.read_only_files, path)


def list_newly_unprotected_files(task: Task, previous_task: Task, checks: Sequence[str], base: BaseTree) -> list[str]:
    """Return the protected files that `task` may change and `previous_task` may not."""
    scope = task.declared_writable_paths
    old_policy = WritePolicy(previous_task, checks)
    new_policy = WritePolicy(task, checks)
    paths = {
        *(path for path in base.files if is_path_in_scope(scope, path)),
        *(pattern for pattern in scope if not is_glob(pattern)),
    }
    edits = (FileEdit(path, lambda: b"") for path in sorted(paths))
    return [
        edit.path
        for edit in edits
        if old_policy.get_protection_reason(edit, base) and not new_policy.get_protection_reason(edit, base)
    ]


def _has_exact_pattern(patterns: Sequence[str], path: str) -> bool:
    return split_path(path) in map(split_path, patterns)


def _is_specific_pattern(pattern: str) -> bool:
    """Return whether `pattern` is narrower than the whole workspace, unlike `.` and `**`."""
    return any(part.strip("*") for part in split_path(pattern))


def _matches_filename(pattern: str, filename: str) -> bool:
    """Return whether the last component of `pattern` is specific and matches `filename`."""
    return any(
        _is_specific_pattern(last_part) and is_path_in_scope([last_part], filename)
        for last_part in split_path(pattern)[-1:]
    )


def _is_cache_pattern(pattern: str) -> bool:
    return is_disposable_path(pattern) and split_path(pattern)[-1] not in DEPENDENCY_DIRECTORIES


def _overrides_protection(pattern: str, path: str) -> bool:
    """Return whether `pattern` equals `path`, or is a test pattern that matches `path`."""
    return _has_exact_pattern([pattern], path) or (is_test_pattern(pattern) and is_path_in_scope([pattern], path))


def _escapes_workspace(path: str, target: str) -> bool:
    """Return whether a symlink at `path` to `target` points outside the workspace, or into .git or .swarm."""
    resolved_path = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
    return resolved_path.split("/")[0] in ("", "..", ".git", ".swarm")
