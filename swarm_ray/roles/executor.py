"""The executor claims and runs tasks. The advisor does the same for the tasks assigned to it."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from swarm_ray import models
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard.messages import Lease
from swarm_ray.models.model_selection import select_model_candidates
from swarm_ray.roles.attempt import run_lease
from swarm_ray.roles.base import register_for_roles
from swarm_ray.roles.selection import run_selection
from swarm_ray.utils.errors import SwarmError

DISPLAY_REFRESH_INTERVAL_SECONDS = 0.5


@register_for_roles("executor", "advisor")
async def run_leased_tasks(worker: WorkerContext) -> None:
    """Claim leases from the blackboard, and run one attempt per lease, concurrently.

    Each attempt runs until it ends or is cancelled.
    """
    blackboard = worker.blackboard
    active_leases: dict[asyncio.Task[None], Lease] = {}
    revoked_leases: list[tuple[str, int]] = []

    def handle_attempt_end(attempt_task: asyncio.Task[None]) -> None:
        lease = active_leases.pop(attempt_task)
        if attempt_task.cancelled() and (lease.task.name, lease.epoch) in revoked_leases:
            blackboard.call_nowait(blackboard.leases.finish_lease, lease.task.name, lease.epoch, "paused", None, b"")

    def cancel_attempts() -> None:
        for attempt_task, lease in active_leases.items():
            if (lease.task.name, lease.epoch) in revoked_leases and not attempt_task.cancelling():
                attempt_task.cancel()

    async def watch_cancellations() -> None:
        while True:
            revoked_leases[:] = await blackboard.leases.wait_for_revocations(len(revoked_leases))
            cancel_attempts()

    async with asyncio.TaskGroup() as group:
        group.create_task(_refresh_display(worker, active_leases.values()))
        group.create_task(watch_cancellations())
        while True:
            for lease in await blackboard.leases.wait_for_leases():
                run = run_selection if lease.kind == "selection" else run_lease
                attempt_task = group.create_task(run(worker, lease))
                active_leases[attempt_task] = lease
                attempt_task.add_done_callback(handle_attempt_end)
            if revoked_leases:  # A lease can arrive after its cancellation.
                cancel_attempts()


async def _refresh_display(worker: WorkerContext, active_leases: Iterable[Lease]) -> None:
    """Show `active_leases` on the dashboard. Polling adds no overhead to short tasks."""
    try:
        while True:
            await asyncio.sleep(DISPLAY_REFRESH_INTERVAL_SECONDS)
            worker.display.set_activities({f"{lease.task.name} (attempt {lease.attempt})" for lease in active_leases})
    finally:
        worker.display.set_activities(())


@register_for_roles("executor")
async def preload_model_provider(worker: WorkerContext) -> None:
    """Import the provider's SDK during setup and planning, since the import takes seconds."""
    if worker.needs_model and (candidates := select_model_candidates(worker.settings, "executor")):
        with suppress(SwarmError):
            await asyncio.to_thread(models.preload_sdks, [candidates[0][0]])
