"""Keeps a workspace's checkouts and setup layers in the user's cache directory.

They hold copies of source files, and tools such as flake8 and gofmt search every directory of a workspace.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from swarm_ray.store.directories import StateDirectory
from swarm_ray.store.provenance import read_ownership_token
from swarm_ray.utils.atomic_files import write_file_atomically
from swarm_ray.utils.file_locks import acquire_inheritable_lock
from swarm_ray.utils.file_removal import force_remove_path
from swarm_ray.utils.hashing import compute_digest
from swarm_ray.utils.state_paths import get_workspace_cache_root

_OWNER_FILENAME = "owner"  # Holds the path of the state directory.


@contextmanager
def open_workspace_cache(state_directory: StateDirectory, environ: Mapping[str, str]) -> Iterator[None]:
    """Set the `cache_directory` of the locked `state_directory`. No other process removes it during the block.

    It is `.swarm` itself if the user's cache is unwritable, or on another file system, where each checkout would need a
    copy of the git objects instead of hard links.
    """
    root = get_workspace_cache_root(environ)
    owner = state_directory.path.absolute()
    directory = root / _get_cache_name(owner)
    with ExitStack() as stack:
        is_usable = False
        with suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if root.stat().st_dev == owner.stat().st_dev and not root.is_relative_to(owner.parent):
                directory.mkdir(mode=0o700, exist_ok=True)
                stack.enter_context(acquire_inheritable_lock(directory / "lock"))
                _write_path(directory / _OWNER_FILENAME, owner)
                _move_local_directories(owner, directory)
                _write_path(state_directory.cache_record_path, directory)
                is_usable = True
                _remove_orphaned_caches(root)
        if not is_usable:
            state_directory.cache_record_path.unlink(missing_ok=True)
        yield


def _get_cache_name(owner: Path) -> str:
    """Return a name that changes if the state directory `owner` is moved, deleted or created again."""
    return compute_digest(str(owner), read_ownership_token(owner))


def _write_path(record_path: Path, path: Path) -> None:
    if not (record_path.is_file() and record_path.read_bytes() == bytes(path)):
        write_file_atomically(record_path, bytes(path))


def _move_local_directories(owner: Path, directory: Path) -> None:
    """Move the checkouts and layers that are in the state directory `owner` to the cache `directory`."""
    for name in ("slots", "sandbox"):
        if (owner / name).is_dir():
            force_remove_path(directory / name)
            (owner / name).rename(directory / name)


def _remove_orphaned_caches(root: Path) -> None:
    """Remove the unlocked caches in `root` whose state directory no longer exists."""
    for directory in root.iterdir():
        with suppress(OSError):
            if _get_cache_name(Path(os.fsdecode((directory / _OWNER_FILENAME).read_bytes()))) != directory.name:
                with acquire_inheritable_lock(directory / "lock", blocking=False):
                    force_remove_path(directory, ignore_errors=True)
