"""Tests of `swarm-ray mcp` with the official client over stdio."""

import asyncio
import json
import sys
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest
from mcp import Client, StdioServerParameters
from mcp.types import ElicitResult

from tests.scripted import ScriptedReply, make_tool_call

PLAN = [
    {"name": "写 api", "description": "Write api.py.", "verification_commands": ["test -f api.py"]},
    {"name": "docs", "command": "cat api.py > docs.txt", "blocked_by": ["写 api"]},
]
SLOW_TASK = {"name": "slow", "description": "Take your time."}


@pytest.fixture
def connect_client(workspace, environ):
    @asynccontextmanager
    async def open_client(server=None, *arguments, **options):
        model_options = ["--model", "scripted", "--base-url", server.url] if server else []
        command = str(Path(sys.executable).with_name("swarm-ray"))
        stdio = StdioServerParameters(
            command=command, args=["mcp", *model_options, *arguments], env=environ, cwd=workspace
        )
        async with Client(stdio, **options) as client:
            yield client

    return open_client


async def call_tool(client, tool, progress=None, **arguments):
    result = await client.call_tool(tool, arguments, progress_callback=progress)
    assert not result.is_error, result.content[0].text
    return result.structured_content or result.content[0].text


async def call_tool_expecting_error(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error, result
    return result.content[0].text


def respond_with_api_file(request):
    return make_tool_call("write_file", path="api.py", content="x = 1\n") if request.turn == 0 else "Done."


class BlockingScript:
    """A model script that sets `request_received`, then delays its reply until `release` is set."""

    def __init__(self):
        self.request_received = threading.Event()
        self.release = threading.Event()

    async def __call__(self, request):
        self.request_received.set()
        await asyncio.to_thread(self.release.wait, 60)
        return "Done."


async def test_client_creates_executes_and_inspects_plan(connect_client, start_model_server, workspace):
    server = start_model_server(respond_with_api_file)
    reports = []

    async def record_progress(*report):
        reports.append(report)

    async with connect_client(server) as client:
        names = "dag_create task_create dag_execute task_list task_status report deliver send_message cancel"
        assert [tool.name for tool in (await client.list_tools()).tools] == names.split()
        assert "no run yet" in await call_tool_expecting_error(client, "dag_execute")
        error_text = await call_tool_expecting_error(
            client, "dag_create", tasks=[{"name": "a", "blocked_by": ["b"]}, {"name": "c", "cmd": ""}]
        )
        assert 'blocked by "b"' in error_text
        assert 'unknown key "cmd"' in error_text
        assert "does not take sandbox" in await call_tool_expecting_error(
            client, "dag_create", tasks=PLAN, sandbox="none"
        )

        assert (await call_tool(client, "dag_create", tasks=PLAN[:1]))["status"] == "draft"
        assert (await call_tool(client, "task_create", task=PLAN[1]))["tasks"] == 2
        assert (await call_tool(client, "task_status", name="docs"))["command"] == PLAN[1]["command"]
        assert not server.requests
        assert not (workspace / ".swarm").exists()

        outcome = await call_tool(client, "dag_execute", record_progress)
        assert outcome["status"] == "succeeded"
        assert outcome["counts"] == {"completed": 2}
        assert outcome["tokens"] == server.billed_tokens
        assert outcome["delivered"] == ["api.py", "docs.txt"]
        task_page = await call_tool(client, "task_list", limit=1)
        assert task_page["total"] == 2
        assert [(task["name"], task["verified"]) for task in task_page["tasks"]] == [("写 api", True)]
        assert "api.py" in (await call_tool(client, "task_status", name="写 api"))["story"]
        assert 'Did you mean "docs"' in await call_tool_expecting_error(client, "task_status", name="doc")
        assert "写 api" in await call_tool(client, "report")
        assert "not live" in await call_tool_expecting_error(client, "cancel")
    steps = [step for step, _, _ in reports]
    assert len(steps) > 1
    assert steps == sorted(set(steps))
    assert reports[-1][:2] == (3, 3)
    assert (workspace / "docs.txt").read_text() == "x = 1\n"


async def test_live_run_accepts_tasks_messages_cancel_and_resume(connect_client, start_model_server, workspace):
    (workspace / "test_old.py").write_text("assert False\n")
    server = start_model_server(blocking_script := BlockingScript())
    async with connect_client(server) as client:
        await call_tool(client, "dag_create", tasks=[SLOW_TASK])
        assert (await call_tool(client, "dag_execute", wait_seconds=0))["status"] == "running"
        await call_tool(client, "task_create", task={"name": "late", "command": "touch late", "blocked_by": ["slow"]})
        assert 'blocked by "no"' in await call_tool_expecting_error(
            client, "task_create", task={"name": "x", "blocked_by": ["no"]}
        )
        assert "--allow network" in await call_tool_expecting_error(
            client, "task_create", task={"name": "x", "network": True}
        )
        for key in ("writable_files", "also_writable"):
            unprotecting_task = {"name": "x", "command": "rm test_old.py", key: ["test_old.py"]}
            assert "protected files: test_old.py" in await call_tool_expecting_error(
                client, "task_create", task=unprotecting_task
            )
        assert "There is no recipient" in await call_tool_expecting_error(
            client, "send_message", to="slw", text="Hello"
        )
        await call_tool(client, "send_message", to="slow", text="Use tabs.")
        assert (await call_tool(client, "cancel"))["status"] == "cancelled"
        blocking_script.release.set()
        assert (await call_tool(client, "dag_execute"))["status"] == "cancelled"
        assert (await call_tool(client, "dag_execute", resume=True))["counts"] == {"completed": 2}
    assert (workspace / "late").exists()
    assert "Use tabs." in server.requests[-1].text


async def test_tool_arguments_grant_no_permissions(connect_client, workspace):
    (workspace.parent / "private.md").write_text("Private.")
    (workspace / "link.md").symlink_to("../private.md")
    (workspace / "style.md").write_text("Be brief.")
    task = {"name": "a", "command": "true"}
    grants = {"network": True, "host_ports": [5432], "pass_env": ["HOME"], "expose": [".env"]}
    async with connect_client(None, "--budget-tokens", "1000", "--allow", "env") as client:
        for extra, option in [
            ({"setup_commands": ["true"]}, "setup_commands"),
            ({"network": True}, "network"),
            *(({"rules": [rule]}, "rules") for rule in ("../private.md", "link.md", ".env", "http://127.0.0.1/a.md")),
            *(({"tasks": [task | {kind: value}]}, kind) for kind, value in grants.items()),
        ]:
            assert (await call_tool(client, "dag_create", **{"tasks": [task]} | extra))["needs_the_user"]
            assert f"--allow {option}" in await call_tool_expecting_error(client, "dag_execute")
        await call_tool(client, "dag_create", tasks=[task | {"env": {"A": "1"}}], rules=["style.md"])
        assert "in place of 1,000" in await call_tool_expecting_error(client, "dag_execute", budget_tokens=1001)
        assert not (workspace / ".swarm").exists()
        assert (await call_tool(client, "dag_execute", budget_tokens=1000))["status"] == "succeeded"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_budget_increase_requires_user_consent(connect_client, start_model_server, mode):
    prompts = []
    replies = [ElicitResult(action="accept", content={"allow": allow}) for allow in (True, False)]
    replies.append(ElicitResult(action="decline"))

    async def answer_elicitation(_, request):
        prompts.append(request.message)
        return replies.pop()

    async with connect_client(
        start_model_server(respond_with_api_file),
        "--budget-tokens",
        "50",
        elicitation_callback=answer_elicitation,
        mode=mode,
    ) as client:
        await call_tool(client, "dag_create", tasks=PLAN)
        assert "budget_tokens" in (await call_tool(client, "dag_execute"))["next"]
        assert "decline" in await call_tool_expecting_error(client, "dag_execute", budget_tokens=90_000)
        assert "did not allow" in await call_tool_expecting_error(client, "dag_execute", budget_tokens=90_000)
        assert (await call_tool(client, "dag_execute", budget_tokens=90_000))["status"] == "succeeded"
    assert prompts == ["The assistant asks to:\n- spend up to 90,000 tokens on this run, in place of 50"] * 3


async def test_assistant_can_answer_leader_question_but_not_access_request(connect_client, start_model_server):
    def respond_to_request(request):
        if request.role == "leader":
            return make_tool_call("ask_user", question="Tabs or spaces?") if request.turn == 0 else "Thanks."
        if request.task == "ask":
            return make_tool_call("send_message", to="leader", text="How to indent?") if request.turn == 0 else "Done."
        return make_tool_call("report_blocked", reason="I need a package.", network=True)

    async with connect_client(start_model_server(respond_to_request)) as client:
        await call_tool(client, "dag_create", tasks=[{"name": "ask", "description": "Ask."}])
        assert (await call_tool(client, "dag_execute"))["question"] == "Tabs or spaces?"
        assert (await call_tool(client, "dag_execute", answer="Tabs"))["status"] == "succeeded"
        await call_tool(client, "dag_create", tasks=[{"name": "fetch", "description": "Fetch."}])
        assert "network" in (await call_tool(client, "dag_execute"))["question"]
        assert "answer it themselves" in await call_tool_expecting_error(client, "dag_execute", answer="yes")


async def test_rejected_plan_does_not_fall_back_to_earlier_run_or_draft(connect_client):
    valid_tasks = [{"name": "a", "command": "true"}]
    async with connect_client() as client:
        await call_tool(client, "dag_create", tasks=valid_tasks)
        outcome = await call_tool(client, "dag_execute")
        assert await call_tool(client, "dag_execute") == outcome
        await call_tool_expecting_error(client, "dag_create", tasks=[{"name": "a", "blocked_by": ["b"]}])
        assert "no draft" in await call_tool_expecting_error(client, "dag_execute")
        await call_tool(client, "dag_create", tasks=valid_tasks)
        await call_tool_expecting_error(client, "dag_create", tasks=[])
        assert "no draft" in await call_tool_expecting_error(client, "dag_execute")
    async with connect_client() as client:
        assert "no draft" in await call_tool_expecting_error(client, "dag_execute")
        assert await call_tool(client, "dag_execute", run_id=outcome["run_id"]) == outcome


async def test_resumed_run_keeps_its_settings(connect_client, start_model_server, make_swarm):
    server = start_model_server(respond_with_api_file)
    assert (await make_swarm(server, budget_tokens=50, slots=2).arun(PLAN)).status == "paused"
    async with connect_client(None, "--model", "other", "--slots", "5", "--budget-tokens", "90000") as client:
        assert (await call_tool(client, "dag_execute", resume=True))["status"] == "paused"
        assert (await call_tool(client, "dag_execute", budget_tokens=80_000))["status"] == "succeeded"
    settings = make_swarm().open().state.settings
    assert settings.model == "scripted"
    assert settings.slots == 2
    assert settings.budget.tokens == 80_000


async def test_raising_run_usd_limit_requires_user_consent(connect_client, make_swarm):
    await make_swarm(budget_usd=5).arun([{"name": "a", "command": "false", "max_attempts": 1}])
    async with connect_client() as client:
        assert "in place of 5" in await call_tool_expecting_error(client, "dag_execute", resume=True, budget_usd=1000)


async def test_imported_plan_changes_named_test_and_reports_omitted_items(
    connect_client, start_model_server, make_swarm, workspace
):
    def respond_to_request(request):
        writes = [make_tool_call("write_file", path=path, content="x = 2\n") for path in ("test_old.py", "new.py")]
        return (
            ScriptedReply(calls=writes) if (request.turn, request.task) == (0, "T001 Extend test_old.py") else "Done."
        )

    (workspace / "test_old.py").write_text("x = 1\n")
    (workspace / "tasks.md").write_text("- [ ] T001 Extend test_old.py\n- [ ] T002 Look\n- [ ] Some day")
    assert (await make_swarm(start_model_server(respond_to_request)).arun(workspace / "tasks.md")).status == "succeeded"
    async with connect_client() as client:
        outcome = await call_tool(client, "dag_execute", run_id=make_swarm().open().id)
    assert outcome["delivered"] == ["new.py", "test_old.py"]
    assert outcome["left_out"] == ['Left out, because they have no id of the form T001: "Some day".']


async def test_client_disconnect_pauses_run_and_stops_server(connect_client, start_model_server, make_swarm):
    server = start_model_server(blocking_script := BlockingScript())
    async with connect_client(server) as client:
        await call_tool(client, "dag_create", tasks=[SLOW_TASK])
        await call_tool(client, "dag_execute", wait_seconds=0)
        await asyncio.to_thread(blocking_script.request_received.wait, 60)
        [process] = [child for child in psutil.Process().children() if "mcp" in child.cmdline()]
    blocking_script.release.set()
    assert not process.is_running()
    async for _ in (run := make_swarm().open()).stream():
        pass
    assert run.result().status == "paused"
    assert (await make_swarm().aresume()).status == "succeeded"


async def test_controlling_succeeded_run_suggests_new_plan(connect_client):
    task = {"name": "a", "command": "true"}
    async with connect_client() as client:
        await call_tool(client, "dag_create", tasks=[task])
        assert (await call_tool(client, "dag_execute"))["status"] == "succeeded"
        for tool, arguments in (("cancel", {}), ("task_create", {"task": task | {"name": "b"}})):
            error_text = await call_tool_expecting_error(client, tool, **arguments)
            assert "call dag_create" in error_text
            assert "resume" not in error_text


async def test_server_with_several_workspaces_runs_plan_as_group(connect_client, workspace):
    for name in ("first", "second"):
        (workspace / name).mkdir()

    async with connect_client(None, "-w", "first", "-w", "second", "--budget-tokens", "1000") as client:
        await call_tool(client, "dag_create", tasks=[{"name": "t", "command": "touch out"}])
        assert "in place of 1,000" in await call_tool_expecting_error(client, "dag_execute", budget_tokens=1001)
        outcome = await call_tool(client, "dag_execute")
        task = await call_tool(client, "task_status", name="t", run_id=outcome["runs"][1]["run_id"])
        report = await call_tool(client, "report")

    assert outcome["counts"] == {"succeeded": 2}
    assert task["status"] == "completed"
    assert "| second | succeeded |" in report
    assert (workspace / "second/out").exists()


async def test_held_out_checks_are_hidden_and_retried_only_with_consent(connect_client, run_cli, workspace):
    (workspace / "hidden.sh").write_text("echo marker-61873; test -e answer.txt\n")
    held_out = {"files": ["hidden.sh"], "commands": ["sh hidden.sh"], "fix_rounds": 0}
    tasks = [{"name": "a", "command": "cat hidden.sh > copy.txt || true"}]
    (workspace / "task.json").write_text(json.dumps({"tasks": tasks, "held_out": held_out}))
    cli_result = await asyncio.to_thread(run_cli, "run", "task.json")
    assert cli_result.returncode == 1
    assert "marker-61873" in cli_result.stdout + cli_result.stderr

    async with connect_client(None, "--allow", "expose") as client:
        run_id = (await call_tool(client, "task_list"))["run_id"]
        assert "try the held-out checks" in await call_tool_expecting_error(client, "dag_execute", resume=True)
        await call_tool(client, "dag_create", tasks=tasks)
        assert "try the held-out checks" in await call_tool_expecting_error(client, "dag_execute", follows=run_id)
        assert "marker-61873" not in await call_tool(client, "report")

        await call_tool(
            client, "dag_create", tasks=[*tasks, {"name": "b", "command": "touch answer.txt"}], held_out=held_out
        )
        response = await call_tool(client, "dag_execute")

    assert response["status"] == "succeeded"
    assert "1 tested" in response["evidence"]
    assert (workspace / "copy.txt").read_text() == ""
