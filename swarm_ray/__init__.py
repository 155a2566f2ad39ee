"""Turn a goal or a task graph into verified code in a workspace, on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from swarm_ray.api import GroupResult, Result, Run, RunGroup, Swarm, SwarmGroup, TaskResult, Usage
    from swarm_ray.api.plans import Plan, Task
    from swarm_ray.utils.errors import SwarmError

__version__ = "0.2.0"
__all__ = [
    "GroupResult",
    "Plan",
    "Result",
    "Run",
    "RunGroup",
    "Swarm",
    "SwarmError",
    "SwarmGroup",
    "Task",
    "TaskResult",
    "Usage",
]

# Exports are imported on first access, so that `swarm-ray --help` starts quickly. The default module is `api`.
_EXPORT_MODULES = {"Plan": "schema.plan", "Task": "schema.plan", "SwarmError": "utils.errors"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORT_MODULES.get(name, 'api')}"), name)
