"""An Agent Client Protocol adapter for the command agent.

Like real agents, it reports success after a failed call.
"""

import asyncio
import os
from contextlib import suppress
from urllib.error import HTTPError

import acp
from acp import schema
from command_agent import run_tool_calls

PERMISSION_OPTIONS = [
    schema.PermissionOption(option_id=kind, name=kind, kind=kind) for kind in ("reject_once", "allow_once")
]


class Agent:
    def on_connect(self, client):
        self.client = client
        self.history = []

    async def initialize(self, protocol_version, **_):
        return schema.InitializeResponse(
            protocol_version=int(os.environ.get("ACP_VERSION", protocol_version)),
            agent_capabilities={"promptCapabilities": {"image": True}},
        )

    async def new_session(self, **_):
        return schema.NewSessionResponse(session_id="session-1")

    async def prompt(self, session_id, prompt, **_):
        tool_call = schema.ToolCallUpdate(tool_call_id="all")
        response = await self.client.request_permission(
            session_id=session_id, tool_call=tool_call, options=PERMISSION_OPTIONS
        )
        assert response.outcome.option_id == "allow_once"
        image_notes = "".join(f"\n[{block.mime_type}]" for block in prompt[1:])
        self.history.append({"role": "user", "content": prompt[0].text + image_notes})
        with suppress(HTTPError):
            for call_id, command, output in run_tool_calls(self.history):
                await self.send_update("tool_call", toolCallId=call_id, title="sh", rawInput={"command": command})
                await self.send_update("tool_call_update", toolCallId=call_id, status="completed", rawOutput=output)
        reply_text = self.history[-1]["content"]
        await self.send_update("agent_message_chunk", content={"type": "text", "text": reply_text})
        return schema.PromptResponse(stop_reason="refusal" if reply_text == "I will not." else "end_turn")

    async def send_update(self, kind, **fields):
        await self.client.session_update(session_id="session-1", update={"sessionUpdate": kind, **fields})


asyncio.run(acp.run_agent(Agent()))
