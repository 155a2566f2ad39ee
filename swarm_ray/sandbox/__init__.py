"""Running commands in a tree, isolated from the host."""

from typing import TYPE_CHECKING

from swarm_ray.utils.module_discovery import create_export_loader

if TYPE_CHECKING:
    from swarm_ray.sandbox.backend import Backend, SandboxUnavailableError
    from swarm_ray.sandbox.backend_selection import select_backend
    from swarm_ray.sandbox.external_program import ExternalProgram
    from swarm_ray.sandbox.layers import SetupLayer
    from swarm_ray.sandbox.sandbox import CommandResult, Sandbox
else:
    __getattr__ = create_export_loader(__name__)

__all__ = [
    "Backend",
    "CommandResult",
    "ExternalProgram",
    "Sandbox",
    "SandboxUnavailableError",
    "SetupLayer",
    "select_backend",
]
