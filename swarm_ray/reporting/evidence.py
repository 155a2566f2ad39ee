"""The evidence for each task, and its description in the closing lines, the report and the page."""

from collections import Counter

from msgspec.structs import replace

from swarm_ray.blackboard.mutation_queries import get_mutation_report
from swarm_ray.core.state import RunState
from swarm_ray.core.task_state import TaskState
from swarm_ray.reporting.event_text import format_count, format_list
from swarm_ray.reporting.mutation import summarize_mutation
from swarm_ray.verification.evidence import Evidence, EvidenceLevel, classify_evidence

MAX_LISTED_ITEMS = 5
_DESCRIPTIONS: dict[EvidenceLevel | None, str] = {
    "tested": "a check failed before the work and passes now",
    "self_tested": "only its own tests failed before the work and pass now",
    "regression": "its checks pass without the work too",
    "none": "no check verifies it",
    None: "its checks have no result from before the work",
}


def get_task_evidence(task_state: TaskState) -> Evidence:
    """Return the evidence for a task. Its level is "none" unless the task's own or held-out checks verify it."""
    result = task_state.latest_result
    evidence = classify_evidence(result) if result and task_state.is_verified else Evidence("none")
    is_tested = task_state.has_held_out_evidence and not task_state.has_outdated_checks
    return replace(evidence, level="tested") if is_tested else evidence


def is_task_unchanged(task_state: TaskState) -> bool:
    """Return whether an executor's model completed the task without changing a file."""
    result = task_state.latest_result
    is_model_work = task_state.task.needs_model and task_state.task.assignee != "advisor"
    return is_model_work and task_state.status == "completed" and result is not None and result.commit == result.base


def describe_evidence(task_state: TaskState) -> str:
    """Return the evidence for a completed task in words, or "" for any other task."""
    if task_state.status != "completed":
        return ""
    evidence = get_task_evidence(task_state)
    sentences = [
        f"{_format_level(evidence.level)}: {_DESCRIPTIONS[evidence.level]}.",
        "It made held-out checks pass." if task_state.has_held_out_evidence else "",
        "Nothing changed." if is_task_unchanged(task_state) else "",
        *_describe_tests(evidence.fixed_tests, evidence.own_tests),
    ]
    return " ".join(filter(None, sentences))


def summarize_evidence(state: RunState) -> list[str]:
    """Return the closing lines: the number of tasks at each level, the tests that now pass, and the mutants."""
    task_states = [task_state for task_state in state.graph.tasks.values() if task_state.status == "completed"]
    evidence_list = [get_task_evidence(task_state) for task_state in task_states]
    mutation_lines = [line] if (line := summarize_mutation(get_mutation_report(state))) else []
    if all(evidence.level == "none" for evidence in evidence_list):
        return mutation_lines  # A warning names the tasks that have no check.
    counts = Counter(evidence.level for evidence in evidence_list)
    levels = ", ".join(f"{counts[level]:,} {_format_level(level)}" for level in _DESCRIPTIONS if counts[level])
    fixed_tests = dict.fromkeys(test_id for evidence in evidence_list for test_id in evidence.fixed_tests)
    own_tests = dict.fromkeys(test_id for evidence in evidence_list for test_id in evidence.own_tests)
    return [f"Evidence: {levels}.", *_describe_tests(tuple(fixed_tests), tuple(own_tests)), *mutation_lines]


def _format_level(level: EvidenceLevel | None) -> str:
    return level or "not measured"


def _describe_tests(fixed_tests: tuple[str, ...], own_tests: tuple[str, ...]) -> list[str]:
    return [
        f"From failing to passing, {format_count(len(test_ids), noun)}: {format_list(test_ids, MAX_LISTED_ITEMS)}."
        for noun, test_ids in (("existing test", fixed_tests), ("self-written test", own_tests))
        if test_ids
    ]
