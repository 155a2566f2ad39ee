"""Selects the next task: by priority, then the longest critical path, then the most dependents, then plan order.

A task never starts while a conflicting task is running or merging. Two tasks conflict if they share a lock, or if one
could write a path on which the other had a merge conflict.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Literal

from swarm_ray.core.task_state import TaskState
from swarm_ray.schema.plan import Grants, Task
from swarm_ray.utils.path_patterns import has_scope_overlap

QueueName = Literal["executor", "advisor"]
type TaskPredicate = Callable[[Task], bool]
_SortKey = tuple[str, float, int, int, str]  # Priority, -critical path, -dependent count, plan index, name.


def get_queue_name(task: Task) -> QueueName:
    return "advisor" if task.assignee == "advisor" else "executor"


def get_task_locks(task: Task, shared_grants: Grants) -> frozenset[str]:
    """Return the locks that `task` holds while active: its own, one per host port, and one for its named member."""
    port_locks = (f"port {port}" for port in task.host_ports + shared_grants.host_ports)
    member_locks = [f"member {task.assignee}"] if task.assignee not in (None, "advisor") else []
    return frozenset((*task.locks, *port_locks, *member_locks))


def build_dependents_map(tasks: Iterable[Task]) -> dict[str, list[str]]:
    """Map each blocker's name to the names of the tasks that it directly blocks."""
    dependents = defaultdict(list)
    for task in tasks:
        for blocker in set(task.blocked_by):
            dependents[blocker].append(task.name)
    return dependents


def compute_critical_path_seconds(tasks: Mapping[str, Task], unknown_seconds: float | None = None) -> dict[str, float]:
    """Return, for each task, the time from its start to the end of its longest chain of dependents.

    A task with no estimate counts as `unknown_seconds`, by default the mean of the other estimates.
    """
    if unknown_seconds is None:
        unknown_seconds = fmean([task.estimated_seconds for task in tasks.values() if task.estimated_seconds] or [1])
    unvisited_dependent_counts = {name: len(names) for name, names in build_dependents_map(tasks.values()).items()}
    path_seconds = dict.fromkeys(tasks, 0.0)
    worklist = [name for name in tasks if name not in unvisited_dependent_counts]
    for name in worklist:
        task = tasks[name]
        path_seconds[name] += unknown_seconds if task.estimated_seconds is None else task.estimated_seconds
        for blocker in set(task.blocked_by):
            path_seconds[blocker] = max(path_seconds[blocker], path_seconds[name])
            unvisited_dependent_counts[blocker] -= 1
            if not unvisited_dependent_counts[blocker]:
                worklist.append(blocker)
    return path_seconds


class Scheduler:
    """Priority queues of ready tasks. All of its state can be rebuilt from the task states."""

    def __init__(self, task_states: Mapping[str, TaskState], shared_grants: Grants) -> None:
        tasks = {name: task_state.task for name, task_state in task_states.items()}
        path_seconds = compute_critical_path_seconds(tasks)
        self.dependents = build_dependents_map(tasks.values())
        self._task_states = task_states
        self._shared_grants = shared_grants
        self._sort_keys = {
            name: (task.priority, -path_seconds[name], -len(self.dependents.get(name, ())), index, name)
            for index, (name, task) in enumerate(tasks.items())
        }
        self._incomplete_blocker_counts = {
            name: sum(1 for blocker in set(task.blocked_by) if task_states[blocker].status != "completed")
            for name, task in tasks.items()
        }
        self._ready_heaps: dict[QueueName, list[_SortKey]] = {"executor": [], "advisor": []}
        self._queued_names: set[str] = set()
        self._active_tasks: dict[str, TaskState] = {}
        self._locks_by_exclusive_task: dict[str, frozenset[str]] = {}
        self._waiters_by_task: dict[str, list[str]] = defaultdict(list)
        for task_state in task_states.values():
            if task_state.status != "completed":
                self.handle_status_change(task_state)

    def count_ready_tasks(self, queue: QueueName) -> int:
        return len(self._ready_heaps[queue])

    def handle_status_change(self, task_state: TaskState) -> None:
        """Update the queues after the status of `task_state` has changed."""
        name = task_state.name
        if task_state.status in ("running", "merging"):
            self._active_tasks[name] = task_state
            if (locks := self._get_locks(task_state.task)) or task_state.conflicted_paths:
                self._locks_by_exclusive_task[name] = locks
            return
        self._active_tasks.pop(name, None)
        self._locks_by_exclusive_task.pop(name, None)
        for waiter in self._waiters_by_task.pop(name, ()):
            self._enqueue_task_if_ready(waiter)
        if task_state.status == "completed":
            for dependent in self.dependents.get(name, ()):
                self._incomplete_blocker_counts[dependent] -= 1
                self._enqueue_task_if_ready(dependent)
        else:
            self._enqueue_task_if_ready(name)

    def pop_next_task(self, queue: QueueName, predicate: TaskPredicate | None) -> TaskState | None:
        """Remove and return the first task in `queue` that can start now and satisfies `predicate`, if any.

        A task that conflicts with an active one leaves the queue until the active task ends.
        """
        heap = self._ready_heaps[queue]
        rejected_names = []
        selected = None
        while heap and selected is None:
            task_state = self._task_states[heapq.heappop(heap)[-1]]
            self._queued_names.discard(task_state.name)
            if task_state.status != "pending":
                continue
            if conflicting_name := self._find_conflicting_task(task_state):
                self._waiters_by_task[conflicting_name].append(task_state.name)
            elif predicate and not predicate(task_state.task):
                rejected_names.append(task_state.name)
            else:
                selected = task_state
        for name in rejected_names:
            self._enqueue_task_if_ready(name)
        return selected

    def _enqueue_task_if_ready(self, name: str) -> None:
        task_state = self._task_states[name]
        if (
            task_state.status == "pending"
            and not self._incomplete_blocker_counts[name]
            and name not in self._queued_names
        ):
            self._queued_names.add(name)
            heapq.heappush(self._ready_heaps[get_queue_name(task_state.task)], self._sort_keys[name])

    def _get_locks(self, task: Task) -> frozenset[str]:
        """Return `get_task_locks`, with a fast path for the common task that has none."""
        if task.locks or task.host_ports or task.assignee or self._shared_grants.host_ports:
            return get_task_locks(task, self._shared_grants)
        return frozenset()

    def _find_conflicting_task(self, task_state: TaskState) -> str | None:
        """Return the name of an active task that conflicts with `task_state`, if any."""
        locks = self._get_locks(task_state.task)
        for name in self._active_tasks if task_state.conflicted_paths else self._locks_by_exclusive_task:
            if not locks.isdisjoint(self._locks_by_exclusive_task.get(name, ())) or _has_path_conflict(
                task_state, self._active_tasks[name]
            ):
                return name
        return None


def _has_path_conflict(first: TaskState, second: TaskState) -> bool:
    return _can_write_any_path(second.task, first.conflicted_paths) or _can_write_any_path(
        first.task, second.conflicted_paths
    )


def _can_write_any_path(task: Task, paths: tuple[str, ...]) -> bool:
    if not paths or not (task.command or task.needs_model):
        return False
    return task.writable_files is None or has_scope_overlap(task.declared_writable_paths, paths)
