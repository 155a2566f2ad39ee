"""Drives an agent over the Agent Client Protocol (ACP).

The client offers no file system or terminal capability: the agent uses its own tools, inside the sandbox.
"""

import asyncio
import json
from base64 import b64encode
from typing import Any, cast

import acp
from acp import schema
from pydantic import ValidationError

from swarm_ray.agent.external.command_driver import capture_stream
from swarm_ray.agent.external.process import ExternalAgentProcess
from swarm_ray.agent.metered_model import AgentAbortedError
from swarm_ray.sandbox.output_buffer import OutputBuffer
from swarm_ray.schema.chat import Prompt, Reply, ToolCall, ToolResult
from swarm_ray.utils.text import truncate_middle

MAX_RECORDED_CHARACTERS = 16_000
STDERR_DRAIN_TIMEOUT_SECONDS = 1


async def run_session(agent: ExternalAgentProcess, prompt: str) -> str:
    """Start `agent`, send it `prompt`, and return its final reply. Raise AgentAbortedError if it fails."""
    client = _TranscriptClient(agent)
    stderr = OutputBuffer()
    async with agent.spawn_process() as process:
        stderr_task = asyncio.create_task(capture_stream(agent, process.stderr, stderr))
        try:
            async with acp.connect_to_agent(cast(acp.Client, client), process.stdin, process.stdout) as connection:
                return await _run_turns(connection, client, agent, prompt)
        except (acp.RequestError, ConnectionError, ValidationError) as error:
            await asyncio.wait([stderr_task], timeout=STDERR_DRAIN_TIMEOUT_SECONDS)
            detail = agent.mask_secrets(f"{error} {getattr(error, 'data', None) or ''}".strip())
            raise AgentAbortedError(
                f"The agent failed: {detail}\n{stderr.render_text(agent.mask_secrets)}".strip()
            ) from None
        finally:
            client.flush_transcript()
            stderr_task.cancel()
            await asyncio.wait([stderr_task])


async def _run_turns(connection: acp.Agent, client: _TranscriptClient, agent: ExternalAgentProcess, text: str) -> str:
    """Send `text`, then any mail that arrives during a turn. Return the reply of the last turn."""
    handshake = await connection.initialize(protocol_version=acp.PROTOCOL_VERSION)
    if handshake.protocol_version != acp.PROTOCOL_VERSION:
        raise AgentAbortedError(
            f"The agent uses ACP version {handshake.protocol_version}, and swarm-ray supports version "
            f"{acp.PROTOCOL_VERSION}. Install a release of the agent that supports it."
        )
    capabilities = handshake.agent_capabilities and handshake.agent_capabilities.prompt_capabilities
    image_blocks = []
    if capabilities and capabilities.image:
        image_blocks = [
            schema.ImageContentBlock(type="image", data=b64encode(image.data).decode(), mime_type=image.media_type)
            for image in await agent.load_plan_images()
        ]
    else:
        agent.warn_about_omitted_images()
    session = await connection.new_session(cwd=str(agent.working_directory), mcp_servers=[])
    while True:
        block = schema.TextContentBlock(type="text", text=text)
        response = await connection.prompt(session_id=session.session_id, prompt=[block, *image_blocks])
        image_blocks = []
        reply_text = client.flush_transcript()
        if response.stop_reason != "end_turn":
            raise AgentAbortedError(f"The agent stopped early ({response.stop_reason}). {reply_text}".strip())
        if not (text := await agent.consume_mail_if_direct()):
            return reply_text
        agent.record_message(Prompt(text))


class _TranscriptClient:
    """Records session updates in the transcript.

    A tool call is recorded when it ends, because its arguments arrive after it starts.
    """

    def __init__(self, agent: ExternalAgentProcess) -> None:
        self._agent = agent
        self._pending_text = ""
        self._open_calls: dict[str, dict[str, Any]] = {}

    async def request_permission(
        self, options: list[schema.PermissionOption], **_: Any
    ) -> schema.RequestPermissionResponse:
        """Grant every request: no user is present, and the sandbox and the write scope enforce the limits."""
        for kind in ("allow_once", "allow_always"):
            for option in options:
                if option.kind == kind:
                    outcome = schema.AllowedOutcome(outcome="selected", option_id=option.option_id)
                    return schema.RequestPermissionResponse(outcome=outcome)
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))

    async def session_update(self, update: Any, **_: Any) -> None:
        if isinstance(update, schema.AgentMessageChunk) and isinstance(update.content, schema.TextContentBlock):
            self._pending_text = truncate_middle(self._pending_text + update.content.text, 16 * MAX_RECORDED_CHARACTERS)
        elif isinstance(update, schema.ToolCallStart | schema.ToolCallProgress):
            call = self._open_calls.setdefault(update.tool_call_id, {})
            call |= update.model_dump(mode="json", exclude_none=True)
            if update.status in ("completed", "failed"):
                self._record_tool_call(self._open_calls.pop(update.tool_call_id))

    def flush_transcript(self) -> str:
        """Record the unfinished tool calls and the pending text. Return the text that followed the last call."""
        while self._open_calls:
            self._record_tool_call(self._open_calls.pop(next(iter(self._open_calls))))
        if reply_text := self._pop_pending_text():
            self._agent.record_message(Reply(reply_text))
        return reply_text

    def _record_tool_call(self, call: dict[str, Any]) -> None:
        raw_input = call.get("raw_input")
        arguments = (
            {key: self._format_for_transcript(value) for key, value in raw_input.items()}
            if isinstance(raw_input, dict)
            else {}
        )
        call_id = call["tool_call_id"]
        name = self._format_for_transcript(call.get("title") or call.get("kind", "tool"))
        texts = [text for block in call.get("content", ()) if (text := block.get("content", {}).get("text"))]
        result = "\n".join(texts) or call.get("raw_output") or call.get("status", "")
        self._agent.record_message(Reply(self._pop_pending_text(), (ToolCall(call_id, name, arguments),)))
        self._agent.record_message(ToolResult(call_id, name, self._format_for_transcript(result)))

    def _pop_pending_text(self) -> str:
        text = self._pending_text
        self._pending_text = ""
        return self._format_for_transcript(text.strip())

    def _format_for_transcript(self, value: Any) -> str:
        """Return `value` as text, with secrets masked and its length limited."""
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return truncate_middle(self._agent.mask_secrets(text), MAX_RECORDED_CHARACTERS)
