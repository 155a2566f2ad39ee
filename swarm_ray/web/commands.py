"""Commands sent from the page. This process is the driver of any run that it resumes or starts."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from swarm_ray.api import Run, Swarm
from swarm_ray.api.branch_delivery import get_default_branch
from swarm_ray.api.questions import answer_open_question
from swarm_ray.schema import events as ev
from swarm_ray.utils.errors import SwarmError
from swarm_ray.web.delivery import select_follow_up_source

# A follow-up plans its own tasks, and asks again for what `yes` and `allow` approved.
_UNINHERITED_SETTINGS = {"pipeline", "task_models", "trust_plan", "deliver", "branch", "yes", "allow"}
_UNINHERITED_PLAN_FIELDS = {"goal", "images", "tasks", "workspace", "acceptance", "assumptions", "budget", "pipeline"}


class ApplyRequest(Struct, forbid_unknown_fields=True):
    """The options of `Run.apply`. `commit` is the one that the page showed."""

    commit: str
    partial: bool = False
    merge: bool = False
    branch: str = ""
    pull_request: bool = False
    allow_deletions: bool = False
    allow_uncommitted_files: bool = False
    allow_unpushed_commits: bool = False


class RunController:
    """Answers, resumes and delivers runs. `create_swarm(**settings)` returns a `Swarm` for the workspace."""

    def __init__(self, create_swarm: Callable[..., Swarm]) -> None:
        self.errors_by_run_id: dict[str, str] = {}
        self._create_swarm = create_swarm
        self._driven_runs: dict[str, Run] = {}

    async def answer_question(self, run: Run, key: str, text: str) -> None:
        await answer_open_question(run, key, text, lambda answer: self.resume_run(run, answer=answer))

    async def resume_run(
        self, run: Run, *, answer: str | None = None, budget_tokens: int | None = None, budget_usd: float | None = None
    ) -> None:
        swarm = self._create_swarm(
            workspace=run.workspace, attended=True, budget_tokens=budget_tokens, budget_usd=budget_usd
        )
        self._track_run(await swarm.reopen(run.id, answer=answer))

    async def apply_run(self, run: Run, request: ApplyRequest) -> list[str]:
        """Deliver the work of `run`, and return the resulting notices. Raise `SwarmError` if it is refused."""
        handle = self._open_new_handle(run)
        if request.commit != handle.state.deliverable_commit:
            raise SwarmError("The run's work has changed since the page showed it. Review it again.")
        event_count = len(handle.events)
        await handle.apply(
            partial=request.partial,
            merge=request.merge,
            branch=request.branch,
            pull_request=request.pull_request,
            allow_deletions=request.allow_deletions,
            allow_uncommitted_files=request.allow_uncommitted_files,
            allow_unpushed_commits=request.allow_unpushed_commits,
        )
        return [event.text for event in handle.events[event_count:] if isinstance(event, ev.Noticed)]

    async def undo_run(self, run: Run) -> None:
        await self._open_new_handle(run).undo()

    async def start_follow_up(self, run: Run, commit: str, goal: str) -> Run:
        """Start a run for `goal` on the work of `run`, with its settings, grants and checks. It delivers nothing."""
        state = run.state
        settings = state.settings.model_dump(mode="json", exclude_defaults=True, exclude=_UNINHERITED_SETTINGS)
        plan = state.plan.model_dump(mode="json", exclude_defaults=True, exclude=_UNINHERITED_PLAN_FIELDS)
        if not goal.strip():
            raise SwarmError("The request is empty. Say what to change.")
        swarm = self._create_swarm(workspace=run.workspace, attended=True, deliver="none", **settings)
        swarm.validate(plan | {"goal": goal})
        branch = get_default_branch(state) if select_follow_up_source(state) == "branch" else ""
        await self.apply_run(run, ApplyRequest(commit, partial=not state.accepted_commit, branch=branch))
        follow_up = await swarm.start(plan, goal=goal, follows=run.id)
        self._track_run(follow_up)
        return follow_up

    async def close(self) -> None:
        live_runs = [run for run in self._driven_runs.values() if run.is_live]
        await asyncio.gather(*(run.pause("The page's server was stopped.") for run in live_runs))
        await asyncio.gather(*(run.wait() for run in live_runs))

    def _open_new_handle(self, run: Run) -> Run:
        """Return another handle on `run`, since a failed delivery invalidates the one that it used."""
        return self._create_swarm(workspace=run.workspace).open(run.id)

    def _track_run(self, run: Run) -> None:
        self.errors_by_run_id.pop(run.id, None)
        if run.driver_task:
            self._driven_runs[run.id] = run
            run.driver_task.add_done_callback(partial(self._handle_driver_exit, run))

    def _handle_driver_exit(self, run: Run, driver_task: asyncio.Task[None]) -> None:
        if self._driven_runs.get(run.id) is run:
            del self._driven_runs[run.id]
        if not driver_task.cancelled() and (error := driver_task.exception()):
            self.errors_by_run_id[run.id] = str(error)
