"""A worker's side of CPU admission: it waits for the blackboard before each check, and reports what the check uses."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from itertools import count

from swarm_ray.blackboard.client import BlackboardClient
from swarm_ray.core.cpu_admission import is_negligible
from swarm_ray.sandbox.cpu_monitor import get_cpu_count
from swarm_ray.schema.cpu_usage import CpuUsage
from swarm_ray.utils.hashing import compute_digest

SAMPLES_PER_REPORT = 3
IS_BACKGROUND_CHECK = ContextVar("is_background_check", default=False)


class CheckAdmissionClient:
    """A worker with no other check starts a command at once, unless that command has needed a core before.

    A trivial check in a chain of tasks therefore sends no request.
    """

    def __init__(self, blackboard: BlackboardClient) -> None:
        self._blackboard = blackboard
        self._request_ids = count()
        self._active_count = 0
        self._cpu_bound_keys: set[str] = set()

    @asynccontextmanager
    async def admit_check(self, command: str) -> AsyncIterator[Callable[[CpuUsage], None]]:
        """Wait until this node has capacity for `command`. Yield the callback for the samples of its usage."""
        blackboard = self._blackboard
        request_id = next(self._request_ids)
        key = compute_digest(command)
        is_background = IS_BACKGROUND_CHECK.get()
        is_registered = bool(is_background or self._active_count or key in self._cpu_bound_keys)
        latest_usage = CpuUsage()
        final_usage = None
        sample_numbers = count(1)

        def report_usage(usage: CpuUsage) -> None:
            nonlocal is_registered, latest_usage
            latest_usage = usage
            if not is_registered:
                is_registered = True
                blackboard.call_nowait(blackboard.checks.register_running_check, request_id, key, get_cpu_count())
            if next(sample_numbers) % SAMPLES_PER_REPORT == 0:
                blackboard.call_nowait(blackboard.checks.report_cpu_usage, request_id, usage)

        self._active_count += 1
        try:
            if is_registered:
                await blackboard.checks.wait_for_cpu(request_id, key, get_cpu_count(), is_background)
            yield report_usage
            final_usage = latest_usage
            if not is_negligible(final_usage):
                self._cpu_bound_keys.add(key)
        finally:
            self._active_count -= 1
            if is_registered:
                blackboard.call_nowait(blackboard.checks.release_cpu, request_id, final_usage)
