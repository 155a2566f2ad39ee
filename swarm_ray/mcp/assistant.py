"""The state of an MCP client's session. The assistant plans and controls runs, but cannot grant permissions."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from swarm_ray.api.branch_delivery import UNCOMMITTED_FILES_KIND, UNPUSHED_COMMITS_KIND, describe_uncommitted_paths
from swarm_ray.api.questions import answer_open_question
from swarm_ray.api.run import Run
from swarm_ray.api.swarm import Swarm
from swarm_ray.blackboard import queries
from swarm_ray.config.settings_layers import resolve_path
from swarm_ray.config.validation import parse_plan
from swarm_ray.mcp import permission_requests
from swarm_ray.mcp.permission_requests import PermissionRequest
from swarm_ray.models.default_budget import apply_default_budget
from swarm_ray.models.model_selection import require_configured_models
from swarm_ray.schema.plan import Budget, Plan, Task
from swarm_ray.schema.settings import ALLOWABLE_PERMISSION_KINDS
from swarm_ray.utils.errors import SwarmError, suggest_closest_match

POLL_INTERVAL_SECONDS = 0.05
_NON_SETTING_OPTIONS = ("workspace", "environ", "ask", "attended", "approve", "tools")


@dataclass(frozen=True)
class ProposedAction:
    """A deferred action. Call `execute` only after the user has approved all `permission_requests`."""

    permission_requests: list[PermissionRequest]
    execute: Callable[[], Awaitable[Run | None]]


class AssistantSession:
    """Holds the draft plan and the run handles of one MCP client."""

    def __init__(self, options: Mapping[str, Any], allowed_kinds: Collection[str] = ()) -> None:
        """Initialize the session with the user's `Swarm` `options`.

        `allowed_kinds` lists the permission kinds that require no prompt.
        """
        for kind in allowed_kinds:
            if kind not in ALLOWABLE_PERMISSION_KINDS:
                hint = (
                    suggest_closest_match(kind, ALLOWABLE_PERMISSION_KINDS)
                    or f" Choose from {', '.join(ALLOWABLE_PERMISSION_KINDS)}."
                )
                raise SwarmError(f'--allow does not take "{kind}".{hint}')
        self.draft_plan: Plan | None = None
        self.last_executed_run_id: str | None = None
        self.workspace = Swarm(**options).workspace.resolve()
        if not self.workspace.is_dir():
            raise SwarmError(f"The workspace {self.workspace} is not an existing directory.")
        self._options = {**options, "workspace": self.workspace}
        self._swarm = Swarm(**self._options)
        self._allowed_kinds = set(allowed_kinds)
        self._runs: dict[str, Run] = {}

    def describe_workspace(self) -> str:
        return str(self.workspace)

    def reset_state(self) -> None:
        """Clear the draft and the last executed run, so that neither is used in place of a rejected new plan."""
        self.draft_plan = self.last_executed_run_id = None

    def create_draft(self, data: dict[str, Any]) -> Plan:
        """Validate `data` and store it as the draft plan. Raise `SwarmError` if it is invalid."""
        self.reset_state()
        rules = [rule if "://" in rule else resolve_path(rule, self.workspace) for rule in data.get("rules", ())]
        images = [resolve_path(path, self.workspace) for path in data.get("images", ())]
        plan = self._swarm.validate(data | {"rules": rules, "images": images})
        require_configured_models(self._swarm.settings(), plan.tasks)
        self.draft_plan = plan
        return plan

    def list_draft_permission_requests(self) -> list[PermissionRequest]:
        return (
            self._filter_unapproved_requests(permission_requests.find_plan_requests(self.draft_plan, self.workspace))
            if self.draft_plan
            else []
        )

    def get_run(self, run_id: str | None = None) -> Run:
        """Return the run `run_id`, by default the latest. Handles are cached, so a refresh reads only new events."""
        run_id = run_id or next(reversed(self._swarm.runs()), None)
        if run_id is None:
            raise SwarmError("There is no run yet. Call dag_create, then dag_execute.")
        if run_id not in self._runs:
            self._runs[run_id] = self._swarm.open(run_id)
        run = self._runs[run_id]
        if run.driver_task and run.driver_task.done() and run.directory.get_driver_socket():
            run.driver_task = None  # Another process has resumed it.
        run.refresh()
        return run

    def get_executed_run(self, run_id: str | None) -> Run:
        """Return the run `run_id`, by default the last executed one if no plan has been created since."""
        run = self.get_run(run_id or self.last_executed_run_id)
        if not (run_id or self.last_executed_run_id):
            raise SwarmError(
                f'There is no draft. Call dag_create first. To see the earlier run, give run_id="{run.id}".'
            )
        return run

    async def wait_for_live_run(self, run_id: str | None = None) -> Run:
        """Return the run once its cluster is reachable. Raise `SwarmError` if the run is not live."""
        run = self.get_run(run_id)
        while run.driver_task and run.is_live and run.cluster is None:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        if not run.is_live:
            advice = "dag_execute with resume=true continues it."
            if run.result().status == "succeeded":
                advice = "It has succeeded. For more work, call dag_create, then dag_execute."
            raise SwarmError(f"Run {run.id} is not live. {advice}")
        return run

    def propose_start(self, budget: Budget, follows: str | None = None) -> ProposedAction:
        assert self.draft_plan
        configured_budget = self._get_configured_budget()
        budget = keep_default_limit(budget, configured_budget)
        budget_requests = permission_requests.find_budget_requests(budget, configured_budget, configured_budget)
        held_out_requests = permission_requests.find_held_out_requests(self._swarm.open(follows)) if follows else ()
        return ProposedAction(
            [*self.list_draft_permission_requests(), *budget_requests, *held_out_requests],
            partial(self._start_plan, self.draft_plan, budget, follows),
        )

    def propose_resume(self, run: Run, answer: str | None, budget: Budget) -> ProposedAction:
        question = next(iter(run.state.open_questions), None)
        if answer is not None and not question:
            raise SwarmError(f"Run {run.id} has no open question.")
        if run.is_live and budget != Budget():
            raise SwarmError(f"Run {run.id} is live. Its budget can be changed once it has paused.")
        budget = keep_default_limit(budget, run.state.settings.budget)
        requests = list(
            permission_requests.find_budget_requests(budget, run.state.settings.budget, self._get_configured_budget())
        )
        requests += (
            permission_requests.find_answer_requests(answer, question, run) if question and answer is not None else ()
        )
        if not run.is_live:
            requests += permission_requests.find_held_out_requests(run)

        async def reopen_run(answer: str | None) -> None:
            """Reopen the run with its own settings. The server's settings apply only to new runs."""
            options = {key: value for key, value in self._options.items() if key in _NON_SETTING_OPTIONS}
            self._cache_run(await _create_swarm(budget, options).reopen(run.id, answer=answer))

        async def resume_run() -> Run:
            if question and answer is not None:
                await answer_open_question(run, question.key, answer, reopen_run)
            elif not run.is_live:
                await reopen_run(None)
            return self.get_run(run.id)

        return ProposedAction(requests, resume_run)

    async def propose_task(self, data: object, run_id: str | None) -> ProposedAction:
        """Propose adding a task to the draft if there is one and `run_id` is not set, or else to a live run."""
        if self.draft_plan and not run_id:
            return ProposedAction([], partial(self._extend_draft, data))
        run = await self.wait_for_live_run(run_id)
        task = self._parse_task(data, queries.list_tasks(run.state), run.state.settings.members)

        async def add_task() -> Run:
            await run.add_task(task)
            return run

        return ProposedAction(
            self._filter_unapproved_requests(permission_requests.find_added_task_requests(task, run)), add_task
        )

    async def propose_delivery(self, run_id: str | None, branch: str | None, *, pull_request: bool) -> ProposedAction:
        """Propose delivering a run to a branch. A push needs consent, unless the server delivers pull requests."""
        run = self.get_run(run_id)
        if not run.state.accepted_commit:
            raise SwarmError(f"Run {run.id} has not succeeded, so it has no work to deliver.")
        requests = []
        if pull_request and self._swarm.settings().deliver != "pr":
            requests.append(PermissionRequest("pull_request", f"push the work of run {run.id} and open a pull request"))
        if paths := await run.list_uncommitted_paths(branch or "") if pull_request else []:
            requests.append(PermissionRequest(UNCOMMITTED_FILES_KIND, describe_uncommitted_paths(paths)))
        if commit_listing := await run.describe_unpushed_commits(branch or "") if pull_request else "":
            requests.append(PermissionRequest(UNPUSHED_COMMITS_KIND, f"publish {commit_listing}"))

        async def deliver_run() -> Run:
            await run.apply(
                branch=branch or True,
                pull_request=pull_request,
                allow_uncommitted_files=bool(paths),
                allow_unpushed_commits=bool(commit_listing),
            )
            return run

        return ProposedAction(self._filter_unapproved_requests(requests), deliver_run)

    async def close(self) -> None:
        """Pause every live run that this session drives."""
        for run in self._runs.values():
            if run.driver_task and run.is_live:
                await run.pause("The assistant disconnected.")
                await asyncio.wait([run.driver_task])

    async def _start_plan(self, plan: Plan, budget: Budget, follows: str | None) -> Run:
        run = self._cache_run(await _create_swarm(budget, self._get_start_options()).start(plan, follows=follows))
        if self.draft_plan is plan:
            self.draft_plan = None
        return run

    def _get_start_options(self) -> dict[str, Any]:
        """Return the options with which an assistant's plan starts, as a run or as a group."""
        options = {**self._options, "trust_plan": False}
        if run_kinds := sorted(
            self._allowed_kinds & {"protected_files", UNCOMMITTED_FILES_KIND, UNPUSHED_COMMITS_KIND}
        ):
            options["allow"] = (*self._swarm.settings().allow, *run_kinds)
        return options

    async def _extend_draft(self, data: object) -> None:
        if not (draft := self.draft_plan):
            raise SwarmError("The draft has been started meanwhile. Call task_create again.")
        task = self._parse_task(data, draft.tasks, self._swarm.settings().members)
        require_configured_models(self._swarm.settings(), [task])
        self.draft_plan = draft.model_copy(update={"tasks": (*draft.tasks, task)})

    def _parse_task(self, data: object, existing_tasks: Iterable[Task], members: Collection[str]) -> Task:
        return parse_plan([data], self.workspace, existing_tasks=list(existing_tasks), members=members).tasks[0]

    def _filter_unapproved_requests(self, requests: Iterable[PermissionRequest]) -> list[PermissionRequest]:
        """Return the `requests` that still need approval. The `network` setting also permits setup commands."""
        settings = self._swarm.settings()
        allowed_kinds = self._allowed_kinds.union(
            settings.allow, ("network", "setup_commands") if settings.network else ()
        )
        return [request for request in requests if request.kind not in allowed_kinds]

    def _get_configured_budget(self) -> Budget:
        return apply_default_budget(self._swarm.settings()).budget

    def _cache_run(self, run: Run) -> Run:
        self._runs[run.id] = run
        return run


def keep_default_limit(requested: Budget, current: Budget) -> Budget:
    """Return `requested`, plus the default limit that it would otherwise remove without the user's approval."""
    if not current.is_default or requested == Budget():
        return requested
    return Budget(tokens=requested.tokens or current.tokens, usd=requested.usd or current.usd)


def build_budget_options(budget: Budget) -> dict[str, Any]:
    return {f"budget_{unit}": amount for unit, amount in budget.model_dump(exclude_none=True).items()}


def _create_swarm(budget: Budget, options: Mapping[str, Any]) -> Swarm:
    return Swarm(**{**options, **build_budget_options(budget)})
