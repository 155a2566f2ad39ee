"""The agent loop: request a reply from the model, run its tool calls in order, and repeat until it finishes."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from time import monotonic
from typing import Any

from swarm_ray.agent import prompts
from swarm_ray.agent.checkpointer import STASH_REMINDER, Checkpointer
from swarm_ray.agent.directory_rules import load_directory_rules
from swarm_ray.agent.history import get_pending_tool_calls
from swarm_ray.agent.metered_model import AgentAbortedError, MeteredModel
from swarm_ray.agent.tools import ConversationContext, FinalResult
from swarm_ray.agent.tools.manager import load_user_tools
from swarm_ray.agent.tools.toolset import ToolOutput, Toolset
from swarm_ray.schema.chat import Message, Prompt, Reply, ToolCall, ToolResult

REPEAT_WARNING_THRESHOLD = 3
MAX_REPEATED_ERRORS = 5
MAX_REPEATED_RESULTS = 12
MAX_REQUIRED_TOOL_REMINDERS = 2
PAUSE_GRACE_PERIOD_SECONDS = 2
# A successful call that takes this long is waiting for something, so an unchanged result is no sign of a loop.
MIN_POLLING_SECONDS = 2
LIMIT_WARNING_TURNS = 5
LIMIT_WARNING_TIME_FRACTION = 0.1
_INTERRUPTED_CALL_RESULT = "This call was interrupted. It may have had some of its effect: look before you repeat it."
_SKIPPED_CALL_RESULT = "Not run."
_LIMIT_WARNING = "You have {} left. Then the checks run on your files as they are, so finish what matters most."
_TRUNCATED_REPLY_PROMPT = "Your reply was cut off by the output limit. Go on, in smaller steps."
_RESTORE_NOTICE = (
    "Your checkout was restored from a checkpoint. "
    "The build output, other ignored files and background processes of commands before that are gone."
)
_REPEATED_CALL_WARNING = "\nYou have done exactly this before, with the same result. Do something else."


class AgentLimitError(AgentAbortedError):
    """The agent has reached its turn limit or its timeout. Its work may nevertheless be complete."""


class Agent:
    """A model, its tools and its message history, for one conversation.

    `tools` names the tools to add to the role's own. `expected_files` lists the paths that the model should write.
    With a `checkpointer`, the result of a call that changes files is stored together with those files.
    """

    def __init__(
        self,
        conversation: ConversationContext,
        tools: Sequence[str] = (),
        expected_files: Sequence[str] = (),
        checkpointer: Checkpointer | None = None,
    ) -> None:
        worker = conversation.worker
        agent_identity = conversation.agent_identity
        self._conversation = conversation
        self._toolset = Toolset(conversation, tools)
        self._model = MeteredModel(
            worker,
            agent_identity,
            prompts.build_system_prompt(worker.settings, agent_identity.role, agent_identity.member),
            self._toolset.specs,
            expected_files,
            conversation.deadline,
        )
        self._repetitions = _RepetitionCounter()
        self._checkpointer = checkpointer
        self._unsaved_messages: list[Message] = []
        self._has_run_command = False
        self._is_limit_announced = False
        self._is_stash_announced = False
        self._is_restore_notice_pending = False

    async def load_history(self, previous_conversation_ids: Sequence[str] = ()) -> bool:
        """Load the transcripts of previous conversations and of this one. Return whether this one has messages."""
        conversation_ids = [*previous_conversation_ids, self._conversation.agent_identity.conversation_id]
        blackboard = self._conversation.worker.blackboard
        *previous_transcripts, current_transcript = await blackboard.transcripts.get_transcripts(conversation_ids)
        for transcript in previous_transcripts:
            # Providers reject a history in which a tool call has no result.
            placeholders = [
                ToolResult(call.id, call.name, _SKIPPED_CALL_RESULT) for call in get_pending_tool_calls(transcript)
            ]
            self._model.messages += transcript + placeholders
        self._model.initial_prompt_index = len(self._model.messages)
        self._model.messages += current_transcript
        self._is_restore_notice_pending = _has_command_since_restore(current_transcript)
        return bool(current_transcript)

    def add_prompt(self, text: str) -> None:
        """Append `text` as a user message, with secrets masked."""
        self._model.append_message(Prompt(self._conversation.environment.secret_masker.mask_secrets(text)))

    async def store_initial_checkpoint(self, prompt: str, conflicts: tuple[str, ...]) -> None:
        """Store the first checkpoint of a lease together with `prompt`, if any, so that the model receives it once."""
        if prompt:
            prompt = self._model.append_format_reminder(prompt)
            if self._is_restore_notice_pending:
                self._is_restore_notice_pending = False
                prompt = f"{prompt}\n{_RESTORE_NOTICE}"
            self._cancel_pending_calls()
            self._append_unsaved_message(Prompt(prompt))
        await self._store_checkpoint(conflicts)

    async def store_final_checkpoint(self) -> None:
        """Append a result for each unfinished tool call, and store the messages and files not yet checkpointed."""
        self._cancel_pending_calls()
        assert self._checkpointer
        if self._unsaved_messages or self._has_run_command or await self._checkpointer.open_inherited_changes():
            has_changes = await self._create_checkpoint_commit()
            if has_changes or self._unsaved_messages:
                await self._store_checkpoint()

    def describe_unseen_reverts(self) -> str:
        """Return a warning about the reverted paths, unless the model has replied since the last such warning."""
        assert self._checkpointer
        messages = self._model.messages
        reply_index = max((index for index, message in enumerate(messages) if isinstance(message, Reply)), default=0)
        return self._checkpointer.describe_unreported_reverts(messages[:reply_index])

    async def run(self, *, required_tool: str = "", is_mail_reply: bool = False, used_turn_count: int = 0) -> Any:
        """Run the loop, and return the value of a tool's `FinalResult` or the text of a reply without tool calls.

        Each turn first handles the last message, so a loaded history continues where it stopped. With `required_tool`,
        a text reply is not accepted. With `is_mail_reply`, a reply that ends the loaded history is not the answer, and
        further mail does not prolong the loop.

        Raises AgentAbortedError if the model fails, repeats itself or omits `required_tool`, and AgentLimitError once
        its turns, with `used_turn_count` earlier ones, reach `max_turns`.
        """
        worker = self._conversation.worker
        with self._conversation.deadline.pause_clock():
            self._toolset.add_user_tools(await load_user_tools(worker, self._conversation.agent_identity))
        max_turns = worker.settings.max_turns
        reminder_count = 0
        # A call with side effects starts only after all earlier messages are durable, so only the first can have run.
        if (tool_calls := get_pending_tool_calls(self._model.messages)) and not self._toolset.can_rerun_from_checkpoint(
            tool_calls[0]
        ):
            self._model.append_message(ToolResult(tool_calls[0].id, tool_calls[0].name, _INTERRUPTED_CALL_RESULT))
        for turn in range(min(used_turn_count, max_turns), max_turns + 1):
            last_message = self._model.messages[-1]
            is_previous_answer = is_mail_reply and turn == 0
            if tool_calls := get_pending_tool_calls(self._model.messages):
                if final_result := await self._run_tool_calls(tool_calls):
                    return final_result.value
                if rules := await load_directory_rules(
                    self._conversation.environment, tool_calls, self._model.messages
                ):
                    self.add_prompt(rules)
            elif isinstance(last_message, Reply) and not is_previous_answer:
                if last_message.cut:
                    self._report_truncated_reply()
                elif required_tool:
                    if reminder_count == MAX_REQUIRED_TOOL_REMINDERS:
                        raise AgentAbortedError(f"The model never called {required_tool}.")
                    reminder_count += 1
                    self.add_prompt(f"Call {required_tool} now. Text alone is not read.")
                elif not await self._warn_before_finish() and (
                    is_mail_reply or turn == max_turns or not await self._has_unread_mail()
                ):
                    return last_message.text
            if turn < max_turns:
                self._append_limit_warning(max_turns - turn)
                if self._is_restore_notice_pending:
                    self._is_restore_notice_pending = False
                    self.add_prompt(_RESTORE_NOTICE)
                await self._model.request_reply()
        raise AgentLimitError(f"The model was still not done after {max_turns} turns.")

    async def _run_tool_calls(self, calls: list[ToolCall]) -> FinalResult | None:
        """Run all `calls` in order, and return the first `FinalResult`, if there is one."""
        outputs = [await self._run_tool_call(call, next_call) for call, next_call in zip_longest(calls, calls[1:])]
        # In text mode the model replies with whole files, and has no other way to signal that it has finished.
        is_file_reply = self._model.is_text_mode and all(call.name == "write_file" for call in calls)
        reply = next(message for message in reversed(self._model.messages) if isinstance(message, Reply))
        if is_file_reply and reply.cut:
            self._report_truncated_reply()
        elif is_file_reply and not any(output.is_error for output in outputs) and not await self._warn_before_finish():
            return FinalResult("", "Wrote " + ", ".join(str(call.arguments["path"]) for call in calls))
        return next((output.final_result for output in outputs if output.final_result), None)

    async def _warn_before_finish(self) -> bool:
        """Append a one-time warning about a remaining stash or reverted paths. Return whether one was added."""
        checkpointer = self._checkpointer
        if not checkpointer or not (self._has_run_command or await checkpointer.open_inherited_changes()):
            return False
        if await self._create_checkpoint_commit():
            await self._store_checkpoint()
        warning = checkpointer.describe_unreported_reverts(self._model.messages)
        if checkpointer.has_stash and not self._is_stash_announced:
            self._is_stash_announced = True
            warning = f"{STASH_REMINDER}\n{warning}".strip()
        if warning:
            self.add_prompt(warning)
        return bool(warning)

    def _report_truncated_reply(self) -> None:
        self._repetitions.record_occurrence(("truncated",), MAX_REPEATED_ERRORS, "its reply was cut off")
        self.add_prompt(_TRUNCATED_REPLY_PROMPT)

    async def _run_tool_call(self, call: ToolCall, next_call: ToolCall | None) -> ToolOutput:
        """Run `call` and append its result. Consecutive idempotent calls share one checkpoint."""
        toolset = self._toolset
        conversation_id = self._conversation.agent_identity.conversation_id
        self._conversation.tool_call_key = f"{conversation_id}/{call.id}/{len(self._model.messages)}"
        if not toolset.is_idempotent(call):
            return await self._run_call_with_grace_period(call)
        output = await self._call_tool(call)
        is_unsaved = bool(self._unsaved_messages) or (self._checkpointer and toolset.can_change_files(call))
        append_message = self._append_unsaved_message if is_unsaved else self._model.append_message
        append_message(self._build_result(call, output))
        if is_unsaved and not (next_call and toolset.is_idempotent(next_call)):
            await self._create_checkpoint_commit()
            await self._store_checkpoint()
        self._enforce_repetition_limit(call, output)
        return output

    async def _run_call_with_grace_period(self, call: ToolCall) -> ToolOutput:
        """Run a `call` that is not idempotent. A pause gives it `PAUSE_GRACE_PERIOD_SECONDS` to finish.

        After that, a repeatable call runs again on resume, from the last checkpoint. For any other call, the model
        receives an interruption notice.
        """
        blackboard = self._conversation.worker.blackboard
        can_rerun_from_checkpoint = self._toolset.can_rerun_from_checkpoint(call)
        if not can_rerun_from_checkpoint:
            await blackboard.transcripts.flush_transcripts()
        call_task = asyncio.create_task(self._run_and_store_call(call))
        try:
            output = await asyncio.shield(call_task)
        except asyncio.CancelledError:
            is_paused = blackboard.shutdown_event.is_set()
            if is_paused:
                await asyncio.wait([call_task], timeout=PAUSE_GRACE_PERIOD_SECONDS)
            if call_task.cancel():
                await asyncio.wait([call_task])
                if is_paused and not can_rerun_from_checkpoint and self._checkpointer:
                    await self.store_final_checkpoint()
            raise
        self._enforce_repetition_limit(call, output)
        return output

    async def _run_and_store_call(self, call: ToolCall) -> ToolOutput:
        """Run `call` and store its result, with a checkpoint and any new violations if it has changed files."""
        checkpointer = self._checkpointer if self._toolset.can_change_files(call) else None
        self._has_run_command = self._has_run_command or checkpointer is not None
        output = await self._call_tool(call)
        if checkpointer and await self._create_checkpoint_commit():
            self._repetitions.reset_counts()
            with self._conversation.deadline.pause_clock():
                warning = await checkpointer.describe_new_violations() + checkpointer.describe_new_reverts()
            self._append_unsaved_message(ToolResult(call.id, call.name, output.text + warning))
            await self._store_checkpoint()
        else:
            self._model.append_message(self._build_result(call, output))
        return output

    async def _call_tool(self, call: ToolCall) -> ToolOutput:
        start_time = monotonic()
        output = await self._toolset.call_tool(call)
        is_waiting = self._toolset.is_polling(call) or monotonic() - start_time >= MIN_POLLING_SECONDS
        if is_waiting and not output.is_error:
            self._repetitions.reset_counts()
        return output

    def _build_result(self, call: ToolCall, output: ToolOutput) -> ToolResult:
        """Return the result message of `call`, with a warning if it has had the same `output` repeatedly."""
        is_repeated = self._repetitions.get_count(_build_signature(call, output)) + 1 >= REPEAT_WARNING_THRESHOLD
        text = output.text + (_REPEATED_CALL_WARNING if is_repeated else "")
        return ToolResult(call.id, call.name, text, output.images)

    def _enforce_repetition_limit(self, call: ToolCall, output: ToolOutput) -> None:
        """Raise AgentAbortedError if repetitions of `call` with the same `output` have reached the limit."""
        limit = MAX_REPEATED_ERRORS if output.is_error else MAX_REPEATED_RESULTS
        description = f"it called {call.name} with the same result"
        self._repetitions.record_occurrence(_build_signature(call, output), limit, description)

    def _append_limit_warning(self, remaining_turns: int) -> None:
        """Append a one-time warning to a task's conversation when the turn limit or the timeout is near."""
        if self._is_limit_announced or not self._checkpointer or not isinstance(self._model.messages[-1], ToolResult):
            return
        deadline = self._conversation.deadline
        if remaining_turns <= min(LIMIT_WARNING_TURNS, self._conversation.worker.settings.max_turns // 2):
            remainder = f"{remaining_turns} turns"
        elif deadline.remaining_seconds < deadline.total_seconds * LIMIT_WARNING_TIME_FRACTION:
            remainder = f"{deadline.remaining_seconds:.0f} seconds"
        else:
            return
        self._is_limit_announced = True
        self.add_prompt(_LIMIT_WARNING.format(remainder))

    def _cancel_pending_calls(self) -> None:
        for index, call in enumerate(get_pending_tool_calls(self._model.messages)):
            text = _SKIPPED_CALL_RESULT if index else _INTERRUPTED_CALL_RESULT
            self._append_unsaved_message(ToolResult(call.id, call.name, text))

    def _append_unsaved_message(self, message: Message) -> None:
        """Append `message` to the history. The next checkpoint stores it."""
        self._model.append_message(message, skip_transcript=True)
        self._unsaved_messages.append(message)

    async def _create_checkpoint_commit(self) -> bool:
        assert self._checkpointer
        with self._conversation.deadline.pause_clock():
            return await self._checkpointer.create_checkpoint_commit()

    async def _store_checkpoint(self, conflicts: tuple[str, ...] = ()) -> None:
        assert self._checkpointer
        messages, self._unsaved_messages = self._unsaved_messages, []
        message_count = len(self._model.messages) - self._model.initial_prompt_index
        with self._conversation.deadline.pause_clock():
            await self._checkpointer.store_checkpoint(messages, message_count, conflicts)

    async def _has_unread_mail(self) -> bool:
        blackboard = self._conversation.worker.blackboard
        subscriber = self._conversation.agent_identity.subscriber
        return blackboard.run_config.has_mail and await blackboard.mail.has_direct_mail(subscriber)


def _has_command_since_restore(transcript: Sequence[Message]) -> bool:
    """Return whether `transcript` has a command's result after its last restore notice."""
    for message in reversed(transcript):
        if isinstance(message, Prompt) and _RESTORE_NOTICE in message.text:
            return False
        if isinstance(message, ToolResult) and message.name == "run_command":
            return True
    return False


def _build_signature(call: ToolCall, output: ToolOutput) -> tuple[str, ...]:
    return call.name, repr(call.arguments), output.text, str(hash(output.images))


class _RepetitionCounter:
    """Detects a model that makes no progress, by counting identical outcomes since the last new one."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, ...]] = Counter()

    def reset_counts(self) -> None:
        self._counts = Counter(dict.fromkeys(self._counts, 0))

    def get_count(self, signature: tuple[str, ...]) -> int:
        return self._counts[signature]

    def record_occurrence(self, signature: tuple[str, ...], limit: int, description: str) -> None:
        """Count `signature`, and raise AgentAbortedError at `limit`. A new signature resets every count."""
        if signature not in self._counts:
            self.reset_counts()
        self._counts[signature] += 1
        if self._counts[signature] >= limit:
            raise AgentAbortedError(f"The model was stopped because {description} {limit} times.")
