"""The command that serves MCP."""

from typing import Any

from swarm_ray.cli.app import app
from swarm_ray.cli.options import WorkspacesOption, add_settings_options, get_single_workspace, is_group_selection


@app.command("mcp")
@add_settings_options
def serve_mcp(workspace: WorkspacesOption = None, **settings: Any) -> None:
    """Serve MCP over stdio, so that your assistant can plan and lead runs."""
    import asyncio

    from swarm_ray.mcp import SwarmMCPServer, serve_stdio
    from swarm_ray.mcp.assistant import AssistantSession
    from swarm_ray.mcp.group_tools import GroupSession, create_group_server

    allowed_kinds = settings.pop("allow") or ()
    if workspace and is_group_selection(workspace):
        server = create_group_server(GroupSession(workspace, settings, allowed_kinds))
    else:
        server = SwarmMCPServer(
            AssistantSession(settings | {"workspace": get_single_workspace(workspace)}, allowed_kinds)
        )
    asyncio.run(serve_stdio(server))
