"""Queries for the merged tasks that a conflicting change overlaps."""

from collections.abc import Collection

from swarm_ray.core.state import RunState
from swarm_ray.schema.plan import Task


def list_tasks_changing_path(state: RunState, path: str, commits: Collection[str]) -> list[Task]:
    """Return the tasks whose latest result is one of `commits` and changes `path`."""
    commit_set = set(commits)
    return [
        task_state.task
        for task_state in state.graph.tasks.values()
        if (result := task_state.latest_result) and result.commit in commit_set and path in result.changed
    ]
