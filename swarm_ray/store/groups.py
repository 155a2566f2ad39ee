"""Stored run groups. A group spans workspaces, so its manifest is in the user's state directory."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from swarm_ray.store.directories import RunDirectory, StateDirectory
from swarm_ray.utils.atomic_files import replace_file_atomically
from swarm_ray.utils.file_locks import acquire_lock
from swarm_ray.utils.state_paths import get_user_state_directory

GROUP_ID_PREFIX = "group-"


class GroupEntry(Struct):
    """One workspace of a group.

    `url` is set if `workspace` is a clone. `run_id` is empty until the run is stored. `error` is the last error that
    kept the run from starting or ending. `previous_run_id` is the run that it follows up.
    """

    workspace: str
    url: str = ""
    run_id: str = ""
    error: str = ""
    previous_run_id: str = ""

    @property
    def run_directory(self) -> RunDirectory | None:
        state_directory = StateDirectory.from_workspace(Path(self.workspace))
        return state_directory.get_run_directory(self.run_id) if self.run_id else None


class GroupManifest(Struct):
    """The inputs of a group, and its runs. Usage and status are not stored here: they are read from the runs' logs.

    `sources` are the user's workspace arguments, with absolute paths. `plan` is a task file's path or a plan's data.
    `flags`, `config_path` and `variables` (SWARM_*) configure each run that has yet to start. `settings` hold the joint
    budget and slots, and `plan_settings` are the task file's own.
    """

    working_directory: str
    sources: list[str]
    entries: list[GroupEntry]
    plan: str | dict[str, Any]
    goal: str | None
    flags: dict[str, Any]
    config_path: str | None
    variables: dict[str, str]
    settings: dict[str, Any]
    plan_settings: dict[str, Any]
    images: list[str] = []


@dataclass(frozen=True)
class GroupDirectory(RunDirectory):
    """The directory of one group. Its driver is registered as a run's is."""

    @classmethod
    def allocate(cls, environ: Mapping[str, str]) -> GroupDirectory:
        """Return a directory for a new group, whose id sorts by time. It is listed only after `write_manifest`."""
        root = get_user_state_directory(environ) / "groups"
        return cls(root / (GROUP_ID_PREFIX + StateDirectory(root).allocate_run_directory().id))

    @property
    def cancellation_path(self) -> Path:
        """A file whose existence stops the driver from starting further runs."""
        return self.path / "cancelled"

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Hold the exclusive right to spend the group's budget. Raises `SwarmError` if another driver holds it."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        message = f"Another command is running {self.id}. Wait for it, or stop it with `swarm-ray cancel {self.id}`."
        return acquire_lock(self.path / "lock", 0, message)

    def read_manifest(self) -> GroupManifest:
        return msgspec.convert(json.loads((self.path / "manifest.json").read_bytes()), GroupManifest)

    def write_manifest(self, manifest: GroupManifest) -> None:
        """Replace the manifest durably: a run that it does not list would escape the joint budget."""
        with replace_file_atomically(self.path / "manifest.json") as path, path.open("wb", buffering=0) as file:
            file.write(json.dumps(msgspec.to_builtins(manifest)).encode())
            os.fsync(file.fileno())


def iter_groups(environ: Mapping[str, str]) -> Iterator[tuple[GroupDirectory, GroupManifest]]:
    """Yield the user's groups that have a readable manifest, newest first."""
    for path in sorted(get_user_state_directory(environ).glob(f"groups/{GROUP_ID_PREFIX}*"), reverse=True):
        with suppress(OSError, ValueError):
            yield GroupDirectory(path), GroupDirectory(path).read_manifest()
