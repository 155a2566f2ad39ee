"""The `plan` step: decompose a goal into tasks that the user has confirmed."""

from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from swarm_ray.agent.activity import ActivityReporter
from swarm_ray.agent.metered_model import AgentAbortedError
from swarm_ray.agent.tools import ConversationContext, FinalResult, Tool
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import queries
from swarm_ray.config.validation import collect_plan_warnings
from swarm_ray.core.state import MAX_MEMBER_COUNT, ROLE_NAMES
from swarm_ray.pipeline.answers import SubmitAnswerTool
from swarm_ray.pipeline.confirmation import (
    MAX_PLANNED_TASKS,
    MAX_REJECTED_PLANS,
    Proposal,
    confirm_proposal,
    render_proposal,
    request_proposal,
)
from swarm_ray.pipeline.plan_baseline import check_plan_baseline, load_plan_baseline
from swarm_ray.pipeline.plan_validation import (
    JSON_STRING_DECODER,
    RawTask,
    list_unchecked_tasks,
    validate_proposed_plan,
)
from swarm_ray.pipeline.step_context import StepContext, register_step
from swarm_ray.pipeline.step_data import Complexity, SerializedTask
from swarm_ray.pipeline.step_states import PlanningState
from swarm_ray.pipeline.toolchain import PROBE_TIMEOUT_SECONDS
from swarm_ray.policy.approvals import needs_grant_approval, needs_setup_approval
from swarm_ray.schema import events as ev
from swarm_ray.schema.pipeline import StepResult
from swarm_ray.schema.plan import Plan, StrictModel, StringList, Task
from swarm_ray.schema.settings import Member
from swarm_ray.utils.errors import RefusedError


class NewMember(StrictModel):
    name: str = Field(pattern=r"^\w[\w .-]{0,40}$")
    instructions: str = ""


class PlanData(Proposal):
    goal: str = ""
    tasks: tuple[SerializedTask, ...] = ()
    acceptance: tuple[str, ...] = ()
    verification_commands: tuple[str, ...] = ()
    members: tuple[NewMember, ...] = ()
    pipeline: str = ""
    why: str = ""
    vacuous: tuple[str, ...] = ()  # The tasks whose checks pass before any work is done.

    def parse_tasks(self) -> list[Task]:
        return [Task.model_validate(task) for task in self.tasks]


class SubmitPlanTool(Tool, name="dag_create"):
    """Hand in the whole plan. It is validated, then shown to the user."""

    required_role = "leader"

    tasks: Annotated[list[RawTask], JSON_STRING_DECODER] = Field(min_length=1, max_length=MAX_PLANNED_TASKS)
    restatement: str = Field(default="", description="The goal as you understand it, in one paragraph.")
    acceptance: StringList = Field(default=(), description="What the user will accept the result by.")
    assumptions: StringList = ()
    verification_commands: StringList = Field(default=(), description="Checks on the finished whole.")
    setup_commands: StringList = Field(
        default=(), description="Installs. They get the network, if the user allows them."
    )
    members: list[NewMember] = Field(default=[], max_length=MAX_MEMBER_COUNT // 2, description="Named executors.")
    complexity: Complexity = "medium"
    pipeline: Literal["swarm", "six-phase"] = "swarm"
    why: str = Field(default="", description="Why this pipeline, and this many tasks.")

    async def execute_call(self, conversation: ConversationContext) -> FinalResult:
        state = conversation.find_step_state(PlanningState)
        if state is None:
            raise RefusedError("dag_create is available only during planning. Add a task with task_create.")
        try:
            plan = await self._validate_plan(conversation.worker, may_request_grants=state.may_request_grants)
        except RefusedError as error:
            state.rejected_plan_count += 1
            if state.rejected_plan_count > MAX_REJECTED_PLANS:
                raise AgentAbortedError(
                    f"The leader's plan was refused {state.rejected_plan_count} times. The last time:\n{error}"
                ) from None
            raise RefusedError(f"{error}\nFix all of this and call dag_create again with the whole plan.") from None
        tasks = tuple(map(_serialize_task, plan.tasks))
        return FinalResult("The plan is valid.", PlanData(**self.model_dump(exclude={"tasks"}), tasks=tasks))

    async def _validate_plan(self, worker: WorkerContext, *, may_request_grants: bool) -> Plan:
        """Return the parsed plan, or raise `RefusedError` with all of its problems."""
        raw_plan = self.model_dump(include={"tasks", "verification_commands", "setup_commands"}, mode="json")
        plan = await validate_proposed_plan(worker, raw_plan, [member.name for member in self.members])
        problems = [
            f'"{member.name}" is reserved: rename that member.'
            for member in self.members
            if member.name in (*ROLE_NAMES, "user")
        ]
        if not (plan.verification_commands or worker.plan.verification_commands):
            problems += [f'task "{name}" changes code, and no check covers it.' for name in list_unchecked_tasks(plan)]
        if not may_request_grants:
            problems += [
                f'task "{task.name}" has grants, which only the user can give.'
                for task in plan.tasks
                if needs_grant_approval(task, worker.settings.allow)
            ]
            if needs_setup_approval(
                self.setup_commands, worker.settings.allow, has_network=worker.node.get_grants().network
            ):
                problems.append(
                    "setup_commands need the user's permission, and they cannot be asked. Use what is installed."
                )
        if problems:
            raise RefusedError("\n".join(problems))
        return plan


@register_step("plan", role="leader", persists_on_resume=True)
async def create_plan(step: StepContext, *, confirm: bool = True, only_draft: bool = False) -> StepResult:
    """Request a plan from the leader, and add its tasks to the run.

    If the user supplied tasks, return those tasks.

    Without `confirm`, the user is asked only if the plan needs grants or setup. With `only_draft`, the plan is returned
    without being confirmed or added.
    """
    worker = step.worker
    has_proposal = await worker.blackboard.run.get_record(f"{step.phase_request.key}/0") is not None
    if not has_proposal and (existing_tasks := await worker.blackboard.query(queries.list_tasks)):
        criteria = worker.plan.model_dump(include={"acceptance", "assumptions"}, exclude_defaults=True)
        return PlanData(
            goal=worker.plan.goal, tasks=tuple(map(_serialize_task, existing_tasks)), **criteria
        ).to_result()
    build_proposal = partial(_build_proposal, step, is_draft=only_draft)
    try:
        if only_draft:
            return (await step.get_or_compute_record("0", PlanData, partial(build_proposal, 0, ""))).to_result()
        proposal = await confirm_proposal(step, PlanData, build_proposal, always_ask=confirm)
    except AgentAbortedError as error:
        return StepResult.from_blocking_issue(f"The leader made no usable plan. {error}")
    if not proposal.answer:
        await _apply_plan(worker, proposal)
        with step.deadline.pause_clock():  # The plan may have added setup commands.
            await check_plan_baseline(worker)
    return proposal.to_result()


async def _build_proposal(step: StepContext, revision: int, objection: str, *, is_draft: bool) -> PlanData:
    """Return the leader's plan for `revision`, with the fields that the user is shown."""
    worker = step.worker

    async def request_plan() -> PlanData:
        reply = await request_proposal(
            step, revision, objection, template="plan", result_tool="dag_create", is_required=True, is_draft=is_draft
        )
        if isinstance(reply, SubmitAnswerTool):
            return PlanData(answer=reply.answer)
        return reply if isinstance(reply, PlanData) else PlanData(kept=True)

    proposal = await step.get_or_compute_record(f"draft {revision}", PlanData, request_plan)
    if proposal.kept or proposal.answer:
        return proposal
    tasks = proposal.parse_tasks()
    with step.deadline.pause_clock():
        baseline = await load_plan_baseline(worker)
    suite = next((check for check in baseline if check.command == worker.settings.test_command), None)
    proposal = proposal.model_copy(
        update={
            "acceptance": tuple(dict.fromkeys((*worker.plan.acceptance, *proposal.acceptance))),
            "assumptions": tuple(dict.fromkeys((*worker.plan.assumptions, *proposal.assumptions))),
            "suite": suite and suite.model_copy(update={"output": ""}),
            "goal": worker.plan.goal,
            "vacuous": await _find_tasks_with_passing_checks(step, tasks),
            "pipeline": proposal.pipeline if is_draft else worker.settings.pipeline or proposal.pipeline,
            "has_grants": any(needs_grant_approval(task, worker.settings.allow) for task in tasks),
        }
    )
    return render_proposal(step, "blueprint", proposal, tasks, worker.settings.slots)


async def _find_tasks_with_passing_checks(step: StepContext, tasks: list[Task]) -> tuple[str, ...]:
    """Return the names of the model tasks whose checks pass before any work is done.

    The user has not confirmed these commands yet, so they are run only in a sandbox.
    """
    worker = step.worker
    if worker.settings.sandbox == "none":
        return ()
    model_tasks = [task for task in tasks if task.needs_model]
    task_names: list[str] = []
    with step.deadline.pause_clock():
        for commands in dict.fromkeys(task.verification_commands for task in model_tasks):
            head_commit = await worker.blackboard.query(queries.get_head_commit)
            observer = ActivityReporter(worker, worker.identity.name)
            async with worker.node.open_environment(head_commit, observer=observer) as environment:
                checks = await environment.run_checks(commands, PROBE_TIMEOUT_SECONDS)
            if checks and not checks[-1].exit_code:
                task_names += [task.name for task in model_tasks if task.verification_commands == commands]
    return tuple(task_names)


async def _apply_plan(worker: WorkerContext, proposal: PlanData) -> None:
    """Add the members, checks and tasks of `proposal` to the run, and emit its warnings."""
    blackboard = worker.blackboard
    tasks = proposal.parse_tasks()
    for member in proposal.members:
        await blackboard.planning.add_member(member.name, Member(instructions=member.instructions))
    if checks := proposal.verification_commands:
        await blackboard.run.record_amendment(ev.Amended(verification_commands=checks, by="leader"))
    await blackboard.planning.add_tasks(tasks, "plan", ())
    warnings = [
        f'The checks of "{name}" pass before its work is done, so they prove nothing.' for name in proposal.vacuous
    ]
    warnings += collect_plan_warnings(Plan(tasks=tuple(tasks)))
    if proposal.warning:
        warnings.append(proposal.warning)
    for text in warnings:
        worker.emit_warning(text)


def _serialize_task(task: Task) -> SerializedTask:
    return task.model_dump(mode="json", exclude_defaults=True)
