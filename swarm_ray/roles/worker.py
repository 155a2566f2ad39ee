"""The main loop of every worker: join a run, run the role's coroutines, and join again if disconnected."""

import asyncio

from loguru import logger

from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard.client import BlackboardClient
from swarm_ray.blackboard.messages import DashboardReporter, DisconnectedError, JoinResponse, Transport, WorkerIdentity
from swarm_ray.roles import ROLE_COROUTINES
from swarm_ray.schema import events as ev
from swarm_ray.utils.errors import SwarmError, get_first_leaf_exception

JOIN_RETRY_DELAY_SECONDS = 0.2


async def run_worker(identity: WorkerIdentity, transport: Transport, display: DashboardReporter) -> None:
    """Serve one run until cancelled."""
    while not _is_cancelling():  # A `DisconnectedError` can replace the `CancelledError`.
        try:
            join_response = await transport("join_run", identity)
        except DisconnectedError:
            await asyncio.sleep(JOIN_RETRY_DELAY_SECONDS)
            continue
        try:
            await _run_session(identity, transport, join_response, display)
        except* DisconnectedError:
            logger.info("{} has left run {}", identity.name, join_response.launch_spec.run_directory.name)


async def _run_session(
    identity: WorkerIdentity, transport: Transport, join_response: JoinResponse, display: DashboardReporter
) -> None:
    """Serve one run. Even a clean shutdown ends with `DisconnectedError`, which cancels the remaining coroutines."""
    logger.info("{} joins run {}", identity.name, join_response.launch_spec.run_directory.name)
    blackboard = BlackboardClient(transport, join_response)
    worker = WorkerContext(identity, join_response, blackboard, display)
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(blackboard.run_send_loop())
            group.create_task(blackboard.run_poll_loop())
            role_task = group.create_task(_run_role_coroutines(worker))
            await blackboard.shutdown_event.wait()
            role_task.cancel()
            await asyncio.wait([role_task])
            worker.node.checkouts.close()  # The cluster may be stopped as soon as the last session has closed.
            blackboard.call_nowait(blackboard.run.close_session)
    finally:
        await asyncio.shield(worker.close())
        if blackboard.shutdown_event.is_set() and not _is_cancelling():
            await asyncio.sleep(JOIN_RETRY_DELAY_SECONDS)  # Joining succeeds only if the blackboard restarts.


async def _run_role_coroutines(worker: WorkerContext) -> None:
    """Run the role's coroutines concurrently, and pause the run if one raises anything but `DisconnectedError`."""
    role = worker.identity.role
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine_function in ROLE_COROUTINES[role]:
                group.create_task(coroutine_function(worker))
    except ExceptionGroup as errors:
        if errors.subgroup(DisconnectedError):
            raise
        logger.exception("{} cannot continue", worker.identity.name)
        error = get_first_leaf_exception(errors)
        reason = str(error) if isinstance(error, SwarmError | OSError) else f"The {role} failed: {error!r}"
        worker.blackboard.call_nowait(worker.blackboard.run.stop_run, ev.Ended("paused", reason, "crash"))


def _is_cancelling() -> bool:
    current_task = asyncio.current_task()
    return current_task is None or current_task.cancelling() > 0
