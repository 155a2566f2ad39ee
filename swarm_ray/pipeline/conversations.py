"""Role conversations whose scope is the whole run, outside any task attempt."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from swarm_ray.agent import prompts
from swarm_ray.agent.activity import ActivityReporter
from swarm_ray.agent.loop import Agent
from swarm_ray.agent.metered_model import AgentIdentity
from swarm_ray.agent.tools import ConversationContext, FinalResult
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import queries
from swarm_ray.blackboard.handlers import make_role_subscriber
from swarm_ray.pipeline.definitions import load_pipeline
from swarm_ray.schema.pipeline import Pipeline
from swarm_ray.utils.deadline import Deadline

_COMMAND_TOOLS = ("run_command", "read_output")

# A function is called only if the conversation is new, so that a resumed one does not build its prompt again.
type PromptSource = str | Callable[[ConversationContext], Awaitable[str]]


class ResultToolMixin:
    """Implements `Tool.execute_call` for a tool whose validated arguments are the conversation's result."""

    async def execute_call(self, conversation: ConversationContext) -> FinalResult:
        return FinalResult("Received.", self)


@asynccontextmanager
async def open_role_conversation(
    worker: WorkerContext,
    conversation_id: str,
    *,
    triggered_by: tuple[str, ...] = (),
    is_optional: bool = False,
    deadline: Deadline | None = None,
) -> AsyncIterator[ConversationContext]:
    """Take the worker's conversation lock, and yield a conversation on a checkout of the head commit.

    The checkout has the run's grants, and is never committed. Waiting for the lock does not count against `deadline`.
    """
    deadline = deadline or Deadline()
    role = worker.identity.role
    with deadline.pause_clock():
        await worker.conversation_lock.acquire()
    try:
        head_commit = await worker.blackboard.query(queries.get_head_commit)
        observer = ActivityReporter(worker, worker.identity.name)
        async with worker.node.open_environment(head_commit, observer=observer) as environment:
            yield ConversationContext(
                worker=worker,
                agent_identity=AgentIdentity(
                    role, make_role_subscriber(role), conversation_id, is_optional=is_optional
                ),
                environment=environment,
                deadline=deadline,
                triggered_by=triggered_by,
                withheld_tools=() if await _can_run_commands(worker) else _COMMAND_TOOLS,
            )
    finally:
        worker.conversation_lock.release()


async def _can_run_commands(worker: WorkerContext) -> bool:
    """Return whether the role's model may run commands now.

    Without a sandbox, no command runs before the user has confirmed the plan or skipped confirmation with `--yes`. Host
    ports are reserved for one task or check at a time, so a run that grants host ports allows commands only in
    planning.
    """
    if await worker.blackboard.query(queries.has_tasks):
        return not worker.node.get_grants().host_ports
    return await is_execution_allowed(worker)


async def is_execution_allowed(worker: WorkerContext) -> bool:
    """Return whether the project's code may run: in a sandbox, under `--yes`, or once the plan is confirmed."""
    settings = worker.settings
    if settings.sandbox != "none" or (settings.yes and load_run_pipeline(worker).executes):
        return True
    return await worker.blackboard.query(queries.has_tasks)


def load_run_pipeline(worker: WorkerContext) -> Pipeline:
    """Return the pipeline that the user set, or else the run's default."""
    return load_pipeline(worker.settings.pipeline or worker.run_config.start_event.pipeline)


async def load_plan_changes(worker: WorkerContext) -> dict[str, Any]:
    """Return the variables of the template `changes`: the user's messages and the cancelled tasks."""
    return {
        "user_messages": await worker.blackboard.query(queries.list_user_messages),
        "cancelled_tasks": await worker.blackboard.query(queries.list_cancelled_tasks),
    }


async def run_agent(
    conversation: ConversationContext,
    prompt: PromptSource,
    tools: Sequence[str],
    *,
    required_tool: str = "",
    previous_conversation_ids: Sequence[str] = (),
) -> object:
    """Run `conversation` to its end, resuming it if it was interrupted.

    Return the value of the tool that ended it, or the model's final text. `tools` are added to the role's own.
    Raises `AgentAbortedError` if the agent is stopped or never calls `required_tool`.
    """
    worker = conversation.worker
    blackboard = worker.blackboard
    agent = Agent(conversation, tools)
    if not await agent.load_history(previous_conversation_ids):
        guidance = await worker.load_guidance()
        notes = await blackboard.query(queries.list_notes)
        preface = (
            "" if previous_conversation_ids else prompts.render_template("preface", guidance=guidance, notes=notes)
        )
        prompt_text = prompt if isinstance(prompt, str) else await prompt(conversation)
        agent.add_prompt(f"{preface}\n\n{prompt_text}".strip())
    try:
        return await agent.run(required_tool=required_tool)
    finally:
        blackboard.call_nowait(blackboard.mail.resend_unanswered_mail)
