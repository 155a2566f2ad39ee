"""An external agent leaks no credential, and loses no one's work."""

import subprocess

import pytest

from tests.external.test_members import make_command_agent, make_members
from tests.helpers import select_turn_reply
from tests.in_process import start_run
from tests.scripted import make_tool_call

__all__ = ["start_run"]

KEY = "sk-k3Jd92mXq8Lp04Zr7Tb1"
SCRIPT = f"key={KEY}\necho old\n"


@pytest.fixture
def run_agent(start_run, start_model_server):
    """Provide a function that runs one attempt, in which the model calls `select_command(request)` and finishes."""

    async def run_to_delivery(select_command):
        server = start_model_server(
            lambda request: select_turn_reply(request, make_tool_call("sh", command=select_command(request)))
        )
        task = {"name": "a", "description": "Edit.", "assignee": "cli", "max_attempts": 1}
        run = await start_run([task], server, members=make_members(cli=make_command_agent()), yes=True)
        return await run.deliver_work(), server

    return run_to_delivery


@pytest.mark.parametrize(
    ("first_line", "expected_script"),
    [("key=[secret]", SCRIPT.replace("old", "new")), ("other=[secret]", SCRIPT)],
)
async def test_key_is_masked_in_requests_and_kept_in_file(
    run_agent, workspace, cold_environ, first_line, expected_script
):
    cold_environ["OPENAI_API_KEY"] = KEY
    (workspace / "run.sh").write_text(SCRIPT)

    _, server = await run_agent(lambda _: f"cat run.sh; printf '{first_line}\\necho new\\n' > run.sh")

    assert "key=[secret]\necho old" in server.requests[1].last
    assert not any(KEY[5:15] in request.text for request in server.requests)
    assert (workspace / "run.sh").read_text() == expected_script


@pytest.mark.parametrize(
    ("command", "warning", "repair_command"),
    [
        ("git checkout HEAD -- notes", "now match HEAD", "git restore --source=task-base -- notes"),
        ("git stash", "still have a git stash", "git stash pop"),
    ],
)
async def test_agent_is_warned_before_its_revert_merges(run_agent, workspace, command, warning, repair_command):
    commit_command = "git init -q; echo old > notes; git add .; git -c user.name=a -c user.email=a@b commit -qm old"
    subprocess.run(["sh", "-c", f"{commit_command}; echo edited > notes"], cwd=workspace, check=True)

    state, _ = await run_agent(lambda request: repair_command if warning in request.text else f"{command}; touch new")

    assert state.deliveries[0].paths == ("new",)
    assert (workspace / "notes").read_text() == "edited\n"


async def test_login_of_unmetered_agent_is_not_committed(start_run, cold_environ, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "login.json").write_text('{"token": "Zx81Kq0PzLm3Vb7Nc2Rt"}')
    cold_environ["HOME"] = str(home)
    agent = {"command": ["sh", "-c", "cp ~/login.json backup.txt"], "metered": False, "home": ["login.json"]}
    task = {"name": "a", "description": "Work.", "assignee": "external", "max_attempts": 1}

    state = await (await start_run([task], members={"external": {"agent": agent}})).wait_for_end()

    assert "backup.txt holds" in state.graph.tasks["a"].latest_result.error
    assert not state.accepted_commit
