"""The results of the plan's final checks and of the test suite on the snapshot."""

from collections.abc import AsyncIterator

from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import queries
from swarm_ray.pipeline.baselines import RunComparator
from swarm_ray.pipeline.conversations import is_execution_allowed
from swarm_ray.pipeline.step_data import CheckRecord
from swarm_ray.pipeline.suite_detection import detect_test_command
from swarm_ray.schema import events as ev
from swarm_ray.utils.text import to_single_line


async def ensure_test_command(worker: WorkerContext) -> None:
    """Detect the project's test suite and add it to the run, unless the user set `test_command` or wrote the tasks."""
    if worker.settings.test_command is not None or await worker.blackboard.query(queries.is_user_defined_plan):
        return
    if command := await detect_test_command(worker.node):
        await worker.blackboard.run.record_amendment(ev.Amended(test_command=command))


async def list_baseline_commands(worker: WorkerContext) -> list[tuple[str, ...]]:
    """Return the list of the user's final checks and the list of the test command, without an empty list.

    Without a sandbox, the test command is not run until the user has confirmed the plan or waived that with `--yes`.
    """
    leader_checks = await worker.blackboard.query(queries.list_leader_checks)
    user_checks = tuple(check for check in worker.plan.verification_commands if check not in leader_checks)
    command_lists = [user_checks] if user_checks else []
    test_command = worker.settings.test_command
    if test_command and test_command not in user_checks and await is_execution_allowed(worker):
        command_lists.append((test_command,))
    return command_lists


async def load_plan_baseline(worker: WorkerContext) -> tuple[CheckRecord, ...]:
    """Return the results of `list_baseline_commands` on the snapshot."""
    return tuple([check async for check in _iterate_baseline(worker)])


async def check_plan_baseline(worker: WorkerContext) -> tuple[CheckRecord, ...]:
    """Return `load_plan_baseline`, and warn of the first failure of each of its lists before the next list runs.

    A program that is not installed fails the run, unless the leader can still install it for the test command.
    """
    baseline: list[CheckRecord] = []
    async for check in _iterate_baseline(worker):
        is_suite = check.command == worker.settings.test_command
        # An earlier command of the same list may be what builds the program.
        if check.exit_code and (is_suite or not any(earlier_check.exit_code for earlier_check in baseline)):
            await _report_failure(worker, check, is_suite=is_suite)
        baseline.append(check)
    return tuple(baseline)


async def _iterate_baseline(worker: WorkerContext) -> AsyncIterator[CheckRecord]:
    await ensure_test_command(worker)
    comparator = RunComparator(worker)
    for commands in await list_baseline_commands(worker):
        for check in await comparator.load_baseline(queries.make_plan_check_task(commands)):
            yield CheckRecord.from_check(check)


async def _report_failure(worker: WorkerContext, check: CheckRecord, *, is_suite: bool) -> None:
    has_tasks = await worker.blackboard.query(queries.has_tasks)
    if check.missing_tool and "/" not in check.missing_tool and (has_tasks or not is_suite):
        reason = f"The check `{check.command}` needs `{check.missing_tool}`, which was not found."
        if is_suite:
            reason += ' Install it, or set --test-command to another command, or to "" for none.'
        await worker.stop_run("failed", f"{reason}\n{check.output}", "setup")
    text = format_baseline_failure(check, is_suite=is_suite)
    worker.emit_notice(ev.Noticed("warning", text, key="suite baseline" if is_suite else "baseline"))


def format_baseline_failure(check: CheckRecord, *, is_suite: bool) -> str:
    """Return the warning for a `check` that fails on the snapshot. Only the suite may keep its failing tests."""
    details = ", ".join(check.failing_tests) or check.output.rpartition("\n")[2]
    if is_suite and check.failing_tests and check.counts and check.counts["passed"]:
        return (
            f"{check.counts['failed']} of the tests of `{check.command}` failed before any work, and may still fail"
            f" after it. The first is {to_single_line(check.failing_tests[0], 300)}"
        )
    return f"The check `{check.command}` fails before any work: {to_single_line(details, 300)}"
