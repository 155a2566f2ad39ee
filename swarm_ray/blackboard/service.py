"""The blackboard's entry points, for the actor pool and for workers. One service hosts one run."""

import asyncio
import pickle
import time
from contextlib import ExitStack, suppress
from typing import Any

from loguru import logger
from msgspec.structs import replace

from swarm_ray.blackboard.group_limits import GroupLimits
from swarm_ray.blackboard.handlers import dispatch_request
from swarm_ray.blackboard.live_run import LiveRun
from swarm_ray.blackboard.messages import (
    NOTIFICATION_ID,
    DisconnectedError,
    HandlerRequest,
    JoinResponse,
    LaunchSpec,
    PlacementResult,
    ResponseBatch,
    StatusUpdate,
    WorkerIdentity,
)
from swarm_ray.blackboard.metrics import MetricsSnapshot
from swarm_ray.blackboard.remote_nodes import filter_remote_environ
from swarm_ray.blackboard.session import WorkerSession
from swarm_ray.blackboard.user_commands import apply_user_command
from swarm_ray.core.state import RunState
from swarm_ray.schema import events as ev
from swarm_ray.store import RunDirectory
from swarm_ray.utils.errors import SwarmError

LONG_POLL_TIMEOUT_SECONDS = 4


class BlackboardService:
    """The methods that a `Transport` calls. `node_id` is the node that holds the workspace."""

    def __init__(self, node_id: str) -> None:
        self.live_run: LiveRun | None = None
        self._node_id = node_id
        self._run_task: asyncio.Task[None] | None = None

    # Called by the actor pool

    async def open_run(self, launch_spec: LaunchSpec, group: GroupLimits | None = None) -> None:
        """Replay a stored run's event log and continue the run, within the limits of its `group`."""
        with ExitStack() as exit_stack:
            log_context = RunDirectory(launch_spec.run_directory).open_log_for_writing()
            event_log = await asyncio.to_thread(exit_stack.enter_context, log_context)
            self.live_run = LiveRun(launch_spec, RunState(event_log.read_events(), time.time), event_log, group)
            self._run_task = asyncio.create_task(_host_run(self.live_run, exit_stack.pop_all()))

    async def abort_run(self) -> None:
        """Close the run without an end event, unless it has finished."""
        if self._run_task and self._run_task.cancel():
            await asyncio.wait([self._run_task])

    async def wait_for_status_update(self, previous_update: StatusUpdate | None) -> StatusUpdate:
        """Return the run's status once it has finished or its demand exceeds what `previous_update` reported.

        Returns after `LONG_POLL_TIMEOUT_SECONDS` at the latest. Raises `DisconnectedError` if no run was opened.
        """
        run = self.live_run
        run_task = self._run_task
        if run is None or run_task is None:
            raise DisconnectedError("No run is open.")
        previous = previous_update or StatusUpdate(is_finished=False, slot_demand=-1)
        reservations = run.lease_manager.reservations

        def has_demand_changed() -> bool:
            return (
                run.slot_demand > previous.slot_demand
                or (run.is_advisor_required and not previous.is_advisor_required)
                or reservations.requirements_by_id != previous.requested_reservations
            )

        change_task = asyncio.create_task(run.wait_until(has_demand_changed))
        await asyncio.wait(
            [run_task, change_task], timeout=LONG_POLL_TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        change_task.cancel()
        exception = run_task.exception() if run_task.done() and not run_task.cancelled() else None
        return StatusUpdate(
            is_finished=run_task.done(),
            error=run.error or (f"The blackboard failed: {exception!r}." if exception else ""),
            is_advisor_required=run.is_advisor_required,
            slot_demand=run.slot_demand,
            ready_slot_demand=run.ready_slot_demand,
            requested_reservations=reservations.requirements_by_id,
        )

    async def apply_placement_result(self, placement: PlacementResult) -> None:
        if (run := self.live_run) and not run.is_closed:
            run.lease_manager.reservations.apply_placement_result(placement)
            run.process_updates()

    async def handle_user_command(self, run_id: str, command: str, *args: str) -> None:
        """Apply and commit a user's command. Raises `DisconnectedError` if the run `run_id` is not open."""
        run = self.live_run
        if run is None or run.is_closed or run.state.start_event.run_id != run_id:
            raise DisconnectedError(f"Run {run_id} is not open.")
        apply_user_command(run, command, *args)
        run.process_updates()

    # Called by workers

    async def join_run(self, identity: WorkerIdentity) -> JoinResponse:
        """Start a session. A previous session of the same worker is closed as lost.

        Raises `DisconnectedError` if the run is stopping.
        """
        self._close_previous_session(identity)
        if (run := self.live_run) is None or run.end_event or run.is_closed:
            raise DisconnectedError("The run is not open.")
        session = WorkerSession(identity, run.refresh_run_config())
        run.sessions[session.token] = session
        run.schedule_update()
        task_states = run.state.graph.tasks.values()
        is_local = identity.node_id == self._node_id
        session.liveness.local_pid = identity.pid if is_local else 0
        launch_spec = run.launch_spec
        if not is_local:
            launch_spec = replace(launch_spec, environ=filter_remote_environ(launch_spec.environ, run.state))
        return JoinResponse(
            session_token=session.token,
            launch_spec=launch_spec,
            run_config=session.run_config,
            is_local=is_local,
            needs_model=not task_states or any(task_state.task.needs_model for task_state in task_states),
        )

    async def get_metrics(self, session_token: str) -> MetricsSnapshot:
        run, _ = self._renew_session(session_token)
        return run.metrics_collector.collect_snapshot()

    async def submit_requests(self, session_token: str, payload: bytes) -> bytes:
        """Start a pickled list of `HandlerRequest`s, and return a pickled `ResponseBatch` of those that are done."""
        run, session = self._renew_session(session_token)
        session.is_submitting_requests = True
        for request in pickle.loads(payload):
            _start_request(run, session, request)
        await asyncio.sleep(0)  # Each handler runs until it returns or waits.
        run.process_updates()
        await asyncio.sleep(0)  # The handlers that the update woke return.
        session.is_submitting_requests = False
        return _commit_and_collect_responses(run, session)

    async def poll_responses(self, session_token: str) -> bytes:
        """Return a pickled `ResponseBatch` once it has content, or after `LONG_POLL_TIMEOUT_SECONDS`."""
        run, session = self._renew_session(session_token)
        is_up_to_date = (
            session.is_shutdown_notified == run.is_shutting_down and session.run_config is run.refresh_run_config()
        )
        if is_up_to_date and not session.pending_results:
            session.update_event.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(LONG_POLL_TIMEOUT_SECONDS):
                    await session.update_event.wait()
        return _commit_and_collect_responses(*self._renew_session(session_token))

    def _close_previous_session(self, identity: WorkerIdentity) -> None:
        if run := self.live_run:
            for session in list(run.sessions.values()):
                if session.identity.name == identity.name:
                    run.close_session(session, "lost")

    def _renew_session(self, session_token: str) -> tuple[LiveRun, WorkerSession]:
        """Record a heartbeat and return the run and the session. Raises `DisconnectedError` if it is closed."""
        if self.live_run is None or session_token not in self.live_run.sessions:
            raise DisconnectedError("The session is closed.")
        session = self.live_run.sessions[session_token]
        session.liveness.record_heartbeat()
        return self.live_run, session


async def _host_run(run: LiveRun, exit_stack: ExitStack) -> None:
    """Keep `run` open until it stops, then release its event log through `exit_stack`."""
    with exit_stack:
        try:
            if run.state.end_event is None:
                await run.run_until_stopped()
        finally:
            run.close()


def _start_request(run: LiveRun, session: WorkerSession, request: HandlerRequest) -> None:
    """Handle `request` in a new asyncio task, or cancel an earlier request if it names no handler."""
    if not request.handler_name:
        if cancelled_task := session.request_tasks.get(request.request_id):
            cancelled_task.cancel()
        return
    handler_task = asyncio.create_task(_handle_request(run, session, request))
    if request.request_id == NOTIFICATION_ID:
        session.notification_tasks.add(handler_task)
        handler_task.add_done_callback(session.notification_tasks.discard)
    else:
        session.request_tasks[request.request_id] = handler_task


async def _handle_request(run: LiveRun, session: WorkerSession, request: HandlerRequest) -> None:
    """Run the handler and queue its result or `SwarmError`. An error that no caller receives pauses the run."""
    expects_response = request.request_id != NOTIFICATION_ID
    result: Any
    try:
        result = await dispatch_request(run, session, request)
    except SwarmError as error:
        result = error
        if not expects_response:
            run.request_stop(ev.Ended("paused", str(error), "crash"))
    except Exception as error:
        logger.exception("{} failed", request.handler_name)
        run.request_stop(ev.Ended("paused", f"The blackboard failed in {request.handler_name}: {error!r}", "crash"))
        return
    finally:
        session.request_tasks.pop(request.request_id, None)
    if expects_response:
        session.pending_results.append((request.request_id, result))
    if not session.is_submitting_requests:
        run.schedule_update()
        if expects_response:
            session.update_event.set()


def _commit_and_collect_responses(run: LiveRun, session: WorkerSession) -> bytes:
    """Commit all unsaved events, then return the session's pending results as a pickled `ResponseBatch`."""
    if run.state.unsaved_events:
        run.schedule_update()
    run.flush_event_log()
    run_config = run.refresh_run_config()
    batch = ResponseBatch(
        results=session.pending_results,
        run_config=None if run_config is session.run_config else run_config,
        is_shutting_down=run.is_shutting_down,
    )
    session.pending_results = []
    session.run_config = run_config
    session.is_shutdown_notified = run.is_shutting_down
    return pickle.dumps(batch)
