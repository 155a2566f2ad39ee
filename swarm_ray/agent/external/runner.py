"""Runs an external agent for one attempt, from its initial prompt to its summary."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from swarm_ray import models
from swarm_ray.agent.call_meter import build_billing_route
from swarm_ray.agent.external import catalog, command_driver
from swarm_ray.agent.external.process import ExternalAgentProcess
from swarm_ray.agent.loop import AgentLimitError
from swarm_ray.agent.metered_model import AgentAbortedError, AgentIdentity
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.models.model_selection import select_model_candidates
from swarm_ray.models.raw_request import get_supported_formats
from swarm_ray.models.route import resolve_route
from swarm_ray.policy.secret_masking import SecretMasker
from swarm_ray.schema.chat import Message, Prompt
from swarm_ray.schema.external_agent import ExternalAgent
from swarm_ray.schema.plan import Task
from swarm_ray.utils.deadline import Deadline
from swarm_ray.utils.errors import SwarmError
from swarm_ray.verification.task_environment import TaskEnvironment

type SessionRunner = Callable[[ExternalAgentProcess, str], Awaitable[str]]

_DEFAULT_ROLE_PROMPT = (
    "Do the task below in your working directory. Do not commit: your changes are taken as they are, "
    "and the checks are run again on a clean copy. Never weaken a test or a check."
)
_RESUME_PROMPT = "You have worked on this before. Your changes so far are in the checkout."


async def run_external_agent(
    *,
    worker: WorkerContext,
    agent_identity: AgentIdentity,
    task: Task,
    environment: TaskEnvironment,
    deadline: Deadline,
    agent_config: ExternalAgent,
    task_prompt: str,
    transcript: Sequence[Message],
) -> str:
    """Run the agent on `task_prompt` and return its summary. Pause the run if the agent is not installed.

    `transcript` holds the conversation so far. Raises AgentAbortedError if the agent fails or is stopped.
    """
    member = agent_identity.subscriber.name
    try:
        agent_config = catalog.apply_catalog_defaults(member, agent_config)
        catalog.check_installation(member, agent_config, worker.node.workspace, worker.launch_spec.environ)
    except SwarmError as error:
        await worker.stop_run("paused", str(error), "setup")
    run_session: SessionRunner = command_driver.run_session
    if agent_config.protocol == "acp":
        with deadline.pause_clock():
            run_session = await asyncio.to_thread(_import_acp_driver)
    agent = ExternalAgentProcess(worker, agent_identity, task, environment, agent_config)
    async with agent.prepare_directories(), AsyncExitStack() as stack:
        if agent_config.metered:
            await stack.enter_async_context(
                _run_model_proxy(worker, agent_identity, deadline, agent, environment.secret_masker)
            )
        else:
            warning = f"{agent_identity.member} is not metered: what it spends is outside the budget and the ledger."
            worker.emit_warning(warning)
        prompt = await _build_initial_prompt(worker, agent_identity, agent, task_prompt, transcript)
        return await _run_agent_until_stopped(agent, run_session, prompt)


def _import_acp_driver() -> SessionRunner:
    """Import the ACP SDK, which is slow, and return its session runner."""
    from swarm_ray.agent.external.acp_driver import run_session

    return run_session


async def _build_initial_prompt(
    worker: WorkerContext,
    agent_identity: AgentIdentity,
    agent: ExternalAgentProcess,
    task_prompt: str,
    transcript: Sequence[Message],
) -> str:
    """Return the instructions, `task_prompt` and this conversation's mail, and record what is new in the transcript.

    Earlier mail and feedback are repeated, because a restarted agent has no history.
    """
    role = worker.settings.get_role("executor")
    member = agent_identity.subscriber.name
    instructions = (
        role.prompt or _DEFAULT_ROLE_PROMPT,
        role.instructions,
        f"You are {member}.",
        worker.settings.members[member].instructions,
    )
    sections = [*filter(None, instructions), task_prompt]
    if transcript:
        sections += [_RESUME_PROMPT, *(message.text for message in transcript[1:] if isinstance(message, Prompt))]
    else:
        agent.record_message(Prompt("\n\n".join(sections)))
    if mail := await worker.blackboard.mail.consume_unread_mail(agent_identity.subscriber):
        agent.record_message(Prompt(mail))
        sections.append(mail)
    return "\n\n".join(sections)


async def _run_agent_until_stopped(agent: ExternalAgentProcess, run_session: SessionRunner, prompt: str) -> str:
    """Return the session's summary. If a stop is requested first, cancel the session and raise AgentAbortedError."""
    session_task = asyncio.ensure_future(run_session(agent, prompt))
    try:
        await asyncio.wait([session_task, agent.stop_reason_future], return_when=asyncio.FIRST_COMPLETED)
    finally:
        session_task.cancel()
        await asyncio.gather(session_task, return_exceptions=True)
    if agent.stop_reason_future.done():
        raise AgentAbortedError(agent.stop_reason_future.result())
    return session_task.result()


@asynccontextmanager
async def _run_model_proxy(
    worker: WorkerContext,
    agent_identity: AgentIdentity,
    deadline: Deadline,
    agent: ExternalAgentProcess,
    secret_masker: SecretMasker,
) -> AsyncIterator[None]:
    """Serve the model calls of `agent` during the block. Raise AgentAbortedError if its last call failed."""
    member = agent_identity.member
    candidates = select_model_candidates(worker.settings, agent_identity.role, member, agent_identity.model)
    if not candidates:
        raise AgentAbortedError(f"No model is set for {member}.")
    spec, tier = candidates[0]
    with deadline.pause_clock():
        await asyncio.to_thread(models.preload_sdks, [spec])
        route = await asyncio.to_thread(build_billing_route, spec, tier)
    from swarm_ray.agent.external.metered_relay import MeteredRelay
    from swarm_ray.agent.external.proxy import ModelProxy

    format_name = catalog.select_format_name(agent_identity.subscriber.name, agent.agent_config, spec)
    relay = MeteredRelay(
        worker=worker,
        agent_identity=agent_identity,
        deadline=deadline,
        spec=spec,
        route=route,
        stop_agent=agent.request_stop,
    )
    proxy = ModelProxy(relay, get_supported_formats(spec), secret_masker)
    async with proxy.run_server():
        agent.configure_proxy(proxy.port, proxy.token, resolve_route(spec).model, format_name)
        try:
            yield
        except AgentAbortedError as error:
            await proxy.drain_requests()
            if relay.call_count >= worker.settings.max_turns:
                raise AgentLimitError(str(error)) from None
            raise
        await proxy.drain_requests()
    if proxy.last_error:
        raise AgentAbortedError(f"The agent's last model call failed. {proxy.last_error}")
    if not relay.call_count:
        worker.emit_warning(f"{member} called no model through the proxy, so the ledger holds nothing for it.")
