"""Measuring a command's CPU demand, and a timeout that excludes the time for which it waits for a core.

A thread is runnable whether it runs or waits for a core, so the number of runnable threads is the demand on any
machine, however loaded. The difference between that demand and the CPU time received is the wait.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from math import inf
from pathlib import Path

import psutil

from swarm_ray.sandbox.resource_monitor import list_descendant_pids
from swarm_ray.schema.cpu_usage import CpuUsage
from swarm_ray.utils.process_state import count_runnable_threads

MIN_SAMPLE_INTERVAL_SECONDS = 0.1
MAX_SAMPLE_INTERVAL_SECONDS = 0.5
LATE_SAMPLE_FACTOR = 3
RECENT_WINDOW_SECONDS = 3
MAX_SLOWDOWN = 20  # A command is stopped after this multiple of its timeout, however little CPU it received.


@cache
def get_cpu_count() -> float:
    """Return the number of cores that this process may use, under its affinity and its cgroup's quota."""
    cpu_count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text("ascii").split())
        return min(cpu_count, quota / period)
    return cpu_count


class CpuMeter:
    """Accumulates samples of one command into `usage`."""

    def __init__(self, cpu_count: float) -> None:
        self.usage = CpuUsage()
        self.elapsed_seconds = 0.0
        self._cpu_count = max(cpu_count, 1)
        self._cpu_seconds = 0.0
        self._wait_seconds = 0.0

    def add_sample(self, interval_seconds: float, runnable_count: int, cpu_seconds: float) -> None:
        """Add a sample taken `interval_seconds` after the previous one. `cpu_seconds` is the total since the start."""
        cpu_delta = max(cpu_seconds - self._cpu_seconds, 0)
        self._cpu_seconds += cpu_delta
        self.elapsed_seconds += interval_seconds
        demand = min(runnable_count, self._cpu_count)
        self._wait_seconds += interval_seconds * min(demand, 1) - cpu_delta / max(demand, 1)
        self._wait_seconds = max(self._wait_seconds, -MAX_SAMPLE_INTERVAL_SECONDS)
        seconds = max(self.elapsed_seconds - max(self._wait_seconds, 0), self.elapsed_seconds / MAX_SLOWDOWN)
        weight = min(interval_seconds / min(self.elapsed_seconds, RECENT_WINDOW_SECONDS), 1)
        recent_cores = (1 - weight) * self.usage.recent_cores + weight * max(demand, cpu_delta / interval_seconds)
        self.usage = CpuUsage(self._cpu_seconds / seconds, recent_cores, seconds)


async def enforce_timeout(pid: int, timeout: float | None, on_usage: Callable[[CpuUsage], None] | None) -> str:
    """Return the stop reason once the process tree of `pid` has had `timeout` seconds, not counting waits for a core.

    `on_usage` receives the usage after each sample.
    """
    meter = CpuMeter(get_cpu_count())
    sample_time = time.monotonic()
    while (remaining_seconds := (inf if timeout is None else timeout) - meter.usage.seconds) > 0:
        interval_seconds = min(meter.elapsed_seconds / 10, MAX_SAMPLE_INTERVAL_SECONDS, remaining_seconds)
        interval_seconds = max(interval_seconds, MIN_SAMPLE_INTERVAL_SECONDS)
        await asyncio.sleep(interval_seconds)
        previous_time, sample_time = sample_time, time.monotonic()
        runnable_count = 0
        cpu_seconds = 0.0
        for process_id in (pid, *list_descendant_pids(pid)):
            with suppress(psutil.Error):
                cpu_seconds += sum(psutil.Process(process_id).cpu_times()[:4])
                runnable_count += count_runnable_threads(process_id)
        if sample_time - previous_time > LATE_SAMPLE_FACTOR * interval_seconds:
            # A late sample means that this process was CPU-starved, so assume that the command was runnable.
            runnable_count = max(runnable_count, 1)
        meter.add_sample(sample_time - previous_time, runnable_count, cpu_seconds)
        if on_usage:
            on_usage(meter.usage)
    return f"The command was stopped at its time limit of {timeout:g} s."
