"""Starts or continues a task's conversation, with the built-in agent loop or a member's external agent."""

import asyncio
from contextlib import suppress

from swarm_ray.agent import prompts
from swarm_ray.agent.checkpointer import STASH_REMINDER, Checkpointer
from swarm_ray.agent.loop import Agent, AgentLimitError
from swarm_ray.agent.metered_model import AgentAbortedError, AgentIdentity
from swarm_ray.agent.task_prompt import build_task_prompt, list_expected_files, read_files_within_limit
from swarm_ray.agent.tools import ConversationContext
from swarm_ray.agent.tools.commands import BlockedResult
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard.messages import Lease, TaskPromptContext
from swarm_ray.core.mail import BROADCAST_ADDRESS, Subscriber
from swarm_ray.policy.write_policy import WritePolicy
from swarm_ray.schema.chat import Prompt
from swarm_ray.schema.external_agent import ExternalAgent
from swarm_ray.utils.deadline import Deadline
from swarm_ray.utils.errors import SwarmError
from swarm_ray.verification.task_environment import TaskEnvironment

EXTERNAL_CHECKPOINT_INTERVAL_SECONDS = 15
_STASH_RESTORED_NOTICE = (
    "Your git stash no longer exists, so do not pop it. The files that you stashed are back as they were before that "
    "command, merged with your later edits. Check them with `git diff`."
)


class TaskConversation:
    """The model's work under one lease.

    `is_rebased` means that the earlier work was moved onto a newer head, which left conflict markers in `conflicts`.
    """

    def __init__(
        self,
        *,
        worker: WorkerContext,
        lease: Lease,
        prompt_context: TaskPromptContext,
        environment: TaskEnvironment,
        write_policy: WritePolicy | None,
        is_rebased: bool,
        conflicts: tuple[str, ...],
    ) -> None:
        self._worker = worker
        self._lease = lease
        self._prompt_context = prompt_context
        self._environment = environment
        self._is_rebased = is_rebased
        self._conflict_paths = conflicts
        self._checkpointer = Checkpointer(worker, lease, environment, write_policy)
        self._agent_identity = _build_agent_identity(worker, lease, prompt_context)
        self._agent: Agent | None = None

    async def run(self) -> str | BlockedResult:
        """Return the model's summary, or the reason that the task is blocked.

        The last checkpoint then holds the final files.

        Raises `AgentLimitError` at `max_turns` or `timeout_seconds`, and `AgentAbortedError` on any other failure.
        """
        timeout_seconds = self._lease.task.timeout_seconds
        member = self._worker.settings.members.get(self._agent_identity.member or "")
        timeout = asyncio.timeout(timeout_seconds)
        try:
            async with timeout:
                if member and member.agent:
                    reply: str | BlockedResult = await self._run_external_session(member.agent, Deadline(timeout))
                else:
                    reply = await self._run_builtin_agent(Deadline(timeout))
        except (AgentAbortedError, TimeoutError) as error:
            await self._save_final_state()
            await self._checkpointer.restore_stashed_files()
            is_at_limit = timeout.expired() or isinstance(error, AgentLimitError)
            if member and member.agent:
                await self._checkpointer.restore_masked_files()
            if is_at_limit and (warning := await self._describe_unseen_reverts()):
                raise AgentAbortedError(f"The model reached its turn or time limit. {warning}") from None
            if timeout.expired():
                raise AgentLimitError(f"It took longer than its timeout_seconds ({timeout_seconds:g}).") from None
            raise
        await self._save_final_state()
        return reply

    async def _run_builtin_agent(self, deadline: Deadline) -> str | BlockedResult:
        lease = self._lease
        conversation = ConversationContext(
            worker=self._worker, agent_identity=self._agent_identity, environment=self._environment, deadline=deadline
        )
        agent = Agent(conversation, expected_files=list_expected_files(lease.task), checkpointer=self._checkpointer)
        with deadline.pause_clock():
            previous_ids = self._prompt_context.previous_conversation_ids
            has_history = (lease.is_resumed or bool(previous_ids)) and await agent.load_history(previous_ids)
            prompt = self._render_feedback() if has_history else await self._build_task_prompt()
            await agent.store_initial_checkpoint(
                await self._append_conflicts_and_mask_secrets(prompt), self._conflict_paths
            )
        self._agent = agent
        try:
            reply: str | BlockedResult = await agent.run(used_turn_count=lease.used_turn_count)
        finally:
            conversation.deadline = Deadline()  # The final checkpoint is stored after the timeout has exited.
        return reply

    async def _describe_unseen_reverts(self) -> str:
        """Return a warning about the reverted paths, unless the model has received it."""
        if self._agent:
            return self._agent.describe_unseen_reverts()
        [transcript] = await self._worker.blackboard.transcripts.get_transcripts([self._agent_identity.conversation_id])
        return self._checkpointer.describe_unreported_reverts(transcript)

    async def _run_external_session(self, agent_config: ExternalAgent, deadline: Deadline) -> str:
        """Run the external agent, and once more with a warning if it left a stash or reverted other work."""
        summary = await self._run_external_agent(agent_config, deadline)
        warning = STASH_REMINDER if self._checkpointer.has_stash else await self._describe_unseen_reverts()
        while warning:
            summary = await self._run_external_agent(agent_config, deadline, warning)
            warning = await self._describe_unseen_reverts()
        await self._checkpointer.restore_masked_files()
        return summary

    async def _run_external_agent(self, agent_config: ExternalAgent, deadline: Deadline, warning: str = "") -> str:
        """Run the external agent, which keeps no conversation history, and checkpoint its files periodically."""
        from swarm_ray.agent.external.runner import run_external_agent

        worker = self._worker
        lease = self._lease
        with deadline.pause_clock():
            [transcript] = await worker.blackboard.transcripts.get_transcripts([self._agent_identity.conversation_id])
            task_prompt = await self._build_task_prompt()
            messages = []
            if warning:
                messages = [Prompt(warning)]
            elif transcript and (feedback := await self._append_conflicts_and_mask_secrets(self._render_feedback())):
                messages = [Prompt(feedback)]
            task_prompt = await self._append_conflicts_and_mask_secrets(task_prompt, with_conflicts=not transcript)
            await self._checkpointer.store_checkpoint(messages, len(transcript) + len(messages), self._conflict_paths)
        stop_event = asyncio.Event()
        checkpoint_task = asyncio.create_task(self._store_checkpoints_periodically(stop_event))
        try:
            return await run_external_agent(
                worker=worker,
                agent_identity=self._agent_identity,
                task=lease.task,
                environment=self._environment,
                deadline=deadline,
                agent_config=agent_config,
                task_prompt=task_prompt,
                transcript=[*transcript, *messages],
            )
        except asyncio.CancelledError:
            if not worker.blackboard.shutdown_event.is_set() and not deadline.is_expired:
                checkpoint_task.cancel()  # The lease is lost or cancelled, so nothing can be stored.
            raise
        finally:
            stop_event.set()
            with deadline.pause_clock():
                await checkpoint_task

    async def _store_checkpoints_periodically(self, stop_event: asyncio.Event) -> None:
        """Checkpoint any changed files at each interval, and one final time when `stop_event` is set."""
        is_stopped = False
        while not is_stopped:
            with suppress(TimeoutError):
                await asyncio.wait_for(stop_event.wait(), EXTERNAL_CHECKPOINT_INTERVAL_SECONDS)
            is_stopped = stop_event.is_set()
            with suppress(SwarmError, OSError):  # A running agent can delete a file while it is being committed.
                if await self._checkpointer.create_checkpoint_commit():
                    await self._checkpointer.store_checkpoint()

    async def _save_final_state(self) -> None:
        await self._environment.stop_background_commands()
        if self._agent:
            await self._agent.store_final_checkpoint()

    async def _build_task_prompt(self) -> str:
        return await build_task_prompt(self._worker, self._lease, self._prompt_context, self._environment)

    def _render_feedback(self) -> str:
        feedback = self._lease.feedback
        variables = {"is_rebased": self._is_rebased, "loop_progress": self._prompt_context.loop_progress}
        text = prompts.render_template("feedback", feedback=feedback, **variables) if feedback else ""
        return f"{text}\n{_STASH_RESTORED_NOTICE}".strip() if self._lease.is_stash_restored else text

    async def _append_conflicts_and_mask_secrets(self, text: str, *, with_conflicts: bool = True) -> str:
        """Return `text` followed by the new merge conflicts, with secrets masked."""
        if self._conflict_paths and with_conflicts:
            inlined_files = await read_files_within_limit(self._environment, self._conflict_paths)
            conflicts = prompts.render_template("conflicts", paths=self._conflict_paths, inlined_files=inlined_files)
            text = f"{text}\n\n{conflicts}"
        return self._environment.secret_masker.mask_secrets(text)


def _build_agent_identity(worker: WorkerContext, lease: Lease, prompt_context: TaskPromptContext) -> AgentIdentity:
    """Return the agent's identity. It receives mail addressed to its member, its task or its groups."""
    task = lease.task
    role = worker.identity.role
    member_name = task.assignee if role == "executor" else None
    addresses = tuple(dict.fromkeys((member_name or task.name, task.name)))
    groups = (BROADCAST_ADDRESS, role) if role == "executor" else (BROADCAST_ADDRESS,)
    conversation_id = prompt_context.conversation_id
    subscriber = Subscriber(addresses[0], conversation_id, addresses, groups, prompt_context.previous_conversation_ids)
    return AgentIdentity(
        role=role,
        subscriber=subscriber,
        conversation_id=conversation_id,
        member=member_name,
        task_name=task.name,
        attempt_number=lease.attempt,
        candidate=lease.candidate,
        model=lease.model,
    )
