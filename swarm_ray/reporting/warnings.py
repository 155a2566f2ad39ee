"""The warnings that end a run's summary, and that `Result.warnings` lists."""

from swarm_ray.blackboard.mutation_queries import get_mutation_report
from swarm_ray.core.state import RunState
from swarm_ray.reporting.event_text import format_count, format_list
from swarm_ray.reporting.evidence import is_task_unchanged
from swarm_ray.reporting.mutation import list_mutation_warnings

MAX_LISTED_ITEMS = 5
MAX_LISTED_TESTS = 5
ALWAYS_LISTED_TOPICS = ("mail", "flaky", "published")
_CLOSING_TOPICS = ("unverified", "dependencies", "verification")


def list_run_warnings(state: RunState) -> list[str]:
    """Return a sentence for each limit on what the run has verified or kept."""
    completed_states = [task_state for task_state in state.graph.tasks.values() if task_state.status == "completed"]
    results = [task_state.latest_result for task_state in completed_states if task_state.latest_result]
    warnings = []
    if unchecked_names := [
        task_state.name
        for task_state in completed_states
        if not (task_state.latest_result and task_state.latest_result.checks)
    ]:
        warnings.append(f"Unverified, with no check of their own: {format_list(unchecked_names, MAX_LISTED_ITEMS)}.")
    if unchanged_names := [task_state.name for task_state in completed_states if is_task_unchanged(task_state)]:
        warnings.append(f"The model changed nothing in: {format_list(unchanged_names, MAX_LISTED_ITEMS)}.")
    changed_paths = {path for result in results for path in result.changed}
    if dropped_paths := [path for result in results for path in result.dropped if path not in changed_paths]:
        listing = format_list(list(dict.fromkeys(dropped_paths)), MAX_LISTED_ITEMS)
        warnings.append(
            f"Left out, as ignored, by-products or out of scope: {listing}. "
            "A task keeps what its expected_artifacts name."
        )
    warnings += list_mutation_warnings(get_mutation_report(state))
    warnings += _describe_known_failures(state)
    warnings += [notice.text for notice in state.notices if notice.topic in ALWAYS_LISTED_TOPICS]
    if state.status == "succeeded" or state.current_delivery:
        warnings += [notice.text for notice in state.notices if notice.topic in _CLOSING_TOPICS]
    return list(dict.fromkeys(warnings))


def _describe_known_failures(state: RunState) -> list[str]:
    """Return a sentence for each check that passed the gate on the accepted commit with tests that still fail."""
    step_data = [record.value.get("data", {}) for record in state.records.values() if state.accepted_commit]
    gates = [data for data in step_data if data.get("gated") == state.accepted_commit]
    return [
        f"`{check['command']}` still fails {format_count(check['counts']['failed'], 'test')}, "
        "as before the run: "
        f"{format_list(check['failing_tests'], MAX_LISTED_TESTS)}."
        for gate in gates[-1:]
        for check in gate.get("checks", ())
        if check.get("failing_tests") and not check["exit_code"]
    ]
