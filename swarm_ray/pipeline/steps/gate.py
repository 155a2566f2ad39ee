"""The auditor's checks of the whole tree.

`baseline` runs on the snapshot, and `gate` and `require` run on the head commit.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any

from msgspec.structs import replace

from swarm_ray.agent.activity import ActivityReporter
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import merge_queries, queries, test_queries
from swarm_ray.core.merge_queue import select_split_indexes
from swarm_ray.pipeline.baselines import GateComparator, RunComparator
from swarm_ray.pipeline.plan_baseline import check_plan_baseline, ensure_test_command
from swarm_ray.pipeline.setup_rerun import report_uninstalled_dependencies, require_current_setup
from swarm_ray.pipeline.step_context import StepContext, register_step
from swarm_ray.pipeline.step_data import CheckFailure, CheckRecord, StepData
from swarm_ray.schema import events as ev
from swarm_ray.schema.pipeline import Issue, StepResult
from swarm_ray.schema.plan import StringList, Task
from swarm_ray.utils.text import truncate_middle
from swarm_ray.verification.outcome_comparator import REGRESSION_PREFIX
from swarm_ray.verification.test_reports import list_failing_tests

MAX_BISECTED_FAILURES = 3
MAX_REPORTED_FAILURES = 20
MAX_RECORDED_CHECK_LISTS = 200

# A task and the results of its checks, which stop at the first failure. The plan's own checks have an unnamed task.
type CheckListResult = tuple[Task, tuple[ev.CheckResult, ...]]


class BaselineData(StepData):
    baseline: tuple[CheckRecord, ...]


class GateData(StepData):
    gated: str = ""  # The commit that was checked.
    passed: bool = False
    unmendable: bool = False  # Tests were skipped for lack of a grant, which only the user can give.
    checks: tuple[CheckRecord, ...] = ()
    failures: tuple[CheckFailure, ...] = ()


@register_step("baseline", role="auditor", persists_on_resume=True)
async def run_baseline(step: StepContext) -> StepResult:
    """Run setup, the plan's own checks and the test suite on the snapshot.

    A check whose program is not installed fails the run. Any other failing check is a warning.
    """
    worker = step.worker
    if worker.plan.setup_commands or worker.needs_model:  # Otherwise the first command does it, if there is one.
        await worker.node.setup.ensure_setup_layer(worker.node.snapshot, ActivityReporter(worker, worker.identity.name))
    baseline = await check_plan_baseline(worker)
    return BaselineData(baseline=baseline).to_result() if baseline else StepResult()


@register_step("gate", role="auditor")
async def run_gate(step: StepContext) -> StepResult:
    """Run every check list on the head commit, and verify that every task's artifacts still exist."""
    worker = step.worker
    await ensure_test_command(worker)
    (head_commit, check_lists), overlay, intermittent_commands = await asyncio.gather(
        worker.blackboard.query(queries.get_gate_check_lists),
        worker.blackboard.query(test_queries.get_merged_test_overlay),
        worker.blackboard.query(merge_queries.list_intermittent_commands),
    )
    if check_lists and await require_current_setup(step, head_commit):  # Earlier results may predate the rerun.
        check_lists = [replace(check_list, passed_checks=()) for check_list in check_lists]

    comparator = GateComparator(worker, overlay, intermittent_commands)
    results = await _run_check_lists(comparator, check_lists, head_commit)
    failed_checks = [
        (check_list, checks[-1])
        for check_list, (_, checks) in zip(check_lists, results, strict=True)
        if checks[-1].exit_code
    ]
    failures = [
        await _analyse_failure(step, comparator, check_list, check, should_bisect=index < MAX_BISECTED_FAILURES)
        for index, (check_list, check) in enumerate(failed_checks[:MAX_REPORTED_FAILURES])
    ]
    failures += await _report_empty_test_runs(worker, results)
    missing_grants = _describe_missing_grants(results)
    problems = missing_grants + [failure.desc for failure in failures]
    problems += await _describe_removed_artifacts(worker, head_commit)

    if check_lists and not problems:
        await report_uninstalled_dependencies(worker, head_commit)
    gate = GateData(
        gated=head_commit,
        passed=not problems,
        unmendable=bool(missing_grants),
        checks=_build_check_records(results),
        failures=tuple(failures),
    )
    return gate.to_result(Issue(severity="P0", desc=problem) for problem in problems)


async def _run_check_lists(
    comparator: RunComparator, check_lists: list[queries.CheckList], commit: str
) -> list[CheckListResult]:
    """Run and judge `check_lists` concurrently on `commit`, reusing the results of those that already passed on it."""

    async def run_check_list(check_list: queries.CheckList) -> CheckListResult:
        task = check_list.task
        return task, await comparator.run_checks(task, commit, check_list.tolerant_commands, check_list.passed_checks)

    async with asyncio.TaskGroup() as group:
        check_runs = [group.create_task(run_check_list(check_list)) for check_list in check_lists]
    return [check_run.result() for check_run in check_runs]


def _describe_missing_grants(results: list[CheckListResult]) -> list[str]:
    descriptions = (
        f"Not verified. {check.tests.missing_grant} The check was `{check.command}`."
        for _, checks in results
        for check in checks
        if check.tests and check.tests.missing_grant
    )
    return list(dict.fromkeys(descriptions))


def _build_check_records(results: list[CheckListResult]) -> tuple[CheckRecord, ...]:
    """Return the checks to store: failed lists first, and within each group the plan's own list first."""
    sorted_results = sorted(results, key=lambda result: (not result[1][-1].exit_code, bool(result[0].name)))
    return tuple(
        CheckRecord.from_check(check, task.name)
        for task, checks in sorted_results[:MAX_RECORDED_CHECK_LISTS]
        for check in checks
    )


async def _analyse_failure(
    step: StepContext,
    comparator: RunComparator,
    check_list: queries.CheckList,
    check: ev.CheckResult,
    *,
    should_bisect: bool,
) -> CheckFailure:
    """Return a `CheckFailure` for the failed `check`, including whether it failed in the baseline.

    If `should_bisect` is true, the result also identifies the merge that introduced the failure.
    """
    task = check_list.task
    run_checks = partial(comparator.run_checks, task, tolerant_commands=check_list.tolerant_commands)
    merges = await step.worker.blackboard.query(queries.list_merges_since_task, task.name)
    has_ever_passed = True
    was_failing = False
    if not task.name:
        *_, baseline = await run_checks(comparator.baseline_commit, known_results=await comparator.load_baseline(task))
        has_ever_passed = not baseline.exit_code
        was_failing = not has_ever_passed and baseline.command == check.command
    elif check.output.startswith(REGRESSION_PREFIX):
        # Tests were lost since the snapshot, which a merge before the task's own may have caused.
        merges = await step.worker.blackboard.query(queries.list_merges_since_task, "")
    merge = await _find_first_failing_merge(merges, run_checks) if should_bisect and has_ever_passed else None
    owner = f' of "{task.name}"' if task.name else ""
    cause = ", as it did before the run" if was_failing else ""
    diff = ""
    if merge:
        cause = f' since "{merge.task}" was merged'
        diff = truncate_middle(await step.worker.node.repo.get_diff(merge.parent, merge.commit), 6000)
    output = truncate_middle(check.output.removeprefix(REGRESSION_PREFIX), 4000)
    if (failing_tests := list_failing_tests(check)) and not check.output.startswith(REGRESSION_PREFIX):
        output = f"Failing tests: {', '.join(failing_tests[:MAX_REPORTED_FAILURES])}.\n{output}"
    return CheckFailure(
        desc=f"The check `{check.command}`{owner} fails on the merged tree{cause}:\n{output}",
        task=task.model_dump(mode="json", exclude_defaults=True),
        culprit=merge.task if merge else None,
        diff=diff,
        was_failing=was_failing,
    )


async def _find_first_failing_merge(
    merges: list[ev.Merged], run_checks: Callable[[str], Coroutine[Any, Any, tuple[ev.CheckResult, ...]]]
) -> ev.Merged | None:
    """Return the first of `merges` on whose commit `run_checks` fails, given that it fails on the last, if any."""
    while indexes := select_split_indexes(len(merges) - 1):
        async with asyncio.TaskGroup() as group:
            runs = {index: group.create_task(run_checks(merges[index].commit)) for index in indexes}
        failing_index = next((index for index in indexes if runs[index].result()[-1].exit_code), len(merges) - 1)
        passing_index = max((index for index in indexes if index < failing_index), default=-1)
        merges = merges[passing_index + 1 : failing_index + 1]
    return merges[0] if merges else None


async def _report_empty_test_runs(worker: WorkerContext, results: list[CheckListResult]) -> list[CheckFailure]:
    """Return a failure for each successful check in which no test passed.

    For the test suite, or in a user's plan, such a check is only a warning: the result may be intentional, as on a
    machine with no GPU.
    """
    successful_checks = {
        check.command: (task, check) for task, checks in results for check in checks if not check.exit_code
    }
    empty_runs = [(task, check) for task, check in successful_checks.values() if _has_no_passing_tests(check)]
    failures = []
    for task, check in empty_runs[:MAX_REPORTED_FAILURES]:
        text = f"The check `{check.command}` exits with 0, but no test passed in it."
        is_suite = not task.name and check.command == worker.settings.test_command
        if is_suite or await worker.blackboard.query(queries.is_user_defined_plan):
            worker.emit_warning(text)
        else:
            description = f"{text} Tests must really run, and not be skipped:\n{truncate_middle(check.output, 4000)}"
            serialized_task = task.model_dump(mode="json", exclude_defaults=True)
            failures.append(CheckFailure(desc=description, task=serialized_task, diff=""))
    return failures


def _has_no_passing_tests(check: ev.CheckResult) -> bool:
    return check.tests is not None and not (check.tests.passed or check.tests.failed)


async def _describe_removed_artifacts(worker: WorkerContext, commit: str) -> list[str]:
    task_name_by_path = await worker.blackboard.query(queries.get_artifacts_to_recheck)
    missing_paths = await _find_missing_paths(worker, commit, task_name_by_path)
    return [
        f'{path}, an artifact of "{task_name_by_path[path]}", is missing from the merged tree.'
        for path in missing_paths[:MAX_REPORTED_FAILURES]
    ]


@register_step("require", role="auditor")
async def require_paths(step: StepContext, *, paths: StringList) -> StepResult:
    """Return a blocking issue unless all of `paths` exist in the head commit."""
    head_commit = await step.worker.blackboard.query(queries.get_head_commit)
    if missing_paths := await _find_missing_paths(step.worker, head_commit, paths):
        return StepResult.from_blocking_issue(f"These must exist, and do not: {', '.join(missing_paths)}")
    return StepResult()


async def _find_missing_paths(worker: WorkerContext, commit: str, paths: Iterable[str]) -> list[str]:
    async with worker.node.open_environment(commit) as environment:
        return [path for path in paths if not (await environment.get_files()).has_path(path)]
