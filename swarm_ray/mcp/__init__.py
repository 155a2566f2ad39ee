"""The MCP server, through which the user's assistant plans and controls runs."""

from swarm_ray.mcp.server import SwarmMCPServer, serve_stdio

__all__ = ["SwarmMCPServer", "serve_stdio"]
