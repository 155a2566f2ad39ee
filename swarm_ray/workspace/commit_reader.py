"""`BaseTree` implementations, which give the write policy lazy access to the tree that an attempt started from."""

import os
from functools import cached_property, lru_cache
from pathlib import Path

from swarm_ray.policy.base_tree import BaseTree
from swarm_ray.workspace.git import SYMLINK_MODE, Git, create_isolated_git

_BASE_RECORD_NAME = "base"
_MAX_CACHED_READERS = 4  # Each has the listing of a whole tree.


class CommitReader:
    """A `BaseTree` backed by a commit."""

    def __init__(self, git: Git, commit: str) -> None:
        self._git = git
        self.commit = commit
        self._content_cache: dict[str, bytes | None] = {}

    @cached_property
    def files(self) -> list[str]:
        return [record.partition("\t")[2] for record in self._tree_records]

    @cached_property
    def links(self) -> dict[str, str]:
        symlinks = [record.split("\t", 1) for record in self._tree_records if record.startswith(SYMLINK_MODE)]
        targets = self._git.read_blobs([header.split()[2] for header, _ in symlinks])
        return {path: os.fsdecode(target) for (_, path), target in zip(symlinks, targets, strict=True)}

    @cached_property
    def _tree_records(self) -> list[str]:
        return self._git.run_for_records("ls-tree", "-r", "-z", self.commit)

    @cached_property
    def _path_set(self) -> set[str]:
        return set(self.files)

    def has_blob(self, blob_id: str) -> bool:
        """Return whether any file in the commit has the content `blob_id`."""
        return any(f" {blob_id}\t" in record for record in self._tree_records)

    def read_file(self, path: str) -> bytes | None:
        if path not in self._path_set:
            return None
        if self._content_cache.get(path) is None:
            self._content_cache[path] = self._git.read_file(self.commit, path)
        return self._content_cache[path]


class DirectoryReader:
    """A `BaseTree` backed by a directory that is not a checkout."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @cached_property
    def files(self) -> list[str]:
        return [str(path.relative_to(self._root)) for path in self._root.rglob("*") if path.is_file()]

    @cached_property
    def links(self) -> dict[str, str]:
        symlinks = (path for path in self._root.rglob("*") if path.is_symlink())
        return {str(path.relative_to(self._root)): str(path.readlink()) for path in symlinks}

    def read_file(self, path: str) -> bytes | None:
        file = self._root / path
        return file.read_bytes() if file.is_file() else None


@lru_cache(maxsize=_MAX_CACHED_READERS)
def get_commit_reader(store: Path, commit: str) -> CommitReader:
    """Return the process's shared reader of `commit`, so that file tools, checkpoints and commits list it once."""
    return CommitReader(create_isolated_git(store).with_env(GIT_DIR=store), commit)


def write_base_record(checkout_directory: Path, store: Path, commit: str) -> None:
    """Record the base `commit` of a checkout for `create_base_reader`, in a file that commands cannot access."""
    (checkout_directory / _BASE_RECORD_NAME).write_bytes(os.fsencode(f"{commit} {store}"))


def create_base_reader(root: Path) -> BaseTree:
    """Return the base tree of the checkout at `root`, so that a file tool can refuse a write early.

    The result is advisory: `Checkout.commit_changes` makes the final decision, from the store.
    """
    record = root.parent / _BASE_RECORD_NAME
    if record.is_file() and (root.parent / "index").is_file():
        commit, _, store = os.fsdecode(record.read_bytes()).partition(" ")
        return get_commit_reader(Path(store), commit)
    return DirectoryReader(root)
