"""The public API, on which the command line, the web page and the MCP server are built."""

from typing import TYPE_CHECKING

from swarm_ray.utils.module_discovery import create_export_loader

if TYPE_CHECKING:
    from swarm_ray.api.run import Run
    from swarm_ray.api.run_group import RunGroup
    from swarm_ray.api.swarm import Swarm
    from swarm_ray.api.swarm_group import SwarmGroup
    from swarm_ray.reporting.group_result import GroupResult
    from swarm_ray.reporting.result import Result, TaskResult, Usage
    from swarm_ray.schema.activity import Activity
else:
    __getattr__ = create_export_loader(__name__)

__all__ = ["Activity", "GroupResult", "Result", "Run", "RunGroup", "Swarm", "SwarmGroup", "TaskResult", "Usage"]
