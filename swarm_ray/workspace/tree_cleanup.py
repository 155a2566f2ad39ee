"""Finds and removes untracked files in a checkout.

Git is insufficient, because it skips nested .git directories and FIFOs.
"""

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# The coarsest timestamp resolution of a file system. A directory changed more recently could change again unnoticed.
TIMESTAMP_RESOLUTION_NS = 2 * 10**9


class _DirectoryListing(NamedTuple):
    """The cached scan of a directory that had no untracked files."""

    ctime_ns: int
    subdirectories: list[str]
    has_files: bool


class TreeCleaner:
    """Scans the tree at `root` for paths outside `tracked_paths`, skipping clean directories that are unchanged.

    If `root` is an overlay, only its `upper_directory` is scanned.
    """

    def __init__(self, root: Path, upper_directory: Path | None = None) -> None:
        self.root = root
        self._scanned_root = upper_directory or root
        self.tracked_paths: set[str] = set()
        self._clean_directories: dict[str, _DirectoryListing] = {}

    def set_tracked_paths(self, paths: list[str]) -> None:
        self.tracked_paths = {*paths, ".git"}
        self._clean_directories.clear()

    def untrack_path(self, path: str) -> None:
        self.tracked_paths.discard(path)
        self._clean_directories.pop(path[: path.rfind("/") + 1], None)

    def scan_untracked_files(self) -> list[str]:
        """Return the untracked files and symlinks. As a side effect, remove empty directories and special files."""
        untracked_paths: list[str] = []
        cache_cutoff_ns = time.time_ns() - TIMESTAMP_RESOLUTION_NS
        directories = [""]
        fileless_directories = []
        for directory in directories:
            absolute_path = f"{self._scanned_root}/{directory}"
            directory_stat = os.lstat(absolute_path)
            cached_ctime_ns, subdirectories, has_files = self._clean_directories.get(directory, (None, [], False))
            if cached_ctime_ns != directory_stat.st_ctime_ns:
                if directory_stat.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                    (self.root / directory).chmod(0o755)
                files, subdirectories, special_files = _scan_directory(absolute_path, directory)
                for path in special_files:
                    (self.root / path).unlink(missing_ok=True)  # An overlay's whiteout is already absent from `root`.
                has_files = bool(files)
                untracked = [path for path in files if path not in self.tracked_paths]
                untracked_paths += untracked
                if not untracked and directory_stat.st_ctime_ns < cache_cutoff_ns:
                    self._clean_directories[directory] = _DirectoryListing(
                        directory_stat.st_ctime_ns, subdirectories, has_files
                    )
            directories += subdirectories
            if directory and not has_files:
                fileless_directories.append(f"{self.root}/{directory}")
        for absolute_path in reversed(fileless_directories):
            with suppress(OSError):
                os.rmdir(absolute_path)  # noqa: PTH106
        return untracked_paths

    def list_untracked_files(self, should_skip_directory: Callable[[str], bool]) -> list[str]:
        """Return the untracked files and symlinks without modifying the tree, in which commands may be running."""
        untracked_paths: list[str] = []
        directories = [""]
        for directory in directories:
            with suppress(OSError):
                listing = self._clean_directories.get(directory)
                if listing and listing.ctime_ns == os.lstat(f"{self._scanned_root}/{directory}").st_ctime_ns:
                    subdirectories = listing.subdirectories
                else:
                    untracked, subdirectories = self._list_directory(directory)
                    untracked_paths += untracked
                directories += (path for path in subdirectories if not should_skip_directory(path))
        return untracked_paths

    def _list_directory(self, directory: str) -> tuple[list[str], list[str]]:
        """Return the untracked files and the subdirectories of `directory`, and cache the listing if it is clean."""
        cache_cutoff_ns = time.time_ns() - TIMESTAMP_RESOLUTION_NS
        ctime_ns = os.lstat(f"{self._scanned_root}/{directory}").st_ctime_ns
        files, subdirectories, special_files = _scan_directory(f"{self._scanned_root}/{directory}", directory)
        untracked_paths = [path for path in files if path not in self.tracked_paths]
        if not untracked_paths and not special_files and ctime_ns < cache_cutoff_ns:
            self._clean_directories[directory] = _DirectoryListing(ctime_ns, subdirectories, bool(files))
        return untracked_paths, subdirectories

    def remove_untracked_files(self) -> None:
        while untracked_paths := self.scan_untracked_files():
            for path in untracked_paths:
                (self.root / path).unlink()


def _scan_directory(absolute_path: str, directory: str) -> tuple[list[str], list[str], list[str]]:
    """Return the files, the subdirectories and the special files of `directory`."""
    files = []
    subdirectories = []
    special_files = []
    with os.scandir(absolute_path) as children:
        for child in children:
            if child.is_file(follow_symlinks=False) or child.is_symlink():
                files.append(directory + child.name)
            elif child.is_dir(follow_symlinks=False):
                subdirectories.append(f"{directory}{child.name}/")
            else:
                special_files.append(directory + child.name)
    return files, subdirectories, special_files
