"""Collection of the run state that goes into a task's prompt."""

from itertools import islice

from swarm_ray.blackboard import queries
from swarm_ray.blackboard.messages import TaskPromptContext, UpstreamTask
from swarm_ray.core.candidates import count_candidates
from swarm_ray.core.state import RunState
from swarm_ray.core.task_state import TaskState
from swarm_ray.utils.text import truncate_middle

MAX_UPSTREAM_TASKS = 30
MAX_PREVIOUS_CONVERSATIONS = 8
MAX_RUNNING_PEERS = 8
MAX_QUESTION_CHARACTERS = 1_200
MAX_USER_MESSAGES = 10


def build_prompt_context(state: RunState, task_state: TaskState, loop_progress: str = "") -> TaskPromptContext:
    """Return the prompt context for the last claim of `task_state`, which is filtered to one candidate."""
    blocker_names = task_state.task.blocked_by[:MAX_UPSTREAM_TASKS]
    instructions = state.records.get("instructions")
    return TaskPromptContext(
        conversation_id=task_state.claims[-1].conversation_id,
        previous_conversation_ids=_list_previous_conversation_ids(state, task_state.task.assignee),
        upstream_tasks=tuple(_summarize_upstream_task(state.graph.tasks[name]) for name in blocker_names),
        failed_attempts=tuple(
            claim.result
            for claim in task_state.claims
            if claim.result and claim.outcome in ("failed", "blocked", "conflict")
        ),
        iterations=tuple(task_state.iteration_results),
        diagnoses=task_state.diagnoses,
        loop_progress=loop_progress,
        candidate_count=count_candidates(task_state.task, state.settings) if task_state.winner is None else 1,
        notes=tuple(state.mailboxes.notes),
        instruction=instructions.value.get(task_state.name, "") if instructions else "",
        peer_names=_list_peer_names(state, task_state),
        acceptance_criteria=_get_acceptance_criteria(state),
        user_answers=tuple(
            (truncate_middle(question, MAX_QUESTION_CHARACTERS), answer)
            for question, answer in queries.list_answered_questions(state)
        ),
        user_messages=tuple(
            message.text for message in queries.list_user_messages(state) if message.to in ("leader", "pm")
        )[-MAX_USER_MESSAGES:],
    )


def _get_acceptance_criteria(state: RunState) -> tuple[str, ...]:
    """Return the criteria of the latest phase result that has any."""
    for record in reversed(state.records.values()):
        match record.value:
            case {"data": {"acceptance": [*criteria]}}:
                return tuple(criteria)
    return ()


def _summarize_upstream_task(task_state: TaskState) -> UpstreamTask:
    result = task_state.latest_result
    return UpstreamTask(
        name=task_state.name,
        summary=result.summary if result else "",
        artifacts=task_state.task.expected_artifacts,
        changed_paths=result.changed if result else (),
    )


def _list_peer_names(state: RunState, task_state: TaskState) -> tuple[str, ...]:
    """Return the mail addresses of the named members and of other running tasks that use a model."""
    running_peers = (
        peer.task.assignee or peer.name
        for peer in state.graph.running_tasks.values()
        if peer.name != task_state.name and peer.task.needs_model
    )
    return tuple(dict.fromkeys((*state.settings.members, *islice(running_peers, MAX_RUNNING_PEERS))))


def _list_previous_conversation_ids(state: RunState, assignee: str | None) -> tuple[str, ...]:
    """Return the conversations of the last tasks that `assignee` completed, oldest first, if it is a named member."""
    if assignee not in state.settings.members:
        return ()
    completed_tasks = [
        task_state
        for task_state in state.graph.tasks.values()
        if task_state.task.assignee == assignee and task_state.status == "completed"
    ]
    completed_tasks.sort(key=lambda task_state: task_state.finished_at or 0)
    return tuple(task_state.claims[-1].conversation_id for task_state in completed_tasks[-MAX_PREVIOUS_CONVERSATIONS:])
