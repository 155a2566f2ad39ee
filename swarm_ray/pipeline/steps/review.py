"""The auditor's code review: the `review` step, and `verify`, which runs the gate first."""

from collections.abc import Sequence
from functools import partial

from pydantic import ConfigDict, Field

from swarm_ray.agent import prompts
from swarm_ray.agent.metered_model import AgentAbortedError
from swarm_ray.agent.tools import ConversationContext, Tool
from swarm_ray.blackboard import queries
from swarm_ray.config.guidance import append_unique_list_items
from swarm_ray.pipeline.conversations import ResultToolMixin, load_plan_changes
from swarm_ray.pipeline.step_context import StepContext, register_step
from swarm_ray.pipeline.step_data import CheckRecord, StepData
from swarm_ray.pipeline.steps.gate import GateData, run_gate
from swarm_ray.pipeline.steps.mutation import load_mutation_report
from swarm_ray.schema.pipeline import Issue, StepResult
from swarm_ray.schema.plan import StrictModel, StringList


class CriterionVerdict(StrictModel):
    model_config = ConfigDict(extra="ignore")

    criterion: str
    met: bool
    evidence: str = ""


class SubmitReviewTool(ResultToolMixin, Tool, name="submit_review"):
    """Hand in your review."""

    required_role = "auditor"

    passed: bool
    score: float = Field(ge=0, le=100)
    issues: tuple[Issue, ...] = ()
    criteria: tuple[CriterionVerdict, ...] = Field(default=(), description="One verdict for each acceptance criterion.")
    lessons: StringList = Field(
        default=(), description="Facts about this project that would save a later run a mistake."
    )


class ReviewData(StepData):
    passed: bool = False
    score: float | None = None
    criteria: tuple[CriterionVerdict, ...] = ()
    lessons: tuple[str, ...] = ()
    unmendable: bool = False  # The model submitted no review, which a fix task cannot correct.


@register_step("review", role="auditor")
async def review_changes(step: StepContext) -> StepResult:
    """Request the auditor's review of the merged changes, given the tasks' latest checks."""
    checks = await step.worker.blackboard.query(queries.list_recent_checks)
    return await _run_review(step, [CheckRecord.from_check(check) for check in checks])


@register_step("verify", role="auditor")
async def verify_changes(step: StepContext) -> StepResult:
    """Run the gate and, if it passes, the review. The result has the fields of `GateData` and `ReviewData`."""
    gate_result = await step.get_or_compute_record("gate", StepResult, partial(run_gate, step))
    if gate_result.blockers:
        return gate_result
    review_result = await _run_review(step, GateData.from_result(gate_result).checks)
    return StepResult(issues=review_result.issues, data=gate_result.data | review_result.data)


async def _run_review(step: StepContext, checks: Sequence[CheckRecord]) -> StepResult:
    """Run the auditor's conversation, and append its non-blocking issues to the backlog."""
    worker = step.worker
    previous_result = step.phase_request.outcomes.get(step.phase_request.phase.name)
    mutation_report = await load_mutation_report(step)

    async def build_prompt(conversation: ConversationContext) -> str:
        head_commit = conversation.environment.commit
        plan_changes = await load_plan_changes(worker)
        cancelled_names = {name for name, _ in plan_changes["cancelled_tasks"]}
        tasks = [task for task in await worker.blackboard.query(queries.list_tasks) if task.name not in cancelled_names]
        return prompts.render_template(
            "review",
            goal=worker.plan.goal,
            restatement=step.shared_data.restatement,
            assumptions=step.shared_data.assumptions,
            criteria=step.shared_data.acceptance,
            tasks=tasks[:40],
            changes=await worker.node.repo.list_changes(worker.node.snapshot, head_commit),
            diff=await worker.node.repo.get_diff(worker.node.snapshot, head_commit),
            checks=checks[:10],
            mutation=mutation_report,
            previous_issues=previous_result.blockers if previous_result else [],
            pass_score=worker.settings.pass_score,
            **plan_changes,
        )

    try:
        review = await step.run_conversation(build_prompt, ["submit_review"], required_tool="submit_review")
    except AgentAbortedError as error:
        return ReviewData(unmendable=True).to_result([Issue(severity="P0", desc=f"There is no review. {error}")])
    assert isinstance(review, SubmitReviewTool)
    issues = _collect_review_issues(review, worker.settings.pass_score)
    backlog_items = [f"{issue.desc} {issue.fix}" for issue in issues if not issue.blocks]
    append_unique_list_items(worker.node.state_directory.backlog_path, backlog_items)
    return ReviewData(
        passed=not any(issue.blocks for issue in issues),
        score=review.score,
        criteria=review.criteria,
        lessons=review.lessons,
    ).to_result(issues)


def _collect_review_issues(review: SubmitReviewTool, pass_score: int) -> tuple[Issue, ...]:
    """Return the review's issues, with a blocking one for an unmet criterion, a failing verdict or a low score."""
    unmet_criteria = (
        Issue(severity="P1", desc=f"Not met: {verdict.criterion}. {verdict.evidence}".strip())
        for verdict in review.criteria
        if not verdict.met
    )
    issues = (*review.issues, *unmet_criteria)
    if (review.passed and review.score >= pass_score) or any(issue.blocks for issue in issues):
        return issues
    advice = " ".join(issue.desc for issue in issues)
    description = f"The review did not pass: it scored {review.score:g}, and {pass_score} is needed. {advice}"
    return (*issues, Issue(severity="P1", desc=description.strip()))
