"""Drive a run: hold the workspace lock, the host process and any local model server until it ends."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python

from swarm_ray import models
from swarm_ray.actors.host_client import HostClient, HostExitedError, check_cluster_reachable, is_dashboard_address
from swarm_ray.actors.protocol import Cluster
from swarm_ray.api.delivery import deliver_run_if_succeeded
from swarm_ray.api.preflight import is_local_model
from swarm_ray.api.run import Run
from swarm_ray.api.state_access import TrustedStateDirectory
from swarm_ray.blackboard import queries
from swarm_ray.blackboard.messages import GroupSpec, LaunchSpec
from swarm_ray.blackboard.resources import PoolConfig
from swarm_ray.blackboard.usage_records import write_usage_record
from swarm_ray.config import load_settings
from swarm_ray.schema import events as ev
from swarm_ray.schema.settings import ModelOptions, Settings
from swarm_ray.store import RunDirectory
from swarm_ray.store.groups import iter_groups
from swarm_ray.utils.errors import SwarmError

if TYPE_CHECKING:
    from swarm_ray.api.remote.mirror import RemoteHostClient

type QuestionCallback = Callable[[str], str | Awaitable[str]]
_ENDPOINT_FIELDS = {"base_url", "api_key_env"}


@dataclass(frozen=True)
class GroupContext:
    """What a group's driver provides to one of its runs.

    `shared_driver` owns the host and the local models. `record_run` must be called before the run spends anything.
    """

    spec: GroupSpec
    shared_driver: RunDriver
    record_run: Callable[[RunDirectory], None]


class RunDriver:
    """The owner of a run's resources.

    The `with` block releases them, unless `start_run` has taken ownership of them.
    """

    def __init__(self, workspace: Path, environ: Mapping[str, str], group: GroupContext | None = None) -> None:
        self._workspace = workspace
        self._environ = dict(environ)
        self._resources = ExitStack()
        self._host: HostClient | RemoteHostClient | None = None
        self._group = group
        self._group_spec = group.spec if group else None
        self._local_model_tasks: dict[str, asyncio.Task[tuple[ModelOptions, dict[str, str]]]] = {}

    def __enter__(self) -> RunDriver:
        self._resources.enter_context(
            TrustedStateDirectory.from_workspace(self._workspace, self._environ).acquire_lock()
        )
        return self

    def __exit__(self, *_: object) -> None:
        self.release_resources()

    def release_resources(self) -> None:
        self._resources.close()

    def join_stored_group(self, run: Run, flags: Mapping[str, object]) -> None:
        """If `run` belongs to a group and is resumed alone, lock the group and apply its joint budget.

        A budget in `flags` becomes the joint one. Raise `SwarmError` if another driver holds the lock.
        """
        for directory, manifest in () if self._group else iter_groups(self._environ):
            if any(entry.run_directory == run.directory for entry in manifest.entries):
                self._resources.enter_context(directory.acquire_lock())
                manifest = directory.read_manifest()
                budget_flags = {name: value for name, value in flags.items() if name.startswith("budget") and value}
                settings = Settings.model_validate(manifest.settings)
                if budget_flags:
                    settings = load_settings(budget_flags, directory.path, self._environ, stored_settings=settings)
                    manifest.settings = settings.model_dump(mode="json")
                    manifest.flags |= to_jsonable_python(budget_flags)
                for entry in manifest.entries:
                    if entry.run_directory == run.directory:
                        entry.error = ""
                directory.write_manifest(manifest)
                self._group_spec = GroupSpec.create(directory.path, settings)

    def start_shared_cluster(self, settings: Settings) -> Path:
        """Start the host that the runs of a group share, and return the path of its socket."""
        self.start_cluster(settings)
        assert self._host
        return self._host.socket_path

    def start_cluster(self, settings: Settings) -> None:
        """Find, start or connect to a host. The cluster starts in the background while the caller continues."""
        if self._group_spec and is_dashboard_address(settings.remote_address or ""):
            raise SwarmError("A run of a group cannot share its budget through a dashboard's address.")
        if self._group:
            group_settings = self._group.spec.settings
            role_requirements = PoolConfig.from_settings(group_settings, ()).role_requirements
            if (
                settings.remote_address != group_settings.remote_address
                or PoolConfig.from_settings(settings, ()).role_requirements != role_requirements
            ):
                raise SwarmError(
                    "The runs of a group share one cluster, but this one has its own `address` or role `resources`. "
                    "Set those for the whole group, with --config."
                )
            self._host = self._group.shared_driver._host
        elif settings.remote_address:
            self._connect_to_cluster(settings.remote_address, settings)
        elif warm_host := HostClient.find_warm_host(self._environ):
            self._host = warm_host
        else:
            self._host = HostClient.start_process(self._environ, is_warm=settings.keep_cluster)
            if settings.keep_cluster:
                self._host.detach_process(self._environ)
            self._resources.callback(self._host.close)

    async def reattach_remote_run(self, run: Run, flags: Mapping[str, object], *, has_edits: bool) -> bool:
        """Return whether `run` is still executing on a remote cluster, and can be reattached without changes.

        Otherwise its job is stopped and the local log is synchronized. A changed setting in `flags`, or `has_edits`,
        forces the job to stop.
        """
        if not run.job_handle_path.exists():
            return False
        from swarm_ray.api.remote.mirror import JobHandle, discard_remote_job

        job_handle = JobHandle.from_run(run)
        stored_settings = dict(run.state.settings)
        changed_settings = {name for name, value in flags.items() if value not in (None, stored_settings.get(name))}
        client = self._create_remote_client(job_handle.address)
        try:
            if await client.is_job_running(job_handle) and not (has_edits or changed_settings):
                self._host = client
                return True
            await client.pause_job_and_sync_log(job_handle, run)
        except SwarmError as error:
            if "address" not in changed_settings:
                raise SwarmError(f"{error} To continue without it, give another --address, or `local`.") from None
            with run.directory.open_log_for_writing() as log:
                discard_remote_job(run, log, error)
        return False

    def _connect_to_cluster(self, address: str, settings: Settings) -> None:
        if local_model := next(filter(is_local_model, settings.model_names), None):
            raise SwarmError(
                f"A cluster's nodes cannot reach {local_model}. Serve it where they can, and give --base-url."
            )
        check_cluster_reachable(address)
        if is_dashboard_address(address):
            self._host = self._create_remote_client(address)
        else:
            self._host = HostClient.start_process(self._environ, address=address)
            self._resources.callback(self._host.close)

    def _create_remote_client(self, address: str) -> RemoteHostClient:
        from swarm_ray.api.remote.mirror import RemoteHostClient

        client = RemoteHostClient(address, self._environ)
        self._resources.callback(client.close)
        return client

    async def serve_local_models(self, settings: Settings) -> Settings:
        """Download and start the local models. Return `settings` with their current URLs and key variables."""
        served_models = {}
        for name in filter(is_local_model, settings.model_names):
            options, api_keys = await (self._group.shared_driver if self._group else self)._serve_local_model(name)
            overrides = settings.models[name].model_dump(exclude_defaults=True) if name in settings.models else {}
            endpoint = options.model_dump(include=_ENDPOINT_FIELDS)
            served_models[name] = options.model_validate(options.model_dump() | overrides | endpoint)
            self._environ |= api_keys
        return settings.model_copy(update={"models": settings.models | served_models})

    def _serve_local_model(self, name: str) -> asyncio.Task[tuple[ModelOptions, dict[str, str]]]:
        """Return the task that starts the model `name` once, and results in its options and API keys."""
        if name not in self._local_model_tasks:
            startup = self._enter_context_in_thread(models.serve_local_model(name))
            self._local_model_tasks[name] = asyncio.create_task(startup)
        return self._local_model_tasks[name]

    async def _enter_context_in_thread[T](self, context: AbstractContextManager[T]) -> T:
        """Enter a blocking `context` in a thread, and exit it with the driver's other resources.

        The event loop is not blocked. Cancellation takes effect immediately. The thread cannot be stopped, so after a
        cancellation the thread exits `context`.
        """

        def exit_context(future: Future[T]) -> None:
            if future.exception() is None:
                context.__exit__(None, None, None)

        enter_future = _call_in_daemon_thread(context.__enter__)
        self._resources.callback(enter_future.add_done_callback, exit_context)
        return await asyncio.wrap_future(enter_future)

    def start_run(self, run: Run, ask: QuestionCallback | None, attended: bool, tools: bytes = b"") -> Run:
        """Start driving `run` in a background task, which releases the driver's resources when it ends."""
        directory = run.directory
        if self._group:
            self._group.record_run(directory)
        resources = self._resources.pop_all()
        pool_config = PoolConfig.from_settings(run.state.settings, queries.list_tasks(run.state))
        launch = LaunchSpec(
            workspace=self._workspace,
            run_directory=directory.path,
            environ=self._environ,
            attended=attended or ask is not None,
            serialized_tools=tools,
            pool_config=pool_config,
            group=self._group_spec,
        )
        if self._host:
            directory.register_driver(self._host.socket_path)
            resources.callback(directory.unregister_driver)
        run.driver_task = asyncio.create_task(self._execute_and_finalize_run(run, launch, ask))
        run.driver_task.add_done_callback(lambda _: resources.close())
        return run

    async def _execute_and_finalize_run(self, run: Run, launch: LaunchSpec, ask: QuestionCallback | None) -> None:
        """Execute the run on the host, record a host crash, then deliver the work and save the report."""

        def record_cluster(cluster: Cluster) -> None:
            run.cluster = cluster

        crash_event = None
        if self._host:
            answer_task = asyncio.create_task(_answer_questions(run, ask)) if ask else None
            try:
                host = self._host
                if error := await (
                    host.execute_run(launch, record_cluster)
                    if isinstance(host, HostClient)
                    else host.execute_run(run, launch, record_cluster)
                ):
                    raise SwarmError(f"{error} Nothing is lost: fix that, then run `swarm-ray resume`.")
            except HostExitedError as exit_error:
                if run.cluster is None or run.job_handle_path.exists():
                    raise
                crash_event = ev.Ended("paused", str(exit_error), "crash")
            finally:
                if answer_task:
                    answer_task.cancel()
        with run.edit_state() as state:
            if crash_event and state.end_event is None:
                state.release_orphaned_resources()
                state.emit_event(crash_event)
            await deliver_run_if_succeeded(state, self._workspace, self._environ)
        if launch.group:
            write_usage_record(launch.group.directory, state, has_succeeded=state.status == "succeeded")
        if (state.settings.pipeline or state.start_event.pipeline) not in ("dag", "plan"):
            from swarm_ray.reporting.report import save_report

            with suppress(OSError):  # The report can be rebuilt from the log.
                save_report(run)


async def _answer_questions(run: Run, ask: QuestionCallback) -> None:
    """Answer each new question with `ask`. Without an answer, pause the run, so that `resume` can give one."""
    handled_keys = set()
    async for _ in run.stream(max(0, len(run.events) - 1)):
        for open_question in run.state.open_questions:
            if open_question.key in handled_keys:
                continue
            handled_keys.add(open_question.key)
            try:
                answer = await _get_answer(ask, open_question.question)
            except Exception as error:
                await run.pause(f"The question got no answer: {error!r}")
                return
            with suppress(SwarmError):
                await (run.answer(answer) if answer.strip() else run.pause("The question got no answer."))


async def _get_answer(ask: QuestionCallback, question: str) -> str:
    answer = await asyncio.wrap_future(_call_in_daemon_thread(lambda: ask(question)))
    return await answer if inspect.isawaitable(answer) else answer


def _call_in_daemon_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` in a daemon thread, so that a pending prompt or download never blocks the process's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future
