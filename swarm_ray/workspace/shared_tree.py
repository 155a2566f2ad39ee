"""The one copy of a large snapshot's files on a node, which checkouts share through overlays or reflinks."""

import fcntl
import itertools
import os
import tempfile
from bisect import bisect_left
from contextlib import suppress
from pathlib import Path

from swarm_ray.policy.byproducts import list_parent_directories
from swarm_ray.utils.file_locks import acquire_lock_async
from swarm_ray.utils.state_paths import HIDDEN_DIRECTORY_NAME
from swarm_ray.workspace.git import Blob, Git
from swarm_ray.workspace.repo import Repo
from swarm_ray.workspace.snapshot import Snapshot
from swarm_ray.workspace.work_tree import WorkTree

MAX_COPIED_TREE_BYTES = 4 * 2**20  # A smaller tree is copied for each checkout.
_BLOCK_BYTES = 4096
_FICLONE = 0x40049409


class TreeListing:
    """The files of `commit`. `disk_bytes` estimates the size of a checkout. The constructor blocks."""

    def __init__(self, git: Git, commit: str) -> None:
        self.blobs: dict[str, Blob] = {}
        self.disk_bytes = 0
        for path, blob, size in git.iter_tree_entries(commit):
            self.blobs[path] = blob
            self.disk_bytes += max(size or 0, _BLOCK_BYTES)
        self.paths = sorted(self.blobs)
        sample_paths = {path.rpartition("/")[0]: path for path in self.paths}.values()
        self.directories = {parent for path in sample_paths for parent in list_parent_directories(path)}

    def list_paths_below(self, directory: str) -> list[str]:
        """Return the files below `directory`, which has no trailing slash. "0" is the character after "/"."""
        return self.paths[bisect_left(self.paths, f"{directory}/") : bisect_left(self.paths, f"{directory}0")]


class SharedTree:
    """A checkout of `commit` that nothing modifies until `close`. Create one with `open_shared_tree`."""

    def __init__(self, directory: Path, commit: str, listing: TreeListing) -> None:
        """Raises `BlockingIOError` if a `WorkTree` has locked `directory`."""
        self.path = directory / "tree"
        self.index_path = directory / "index"
        self.commit = commit
        self.listing = listing
        self._lock_file = (directory / "lock").open("a")
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock_file.close()
            raise

    def close(self) -> None:
        self._lock_file.close()


async def open_shared_tree(repo: Repo, parent_directory: Path, snapshot: Snapshot, listing: TreeListing) -> SharedTree:
    """Return a tree of `snapshot`: one that another process is using, or an unused one, after resetting it."""
    directories = (parent_directory / HIDDEN_DIRECTORY_NAME / f"shared-{index}" for index in itertools.count())
    async with acquire_lock_async(parent_directory / "shared.lock"):
        while True:
            directory = next(directories)
            directory.mkdir(parents=True, exist_ok=True)
            with suppress(BlockingIOError):
                await _reset_unused_tree(WorkTree(repo, directory, snapshot, None), snapshot.commit)
            with suppress(BlockingIOError, FileNotFoundError):
                if (directory / "commit").read_text() == snapshot.commit:
                    return SharedTree(directory, snapshot.commit, listing)


async def _reset_unused_tree(work_tree: WorkTree, commit: str) -> None:
    commit_record = work_tree.path.with_name("commit")
    try:
        commit_record.unlink(missing_ok=True)
        await work_tree.begin_attempt(commit, allows_commands=False)
        commit_record.write_text(commit)
    finally:
        work_tree.release_lock()


def can_create_reflinks(directory: Path) -> bool:
    """Return whether files in `directory` can share their blocks until one of them is written."""
    with tempfile.TemporaryFile(dir=directory) as source, tempfile.TemporaryFile(dir=directory) as target:
        os.write(source.fileno(), b"\0")
        try:
            fcntl.ioctl(target, _FICLONE, source.fileno())
        except OSError:
            return False
        return True
