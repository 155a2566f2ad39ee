"""The private git repository that commands use in a checkout.

Its HEAD is the user's HEAD, and its index is the task's starting tree. It has only the objects of that HEAD, the
starting tree and the snapshot, and never the store's other objects, which are shared by all runs.
"""

import os
import shutil
from pathlib import Path

from swarm_ray.utils.file_removal import force_remove_path
from swarm_ray.workspace.git import COMMITTER_EMAIL, COMMITTER_NAME, Blob, write_git_directory
from swarm_ray.workspace.history import History, HistoryCache, HistorySource, write_pack
from swarm_ray.workspace.repo import Repo
from swarm_ray.workspace.snapshot import Snapshot

BASE_REF_NAME = "task-base"  # Names the starting tree, whatever commands do to the index.
_MAX_BASE_PACK_COUNT = 50  # Each pack slows every git command.
_IDENTITY_SETTINGS = f"[user]\nname = {COMMITTER_NAME}\nemail = {COMMITTER_EMAIL}"


class PrivateRepository:
    """Writes `git`, which commands may modify, and `objects`, its read-only alternate, in a checkout's `directory`."""

    def __init__(self, repo: Repo, directory: Path, snapshot: Snapshot, source: HistorySource | None) -> None:
        self._repo = repo
        self._directory = directory
        self._snapshot = snapshot
        self._source = source
        self._history: History | None = None
        self._packed_commits: list[str] = []
        self._head_blob_cache: tuple[str, dict[str, Blob | None]] = ("", {})

    def recreate_git_directory(self, base: str, index_path: Path) -> None:
        """Replace the git directory by one with the objects of `base`, and move `index_path` into it."""
        history = self._export_objects(base)
        git_directory = self._directory / "git"
        force_remove_path(git_directory)
        write_git_directory(git_directory, history.head, _IDENTITY_SETTINGS)
        (git_directory / "objects/info/alternates").write_text("../../objects\n")
        if history.shallow_commits:
            (git_directory / "shallow").write_text("".join(f"{commit}\n" for commit in history.shallow_commits))
        shutil.copyfile(self._directory / "exclude", git_directory / "info/exclude")
        (git_directory / "refs" / BASE_REF_NAME).write_text(f"{self._repo.git.get_tree_id(base)}\n")
        index_path.rename(git_directory / "index")

    def has_stash(self) -> bool:
        """Return whether the stash ref exists, without reading it. Its reflog remains when the ref is packed."""
        return any(os.path.lexists(self._directory / "git" / name) for name in ("refs/stash", "logs/refs/stash"))

    def get_head_blobs(self, base: str) -> dict[str, Blob | None]:
        """Map each path that differs between the user's HEAD and `base` to its version in that HEAD."""
        if self._head_blob_cache[0] != base:
            head = self._export_objects(base).head
            git = self._repo.git.with_env(GIT_OBJECT_DIRECTORY=self._directory / "objects")
            deltas = {} if head == base else git.diff_trees(head, self._repo.git.get_tree_id(base))
            self._head_blob_cache = (base, {path: delta.old for path, delta in deltas.items()})
        return self._head_blob_cache[1]

    def _export_objects(self, base: str) -> History:
        """Ensure that `objects` has the history, the snapshot and the tree of `base`, and return the history."""
        objects_directory = self._directory / "objects"
        if self._history is None or len(self._packed_commits) > _MAX_BASE_PACK_COUNT:
            self._history = None
            force_remove_path(objects_directory)
            self._history = HistoryCache(self._repo.git).export_history(self._snapshot, self._source, objects_directory)
            self._packed_commits = [self._snapshot.commit]
        if base not in self._packed_commits:
            revisions = [f"{base}^{{tree}}", f"^{self._packed_commits[-1]}^{{tree}}"]
            write_pack(self._repo.git, revisions, objects_directory, is_durable=False)
            self._packed_commits.append(base)
        return self._history
