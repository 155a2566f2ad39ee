"""The commands that a user can send to a live run."""

import json

from swarm_ray.blackboard import queries
from swarm_ray.blackboard.live_run import LiveRun
from swarm_ray.config.validation import parse_plan
from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.models.model_selection import require_configured_models, select_task_model
from swarm_ray.schema import events as ev
from swarm_ray.utils.errors import RefusedError


def apply_user_command(run: LiveRun, command: str, *args: str) -> None:
    """Apply "send" (recipient, text), "answer" (text), "add_task" (JSON), "pause" (reason) or "cancel" to `run`.

    Raises `SwarmError` if the arguments are invalid or the run's state does not allow the command.
    """
    match command:
        case "send":
            run.state.send_message(USER_ADDRESS, *args)
            if args[0] == "advisor":
                run.is_advisor_required = True
        case "answer":
            run.state.answer_question(*args)
        case "add_task":
            _add_task(run, json.loads(args[0]))
        case "cancel":
            run.request_stop(ev.Ended("cancelled", "Cancelled by the user.", by=USER_ADDRESS))
        case "pause":
            run.request_stop(ev.Ended("paused", args[0], "interrupt", by=USER_ADDRESS))


def _add_task(run: LiveRun, task_data: object) -> None:
    state = run.state
    if state.accepted_commit or run.end_event:
        raise RefusedError("The run is ending, and takes no further task. Put it into a new run.")
    if not queries.has_tasks(state):
        raise RefusedError("The run's plan has not been agreed yet. Write to the leader instead.")
    [task] = parse_plan(
        [task_data], run.launch_spec.workspace, existing_tasks=queries.list_tasks(state), members=state.settings.members
    ).tasks
    if cancelled_blockers := [name for name in task.blocked_by if name in state.graph.cancelled_names]:
        raise RefusedError(f'Task "{task.name}" is blocked by "{cancelled_blockers[0]}", which is cancelled.')
    require_configured_models(state.settings, [task])
    if task.needs_model and not select_task_model(state.settings, task):
        raise RefusedError(f'Task "{task.name}" needs a model, and this run has none. Give it a "command" instead.')
    state.graph.add_tasks([task], USER_ADDRESS, "added", depth=1)
