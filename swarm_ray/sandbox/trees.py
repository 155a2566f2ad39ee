"""Preparing a tree for a command: temporary paths, git directories and stale bytecode."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from swarm_ray.policy.byproducts import DEPENDENCY_DIRECTORIES
from swarm_ray.utils.file_removal import force_remove_path
from swarm_ray.utils.overlay_mount import get_written_directory

TEMPORARY_MARKER_NAME = ".swarm-lent"
"""Marks a directory that was added to a tree for one command, so that one left by a crash is recognised."""

_reference_counts: Counter[Path] = Counter()
_reference_lock = threading.Lock()


def is_path_available(tree: Path, relative_path: Path) -> bool:
    """Return whether a temporary path at `relative_path` would neither shadow files nor follow a symlink.

    `relative_path` is relative to `tree`.
    """
    path = tree / relative_path
    if path.parent.resolve() != path.parent:
        return False
    with _reference_lock:
        if path in _reference_counts or not os.path.lexists(path):
            return True
        return path.is_dir(follow_symlinks=False) and (
            (path / TEMPORARY_MARKER_NAME).exists() or not any(path.iterdir())
        )


@contextmanager
def create_temporary_path(path: Path, create_path: Callable[[Path], object]) -> Iterator[None]:
    """Create `path` with `create_path`, and delete it when the last concurrent command that uses it has finished."""
    missing_parents = [parent for parent in path.parents if not parent.exists()]
    try:
        with _reference_lock:
            _reference_counts[path] += 1
            if _reference_counts[path] == 1:
                remove_path(path)
                path.parent.mkdir(parents=True, exist_ok=True)
                create_path(path)
        yield
    finally:
        with _reference_lock:
            _reference_counts[path] -= 1
            if not _reference_counts[path]:
                del _reference_counts[path]
                remove_path(path)
                with suppress(OSError):
                    for parent in missing_parents:
                        parent.rmdir()


def list_temporary_paths(tree: Path) -> list[Path]:
    """Return the paths in `tree` that `create_temporary_path` currently provides."""
    with _reference_lock:
        return [path for path in _reference_counts if path.is_relative_to(tree)]


def remove_path(path: Path) -> None:
    """Delete `path` recursively, ignoring errors.

    Do nothing if a parent is a symlink, because a command could have set its target to any path.
    """
    if path.parent.resolve() == path.parent:
        force_remove_path(path, ignore_errors=True)


def find_git_directories(tree: Path) -> tuple[Path, Path] | None:
    """Return the private git directory of `tree` and its read-only object store, if it has them.

    They are found by their fixed location next to `tree`. A command can write `.git` and `alternates`, so following
    either would let it expose any host directory to the next command.
    """
    directories = tree.with_name("git"), tree.with_name("objects")
    is_current = os.path.lexists(tree / ".git")  # Otherwise they are left from an earlier use of the checkout.
    return directories if is_current and all(path.is_dir(follow_symlinks=False) for path in directories) else None


def remove_bytecode(tree: Path) -> None:
    """Delete every `__pycache__` that was written in `tree`, except in dependency directories.

    Python reuses bytecode if the source has the same size and mtime in seconds, as it may after a quick edit.
    """
    written_directory = get_written_directory(tree)
    for path in _iter_bytecode_directories(written_directory):
        remove_path(tree / path.relative_to(written_directory))


def _iter_bytecode_directories(directory: str | Path) -> Iterator[Path]:
    with suppress(OSError), os.scandir(directory) as children:
        for child in children:
            if child.name == "__pycache__":
                yield Path(child)
            elif child.is_dir(follow_symlinks=False) and child.name not in DEPENDENCY_DIRECTORIES:
                yield from _iter_bytecode_directories(child.path)
