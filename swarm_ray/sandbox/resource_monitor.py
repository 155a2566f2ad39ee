"""Enforcing a command's process, memory and CPU quotas by polling."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import psutil

from swarm_ray.schema.plan import Resources

POLL_INTERVAL_SECONDS = 0.1
DEFAULT_MAX_PROCESSES = 1024
_HAS_CHILDREN_FILES = Path("/proc/thread-self/children").exists()


def format_memory_quota_message(quota_bytes: int) -> str:
    return f"The command was stopped: it needed more than its memory quota of {quota_bytes / 2**20:.0f} MiB."


async def enforce_quota(pid: int, quota: Resources) -> str:
    """Throttle the descendants of `pid` to `quota.cpus`. Return the stop reason once they exceed another quota."""
    max_processes = quota.processes or DEFAULT_MAX_PROCESSES
    previous_cpu_seconds = 0.0
    previous_time = time.monotonic()
    throttle_seconds = 0.0
    while True:
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
        pids = list_descendant_pids(pid)
        processes = _list_live_processes(pids) if quota.memory or quota.cpus or len(pids) > max_processes else []
        if len(pids) > max_processes and _sum_metric(processes, _count_command_process) > max_processes:
            return f"The command was stopped: it ran more than its quota of {max_processes} processes."
        if quota.memory and _exceeds_memory_quota(processes, quota.memory):
            return format_memory_quota_message(quota.memory)
        if quota.cpus:
            cpu_seconds = _sum_metric(processes, lambda process: sum(process.cpu_times()[:4]))
            now = time.monotonic()
            required_seconds = max(0.0, cpu_seconds - previous_cpu_seconds) / quota.cpus
            throttle_seconds = max(0.0, throttle_seconds + required_seconds - (now - previous_time))
            previous_cpu_seconds = cpu_seconds
            previous_time = now
            if throttle_seconds > POLL_INTERVAL_SECONDS / 2:
                await _suspend_processes(processes, throttle_seconds)


def _count_command_process(process: psutil.Process) -> int:
    """Return 0 for a zombie or one of the sandbox's own processes, and otherwise 1."""
    return 0 if process.name() == "bwrap" or process.status() == psutil.STATUS_ZOMBIE else 1


def _exceeds_memory_quota(processes: list[psutil.Process], quota_bytes: int) -> bool:
    """Return whether the total PSS exceeds `quota_bytes`. RSS is checked first: it is cheaper, and an upper bound."""

    def get_proportional_size(process: psutil.Process) -> float:
        return float(getattr(process.memory_full_info(), "pss", process.memory_info().rss))

    resident_bytes = _sum_metric(processes, lambda process: process.memory_info().rss)
    return resident_bytes > quota_bytes and _sum_metric(processes, get_proportional_size) > quota_bytes


async def _suspend_processes(processes: list[psutil.Process], seconds: float) -> None:
    try:
        for process in processes:
            with suppress(psutil.Error):
                process.suspend()
        await asyncio.sleep(seconds)
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.resume()


def _sum_metric(processes: list[psutil.Process], get_metric: Callable[[psutil.Process], float]) -> float:
    """Sum `get_metric` over `processes`, skipping those that have exited or cannot be inspected."""
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += get_metric(process)
    return total


def _list_live_processes(pids: list[int]) -> list[psutil.Process]:
    processes = []
    for pid in pids:
        with suppress(psutil.Error):
            processes.append(psutil.Process(pid))
    return processes


def list_descendant_pids(pid: int) -> list[int]:
    poll_index = int(time.monotonic() / POLL_INTERVAL_SECONDS)
    descendants = _list_child_pids(pid, poll_index)
    for descendant in descendants:
        descendants += _list_child_pids(descendant, poll_index)
    return descendants


def _list_child_pids(pid: int, poll_index: int) -> list[int]:
    """Return the children of `pid`. Where the kernel lists them, the cost is independent of other processes."""
    if not _HAS_CHILDREN_FILES:
        return list(_scan_process_tree(poll_index).get(pid, ()))
    child_pids: list[int] = []
    with suppress(OSError):
        for thread_directory in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                child_pids += map(int, (thread_directory / "children").read_bytes().split())
    return child_pids


@lru_cache(maxsize=1)
def _scan_process_tree(poll_index: int) -> dict[int, list[int]]:
    """Map each pid to its children. `poll_index` is only a cache key, so that all commands share a scan per poll."""
    children_by_pid = defaultdict(list)
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            children_by_pid[process.ppid()].append(process.pid)
    return children_by_pid
