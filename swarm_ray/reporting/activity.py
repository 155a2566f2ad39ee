"""Derive and format the current activity of each running task and role."""

import time
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from swarm_ray.core.state import RunState
from swarm_ray.core.task_state import TaskState
from swarm_ray.reporting.event_text import format_duration
from swarm_ray.schema.activity import Activity, ActivityKind
from swarm_ray.utils.text import escape_control_characters, to_single_line

_TEMPLATES: dict[ActivityKind, str] = {
    "command": "running {}",
    "check": "running the check {}",
    "setup": "running setup: {}",
    "model": "waiting for {}",
    "provider": "waiting for the provider of {}: rate limit or retry",
    "budget": "waiting for budget that other calls have reserved",
    "mail": "waiting for a reply from {}",
    "user": "waiting for your answer",
    "tool": "working: {}",
    "starting": "starting",
    "merging": "merging: {}",
}


def list_current_activities(state: RunState, published: Iterable[Activity]) -> list[Activity]:
    """Return the roles' activities, then one for each running or merging task.

    `published` can be a second older than `state`, so the activity that started last is a task's current one.
    """
    graph = state.graph
    task_activities = {
        name: _infer_task_activity(state, task_state)
        for name, task_state in (graph.running_tasks | graph.merging_tasks).items()
    }
    role_activities = [Activity(question.by, "", "user", question.at) for question in state.open_questions]
    for activity in (*_list_model_calls(state), *published):
        if activity.has_ended:
            continue
        if not activity.task:
            role_activities.append(activity)
        elif activity.task in graph.running_tasks:
            current = task_activities[activity.task]
            is_within_claim = activity.started_at >= graph.tasks[activity.task].claims[-1].started_at
            if is_within_claim and (current.kind != "model" or activity.started_at >= current.started_at):
                task_activities[activity.task] = replace(activity, by=current.by)
    return [*role_activities, *task_activities.values()]


def describe_activity(activity: Activity) -> str:
    """Return one line such as "running the check pytest"."""
    text = _TEMPLATES[activity.kind].format(to_single_line(activity.detail, 160))
    return escape_control_characters(text + (f" (turn {activity.turn})" if activity.turn else ""))


def format_activity_line(activity: Activity) -> str:
    """Return the task or role, its activity, and the time since the activity started."""
    duration = format_duration(max(0, int(time.time() - activity.started_at)))
    return f"{escape_control_characters(to_single_line(activity.name, 50))}: {describe_activity(activity)} ({duration})"


def get_last_output_lines(activity: Activity, line_count: int) -> list[str]:
    """Return the last `line_count` lines of the output that are not blank."""
    return [line for line in activity.output if line.strip()][-line_count:] if line_count else []


def _infer_task_activity(state: RunState, task_state: TaskState) -> Activity:
    claim = task_state.claims[-1]
    member = task_state.task.assignee or claim.worker_name
    if task_state.status == "merging":
        batches = [batch.tasks for batch in state.graph.testing_batches.values() if task_state.name in batch.tasks]
        detail = f"testing in a batch of {min(map(len, batches))}" if batches else "waiting in the queue"
        return Activity(member, task_state.name, "merging", claim.ended_at or claim.started_at, detail)
    if calls := state.recent_calls_by_task.get(task_state.name):
        return Activity(member, task_state.name, "tool", calls[-1].at, "; ".join(calls[-1].actions) or "verification")
    return Activity(member, task_state.name, "starting", claim.started_at)


def _list_model_calls(state: RunState) -> Iterator[Activity]:
    for call in state.ledger.open_reservations.values():
        claims = task_state.claims if (task_state := state.graph.running_tasks.get(call.task)) else ()
        reply_count = sum(
            claim.model_call_count for claim in claims if claim.conversation_id == claims[-1].conversation_id
        )
        if claims:
            yield Activity(call.by, call.task, "model", call.at, call.model, turn=reply_count + 1)
        else:
            yield Activity(call.by, "", "model", call.at, call.model)
