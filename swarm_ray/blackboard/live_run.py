"""An open run: its state, its event log, the workers' sessions and the requests that wait for changes."""

import asyncio
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from math import inf
from operator import is_not
from time import monotonic
from typing import Any

from loguru import logger

from swarm_ray.blackboard.activity_tracker import ActivityTracker
from swarm_ray.blackboard.call_queue import ModelCallQueue
from swarm_ray.blackboard.group_limits import GroupLimits
from swarm_ray.blackboard.lease_manager import LeaseManager
from swarm_ray.blackboard.messages import DisconnectedError, LaunchSpec, PhaseRequest, RunConfig
from swarm_ray.blackboard.metrics import MetricsCollector
from swarm_ray.blackboard.result_table import ResultTable
from swarm_ray.blackboard.session import WorkerSession
from swarm_ray.core.state import RunState
from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import Message
from swarm_ray.store import EventLog, RunDirectory
from swarm_ray.verification.check_slots import CheckSlots
from swarm_ray.workspace import Repo

TICK_SECONDS = 1
LEASE_TIMEOUT_TICKS = 20
CALL_DRAIN_TIMEOUT_SECONDS = 120
FINAL_CALL_DRAIN_TIMEOUT_SECONDS = 3
WORKER_DISCONNECT_TIMEOUT_SECONDS = 15


class LiveRun:
    """The state shared by all request handlers.

    After any change, `process_updates` assigns work and wakes waiting requests.
    """

    def __init__(
        self, launch_spec: LaunchSpec, state: RunState, event_log: EventLog, group: GroupLimits | None = None
    ) -> None:
        self.launch_spec = launch_spec
        self.state = state
        self.event_log = event_log
        self.repo = Repo.from_workspace(launch_spec.workspace)
        self.call_queue = ModelCallQueue(
            state, self.append_transcript_message, self.request_stop, group.rate_limiters if group else None
        )
        self.activity_tracker = ActivityTracker(state, RunDirectory(launch_spec.run_directory))
        self.lease_manager = LeaseManager(state)
        self.result_table = ResultTable()
        self.check_slots = CheckSlots(state.settings.slots)
        self.metrics_collector = MetricsCollector(state)
        self.sessions: dict[str, WorkerSession] = {}  # By session token.
        self.phase_requests: dict[str, tuple[str, PhaseRequest]] = {}  # By key, each with the role that runs it.
        self.mail_waiters: dict[str, str] = {}  # From each waiting sender to its recipient.
        self.active_dispatch_count = 0  # Leases are assigned only while this is positive.
        self.is_advisor_required = False
        self.end_event: ev.Ended | None = None  # Set by `request_stop`, and emitted after the shutdown.
        self.is_shutting_down = False
        self.error = ""  # Why the event log cannot be written.
        self.is_closed = False
        self._is_stop_urgent = False
        self._unsaved_messages: list[tuple[str, Message]] = []
        self._predicates_by_future: dict[asyncio.Future[Any], Callable[[], Any]] = {}
        self._update_handle: asyncio.Handle | None = None
        self._admission_timer: asyncio.Handle | None = None
        self._run_config: RunConfig | None = None
        self._run_config_inputs: tuple[object, ...] = ()
        state.release_orphaned_resources()
        self._group = group
        if group:  # Its ledger already includes this run's stored calls.
            state.ledger.joint_ledger = group.ledger
            group.open_runs.append(self)

    def refresh_run_config(self) -> RunConfig:
        """Return the current `RunConfig`. If it has changed, end the workers' long polls so that they receive it."""
        graph = self.state.graph
        inputs = (
            self.state.plan,
            self.state.settings,
            graph.verification_commands,
            graph.env_and_file_grants,
            bool(self.state.mailboxes.messages),
        )
        if self._run_config is None or any(map(is_not, inputs, self._run_config_inputs, strict=True)):
            self._run_config = RunConfig.from_state(self.state)
            self._run_config_inputs = inputs
            self._notify_sessions()
        return self._run_config

    @property
    def occupied_slot_count(self) -> int:
        """The number of slots in use. A task that waits for mail frees its slot."""
        return max(0, self.state.graph.lease_count - len(self.mail_waiters))

    @property
    def slot_demand(self) -> int:
        """The number of slots that the running and pending tasks could fill."""
        graph = self.state.graph
        waiting_count = graph.count_waiting_candidates() + graph.status_counts["pending"]
        return min(self.state.settings.slots, graph.lease_count + waiting_count)

    @property
    def ready_slot_demand(self) -> int:
        """The number of slots that the running and unblocked tasks could fill."""
        graph = self.state.graph
        waiting_count = graph.count_waiting_candidates() + graph.scheduler.count_ready_tasks("executor")
        return min(self.state.settings.slots, graph.lease_count + waiting_count)

    async def run_until_stopped(self) -> None:
        """Expire inactive sessions and publish activities until a stop is requested, then shut down.

        Open model calls get a grace period to finish first, so that responses which are billed are also stored.
        """
        while not await self.wait_with_timeout(TICK_SECONDS, lambda: self.end_event):
            self.expire_unresponsive_sessions()
            if not self.state.open_questions:
                self.state.graph.stop_overdue_candidates(self.state.clock())
            self.activity_tracker.publish_activities(self.sessions, self.mail_waiters)
        ledger = self.state.ledger
        await self.wait_with_timeout(
            CALL_DRAIN_TIMEOUT_SECONDS, lambda: self._is_stop_urgent or not ledger.open_reservations
        )
        await self.wait_with_timeout(FINAL_CALL_DRAIN_TIMEOUT_SECONDS, lambda: not ledger.open_reservations)
        self.is_shutting_down = True
        self._notify_sessions()
        await self.wait_with_timeout(WORKER_DISCONNECT_TIMEOUT_SECONDS, lambda: not self.sessions)
        self._close_all_sessions()
        self.activity_tracker.publish_activities(self.sessions, self.mail_waiters)
        assert self.end_event
        self.state.emit_event(self.end_event)
        with suppress(DisconnectedError):
            self.flush_event_log()

    def close(self) -> None:
        """Stop processing updates, and end any remaining session without storing an event."""
        self.is_closed = True
        for session in self.sessions.values():
            self._abort_session_requests(session)
        self._notify_sessions()
        self.sessions.clear()
        if self._group:
            self._group.record_usage(self.state)
            self._group.open_runs.remove(self)
            self._group.wake_runs_if_usage_changed()

    def request_stop(self, end_event: ev.Ended) -> None:
        """Begin the shutdown. If called repeatedly, only the first `end_event` is stored.

        Open model calls get `CALL_DRAIN_TIMEOUT_SECONDS` only in a pause that is not an interrupt or a fault.
        """
        self.end_event = self.end_event or end_event
        if end_event.status != "paused" or end_event.cause in ("interrupt", "disk", "crash"):
            self._is_stop_urgent = True
        self.schedule_update()

    async def wait_until[T](self, predicate: Callable[[], T | None]) -> T:
        """Return the first truthy result of `predicate`.

        `predicate` is evaluated after every state change, so it must be inexpensive.
        """
        if result := predicate():
            return result
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._predicates_by_future[future] = predicate
        self.schedule_update()
        try:
            return await future
        finally:
            del self._predicates_by_future[future]

    async def wait_with_timeout[T](self, timeout_seconds: float, predicate: Callable[[], T | None]) -> T | None:
        """Return the first truthy result of `predicate`, or None after `timeout_seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                return await self.wait_until(predicate)
        return None

    def schedule_update(self) -> None:
        """Call `process_updates` in the next iteration of the event loop, once for any number of changes."""
        self._update_handle = self._update_handle or asyncio.get_running_loop().call_soon(self.process_updates)

    def process_updates(self) -> None:
        """Assign leases, admit model calls, wake the requests whose predicates hold, and commit the new events."""
        self._update_handle = None
        if self.is_closed:
            return
        self.refresh_run_config()
        if not self.end_event:
            self._assign_leases()
            self.call_queue.admit_pending_calls()
            self._reset_admission_timer()
        for future, predicate in self._predicates_by_future.items():
            if not future.done() and (result := predicate()):
                future.set_result(result)
        with suppress(DisconnectedError):
            self.flush_event_log()
        if self._group:
            self._group.record_usage(self.state)
            self._group.wake_runs_if_usage_changed()

    def append_transcript_message(self, conversation_id: str, message: Message) -> None:
        self._unsaved_messages.append((conversation_id, message))

    def flush_event_log(self) -> None:
        """Commit the unsaved events and transcript messages in one transaction.

        After a failed write the state is ahead of the log, so no worker may receive another response:
        this call and every later one raise `DisconnectedError`.
        """
        if not self.error and (self.state.unsaved_events or self._unsaved_messages):
            try:
                self.event_log.append_events(self.state.unsaved_events, self._unsaved_messages)
            except sqlite3.Error as error:
                self.error = f"The run's database cannot be written: {error}."
                self.request_stop(ev.Ended("paused", self.error, "disk"))
                self._close_all_sessions()
            self.metrics_collector.observe_events(self.state.unsaved_events)
            self.state.unsaved_events = []
            self._unsaved_messages = []
        if self.error:
            raise DisconnectedError(self.error)

    def close_session(self, session: WorkerSession, return_reason: ev.ReturnReason) -> None:
        """Cancel the session's requests, charge its open model calls in full, and requeue its tasks.

        A lease that the worker never received is returned as "paused", and any other with `return_reason`.
        """
        if not self.sessions.pop(session.token, None):
            return
        self._abort_session_requests(session)
        for lease in session.pending_leases:
            resumed_result = ev.AttemptResult(lease.base_commit, lease.start_commit) if lease.is_resumed else None
            self.state.graph.release_claim(lease.task.name, lease.epoch, "paused", resumed_result)
        self.state.graph.release_leases(return_reason, session.identity.name)
        session.update_event.set()
        self.schedule_update()

    def expire_unresponsive_sessions(self) -> None:
        """Count one tick, and close each session whose `LivenessTracker` has expired.

        Counting ticks instead of elapsed time keeps a blackboard that was itself stalled from expiring its workers.
        """
        for session in list(self.sessions.values()):
            if session.liveness.advance_tick(LEASE_TIMEOUT_TICKS):
                logger.warning("{} sends no heartbeat; its tasks are requeued", session.identity.name)
                self.close_session(session, "lost")

    def _abort_session_requests(self, session: WorkerSession) -> None:
        """Cancel the handlers of `session`, release its checks, and charge its open model calls in full."""
        for handler_task in (*session.request_tasks.values(), *session.notification_tasks):
            handler_task.cancel()
        session.release_checks()
        for call_id in list(session.open_call_ids):
            self.call_queue.charge_full_reservation(call_id)

    def _notify_sessions(self) -> None:
        for session in self.sessions.values():
            session.update_event.set()

    def _close_all_sessions(self) -> None:
        for session in list(self.sessions.values()):
            self.close_session(session, "lost")

    def _assign_leases(self) -> None:
        if self.active_dispatch_count:
            slot_count = self.state.settings.slots
            sessions = list(self.sessions.values())
            if self._group:
                slot_count = min(slot_count, self._group.count_available_slots(self))
                lease_counts = self._group.count_leases_by_worker()
                sessions.sort(key=lambda session: lease_counts[session.identity.name])  # The first one wins a tie.
            slot_count += len(self.mail_waiters)  # A task that waits for mail frees its slot.
            if self.state.graph.scheduler.count_ready_tasks("advisor"):
                self.is_advisor_required = True
            if self.is_advisor_required:
                self.lease_manager.assign_leases(sessions, "advisor", slot_count)
            self.lease_manager.assign_leases(sessions, "executor", slot_count)
        elif self.lease_manager.reservations:
            self.lease_manager.reservations.release_pooled_reservations()

    def _reset_admission_timer(self) -> None:
        """Schedule an update for the time at which a provider's rate limit next admits a queued call."""
        if self._admission_timer:
            self._admission_timer.cancel()
        if self.call_queue.next_admission_time < inf:
            delay_seconds = self.call_queue.next_admission_time - monotonic()
            self._admission_timer = asyncio.get_running_loop().call_later(delay_seconds, self.schedule_update)
