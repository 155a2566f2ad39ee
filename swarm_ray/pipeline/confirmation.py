"""Show the leader's analysis or plan to the user, and revise it until it is confirmed."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count

from swarm_ray.agent import consent, prompts
from swarm_ray.agent.metered_model import AgentAbortedError
from swarm_ray.agent.tools import ConversationContext, FinalResult, Tool
from swarm_ray.blackboard import queries
from swarm_ray.core.candidates import count_candidates
from swarm_ray.models.estimate import estimate_plan
from swarm_ray.models.model_selection import get_executor_price, select_task_model
from swarm_ray.pipeline.answers import SubmitAnswerTool, find_text_answer
from swarm_ray.pipeline.plan_baseline import load_plan_baseline
from swarm_ray.pipeline.step_context import StepContext
from swarm_ray.pipeline.step_data import CheckRecord, Complexity, StepData
from swarm_ray.pipeline.step_states import PlanningState
from swarm_ray.pipeline.toolchain import detect_toolchain
from swarm_ray.policy.approvals import get_requested_grants, needs_setup_approval
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.utils.errors import RefusedError
from swarm_ray.utils.text import truncate_middle
from swarm_ray.utils.translations import get_translator

MAX_PLANNED_TASKS = 60
MAX_REJECTED_PLANS = 3
_TYPICAL_TASK = Task(name="typical", description="?")
_CONFIRMATION_QUESTION = 'Answer "yes" to start, "no" to cancel, or say what to change.'


class EstimateRecord(StepData):
    """A stored `PlanEstimate`."""

    tokens: int
    usd: float | None
    seconds: float


class Proposal(StepData):
    """The fields that an analysis and a plan have in common."""

    answer: str = ""  # Set, with no other field, if the goal is only a question.
    restatement: str = ""
    complexity: Complexity = "medium"
    assumptions: tuple[str, ...] = ()
    setup_commands: tuple[str, ...] = ()
    has_grants: bool = False
    kept: bool = False  # The leader read the user's answer as approval of the previous revision.
    estimate: EstimateRecord | None = None
    warning: str | None = None  # Set if the estimate is close to the budget.
    suite: CheckRecord | None = None  # The result of the test command on the snapshot, without its output.
    text: str = ""  # What the user is shown.


class KeepProposalTool(Tool, name="keep_as_it_is"):
    """The user's answer approves what they were shown, with no change."""

    required_role = "leader"

    async def execute_call(self, conversation: ConversationContext) -> FinalResult:
        return FinalResult("Kept.", self)


class _SetupResult(StepData):
    error: str


async def confirm_proposal[P: Proposal](
    step: StepContext, model: type[P], build_proposal: Callable[[int, str], Awaitable[P]], *, always_ask: bool
) -> P:
    """Call `build_proposal(revision, objection)` until the user confirms and the proposal's setup succeeds.

    A proposal with an `answer` is returned immediately. Without `always_ask`, the user is asked only about grants and
    setup. Grants and setup require explicit approval. Raises `AgentAbortedError` after more than `MAX_REJECTED_PLANS`
    proposals that cannot be approved or set up.
    """
    proposal = model()
    objection = ""
    rejection_count = 0
    for revision in count():
        reply = await step.get_or_compute_record(str(revision), model, partial(build_proposal, revision, objection))
        if reply.answer:
            return reply
        if not reply.kept:
            proposal = reply
        answer = ""
        if _needs_approval(step, proposal) or (always_ask and not reply.kept):
            answer = await _request_confirmation(step, proposal.text, revision)
        if answer and not consent.is_affirmative_answer(answer):
            objection = f"The user was shown that, and said: {answer}"
            continue
        if not answer and _needs_approval(step, proposal):
            objection = "The user cannot be asked to allow setup or grants. Plan without them."
        else:
            setup = await step.get_or_compute_record(
                f"set-up {revision}", _SetupResult, partial(_run_setup, step, proposal)
            )
            if not setup.error:
                break
            objection = setup.error
        rejection_count += 1
        if rejection_count > MAX_REJECTED_PLANS:
            raise AgentAbortedError(objection)
    return proposal


def _needs_approval(step: StepContext, proposal: Proposal) -> bool:
    has_network = step.worker.node.get_grants().network
    return proposal.has_grants or needs_setup_approval(
        proposal.setup_commands, step.worker.settings.allow, has_network=has_network
    )


async def _request_confirmation(step: StepContext, proposal_text: str, revision: int) -> str:
    """Return the user's answer, or an empty string if the user cannot be asked.

    A negative answer cancels the run.
    """
    translate = get_translator(step.worker.plan.goal)
    question = f"{proposal_text}\n\n{translate(_CONFIRMATION_QUESTION)}"
    with step.deadline.pause_clock():
        answer = await step.worker.blackboard.run.ask_user(step.build_stable_id(f"confirm {revision}"), question)
    if consent.is_negative_answer(answer):
        await step.worker.stop_run("cancelled", "The user declined the plan.")
    return answer


async def _run_setup(step: StepContext, proposal: Proposal) -> _SetupResult:
    """Add the proposal's `setup_commands` to the run if they succeed."""
    if proposal.setup_commands:
        try:
            with step.deadline.pause_clock():
                amendment = ev.Amended(setup_commands=proposal.setup_commands, by="leader")
                await consent.apply_amendment(step.worker, amendment)
        except RefusedError as error:
            return _SetupResult(error=truncate_middle(str(error), 4000))
    return _SetupResult(error="")


async def request_proposal(
    step: StepContext,
    revision: int,
    objection: str,
    *,
    template: str,
    result_tool: str,
    is_required: bool,
    is_draft: bool = False,
) -> object:
    """Ask the leader's model for a proposal, and return the conversation's result.

    Revision 0 is prompted with `template`, and later ones with `objection`. A draft may always request grants,
    since it is not run. Revision 0 may instead return a `SubmitAnswerTool`.
    With `is_required`, raises `AgentAbortedError` if there is neither an answer nor a call of `result_tool`.
    """
    worker = step.worker
    state = PlanningState(may_request_grants=is_draft or not worker.settings.yes)

    with step.deadline.pause_clock():
        baseline = await load_plan_baseline(worker)

    async def build_prompt(conversation: ConversationContext) -> str:
        if revision:
            return prompts.render_template("revise", objection=objection, tool=result_tool)
        with step.deadline.pause_clock():
            toolchain = await detect_toolchain(worker.node.repo, conversation.environment)
        return prompts.render_template(
            template,
            plan=worker.plan,
            settings=worker.settings,
            budget=worker.settings.budget,
            executor_model=(spec := select_task_model(worker.settings, _TYPICAL_TASK)) and spec.name,
            task_estimate=estimate_plan([_TYPICAL_TASK], 1, get_executor_price(worker.settings)),
            background=worker.run_config.start_event.background,
            listing=await worker.node.format_file_listing(conversation.environment.commit),
            toolchain=toolchain,
            may_install=state.may_request_grants
            or worker.node.get_grants().network
            or "setup_commands" in worker.settings.allow,
            restatement=step.shared_data.restatement,
            answers=await worker.blackboard.query(queries.list_answered_questions),
            baseline=baseline,
        )

    required_tool = result_tool if revision else f"{result_tool} (or submit_answer, for a question)"
    try:
        return await step.run_conversation(
            build_prompt,
            [result_tool, "keep_as_it_is" if revision else "submit_answer"],
            required_tool=required_tool if is_required else "",
            is_optional=not is_required,
            step_state=state,
            revision=revision,
        )
    except AgentAbortedError:
        if revision:
            raise
        [transcript] = await worker.blackboard.transcripts.get_transcripts([step.build_stable_id("0")])
        if answer := find_text_answer(worker.plan.goal, transcript):
            return SubmitAnswerTool(answer=answer)
        raise


def render_proposal[P: Proposal](step: StepContext, template: str, proposal: P, tasks: list[Task], slots: int) -> P:
    """Return `proposal` with the `estimate` for `tasks`, its budget `warning`, and the `text` of `template`."""
    settings = step.worker.settings
    estimate = estimate_plan(tasks, slots, get_executor_price(settings), settings)
    proposal = proposal.model_copy(
        update={
            "estimate": EstimateRecord.model_validate(estimate, from_attributes=True),
            "warning": estimate.get_budget_warning(settings),
        }
    )
    model_names = {}
    for task in tasks:
        specs = [select_task_model(settings, task, index + 1) for index in range(count_candidates(task, settings))]
        if names := ", ".join(spec.name for spec in specs if spec):
            escalation_model = task.escalate_to or settings.escalate_to
            model_names[task.name] = f"{names} → {escalation_model}" if escalation_model else names
    text = prompts.render_template(
        template,
        proposal=proposal,
        tasks=tasks,
        get_requested_grants=get_requested_grants,
        t=get_translator(step.worker.plan.goal),
        budget=settings.budget,
        test_command=settings.test_command,
        model_names=model_names,
    )
    return proposal.model_copy(update={"text": text})
