"""What a generated task needs in order to run the checks of other tasks."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from swarm_ray.policy.approvals import get_requested_grants
from swarm_ray.schema.plan import Grants, Task


def merge_check_requirements(tasks: Sequence[Task]) -> dict[str, Any]:
    """Return the fields of a task that has the checks of `tasks`, with their grants, resources, locks and timeout."""
    task_grants = (Grants.model_validate(get_requested_grants(task)) for task in tasks)
    commands = (command for task in tasks for command in task.verification_commands)
    default_timeout = Task.model_fields["timeout_seconds"].default
    return reduce(Grants.merge_grants, task_grants, Grants()).model_dump() | {
        "verification_commands": list(dict.fromkeys(commands)),
        "resources": next((task.resources for task in tasks if task.resources), None),
        "timeout_seconds": max((task.timeout_seconds for task in tasks), default=default_timeout),
        "locks": sorted({lock for task in tasks for lock in task.locks}),
        "recheck": False,
    }
