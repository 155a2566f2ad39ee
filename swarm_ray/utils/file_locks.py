"""Exclusive locks between the processes of one node. The kernel releases a lock when its holders exit."""

import fcntl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from swarm_ray.utils.errors import SwarmError


@contextmanager
def acquire_lock(path: Path, timeout: float = -1, timeout_message: str = "") -> Iterator[None]:
    """Hold the lock at `path` for the duration of the context.

    Raise `SwarmError(timeout_message)` after `timeout` seconds. A negative `timeout` waits indefinitely.
    """
    from filelock import FileLock, Timeout  # A slow import, which read-only commands do not need.

    try:
        lock = FileLock(path, thread_local=False).acquire(timeout)
    except Timeout:
        raise SwarmError(timeout_message) from None
    with lock:
        yield


@asynccontextmanager
async def acquire_lock_async(path: Path) -> AsyncIterator[None]:
    """Hold the lock at `path`, waiting for it without blocking the event loop."""
    from filelock import AsyncFileLock

    async with AsyncFileLock(path, run_in_executor=False):
        yield


@contextmanager
def acquire_inheritable_lock(path: Path, *, blocking: bool = True) -> Iterator[int]:
    """Hold the lock at `path` and yield its descriptor. A child process that inherits it holds the lock too.

    Raises `BlockingIOError` if the lock is held and `blocking` is false.
    """
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield file.fileno()
