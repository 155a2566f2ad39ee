"""The `mutate` step, which the engine runs on each commit that it is about to accept."""

from swarm_ray.agent import prompts
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import mutation_queries, queries
from swarm_ray.models.model_selection import select_model_candidates
from swarm_ray.pipeline.step_context import StepContext, register_step
from swarm_ray.pipeline.task_requirements import merge_check_requirements
from swarm_ray.schema.mutation import MutationReport
from swarm_ray.schema.pipeline import StepResult
from swarm_ray.schema.plan import Task

TEST_TASK_NAME = "add tests for unnoticed lines"
MAX_TEST_TASK_ATTEMPTS = 2
# These are too broad to lift the protection of existing tests.
_TEST_FILE_PATTERNS = ("**/*test*", "**/*Test*", "**/*spec*")


async def load_mutation_report(step: StepContext) -> MutationReport | None:
    """Return the report for the head commit, or None if mutation is off. The phase's timeout excludes this time."""
    if not await step.worker.blackboard.query(mutation_queries.is_mutation_enabled):
        return None
    from swarm_ray.pipeline.mutation_runner import measure_head_commit  # Deferred: it imports Pygments.

    with step.deadline.pause_clock():
        return await measure_head_commit(step.worker)


@register_step("mutate", role="leader")
async def measure_mutation(step: StepContext) -> StepResult:
    """Measure the head commit. For a goal, add a task, at most once per run, that tests the surviving mutants.

    It is a fix task, so its failure does not fail the run.
    """
    worker = step.worker
    report = await load_mutation_report(step)
    if (
        report
        and any(survivor.is_new_behaviour for survivor in report.survivors)
        and select_model_candidates(worker.settings, "executor")
        and await worker.blackboard.query(mutation_queries.can_add_test_task)
        and (task := await _build_test_task(worker, report))
    ):
        await worker.blackboard.planning.add_tasks([task], "fix", ())  # It ignores a name that exists.
    return StepResult()


async def _build_test_task(worker: WorkerContext, report: MutationReport) -> Task | None:
    """Return a task with all of the gate's checks, so that its tests cannot fail the gate. None without a check."""
    _, check_lists = await worker.blackboard.query(queries.get_gate_check_lists)
    tasks = [check_list.task for check_list in check_lists]
    if not tasks:
        return None
    return Task(
        name=TEST_TASK_NAME,
        description=prompts.render_template("add_tests", goal=worker.plan.goal, mutation=report),
        writable_files=_TEST_FILE_PATTERNS,
        max_attempts=MAX_TEST_TASK_ATTEMPTS,
        **merge_check_requirements(tasks),
    )
