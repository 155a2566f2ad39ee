"""Images and web pages in whole runs."""

import json
from base64 import b64encode

import pytest

from swarm_ray import Swarm
from swarm_ray.api.held_out import reject_withheld_inputs, store_held_out_files
from swarm_ray.api.run_setup import read_plan
from swarm_ray.mcp.assistant import AssistantSession
from swarm_ray.models.images import load_image
from swarm_ray.schema.settings import Settings
from swarm_ray.utils.errors import SwarmError
from tests.agent.test_web_client import serve_html, start_web_server
from tests.external.test_members import ACP_AGENT, make_task, respond_with_write_call
from tests.helpers import make_model_task, make_write_call, wait_until
from tests.models.test_images import make_image_bytes
from tests.pipeline.test_held_out import driver, start_real_run
from tests.scripted import make_tool_call

__all__ = ["driver", "start_real_run", "start_web_server"]


@pytest.fixture
def image_path(tmp_path):
    path = tmp_path / "mockup.png"
    path.write_bytes(make_image_bytes(color="blue"))
    return path


def make_script(*calls):
    """Return a script that makes one of `calls` in each turn, and then writes the task's file."""

    def respond_to_request(request):
        return [*calls, make_write_call(f"{request.task}.txt"), "Done."][min(request.turn, len(calls) + 1)]

    return respond_to_request


def get_base64(path):
    return b64encode(load_image(path).data).decode()


async def test_executor_sees_stored_plan_image_and_image_it_reads(start_run, start_model_server, workspace, image_path):
    (workspace / "logo.png").write_bytes(make_image_bytes())
    (workspace / "broken.png").write_text("text")
    (workspace / "link.png").symlink_to(image_path)
    plan_image, logo = get_base64(image_path), get_base64(workspace / "logo.png")
    calls = [make_tool_call("read_file", path=path) for path in ("logo.png", "broken.png", "link.png")]
    server = start_model_server(make_script(*calls))

    run = await start_run({"tasks": [make_model_task("a")], "images": [str(image_path)]}, server)
    image_path.unlink()
    state = await run.wait_for_end()

    bodies = [json.dumps(request.body) for request in server.requests]
    assert state.status == "succeeded"
    assert {body.count(plan_image) for body in bodies} == {1}
    assert [body.count(logo) for body in bodies[:3]] == [0, 1, 1]
    assert "logo.png is an image of 8x4 pixels" in server.requests[1].last
    assert "broken.png is not a valid PNG" in server.requests[2].last
    assert "Error: link.png" in server.requests[3].last


@pytest.mark.parametrize("has_own_image", [False, True])
async def test_follow_up_inherits_stored_images_unless_it_has_its_own(
    start_real_run, start_model_server, image_path, has_own_image
):
    first_image = get_base64(image_path)
    first_run = await start_real_run({"tasks": [{"name": "a", "command": "true"}], "images": [str(image_path)]})
    previous = await first_run.wait_for_end()
    image_path.write_bytes(make_image_bytes(color="green"))
    server = start_model_server(make_script())
    plan = {"goal": "Change it.", "images": [str(image_path)] if has_own_image else []}

    await start_real_run(plan, server, previous=previous)
    await wait_until(lambda: server.requests)

    body = json.dumps(server.requests[0].body)
    assert (first_image in body) is not has_own_image
    assert (get_base64(image_path) in body) is has_own_image


def test_images_are_relative_to_task_file_or_working_directory(tmp_path, workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    (tmp_path / "task.json").write_text(json.dumps({"goal": "Build it.", "images": "a.png"}))

    plan = read_plan(tmp_path / "task.json", None, workspace, "b.png").plan

    assert plan.images == (str(tmp_path / "a.png"), str(workspace / "b.png"))


def test_missing_image_is_reported_before_run_is_created(workspace, cold_environ):
    swarm = Swarm(workspace=workspace, environ=cold_environ)

    with pytest.raises(SwarmError, match=r"missing\.png is not an existing file"):
        swarm.run(goal="Build it.", images=[workspace / "missing.png"])

    assert swarm.runs() == []


def test_assistant_needs_permission_for_image_outside_workspace(workspace, cold_environ, image_path):
    (workspace / "logo.png").write_bytes(make_image_bytes())
    session = AssistantSession({"workspace": workspace, "environ": cold_environ})

    session.create_draft({"tasks": [{"name": "a", "command": "true"}], "images": ["logo.png", str(image_path)]})

    [request] = session.list_draft_permission_requests()
    assert str(image_path) in request.description


async def test_held_out_file_cannot_be_plan_image(workspace):
    path = workspace / "golden.png"
    path.write_bytes(make_image_bytes())
    plan_file = read_plan({"goal": "g", "held_out": {"files": [path.name], "commands": "true"}}, None, workspace, path)

    with pytest.raises(SwarmError, match="is held out"):
        await store_held_out_files(plan_file.plan, workspace, plan_file.path, Settings(), {})
    with pytest.raises(SwarmError, match="is held out"):
        reject_withheld_inputs(plan_file.plan, workspace, ["*.png"])


async def test_fetch_url_is_offered_only_under_network_grant(start_run, start_model_server, start_web_server):
    site = await start_web_server(serve_html)
    server = start_model_server(make_script(make_tool_call("fetch_url", url=str(site.make_url("/")))))
    tasks = [make_model_task("online", network=True, host_ports=[site.port]), make_model_task("offline")]

    await (await start_run(tasks, server)).wait_for_end()

    requests = {request.task: request for request in server.requests if request.turn == 1}
    assert "# Guide" in requests["online"].last
    assert "fetch_url" not in requests["offline"].tools
    assert "You have no tool fetch_url" in requests["offline"].last
    assert site.paths == ["/"]


async def test_acp_agent_gets_images_unless_its_protocol_version_differs(start_run, start_model_server, image_path):
    server = start_model_server(respond_with_write_call)
    members = {"current": {"agent": ACP_AGENT}, "future": {"agent": ACP_AGENT | {"env": {"ACP_VERSION": "9"}}}}
    plan = {"tasks": [make_task(name, max_attempts=1) for name in members], "images": [str(image_path)]}

    state = await (await start_run(plan, server, members=members)).wait_for_end()

    assert "future" not in {request.task for request in server.requests}
    assert "[image/png]" in next(request for request in server.requests if request.task == "current").text
    assert "ACP version 9" in state.graph.tasks["future"].latest_result.error
