"""Tests of run groups on the suite's cluster: one plan in several workspaces, under joint limits."""

import asyncio
import json
import shutil
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import aiohttp
import pytest
from yarl import URL

from swarm_ray import Swarm, SwarmError, SwarmGroup
from swarm_ray.web.server import serve_page
from tests.scripted import make_tool_call

WRITE_TASK = {"name": "write", "description": "Write out.txt.", "verification_commands": ["test -f out.txt"]}
COPY_TASK = {"name": "copy", "command": "cat input >> output"}


def create_workspaces(root, count, without_input=()):
    workspaces = [root / f"repo{index}" for index in range(count)]
    for index, workspace in enumerate(workspaces):
        workspace.mkdir()
        if index not in without_input:
            (workspace / "input").write_text(f"{index}\n")
    return workspaces


def respond_with_file(request):
    return make_tool_call("write_file", path="out.txt", content="out\n") if request.turn == 0 else "Done."


def test_failure_holds_back_no_other_workspace(run_cli, workspace):
    first, failing, remote = create_workspaces(workspace, 3, without_input=[1])
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Add input"]):
        subprocess.run(["git", *arguments], cwd=remote, check=True)
    (workspace / "repos.txt").write_text(f"# Services\nrepo1\n{remote.as_uri()}\n{remote.as_uri()}-missing\n")
    (workspace / "task.json").write_text(json.dumps([COPY_TASK | {"max_attempts": 1}]))

    process = run_cli("run", "task.json", "-w", first, "-w", "repos.txt", "--json")

    result = json.loads(process.stdout)
    assert process.returncode == 1
    assert result["status"] == "failed"
    assert [run["status"] for run in result["runs"]] == ["succeeded", "failed", "succeeded", "failed"]
    assert "git cannot clone" in result["runs"][3]["reason"]
    assert (first / "output").read_text() == "0\n"
    assert Path(result["runs"][2]["workspace"], "output").read_text() == "2\n"
    assert not (failing / "output").exists()
    assert json.loads(run_cli("status", "--json").stdout) == result
    assert "| repo0 | succeeded | 1/1 |" in run_cli("report", result["group_id"]).stdout


def test_three_failures_stop_group_until_it_is_resumed(tmp_path, environ):
    workspaces = create_workspaces(tmp_path, 4, without_input=[0, 1, 2])

    result = SwarmGroup(workspaces, environ=environ, deliver="none").run([COPY_TASK | {"max_attempts": 1}])

    assert [run.status for run in result.runs] == ["failed", "failed", "failed", "pending"]
    assert not (workspaces[3] / ".swarm").exists()
    assert SwarmGroup(workspaces, environ=environ).resume().runs[3].status == "succeeded"
    assert not (workspaces[3] / "output").exists()
    assert SwarmGroup(workspaces, environ=environ, deliver="apply").resume().runs[3].delivered == ["output"]


async def test_joint_budget_pauses_group_and_binds_run_resumed_alone(tmp_path, environ, start_model_server):
    server = start_model_server(respond_with_file)
    workspaces = create_workspaces(tmp_path, 3)
    options = {"environ": environ, "base_url": server.url}

    paused = await SwarmGroup(workspaces, "scripted", budget_tokens=6000, **options).arun([WRITE_TASK])

    assert paused.status == "paused"
    assert 0 < server.billed_tokens == paused.usage.total_tokens <= 6000
    paused_workspace = next(path for path, run in zip(workspaces, paused.runs, strict=True) if run.cause == "budget")
    assert "The group has used" in (await Swarm(workspace=paused_workspace, environ=environ).aresume()).reason

    swarm = SwarmGroup(workspaces, environ=environ, budget_tokens=100_000)
    group = await swarm.reopen()
    with pytest.raises(SwarmError, match="Another command is running group-"):
        await swarm.reopen()
    result = await group.wait()

    assert result.status == "succeeded"
    assert result.usage.total_tokens == server.billed_tokens
    assert Counter(request.run for request in server.requests) == {run.run_id: 2 for run in result.runs}

    async with serve_page(lambda **settings: Swarm(environ=environ, **settings), group=group) as urls:
        async with aiohttp.ClientSession() as session, session.get(urls.url) as response:
            overview = await response.text()
            task_url = URL(urls.url).with_path("/task", keep_query=True) % {
                "run": result.runs[1].run_id,
                "name": "write",
            }
            assert (await session.get(task_url)).ok
        assert all(f"run={run.run_id}" in overview for run in result.runs)

    shutil.rmtree(workspaces[0] / ".swarm")
    result_after_deletion = await SwarmGroup(workspaces, environ=environ).aresume()

    assert result_after_deletion.status == "succeeded"
    assert result_after_deletion.usage == result.usage
    assert not (workspaces[0] / ".swarm/runs").exists()


async def test_resume_after_sigkill_delivers_each_workspace_once(tmp_path, workspace, environ, start_model_server):
    last_run_started = threading.Event()
    killed = threading.Event()

    async def block_second_run(request):
        if request.run != server.requests[0].run:
            last_run_started.set()
            await asyncio.to_thread(killed.wait, 60)
        return respond_with_file(request)

    server = start_model_server(block_second_run)
    workspaces = create_workspaces(tmp_path, 3)
    (workspace / "task.json").write_text(json.dumps([WRITE_TASK]))
    command = [sys.executable, "-m", "swarm_ray", "run", "task.json", *(f"-w{path}" for path in workspaces)]
    command += ["--model", "scripted", "--base-url", server.url, "--slots", "1"]
    process = await asyncio.create_subprocess_exec(*command, cwd=workspace, env=environ, stdin=subprocess.DEVNULL)
    await asyncio.to_thread(last_run_started.wait, 60)
    process.kill()
    await process.wait()
    killed.set()

    result = await SwarmGroup(workspaces, environ=environ).aresume()

    assert result.status == "succeeded"
    assert [len(Swarm(workspace=path, environ=environ).open().state.deliveries) for path in workspaces] == [1, 1, 1]
    assert [len(Swarm(workspace=path).runs()) for path in workspaces] == [1, 1, 1]
    assert (
        result.usage.total_tokens - result.usage.estimated_tokens <= server.billed_tokens <= result.usage.total_tokens
    )


async def test_concurrent_runs_in_same_actors_keep_their_own_variables(tmp_path, environ, start_model_server):
    barrier = asyncio.Barrier(2)

    async def respond_when_both_have_called(_):
        await barrier.wait()
        return "Done."

    server = start_model_server(respond_when_both_have_called)
    options = {"models": {"scripted": {"base_url": server.url, "api_key_env": "TEST_KEY"}}}
    swarms = [
        Swarm("scripted", workspace=path, environ=environ | {"TEST_KEY": f"key-of-{path.name}"}, **options)
        for path in create_workspaces(tmp_path, 2)
    ]

    results = await asyncio.gather(*(swarm.arun([{"name": "t", "description": "Reply."}]) for swarm in swarms))

    assert {(request.run, request.headers["Authorization"]) for request in server.requests} == {
        (results[0].run_id, "Bearer key-of-repo0"),
        (results[1].run_id, "Bearer key-of-repo1"),
    }


async def test_pause_and_cancel_stop_live_run_and_start_no_other(tmp_path, environ):
    swarm = SwarmGroup(create_workspaces(tmp_path, 2), environ=environ, slots=1)

    async def wait_for_running_task(group):
        while not any(task.status == "running" for task in group.result().runs[0].tasks):
            await asyncio.wait([group.driver_task], timeout=0.05)

    group = await swarm.start([{"name": "t", "command": "sleep 600"}])
    await wait_for_running_task(group)
    group.pause()
    assert [run.status for run in (await group.wait()).runs] == ["paused", "pending"]

    group = await swarm.reopen()
    await wait_for_running_task(group)
    await swarm.open().cancel()
    assert [run.status for run in (await group.wait()).runs] == ["cancelled", "pending"]
