"""The scheduler state of a process on this machine."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil


def count_runnable_threads(pid: int) -> int:
    """Return how many threads of `pid` run or wait for a core: 0 if it has exited, and at most 1 except on Linux."""
    runnable_count = 0
    with suppress(OSError, psutil.Error):
        if sys.platform != "linux":
            return 1 if psutil.Process(pid).status() == psutil.STATUS_RUNNING else 0
        for thread_directory in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                if (thread_directory / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R"):
                    runnable_count += 1
    return runnable_count
