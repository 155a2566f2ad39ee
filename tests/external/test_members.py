"""End-to-end runs with the two minimal agents in `agents/` as members."""

import asyncio
import sys
from pathlib import Path

import psutil
import pytest

from swarm_ray.agent.external.catalog import load_catalog
from swarm_ray.config import load_settings
from swarm_ray.sandbox import SandboxUnavailableError, select_backend
from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import Prompt, Reply, ToolResult
from swarm_ray.utils.errors import SwarmError
from tests.scripted import ErrorResponse, ScriptedReply, make_tool_call

AGENTS_DIRECTORY = Path(__file__).with_name("agents")
API_KEY = "sk-the-real-key-0123456789"


def make_command_agent(*arguments, **overrides):
    return {
        "command": [sys.executable, "-S", str(AGENTS_DIRECTORY / "command_agent.py"), *arguments],
        "reads": str(AGENTS_DIRECTORY),
    } | overrides


ACP_AGENT = {
    "command": [sys.executable, str(AGENTS_DIRECTORY / "acp_agent.py")],
    "protocol": "acp",
    "reads": str(AGENTS_DIRECTORY),
}


def make_members(**agents):
    return {name: {"agent": agent} for name, agent in agents.items()}


def make_task(name, **overrides):
    constraints = {"writable_files": [name], "verification_commands": [f"test -s {name}"]}
    return {"name": name, "description": f"Write {name}.", "assignee": name} | constraints | overrides


def respond_with_write_call(request):
    return make_tool_call("sh", command=f"echo done > {request.task}") if request.turn == 0 else "Wrote it."


def read_last_transcript(run, name):
    return run.read_transcript(run.state.graph.tasks[name].claims[-1].conversation_id)


def get_task_errors(result):
    return {task.name: task.error for task in result.tasks}


def test_external_agents_are_verified_billed_and_limited_to_write_scope(make_swarm, start_model_server, workspace):
    def respond_to_request(request):
        if request.attempt == 1 and request.turn == 0:
            return make_tool_call("sh", command=f"echo done > {request.task}; echo x > kept.txt")
        if request.turn == 0:
            return make_tool_call("sh", command="git restore kept.txt")
        return respond_with_write_call(request)

    server = start_model_server(respond_to_request)
    (workspace / "kept.txt").write_text("mine")
    swarm = make_swarm(server, members=make_members(acp=ACP_AGENT, cli=make_command_agent()))
    result = swarm.run([make_task("acp"), make_task("cli")])

    assert [(task.status, task.verified, task.attempts) for task in result.tasks] == [("completed", True, 2)] * 2
    assert sorted(result.delivered) == ["acp", "cli"]
    assert (workspace / "kept.txt").read_text() == "mine"
    assert all("Your work was not accepted" in request.text for request in server.requests if request.attempt == 2)
    assert result.usage.by_member == {
        name: sum(request.billed for request in server.requests if request.task == name) for name in ("acp", "cli")
    }
    assert {(request.model, request.max_output, request.run, request.role) for request in server.requests} == {
        ("scripted", 8192, result.run_id, "executor")
    }
    prompt, *_, tool_call_reply, tool_result, final_reply = read_last_transcript(swarm.open(), "acp")
    assert "# Task: acp" in prompt.text
    assert tool_call_reply.calls[0].arguments == {"command": "git restore kept.txt"}
    assert isinstance(tool_result, ToolResult)
    assert final_reply == Reply("Wrote it.")


def test_prompt_is_passed_verbatim_by_argument_file_and_stdin(make_swarm, start_model_server, workspace):
    text = "Say \"$(touch ran)\" and `touch ran`; {token} 'é'."
    agents = make_members(
        argument=make_command_agent("{brief}"),
        file=make_command_agent("--file", "{brief_file}"),
        input=make_command_agent(),
    )
    server = start_model_server(respond_with_write_call)
    result = make_swarm(server, members=agents).run(
        [make_task(name, description=text, writable_files=None) for name in agents]
    )

    assert sorted(result.delivered) == ["argument", "file", "input"]
    assert all(text in request.text for request in server.requests)


def test_agent_cannot_read_api_key_or_home_and_leaves_no_process_or_state(
    make_swarm, start_model_server, environ, tmp_path, workspace
):
    (home := tmp_path / "home").mkdir()
    (home / "private_file").write_text("private content")
    probe_command = (
        f"env; cat {home}/private_file; echo done > external; mkdir .external; touch .external/x ~/x; "
        "setsid sleep 86399 >&- 2>&- &"
    )
    server = start_model_server(
        lambda request: make_tool_call("sh", command=probe_command) if request.turn == 0 else "Done."
    )
    agent_environ = environ | {"OPENAI_API_KEY": API_KEY, "HOME": str(home)}
    result = make_swarm(
        server, environ=agent_environ, members=make_members(external=make_command_agent(leaves=[".ext*"]))
    ).run([make_task("external", writable_files=None)])

    assert result.delivered == ["external"]
    assert {request.headers["Authorization"] for request in server.requests} == {f"Bearer {API_KEY}"}
    command_output = server.requests[-1].last
    assert "OPENAI_API_KEY=sk-swarm-" in command_output
    assert API_KEY not in command_output
    assert "private content" not in command_output
    assert not [
        process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", "86399"]
    ]


@pytest.mark.parametrize("backend", ["auto", "landlock", "none"])
def test_agent_uses_setup_output_in_every_sandbox(make_swarm, start_model_server, backend):
    try:
        select_backend(backend)
    except SandboxUnavailableError as error:
        pytest.skip(str(error))
    command = "cat ~/installed ~/.config/own > external && touch ~/new"
    server = start_model_server(lambda request: make_tool_call("sh", command=command) if request.turn == 0 else "Done.")
    agent = make_command_agent(files={".config/own": "{model}"})
    plan = {
        "setup_commands": ["printf for- > ~/installed"],
        "tasks": [make_task("external", verification_commands=["grep -qx for-scripted external"], max_attempts=1)],
    }
    result = make_swarm(server, sandbox=backend, members=make_members(external=agent)).run(plan)

    assert result.status == "succeeded"
    assert server.requests[-1].last == ""


def test_budget_pauses_agent_and_resume_keeps_files_and_attempt(make_swarm, start_model_server):
    def respond_to_request(request):
        if "You have worked on this before" in request.text:
            return "It was there already."
        return ScriptedReply(calls=[make_tool_call("sh", command="echo done > external")], output_tokens=10**6)

    server = start_model_server(respond_to_request)
    paused_result = make_swarm(server, members=make_members(external=make_command_agent()), budget_tokens=6000).run(
        [make_task("external")]
    )
    assert paused_result.status == "paused"
    assert paused_result.cause == "budget"
    assert paused_result.usage.total_tokens == server.billed_tokens <= 6000

    result = make_swarm(budget_tokens=50_000).resume()
    assert result.status == "succeeded"
    assert result.tasks[0].attempts == 1
    assert result.usage.total_tokens == server.billed_tokens


def test_provider_retries_consume_neither_timeout_nor_attempt(make_swarm, start_model_server):
    error_responses = [ErrorResponse(429, headers={"Retry-After": "9"}), ErrorResponse(500)]
    server = start_model_server(
        lambda request: error_responses.pop(0) if error_responses else respond_with_write_call(request)
    )
    result = make_swarm(server, members=make_members(external=make_command_agent())).run(
        [make_task("external", timeout_seconds=7.5)]
    )

    assert result.status == "succeeded"
    assert result.tasks[0].attempts == 1
    assert result.usage.total_tokens == server.billed_tokens


def test_agent_failure_fails_attempt_with_reason(make_swarm, start_model_server):
    def respond_as_executor(request):
        return {
            "refuses": "I will not.",
            "hides": ErrorResponse(400, {"error": {"message": "flagged by moderation"}}),
            "loops": make_tool_call("sh", command="true"),
        }[request.task]

    agents = make_members(
        hangs={"command": "sleep 600"},
        exits={"command": ["sh", "-c", "echo no licence >&2; exit 3"]},
        dies={"command": ["sh", "-c", "echo bad option >&2"], "protocol": "acp"},
        forks={"command": ["sh", "-c", "for n in 1 2 3 4 5 6; do sleep 600 & done; wait"]},
        refuses=ACP_AGENT,
        hides=ACP_AGENT,
        loops=make_command_agent(),
    )
    task_overrides = {"hangs": {"timeout_seconds": 0.1}, "forks": {"resources": {"processes": 3}}}
    tasks = [
        make_task(name, max_attempts=1, verification_commands=[], **task_overrides.get(name, {})) for name in agents
    ]
    server = start_model_server(
        lambda request: respond_as_executor(request) if request.role == "executor" else "No idea."
    )
    result = make_swarm(server, members=agents, max_turns=3).run(tasks)

    assert {task.status for task in result.tasks} == {"failed"}
    expected_errors = {
        "hangs": "timeout_seconds",
        "exits": "exited with 3:\nno licence",
        "dies": "bad option",
        "forks": "quota of 3 processes",
        "refuses": "refusal",
        "hides": "flagged by moderation",
        "loops": "after 3 model calls",
    }
    for name, reason in expected_errors.items():
        assert reason in get_task_errors(result)[name]


@pytest.mark.parametrize("agent", [ACP_AGENT, make_command_agent()], ids=["acp", "cli"])
async def test_mail_during_turn_starts_another_turn(make_swarm, start_model_server, agent):
    loop = asyncio.get_running_loop()
    run_future = loop.create_future()

    async def send_mail():
        await (await run_future).send("external", "Use blue.")

    async def respond_to_request(request):
        if "Use blue." in request.last:
            return make_tool_call("sh", command="echo blue > external")
        if request.turn == 0:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(send_mail(), loop))
        return "Done."

    run = await make_swarm(start_model_server(respond_to_request), members=make_members(external=agent)).start(
        [make_task("external")]
    )
    run_future.set_result(run)
    result = await run.wait()

    assert result.status == "succeeded"
    assert result.tasks[0].attempts == 1
    assert Prompt("Message from user: Use blue.") in read_last_transcript(run, "external")


def test_unmetered_agent_needs_no_model_gets_only_declared_access_and_emits_warning(make_swarm, environ, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "login.json").write_text('{"token": "subscription-0123456789"}\n')
    (home / "private_file").write_text("private content")
    script = 'cat ~/login.json; ls ~; test "$ACCOUNT" = seven && test -z "$OPENAI_BASE_URL" && echo done > external'
    agent = {"command": ["sh", "-c", script], "metered": False, "home": ["~/login.json"], "pass_env": "ACCOUNT"}
    swarm = make_swarm(environ=environ | {"HOME": str(home), "ACCOUNT": "seven"}, members=make_members(external=agent))
    result = swarm.run([make_task("external")])

    assert result.status == "succeeded"
    assert result.usage.calls == 0
    assert any("external is not metered" in event.text for event in result.events if isinstance(event, ev.Noticed))
    output_lines = read_last_transcript(swarm.open(), "external")[-1].text.splitlines()
    assert output_lines == ['{"token": "[secret]"}', "brief.md", "login.json"]


@pytest.mark.parametrize(
    ("agent", "settings", "expected_error"),
    [
        ({"command": "no-such-agent --go"}, {}, "the program `no-such-agent` was not found"),
        ("opencod", {}, 'Did you mean "opencode"'),
        ("gemini-cli", {}, "metered: false"),
        ({"name": "claude-code", "command": "true"}, {"model": "openai:gpt-5.4"}, "supports the messages format"),
        ({"command": "true"}, {"model": None, "base_url": None}, "No model is set"),
        ({"command": "true", "home": [".netrc"]}, {}, "only with `metered: false`"),
        ({"command": "true", "metered": False, "home": ["../x"]}, {}, "inside the home directory"),
        ({"command": "sh -c {brief}"}, {}, "no shell reads it"),
        ({"command": "sh -c 'agent {brief}'"}, {}, "no shell reads it"),
        ({}, {}, "the `name` of a known agent"),
    ],
)
def test_invalid_agent_settings_are_rejected_before_run_starts(
    make_swarm, environ, workspace, agent, settings, expected_error
):
    model_settings = settings or {"model": "scripted", "base_url": "http://127.0.0.1:9/v1"}
    with pytest.raises(SwarmError, match=expected_error):
        make_swarm(
            environ=environ | {"OPENAI_API_KEY": API_KEY} if model_settings["model"] else environ,
            members=make_members(external=agent),
            **model_settings,
        ).run([make_task("external")])

    assert not (workspace / ".swarm").exists()


def test_workspace_agent_settings_require_trust(make_swarm, workspace):
    (workspace / "swarm.yaml").write_text("members: {external: {agent: {command: 'true', metered: false}}}")
    with pytest.raises(SwarmError, match=r"members\.external\.agent"):
        make_swarm().run([make_task("external")])


def test_example_team_and_catalog_are_valid(workspace):
    config = Path(__file__).parents[2] / "configs" / "team-external.yaml"
    members = load_settings({}, workspace, {"XDG_CONFIG_HOME": str(workspace)}, config_path=config).members

    assert {member.agent.name for member in members.values()} <= set(load_catalog())
