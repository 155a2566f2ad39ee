"""The `fix` step, and the `diagnose` tool, which the leader also calls for a single failed task."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import Field

from swarm_ray.agent import consent, prompts
from swarm_ray.agent.metered_model import AgentAbortedError
from swarm_ray.agent.tools import ConversationContext, FinalResult, Tool
from swarm_ray.blackboard import queries
from swarm_ray.models.model_selection import select_model_candidates
from swarm_ray.pipeline.conversations import load_plan_changes
from swarm_ray.pipeline.leader_tools import list_created_tasks
from swarm_ray.pipeline.plan_validation import validate_proposed_plan
from swarm_ray.pipeline.step_context import StepContext, register_step
from swarm_ray.pipeline.step_data import CheckFailure, SerializedTask, StepData
from swarm_ray.pipeline.step_states import FailedTaskState, FixRoundState
from swarm_ray.pipeline.steps.gate import GateData
from swarm_ray.pipeline.task_requirements import merge_check_requirements
from swarm_ray.schema import events as ev
from swarm_ray.schema.pipeline import StepResult
from swarm_ray.schema.plan import StringList, Task
from swarm_ray.utils.errors import RefusedError
from swarm_ray.utils.path_patterns import is_path_in_scope

MAX_FIX_TASK_ATTEMPTS = 2
MAX_ISSUES_PER_ROUND = 20


@dataclass(frozen=True)
class DiagnosisResult:
    """The leader's `diagnose` call, and the validated task to run next.

    `retry_task` is None if the leader decided not to retry.
    """

    call: DiagnoseTool
    retry_task: Task | None


class DiagnoseTool(Tool, name="diagnose"):
    """Hand in your diagnosis, and what is to be done."""

    required_role = "leader"

    failure: ev.FailureKind
    hypothesis: str = Field(description="The root cause, and the first thing that the executor should do about it.")
    retry: bool = Field(default=True, description="False: give up.")
    new_conversation: bool = Field(
        default=False, description="Retry on the same files without the executor's history, if that misleads it."
    )
    timeout_seconds: float | None = Field(default=None, gt=0, allow_inf_nan=False, description="A new timeout.")
    assignee: str | None = Field(default=None, description="Give the task to this member.")
    widen: StringList = Field(default=(), description="Further files that the task may change.")
    after: StringList = Field(default=(), description="Tasks, made with task_create, that must complete first.")

    async def execute_call(self, conversation: ConversationContext) -> FinalResult:
        if not self.retry:
            return FinalResult("Received.", DiagnosisResult(self, None))
        if state := conversation.find_step_state(FailedTaskState):
            task_state = state.task_state
            if any(diagnosis.hypothesis == self.hypothesis for diagnosis in task_state.diagnoses):
                raise RefusedError("That hypothesis has been tried, and failed. Give another, or set retry to false.")
            task = task_state.task
            conversation_id = conversation.agent_identity.conversation_id
            dependencies = self.after or await list_created_tasks(conversation.worker, conversation_id)
        else:
            task = Task(name="the fix task", writable_files=(".",))
            dependencies = ()
        retry_task = await build_retry_task(conversation, task, dependencies, self.assignee, self.widen)
        if self.timeout_seconds:
            retry_task = retry_task.model_copy(update={"timeout_seconds": self.timeout_seconds})
        return FinalResult("Received.", DiagnosisResult(self, retry_task))


async def build_retry_task(
    conversation: ConversationContext,
    task: Task,
    dependencies: tuple[str, ...],
    assignee: str | None = None,
    extra_writable_paths: tuple[str, ...] = (),
) -> Task:
    """Return a copy of `task` with the added `dependencies`, the new `assignee` and the extended write scope.

    Raises `RefusedError` for a dependency cycle, an invalid assignee, a read-only path, or a protected path that the
    user does not approve.
    """
    worker = conversation.worker
    if task.name in await worker.blackboard.query(queries.get_dependency_closure, dependencies):
        raise RefusedError(f'"{task.name}" cannot wait for a task that waits for it.')
    for name, _ in await worker.blackboard.query(queries.list_cancelled_tasks):
        if name in dependencies:
            raise RefusedError(f'"{task.name}" cannot wait for "{name}", which is cancelled.')
    if assignee == "advisor":
        raise RefusedError("The advisor changes no files. Ask it with send_message.")
    raw_task = {"name": f"{task.name} (retry)", "assignee": assignee, "writable_files": list(extra_writable_paths)}
    [validated_task] = (await validate_proposed_plan(worker, {"tasks": [raw_task]})).tasks
    requested_paths = validated_task.declared_writable_paths
    for path in requested_paths:
        if is_path_in_scope(task.read_only_files, path):
            raise RefusedError(f"{path} is read-only for this task. Add a fix task with task_create, named in `after`.")
    scope_field = "also_writable" if task.writable_files is None else "writable_files"
    retry_task = task.model_copy(
        update={
            "assignee": assignee or task.assignee,
            "blocked_by": task.blocked_by + dependencies,
            scope_field: getattr(task, scope_field) + requested_paths,
        }
    )
    await consent.require_task_approval(conversation, retry_task, task)
    return retry_task


class FixDiagnosis(StepData):
    failure: ev.FailureKind
    hypothesis: str
    retry: bool
    created: tuple[str, ...]  # The names of this round's fix tasks.
    fields: SerializedTask  # The leader's overrides for the generated fix task.


class FixRound(FixDiagnosis):
    round: int
    stories: tuple[str, ...]  # The attempt history of each task in `created`.


class FixData(StepData):
    tried: tuple[FixRound, ...] = ()
    changed: bool = False
    given_up: bool = False


class _VerificationInputs(StepData):
    head: str
    amendments: int


@register_step("fix", role="leader")
async def run_fix_round(
    step: StepContext, *, task: dict[str, Any] | None = None, test_task: dict[str, Any] | None = None
) -> StepResult:
    """Diagnose the blocking issues of the phases in `mends`, and run a fix task for them.

    `task` overrides fields of the fix task. `test_task` replaces it when the leader finds that a test is incorrect.
    """
    blackboard = step.worker.blackboard
    if not select_model_candidates(step.worker.settings, "executor"):
        return FixData(changed=False, given_up=True).to_result()
    phase = step.phase_request.phase
    results = step.phase_request.outcomes
    blocked_results = [results[name] for name in phase.mends if name in results and results[name].blockers]
    failures = [failure for result in blocked_results for failure in GateData.from_result(result).failures]
    previous_rounds = FixData.from_result(results.get(phase.name, StepResult())).tried
    variables = {
        "goal": step.worker.plan.goal,
        "issues": [issue for result in blocked_results for issue in result.blockers][:MAX_ISSUES_PER_ROUND],
        "failures": failures,
        "previous_rounds": previous_rounds,
    }

    initial_inputs = await step.get_or_compute_record(
        "before", _VerificationInputs, partial(_get_verification_inputs, step)
    )
    prompt = prompts.render_template("diagnose_merged", **variables, **await load_plan_changes(step.worker))
    diagnosis = await step.get_or_compute_record("diagnosis", FixDiagnosis, partial(_request_diagnosis, step, prompt))
    if diagnosis.retry and not diagnosis.created:
        description = prompts.render_template("fix", diagnosis=diagnosis, **variables)
        overrides = test_task if diagnosis.failure == "test" and test_task else task or {}
        fix_task = _build_fix_task(step, description, failures, overrides | diagnosis.fields)
        await blackboard.planning.add_tasks([fix_task], "fix", ())
        diagnosis = diagnosis.model_copy(update={"created": (fix_task.name,)})
    await step.dispatch_tasks()

    task_histories = [await blackboard.query(queries.render_task_history, name) for name in diagnosis.created]
    fix_round = FixRound(**diagnosis.model_dump(), round=step.phase_request.round, stories=tuple(task_histories))
    return FixData(
        tried=(*previous_rounds, fix_round),
        changed=await _get_verification_inputs(step) != initial_inputs,
        given_up=not diagnosis.created,
    ).to_result()


async def _get_verification_inputs(step: StepContext) -> _VerificationInputs:
    return _VerificationInputs.model_validate(await step.worker.blackboard.query(queries.get_verification_inputs))


async def _request_diagnosis(step: StepContext, prompt: str) -> FixDiagnosis:
    """Return the leader's diagnosis. If the model submits none, the fix task runs without a hypothesis."""
    reply: object = None
    with suppress(AgentAbortedError):
        reply = await step.run_conversation(prompt, ["diagnose"], is_optional=True, step_state=FixRoundState())
    created_names = await list_created_tasks(step.worker, step.build_stable_id())
    if not isinstance(reply, DiagnosisResult):
        return FixDiagnosis(failure="unknown", hypothesis="", retry=True, created=created_names, fields={})
    overrides: SerializedTask = {}
    if reply.retry_task:
        field_names = {"assignee", "writable_files"} if reply.call.widen else {"assignee"}
        if reply.call.timeout_seconds:
            field_names.add("timeout_seconds")
        overrides = reply.retry_task.model_dump(mode="json", include=field_names, exclude_none=True)
    return FixDiagnosis(
        failure=reply.call.failure,
        hypothesis=reply.call.hypothesis,
        retry=reply.call.retry,
        created=created_names,
        fields=overrides,
    )


def _build_fix_task(
    step: StepContext, description: str, failures: list[CheckFailure], overrides: SerializedTask
) -> Task:
    """Return a task that is verified by the checks that failed, with the grants and requirements of their tasks."""
    # The task that holds the plan's own checks has an empty name, which is not valid.
    failed_tasks = [Task.model_validate(failure.task | {"name": "?"}) for failure in failures]
    name = f"{step.phase_request.phase.name} round {step.phase_request.round}"
    if generation := step.worker.run_config.generation:
        name += f" (retry {generation})"
    final_checks = (*step.worker.plan.verification_commands, step.worker.settings.test_command)
    fields = merge_check_requirements(failed_tasks)
    fields["verification_commands"] = fields["verification_commands"] or list(dict.fromkeys(filter(None, final_checks)))
    fields["timeout_seconds"] = max(fields["timeout_seconds"], Task(name=name).timeout_seconds)
    fields |= {"name": name, "description": description, "max_attempts": MAX_FIX_TASK_ATTEMPTS}
    return Task.model_validate(fields | overrides)
