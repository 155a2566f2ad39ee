"""The changes that resuming a stored run makes to its task graph."""

from collections.abc import Sequence

from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.core.task_graph import TaskGraph
from swarm_ray.schema.plan import Task
from swarm_ray.utils.errors import SwarmError


def replace_planned_tasks(graph: TaskGraph, tasks: Sequence[Task]) -> None:
    """Replace the tasks defined by the plan with `tasks`.

    A completed task stays completed, but the final gate runs only the checks in `tasks`. Raises `SwarmError` if a
    completed task's work was edited, or if an added task depends on a removed one.
    """
    requested_tasks = {task.name: task for task in tasks}
    completed_names = {
        name for name, task_state in graph.tasks.items() if task_state.status in ("completed", "merging")
    }
    for name in completed_names & requested_tasks.keys():
        old_task = graph.tasks[name].task
        new_task = requested_tasks[name]
        if (old_task.description, old_task.command) != (new_task.description, new_task.command):
            raise SwarmError(f'Task "{name}" is complete, and is never repeated. Give the edited one a new name.')
    omitted_names = {
        name for name, task_state in graph.tasks.items() if task_state.origin == "plan"
    } - requested_tasks.keys()
    removed_names = omitted_names - completed_names
    for task_state in graph.tasks.values():
        if (
            task_state.name not in requested_tasks
            and task_state.name not in removed_names
            and (removed_blockers := removed_names & set(task_state.task.blocked_by))
        ):
            raise SwarmError(
                f'Task "{min(removed_blockers)}" cannot be removed: the added task "{task_state.name}" waits for it.'
            )
    graph.add_tasks(tasks, USER_ADDRESS)
    for task in tasks:
        graph.update_task(task, USER_ADDRESS)
    for name in sorted(omitted_names & completed_names):
        graph.update_task(
            graph.tasks[name].task.model_copy(update={"verification_commands": (), "recheck": False}), USER_ADDRESS
        )
    for name in sorted(removed_names):
        graph.remove_task(name, USER_ADDRESS)


def retry_failed_tasks(graph: TaskGraph) -> None:
    """Reopen every failed task with its full `max_attempts`, except fix tasks that no other task waits for."""
    blocker_names = {
        name
        for task_state in graph.tasks.values()
        if not task_state.is_cancelled
        for name in task_state.task.blocked_by
    }
    failed_tasks = (
        task_state
        for task_state in graph.tasks.values()
        if task_state.status == "failed" and (task_state.origin != "fix" or task_state.name in blocker_names)
    )
    graph.reopen_tasks({task_state.name: task_state.task.max_attempts for task_state in failed_tasks}, USER_ADDRESS)
