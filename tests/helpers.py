"""Helpers for writing model scripts and inspecting run results."""

import asyncio
import shlex

from swarm_ray.schema import events as ev
from tests.scripted import make_tool_call

FEEDBACK_MARKER = "Your changes are still in the checkout"
APPROVE_REVIEW_CALL = make_tool_call("submit_review", passed=True, score=90, issues=[])


def make_write_call(path, content="x\n"):
    return make_tool_call("write_file", path=path, content=content)


def get_attempt_turn(request):
    """Return the number of replies since the last feedback. `request.turn` counts those of earlier attempts too."""
    messages = request.body.get("messages", [])
    feedback_indexes = [index for index, message in enumerate(messages) if FEEDBACK_MARKER in str(message)]
    if not feedback_indexes:
        return request.turn
    return sum(1 for message in messages[feedback_indexes[-1] :] if message["role"] == "assistant")


def select_turn_reply(request, *replies):
    """Return the reply for this turn of the current attempt, or "Done." after the last reply."""
    turn = get_attempt_turn(request)
    return replies[turn] if turn < len(replies) else "Done."


def make_model_task(name, **fields):
    """Return a model task that is verified by the existence of `<name>.txt`."""
    return {
        "name": name,
        "description": f"Write {name}.txt",
        "verification_commands": [f"test -f {shlex.quote(name)}.txt"],
    } | fields


def respond_with_success(request):
    """Complete a `make_model_task` task, approve any review, and reply with plain text otherwise."""
    if request.role == "executor":
        return select_turn_reply(request, make_write_call(f"{request.task}.txt"))
    return APPROVE_REVIEW_CALL if "submit_review" in request.tools else "Nothing to add."


def filter_events(result, kind):
    return [event for event in result.events if isinstance(event, kind)]


def get_notices(result, topic):
    return [notice.text for notice in filter_events(result, ev.Noticed) if notice.topic == topic]


def get_task_statuses(result):
    return {task.name: task.status for task in result.tasks}


def filter_requests(server, role=None, task=None):
    return [request for request in server.requests if role in (None, request.role) and task in (None, request.task)]


def list_workspace_files(workspace):
    paths = (path.relative_to(workspace) for path in workspace.rglob("*") if path.is_file())
    return sorted(str(path) for path in paths if path.parts[0] != ".swarm")


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.02)
