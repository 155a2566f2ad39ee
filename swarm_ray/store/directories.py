"""The layout of `.swarm/`, and the lock that gives each run a single writer."""

import json
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
import psutil

from swarm_ray.schema import events as ev
from swarm_ray.schema.activity import Activity
from swarm_ray.schema.chat import PLAN_IMAGES_CONVERSATION_ID, Image, Prompt
from swarm_ray.store.log import EventLog
from swarm_ray.utils.atomic_files import replace_file_atomically, write_file_atomically
from swarm_ray.utils.file_locks import acquire_lock
from swarm_ray.utils.state_paths import LESSONS_FILENAME, STATE_DIRECTORY_NAME, STORE_DIRECTORY_NAME

WRITER_LOCK_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class RunDirectory:
    """The directory of one run, `.swarm/runs/<id>`."""

    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def artifacts_directory(self) -> Path:
        return self.path / "artifacts"

    @property
    def held_out_log_path(self) -> Path:
        return self.artifacts_directory / "held-out.log"

    @property
    def database_path(self) -> Path:
        return self.path / "run.db"

    @property
    def activity_path(self) -> Path:
        return self.path / "activity.json"

    def write_activities(self, activities: Sequence[Activity]) -> None:
        write_file_atomically(self.activity_path, ev.encode_json(activities))

    def read_activities(self) -> list[Activity]:
        """Return the activities that the blackboard last published.

        Return an empty list if the file is missing or invalid.
        """
        try:
            return msgspec.json.decode(self.activity_path.read_bytes(), type=list[Activity])
        except OSError, msgspec.DecodeError:
            return []

    @contextmanager
    def open_log_for_writing(self) -> Iterator[EventLog]:
        """Lock the run and yield its event log.

        Waits for a blackboard that is still shutting down, and raises `SwarmError` after `WRITER_LOCK_TIMEOUT_SECONDS`.
        """
        timeout_message = f"Run {self.id} is still being written."
        with (
            acquire_lock(self.path / "lock", WRITER_LOCK_TIMEOUT_SECONDS, timeout_message),
            closing(EventLog(self.database_path)) as log,
        ):
            yield log

    def read_plan_images(self) -> tuple[Image, ...]:
        """Return the images that `StateDirectory.create_run` stored."""
        with closing(EventLog(self.database_path)) as log:
            messages = log.read_transcript(PLAN_IMAGES_CONVERSATION_ID)
        return tuple(image for message in messages if isinstance(message, Prompt) for image in message.images)

    def register_driver(self, socket: Path) -> None:
        """Record that this process drives the run, which accepts commands on `socket`."""
        self.activity_path.unlink(missing_ok=True)  # A crash may have left one.
        process = psutil.Process()
        driver = {"pid": process.pid, "since": process.create_time(), "socket": str(socket)}
        write_file_atomically(self.path / "driver.json", json.dumps(driver).encode())

    def unregister_driver(self) -> None:
        (self.path / "driver.json").unlink(missing_ok=True)
        self.activity_path.unlink(missing_ok=True)

    def get_driver_socket(self) -> Path | None:
        """Return the run's command socket, or None if its driver process is not alive."""
        try:
            driver = json.loads((self.path / "driver.json").read_bytes())
            process = psutil.Process(driver["pid"])
            is_alive = abs(process.create_time() - driver["since"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except FileNotFoundError, ValueError, psutil.Error:
            return None
        return Path(driver["socket"]) if is_alive else None


@dataclass(frozen=True)
class StateDirectory:
    """A workspace's `.swarm/` directory.

    Commands lock it and open its runs through `api.state_access.TrustedStateDirectory`, which checks its provenance.
    """

    path: Path

    @classmethod
    def from_workspace(cls, workspace: Path) -> Self:
        return cls(workspace / STATE_DIRECTORY_NAME)

    @property
    def git_directory(self) -> Path:
        return self.path / STORE_DIRECTORY_NAME

    @property
    def cache_record_path(self) -> Path:
        """The file that holds the path of `cache_directory`, if that is outside the workspace."""
        return self.path / "cache"

    @property
    def cache_directory(self) -> Path:
        try:
            return Path(os.fsdecode(self.cache_record_path.read_bytes()))
        except FileNotFoundError:
            return self.path

    @property
    def slots_directory(self) -> Path:
        return self.cache_directory / "slots"

    @property
    def sandbox_directory(self) -> Path:
        return self.cache_directory / "sandbox"

    @property
    def lessons_path(self) -> Path:
        return self.path / LESSONS_FILENAME

    @property
    def backlog_path(self) -> Path:
        return self.path / "backlog.md"

    def list_run_ids(self) -> list[str]:
        """Return the ids of all runs, oldest first."""
        return sorted(database.parent.name for database in self.path.glob("runs/*/run.db"))

    def get_run_directory(self, run_id: str) -> RunDirectory:
        return RunDirectory(self.path / "runs" / run_id)

    def allocate_run_directory(self) -> RunDirectory:
        """Return a directory for a new run, whose id sorts by time. It is listed only after `create_run`."""
        now = time.time()
        timestamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))
        return self.get_run_directory(f"{timestamp}-{int(now % 1 * 1000):03d}{secrets.token_hex(2)}")

    def create_run(self, run: RunDirectory, events: Sequence[ev.Event], images: Sequence[Image] = ()) -> None:
        """Atomically create the database of `run`, containing `events` and the plan's `images`."""
        run.path.mkdir(parents=True, exist_ok=True)
        with (
            replace_file_atomically(run.database_path) as temporary_path,
            closing(EventLog(temporary_path, create=True)) as log,
        ):
            log.append_events(events, [(PLAN_IMAGES_CONVERSATION_ID, Prompt("", tuple(images)))] if images else ())
