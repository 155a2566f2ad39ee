"""The MCP server and its tools. A tool's docstring is the description that the assistant reads."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

from mcp.server.mcpserver import Context, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError, UnexpectedToolError
from mcp.types import ToolAnnotations
from pydantic import Field, WithJsonSchema

from swarm_ray import __version__
from swarm_ray.api import Run
from swarm_ray.mcp import consent, responses
from swarm_ray.mcp.assistant import AssistantSession, ProposedAction
from swarm_ray.mcp.consent import Consent
from swarm_ray.mcp.progress import watch_run
from swarm_ray.mcp.responses import ToolResponse
from swarm_ray.reporting.report import render_markdown
from swarm_ray.schema.plan import Budget, Plan, Task
from swarm_ray.utils.errors import SwarmError, suggest_closest_match
from swarm_ray.utils.text import truncate_middle

MAX_REPORT_CHARACTERS = 40_000
INSTRUCTIONS = """\
swarm-ray carries out a graph of coding tasks in {workspace}, with sandboxed workers. It runs each task's checks \
itself, and writes to the workspace only when the whole run has passed. You lead: dag_create, then dag_execute.
A worker knows only its task. Say in the description what to read first, what to build and what counts as done. \
List in blocked_by every task whose files it needs, and give it verification_commands that still hold at the end.
Commands have no network. Setup, grants and a higher budget need the user's permission, requested directly."""


def _build_task_schema() -> dict[str, Any]:
    fields = Task.model_json_schema()["properties"] | {"resources": {"type": "object"}}
    properties = {
        name: {key: value for key, value in field.items() if key != "title"} for name, field in fields.items()
    }
    return {"type": "object", "properties": properties, "required": ["name"]}


# Not validated by the SDK, so that plan validation can report all errors at once.
RawTask = Annotated[Any, WithJsonSchema(_build_task_schema())]
RunIdArgument = Annotated[str | None, Field(description="Default: the latest run.")]
DraftOrRunIdArgument = Annotated[
    str | None, Field(description="Default: the draft if there is one, else the latest run.")
]


class SwarmMCPServer(MCPServer):
    def __init__(self, assistant: AssistantSession) -> None:
        instructions = INSTRUCTIONS.format(workspace=assistant.describe_workspace())
        super().__init__("swarm-ray", version=__version__, instructions=instructions, log_level="WARNING")
        self.assistant = assistant
        for register_tools in (
            _register_planning_tools,
            _register_execution_tools,
            _register_inspection_tools,
            _register_control_tools,
        ):
            register_tools(self, assistant)

    def register_tool(self, name: str, tool: Callable[..., Any], *, read_only: bool = False) -> None:
        self.add_tool(
            tool, name=name, description=inspect.getdoc(tool), annotations=ToolAnnotations(read_only_hint=read_only)
        )

    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        """Call the tool `name`, rejecting unknown arguments and exposing `SwarmError` messages.

        By default the SDK silently ignores unknown arguments and suppresses those messages.
        """
        if name == "dag_create":  # Its arguments may be refused before it is called.
            self.assistant.reset_state()
        parameters = {tool.name: tool.input_schema["properties"] for tool in await self.list_tools()}.get(
            name, arguments
        )
        if unknown := sorted(arguments.keys() - parameters.keys()):
            hint = suggest_closest_match(unknown[0], parameters) or f" It takes: {', '.join(parameters)}."
            raise ToolError(f"{name} does not take {', '.join(unknown)}.{hint}")
        try:
            return await super().call_tool(name, arguments, context)
        except UnexpectedToolError as error:
            if isinstance(error.__cause__, SwarmError):
                raise ToolError(str(error.__cause__)) from None
            raise


async def serve_stdio(server: SwarmMCPServer) -> None:
    """Serve MCP over stdio until the client disconnects, then pause the session's runs."""
    try:
        await server.run_stdio_async()
    finally:
        await server.assistant.close()


def make_consent_resolver(propose_action: Callable[..., Any]) -> Resolve:
    """Return a resolver that asks for consent to the same proposal that the tool receives."""

    async def resolve_consent(proposal: Annotated[ProposedAction, Resolve(propose_action)], context: Context) -> Any:
        return consent.request_consent(proposal, context)

    return Resolve(resolve_consent)


def _register_planning_tools(server: SwarmMCPServer, assistant: AssistantSession) -> None:
    async def create_dag(
        tasks: Annotated[list[RawTask], Field(min_length=1)],
        goal: Annotated[str, Field(description="What the work is for. Every worker is told.")] = "",
        verification_commands: Annotated[tuple[str, ...], Field(description="Checks on the finished whole.")] = (),
        setup_commands: Annotated[tuple[str, ...], Field(description="Installs, run once with the network.")] = (),
        rules: Annotated[tuple[str, ...], Field(description="Documents that every worker must follow.")] = (),
        held_out: Annotated[
            dict[str, Any] | None, Field(description="{files, commands}: final checks that no worker can read.")
        ] = None,
        images: Annotated[tuple[str, ...], Field(description="Image files that every worker is shown.")] = (),
        network: Annotated[bool, Field(description="Ask that all commands get the network.")] = False,
    ) -> ToolResponse:
        """Validate a plan and store it as the draft, replacing any previous draft. All errors are returned together.

        Nothing runs until dag_execute. A task has a `description` for a model, or a `command` for a shell.
        """
        plan = {"tasks": tasks, "goal": goal, "rules": rules, "held_out": held_out, "images": images} | (
            {"network": True} if network else {}
        )
        assistant.create_draft(
            plan | {"verification_commands": verification_commands, "setup_commands": setup_commands}
        )
        return responses.build_draft_response(assistant)

    async def propose_action(task: Any, run_id: str | None) -> ProposedAction:
        return await assistant.propose_task(task, run_id)

    consent_resolver = make_consent_resolver(propose_action)

    async def create_task(
        task: RawTask,
        proposal: Annotated[ProposedAction, Resolve(propose_action)],
        user_consent: Annotated[Consent, consent_resolver],
        run_id: DraftOrRunIdArgument = None,
    ) -> ToolResponse:
        """Add one task to the draft, or to a live run. It may be blocked by the tasks already there."""
        consent.require_consent(proposal, user_consent)
        run = await proposal.execute()
        return responses.build_run_response(run) if run else responses.build_draft_response(assistant)

    server.register_tool("dag_create", create_dag)
    server.register_tool("task_create", create_task)


def _register_execution_tools(server: SwarmMCPServer, assistant: AssistantSession) -> None:
    async def propose_action(
        run_id: str | None,
        resume: bool,
        answer: str | None,
        budget_tokens: int | None,
        budget_usd: float | None,
        follows: str | None,
    ) -> ProposedAction:
        budget = Budget(tokens=budget_tokens, usd=budget_usd)
        should_resume = resume or answer is not None
        if assistant.draft_plan and not (run_id or should_resume):
            return assistant.propose_start(budget, follows)
        run = assistant.get_run(run_id) if should_resume else assistant.get_executed_run(run_id)
        if should_resume or (budget != Budget() and run.state.end_event and run.state.end_event.cause == "budget"):
            return assistant.propose_resume(run, answer, budget)
        return ProposedAction([], lambda: asyncio.sleep(0, run))

    consent_resolver = make_consent_resolver(propose_action)

    async def execute_dag(
        context: Context,
        proposal: Annotated[ProposedAction, Resolve(propose_action)],
        user_consent: Annotated[Consent, consent_resolver],
        run_id: DraftOrRunIdArgument = None,
        wait_seconds: Annotated[float | None, Field(ge=0, description="Default: until the run ends.")] = None,
        resume: Annotated[bool, Field(description="Resume a paused, failed or cancelled run.")] = False,
        answer: Annotated[str | None, Field(description="To the run's question. It resumes the run.")] = None,
        budget_tokens: Annotated[int | None, Field(gt=0, description="The run's total, at a start or resume.")] = None,
        budget_usd: Annotated[float | None, Field(gt=0, allow_inf_nan=False, description="In US dollars.")] = None,
        follows: Annotated[str | None, Field(description="A run whose branch the draft continues.")] = None,
    ) -> ToolResponse:
        """Start the draft, or wait for a run, or resume one. It reports progress, and returns the run's status.

        If your calls time out, set wait_seconds: the run continues, and you call this again to wait further.
        """
        consent.require_consent(proposal, user_consent)
        run = await proposal.execute()
        assert run
        assistant.last_executed_run_id = run.id
        await watch_run(run, context, wait_seconds)
        return responses.build_run_response(run)

    server.register_tool("dag_execute", execute_dag)


def _register_inspection_tools(server: SwarmMCPServer, assistant: AssistantSession) -> None:
    def get_draft_or_run(run_id: str | None) -> Plan | Run:
        return assistant.draft_plan if assistant.draft_plan and not run_id else assistant.get_run(run_id)

    async def list_tasks(
        run_id: DraftOrRunIdArgument = None,
        status: Literal["pending", "running", "completed", "failed", "skipped"] | None = None,
        offset: Annotated[int, Field(ge=0)] = 0,
        limit: Annotated[int, Field(ge=1, le=500)] = 100,
    ) -> ToolResponse:
        """List tasks and their status, a page at a time. For a run, also the latest messages to the user."""
        source = get_draft_or_run(run_id)
        return responses.build_task_list_response(source, status, offset, limit) | (
            responses.build_mail_response(source) if isinstance(source, Run) else {}
        )

    async def get_task_status(name: str, run_id: DraftOrRunIdArgument = None) -> ToolResponse:
        """Show one task: what it asks for, and each attempt with its changed files and its checks' errors."""
        return responses.build_task_response(get_draft_or_run(run_id), name)

    async def get_report(run_id: RunIdArgument = None) -> str:
        """The run's report in Markdown: what was done and verified, what failed, and what it cost."""
        return truncate_middle(render_markdown(assistant.get_run(run_id)), MAX_REPORT_CHARACTERS)

    server.register_tool("task_list", list_tasks, read_only=True)
    server.register_tool("task_status", get_task_status, read_only=True)
    server.add_tool(
        get_report, name="report", annotations=ToolAnnotations(read_only_hint=True), structured_output=False
    )


def _register_control_tools(server: SwarmMCPServer, assistant: AssistantSession) -> None:
    async def send_message(to: str, text: str, run_id: RunIdArgument = None) -> ToolResponse:
        """Write to a member, a role, a task's name (whoever works on it) or "*" in a live run.

        It is read before their next model call. Replies show in task_list.
        """
        await (await assistant.wait_for_live_run(run_id)).send(to, text)
        return {"sent_to": to}

    async def cancel_run(run_id: RunIdArgument = None) -> ToolResponse:
        """Stop a live run. Nothing is delivered; verified work is kept, and the run can be resumed."""
        run = await assistant.wait_for_live_run(run_id)
        await run.cancel()
        await run.wait()
        return responses.build_run_response(run)

    async def propose_action(run_id: str | None, branch: str | None, pull_request: bool) -> ProposedAction:
        return await assistant.propose_delivery(run_id, branch, pull_request=pull_request)

    consent_resolver = make_consent_resolver(propose_action)

    async def deliver_run(
        proposal: Annotated[ProposedAction, Resolve(propose_action)],
        user_consent: Annotated[Consent, consent_resolver],
        branch: Annotated[str | None, Field(description="A new branch's name. Default: the run's own.")] = None,
        pull_request: Annotated[bool, Field(description="Also push it, with the user's permission.")] = False,
        run_id: RunIdArgument = None,
    ) -> ToolResponse:
        """Put a successful run's work on a git branch, one commit for each task, and optionally open a pull request."""
        consent.require_consent(proposal, user_consent)
        run = await proposal.execute()
        assert run
        return responses.build_run_response(run)

    server.register_tool("deliver", deliver_run)
    server.register_tool("send_message", send_message)
    server.register_tool("cancel", cancel_run)
