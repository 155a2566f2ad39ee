"""Drive a run group: start the queued runs as slots become free, until the queue is empty or the group stops."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from loguru import logger

from swarm_ray.actors.host_client import HostExitedError
from swarm_ray.api.run import Run
from swarm_ray.api.run_group import RunGroup
from swarm_ray.reporting.group_report import describe_run_outcome
from swarm_ray.reporting.redaction import Redactor
from swarm_ray.reporting.result import Result
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Budget
from swarm_ray.schema.settings import Settings
from swarm_ray.store.groups import GroupEntry
from swarm_ray.utils.errors import SwarmError

CANARY_RUN_COUNT = 3

type RunLauncher = Callable[[GroupEntry], Awaitable[Run]]


class GroupDriver:
    """Executes the unfinished runs of `group`, at most `settings.slots` at once.

    Until a run has ended without failing, only `CANARY_RUN_COUNT` runs start. `launch_run` starts or resumes the run
    of an entry. With `redeliver`, runs that have succeeded are resumed too, which delivers them in the new mode.
    """

    def __init__(self, group: RunGroup, settings: Settings, launch_run: RunLauncher, *, redeliver: bool) -> None:
        self._redeliver = redeliver
        self._group = group
        self._settings = settings
        self._launch_run = launch_run
        self._live_runs: dict[asyncio.Task[None], Run | None] = {}  # None while the run is being launched.
        self._has_canary_passed = False
        self._is_stopping = False
        self._logged_warnings: set[str] = set()
        self._pause_reason = group.pause_reason = asyncio.Future[str]()

    async def execute_runs(self) -> None:
        queue = self._list_unfinished_entries()
        started_count = 0
        pause_task = asyncio.create_task(self._pause_runs_on_request())
        try:
            while True:
                while queue and self._can_start_run(started_count):
                    started_count += 1
                    self._live_runs[asyncio.create_task(self._execute_run(queue.popleft()))] = None
                if not self._live_runs:
                    break
                done_tasks, _ = await asyncio.wait(self._live_runs, return_when=asyncio.FIRST_COMPLETED)
                for task in done_tasks:
                    del self._live_runs[task]
                    if not task.cancelled():
                        task.result()
        finally:
            pause_task.cancel()
            driver_tasks = [run.driver_task for run in self._live_runs.values() if run and run.driver_task]
            if remaining_tasks := [*self._live_runs, *driver_tasks]:
                for task in remaining_tasks:
                    task.cancel()
                await asyncio.wait(remaining_tasks)
        if queue and not (self._has_canary_passed or self._is_stopping):
            logger.info("None of the first {} runs passed, so {} did not start.", started_count, len(queue))

    def _list_unfinished_entries(self) -> deque[GroupEntry]:
        """Return the entries to execute: interrupted runs first, then new ones, then failed ones."""
        ranked_entries = []
        for entry in self._group.manifest.entries:
            result = self._group.get_entry_result(entry)
            if result.status == "succeeded":
                self._has_canary_passed = True
                if not (run := self._group.runs.get(Path(entry.workspace))):  # It has been deleted.
                    continue
                # A crash can separate success from delivery. A delivery that the user undid is not repeated.
                if not self._redeliver and (run.state.settings.deliver == "none" or _was_delivered(result)):
                    continue
            ranked_entries.append(({"pending": 1, "failed": 2}.get(result.status, 0), entry))
        return deque(entry for _, entry in sorted(ranked_entries, key=lambda pair: pair[0]))

    def _can_start_run(self, started_count: int) -> bool:
        if self._pause_reason.done() or self._group.directory.cancellation_path.exists():
            self._is_stopping = True
        return (
            not self._is_stopping
            and len(self._live_runs) < self._settings.slots
            and (self._has_canary_passed or started_count < CANARY_RUN_COUNT)
        )

    async def _execute_run(self, entry: GroupEntry) -> None:
        """Launch the run of `entry` and wait for its end. An error is recorded in `entry`, and affects no other run."""
        group = self._group
        workspace = Path(entry.workspace)
        entry.error = ""
        try:
            run = group.runs[workspace] = await self._launch_run(entry)
            self._live_runs[_get_current_task()] = run
            logger.info("{}: started run {}", workspace.name, run.id)
            self._log_start_warnings(run)
            await run.wait()
            run.driver_task = None  # Another process may resume it later.
        except Exception as error:
            entry.error = str(error) if isinstance(error, SwarmError | OSError) else repr(error)
            if isinstance(error, HostExitedError):
                self._is_stopping = True
            group.runs.pop(workspace, None)
            group.directory.write_manifest(group.manifest)
        result = group.get_entry_result(entry)
        logger.info("{}: {}. {}", workspace.name, result.status, describe_run_outcome(result))
        if result.status in ("succeeded", "paused") and result.cause not in ("provider", "setup", "crash"):
            self._has_canary_passed = True
        if result.cause == "interrupt" or (
            result.cause == "budget" and is_joint_budget_exhausted(group.runs[workspace], self._settings.budget)
        ):
            self._is_stopping = True

    def _log_start_warnings(self, run: Run) -> None:
        """Log the warnings that `run` has stored so far, except those already logged for another run."""
        for notice in run.state.notices:
            if notice.topic == "warning" and notice.text not in self._logged_warnings:
                self._logged_warnings.add(notice.text)
                logger.warning("{}: {}", run.workspace.name, Redactor(run.state, run.workspace)(notice.text))

    async def _pause_runs_on_request(self) -> None:
        reason = await self._pause_reason
        for task in [task for task, run in self._live_runs.items() if run is None]:
            task.cancel()
        with suppress(SwarmError):
            await asyncio.gather(*(run.pause(reason) for run in self._live_runs.values() if run))


def is_joint_budget_exhausted(run: Run, budget: Budget) -> bool:
    """Return whether `run` has paused because it needs more than the joint `budget`."""
    required_tokens, required_usd = run.state.end_event.needs if run.state.end_event else (0, 0)
    return bool((budget.tokens and required_tokens > budget.tokens) or (budget.usd and required_usd > budget.usd))


def _was_delivered(result: Result) -> bool:
    return any(isinstance(event, ev.Delivered) for event in result.events)


def _get_current_task() -> asyncio.Task[None]:
    task = asyncio.current_task()
    assert task
    return task
