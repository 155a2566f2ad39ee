"""Queries for the merge queue: what a batch must pass."""

from collections.abc import Sequence

from msgspec import Struct

from swarm_ray.blackboard.queries import compute_check_list_key, list_tolerant_checks
from swarm_ray.blackboard.test_queries import get_merged_test_overlay
from swarm_ray.core.state import RunState
from swarm_ray.schema.plan import Task
from swarm_ray.verification.flake_triage import INTERMITTENT_KEY_PREFIX

MAX_CONCURRENT_MERGES = 32


class BatchChecks(Struct, frozen=True):
    """The checks of a batch, besides the test suite.

    - `batch_tasks`: the tasks in the batch whose checks must pass.
    - `merged_tasks`: the tasks that were merged after a change in the batch started, whose checks must not regress.
    - `tolerant_commands`: for each fix task in the batch, the checks that may keep known failures.
    - `approved_paths`: the test files whose tests may be removed.
    - `intermittent_commands`: as `list_intermittent_commands` returns.
    """

    batch_tasks: list[Task]
    merged_tasks: list[Task]
    tolerant_commands: dict[str, tuple[str, ...]]
    approved_paths: tuple[str, ...]
    intermittent_commands: frozenset[str]


def get_batch_checks(state: RunState, task_names: Sequence[str], commit: str) -> BatchChecks:
    """Return the distinct checks of the batch of `task_names`, without those that already passed on its `commit`."""
    graph = state.graph
    intermittent_commands = list_intermittent_commands(state)
    results = {name: result for name in task_names if (result := graph.tasks[name].latest_result)}
    batch_names = [name for name, result in results.items() if result.commit != commit or intermittent_commands]
    unseen_bases = {result.base for result in results.values()} & {merge.parent for merge in graph.merges}
    merged_names = []
    for merge in reversed(graph.merges[-MAX_CONCURRENT_MERGES:]):
        task = graph.tasks[merge.task].task
        if unseen_bases and not (task.locks or task.host_ports):  # A running task may hold its locks by now.
            merged_names.append(task.name)
        unseen_bases.discard(merge.parent)
    tasks_by_key: dict[tuple[object, ...], Task] = {}
    for name in (*batch_names, *merged_names):
        task = graph.tasks[name].task
        if task.verification_commands and task.is_rechecked:
            tasks_by_key.setdefault(compute_check_list_key(task), task)
    approved_paths = [path for result in results.values() for path in result.approved_paths]
    if state.settings.test_command or any(graph.tasks[name].origin == "fix" for name in batch_names):
        approved_paths += get_merged_test_overlay(state).approved_paths
    return BatchChecks(
        batch_tasks=[task for task in tasks_by_key.values() if task.name in results],
        merged_tasks=[task for task in tasks_by_key.values() if task.name not in results],
        tolerant_commands={
            name: list_tolerant_checks(state, name) for name in batch_names if graph.tasks[name].origin == "fix"
        },
        approved_paths=tuple(approved_paths),
        intermittent_commands=intermittent_commands,
    )


def list_intermittent_commands(state: RunState) -> frozenset[str]:
    """Return the commands that a change of this run caused to fail intermittently."""
    keys = (notice.key for notice in state.notices if notice.key.startswith(INTERMITTENT_KEY_PREFIX))
    return frozenset(key.removeprefix(INTERMITTENT_KEY_PREFIX) for key in keys)
