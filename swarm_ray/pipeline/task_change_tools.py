"""The leader's tools that cancel and edit tasks. A task that the user wrote changes only at the user's request."""

from typing import Annotated, Any

from pydantic import Field

from swarm_ray.agent import consent
from swarm_ray.agent.tools.base import ConversationContext, Tool
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import queries
from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.core.task_state import TaskState
from swarm_ray.pipeline.conversations import load_run_pipeline
from swarm_ray.pipeline.plan_validation import ADVERTISED_TASK_FIELDS, JSON_STRING_DECODER, validate_proposed_plan
from swarm_ray.policy.approvals import get_requested_grants
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import StringList
from swarm_ray.utils.errors import RefusedError
from swarm_ray.utils.text import to_single_line

MIN_QUOTE_CHARACTERS = 12
# These change neither what a task does nor what it may access, so they need no approval.
_SCHEDULING_FIELDS = frozenset({"priority", "estimated_seconds", "timeout_seconds"})
_EDITABLE_FIELDS = tuple(name for name in ADVERTISED_TASK_FIELDS if name != "name")

UserRequest = Annotated[str, Field(description="If the user asked for this: their message, word for word.")]


class CancelTaskTool(Tool, name="task_cancel"):
    """Cancel a pending or running task permanently. First cancel or edit the tasks that wait for it."""

    default_roles = ("leader",)
    required_role = "leader"

    name: str
    reason: str
    user_request: UserRequest = ""
    final_checks: StringList | None = Field(
        default=None, description="Replaces your plan's own verification_commands, if they need this task."
    )

    async def execute_call(self, conversation: ConversationContext) -> str:
        worker = conversation.worker
        task_state = await _get_task_state(worker, self.name, "pending", "running", "skipped")
        user_message = await _find_user_message(worker, self.user_request)
        amendment = await self._build_amendment(worker)
        reason = self.reason
        if user_message:
            reason += f' The user asked: "{to_single_line(user_message, 500)}"'
        elif amendment or _is_user_defined_task(worker, task_state):
            checks = f", and replace its own final checks with {list(self.final_checks or ())}" if amendment else ""
            await _require_user_approval(conversation, f'drop "{self.name}"{checks}\nWhy: {self.reason}')
            reason += " The user allowed it."
        await worker.blackboard.planning.cancel_task(self.name, reason)
        if amendment:
            await worker.blackboard.run.record_amendment(amendment)
        result = f'Cancelled "{self.name}".'
        if final_checks := await worker.blackboard.query(queries.list_leader_checks):
            result += (
                f" Your final checks must still pass: {list(final_checks)}."
                " If they need this task, call task_cancel again with final_checks."
            )
        return result

    async def _build_amendment(self, worker: WorkerContext) -> ev.Amended | None:
        """Return the amendment that replaces the leader's final checks with `final_checks`, if they differ."""
        if self.final_checks is None:
            return None
        current_checks = await worker.blackboard.query(queries.list_leader_checks)
        if self.final_checks == current_checks:
            return None
        await validate_proposed_plan(worker, {"goal": self.name, "verification_commands": self.final_checks})
        return ev.Amended(verification_commands=self.final_checks, removed_checks=current_checks, by="leader")


class EditTaskTool(Tool, name="task_edit"):
    """Change fields of a pending task."""

    default_roles = ("leader",)
    required_role = "leader"

    name: str
    changes: Annotated[dict[str, Any], JSON_STRING_DECODER] = Field(description="New values, named as in task_create.")
    user_request: UserRequest = ""

    async def execute_call(self, conversation: ConversationContext) -> str:
        worker = conversation.worker
        task_state = await _get_task_state(worker, self.name, "pending")
        old_task = task_state.task
        if invalid_fields := [name for name in self.changes if name not in _EDITABLE_FIELDS]:
            raise RefusedError(f"changes cannot set {', '.join(invalid_fields)}. Use: {', '.join(_EDITABLE_FIELDS)}.")
        raw_task = old_task.model_dump(mode="json", exclude_defaults=True) | self.changes
        [task] = (await validate_proposed_plan(worker, {"tasks": [raw_task]}, replaced_task=old_task)).tasks
        if old_task.verification_commands and not task.verification_commands:
            raise RefusedError(f'"{self.name}" must keep a check in verification_commands.')
        changes = {name: value for name, value in task if value != getattr(old_task, name)}
        if changes.keys() - _SCHEDULING_FIELDS:
            if _is_user_defined_task(worker, task_state) and not await _find_user_message(worker, self.user_request):
                await _require_user_approval(conversation, f'change "{self.name}": {changes}')
            # Grants were approved for the old work, so a task that has any is approved like a new one.
            await consent.require_task_approval(conversation, task, None if get_requested_grants(task) else old_task)
        await worker.blackboard.planning.edit_pending_task(task)
        return f'Changed "{self.name}".'


async def _get_task_state(worker: WorkerContext, name: str, *allowed_statuses: str) -> TaskState:
    """Return the state of the task `name`. Raises `RefusedError` unless it has one of `allowed_statuses`."""
    task_state = await worker.blackboard.query(queries.get_task_state, name)
    if task_state.status not in allowed_statuses:
        hint = {
            "running": " Write to it with send_message, or cancel it and add another.",
            "completed": " To undo or change its work, add a task with task_create.",
        }.get(task_state.status, "")
        raise RefusedError(f'Task "{name}" is {task_state.status}.{hint}')
    return task_state


def _is_user_defined_task(worker: WorkerContext, task_state: TaskState) -> bool:
    """Return whether the task was written by the user, or comes from the `tasks` step of the user's pipeline."""
    has_predefined_tasks = any(phase.step == "tasks" for phase in load_run_pipeline(worker).phases)
    return task_state.added_by == USER_ADDRESS or (task_state.origin == "plan" and has_predefined_tasks)


async def _find_user_message(worker: WorkerContext, quote: str) -> str:
    """Return the user's latest message that contains `quote`, or an empty string if `quote` is blank.

    A quote under `MIN_QUOTE_CHARACTERS` must be a whole message. Raises `RefusedError` if no message matches.
    """
    if not (normalized_quote := _normalize_text(quote)):
        return ""
    for message in reversed(await worker.blackboard.query(queries.list_user_messages)):
        text = _normalize_text(message.text)
        if normalized_quote == text or (len(normalized_quote) >= MIN_QUOTE_CHARACTERS and normalized_quote in text):
            return message.text
    raise RefusedError("user_request matches no message from the user. Quote a whole message, or omit user_request.")


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split()).strip('."')


async def _require_user_approval(conversation: ConversationContext, request: str) -> None:
    try:
        await consent.require_approval(conversation, request)
    except consent.ApprovalDeniedError as error:
        raise RefusedError(f"{error} If a message of theirs asks for it, quote that in user_request.") from None
