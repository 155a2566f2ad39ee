"""The queries that workers may run on the blackboard. A request carries only a query's name."""

from collections.abc import Callable
from typing import Any

from swarm_ray.blackboard import alarms, conflict_queries, merge_queries, mutation_queries, queries, test_queries
from swarm_ray.utils.errors import RefusedError

_QUERIES: tuple[Callable[..., Any], ...] = (
    alarms.detect_alarms,
    merge_queries.get_batch_checks,
    merge_queries.list_intermittent_commands,
    mutation_queries.can_add_test_task,
    mutation_queries.get_mutation_timeout,
    mutation_queries.is_mutation_enabled,
    mutation_queries.list_mutation_records,
    conflict_queries.list_tasks_changing_path,
    queries.count_held_out_failures,
    queries.get_artifacts_to_recheck,
    queries.get_dependency_closure,
    queries.get_gate_check_lists,
    queries.get_head_commit,
    queries.get_held_out_commit,
    queries.get_task_state,
    queries.get_total_tokens,
    queries.get_verification_inputs,
    queries.has_tasks,
    queries.is_user_defined_plan,
    queries.list_answered_questions,
    queries.list_attempt_errors,
    queries.list_cancelled_tasks,
    queries.list_failed_tasks,
    queries.list_leader_checks,
    queries.list_merges_since_task,
    queries.list_notes,
    queries.list_recent_checks,
    queries.list_task_summaries,
    queries.list_tasks,
    queries.list_tolerant_checks,
    queries.list_user_messages,
    queries.render_progress,
    queries.render_task_history,
    queries.render_task_list,
    test_queries.get_merged_test_overlay,
    test_queries.is_user_task,
)
_QUERIES_BY_NAME = {query.__name__: query for query in _QUERIES}


def get_query(name: str) -> Callable[..., Any]:
    """Return the query called `name`. Raises `RefusedError` if it is not registered."""
    if name not in _QUERIES_BY_NAME:
        raise RefusedError(f'"{name}" is not a registered query. Add it to {__name__}.')
    return _QUERIES_BY_NAME[name]
