"""One worker process serves every open run, each with its own session and `WorkerContext`."""

import asyncio
from collections.abc import Collection
from functools import partial
from itertools import chain

from loguru import logger

from swarm_ray.blackboard.messages import DashboardReporter, DisconnectedError, Transport, WorkerIdentity
from swarm_ray.blackboard.metrics import MetricsSnapshot
from swarm_ray.roles.worker import JOIN_RETRY_DELAY_SECONDS, run_worker

RESTART_DELAY_SECONDS = 1


async def serve_runs(identity: WorkerIdentity, registry: Transport, display: DashboardReporter) -> None:
    """Keep one worker running for each run that is open in the `RunRegistry`, until cancelled."""
    worker_tasks: dict[str, asyncio.Task[None]] = {}
    titles_by_reporter: dict[_RunReporter, Collection[str]] = {}
    async with asyncio.TaskGroup() as group:
        while True:
            try:
                launch_ids = await registry("wait_for_launch_ids", set(worker_tasks))
            except DisconnectedError:
                await asyncio.sleep(JOIN_RETRY_DELAY_SECONDS)
                continue
            for launch_id in worker_tasks.keys() - launch_ids:
                worker_tasks.pop(launch_id).cancel()
            for launch_id in launch_ids - worker_tasks.keys():
                transport = partial(registry, "call_service", launch_id)
                worker_tasks[launch_id] = group.create_task(
                    _supervise_worker(identity, transport, _RunReporter(display, titles_by_reporter))
                )


async def _supervise_worker(identity: WorkerIdentity, transport: Transport, display: DashboardReporter) -> None:
    """Restart the worker of one run after an exception, so that the other runs of this process are unaffected."""
    current_task = asyncio.current_task()
    while current_task and not current_task.cancelling():
        try:
            await run_worker(identity, transport, display)
        except Exception:
            logger.exception("Worker {} failed, and joins its run again", identity.name)
            await asyncio.sleep(RESTART_DELAY_SECONDS)


class _RunReporter:
    """The `DashboardReporter` of one run. It displays the activities of all the runs in `titles_by_reporter`."""

    def __init__(self, display: DashboardReporter, titles_by_reporter: dict[_RunReporter, Collection[str]]) -> None:
        self._display = display
        self._titles_by_reporter = titles_by_reporter

    def set_activities(self, titles: Collection[str], /) -> None:
        self._titles_by_reporter[self] = titles
        if not titles:
            del self._titles_by_reporter[self]
        self._display.set_activities(set(chain(*self._titles_by_reporter.values())))

    def publish_metrics(self, snapshot: MetricsSnapshot, /) -> None:
        self._display.publish_metrics(snapshot)
