"""A handle on one run, live or stored, usable from any process.

Methods import what only they need, since every read-only command imports this module.
"""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from swarm_ray.actors.protocol import Cluster
from swarm_ray.api.state_access import TrustedStateDirectory
from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.core.state import RunState
from swarm_ray.reporting.activity import list_current_activities
from swarm_ray.reporting.result import DETACHED_MESSAGE, Result
from swarm_ray.schema import events as ev
from swarm_ray.schema.activity import Activity
from swarm_ray.schema.chat import Message
from swarm_ray.schema.plan import Task
from swarm_ray.store import EventLog, RunDirectory
from swarm_ray.utils.errors import SwarmError

POLL_INTERVAL_SECONDS = 0.1


class Run:
    """A handle on one run.

    `state` and `events` reflect the last call to `refresh`, which the other methods call as required. The control
    methods, except `pause`, raise `SwarmError` if the run is not live.
    """

    def __init__(self, workspace: Path, directory: RunDirectory, environ: Mapping[str, str]) -> None:
        self.id = directory.id
        self.workspace = workspace
        self.directory = directory
        self.job_handle_path = directory.path / "remote.json"
        self.state = RunState(clock=time.time)
        self.events: list[ev.Event] = []
        self.cluster: Cluster | None = None
        self.driver_task: asyncio.Task[None] | None = None
        self._environ = environ
        self._published_activities: list[Activity] = []
        self._redacted_activities: list[Activity] = []
        self.refresh()

    @property
    def is_live(self) -> bool:
        """Whether any process is driving the run."""
        return not self.driver_task.done() if self.driver_task else self.directory.get_driver_socket() is not None

    def refresh(self) -> None:
        """Read new events from the log into `events` and `state`. Raise `SwarmError` if it is missing or corrupt."""
        if not self.directory.database_path.exists():
            raise SwarmError(f"Run {self.id} has been deleted from {self.directory.path.parent}, as by `git clean -x`.")
        try:
            with closing(EventLog(self.directory.database_path)) as log:
                new_events = log.read_events(after=len(self.events))
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise SwarmError(f"{self.directory.database_path}: the run's log cannot be read: {error}") from error
        self.events += new_events
        for event in new_events:
            self.state.apply_event(event)

    def result(self) -> Result:
        """Return the run's current result, without waiting."""
        is_live = self.is_live
        self.refresh()
        result = Result.from_state(
            self.state, list(self.events), is_live=is_live, is_remote=self.job_handle_path.exists()
        )
        return replace(result, activities=self.get_activities()) if is_live else result

    def get_activities(self) -> list[Activity]:
        """Return the activity of each running task and role, as of the last `refresh`.

        Empty unless the run is live.
        """
        if self.state.end_event or not self.is_live:
            return []
        return list_current_activities(self.state, self.read_published_activities())

    def read_published_activities(self) -> list[Activity]:
        """Return the running and recently ended commands, and the waits, with granted values redacted."""
        if (activities := self.directory.read_activities()) != self._published_activities:
            from swarm_ray.reporting.redaction import Redactor

            self._published_activities = activities
            self._redacted_activities = list(map(Redactor(self.state, self.workspace).redact_value, activities))
        return self._redacted_activities

    async def stream(self, after: int = 0) -> AsyncIterator[ev.Event]:
        """Yield the events from index `after`, including future ones, until the run ends or pauses."""
        is_live = True
        while is_live:
            is_live = self.is_live
            self.refresh()
            while after < len(self.events):
                after += 1
                yield self.events[after - 1]
            if is_live:
                await self._wait_poll_interval()

    async def wait(self) -> Result:
        """Wait for the run and its delivery to end, and return the result. Cancelling this does not stop the run."""
        if self.driver_task:
            await asyncio.wait([self.driver_task])
            if not self.driver_task.cancelled():
                self.driver_task.result()
        while self.is_live:
            await self._wait_poll_interval()
        return self.result()

    def read_transcript(self, conversation_id: str) -> list[Message]:
        """Return the messages of a conversation. Each claim records its conversation's id."""
        with closing(EventLog(self.directory.database_path)) as log:
            return log.read_transcript(conversation_id)

    async def diff(self, old: str | None = None, new: str | None = None) -> str:
        """Return the diff between the commits `old` and `new`; by default, all verified work so far."""
        from swarm_ray.workspace import Repo

        self.refresh()
        repo = Repo.from_workspace(self.workspace)
        return await repo.get_diff(old or self.state.start_event.snapshot, new or self.state.graph.head_commit)

    # Control of a live run

    async def send(self, to: str, text: str) -> None:
        """Send `text` as mail to the recipient `to`."""
        await self._send_command("send", to, text)

    async def answer(self, text: str) -> None:
        """Answer the oldest open question."""
        await self._send_command("answer", text)

    async def add_task(self, task: Task) -> None:
        """Add `task` to the run.

        `task` is validated against the run's other tasks, and counts towards the limit on added tasks.
        """
        await self._send_command("add_task", task.model_dump_json(exclude_unset=True))

    async def cancel(self) -> None:
        await self._send_command("cancel")

    async def pause(self, reason: str = "Interrupted.") -> None:
        """Pause gracefully: model calls get a grace period, and conversations are saved with their files."""
        if self.driver_task and self.cluster is None:
            if self.driver_task.cancel():  # The task may hold the log open until it has finished.
                self.driver_task.add_done_callback(lambda _: self._record_pause(reason))
        else:
            with suppress(SwarmError):
                await self._send_command("pause", reason)

    # Delivery

    async def apply(
        self,
        *,
        partial: bool = False,
        merge: bool = False,
        branch: bool | str = False,
        pull_request: bool = False,
        allow_deletions: bool = False,
        allow_uncommitted_files: bool = False,
        allow_unpushed_commits: bool = False,
    ) -> ev.Delivered:
        """Deliver the run's work. `delivery.apply_changes` describes the options."""
        from swarm_ray.api import delivery

        with (
            TrustedStateDirectory.from_workspace(self.workspace, self._environ).acquire_lock(),
            self.edit_state() as state,
        ):
            try:
                return await delivery.apply_changes(
                    state,
                    self.workspace,
                    self._environ,
                    partial=partial,
                    merge=merge,
                    branch=branch,
                    pull_request=pull_request,
                    allow_deletions=allow_deletions,
                    allow_uncommitted_files=allow_uncommitted_files,
                    allow_unpushed_commits=allow_unpushed_commits,
                )
            except SwarmError as error:  # The log must record a branch that was created before its push failed.
                delivery_error = error
        raise delivery_error

    async def list_uncommitted_paths(self, branch: str = "") -> list[str]:
        """Return the user's uncommitted and untracked files that a pull request of this run would publish."""
        from swarm_ray.api.branch_delivery import BranchDelivery

        self.refresh()
        return await BranchDelivery.from_state(
            self.state, self.workspace, self._environ, branch
        ).list_uncommitted_paths()

    async def describe_unpushed_commits(self, branch: str = "") -> str:
        """Return a listing of the user's unpushed commits that a pull request of this run would publish, or ""."""
        from swarm_ray.api.branch_delivery import BranchDelivery

        self.refresh()
        return await BranchDelivery.from_state(
            self.state, self.workspace, self._environ, branch
        ).describe_unpushed_commits()

    async def undo(self) -> ev.Delivered:
        """Revert the last delivery, and return its event."""
        from swarm_ray.api import delivery

        with (
            TrustedStateDirectory.from_workspace(self.workspace, self._environ).acquire_lock(),
            self.edit_state() as state,
        ):
            return await delivery.undo_delivery(state, self.workspace)

    @contextmanager
    def edit_state(self) -> Iterator[RunState]:
        """Yield the state of a run that no blackboard has open, and save the events emitted in the block.

        If the block raises, nothing is saved and this handle must not be used again.
        """
        if self.job_handle_path.exists():
            raise SwarmError(f"Run {self.id} is detached on a remote cluster. `swarm-ray resume` synchronizes its log.")
        with self.directory.open_log_for_writing() as log:
            self.refresh()
            yield self.state
            log.append_events(self.state.unsaved_events)
            self.events += self.state.unsaved_events
            self.state.unsaved_events = []

    async def _send_command(self, command: str, *args: str) -> None:
        from swarm_ray.actors.host_client import HostClient

        socket_path = self.directory.get_driver_socket()
        if socket_path is None and self.job_handle_path.exists():
            raise SwarmError(
                f"{DETACHED_MESSAGE} To stop it, attach with `swarm-ray resume {self.id}`, and press Ctrl-C."
            )
        if socket_path is None:
            succeeded = self.result().status == "succeeded"
            advice = "It has succeeded." if succeeded else "`swarm-ray resume` continues it."
            raise SwarmError(f"Run {self.id} is not live. {advice}")
        await HostClient(socket_path.parent).send_user_command(
            self.id, command, *args, has_driver=self.directory.get_driver_socket
        )

    def _record_pause(self, reason: str) -> None:
        with suppress(SwarmError, sqlite3.Error), self.edit_state() as state:
            if state.end_event is None:
                state.emit_event(ev.Ended("paused", reason, "interrupt", by=USER_ADDRESS))

    async def _wait_poll_interval(self) -> None:
        if self.driver_task:
            await asyncio.wait([self.driver_task], timeout=POLL_INTERVAL_SECONDS)
        else:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
