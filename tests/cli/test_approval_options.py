"""The options `--no-yes` and `--allow`."""

import json

from tests.helpers import select_turn_reply
from tests.scripted import make_tool_call


def test_resume_with_no_yes_asks_and_answer_costs_no_model_call(run_cli, start_model_server, workspace):
    (workspace / "test_a.py").write_text("assert False\n")
    task = {"name": "a", "description": "Fix it.", "verification_commands": "python3 test_a.py", "max_attempts": 1}
    (workspace / "task.json").write_text(json.dumps([task]))
    edit_call = make_tool_call("run_command", command="echo 'assert True' > test_a.py")
    server = start_model_server(
        lambda request: select_turn_reply(request, edit_call, "Outdated.") if request.role == "executor" else "No idea."
    )

    assert run_cli("run", "task.json", "--yes", "--model", "scripted", "--base-url", server.url).returncode == 1
    paused = run_cli("resume", "--no-yes")
    assert "+assert True" in paused.stdout + paused.stderr
    request_count = len(server.requests)

    assert run_cli("resume", "--answer", "yes").returncode == 0
    assert len(server.requests) == request_count
    assert (workspace / "test_a.py").read_text() == "assert True\n"


def test_unknown_permission_kind_is_rejected(run_cli):
    result = run_cli("run", "--goal", "Fix it.", "--allow", "everything")

    assert result.returncode == 2
    assert '"everything" is not one of' in result.stderr
