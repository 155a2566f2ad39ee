"""Start and resume run groups: one plan or goal in several workspaces, under one budget."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from swarm_ray.actors.host_client import is_dashboard_address
from swarm_ray.api.group_driver import GroupDriver
from swarm_ray.api.run import Run
from swarm_ray.api.run_driver import GroupContext, RunDriver
from swarm_ray.api.run_group import RunGroup, open_group
from swarm_ray.api.run_setup import ImagePaths, PlanSource, read_plan, resolve_image_paths
from swarm_ray.api.swarm import Swarm, run_coroutine_blocking
from swarm_ray.api.workspace_list import (
    CLONES_DIRECTORY_NAME,
    WorkspaceSource,
    build_entries,
    clone_repository,
    normalize_source,
)
from swarm_ray.blackboard.messages import GroupSpec
from swarm_ray.config import PlanFile, load_settings
from swarm_ray.config.settings import apply_settings_edits, resolve_flag_paths, select_setting_variables
from swarm_ray.models.default_budget import apply_default_budget
from swarm_ray.reporting.group_result import GroupResult
from swarm_ray.schema.settings import Settings
from swarm_ray.store import RunDirectory
from swarm_ray.store.groups import GroupDirectory, GroupEntry, GroupManifest
from swarm_ray.utils.errors import SwarmError


class SwarmGroup:
    """Run one plan or goal in each of `workspaces`, which share the budget, the providers' rate limits and the slots.

    A workspace is a directory, a git URL, or a file that lists one of those on each line. Each gets an ordinary run in
    its own `.swarm/`. The other arguments are those of `Swarm`.
    """

    def __init__(
        self, workspaces: WorkspaceSource | Sequence[WorkspaceSource] = (), model: str | None = None, **options: Any
    ) -> None:
        sources = [workspaces] if isinstance(workspaces, str | os.PathLike) else workspaces
        self._sources = list(map(normalize_source, sources))
        self._options = Swarm(model, **options).options
        if self._options.workspace:
            raise SwarmError("`workspace` is not an argument of SwarmGroup. Pass the directories as `workspaces`.")

    def run(
        self,
        plan: PlanSource | None = None,
        *,
        goal: str | None = None,
        images: ImagePaths = (),
        follows: str | None = None,
    ) -> GroupResult:
        """Run a task file, a plan or a goal in every workspace.

        `follows` is the id of a group that this builds on. Its workspaces are the default.
        """
        return run_coroutine_blocking(self.arun(plan, goal=goal, images=images, follows=follows))

    async def arun(
        self,
        plan: PlanSource | None = None,
        *,
        goal: str | None = None,
        images: ImagePaths = (),
        follows: str | None = None,
    ) -> GroupResult:
        """Execute a group asynchronously, as `run` does synchronously. Cancelling this call pauses the group."""
        return await _wait_for_result(await self.start(plan, goal=goal, images=images, follows=follows))

    def resume(self, group_id: str | None = None) -> GroupResult:
        """Resume every run that has not succeeded, and start those that have not started."""
        return run_coroutine_blocking(self.aresume(group_id))

    async def aresume(self, group_id: str | None = None) -> GroupResult:
        """Resume a group asynchronously, as `resume` does synchronously. Cancelling this call pauses the group."""
        return await _wait_for_result(await self.reopen(group_id))

    def open(self, group_id: str | None = None) -> RunGroup:
        """Return a handle on a group, live or stored; by default the latest one of these workspaces."""
        return open_group(self._sources, group_id, self._options.environ)

    async def start(
        self,
        plan: PlanSource | None = None,
        *,
        goal: str | None = None,
        images: ImagePaths = (),
        follows: str | None = None,
    ) -> RunGroup:
        """Start a group and return its handle. It continues for as long as the current event loop is running."""
        directory = GroupDirectory.allocate(self._options.environ)
        previous = self.open(follows).manifest if follows else None
        if previous and not self._sources:
            sources, entries = previous.sources, previous.entries
        else:
            sources = self._sources
            entries = build_entries(sources, Path.cwd() / CLONES_DIRECTORY_NAME / directory.id)
        if previous:
            entries = _link_previous_runs(entries, previous)
        plan_file = read_plan(plan, goal, Path.cwd(), images)
        settings = self._load_settings(self._options.flags, directory, plan_file)
        manifest = GroupManifest(
            working_directory=str(Path.cwd()),
            sources=sources,
            entries=entries,
            plan=normalize_source(plan) if isinstance(plan, str | os.PathLike) else _dump_plan_file(plan_file),
            goal=goal,
            images=resolve_image_paths(images),
            flags=to_jsonable_python(resolve_flag_paths(self._options.flags)),
            config_path=self._get_config_path(),
            variables=select_setting_variables(self._options.environ),
            settings={},
            plan_settings=to_jsonable_python(plan_file.settings),
        )
        with ExitStack() as resources:
            resources.enter_context(directory.acquire_lock())
            return self._start_driver(RunGroup(directory, manifest, self._options.environ), settings, resources)

    async def reopen(self, group_id: str | None = None) -> RunGroup:
        """Resume a group and return its handle without waiting for completion."""
        group = self.open(group_id)
        directory = group.directory
        with ExitStack() as resources:
            resources.enter_context(directory.acquire_lock())
            manifest = group.manifest = directory.read_manifest()
            stored_settings = Settings.model_validate(manifest.settings)
            if isinstance(manifest.plan, str) and Path(manifest.plan).is_file():
                plan_file = read_plan(manifest.plan, manifest.goal, Path.cwd())
                plan_settings = to_jsonable_python(plan_file.settings)
                if plan_settings != manifest.plan_settings:
                    new_settings = self._load_settings(manifest.flags, directory, plan_file)
                    stored_settings = apply_settings_edits(
                        stored_settings, manifest.plan_settings, plan_settings, new_settings
                    )
                    manifest.plan_settings = plan_settings
            settings = self._load_settings(self._options.flags, directory, stored_settings=stored_settings)
            manifest.flags |= to_jsonable_python(resolve_flag_paths(self._options.flags))
            manifest.config_path = self._get_config_path() or manifest.config_path
            return self._start_driver(group, settings, resources)

    def _get_config_path(self) -> str | None:
        return normalize_source(self._options.config_path) if self._options.config_path else None

    def _load_settings(
        self,
        flags: Mapping[str, object],
        directory: GroupDirectory,
        plan_file: PlanFile | None = None,
        stored_settings: Settings | None = None,
    ) -> Settings:
        """Return the settings that no workspace's own file affects. Their budget and slots are the joint limits."""
        settings = load_settings(
            flags,
            directory.path,
            self._options.environ,
            plan_file=plan_file,
            config_path=self._options.config_path,
            stored_settings=stored_settings,
        )
        if is_dashboard_address(settings.remote_address or ""):
            raise SwarmError(
                "Several workspaces cannot share a budget through a dashboard's address. "
                "Give the command on a node of the cluster, with --address auto."
            )
        return apply_default_budget(settings)

    def _start_driver(self, group: RunGroup, settings: Settings, resources: ExitStack) -> RunGroup:
        """Store the manifest, and drive `group` in a background task that takes ownership of `resources`."""
        directory = group.directory
        group.manifest.settings = settings.model_dump(mode="json")
        shared_driver = RunDriver(directory.path, self._options.environ)
        resources.callback(shared_driver.release_resources)
        socket_path = shared_driver.start_shared_cluster(settings)
        directory.cancellation_path.unlink(missing_ok=True)
        directory.write_manifest(group.manifest)
        directory.register_driver(socket_path)
        resources.callback(directory.unregister_driver)
        spec = GroupSpec.create(directory.path, settings)

        async def launch_run(entry: GroupEntry) -> Run:
            def record_run(run_directory: RunDirectory) -> None:
                entry.run_id = run_directory.id
                directory.write_manifest(group.manifest)

            return await self._launch_run(entry, group.manifest, GroupContext(spec, shared_driver, record_run))

        owned_resources = resources.pop_all()
        driver = GroupDriver(group, settings, launch_run, redeliver="deliver" in self._options.flags)
        group.driver_task = asyncio.create_task(driver.execute_runs())
        group.driver_task.add_done_callback(lambda _: owned_resources.close())
        return group

    async def _launch_run(self, entry: GroupEntry, manifest: GroupManifest, context: GroupContext) -> Run:
        """Resume the run of `entry` with this object's settings, or start it with the manifest's."""
        workspace = Path(entry.workspace)
        if entry.url and not workspace.exists():
            await clone_repository(entry.url, workspace, self._options.environ)
        options = self._options
        if not entry.run_id:
            config_path = Path(manifest.config_path) if manifest.config_path else None
            options = replace(options, flags=manifest.flags, config_path=config_path)
        ask = options.ask
        approve = options.approve
        swarm = Swarm()
        swarm.options = replace(
            options,
            workspace=workspace.resolve(),
            environ={**options.environ, **manifest.variables},
            ask=ask and (lambda question: ask(f"In {workspace}: {question}")),
            approve=approve and (lambda question: approve(f"In {workspace}: {question}")),
            group_context=context,
        )
        if entry.run_id:
            return await swarm.reopen(entry.run_id)
        return await swarm.start(
            manifest.plan, goal=manifest.goal, images=manifest.images, follows=entry.previous_run_id or None
        )


def _dump_plan_file(plan_file: PlanFile) -> dict[str, Any]:
    return plan_file.plan.model_dump(mode="json", exclude_unset=True) | dict(to_jsonable_python(plan_file.settings))


def _link_previous_runs(entries: list[GroupEntry], previous_group: GroupManifest) -> list[GroupEntry]:
    """Return `entries`, each with the workspace and the run that `previous_group` has for the same path or URL."""
    previous_entries = {entry.url or entry.workspace: entry for entry in previous_group.entries}
    return [
        GroupEntry(previous.workspace, previous.url, previous_run_id=previous.run_id or previous.previous_run_id)
        if (previous := previous_entries.get(entry.url or entry.workspace))
        else entry
        for entry in entries
    ]


async def _wait_for_result(group: RunGroup) -> GroupResult:
    """Return the group's result. On cancellation, pause the group first."""
    try:
        return await group.wait()
    except asyncio.CancelledError:
        group.pause()
        await group.wait()
        raise
