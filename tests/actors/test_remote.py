"""Remote runs, which access the suite's cluster only through its dashboard API."""

import asyncio
import json
import socket
import subprocess
import threading

import pytest

from swarm_ray import SwarmError
from swarm_ray.api.remote.jobs import RayJobClient
from tests.actors.helpers import CANARY_API_KEY, assert_api_key_not_leaked, list_ray_resources
from tests.helpers import wait_until
from tests.scripted import make_tool_call


@pytest.fixture
def remote_options(warm_host, cold_environ):
    cluster = warm_host[1]
    token = {"RAY_AUTH_TOKEN_PATH": str(cluster.token_file)}
    return {"address": cluster.dashboard_url, "environ": cold_environ | token | {"OPENAI_API_KEY": CANARY_API_KEY}}


async def test_remote_run_continues_after_cli_is_killed_then_reattaches_and_delivers(
    make_swarm, start_model_server, remote_options, workspace, warm_host, tmp_path
):
    request_received = threading.Event()
    mail_sent = threading.Event()

    async def respond_to_request(request):
        if request.turn:
            return "Done."
        request_received.set()
        await asyncio.to_thread(mail_sent.wait)
        return make_tool_call("write_file", path="out.txt", content="made there")

    server = start_model_server(respond_to_request)
    (tmp_path / "rules.md").write_text("Rule seven.")
    (workspace / ".env").write_text("MODE=remote")
    checks = ["test -s out.txt", "grep -q MODE .env"]
    task = {"name": "t", "description": "Write.", "verification_commands": checks, "expose": [".env"]}
    (workspace / "task.json").write_text(json.dumps({"tasks": [task], "rules": [str(tmp_path / "rules.md")]}))
    arguments = [
        "run",
        "task.json",
        "--address",
        remote_options["address"],
        "--model",
        "scripted",
        "--base-url",
        server.url,
    ]
    try:
        with subprocess.Popen(
            ["swarm-ray", *arguments], cwd=workspace, env=remote_options["environ"], stdin=subprocess.DEVNULL
        ) as cli:
            while not (request_received.is_set() or cli.poll() is not None):
                await asyncio.sleep(0.1)
            cli.kill()
        with pytest.raises(SwarmError, match="is detached on a remote cluster"):
            await make_swarm().open().apply(partial=True)
        run = await make_swarm(environ=remote_options["environ"]).reopen()
        with pytest.raises(SwarmError, match='There is no recipient "fronted"'):
            await run.send("fronted", "Hello?")
        await run.send("t", "Mind the gap.")
    finally:
        mail_sent.set()
    result = await run.wait()

    assert result.status == "succeeded"
    assert (workspace / "out.txt").read_text() == "made there"
    assert [event.kind for event in result.events].count("claimed") == 1

    first, second = server.requests

    assert first.headers["Authorization"] == f"Bearer {CANARY_API_KEY}"
    assert "Rule seven." in first.text
    assert "Mind the gap." in second.last
    assert "Mind the gap." in str(run.read_transcript("task/1/t"))

    assert_api_key_not_leaked(warm_host[1])

    assert not [*warm_host[0].directory.glob(".cache/swarm-ray/homes/*/root/**/.env")]


async def test_rule_edits_reach_later_remote_tasks(
    make_swarm, start_model_server, remote_options, workspace, warm_host
):
    request_received = threading.Event()
    rules_replicated = threading.Event()

    async def respond_to_request(_):
        request_received.set()
        await asyncio.to_thread(rules_replicated.wait)
        return "Done."

    (rules := workspace / "rules.md").write_text("Use tabs.")
    (workspace / "AGENTS.md").write_text("Be brief.")
    tasks = [{"name": "a", "description": "Wait."}, {"name": "b", "description": "Go.", "blocked_by": ["a"]}]
    run = await make_swarm(server := start_model_server(respond_to_request), **remote_options).start(
        {"tasks": tasks, "rules": [str(rules)]}
    )
    try:
        await wait_until(lambda: request_received.is_set() or not run.is_live)
        [replica] = warm_host[0].directory.glob(f".cache/swarm-ray/homes/*/root{workspace}")
        (workspace / "AGENTS.md").unlink()
        await wait_until(lambda: not (replica / "AGENTS.md").exists())
        rules.write_text("Use spaces.")
        await wait_until(lambda: (replica / "rules.md").read_text() == "Use spaces.")
    finally:
        rules_replicated.set()

    assert (await run.wait()).status == "succeeded"

    prompts = {request.task: request.text for request in server.requests}
    rules_by_task = [
        [rule for rule in ("Use tabs.", "Be brief.", "Use spaces.") if rule in prompts[name]] for name in "ab"
    ]

    assert rules_by_task == [["Use tabs.", "Be brief."], ["Use spaces."]]


async def test_resume_after_lost_job_repeats_no_completed_task(
    make_swarm, start_model_server, remote_options, warm_host, workspace
):
    request_received = threading.Event()
    job_stopped = threading.Event()

    async def respond_to_request(_):
        request_received.set()
        await asyncio.to_thread(job_stopped.wait)
        return "Done."

    tasks = [{"name": "a", "command": "echo 1 > a"}, {"name": "b", "description": "Wait.", "blocked_by": ["a"]}]
    run = await make_swarm(start_model_server(respond_to_request), **remote_options).start(tasks)
    job_client = RayJobClient(remote_options["address"], remote_options["environ"])
    try:
        while not request_received.is_set() and run.is_live:
            await asyncio.sleep(0.1)
        [job] = [job for job in list_ray_resources(warm_host[1], "jobs") if run.id in (job["submission_id"] or "")]
        await job_client.stop_job(job["submission_id"])
        assert (await run.wait()).status == "paused"
    finally:
        job_stopped.set()
        await job_client.close()
    result = await make_swarm(address="local").aresume()

    assert result.status == "succeeded"
    assert [event.task for event in result.events if event.kind == "claimed"] == ["a", "b", "b"]
    assert (workspace / "a").read_text() == "1\n"


def test_missing_token_is_reported(make_swarm, remote_options, tmp_path):
    environ = remote_options["environ"] | {"RAY_AUTH_TOKEN_PATH": str(tmp_path / "none")}
    with pytest.raises(SwarmError, match="requires a token"):
        make_swarm(address=remote_options["address"], environ=environ).run([{"name": "t"}])


@pytest.mark.parametrize("address_template", ["http://127.0.0.1:{}", "127.0.0.1:{}"])
def test_unreachable_cluster_is_reported_before_run_is_stored(make_swarm, address_template):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(SwarmError, match="cannot be reached"):
            make_swarm(address=address_template.format(unused.getsockname()[1])).run([{"name": "t"}])

    assert make_swarm().runs() == []


def test_relay_reports_version_mismatch(environ):
    command = ["python", "-m", "swarm_ray.api.remote", "0.0.0", "job", "home", "key"]
    process = subprocess.run(command, env=environ, capture_output=True, text=True, check=False)

    assert "this machine 0.0.0. Install the same" in process.stderr
