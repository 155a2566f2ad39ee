"""Trusted access to a workspace's `.swarm/`. Every command that opens a run or writes there goes through it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from swarm_ray.config.consent import has_consent, record_consent
from swarm_ray.store import RunDirectory, StateDirectory
from swarm_ray.store.provenance import has_valid_provenance, is_uninitialized, read_ownership_token, record_provenance
from swarm_ray.store.workspace_cache import open_workspace_cache
from swarm_ray.utils import file_locks
from swarm_ray.utils.errors import SwarmError, suggest_closest_match
from swarm_ray.workspace import reject_tracked_state


def trust_state_directory(workspace: Path, environ: Mapping[str, str] = os.environ) -> bool:
    """Trust the workspace's state directory, regardless of its origin.

    Return False if it is empty or already trusted.
    """
    reject_tracked_state(workspace)
    directory = StateDirectory.from_workspace(workspace).path
    return not is_uninitialized(directory) and _record_trust(directory, environ)


def _is_trusted(directory: Path, environ: Mapping[str, str]) -> bool:
    """Return whether `directory` was created in place, or is a copy of one that the user trusts.

    A symlink does not count as a copy, since it could point to the state of another of the user's projects.
    """
    return has_valid_provenance(directory) or (
        not directory.is_symlink() and has_consent(f"state {read_ownership_token(directory)}", environ)
    )


def _record_trust(directory: Path, environ: Mapping[str, str]) -> bool:
    if _is_trusted(directory, environ):
        return False
    record_provenance(directory)
    with suppress(SwarmError):  # Without a writable config directory, only copies of it are untrusted.
        record_consent(f"state {read_ownership_token(directory)}", environ)
    return True


@dataclass(frozen=True)
class TrustedStateDirectory(StateDirectory):
    """A state directory that is verified not to originate from another user's clone or archive."""

    environ: Mapping[str, str] = field(repr=False)

    @classmethod
    def from_workspace(cls, workspace: Path, environ: Mapping[str, str] = os.environ) -> Self:
        """Return the state directory of `workspace`. Raise `SwarmError` if it is untrusted or tracked by git."""
        reject_tracked_state(workspace)
        path = StateDirectory.from_workspace(workspace).path
        if not (is_uninitialized(path) or _is_trusted(path, environ)):
            raise SwarmError(
                f"{path} was not made here, so it may be someone else's. If it is yours, run `swarm-ray trust --runs` "
                "there. If not, delete it: its runs could start programs and send your keys elsewhere."
            )
        return cls(path, environ)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the exclusive lock for running in or delivering to the workspace. Raise `SwarmError` if it is held."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        timeout_message = (
            f"Another swarm-ray command is running in {self.path.parent}. See `swarm-ray status`, or `cancel` it."
        )
        with file_locks.acquire_lock(self.path / "lock", 0, timeout_message):
            _record_trust(self.path, self.environ)
            (gitignore_path := self.path / ".gitignore").unlink(missing_ok=True)  # It may be a symlink.
            gitignore_path.write_text("*\n", "utf-8")
            with open_workspace_cache(self, self.environ):
                yield

    def list_runs(self) -> list[RunDirectory]:
        """Return the run directories, oldest first."""
        return [self.get_run_directory(run_id) for run_id in self.list_run_ids()]

    def find_run(self, run_id: str | None = None) -> RunDirectory:
        """Return the run whose id starts or ends with `run_id`; by default the live run, or else the latest.

        Raise `SwarmError` unless exactly one run matches.
        """
        runs = self.list_runs()
        if not runs:
            raise SwarmError(f"There is no run in {self.path.parent}. Start one with `swarm-ray run`.")
        if run_id is None:
            return next(filter(RunDirectory.get_driver_socket, reversed(runs)), runs[-1])
        matches = [run for run in runs if run.id.startswith(run_id) or run.id.endswith(run_id)]
        if len(matches) != 1:
            hint = suggest_closest_match(run_id, (run.id for run in runs))
            raise SwarmError(f'"{run_id}" names {len(matches)} runs, not one.{hint} `swarm-ray runs` lists them.')
        return matches[0]
