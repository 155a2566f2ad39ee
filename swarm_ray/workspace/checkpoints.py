"""Checkpoints: commits of a tree's uncommitted files, written without an index and without modifying the tree."""

import hashlib
import os
import stat
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from swarm_ray.policy.byproducts import list_parent_directories
from swarm_ray.workspace import loose_objects
from swarm_ray.workspace.git import EXECUTABLE_MODE, REGULAR_MODE, SYMLINK_MODE, Blob, Delta, Git
from swarm_ray.workspace.merge import commit_edits
from swarm_ray.workspace.stashed_files import merge_stashed_version
from swarm_ray.workspace.tree_cleanup import TIMESTAMP_RESOLUTION_NS

_MAX_LOOSE_EDIT_COUNT = 8  # Each loose object needs an fsync, and each packed directory a subprocess.

type SecretPredicate = Callable[[str, bytes], bool]


class CheckpointWriter:
    """Commits the files under `root` as children of `base`. `initial_commit` counts as the first checkpoint."""

    def __init__(self, git: Git, root: Path, base: str, initial_commit: str) -> None:
        self.base = base
        self.last_commit = initial_commit
        self._git = git
        self._root = root
        self.last_deltas = git.diff_trees(base, initial_commit)  # From `base` to `last_commit`.
        self.reverted_paths: tuple[str, ...] = ()  # On disk, these differ from `base` and equal the user's HEAD.
        self._blob_cache: dict[str, tuple[tuple[int, int], Blob]] = {}  # The inode and ctime of each stored file.
        self._had_stash = False
        self._stashed_blobs: dict[str, Delta] = {}  # From the version that a stash left on disk to the stashed one.

    def write_checkpoint(
        self,
        base_blobs: Mapping[str, Blob | None],
        has_secret: SecretPredicate,
        head_blobs: Mapping[str, Blob | None],
        *,
        has_stash: bool,
    ) -> str | None:
        """Return a new checkpoint, or None if it would equal the last one.

        `base_blobs` maps each path that may have changed to its version in `base`. A file for which `has_secret` is
        true keeps its version from the last checkpoint. With `has_stash`, the same applies to a file that equals its
        version in `base` or in the user's HEAD. `head_blobs` maps each path that differs between those two commits to
        its version in the user's HEAD. A stashed file that is edited again gets both changes.
        """
        if has_stash:
            base_blobs = {path: delta.old for path, delta in self.last_deltas.items()} | dict(base_blobs)
        if has_stash and not self._had_stash:
            self._stashed_blobs = {
                path: Delta(head_blobs.get(path, delta.old), delta.new) for path, delta in self.last_deltas.items()
            }
        elif not has_stash:
            self._stashed_blobs = {}
        self._had_stash = has_stash
        reverted_paths = []
        edits: dict[str, Blob | None] = {}
        last_edits = {path: delta.new for path, delta in self.last_deltas.items()}
        new_contents: dict[str, bytes] = {}
        blob_cache = {}
        cache_cutoff_ns = time.time_ns() - TIMESTAMP_RESOLUTION_NS
        for path, base_blob in base_blobs.items():
            previous_blob = last_edits.get(path, base_blob)
            blob = None
            try:
                if file_stat := get_file_stat(self._root, path):
                    version = (file_stat.st_ino, file_stat.st_ctime_ns)
                    cached_version, blob = self._blob_cache.get(path, (None, None))
                    if blob is None or cached_version != version:
                        blob, content = read_blob(self._root / path, file_stat)
                        if blob not in (base_blob, previous_blob):
                            if has_secret(path, content):
                                blob = previous_blob
                            else:
                                new_contents[path] = content
                    if blob and file_stat.st_ctime_ns < cache_cutoff_ns:
                        blob_cache[path] = (version, blob)
            except OSError:  # The file is unreadable, or a background command has just replaced it.
                blob = previous_blob
            is_reverted = path in head_blobs and blob == head_blobs[path]
            if is_reverted:
                reverted_paths.append(path)
            if has_stash and (is_reverted or blob == base_blob):
                if blob != previous_blob:
                    self._stashed_blobs[path] = Delta(blob, previous_blob)
                blob = previous_blob
            elif (stashed := self._stashed_blobs.get(path)) and blob == stashed.new:  # It is on disk.
                del self._stashed_blobs[path]
            elif stashed and stashed.old and stashed.new and blob and path in new_contents:
                blob = merge_stashed_version(self._git, stashed.old, stashed.new, blob, new_contents.pop(path))
                blob_cache.pop(path, None)
            if blob != base_blob:
                edits[path] = blob
        self.reverted_paths = tuple(sorted(reverted_paths))
        is_changed = edits != last_edits
        if is_changed:
            self.last_commit = self._commit_edits(edits, new_contents) if edits else self.base
        self.last_deltas = {path: Delta(base_blobs[path], edits[path]) for path in sorted(edits, key=os.fsencode)}
        self._blob_cache = blob_cache
        return self.last_commit if is_changed else None

    def _commit_edits(self, edits: Mapping[str, Blob | None], new_contents: Mapping[str, bytes]) -> str:
        """Return a child of `base` with `edits`. `new_contents` has the content of each blob that is not stored yet."""
        git = self._git
        if len(edits) > _MAX_LOOSE_EDIT_COUNT:
            return commit_edits(git, [self.base], edits, "Checkpoint", new_contents)
        for path in new_contents.keys() & edits.keys():
            loose_objects.write_blob(git, new_contents[path])
        tree_id = loose_objects.write_tree(git, git.get_tree_id(self.base), edits)
        return loose_objects.write_commit(git, tree_id, "Checkpoint", [self.base])

    def is_up_to_date(self, base: str, changed_paths: Collection[str]) -> bool:
        """Return whether `last_commit` equals `base` with `changed_paths` as they are on disk."""
        if base != self.base or self.last_deltas.keys() != set(changed_paths):
            return False
        for path, delta in self.last_deltas.items():
            file_stat = get_file_stat(self._root, path)
            if delta.new != (file_stat and read_blob(self._root / path, file_stat)[0]):
                return False
        return True


def get_file_stat(root: Path, path: str) -> os.stat_result | None:
    """Return the `lstat` of `path`, or None unless it is a regular file or a symlink with no symlink as a parent."""
    try:  # This runs for every changed file of each checkout, and costs five times more with `pathlib`.
        file_stat = os.lstat(f"{root}/{path}")
    except FileNotFoundError, NotADirectoryError:
        return None
    is_file = stat.S_ISREG(file_stat.st_mode) or stat.S_ISLNK(file_stat.st_mode)
    has_symlink_parent = any(os.path.islink(f"{root}/{parent}") for parent in list_parent_directories(path))  # noqa: PTH114
    return file_stat if is_file and not has_symlink_parent else None


def read_blob(file: Path, file_stat: os.stat_result) -> tuple[Blob, bytes]:
    """Return the blob and the content that git would store for `file`, without storing them."""
    if stat.S_ISLNK(file_stat.st_mode):
        mode = SYMLINK_MODE
        content = os.fsencode(os.readlink(file))  # noqa: PTH115
    else:
        mode = EXECUTABLE_MODE if file_stat.st_mode & stat.S_IXUSR else REGULAR_MODE
        with os.fdopen(os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as stream:
            content = stream.read() or b""
    digest = hashlib.sha1(b"blob %d\0" % len(content), usedforsecurity=False)
    digest.update(content)
    return Blob(mode, digest.hexdigest()), content
