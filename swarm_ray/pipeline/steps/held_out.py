"""The `held_out` step, which the engine runs on each commit that has passed the final gate."""

from swarm_ray.blackboard import queries
from swarm_ray.pipeline.step_context import StepContext, register_step
from swarm_ray.schema import events as ev
from swarm_ray.schema.pipeline import Issue, StepResult
from swarm_ray.store import RunDirectory
from swarm_ray.verification.held_out_checks import HeldOutChecker

FAILURE_ISSUE = Issue(
    severity="P0",
    desc="The held-out checks failed. Their files and output are shown only to the user.",
    fix="Make the work meet its whole description for every input, not only for those of the visible checks.",
)


@register_step("held_out", role="leader")
async def run_held_out_checks(step: StepContext) -> StepResult:
    """Run the held-out checks on the head commit. Every failure has the same result, since models read it."""
    worker = step.worker
    if not worker.plan.held_out:
        return StepResult()
    commit = await worker.blackboard.query(queries.get_head_commit)
    checker = HeldOutChecker(worker.node, await worker.blackboard.query(queries.get_held_out_commit))
    if not await checker.verify_commit(commit, RunDirectory(worker.launch_spec.run_directory).held_out_log_path):
        await worker.blackboard.run.record_held_out_result(ev.HeldOutChecked(commit, passed=False))
        return StepResult(issues=(FAILURE_ISSUE,))
    tested_tasks = await checker.list_tested_tasks(await worker.blackboard.query(queries.list_merges_since_task, ""))
    await worker.blackboard.run.record_held_out_result(ev.HeldOutChecked(commit, True, tested_tasks))
    return StepResult()
