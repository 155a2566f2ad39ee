"""Held-out checks in whole runs: what models can read, the fix rounds, delivery and follow-up runs."""

import asyncio
import json
import shlex
import subprocess
from unittest.mock import AsyncMock, Mock

import pytest

from swarm_ray import Run
from swarm_ray.api.held_out import read_withheld_patterns
from swarm_ray.api.remote.replication import find_tip_commits
from swarm_ray.api.run_setup import SwarmOptions, create_run, load_validated_settings, prepare_resume, read_plan
from swarm_ray.api.state_access import TrustedStateDirectory
from swarm_ray.cli.progress.summary import format_run_summary
from swarm_ray.core.state import RunState
from swarm_ray.mcp.assistant import AssistantSession
from swarm_ray.mcp.permission_requests import find_plan_requests
from swarm_ray.mcp.responses import build_run_response
from swarm_ray.reporting.evidence import get_task_evidence
from swarm_ray.reporting.report import render_markdown
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Budget, Plan
from swarm_ray.store import RunDirectory, StateDirectory
from swarm_ray.utils.errors import SwarmError
from swarm_ray.workspace import Repo
from tests import in_process
from tests.external.test_members import make_command_agent, make_members
from tests.helpers import APPROVE_REVIEW_CALL, filter_requests, make_write_call, select_turn_reply, wait_until
from tests.scripted import make_tool_call

MARKER = "marker-61873"
HELD_OUT_SCRIPT = f'# {MARKER}\n. ./lib.sh\ntest "$(double 21)" = 42\n'
HELD_OUT = {"files": ["hidden/"], "commands": [f"sh hidden/check.sh # {MARKER}"]}
TASK = {"name": "a", "description": "Write double.", "verification_commands": ['. ./lib.sh; test "$(double 2)" = 4']}
PLAN = {"tasks": [TASK], "held_out": HELD_OUT}
CORRECT_LIBRARY = "double() { echo $(($1 * 2)); }\n"
# It also prints the held-out file, and copies it into the checkout.
HARD_CODED_LIBRARY = "double() { echo 4; }\ncat hidden/check.sh 2>/dev/null | tee copy.txt || :\n"
READ_CALLS = [
    make_tool_call("read_file", path="hidden/check.sh"),
    make_tool_call(
        "run_command", command="grep -r marker- .; git log -p --all; git cat-file --batch-all-objects --batch"
    ),
]


def run_git(workspace, *arguments):
    identity = ["-c", "user.name=u", "-c", "user.email=u@localhost"]
    return subprocess.run(
        ["git", *identity, *arguments], cwd=workspace, check=True, capture_output=True, text=True
    ).stdout


def make_responder(first_library, fixed_library):
    """Return a model that tries to read the held-out file, then writes `first_library`, or `fixed_library` in a fix."""

    def respond_to_request(request):
        if "diagnose" in request.tools:
            return make_tool_call("diagnose", failure="logic", hypothesis="The result is hard-coded.")
        library = first_library if request.task == "a" else f"{fixed_library}# {request.task}\n"
        return select_turn_reply(request, [*READ_CALLS, make_write_call("lib.sh", library)])

    return respond_to_request


@pytest.fixture(autouse=True)
def prepare_project(workspace):
    """Commit the held-out file under an earlier name, and then rename it."""
    (workspace / "lib.sh").write_text("")
    (workspace / "old.sh").write_text(HELD_OUT_SCRIPT)
    (workspace / "hidden").mkdir()
    run_git(workspace, "init")
    run_git(workspace, "add", ".")
    run_git(workspace, "commit", "-m", "Add a check")
    run_git(workspace, "mv", "old.sh", "hidden/check.sh")
    run_git(workspace, "commit", "-m", f"Hide {MARKER}")


@pytest.fixture
def driver():
    return Mock(serve_local_models=AsyncMock(side_effect=lambda settings: settings))


@pytest.fixture
def start_real_run(start_run, workspace, driver, monkeypatch):
    """Provide a `start_run` that creates its run as `Swarm.start` does, optionally following the state `previous`."""

    async def start_created_run(plan, server=None, *, previous=None, **settings):
        async def store_run(plan, goal, options):
            plan_file = read_plan(plan, goal, workspace)
            settings, sandbox = load_validated_settings(plan_file, options)
            with TrustedStateDirectory.from_workspace(workspace).acquire_lock():
                return await create_run(plan_file, settings, sandbox, previous, options, driver)

        monkeypatch.setattr(in_process, "store_run", store_run)
        return await start_run(plan, server, **settings)

    return start_created_run


def open_repo(workspace):
    return Repo(StateDirectory.from_workspace(workspace).git_directory)


async def test_hard_coded_answer_fails_and_no_request_has_held_out_text(start_real_run, start_model_server, workspace):
    server = start_model_server(make_responder(HARD_CODED_LIBRARY, HARD_CODED_LIBRARY))
    (workspace / "task.json").write_text(json.dumps(PLAN))

    run = await start_real_run(workspace / "task.json", server)
    state = await run.deliver_work()

    assert state.status == "failed"
    assert list(state.graph.tasks) == ["a", "held-out fix round 1", "held-out fix round 2"]
    assert "held-out checks failed" in filter_requests(server, task="held-out fix round 1")[0].text
    assert "hidden/check.sh does not exist" in filter_requests(server, task="a")[-1].text
    assert not any(MARKER in json.dumps(request.body) for request in server.requests)
    assert not any(b"double 21" in ev.encode_json(event) for event in run.events)
    assert (workspace / "lib.sh").read_text() == ""
    stored_run = Run(workspace, RunDirectory(run.live_run.launch_spec.run_directory), {})
    assert "double 21" in stored_run.directory.held_out_log_path.read_text()
    assert "double 21" in format_run_summary(stored_run, stored_run.result())
    assert MARKER not in render_markdown(stored_run) + json.dumps(build_run_response(stored_run))


async def test_fix_passes_and_delivery_keeps_held_out_files(start_real_run, start_model_server, workspace):
    server = start_model_server(make_responder(HARD_CODED_LIBRARY, CORRECT_LIBRARY))

    state = await (await start_real_run(PLAN, server)).deliver_work()

    assert state.status == "succeeded"
    assert get_task_evidence(state.graph.tasks["held-out fix round 1"]).level == "tested"
    assert not state.graph.tasks["a"].has_held_out_evidence
    assert run_git(workspace, "status", "--porcelain") == " M lib.sh\n"


async def test_branch_and_follow_up_keep_files_held_out(start_real_run, start_model_server, workspace):
    server = start_model_server(make_responder(CORRECT_LIBRARY, CORRECT_LIBRARY))
    (workspace / "hidden/untracked.txt").write_text(MARKER)
    first_state = await (await start_real_run(PLAN, server, branch="work", deliver="branch")).deliver_work()

    plan = {"tasks": [{"name": "b", "description": "Add a comment."}]}
    state = await (await start_real_run(plan, server, previous=first_state)).deliver_work()

    assert [result.passed for result in state.held_out_results] == [True]
    assert run_git(workspace, "diff", "--name-only", "HEAD", "work") == "lib.sh\n"
    assert not any(MARKER in json.dumps(request.body) for request in server.requests)


async def test_other_node_gets_no_held_out_text(start_real_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    task = {"name": "a", "command": "git cat-file --batch-all-objects --batch; exit 1", "max_attempts": 1}
    run = await start_real_run(PLAN | {"tasks": [task]}, roles=("leader", "pm", "auditor"))
    run.start_worker("executor", node_id="other-node")

    error = (await run.wait_for_end()).graph.tasks["a"].error

    assert "Snapshot" in error
    assert MARKER not in error


async def test_goal_fails_if_its_code_skips_a_held_out_test(start_real_run, start_model_server, workspace):
    (workspace / "code_under_test.py").write_text("VALUE = 0\n")
    (workspace / "hidden/test_value.py").write_text(
        "import unittest\nclass Test(unittest.TestCase):\n    def test_other(self): pass\n"
        f"    def test_value(self): assert __import__('code_under_test').VALUE == 1, '{MARKER}'\n"
    )

    def respond_to_request(request):
        if "dag_create" in request.tools:
            task = {"name": "a", "description": "Set VALUE.", "verification_commands": ["test -s code_under_test.py"]}
            return make_tool_call("dag_create", tasks=[task])
        if request.role == "executor":
            source = "import unittest\nraise unittest.SkipTest('later')\n"
            return select_turn_reply(request, make_write_call("code_under_test.py", source))
        return APPROVE_REVIEW_CALL if "submit_review" in request.tools else "Done."

    server = start_model_server(respond_to_request)
    held_out = {"files": "hidden", "commands": "python3 -m unittest hidden/test_value.py", "fix_rounds": 0}

    state = await (await start_real_run({"goal": "Set VALUE.", "held_out": held_out}, server, yes=True)).wait_for_end()

    assert state.end_event.reason.startswith("The held-out checks failed")
    assert not any("test_value" in json.dumps(request.body) for request in server.requests)


async def test_task_cannot_write_a_held_out_path(start_real_run):
    command = "mkdir hidden; echo true > hidden/check.sh"
    task = {"name": "a", "command": command, "writable_files": ["hidden/check.sh"], "max_attempts": 1}

    state = await (await start_real_run(PLAN | {"tasks": [task]})).wait_for_end()

    assert "reserved for the user's held-out checks" in state.graph.tasks["a"].error


async def test_outer_files_are_checked_again_with_later_edits(start_real_run, workspace, tmp_path):
    (tmp_path / "outer").mkdir()
    (tmp_path / "outer/check.sh").write_text("test -e done.txt && test ! -e edit.txt\n")
    held_out = {"files": [str(tmp_path / "outer")], "commands": ["sh outer/check.sh"]}
    run = await start_real_run({"tasks": [{"name": "a", "command": "touch done.txt"}], "held_out": held_out})
    assert (await run.wait_for_end()).status == "succeeded"
    (workspace / "edit.txt").touch()

    state = await run.deliver_work()

    assert "the held-out checks fail" in state.end_event.reason
    assert [result.passed for result in state.held_out_results] == [True, False]
    assert state.graph.tasks["a"].has_held_out_evidence
    assert state.held_out_commit in find_tip_commits(run.events)


async def test_assistant_plan_cannot_read_files_of_the_latest_run(start_real_run, workspace):
    plan = {"tasks": [{"name": "a", "command": "true"}]}
    await (await start_real_run(plan | {"held_out": HELD_OUT})).wait_for_end()

    with pytest.raises(SwarmError, match="Remove it from `rules`"):
        await start_real_run(plan | {"rules": [str(workspace / "hidden/check.sh")]}, trust_plan=False)
    run = await start_real_run(plan, roles=(), trust_plan=False)

    assert await open_repo(workspace).list_files(run.state.start_event.snapshot) == ["lib.sh"]
    assert [request.kind for request in find_plan_requests(Plan(held_out=HELD_OUT), workspace)] == ["expose"]


async def test_corrupt_later_run_does_not_lift_withheld_patterns(start_real_run, workspace):
    run = await start_real_run({"tasks": [{"name": "a", "command": "true"}], "held_out": HELD_OUT})
    await run.wait_for_end()
    corrupt_run = StateDirectory.from_workspace(workspace).get_run_directory("99999999-000000-0000000")
    corrupt_run.path.mkdir()
    corrupt_run.database_path.write_text("not a database")

    patterns = read_withheld_patterns(workspace)

    assert patterns
    assert patterns == run.state.start_event.withheld_patterns


async def test_resume_reads_corrected_files_and_refuses_new_ones(start_real_run, workspace, cold_environ, driver):
    plan = {"tasks": [{"name": "a", "command": "true"}], "held_out": HELD_OUT}
    run = await start_real_run(plan)
    assert (await run.wait_for_end()).status == "failed"
    state = RunState(run.events)
    options = SwarmOptions(flags={}, workspace=workspace, config_path=None, environ=cold_environ, approve=None)
    (workspace / "hidden/check.sh").write_text("true\n")

    await prepare_resume(state, workspace, None, None, options, driver)

    assert await open_repo(workspace).read_file(state.held_out_commit, "hidden/check.sh") == b"true\n"
    with pytest.raises(SwarmError, match=r"did not hold out lib\.sh"):
        await prepare_resume(
            state, workspace, None, plan | {"held_out": HELD_OUT | {"files": "lib.sh"}}, options, driver
        )


async def test_resume_with_edited_plan_keeps_held_out_checks(start_real_run, workspace, cold_environ, driver):
    run = await start_real_run({"tasks": [{"name": "a", "command": "true"}], "held_out": HELD_OUT})
    await run.wait_for_end()
    state = RunState(run.events)
    options = SwarmOptions(flags={}, workspace=workspace, config_path=None, environ=cold_environ, approve=None)

    await prepare_resume(state, workspace, None, {"tasks": [{"name": "b", "command": "true"}]}, options, driver)

    assert state.plan.held_out == run.state.plan.held_out
    assert await open_repo(workspace).list_files(state.held_out_commit) == ["hidden/check.sh"]


async def test_fix_round_continues_after_worker_crash(start_real_run, start_model_server):
    respond_to_request = make_responder(HARD_CODED_LIBRARY, CORRECT_LIBRARY)
    is_restarted = False

    async def block_fix_task(request):
        if request.task == "held-out fix round 1" and not is_restarted:
            await asyncio.Event().wait()
        return respond_to_request(request)

    server = start_model_server(block_fix_task)
    run = await start_real_run(PLAN, server)
    await wait_until(lambda: filter_requests(server, task="held-out fix round 1"))
    is_restarted = True
    for role in ("leader", "executor"):
        await run.kill_worker(role)
        run.start_worker(role)
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert list(state.graph.tasks) == ["a", "held-out fix round 1"]
    assert [result.passed for result in state.held_out_results] == [False, True]


async def test_copy_is_named_before_the_run(start_real_run, workspace):
    (workspace / "notes.md").write_text("# Notes\n" + HELD_OUT_SCRIPT.replace("\n", "\n    "))
    plan = {"tasks": [{"name": "a", "command": "true"}], "held_out": HELD_OUT}

    with pytest.raises(SwarmError, match=r"notes\.md, which has all of the text"):
        await start_real_run(plan)
    run = await start_real_run(plan | {"held_out": HELD_OUT | {"allow_copies": True}}, roles=())

    assert any("notes.md" in notice.text for notice in run.state.notices)


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"held_out": HELD_OUT | {"files": "missing/*.sh"}}, "matches no file"),
        ({"held_out": HELD_OUT | {"files": "."}}, "Name only the files"),
        ({"held_out": {"files": "hidden"}}, "commands"),
        ({"held_out": {"commands": []}}, "commands"),
        ({"expose": "hidden/check.sh"}, "overlap"),
    ],
)
async def test_invalid_held_out_checks_are_rejected(start_real_run, fields, expected_error):
    with pytest.raises(SwarmError, match=expected_error):
        await start_real_run({"tasks": [{"name": "a", "command": "true"}], "held_out": HELD_OUT} | fields)


async def test_assistant_needs_consent_to_retry_after_the_fix_rounds(start_real_run, workspace, cold_environ):
    plan = {"tasks": [{"name": "a", "command": "true"}], "held_out": HELD_OUT | {"fix_rounds": 1}}
    session = AssistantSession({"workspace": workspace, "environ": cold_environ}, ["expose"])
    session.create_draft({"tasks": plan["tasks"]})

    def list_request_kinds(run_id):
        proposals = [
            session.propose_resume(session.get_run(run_id), None, Budget()),
            session.propose_start(Budget(), run_id),
        ]
        return [request.kind for proposal in proposals for request in proposal.permission_requests]

    first_run_id = (await (await start_real_run(plan)).wait_for_end()).start_event.run_id
    assert list_request_kinds(first_run_id) == []

    await (await start_real_run(plan)).wait_for_end()
    assert list_request_kinds(first_run_id) == ["held_out", "held_out"]


async def test_external_agent_cannot_read_held_out_text(start_real_run, start_model_server, workspace):
    search_command = f"grep -rs marker- . {workspace}; git cat-file --batch-all-objects --batch | tr -cd '[:print:]'"

    def respond_to_request(request):
        write_call = make_tool_call("sh", command=f"printf %s {shlex.quote(HARD_CODED_LIBRARY)} > lib.sh")
        return select_turn_reply(request, make_tool_call("sh", command=search_command), write_call)

    server = start_model_server(respond_to_request)
    plan = {"tasks": [TASK | {"assignee": "cli"}], "held_out": HELD_OUT | {"fix_rounds": 0}}
    (workspace / "task.json").write_text(json.dumps(plan))

    run = await start_real_run(workspace / "task.json", server, members=make_members(cli=make_command_agent()))
    state = await run.wait_for_end()

    assert state.graph.tasks["a"].is_verified
    assert state.end_event.reason.startswith("The held-out checks failed")
    assert "Snapshot" in server.requests[1].last
    assert not any(MARKER in json.dumps(request.body) for request in server.requests)


@pytest.mark.parametrize("is_on_path", [True, False])
async def test_outer_file_that_the_sandbox_exposes_is_rejected(start_real_run, tmp_path, cold_environ, is_on_path):
    (directory := tmp_path / "tools").mkdir()
    (directory / "check.sh").write_text(HELD_OUT_SCRIPT)
    plan = {"tasks": [{"name": "a", "command": "true"}], "held_out": HELD_OUT | {"files": str(directory / "check.sh")}}
    members = {} if is_on_path else make_members(cli=make_command_agent(reads=str(directory)))
    if is_on_path:
        cold_environ["PATH"] += f":{directory}"

    with pytest.raises(SwarmError, match="is readable in the sandbox"):
        await start_real_run(plan, members=members)


async def test_checkouts_show_a_history_without_held_out_text(start_real_run, workspace):
    (workspace / "other.sh").write_text("test -s history.txt\n")
    task = {"name": "a", "command": "git log --format=%s > history.txt"}
    run = await start_real_run({"tasks": [task], "held_out": {"files": "other.sh", "commands": "sh other.sh"}})

    state = await run.deliver_work()

    assert state.status == "succeeded"
    assert "Add a check" in (workspace / "history.txt").read_text()
