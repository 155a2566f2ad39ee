"""Start and resume runs."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from swarm_ray.api import preflight
from swarm_ray.api.delivery import warn_about_workspace_edits
from swarm_ray.api.run import Run
from swarm_ray.api.run_driver import QuestionCallback, RunDriver
from swarm_ray.api.run_setup import (
    ImagePaths,
    PlanSource,
    SwarmOptions,
    create_run,
    find_edited_plan_file,
    load_validated_settings,
    prepare_resume,
    read_plan,
    report_ignored_plan_edit,
)
from swarm_ray.api.state_access import TrustedStateDirectory
from swarm_ray.config import load_settings
from swarm_ray.reporting.result import Result
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Plan
from swarm_ray.schema.settings import Settings
from swarm_ray.store import StateDirectory

type EventCallback = Callable[[ev.Event], object]


class Swarm:
    """Run plans and goals in a workspace.

    `settings` are those of `swarm.yaml`, plus `budget_tokens` and `budget_usd`, and override every file. `ask`
    answers a run's questions; with `attended`, they wait for `Run.answer`; with neither, a question pauses the
    run. `approve` decides confirmations before a run starts, such as for a workspace's risky settings. `tools`
    maps a role or member name to functions, which run in the members' processes, outside the sandbox.
    """

    def __init__(
        self,
        model: str | None = None,
        *,
        workspace: str | os.PathLike[str] | None = None,
        config: str | os.PathLike[str] | None = None,
        environ: Mapping[str, str] | None = None,
        ask: QuestionCallback | None = None,
        attended: bool = False,
        approve: preflight.ApprovalCallback | None = None,
        tools: Mapping[str, Sequence[Callable[..., Any]]] | None = None,
        **settings: Any,
    ) -> None:
        self.options = SwarmOptions(
            flags={name: value for name, value in {"model": model, **settings}.items() if value is not None},
            workspace=None if workspace is None else _expand_user(workspace).resolve(),
            config_path=None if config is None else _expand_user(config),
            environ=os.environ if environ is None else environ,
            approve=approve,
            ask=ask,
            attended=attended,
            tools=tools,
        )
        self._last_workspace: Path | None = None

    @property
    def workspace(self) -> Path:
        """The `workspace` argument, or else the last run's workspace, or else the working directory."""
        return self.options.workspace or self._last_workspace or Path.cwd()

    def settings(self) -> Settings:
        """Return the effective settings for a run, before any overrides from its task file."""
        options = self.options
        return load_settings(
            options.flags, self.workspace, options.environ, config_path=options.config_path, approve=options.approve
        )

    def validate(self, plan: PlanSource) -> Plan:
        """Return the plan as a run would read it, without starting anything. Raise `SwarmError` listing every error."""
        plan_file = read_plan(plan, None, self.options.workspace)
        load_validated_settings(plan_file, self.options)
        return plan_file.plan

    def run(
        self,
        plan: PlanSource | None = None,
        *,
        goal: str | None = None,
        images: ImagePaths = (),
        follows: str | None = None,
        on_event: EventCallback | None = None,
    ) -> Result:
        """Run a task file, a plan or a goal to its end.

        `images` are the paths of images for the models. `follows` is the id of a run that this one builds on.
        """
        return run_coroutine_blocking(self.arun(plan, goal=goal, images=images, follows=follows, on_event=on_event))

    async def arun(
        self,
        plan: PlanSource | None = None,
        *,
        goal: str | None = None,
        images: ImagePaths = (),
        follows: str | None = None,
        on_event: EventCallback | None = None,
    ) -> Result:
        """Execute a run asynchronously, as `run` does synchronously. Cancelling this call pauses the run."""
        return await _wait_for_result(await self.start(plan, goal=goal, images=images, follows=follows), on_event)

    def resume(
        self,
        run_id: str | None = None,
        *,
        answer: str | None = None,
        plan: PlanSource | None = None,
        on_event: EventCallback | None = None,
    ) -> Result:
        """Resume after a pause, a failure or a crash.

        An edited task file is read again; `plan` specifies a replacement plan.
        """
        return run_coroutine_blocking(self.aresume(run_id, answer=answer, plan=plan, on_event=on_event))

    async def aresume(
        self,
        run_id: str | None = None,
        *,
        answer: str | None = None,
        plan: PlanSource | None = None,
        on_event: EventCallback | None = None,
    ) -> Result:
        """Resume a run asynchronously, as `resume` does synchronously. Cancelling this call pauses the run."""
        return await _wait_for_result(await self.reopen(run_id, answer=answer, plan=plan), on_event)

    def open(self, run_id: str | None = None) -> Run:
        """Return a handle on a run, live or stored; by default the live run, or else the latest."""
        environ = self.options.environ
        return Run(
            self.workspace, TrustedStateDirectory.from_workspace(self.workspace, environ).find_run(run_id), environ
        )

    def runs(self) -> list[str]:
        """Return the ids of the workspace's runs, oldest first."""
        return StateDirectory.from_workspace(self.workspace).list_run_ids()

    async def start(
        self,
        plan: PlanSource | None = None,
        *,
        goal: str | None = None,
        images: ImagePaths = (),
        follows: str | None = None,
    ) -> Run:
        """Start a run and return its handle without waiting for completion.

        The run continues for as long as the current event loop is running.
        """
        plan_file = read_plan(plan, goal, self.options.workspace, images)
        self._last_workspace = plan_file.workspace
        settings, sandbox = load_validated_settings(plan_file, self.options)
        tools = self._serialize_tools(settings)
        previous = self.open(follows).state if follows else None
        with RunDriver(plan_file.workspace, self.options.environ, self.options.group_context) as driver:
            run_directory = await create_run(plan_file, settings, sandbox, previous, self.options, driver)
            run = Run(plan_file.workspace, run_directory, self.options.environ)
            return driver.start_run(run, self.options.ask, self.options.attended, tools)

    async def reopen(
        self, run_id: str | None = None, *, answer: str | None = None, plan: PlanSource | None = None
    ) -> Run:
        """Resume a run and return its handle without waiting for completion.

        A run that has succeeded is not executed again, and is delivered if it is still undelivered.
        """
        run = self.open(run_id)
        tools = self._serialize_tools(run.state.settings)
        has_edits = answer is not None or bool(plan or find_edited_plan_file(run.state, self.workspace))
        with RunDriver(self.workspace, self.options.environ, self.options.group_context) as driver:
            driver.join_stored_group(run, self.options.flags)
            if not await driver.reattach_remote_run(run, self.options.flags, has_edits=has_edits):
                with run.edit_state() as state:
                    await prepare_resume(state, self.workspace, answer, plan, self.options, driver)
                    report_ignored_plan_edit(state, self.workspace)
                    await warn_about_workspace_edits(state, self.workspace)
            return driver.start_run(run, self.options.ask, self.options.attended, tools)

    def _serialize_tools(self, settings: Settings) -> bytes:
        if not self.options.tools:
            return b""
        from swarm_ray.agent.tools.functions import serialize_tools
        from swarm_ray.pipeline import steps  # noqa: F401 (registers the built-in tools, whose names are reserved)

        return serialize_tools(self.options.tools, settings)


async def _wait_for_result(run: Run, on_event: EventCallback | None) -> Result:
    """Pass the events to `on_event`, and return the result. On cancellation or an error, pause the run first."""
    try:
        if on_event:
            async for event in run.stream():
                on_event(event)
        return await run.wait()
    except BaseException:
        if run.is_live:
            await run.pause()
            await run.wait()
        raise


def _expand_user(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (never raises)


def run_coroutine_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` to completion, in another thread if this one already has a running loop, as in a notebook."""
    if asyncio._get_running_loop() is None:
        return asyncio.run(coroutine)
    task_future: Future[asyncio.Task[T]] = Future()

    async def await_coroutine() -> T:
        task_future.set_result(asyncio.create_task(coroutine))
        return await task_future.result()

    with ThreadPoolExecutor(1) as pool:
        result_future = pool.submit(asyncio.run, await_coroutine())
        try:
            return result_future.result()
        except BaseException:
            with suppress(RuntimeError):  # The task's loop is already closed.
                (task := task_future.result()).get_loop().call_soon_threadsafe(task.cancel)
            raise
