"""Responses of the MCP tools. Their size is bounded, since each token adds to the assistant's cost."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from swarm_ray.api import Run, TaskResult
from swarm_ray.blackboard import queries
from swarm_ray.config.validation import collect_plan_warnings
from swarm_ray.config.work_items import OMITTED_NOTE_PREFIX
from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.mcp.assistant import AssistantSession
from swarm_ray.reporting.activity import format_activity_line, get_last_output_lines
from swarm_ray.reporting.evidence import summarize_evidence
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Plan, Task
from swarm_ray.utils.errors import SwarmError, suggest_closest_match
from swarm_ray.utils.text import to_single_line, truncate_middle

MAX_LISTED_ITEMS = 20
ToolResponse = dict[str, Any]

_NEXT_STEP_HINTS = {
    "running": "It is still running. Call dag_execute again to wait for it.",
    "failed": "Nothing was delivered. task_status says why; dag_execute with resume=true tries the failed tasks again.",
    "paused": "Fix the cause, then call dag_execute with resume=true.",
    "detached": "It may still be running on its cluster. dag_execute with resume=true attaches to it.",
    "question": "Put the question to the user, then call dag_execute with their answer.",
    "dependencies": "Only the user can allow this: they run `swarm-ray resume --rerun-setup`.",
    "budget": "Call dag_execute with a higher budget_tokens or budget_usd. It is the new total.",
}


def build_draft_response(assistant: AssistantSession) -> ToolResponse:
    plan = assistant.draft_plan
    assert plan
    return {
        "status": "draft",
        "tasks": len(plan.tasks),
        "warnings": list(collect_plan_warnings(plan))[:MAX_LISTED_ITEMS],
        "needs_the_user": [
            request.description for request in assistant.list_draft_permission_requests()[:MAX_LISTED_ITEMS]
        ],
        "next": "Nothing runs until you call dag_execute.",
    }


def build_run_response(run: Run) -> ToolResponse:
    result = run.result()
    failed = [task for task in result.tasks if task.status == "failed"]
    cancelled = [task for task in result.tasks if task.cancelled]
    unverified = [task.name for task in result.tasks if task.status == "completed" and not task.verified]
    notices = (event.text for event in run.events if isinstance(event, ev.Noticed))
    details = {
        "reason": truncate_middle(result.reason, 4000),
        "question": result.question,
        "answer": result.answer,
        "now": [format_activity_line(activity) for activity in result.activities[:MAX_LISTED_ITEMS]],
        "cancelled": {task.name: to_single_line(task.error or "", 400) for task in cancelled[:MAX_LISTED_ITEMS]},
        "failed": {task.name: to_single_line(task.error or "", 400) for task in failed[:MAX_LISTED_ITEMS]},
        "unverified": len(unverified),
        "evidence": " ".join(summarize_evidence(run.state)),
        "warnings": [to_single_line(warning, 600) for warning in result.warnings[:MAX_LISTED_ITEMS]],
        "left_out": [text for text in notices if text.startswith(OMITTED_NOTE_PREFIX)][:MAX_LISTED_ITEMS],
        "delivered": result.delivered and _truncate_names(result.delivered),
        "branch": result.branch,
        "pull_request": result.pull_request,
        "cached_tokens": result.usage.cached_tokens,
        "usd": result.usage.usd,
        "next": _NEXT_STEP_HINTS.get("question" if result.question else result.cause)
        or _NEXT_STEP_HINTS.get(result.status),
    }
    counts = Counter(task.status for task in result.tasks)
    response = {"run_id": run.id, "status": result.status, "counts": counts, "tokens": result.usage.total_tokens}
    return response | {key: value for key, value in details.items() if value}


def build_task_list_response(source: Plan | Run, status: str | None, offset: int, limit: int) -> ToolResponse:
    rows: list[tuple[Task, TaskResult | None]]
    if isinstance(source, Plan):
        header: ToolResponse = {"status": "draft"}
        rows = [(task, None) for task in source.tasks if status in (None, "pending")]
    else:
        result = source.result()
        task_states = source.state.graph.tasks
        header = {"run_id": source.id, "status": result.status}
        rows = [(task_states[task.name].task, task) for task in result.tasks if status in (None, task.status)]
    return header | {"total": len(rows), "tasks": [_build_task_row(*row) for row in rows[offset : offset + limit]]}


def build_task_response(source: Plan | Run, name: str) -> ToolResponse:
    if isinstance(source, Plan):
        tasks = {task.name: task for task in source.tasks}
        if name not in tasks:
            raise SwarmError(f'The draft has no task "{name}".{suggest_closest_match(name, tasks)}')
        return {"status": "draft"} | tasks[name].model_dump(mode="json", exclude_defaults=True)
    result = source.result()
    task_state = source.state.graph.get_task_state(name)
    task_result = next(task for task in result.tasks if task.name == name)
    details: ToolResponse = {
        "tokens": task_result.total_tokens,
        "cached_tokens": task_result.cached_tokens,
        "usd": task_result.usd,
        "fixed_tests": _truncate_names(task_result.fixed_tests),
        "own_tests": _truncate_names(task_result.own_tests),
        "unchanged": task_result.unchanged,
    }
    if task_result.candidates:
        details["candidates"] = [asdict(candidate) for candidate in task_result.candidates]
    if activity := next((activity for activity in result.activities if activity.task == name), None):
        details |= {"now": format_activity_line(activity), "output": get_last_output_lines(activity, MAX_LISTED_ITEMS)}
    return (
        {"run_id": source.id}
        | _build_task_row(task_state.task, task_result)
        | {key: value for key, value in details.items() if value}
        | {"story": queries.render_task_history(source.state, name)}
    )


def build_mail_response(run: Run) -> ToolResponse:
    """Return the last five messages to the user, or an empty response if there are none."""
    sent = [event for event in run.events if isinstance(event, ev.Sent) and event.to == USER_ADDRESS]
    return (
        {"messages": [{"from": event.by, "text": truncate_middle(event.text, 2000)} for event in sent[-5:]]}
        if sent
        else {}
    )


def _build_task_row(task: Task, result: TaskResult | None) -> ToolResponse:
    row: ToolResponse = {"name": task.name, "status": "pending", "blocked_by": _truncate_names(task.blocked_by)}
    if result:
        row |= {"status": result.status, "verified": result.verified, "attempts": result.attempts}
        row |= {"evidence": result.evidence} if result.status == "completed" else {}
        row |= {"error": to_single_line(result.error, 200)} if result.error else {}
    return row


def _truncate_names(names: Sequence[str]) -> list[str]:
    if len(names) <= MAX_LISTED_ITEMS:
        return list(names)
    return [*names[:MAX_LISTED_ITEMS], f"and {len(names) - MAX_LISTED_ITEMS} more"]
