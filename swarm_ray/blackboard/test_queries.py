"""Queries about the changes that tasks make to existing tests."""

from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.core.state import RunState
from swarm_ray.policy.test_files import TestOverlay


def get_merged_test_overlay(state: RunState) -> TestOverlay:
    """Return the overlay for the head commit.

    Each extended test file maps to its last version that the user accepted: the one before its first extension.
    """
    commit_by_path: dict[str, str] = {}
    approved_paths: dict[str, None] = {}
    for merge in state.graph.merges:
        if result := state.graph.tasks[merge.task].latest_result:
            for path in result.approved_paths:
                commit_by_path.pop(path, None)
                approved_paths[path] = None
            for path in result.extended_tests:
                commit_by_path.setdefault(path, merge.parent)
    return TestOverlay(state.start_event.snapshot, commit_by_path, tuple(approved_paths))


def is_user_task(state: RunState, task_name: str) -> bool:
    """Return whether the user added a task called `task_name`, and so approved its write scope.

    A task that an MCP assistant adds to a live run counts too, since the user approves its scope at that time.
    """
    task_state = state.graph.tasks.get(task_name)
    if task_state is None or task_state.added_by != USER_ADDRESS:
        return False
    return state.settings.trust_plan or task_state.origin == "added"
