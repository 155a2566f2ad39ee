"""Publishes the activities that the event log does not record: running commands, queued model calls and mail waits."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from swarm_ray.core.ledger import ModelCallRequest
from swarm_ray.core.state import RunState
from swarm_ray.schema.activity import Activity
from swarm_ray.store import RunDirectory

MAX_COMMANDS_WITH_OUTPUT = 64
# An ended command stays published for this long, so that a reader that polls gets its last lines.
ENDED_COMMAND_RETENTION_SECONDS = 5

type _CommandKey = tuple[str, str, float]  # Session token, task or role name, and command id.


class ActivityTracker:
    """Holds the current activities in memory. `publish_activities` writes them to the run directory."""

    def __init__(self, state: RunState, run_directory: RunDirectory) -> None:
        self._state = state
        self._run_directory = run_directory
        self._commands: dict[_CommandKey, Activity] = {}
        self._expiry_times: dict[_CommandKey, float] = {}
        self._queued_calls: dict[object, tuple[ModelCallRequest, float]] = {}
        self._mail_wait_start_times: dict[str, float] = {}
        self._published_activities: list[Activity] = []

    def record_command(self, session_token: str, command_id: float, elapsed_seconds: float, activity: Activity) -> None:
        key = (session_token, activity.task, command_id)
        if previous := self._commands.get(key):
            self._commands[key] = replace(activity, task=previous.task, started_at=previous.started_at)
        else:
            task_name = activity.task if activity.task in self._state.graph.running_tasks else ""
            self._commands[key] = replace(activity, task=task_name, started_at=time.time() - elapsed_seconds)
        if activity.has_ended:
            self._expiry_times[key] = time.monotonic() + ENDED_COMMAND_RETENTION_SECONDS

    def is_command_running(self, command: str) -> bool:
        return any(activity.detail == command and not activity.has_ended for activity in self._commands.values())

    @contextmanager
    def track_queued_call(self, request: ModelCallRequest) -> Iterator[None]:
        key = object()
        self._queued_calls[key] = (request, time.time())
        try:
            yield
        finally:
            del self._queued_calls[key]

    def publish_activities(self, session_tokens: Collection[str], mail_waiters: Mapping[str, str]) -> None:
        """Write the activities of the open sessions if they have changed. The next call retries a failed write."""
        now = time.monotonic()
        for key in list(self._commands):
            if key[0] not in session_tokens or self._expiry_times.get(key, now) < now:
                del self._commands[key]
                self._expiry_times.pop(key, None)
        activities = [*self._list_commands(), *self._list_queued_calls(), *self._list_mail_waits(mail_waiters)]
        if activities != self._published_activities:
            with suppress(OSError):
                self._run_directory.write_activities(activities)
                self._published_activities = activities

    def _list_commands(self) -> Iterator[Activity]:
        for index, activity in enumerate(self._commands.values()):
            yield activity if index < MAX_COMMANDS_WITH_OUTPUT else replace(activity, output=(), line_count=0)

    def _list_queued_calls(self) -> Iterator[Activity]:
        ledger = self._state.ledger
        for request, queued_at in self._queued_calls.values():
            route = ledger.select_route(request)
            fits_budget = isinstance(ledger.compute_output_limit(request, route), int)
            yield Activity(
                request.member, request.task, "provider" if fits_budget else "budget", queued_at, route.model
            )

    def _list_mail_waits(self, mail_waiters: Mapping[str, str]) -> Iterator[Activity]:
        start_times = {name: self._mail_wait_start_times.get(name) or time.time() for name in mail_waiters}
        self._mail_wait_start_times = start_times
        if not mail_waiters:
            return
        task_names = {task.task.assignee or name: name for name, task in self._state.graph.running_tasks.items()}
        for sender, recipient in mail_waiters.items():
            task_name = sender if sender in self._state.graph.running_tasks else task_names.get(sender, "")
            yield Activity(sender, task_name, "mail", start_times[sender], recipient)
