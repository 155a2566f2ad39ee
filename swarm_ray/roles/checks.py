"""Runs the checks that the blackboard assigns to a worker. Only an executor is assigned other workers' checks."""

import asyncio

from swarm_ray.agent.activity import ActivityReporter
from swarm_ray.agent.check_admission import IS_BACKGROUND_CHECK
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard.messages import CheckOutcome, CheckRequest
from swarm_ray.core.state import ROLE_NAMES
from swarm_ray.roles.base import register_for_roles
from swarm_ray.sandbox.cpu_monitor import get_cpu_count
from swarm_ray.utils.errors import SwarmError


@register_for_roles(*ROLE_NAMES)
async def handle_check_requests(worker: WorkerContext) -> None:
    """Run each requested list of checks concurrently, until it ends or its caller cancels it."""
    blackboard = worker.blackboard
    running_checks: dict[int, asyncio.Task[None]] = {}

    async def run_requested_checks(request: CheckRequest) -> None:
        IS_BACKGROUND_CHECK.set(request.is_background)
        outcome: CheckOutcome
        try:
            observer = ActivityReporter(worker, worker.identity.name)
            outcome = await worker.node.run_checks(request.task, request.commit, observer)
        except (SwarmError, OSError) as error:
            outcome = error
        running_checks.pop(request.check_id, None)
        blackboard.call_nowait(blackboard.checks.report_check_outcome, request.check_id, outcome)

    async with asyncio.TaskGroup() as group:
        while True:
            requests, cancelled_ids = await blackboard.checks.wait_for_check_requests(get_cpu_count())
            for request in requests:
                running_checks[request.check_id] = group.create_task(run_requested_checks(request))
            for check_id in running_checks.keys() & cancelled_ids:
                running_checks.pop(check_id).cancel()
