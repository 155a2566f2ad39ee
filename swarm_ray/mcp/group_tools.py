"""The MCP tools of a server that the user started with several workspaces. A plan then runs as a group."""

import asyncio
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Annotated, Any

from mcp.server.mcpserver import Context, Resolve
from mcp.types import ToolAnnotations
from pydantic import Field

from swarm_ray.api import Run, RunGroup, SwarmGroup
from swarm_ray.api.workspace_list import build_entries, normalize_source
from swarm_ray.mcp import consent, permission_requests
from swarm_ray.mcp.assistant import AssistantSession, ProposedAction, build_budget_options, keep_default_limit
from swarm_ray.mcp.consent import Consent
from swarm_ray.mcp.progress import KEEPALIVE_INTERVAL_SECONDS
from swarm_ray.mcp.responses import ToolResponse
from swarm_ray.mcp.server import MAX_REPORT_CHARACTERS, SwarmMCPServer, make_consent_resolver
from swarm_ray.reporting.group_report import describe_run_outcome, format_group_headline, render_group_markdown
from swarm_ray.schema.plan import Budget
from swarm_ray.utils.errors import SwarmError
from swarm_ray.utils.state_paths import get_user_state_directory
from swarm_ray.utils.text import truncate_middle

MAX_LISTED_RUNS = 100


class GroupSession(AssistantSession):
    """A session whose draft runs in each of `sources`. A `run_id` selects one run of the latest group."""

    def __init__(self, sources: Sequence[str], options: Mapping[str, Any], allowed_kinds: Collection[str] = ()) -> None:
        self._environ = options.get("environ", os.environ)
        # Drafts are validated in an empty directory, so that no workspace's settings file applies to the others.
        neutral_directory = get_user_state_directory(self._environ) / "empty"
        neutral_directory.mkdir(parents=True, exist_ok=True)
        super().__init__({**options, "workspace": neutral_directory}, allowed_kinds)
        self._sources = list(map(normalize_source, sources))
        self._workspace_count = len(build_entries(self._sources, neutral_directory))
        self._group: RunGroup | None = None

    def describe_workspace(self) -> str:
        return f"each of {self._workspace_count} workspaces, under one budget"

    def get_group(self) -> RunGroup:
        self._group = self._group or SwarmGroup(self._sources, environ=self._environ).open()
        return self._group

    def get_run(self, run_id: str | None = None) -> Run:
        group = self.get_group()
        group.result()
        for run in group.runs.values():
            if run.id == run_id:
                return run
        raise SwarmError("Give the run_id of one workspace's run. dag_execute lists them.")

    def propose_group_start(self, budget: Budget, follows: str | None) -> ProposedAction:
        plan = self.draft_plan
        configured_budget = self._get_configured_budget()
        budget = keep_default_limit(budget, configured_budget)

        async def start_group() -> None:
            if self._group and self._group.is_live:
                raise SwarmError(f"{self._group.id} is still running. Wait for it, or cancel it.")
            options = self._get_start_options() | build_budget_options(budget)
            del options["workspace"]
            self._group = await SwarmGroup(self._sources, **options).start(plan, follows=follows)
            self.draft_plan = None

        budget_requests = permission_requests.find_budget_requests(budget, configured_budget, configured_budget)
        requests = [*self.list_draft_permission_requests(), *budget_requests]
        if follows:
            requests += _list_held_out_requests(SwarmGroup(self._sources, environ=self._environ).open(follows))
        return ProposedAction(requests, start_group)

    def propose_group_resume(self, budget: Budget) -> ProposedAction:
        group = self.get_group()
        budget = keep_default_limit(budget, group.budget)

        async def resume_group() -> None:
            self._group = await SwarmGroup(environ=self._environ, **build_budget_options(budget)).reopen(group.id)

        requests = permission_requests.find_budget_requests(budget, group.budget, self._get_configured_budget())
        return ProposedAction([*requests, *_list_held_out_requests(group)], resume_group)

    async def close(self) -> None:
        if self._group and self._group.driver_task:
            self._group.pause("The assistant disconnected.")
            await asyncio.wait([self._group.driver_task])


def _list_held_out_requests(group: RunGroup) -> list[permission_requests.PermissionRequest]:
    group.result()  # It opens the runs.
    return [request for run in group.runs.values() for request in permission_requests.find_held_out_requests(run)]


def create_group_server(session: GroupSession) -> SwarmMCPServer:
    """Return a server whose dag_execute, report and cancel act on the whole group."""
    server = SwarmMCPServer(session)

    async def propose_action(
        resume: bool, budget_tokens: int | None, budget_usd: float | None, follows: str | None
    ) -> ProposedAction:
        budget = Budget(tokens=budget_tokens, usd=budget_usd)
        if session.draft_plan and not resume:
            return session.propose_group_start(budget, follows)
        if resume or budget != Budget():
            return session.propose_group_resume(budget)
        return ProposedAction([], lambda: asyncio.sleep(0))

    consent_resolver = make_consent_resolver(propose_action)

    async def execute_dag(
        context: Context,
        proposal: Annotated[ProposedAction, Resolve(propose_action)],
        user_consent: Annotated[Consent, consent_resolver],
        wait_seconds: Annotated[float | None, Field(ge=0, description="Default: until all runs end.")] = None,
        resume: Annotated[bool, Field(description="Resume every run that has not succeeded.")] = False,
        budget_tokens: Annotated[int | None, Field(gt=0, description="The total of all workspaces.")] = None,
        budget_usd: Annotated[float | None, Field(gt=0, allow_inf_nan=False, description="In US dollars.")] = None,
        follows: Annotated[str | None, Field(description="A group whose branches the draft continues.")] = None,
    ) -> ToolResponse:
        """Start the draft in every workspace, or wait for the latest group of runs, or resume it.

        If your calls time out, set wait_seconds: the runs continue, and you call this again to wait further.
        """
        consent.require_consent(proposal, user_consent)
        await proposal.execute()
        await _watch_group(session.get_group(), context, wait_seconds)
        return _build_group_response(session.get_group())

    async def get_report(run_id: Annotated[str | None, Field(description="Default: all runs.")] = None) -> str:
        """The report in Markdown: what was done and verified, what failed, and what it cost."""
        group = session.get_group()
        result = group.result()
        runs = [session.get_run(run_id)] if run_id else group.runs.values()
        return truncate_middle(render_group_markdown(result, runs), MAX_REPORT_CHARACTERS)

    async def cancel_group() -> ToolResponse:
        """Stop every live run, and start no other. Verified work is kept, and the runs can be resumed."""
        await session.get_group().cancel()
        return _build_group_response(session.get_group())

    for name in ("dag_execute", "report", "cancel"):
        server.remove_tool(name)
    server.register_tool("dag_execute", execute_dag)
    server.register_tool("cancel", cancel_group)
    server.add_tool(
        get_report, name="report", annotations=ToolAnnotations(read_only_hint=True), structured_output=False
    )
    return server


async def _watch_group(group: RunGroup, context: Context, timeout_seconds: float | None) -> None:
    """Report progress until `group` ends or `timeout_seconds` elapse. Cancelling this call does not stop the group."""
    start_time = monotonic()
    wait_task = asyncio.create_task(group.wait())
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while not wait_task.done():
                    await context.report_progress(monotonic() - start_time, None, format_group_headline(group.result()))
                    await asyncio.wait([wait_task], timeout=KEEPALIVE_INTERVAL_SECONDS)
        if wait_task.done():
            wait_task.result()
    finally:
        wait_task.cancel()


def _build_group_response(group: RunGroup) -> ToolResponse:
    """Return the totals and up to `MAX_LISTED_RUNS` runs, those that have not succeeded first."""
    result = group.result()
    rows = [
        {"workspace": name, "run_id": run.run_id, "status": run.status, "outcome": describe_run_outcome(run)}
        for name, run in zip(result.get_workspace_names(), result.runs, strict=True)
    ]
    return {
        "group_id": group.id,
        "status": result.status,
        "counts": result.status_counts,
        "tokens": result.usage.total_tokens,
        "usd": result.usage.usd,
        "runs": sorted(rows, key=lambda row: row["status"] == "succeeded")[:MAX_LISTED_RUNS],
    }
