"""The merge queue, the result cache and flake triage in whole runs.

`FLAKE_SEEDS=0:20` adds the large runs: one with a slow suite, and for each seed two with a randomly failing suite.
"""

import asyncio
import os
from collections import Counter

import pytest

from swarm_ray.blackboard import client
from swarm_ray.reporting.activity import describe_activity, list_current_activities
from swarm_ray.reporting.result import Result
from swarm_ray.schema import events as ev
from swarm_ray.verification.task_environment import TaskEnvironment
from tests.helpers import FEEDBACK_MARKER, filter_events, filter_requests, make_write_call, select_turn_reply
from tests.scripted import make_tool_call

FLAKE_SEEDS = range(*map(int, os.environ.get("FLAKE_SEEDS", "0:0").split(":")))


@pytest.fixture
def executed_checks(monkeypatch):
    """Provide a list that receives the tree and the command of each check that really runs."""
    executions = []
    run_checks = TaskEnvironment.run_checks

    async def record_and_run_checks(environment, commands, *args, **kwargs):
        tree = await environment._node.get_tree_id(environment.commit)
        executions.extend((tree, command) for command in commands)
        return await run_checks(environment, commands, *args, **kwargs)

    monkeypatch.setattr(TaskEnvironment, "run_checks", record_and_run_checks)
    return executions


def make_file_tasks(task_count, **fields):
    return [{"name": f"t{index}", "command": f"touch t{index}.txt"} | fields for index in range(task_count)]


@pytest.mark.parametrize("plan_fields", [{"test_command": "sh suite.sh"}, {}])
async def test_second_of_two_incompatible_changes_is_repaired_in_its_conversation(
    workspace, run_to_end, start_model_server, plan_fields
):
    (workspace / "suite.sh").write_text('test "$(cat a.txt b.txt 2>/dev/null | grep -c 8080)" -le 1\n')

    def respond_to_request(request):
        port = 8081 if FEEDBACK_MARKER in request.text else 8080
        return select_turn_reply(request, make_write_call(f"{request.task}.txt", f"{port}\n"))

    server = start_model_server(respond_to_request)
    checks = [] if plan_fields else ["sh suite.sh"]
    tasks = [{"name": name, "description": "Select a port.", "verification_commands": checks} for name in "ab"]
    tasks.append({"name": "later", "command": "sh suite.sh", "blocked_by": ["a", "b"]})

    result = await run_to_end(server, {"tasks": tasks} | plan_fields)

    assert result.status == "succeeded", result.reason
    [rejection] = filter_events(result, ev.Returned)
    assert "sh suite.sh" in filter_requests(server, task=rejection.task)[-1].text
    assert [event.task for event in filter_events(result, ev.Claimed) if event.conversation] == [rejection.task]
    assert not filter_requests(server, "leader")


async def test_only_culprit_of_batch_is_rejected(run_to_end):
    tasks = make_file_tasks(6, max_attempts=1)

    result = await run_to_end(None, {"tasks": tasks, "test_command": "test ! -e t3.txt"})

    assert [task.name for task in result.tasks if task.status != "completed"] == ["t3"]


async def test_suite_that_fails_on_head_does_not_block_partial_fix(run_to_end):
    tasks = make_file_tasks(2)
    tasks[1]["blocked_by"] = "t0"

    result = await run_to_end(None, {"tasks": tasks, "test_command": "cat t0.txt t1.txt"})

    assert result.status == "succeeded", result.reason


@pytest.mark.parametrize("is_chain", [False, True])
async def test_no_command_passes_twice_on_one_tree(run_to_end, executed_checks, is_chain):
    tasks = make_file_tasks(4)
    for index, task in enumerate(tasks):
        task["verification_commands"] = [f"test -e t{index}.txt", "echo suite"]
        task["blocked_by"] = [f"t{index - 1}"] if is_chain and index else []

    result = await run_to_end(None, {"tasks": tasks, "test_command": "echo suite"})

    assert result.status == "succeeded", result.reason
    suite_counts = Counter(tree for tree, command in executed_checks if command == "echo suite")
    assert set(suite_counts.values()) == {1}
    if is_chain:
        assert len(suite_counts) == 1 + len(tasks)


async def test_cached_build_step_runs_again_for_uncached_command(run_to_end):
    tasks = [
        {"name": "a", "verification_commands": ["echo 1 > built", "test -e built"]},
        {"name": "b", "verification_commands": ["echo 1 > built", "grep 1 built"], "blocked_by": "a"},
        {"name": "c", "verification_commands": ["test -e built"], "blocked_by": "b", "max_attempts": 1},
    ]

    result = await run_to_end(None, {"tasks": tasks})

    assert [task.status for task in result.tasks] == ["completed", "completed", "failed"]


async def test_result_of_check_that_reads_git_diff_is_not_reused_for_another_base(workspace, run_to_end):
    (workspace / "check.sh").write_text("git diff --quiet\n")
    tasks = [*make_file_tasks(1), {"name": "clean", "verification_commands": "sh check.sh", "blocked_by": "t0"}]
    tasks[1]["recheck"] = False

    result = await run_to_end(None, {"tasks": tasks, "verification_commands": "sh check.sh"})

    assert [task.status for task in result.tasks] == ["completed", "completed"]
    assert result.status == "failed"


async def test_rerun_of_failed_attempt_compares_with_same_base(run_to_end):
    tasks = make_file_tasks(2, verification_commands="git diff --name-only | grep t0.txt", max_attempts=1)
    tasks[1]["blocked_by"] = "t0"

    result = await run_to_end(None, {"tasks": tasks})

    assert [task.status for task in result.tasks] == ["completed", "failed"]


async def test_check_runs_again_after_work_that_changes_only_external_state(run_to_end, tmp_path):
    state_path = tmp_path / "deployed"
    check = f"cat {state_path}"
    tasks = [
        {"name": "deploy", "command": f"touch {state_path}", "verification_commands": check},
        {"name": "break", "command": f"rm {state_path}", "verification_commands": check, "blocked_by": "deploy"},
    ]
    tasks[1]["max_attempts"] = 1

    result = await run_to_end(None, {"tasks": tasks}, sandbox="none")

    assert [task.status for task in result.tasks] == ["completed", "failed"]


async def test_hop_with_file_inspection_sends_no_check_or_cache_request(start_run, monkeypatch):
    handler_names = []
    build_request = client._HandlerStub.build_request

    def record_and_build_request(stub, *args):
        request = build_request(stub, *args)
        if not run.state.graph.is_idle:
            handler_names.append(request.handler_name)
        return request

    monkeypatch.setattr(client._HandlerStub, "build_request", record_and_build_request)
    tasks = make_file_tasks(3)
    for index, task in enumerate(tasks):
        task |= {"verification_commands": f"test -f t{index}.txt", "blocked_by": [f"t{index - 1}"] if index else []}

    run = await start_run({"tasks": tasks})

    assert (await run.wait_for_end()).status == "succeeded"
    assert {"checks.run_checks", "checks.wait_for_cpu", "results.acquire_entry"}.isdisjoint(handler_names)
    assert handler_names.count("merges.wait_for_queue_update") <= 2 * len(tasks) + 1


@pytest.mark.parametrize("location", ["task", "test_command", "verification_commands"])
async def test_flaky_check_is_named_and_blames_no_task(run_to_end, location):
    check = 'test ! -e t0.txt || test -n "$SWARM_RAY_RERUN"'
    plan = {"tasks": make_file_tasks(1, verification_commands=[check] if location == "task" else [])}

    result = await run_to_end(None, plan | ({} if location == "task" else {location: check}))

    assert result.status == "succeeded", result.reason
    assert not filter_events(result, ev.Returned)
    assert any(warning.startswith("Flaky") and check in warning for warning in result.warnings)


async def test_queue_is_reported_and_survives_crash_of_pm(start_run, monkeypatch):
    is_released = asyncio.Event()
    run_checks = TaskEnvironment.run_checks

    async def run_checks_after_release(environment, *args, **kwargs):
        if environment.commit != run.state.start_event.snapshot:
            await is_released.wait()
        return await run_checks(environment, *args, **kwargs)

    monkeypatch.setattr(TaskEnvironment, "run_checks", run_checks_after_release)
    run = await start_run({"tasks": make_file_tasks(3), "test_command": "true"})
    graph = run.state.graph
    await run.wait_until(lambda: any(len(batch.tasks) == 3 for batch in graph.testing_batches.values()))

    queue_status = Result.from_state(run.state, [], is_live=True).as_dict()["merge_queue"]
    assert sorted(queue_status["tasks"]) == ["t0", "t1", "t2"]
    assert queue_status["tasks"] in queue_status["batches"]
    assert "testing in a batch" in describe_activity(list_current_activities(run.state, [])[0])

    await run.kill_worker("pm")
    is_released.set()
    run.start_worker("pm")

    assert (await run.wait_for_end()).status == "succeeded"
    assert not filter_events(run, ev.Returned)


@pytest.mark.skipif(not FLAKE_SEEDS, reason="It takes over 10 s, and its batches depend on timing.")
async def test_slow_suite_runs_are_shared_by_tasks(workspace, run_to_end, start_model_server, executed_checks):
    (workspace / "CHANGELOG.md").write_text("# Changes\n")
    server = start_model_server(
        lambda request: select_turn_reply(
            request, make_tool_call("run_command", command=f"echo '- {request.task}' >> CHANGELOG.md")
        )
    )
    suite = "sleep 1.5"
    tasks = [{"name": f"t{index}", "description": "Log it.", "verification_commands": suite} for index in range(24)]

    result = await run_to_end(server, {"tasks": tasks, "test_command": suite})

    print(f"{len(executed_checks)} suite runs")
    assert result.status == "succeeded", result.reason
    assert len(filter_events(result, ev.Claimed)) == len(tasks)
    assert len(executed_checks) <= 36


def make_random_failure(seed, denominator):
    """Return a command that fails for 1 in `denominator` combinations of `seed`, tree and rerun."""
    return f'test $(( 0x$(echo {seed} "$SWARM_RAY_RERUN" * | sha256sum | cut -c1-7) % {denominator} )) -ne 0'


@pytest.mark.parametrize("seed", FLAKE_SEEDS)
async def test_correct_tasks_succeed_with_rarely_failing_suite(run_to_end, seed):
    suite = make_random_failure(seed, 20)

    result = await run_to_end(None, {"tasks": make_file_tasks(40, verification_commands=suite), "test_command": suite})

    assert result.status == "succeeded", result.reason


@pytest.mark.parametrize("seed", FLAKE_SEEDS)
async def test_change_that_breaks_suite_half_of_the_time_is_caught(run_to_end, seed):
    """This is expected to hold for most seeds."""
    suite = f"test ! -e t4.txt || {make_random_failure(seed, 2)}"

    result = await run_to_end(None, {"tasks": make_file_tasks(16, verification_commands=suite), "test_command": suite})

    assert result.status == "failed"
