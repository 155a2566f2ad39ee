"""Executor tools that run shell commands, read their output and report a blocked task."""

import asyncio
from dataclasses import dataclass

from swarm_ray.agent import consent
from swarm_ray.agent.tools.base import ConversationContext, FinalResult, Tool
from swarm_ray.utils.errors import RefusedError
from swarm_ray.utils.text import get_text_after_truncation
from swarm_ray.verification.command_registry import LoggedCommand
from swarm_ray.verification.task_environment import format_command_output

DEFAULT_TIMEOUT_SECONDS = 900
"""The timeout of a foreground command that specifies none, unless its task's `timeout_seconds` is shorter."""
MAX_TIMEOUT_SECONDS = 3600
"""The longest timeout or wait that a model can request, unless its task's `timeout_seconds` is longer."""


@dataclass(frozen=True)
class BlockedResult:
    """The result of an attempt that the model cannot finish."""

    reason: str


class RunCommandTool(Tool, name="run_command"):
    """Run a bash command in the project root, offline unless granted. Use background for a server."""

    default_roles = ("executor", "leader", "auditor")
    required_role = "executor"
    is_idempotent = False

    command: str
    timeout_seconds: float | None = None
    background: bool = False

    async def execute_call(self, conversation: ConversationContext) -> str:
        environment = conversation.environment
        timeout = _limit_duration("timeout_seconds", self.timeout_seconds or 0, conversation) or None
        with conversation.deadline.pause_clock():
            if self.background:
                command = await environment.start_background_command(self.command, timeout)
                return f'Started. Call read_output(id="{command.command_id}") to read, wait or stop.'
            timeout = timeout or min(environment.task_timeout_seconds, DEFAULT_TIMEOUT_SECONDS)
            command = await environment.run_logged_command(self.command, timeout)
        result = command.task.result()
        text = f"Exit code {result.exit_code}\n{format_command_output(result)}"
        if result.stop_reason and result.duration_seconds >= timeout:
            text += "\nSet `timeout_seconds` if it needs longer, or `background` if it does not exit."
        if get_text_after_truncation(result.output) != result.output and command.log.line_count:
            text += f'\n[read_output(id="{command.command_id}") pages through all {command.log.line_count} lines.]'
        return text


class ReadOutputTool(Tool, name="read_output"):
    """Read a command's unread output. Can first wait for its exit, or stop it."""

    default_roles = ("executor", "leader", "auditor")
    required_role = "executor"
    is_polling = True

    id: str
    start_line: int | None = None
    wait_seconds: float = 0
    stop: bool = False

    async def execute_call(self, conversation: ConversationContext) -> str:
        commands = conversation.environment.commands
        command = commands.get_command(self.id)
        wait_seconds = _limit_duration("wait_seconds", self.wait_seconds, conversation)
        with conversation.deadline.pause_clock():
            await asyncio.wait([command.task], timeout=wait_seconds)
            if self.stop:
                await commands.stop_commands(command)
        page = command.log.read_page(max(1, self.start_line or command.next_line))
        line_count = command.log.line_count
        command.next_line = min(page.end_line, line_count) + 1
        if not page.text:
            return f"{_format_status(command)}\n[No output after line {line_count}.]"
        continuation = " Call again for more, or set start_line." if page.end_line < line_count else ""
        position = f"[Lines {page.start_line}-{page.end_line} of {line_count}.{continuation}]"
        return f"{_format_status(command)}\n{page.text}{position}"


def _limit_duration(parameter_name: str, seconds: float, conversation: ConversationContext) -> float:
    """Return `seconds`, capped at the longest permitted duration. Raises `RefusedError` if it is negative or NaN."""
    if not seconds >= 0:
        raise RefusedError(f"{parameter_name} is {seconds:g}. It must not be negative.")
    return min(seconds, max(MAX_TIMEOUT_SECONDS, conversation.environment.task_timeout_seconds))


def _format_status(command: LoggedCommand) -> str:
    """Return whether `command` is running, or how it ended."""
    if not command.task.done():
        return "Running"
    if command.task.cancelled():
        return "Stopped"
    if error := command.task.exception():
        return f"Failed: {error}"
    result = command.task.result()
    # A command that never started has an empty log, and the reason is its output.
    start_error = "" if command.log.line_count else result.output
    return "\n".join(filter(None, (f"Exit code {result.exit_code}", start_error, result.stop_reason, result.hint)))


class ReportBlockedTool(Tool, name="report_blocked"):
    """Stop, if the task is ambiguous or cannot be done. To ask the user for an install or the network, say which."""

    default_roles = ("executor",)
    required_role = "executor"

    reason: str
    setup_command: str = ""
    network: bool = False
    rerun_setup: bool = False

    async def execute_call(self, conversation: ConversationContext) -> str | FinalResult:
        if not (self.setup_command or self.network or self.rerun_setup):
            return FinalResult("Reported.", BlockedResult(self.reason))
        try:
            if self.setup_command or self.network:
                commands = [self.setup_command] if self.setup_command else []
                await consent.request_access(conversation, self.reason, commands, self.network)
            if self.rerun_setup:
                await consent.request_setup_rerun(conversation, self.reason)
        except consent.ApprovalDeniedError as error:
            return FinalResult("Reported.", BlockedResult(f"{self.reason}\n{error}"))
        setup_note = " Setup runs on your manifests when you finish." if self.rerun_setup else ""
        return f"Granted. Go on with the task.{setup_note}"
