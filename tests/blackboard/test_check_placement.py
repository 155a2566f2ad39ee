"""Placing checks on nodes, cancelling them, and placing them again when a worker is lost."""

import asyncio

import pytest

from swarm_ray.blackboard.session import CPU_ADMISSION
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.utils.errors import SandboxKilledError, SwarmError

TASK = Task(name="a", verification_commands=["true"])
RESULTS = (ev.CheckResult("true", 0, ""),)


@pytest.fixture
async def cluster(start_run):
    """Return a run, its auditor, and an executor on another node."""
    run = await start_run([{"name": "a"}], roles=())
    auditor = await run.connect_worker("auditor")
    return run, auditor, await run.connect_worker("executor", node_id="remote-node")


def start_checks(client, task=TASK, *, is_portable=True):
    return asyncio.create_task(client.checks.run_checks(task, "commit", False, is_portable))


async def receive_check_ids(client):
    requests, _ = await client.checks.wait_for_check_requests(1)
    return [request.check_id for request in requests]


async def test_checks_spread_over_nodes_and_move_when_executor_is_lost(cluster):
    run, auditor, executor = cluster
    calls = [start_checks(auditor), start_checks(auditor)]
    [local_id] = await receive_check_ids(auditor)
    assert len(await receive_check_ids(executor)) == 1

    await run.kill_worker("executor")
    await run.connect_worker("executor")
    [moved_id] = await receive_check_ids(auditor)
    for check_id in (local_id, moved_id):
        await auditor.checks.report_check_outcome(check_id, RESULTS)

    assert await asyncio.gather(*calls) == [RESULTS, RESULTS]


async def test_check_whose_tool_is_missing_on_other_node_runs_in_caller(cluster):
    _, auditor, executor = cluster
    first_call, second_call = start_checks(auditor), start_checks(auditor)
    await receive_check_ids(auditor)

    [remote_id] = await receive_check_ids(executor)
    await executor.checks.report_check_outcome(remote_id, (ev.CheckResult("true", 127, "", 0, "true"),))
    [local_id] = await receive_check_ids(auditor)
    await auditor.checks.report_check_outcome(local_id, RESULTS)

    assert await second_call == RESULTS
    first_call.cancel()


async def test_checks_with_same_lock_take_turns_and_cancellation_reaches_worker(cluster):
    _, auditor, _ = cluster
    task = TASK.model_copy(update={"locks": ("db",)})
    first_call, second_call = (start_checks(auditor, task, is_portable=False) for _ in range(2))
    [first_id] = await receive_check_ids(auditor)

    first_call.cancel()
    requests, cancelled_ids = await auditor.checks.wait_for_check_requests(1)
    [second_id] = [request.check_id for request in requests] or await receive_check_ids(auditor)
    await auditor.checks.report_check_outcome(second_id, SwarmError("The sandbox failed."))

    assert cancelled_ids == [first_id]
    with pytest.raises(SwarmError, match="The sandbox failed"):
        await second_call


async def test_checks_run_again_if_their_sandbox_is_killed(cluster):
    _, auditor, _ = cluster
    call = start_checks(auditor)

    for outcome in (SandboxKilledError("It was killed."), RESULTS):
        [check_id] = await receive_check_ids(auditor)
        await auditor.checks.report_check_outcome(check_id, outcome)

    assert await call == RESULTS


async def test_lost_worker_frees_its_cpu_capacity(cluster):
    run, _, executor = cluster
    await executor.checks.wait_for_cpu(0, "suite", 1, False)
    assert CPU_ADMISSION.get_load("remote-node") == 1

    await run.kill_worker("executor")
    await run.connect_worker("executor")

    assert CPU_ADMISSION.get_load("remote-node") == 0


async def test_gate_runs_checks_on_other_node(start_run, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tasks = [{"name": name, "command": f"touch {name}", "verification_commands": [f"test -f {name}"]} for name in "abc"]
    run = await start_run(tasks, roles=("leader", "pm", "auditor"))
    run.start_worker("executor", node_id="remote-node")
    await run.wait_until(lambda: len(run.live_run.sessions) == 4)
    [executor] = [session for session in run.live_run.sessions.values() if session.identity.role == "executor"]

    await run.wait_until(lambda: len(run.state.graph.merges) == 3 and executor.check_futures)

    assert (await run.wait_for_end()).status == "succeeded"
