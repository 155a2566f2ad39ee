"""Connects to an MCP server and wraps its tools. The SDK is slow to import, so it is imported on first use."""

import asyncio
import os
import re
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from pydantic_core import to_json

from swarm_ray.agent.tools.user_tool import UserTool
from swarm_ray.policy.secret_detection import find_possible_secrets_in_variables, mask_possible_secrets
from swarm_ray.sandbox.processes import ISOLATED_PYTHON_ARGV
from swarm_ray.sandbox.unconfined import SUPERVISOR_SCRIPT
from swarm_ray.schema.chat import ToolSpec
from swarm_ray.schema.mcp_server import McpServer
from swarm_ray.utils.errors import RefusedError, SwarmError, get_first_leaf_exception
from swarm_ray.utils.text import truncate_middle

if TYPE_CHECKING:
    from mcp import Client

MAX_TOOL_NAME_LENGTH = 64
_INHERITED_VARIABLES = ("HOME", "LANG", "LOGNAME", "PATH", "SHELL", "TERM", "USER")
# The SDK passes no extra file descriptors to a server, so the supervisor detects this process's exit through a named
# pipe. The script opens the pipe for writing first, so that opening it for reading does not block.
_OPEN_LIVENESS_PIPE_SCRIPT = 'exec 4<>"$0" 3<"$0" 4>&-; rm -r "${0%/*}"; exec "$@"'


def get_server_secrets(name: str, server: McpServer, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `environ` that `server` is configured to receive. Raise SwarmError if one is unset."""
    required_variables = [*server.pass_env, *filter(None, [server.api_key_env])]
    if missing := [variable for variable in required_variables if variable not in environ]:
        raise SwarmError(f'The MCP server "{name}" needs {", ".join(missing)}. Set that in your environment.')
    return {variable: environ[variable] for variable in required_variables}


@asynccontextmanager
async def connect_to_server(
    name: str, server: McpServer, working_directory: Path, environ: Mapping[str, str], disconnected: asyncio.Event
) -> AsyncIterator[list[UserTool]]:
    """Connect to `server` and yield its tools. A tool call that finds the connection closed sets `disconnected`.

    Raises SwarmError if the server does not start or the connection breaks.
    """
    passed_variables = get_server_secrets(name, server, environ)
    secrets = list(find_possible_secrets_in_variables(server.env | passed_variables, passed_variables))
    await asyncio.to_thread(import_module, "mcp")
    from mcp import Client

    with tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace") as stderr_file:
        try:
            async with AsyncExitStack() as stack:
                if server.url:
                    transport = await _create_http_transport(
                        server.url, next(iter(passed_variables.values()), None), stack
                    )
                else:
                    inherited = {key: environ[key] for key in _INHERITED_VARIABLES if key in environ}
                    transport = _create_stdio_transport(
                        server.command, working_directory, inherited | server.env | passed_variables, stderr_file, stack
                    )
                async with asyncio.timeout(server.timeout_seconds):
                    client = await stack.enter_async_context(
                        Client(transport, read_timeout_seconds=server.timeout_seconds)
                    )
                    tools = await _list_tools(client, name, secrets, disconnected)
                yield tools
        except Exception as error:
            stderr_file.seek(0)
            detail = truncate_middle(
                mask_possible_secrets(f"{_describe_error(error)}\n{stderr_file.read()}".strip(), secrets), 2000
            )
            raise SwarmError(f'The MCP server "{name}" failed: {detail}') from None


def _create_stdio_transport(
    command: Sequence[str], working_directory: Path, env: dict[str, str], stderr_file: TextIO, stack: AsyncExitStack
) -> Any:
    """Return a transport that runs `command` under the supervisor.

    The supervisor kills the server and its children when this process exits, even by SIGKILL.
    """
    from mcp import StdioServerParameters, stdio_client

    liveness_pipe = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="swarm-ray-mcp-")), "liveness_pipe")
    os.mkfifo(liveness_pipe)
    stack.callback(os.close, os.open(liveness_pipe, os.O_RDWR))
    arguments = [
        "-c",
        _OPEN_LIVENESS_PIPE_SCRIPT,
        str(liveness_pipe),
        *ISOLATED_PYTHON_ARGV,
        SUPERVISOR_SCRIPT,
        "3",
        "",
        "",
        "0",
        str(working_directory),
        *command,
    ]
    return stdio_client(StdioServerParameters(command="/bin/sh", args=arguments, env=env), stderr_file)


async def _create_http_transport(url: str, token: str | None, stack: AsyncExitStack) -> Any:
    import httpx2
    from mcp.client.streamable_http import streamable_http_client

    headers = {"Authorization": f"Bearer {token}"} if token else {}
    http_client = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
    return streamable_http_client(url, http_client=http_client, keep_open_on_network_error=True)


async def _list_tools(client: Client, server: str, secrets: list[str], disconnected: asyncio.Event) -> list[UserTool]:
    """Return all tools of the server, each named `<server>__<tool>`."""
    from mcp.shared.exceptions import MCPError

    page = await client.list_tools()
    tools_by_name = {tool.name: tool for tool in page.tools}
    seen_cursors = set[str]()
    while (cursor := page.next_cursor) is not None and cursor not in seen_cursors:
        seen_cursors.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError:
            if cursor:
                raise
            break  # An empty cursor is valid, but some servers send it to end the list.
        tools_by_name |= {tool.name: tool for tool in page.tools}
    return [
        UserTool(
            ToolSpec(name, tool.description or "", tool.input_schema),
            partial(_call_tool, client, tool.name, secrets, disconnected),
        )
        for name, tool in zip(build_tool_names(server, list(tools_by_name)), tools_by_name.values(), strict=True)
    ]


def build_tool_names(server: str, tool_names: Sequence[str]) -> list[str]:
    """Return a distinct name, valid for every provider, for each of `tool_names`.

    A name that collides after it is sanitized and truncated ends in a hash of the original.
    """
    full_names = [f"{server}__{name}" for name in tool_names]
    valid_names = [re.sub(r"[^A-Za-z0-9_-]", "_", name)[:MAX_TOOL_NAME_LENGTH] for name in full_names]
    counts = Counter(valid_names)
    return [
        valid_name
        if valid_name == full_name or counts[valid_name] == 1
        else f"{valid_name[: MAX_TOOL_NAME_LENGTH - 9]}_{sha256(full_name.encode()).hexdigest()[:8]}"
        for full_name, valid_name in zip(full_names, valid_names, strict=True)
    ]


async def _call_tool(
    client: Client, tool: str, secrets: list[str], disconnected: asyncio.Event, arguments: dict[str, Any]
) -> str:
    """Call `tool` and return its output with `secrets` masked. Raise RefusedError if the call fails."""
    from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

    try:
        result = await client.call_tool(tool, arguments)
    except Exception as error:
        if isinstance(error, ConnectionClosedError | SessionNotFoundError):
            disconnected.set()
        raise RefusedError(mask_possible_secrets(f"The MCP server failed: {_describe_error(error)}", secrets)) from None
    text = mask_possible_secrets(
        "\n".join(map(_render_content_block, result.content)) or to_json(result.structured_content).decode(), secrets
    )
    if result.is_error:
        raise RefusedError(text)
    return text


def _render_content_block(block: Any) -> str:
    """Return the text of `block`, or a placeholder for binary content."""
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"[{block.type} {getattr(block, 'uri', 'left out')}]" if text is None else str(text)


def _describe_error(error: BaseException) -> str:
    error = get_first_leaf_exception(error)
    return "it did not answer in time" if isinstance(error, TimeoutError) else str(error) or repr(error)
