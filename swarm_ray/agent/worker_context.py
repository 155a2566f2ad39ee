"""The state and services of one worker actor during one run."""

import asyncio
import os
from pathlib import Path
from typing import NoReturn

from loguru import logger
from msgspec.structs import replace
from platformdirs import user_cache_path

from swarm_ray.agent.check_admission import CheckAdmissionClient
from swarm_ray.blackboard.client import BlackboardClient
from swarm_ray.blackboard.messages import DashboardReporter, JoinResponse, RunConfig, WorkerIdentity
from swarm_ray.blackboard.remote_nodes import ReceivedCommitLog
from swarm_ray.blackboard.resources import to_resource_requirements
from swarm_ray.config.guidance import Guidance, read_guidance
from swarm_ray.models import ModelClient
from swarm_ray.models.images import get_images
from swarm_ray.models.model_selection import ModelCandidates, RoutingInfo
from swarm_ray.sandbox.toolchains import SYSTEM_DIRECTORIES
from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import PLAN_IMAGES_CONVERSATION_ID, Image
from swarm_ray.schema.plan import Plan, Task
from swarm_ray.schema.settings import Settings
from swarm_ray.store import StateDirectory
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.file_locks import acquire_lock_async
from swarm_ray.utils.hashing import compute_digest
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.verification.environment import NodeEnvironment
from swarm_ray.verification.result_cache import ResultStore
from swarm_ray.workspace import Snapshot
from swarm_ray.workspace.history import HistoryCache


class WorkerContext:
    """A worker's identity, blackboard client, model client and node environment, shared by all its slots."""

    def __init__(
        self,
        identity: WorkerIdentity,
        join_response: JoinResponse,
        blackboard: BlackboardClient,
        display: DashboardReporter,
    ) -> None:
        launch_spec = join_response.launch_spec
        if join_response.is_local:
            state_directory = StateDirectory.from_workspace(launch_spec.workspace)
            environ = launch_spec.environ
        else:
            state_directory = StateDirectory(
                user_cache_path("swarm-ray") / "nodes" / compute_digest(str(launch_spec.workspace))
            )
            environ = {**os.environ, **launch_spec.environ}
        self.node = NodeEnvironment(
            lambda: blackboard.run_config,
            _get_sandbox_workspace_path(join_response, state_directory),
            state_directory,
            environ,
            fetch_commit=self._fetch_commit,
            on_setup_failure=lambda reason: self.stop_run("failed", reason, "setup"),
            result_store=ResultStore(
                blackboard.results.acquire_entry,
                lambda request, entry: blackboard.call_nowait(blackboard.results.release_entry, request, entry),
            ),
            admit_check=CheckAdmissionClient(blackboard).admit_check,
        )
        self.display = display
        self.identity = identity
        self.blackboard = blackboard
        self.launch_spec = replace(launch_spec, environ=environ)
        self.is_local = join_response.is_local
        self.needs_model = join_response.needs_model
        self.model_client = ModelClient(self.launch_spec.environ)
        self.tool_support_by_model: dict[str, bool] = {}
        self.route_cache: dict[ModelCandidates, dict[str, RoutingInfo]] = {}
        # A role runs one conversation at a time, so that its mail has a single recipient.
        self.conversation_lock = asyncio.Lock()
        self._plan_images: tuple[Image, ...] = ()
        self._fetched_commits: set[str] = set()
        self._fetch_lock = asyncio.Lock()
        self._has_workspace_dependencies: bool | None = None

    @property
    def run_config(self) -> RunConfig:
        return self.blackboard.run_config

    @property
    def plan(self) -> Plan:
        return self.run_config.plan

    @property
    def settings(self) -> Settings:
        return self.run_config.settings

    async def close(self) -> None:
        self.node.checkouts.close()
        await self.model_client.aclose()

    async def stop_run(self, status: ev.EndStatus, reason: str = "", cause: ev.EndCause = "") -> NoReturn:
        """Ask the blackboard to end the run, and block until the shutdown cancels this task."""
        self.blackboard.call_nowait(self.blackboard.run.stop_run, ev.Ended(status, reason, cause))
        await asyncio.Future[NoReturn]()

    def emit_notice(self, notice: ev.Noticed) -> None:
        self.blackboard.call_nowait(self.blackboard.run.emit_notice, notice)

    def emit_warning(self, text: str, task_name: str = "") -> None:
        """Emit the warning `text`, at most once per run."""
        self.emit_notice(ev.Noticed("warning", text, task_name, key=text))

    async def load_plan_images(self) -> tuple[Image, ...]:
        """Return the images that were stored when the run started."""
        if self.run_config.start_event.plan.images and not self._plan_images:
            [[message]] = await self.blackboard.transcripts.get_transcripts([PLAN_IMAGES_CONVERSATION_ID])
            self._plan_images = get_images(message)
        return self._plan_images

    async def load_guidance(self, task: Task | None = None) -> Guidance:
        """Read the current rules and lessons, and the skills that match `task`, on the workspace's node.

        Pauses the run if they cannot be read.
        """
        try:
            if self.is_local:
                guidance = await read_guidance(self.launch_spec.workspace, self.plan, self.settings, task)
            else:
                guidance = await self.blackboard.run.get_guidance(task)
        except SwarmError as error:
            await self.stop_run("paused", str(error), "rules")
        if task and guidance.skills:
            self.blackboard.call_nowait(self.blackboard.run.record_prompt_skills, task.name, tuple(guidance.skills))
        return guidance

    async def _fetch_commit(self, commit: str) -> None:
        """On a remote node, import `commit` into the local repository: the snapshot once, then only increments."""
        if self.is_local or commit in self._fetched_commits:
            return
        async with self._fetch_lock, acquire_lock_async(self.node.state_directory.path / "fetch.lock"):
            if not await self.node.repo.has_commit(commit):
                received_commits = ReceivedCommitLog(self.node.state_directory)
                bundle = await self.blackboard.run.create_bundle(commit, received_commits.read_commits())
                await self.node.repo.import_bundle(bundle)
                received_commits.add_commits([commit])
                logger.info("Fetched {} in {:,} bytes", commit[:10], len(bundle))
            if not self._fetched_commits:
                await self._fetch_history()
            self._fetched_commits.add(commit)

    async def _fetch_history(self) -> None:
        """Import the user's git history for the checkouts of this remote node, except the parts that it has."""
        start_event = self.run_config.start_event
        if start_event.history_commit:
            cache = HistoryCache(self.node.repo.git)
            known_paths = frozenset(await wrap_in_thread(cache.list_object_files)())
            transfer = await self.blackboard.run.export_history(known_paths)
            snapshot = Snapshot(start_event.snapshot, start_event.ignore_rules, start_event.history_commit)
            await wrap_in_thread(cache.import_transfer)(snapshot, transfer)

    async def run_checks(self, task: Task, commit: str, *, is_background: bool = False) -> tuple[ev.CheckResult, ...]:
        """Run the checks of `task` on a clean checkout of `commit`, on any node that has capacity for them.

        Checks with `is_background` start only while no other checks wait. Cancelling the call stops the checks.
        """
        outcome = await self.blackboard.checks.run_checks(task, commit, is_background, await self._is_portable(task))
        assert isinstance(outcome, tuple)  # The client raises a response that is an exception.
        return outcome

    async def _is_portable(self, task: Task) -> bool:
        """Return whether another node can get the commits of this one, and all that the checks of `task` use."""
        grants = self.node.get_grants(task)
        resources = task.resources or self.settings.resources
        if not self.is_local or grants.expose or grants.host_ports or to_resource_requirements(resources):
            return False
        if self._has_workspace_dependencies is None:
            sandbox = await self.node.load_sandbox()
            self._has_workspace_dependencies = await wrap_in_thread(lambda: sandbox.has_workspace_dependencies)()
        return bool(self.plan.setup_commands) or not self._has_workspace_dependencies


def _get_sandbox_workspace_path(join_response: JoinResponse, state_directory: StateDirectory) -> Path:
    """Return the path at which sandboxed commands see their checkout.

    This is the user's workspace path, unless it would have to be created in a system directory of this node.
    """
    launch_spec = join_response.launch_spec
    if join_response.is_local and launch_spec.original_workspace is None:
        return launch_spec.workspace
    path = launch_spec.original_workspace or launch_spec.workspace
    return (
        path
        if path.exists() or set(path.parents).isdisjoint(SYSTEM_DIRECTORIES)
        else state_directory.path / "workspace"
    )
