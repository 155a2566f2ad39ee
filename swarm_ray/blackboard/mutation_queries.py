"""Queries about mutation testing: whether it applies, its time limit, and its stored results."""

import msgspec

from swarm_ray.blackboard.queries import is_user_defined_plan
from swarm_ray.core.ledger import RUN_ACCOUNT_KEY
from swarm_ray.core.state import RunState
from swarm_ray.schema.mutation import MUTATION_RECORD_PREFIX, MutationRecord, MutationReport

TIME_SHARE = 0.25
MIN_TOTAL_SECONDS = 60
# A goal's code is measured again after a fix or added tests, so one measurement may not use all the remaining time.
GOAL_MEASUREMENT_SHARE = 2 / 3
MAX_BUDGET_FRACTION_FOR_TESTS = 0.5


def is_mutation_enabled(state: RunState) -> bool:
    return _is_goal_run(state) if state.settings.mutation is None else state.settings.mutation


def can_add_test_task(state: RunState) -> bool:
    """Return whether the run is for a goal, and has enough budget left that an optional task should not pause it."""
    return _is_goal_run(state) and state.ledger.get_usage_fraction(RUN_ACCOUNT_KEY) <= MAX_BUDGET_FRACTION_FOR_TESTS


def list_mutation_records(state: RunState) -> list[MutationRecord]:
    return [
        msgspec.convert(record.value, MutationRecord)
        for key, record in state.records.items()
        if key.startswith(MUTATION_RECORD_PREFIX)
    ]


def get_mutation_report(state: RunState) -> MutationReport | None:
    """Return the report for the commit that would be delivered, if it was measured."""
    record = state.records.get(MUTATION_RECORD_PREFIX + state.deliverable_commit)
    return msgspec.convert(record.value, MutationRecord).report if record else None


def get_mutation_timeout(state: RunState) -> float:
    """Return the seconds that the next measurement may take."""
    total_seconds = state.settings.mutation_seconds or max(MIN_TOTAL_SECONDS, TIME_SHARE * _sum_task_seconds(state))
    remaining_seconds = max(0, total_seconds - sum(record.report.seconds for record in list_mutation_records(state)))
    return remaining_seconds * GOAL_MEASUREMENT_SHARE if _is_goal_run(state) else remaining_seconds


def _is_goal_run(state: RunState) -> bool:
    return bool(state.plan.goal) and not is_user_defined_plan(state)


def _sum_task_seconds(state: RunState) -> float:
    """Return the time during which at least one task was running. Lost claims, whose end is unknown, are omitted."""
    claims = (claim for task_state in state.graph.tasks.values() for claim in task_state.claims)
    intervals = sorted(
        (claim.started_at, claim.ended_at) for claim in claims if claim.ended_at and claim.outcome != "lost"
    )
    total_seconds = latest_end = 0.0
    for start, end in intervals:
        total_seconds += max(0, end - max(start, latest_end))
        latest_end = max(latest_end, end)
    return total_seconds
