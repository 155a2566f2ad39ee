"""Checkouts that store only their differences from a `SharedTree`."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, override

from swarm_ray.utils.file_removal import force_remove_path
from swarm_ray.utils.overlay_mount import OverlayMount
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace.checkouts import Checkout
from swarm_ray.workspace.checkpoints import get_file_stat, read_blob
from swarm_ray.workspace.git import Blob, Delta
from swarm_ray.workspace.history import HistorySource
from swarm_ray.workspace.repo import Repo
from swarm_ray.workspace.shared_tree import SharedTree
from swarm_ray.workspace.snapshot import Snapshot
from swarm_ray.workspace.tree_cleanup import TIMESTAMP_RESOLUTION_NS, TreeCleaner


class _CleanFile(NamedTuple):
    """A file as the checkout wrote it. Until `is_verified`, a change could have left its `ctime_ns` the same."""

    blob: Blob | None
    ctime_ns: int
    is_verified: bool = False


class ReflinkCheckout(Checkout):
    """A checkout whose files start as copy-on-write clones of those in `shared_tree`."""

    def __init__(
        self, repo: Repo, directory: Path, snapshot: Snapshot, source: HistorySource | None, shared_tree: SharedTree
    ) -> None:
        super().__init__(repo, directory, snapshot, source)
        self._shared_tree = shared_tree

    @override
    def _reset_tree_fully(self, commit: str) -> None:
        for name in ("tree", "index", "index.lock"):
            force_remove_path(self._directory / name)
        self._shared_tree.path.copy(self.path, follow_symlinks=False, preserve_metadata=True)
        self._shared_tree.index_path.copy(self._directory / "index")
        self._git.run("update-index", "-q", "--refresh")
        super()._reset_tree_fully(commit)


class OverlayCheckout(Checkout):
    """A checkout that is an overlay on `shared_tree`. It finds changes by scanning only the upper directory."""

    def __init__(
        self, repo: Repo, directory: Path, snapshot: Snapshot, source: HistorySource | None, shared_tree: SharedTree
    ) -> None:
        super().__init__(repo, directory, snapshot, source)
        self._shared_tree = shared_tree
        self._mount = OverlayMount(directory)
        self.path = self._mount.path
        self._cleaner = TreeCleaner(self.path, self._mount.upper_directory)
        self._staged_blobs: dict[str, Blob | None] = {}  # The index entries that have been set since the mount.
        self._clean_files: dict[str, _CleanFile] = {}
        self._is_private_copy = False

    @override
    async def reset_to_private_copy(self, *, is_for_checks: bool) -> bool:
        if self._is_private_copy or not self.commit:
            return False
        self._is_tree_clean = False
        for child in list(self.path.iterdir()):  # The reset writes the missing files to the upper directory.
            await wrap_in_thread(force_remove_path)(child)
        await self.reset_to_commit(self.commit, is_for_checks=is_for_checks)
        self._is_private_copy = True
        return True

    @override
    def hide_tree(self) -> None:
        self._mount.close()
        super().hide_tree()

    @override
    def _remove_tree(self) -> None:
        self._mount.close()

    @override
    def _reset_tree_fully(self, commit: str) -> None:
        self._mount.mount_directory(self._shared_tree.path)
        self._prepare_directory()
        force_remove_path(self._directory / "index")
        # Git replaces an index by renaming a new file over it, and commands receive a copy.
        (self._directory / "index").hardlink_to(self._shared_tree.index_path)
        self._cleaner.set_tracked_paths(self._shared_tree.listing.paths)
        self._is_private_copy = False
        self._staged_blobs.clear()
        self._clean_files.clear()
        self._backdated_ctimes.clear()
        self._reset_tree_incrementally(self._shared_tree.commit, commit)

    @override
    def _update_tracked_paths(self, deltas: dict[str, Delta]) -> None:
        super()._update_tracked_paths(deltas)
        self._staged_blobs |= {path: delta.new for path, delta in deltas.items()}

    @override
    def _restore_paths_from_index(self, paths: list[str]) -> None:
        for path in paths:
            if get_file_stat(self.path, path):  # Git would skip a modified file whose size and times match the index.
                (self.path / path).unlink()
        super()._restore_paths_from_index(paths)

    @override
    def _record_written_files(self, paths: list[str]) -> None:
        super()._record_written_files(paths)
        for path in paths:
            if file_stat := get_file_stat(self.path, path):
                self._clean_files[path] = _CleanFile(self._get_staged_blob(path), file_stat.st_ctime_ns)

    @override
    def _list_dirty_files(self, paths: Collection[str] | None = None) -> dict[str, Delta]:
        dirty_files = {}
        for path in sorted({*self._staged_blobs, *self._iter_shadowed_paths("")} if paths is None else paths):
            if not (blob := self._get_staged_blob(path)):
                continue
            try:
                if not (file_stat := get_file_stat(self.path, path)):
                    dirty_files[path] = Delta(blob, None)
                elif not self._is_clean_file(path, blob, file_stat):
                    dirty_files[path] = Delta(blob, blob)
            except OSError:  # The file is unreadable, or a background command has just replaced it.
                dirty_files[path] = Delta(blob, blob)
        return dirty_files

    def _get_staged_blob(self, path: str) -> Blob | None:
        return self._staged_blobs.get(path, self._shared_tree.listing.blobs.get(path))

    def _is_clean_file(self, path: str, blob: Blob, file_stat: os.stat_result) -> bool:
        clean_file = self._clean_files.get(path)
        if clean_file is None or (clean_file.blob, clean_file.ctime_ns) != (blob, file_stat.st_ctime_ns):
            return False
        if not clean_file.is_verified:
            is_old = file_stat.st_ctime_ns < time.time_ns() - TIMESTAMP_RESOLUTION_NS
            if read_blob(self.path / path, file_stat)[0] != blob:
                return False
            self._clean_files[path] = clean_file._replace(is_verified=is_old)
        return True

    def _iter_shadowed_paths(self, directory: str) -> Iterator[str]:
        """Yield the shared files below `directory`, which is empty or ends in "/", that the upper directory hides."""
        listing = self._shared_tree.listing
        with suppress(OSError), os.scandir(self._mount.upper_directory / directory) as children:
            for child in children:
                path = directory + child.name
                if path in listing.blobs:
                    yield path
                elif path in listing.directories:
                    if child.is_dir(follow_symlinks=False) and "user.overlay.opaque" not in os.listxattr(child):
                        yield from self._iter_shadowed_paths(f"{path}/")
                    else:
                        yield from listing.list_paths_below(path)
