"""A handle on a run group, live or stored, usable from any process."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from swarm_ray.api.run import POLL_INTERVAL_SECONDS, Run
from swarm_ray.api.state_access import TrustedStateDirectory
from swarm_ray.api.workspace_list import WorkspaceSource, normalize_source
from swarm_ray.blackboard.usage_records import read_usage_record
from swarm_ray.core.ledger import Ledger
from swarm_ray.reporting.group_result import GroupResult, build_unstarted_result, combine_statuses
from swarm_ray.reporting.result import Result, build_usage
from swarm_ray.schema.plan import Budget
from swarm_ray.store import StateDirectory
from swarm_ray.store.groups import GROUP_ID_PREFIX, GroupDirectory, GroupEntry, GroupManifest, iter_groups
from swarm_ray.utils.errors import SwarmError


class RunGroup:
    """A handle on the runs of one plan or goal in several workspaces.

    `runs` holds the handles that have been opened, by workspace; `result` opens all of them.
    """

    def __init__(self, directory: GroupDirectory, manifest: GroupManifest, environ: Mapping[str, str]) -> None:
        self.id = directory.id
        self.directory = directory
        self.manifest = manifest
        self.runs: dict[Path, Run] = {}
        self.driver_task: asyncio.Task[None] | None = None
        self.pause_reason: asyncio.Future[str] | None = None  # Set by the driver, which waits for it.
        self._environ = environ

    @property
    def is_live(self) -> bool:
        """Whether any process is driving the group."""
        return self._is_driven_here() or self.directory.get_driver_socket() is not None

    @property
    def budget(self) -> Budget:
        """The joint limit of all the runs."""
        return Budget.model_validate(self.manifest.settings["budget"])

    def result(self) -> GroupResult:
        """Return the current result, without waiting."""
        is_live = self.is_live
        if not self._is_driven_here():
            self.manifest = self.directory.read_manifest()
        results = [self.get_entry_result(entry) for entry in self.manifest.entries]
        ledger = Ledger()
        for entry in self.manifest.entries:
            if run := self.runs.get(Path(entry.workspace)):
                ledger.add_accounts(run.state.ledger)
            elif entry.run_id:
                ledger.add_accounts(read_usage_record(self.directory.path, entry.run_id).build_ledger())
        return GroupResult(
            group_id=self.id,
            status=combine_statuses(results, is_live=is_live),
            usage=build_usage(ledger),
            budget=self.budget,
            workspaces=[Path(entry.workspace) for entry in self.manifest.entries],
            runs=results,
        )

    def get_entry_result(self, entry: GroupEntry) -> Result:
        """Return the result of one workspace. A deleted or unreadable run counts as failed, unless it had succeeded."""
        workspace = Path(entry.workspace)
        if (directory := entry.run_directory) is None:
            return build_unstarted_result(entry.error)
        try:
            if workspace not in self.runs:
                TrustedStateDirectory.from_workspace(workspace, self._environ)
                self.runs[workspace] = Run(workspace, directory, self._environ)
            result = self.runs[workspace].result()
        except SwarmError as error:
            self.runs.pop(workspace, None)
            record = read_usage_record(self.directory.path, entry.run_id)
            result = replace(build_unstarted_result(str(error)), usage=build_usage(record.build_ledger()))
            return replace(result, status="succeeded", cause="") if record.has_succeeded else result
        if entry.error and result.status not in ("succeeded", "running"):
            return replace(result, status="failed", reason=entry.error)
        return result

    async def wait(self) -> GroupResult:
        """Wait until no run is left to execute, and return the result. Cancelling this does not stop the group."""
        if self.driver_task:
            await asyncio.wait([self.driver_task])
            if not self.driver_task.cancelled():
                self.driver_task.result()
        while self.is_live:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        return self.result()

    def pause(self, reason: str = "Interrupted.") -> None:
        """Start no further run, and pause the live ones. It has no effect unless this handle drives the group."""
        if self.pause_reason and not self.pause_reason.done():
            self.pause_reason.set_result(reason)

    async def cancel(self) -> None:
        """Start no further run, and cancel the live ones. Raise `SwarmError` if the group is not live."""
        if not self.is_live:
            raise SwarmError(f"{self.id} is not live.")
        self.directory.cancellation_path.touch()
        while self.is_live:  # A run that was starting becomes live later.
            self.result()
            for run in [run for run in self.runs.values() if run.is_live]:
                with suppress(SwarmError):
                    await run.cancel()
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    def _is_driven_here(self) -> bool:
        return self.driver_task is not None and not self.driver_task.done()


def open_group(sources: Sequence[WorkspaceSource], group_id: str | None, environ: Mapping[str, str]) -> RunGroup:
    """Return the group whose id starts or ends with `group_id`, or else the latest group of `sources`.

    Raise `SwarmError` if there is none.
    """
    names = set(map(normalize_source, sources))
    for directory, manifest in iter_groups(environ):
        if group_id:
            is_match = directory.id.startswith(group_id) or directory.id.endswith(group_id)
        else:
            is_match = names in (set(manifest.sources), {entry.url or entry.workspace for entry in manifest.entries})
        if is_match:
            return RunGroup(directory, manifest, environ)
    raise SwarmError(f"There is no group {group_id}." if group_id else "No group has been run in these workspaces.")


def find_default_group(environ: Mapping[str, str]) -> RunGroup | None:
    """Return the latest group started in the working directory, unless a separate run has started there since."""
    for directory, manifest in iter_groups(environ):
        if manifest.working_directory == str(Path.cwd()):
            separate_run_ids = set(StateDirectory.from_workspace(Path.cwd()).list_run_ids()).difference(
                entry.run_id for entry in manifest.entries
            )
            is_latest = directory.id.removeprefix(GROUP_ID_PREFIX) > max(separate_run_ids, default="")
            return RunGroup(directory, manifest, environ) if is_latest else None
    return None
