"""The private git store. It has no branches: a run's event log records which commit is the head."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from swarm_ray.policy.manifests import MANIFEST_PATH_PATTERN, extract_dependencies
from swarm_ray.utils.atomic_files import write_file_atomically
from swarm_ray.utils.file_locks import acquire_inheritable_lock
from swarm_ray.utils.state_paths import STATE_DIRECTORY_NAME, STORE_DIRECTORY_NAME
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace.git import Git, open_store
from swarm_ray.workspace.held_out_files import remove_withheld_paths
from swarm_ray.workspace.history import HistoryCache, HistorySource
from swarm_ray.workspace.large_objects import link_loose_objects, list_large_objects
from swarm_ray.workspace.merge import MergeConflict, attach_to_base, commit_edits, merge_trees
from swarm_ray.workspace.snapshot import SNAPSHOT_INDEX_NAME, SNAPSHOT_LOCK_NAME, Snapshot, take_snapshot

# Check a bundle for missing objects, but not for the names or content of the project's files.
_CONNECTIVITY_CHECK_OPTION = "--strict=" + ",".join(
    f"{message_id}=ignore"
    for message_id in (
        "hasDotgit",
        *(f"gitmodules{suffix}" for suffix in ("Url", "Path", "Name", "Update", "Blob", "Large")),
    )
)
_MIN_PACK_OBJECT_COUNT = 100  # Smaller bundles are unpacked, because thousands of packs slow every git call.


@dataclass(frozen=True)
class FileChange:
    path: str
    status: Literal["added", "modified", "deleted"]


class Repo:
    """The git store of one workspace, shared by all its runs and by any number of processes."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @classmethod
    def from_workspace(cls, workspace: Path) -> Repo:
        return cls(workspace / STATE_DIRECTORY_NAME / STORE_DIRECTORY_NAME)

    @cached_property
    def git(self) -> Git:
        return open_store(self.path)

    @wrap_in_thread
    def create_snapshot(self, workspace: Path) -> Snapshot:
        return take_snapshot(self.git, workspace)

    @wrap_in_thread
    def remove_withheld_paths(self, commit: str, patterns: Sequence[str]) -> str:
        return remove_withheld_paths(self.git, commit, patterns)

    @wrap_in_thread
    def import_history(self, snapshot: Snapshot, source: HistorySource) -> None:
        """Import the history for checkouts of `snapshot`. If this is not called, the first checkout imports it."""
        HistoryCache(self.git).export_history(snapshot, source, None)

    @wrap_in_thread
    def merge_commit(self, head: str, commit: str, message: str) -> str | MergeConflict:
        """Merge `commit` into `head`, and return the new head or the conflict.

        If `head` already contains `commit`, it is returned unchanged.
        """
        base = self.git.run_for_text("merge-base", head, commit)
        if base in (head, commit):
            return commit if base == head else head
        merge = merge_trees(self.git, head, commit, joins_prose=True)
        if merge.conflicts:
            return MergeConflict(tuple(merge.conflicts))
        return merge.create_commit(self.git, [head, commit], message)

    @wrap_in_thread
    def merge_with_markers(self, head: str, base: str, commit: str) -> tuple[str, tuple[str, ...]]:
        """Apply the changes from `base` to `commit` to `head`. Return a child of `head`, and the conflicting paths.

        Conflicting text files contain conflict markers.
        """
        merge = merge_trees(self.git, *attach_to_base(self.git, base, head, commit), joins_prose=True)
        if not merge.edits and merge.tree == self.git.get_tree_id(head):
            return head, tuple(merge.conflicts)
        return merge.create_commit(self.git, [head], "Merge with conflict markers"), tuple(merge.conflicts)

    @wrap_in_thread
    def add_files(self, commit: str, source: str, paths: Sequence[str]) -> str:
        """Return `commit`, or a child of it, with each file in or under `paths` that only the commit `source` has."""
        prefixes = tuple(f"{path.rstrip('/')}/" for path in paths)
        deltas = self.git.diff_trees(commit, source)
        edits = {path: delta.new for path, delta in deltas.items() if not delta.old and f"{path}/".startswith(prefixes)}
        return commit_edits(self.git, [commit], edits, "Restore uncommitted files") if edits else commit

    @wrap_in_thread
    def get_diff(self, old: str, new: str, paths: Sequence[str] = ()) -> str:
        """Return the diff from `old` to `new`, limited to `paths` if any are given."""
        git = self.git.with_env(GIT_LITERAL_PATHSPECS="1")
        return git.run("diff-tree", "-r", "-p", "-M", old, new, "--", *paths).decode(errors="replace")

    def create_patch(self, old: str, new: str) -> bytes:
        """Return the byte-exact diff from `old` to `new`, including binary files, as input for `git apply`."""
        return self.git.run("diff-tree", "-r", "-p", "-M", "--binary", old, new, "--")

    @wrap_in_thread
    def list_changes(self, old: str, new: str) -> list[FileChange]:
        return [
            FileChange(path, "added" if delta.old is None else "deleted" if delta.new is None else "modified")
            for path, delta in self.git.diff_trees(old, new).items()
        ]

    @wrap_in_thread
    def list_files(self, commit: str) -> list[str]:
        return self.git.list_files(commit)

    @wrap_in_thread
    def read_file(self, commit: str, path: str) -> bytes | None:
        return self.git.read_file(commit, path)

    @wrap_in_thread
    def fingerprint_manifests(self, commit: str) -> str:
        """Return a hash that changes whenever a dependency manifest in `commit` changes."""
        records = filter(MANIFEST_PATH_PATTERN.search, self.git.run_for_records("ls-tree", "-r", "-z", commit))
        return hashlib.sha256(os.fsencode("\0".join(records))).hexdigest()

    @wrap_in_thread
    def list_changed_manifests(self, old: str, new: str, changed_paths: Iterable[str] | None = None) -> list[str]:
        """Return the manifests whose dependencies differ between `old` and `new`.

        A caller that already has the `changed_paths` passes them, which avoids computing a diff.
        """
        if changed_paths is None:
            changed_paths = self.git.diff_trees(old, new)
        return [
            path
            for path in filter(MANIFEST_PATH_PATTERN.search, changed_paths)
            if extract_dependencies(path, self.git.read_file(old, path))
            != extract_dependencies(path, self.git.read_file(new, path))
        ]

    @wrap_in_thread
    def has_commit(self, commit: str) -> bool:
        return bool(self._filter_existing_commits([commit]))

    @wrap_in_thread
    def create_bundle(self, commit: str, receiver_commits: Sequence[str]) -> bytes:
        """Return a pack of the objects of `commit` that a store with `receiver_commits` lacks."""
        revisions = "".join(
            [f"{commit}\n", *(f"^{excluded}\n" for excluded in self._filter_existing_commits(receiver_commits))]
        )
        # --shallow also leaves out files shared with unrelated commits, such as an earlier snapshot.
        return self.git.run("pack-objects", "--revs", "--thin", "--shallow", "--stdout", "-q", stdin=revisions.encode())

    @wrap_in_thread
    def import_bundle(self, bundle: bytes) -> None:
        """Add the objects in `bundle` to the store.

        A commit becomes visible only after all objects that it needs, so `has_commit` is never true after a partial
        import.
        """
        object_count = int.from_bytes(bundle[8:12])
        if object_count < _MIN_PACK_OBJECT_COUNT:
            self.git.run("unpack-objects", "-q", _CONNECTIVITY_CHECK_OPTION, stdin=bundle)
        else:
            self.git.run("index-pack", "--stdin", "--fix-thin", _CONNECTIVITY_CHECK_OPTION, stdin=bundle)

    @wrap_in_thread
    def prune_objects(self, kept_commits: Sequence[str]) -> None:
        """Delete every object that is unreachable from `kept_commits`. No run may use the store concurrently."""
        refs = "".join(
            f"{commit} refs/keep/{commit}\n" for commit in sorted(set(self._filter_existing_commits(kept_commits)))
        )
        HistoryCache(self.git).prune_entries()
        with acquire_inheritable_lock(self.path / SNAPSHOT_LOCK_NAME):
            (self.path / SNAPSHOT_INDEX_NAME).unlink(missing_ok=True)
            write_file_atomically(self.path / "packed-refs", refs.encode())
            self.git.run("prune", "--expire=now")
            with tempfile.TemporaryDirectory(dir=self.path) as alternate:  # `-l` leaves its objects out of the pack.
                link_loose_objects(list_large_objects(self.path / "objects"), self.path / "objects", Path(alternate))
                git = self.git.with_env(GIT_ALTERNATE_OBJECT_DIRECTORIES=Path(alternate).name)
                git.run("repack", "-a", "-d", "-l", "-q", "-n", "--no-write-bitmap-index")
            (self.path / "packed-refs").unlink()

    def _filter_existing_commits(self, commits: Sequence[str]) -> list[str]:
        request = "".join(f"{commit}\n" for commit in commits).encode()
        output = self.git.run_for_text("cat-file", "--batch-check=%(objectname) %(objecttype)", stdin=request)
        return [line.split()[0] for line in output.splitlines() if line.endswith(" commit")]
