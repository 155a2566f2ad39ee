"""The leader runs the pipeline engine, and diagnoses each task that fails."""

from contextlib import suppress
from functools import partial

from swarm_ray.agent import prompts
from swarm_ray.agent.metered_model import AgentAbortedError
from swarm_ray.agent.tools import ConversationContext
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import queries
from swarm_ray.core.candidates import has_used_all_iterations
from swarm_ray.core.task_state import TaskState
from swarm_ray.models.model_selection import select_model_candidates
from swarm_ray.pipeline.conversations import open_role_conversation, run_agent
from swarm_ray.pipeline.engine import PipelineEngine
from swarm_ray.pipeline.leader_tools import list_created_tasks
from swarm_ray.pipeline.step_states import FailedTaskState
from swarm_ray.pipeline.steps.fix import DiagnosisResult, build_retry_task
from swarm_ray.roles.base import register_for_roles
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.utils.errors import RefusedError
from swarm_ray.utils.text import truncate_middle

MAX_FIX_ROUNDS = 2
MAX_DIAGNOSES = 20


@register_for_roles("leader")
async def run_pipeline(worker: WorkerContext) -> None:
    await PipelineEngine(worker).run()


@register_for_roles("leader")
async def handle_failures(worker: WorkerContext) -> None:
    """Record a diagnosis for each failed task. A diagnosis without a retry task makes the failure final."""
    diagnosis_count = 0
    while True:
        task_state = await worker.blackboard.planning.wait_for_failed_task()
        diagnosis = ev.Diagnosed(task_state.name)
        retry_task = None
        if (
            diagnosis_count < MAX_DIAGNOSES
            and select_model_candidates(worker.settings, "leader")
            and _is_retryable(task_state)
        ):
            diagnosis_count += 1
            with suppress(AgentAbortedError):
                diagnosis, retry_task = await _diagnose_task(worker, task_state)
        worker.blackboard.call_nowait(worker.blackboard.planning.record_diagnosis, diagnosis, retry_task)


def _is_retryable(task_state: TaskState) -> bool:
    """Return whether the leader may retry the task.

    A fix task is already a retry, and a loop task that reached the user's `max_iterations` must not exceed it.
    """
    is_out_of_iterations = has_used_all_iterations(task_state)
    return task_state.fix_round_count < MAX_FIX_ROUNDS and task_state.origin != "fix" and not is_out_of_iterations


async def _diagnose_task(worker: WorkerContext, task_state: TaskState) -> tuple[ev.Diagnosed, Task | None]:
    """Return the leader's diagnosis, and the task to retry or None.

    If the model adds tasks but never calls `diagnose`, the failed task is retried after the added tasks.
    """
    conversation_id = f"leader/diagnosis/{task_state.epoch}/{task_state.name}"
    async with open_role_conversation(
        worker, conversation_id, triggered_by=(task_state.name,), is_optional=True
    ) as conversation:
        conversation.step_state = FailedTaskState(task_state)
        reply = await run_agent(conversation, partial(_build_diagnosis_prompt, task_state), ["diagnose"])
        if isinstance(reply, DiagnosisResult):
            call = reply.call
            return ev.Diagnosed(task_state.name, call.failure, call.hypothesis, call.new_conversation), reply.retry_task
        diagnosis = ev.Diagnosed(task_state.name, hypothesis=truncate_middle(str(reply), 2000))
        if created_names := await list_created_tasks(worker, conversation_id):
            with suppress(RefusedError):
                return diagnosis, await build_retry_task(conversation, task_state.task, created_names)
        return diagnosis, None


async def _build_diagnosis_prompt(task_state: TaskState, conversation: ConversationContext) -> str:
    worker = conversation.worker
    result = task_state.latest_result
    return prompts.render_template(
        "diagnose",
        goal=worker.plan.goal,
        task_history=await worker.blackboard.query(queries.render_task_history, task_state.name),
        task_list=await worker.blackboard.query(queries.render_task_list),
        diff=await worker.node.repo.get_diff(result.base, result.commit) if result else "",
        members=list(worker.settings.members),
        remaining_rounds=MAX_FIX_ROUNDS - task_state.fix_round_count,
    )
