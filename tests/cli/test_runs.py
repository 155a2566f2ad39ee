import json
import os
import pty
import re
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress

import psutil
import pytest

from tests.actors.helpers import filter_running_processes, wait_until
from tests.scripted import ErrorResponse, make_tool_call

GOAL_TASK = {"name": "greet", "description": "Write hi.txt", "verification_commands": ["test -f hi.txt"]}


def get_model_options(server):
    return "--model", "scripted", "--base-url", server.url


def run_git(directory, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout


def respond_by_role(request):
    if request.role == "leader" and "dag_create" in request.tools:
        return make_tool_call("dag_create", tasks=[GOAL_TASK], acceptance=["It greets"], assumptions=["In English"])
    if request.role == "auditor":
        return make_tool_call(
            "submit_review", passed=True, score=90, criteria=[{"criterion": "It greets", "met": True}]
        )
    if request.role == "executor" and request.turn == 0:
        return make_tool_call("write_file", path="hi.txt", content="hi\n")
    return "Done."


def read_until_text(descriptor, text):
    output = b""
    while text.encode() not in output:
        chunk = os.read(descriptor, 65536)
        assert chunk, output
        output += chunk
    return output.decode(errors="replace")


def test_false_success_claim_fails_run_and_delivers_nothing(run_cli, start_model_server, write_plan, workspace):
    def respond_to_request(request):
        if request.role == "executor" and request.turn == 0:
            return make_tool_call("write_file", path="add.py", content="def add(a, b):\n    return 0\n")
        return "All tests pass.\x1b]0;title\x07"

    check = "python -c 'from add import add; assert add(1, 2) == 3'"
    add_task = {"name": "add", "description": "Write add.py", "verification_commands": [check], "max_attempts": 1}
    server = start_model_server(respond_to_request)
    process = run_cli(
        "run",
        write_plan(add_task, {"name": "use", "description": "Use it", "blocked_by": ["add"]}),
        *get_model_options(server),
        "--json",
    )

    result = json.loads(process.stdout)
    assert process.returncode == 1
    assert result["status"] == "failed"
    assert [(task["status"], task["verified"]) for task in result["tasks"]] == [("failed", False), ("skipped", False)]
    assert "use" not in {request.task for request in server.requests}
    assert {path.name for path in workspace.iterdir()} == {".swarm", "task.json"}
    assert "Nothing was delivered." in process.stderr
    log_output = run_cli("logs", "--task", "add").stdout + run_cli("logs", "--transcript").stdout
    assert "AssertionError" in log_output
    assert r"All tests pass.\x1b]0;title\x07" in log_output
    assert "\x1b" not in log_output


def test_checks_import_attempt_through_editable_install_without_changing_git(run_cli, write_plan, workspace):
    (package := workspace / "src" / "pkg").mkdir(parents=True)
    (package / "__init__.py").write_text("VALUE = 1\n")
    (notes := workspace / "notes.txt").write_text("committed\n")
    run_git(workspace, "init", "-q")
    run_git(workspace, "add", ".")
    run_git(workspace, "commit", "-qm", "First")
    run_git(workspace, "remote", "add", "origin", str(workspace.parent / "origin.git"))
    notes.write_text("stashed\n")
    run_git(workspace, "stash")
    notes.write_text("staged\n")
    run_git(workspace, "add", "notes.txt")
    notes.write_text("unstaged\n")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", workspace / ".venv"], check=True)
    site = sysconfig.get_path("purelib", "venv", {"base": workspace / ".venv"})
    (workspace / site / "__editable__.pkg.pth").write_text(f"{package.parent}\n")
    checks = [".venv/bin/python -c 'import pkg; assert pkg.VALUE == 2'", "grep -qx unstaged notes.txt"]
    task_file = write_plan(
        {"name": "bump", "command": "echo 'VALUE = 2' > src/pkg/__init__.py", "verification_commands": checks}
    )

    def read_git_files():
        return {path: path.read_bytes() for path in (workspace / ".git").rglob("*") if path.is_file()}

    before = read_git_files()
    process = run_cli("run", task_file)

    assert process.returncode == 0, process.stdout + process.stderr
    assert (package / "__init__.py").read_text() == "VALUE = 2\n"
    assert notes.read_text() == "unstaged\n"
    assert read_git_files() == before


def test_piped_diff_applies_exactly_and_clean_keeps_undelivered_work(run_cli, write_plan, spawn_cli, workspace):
    task = {"name": "[red]odd", "command": r"printf 'caf\351\033[0m\r\n' > a.txt; printf '\0\1' > b.bin"}
    assert run_cli("run", write_plan(task), "--deliver", "none").returncode == 0
    assert json.loads(run_cli("clean", "--keep", 0, "--json").stdout)["removed"] == []

    patch, _ = spawn_cli("diff", text=False).communicate()
    subprocess.run(["git", "apply"], input=patch, cwd=workspace, check=True)
    assert [(workspace / name).read_bytes() for name in ("a.txt", "b.bin")] == [b"caf\xe9\x1b[0m\r\n", b"\0\1"]

    assert "[red]odd  completed, unverified" in run_cli("status").stdout
    assert run_cli("apply").returncode == run_cli("undo").returncode == 0
    assert not (workspace / "a.txt").exists()
    with open("/dev/full", "w") as full:  # noqa: PTH123
        report_process = spawn_cli("report", stdout=full)
        assert report_process.communicate()[1] == "No space left on device.\n"
        assert report_process.returncode == 2
    assert len(json.loads(run_cli("clean", "--keep", 0, "--undelivered", "--json").stdout)["removed"]) == 1
    assert json.loads(run_cli("runs", "--json").stdout) == {"runs": []}


def test_question_without_terminal_pauses_until_resume_with_answer(run_cli, start_model_server, workspace):
    paused = run_cli("run", "--goal", "Greet", *get_model_options(start_model_server(respond_by_role)))
    assert paused.returncode == 3
    assert 'Answer "yes" to start' in paused.stdout
    assert "swarm-ray resume --answer" in paused.stdout

    assert run_cli("resume", "--answer", "yes").returncode == 0
    assert (workspace / "hi.txt").read_text() == "hi\n"
    report = json.loads(run_cli("report", "--json").stdout)
    assert report["verdict"] == "success"
    assert report["assumptions"] == ["In English"]
    assert report["files"] == ["hi.txt"]
    assert [(item["command"], item["passed"]) for item in report["acceptance"]["measured"]] == [
        ("test -f hi.txt", True)
    ]
    assert [(item["criterion"], item["met"]) for item in report["acceptance"]["judged"]] == [("It greets", True)]


def test_plan_writes_valid_task_file_without_overwriting(run_cli, start_model_server, workspace):
    server = start_model_server(respond_by_role)
    arguments = ("plan", "--goal", "Greet", *get_model_options(server))
    assert run_cli(*arguments).returncode == 0
    assert [task["name"] for task in json.loads(run_cli("validate", "task.json", "--json").stdout)["tasks"]] == [
        "greet"
    ]
    assert not (workspace / "hi.txt").exists()
    second_process = run_cli(*arguments)
    assert second_process.returncode == 2
    assert "--force" in second_process.stderr
    assert run_cli("run", "task.json", *arguments[3:]).returncode == 0
    criteria = json.loads(run_cli("report", "--json").stdout)["acceptance"]["judged"]
    assert [(item["criterion"], item["met"]) for item in criteria] == [("It greets", True)]
    assert any("Acceptance criterion: It greets" in request.text for request in server.requests)


def test_resume_writes_task_file_of_paused_plan(run_cli, start_model_server, workspace):
    server = start_model_server(lambda _: ErrorResponse(401))
    assert run_cli("plan", "--goal", "Greet", "-o", "mine.json", *get_model_options(server)).returncode == 3
    server.script = respond_by_role
    assert "Wrote mine.json" in run_cli("resume").stdout
    assert json.loads((workspace / "mine.json").read_text())["tasks"][0]["name"] == "greet"


def test_stored_answer_is_used_by_resume_and_follow_up_gets_context(run_cli, start_model_server):
    server = start_model_server(respond_by_role)
    first = json.loads(run_cli("run", "--goal", "Greet the neighbours", *get_model_options(server), "--json").stdout)
    assert run_cli("answer", "yes").returncode == run_cli("resume").returncode == 0
    server.requests.clear()
    assert run_cli("run", "--from", first["run_id"], "--goal", "Once more", *get_model_options(server)).returncode == 3
    assert any(
        "Greet the neighbours" in item.text and "work is in the workspace" in item.text for item in server.requests
    )


def test_partial_merge_skips_plan_checks_and_resume_accepts_another_plan(run_cli, write_plan, workspace):
    (notes := workspace / "notes").write_text("1\n2\n3\n")
    passing_task = {"name": "good", "command": "echo theirs >> notes", "verification_commands": "grep theirs notes"}
    task_file = write_plan(
        passing_task, {"name": "bad", "command": "false", "max_attempts": 1}, verification_commands="test -f last"
    )
    assert run_cli("run", task_file).returncode == 1
    notes.write_text("mine\n1\n2\n3\n")
    assert run_cli("apply", "--merge").returncode == run_cli("apply", "--partial").returncode == 2
    assert "Delivered 1 file: notes." in run_cli("apply", "--partial", "--merge").stdout
    (workspace / "other.json").write_text((workspace / task_file).read_text().replace("false", "touch last"))
    assert "Delivered 1 file: last." in run_cli("resume", "--plan", "other.json").stdout
    assert notes.read_text() == "mine\n1\n2\n3\ntheirs\n"


def test_terminal_prompts_for_budget_and_answer(spawn_cli, start_model_server, environ, workspace):
    master_fd, slave_fd = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
    arguments = (
        "run",
        "--goal",
        "Greet",
        "--budget-tokens",
        "100",
        *get_model_options(start_model_server(respond_by_role)),
    )
    process = spawn_cli(*arguments, env=environ | {"TERM": "xterm"}, **streams)
    os.close(slave_fd)
    try:
        read_until_text(master_fd, "A new total")
        os.write(master_fd, b"500,000\n")
        read_until_text(master_fd, "say what to change.\r\n>")
        os.write(master_fd, b"yes\n")
        assert "Delivered 1 file: hi.txt." in read_until_text(master_fd, "reverts the delivery")
        assert process.wait() == 0
    finally:
        os.close(master_fd)


def test_budget_prompt_follows_run_that_is_resumed_elsewhere(spawn_cli, start_model_server, write_plan, make_swarm):
    master_fd, slave_fd = pty.openpty()
    options = get_model_options(start_model_server(respond_by_role))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
    process = spawn_cli("run", write_plan(GOAL_TASK), "--budget-tokens", "100", *options, **streams)
    os.close(slave_fd)
    try:
        read_until_text(master_fd, "A new total")

        assert make_swarm(budget_tokens=500_000).resume().status == "succeeded"

        assert "Delivered 1 file: hi.txt." in read_until_text(master_fd, "reverts the delivery")
        assert process.wait() == 0
    finally:
        os.close(master_fd)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP])
def test_signal_pauses_run_and_terminates_commands(run_cli, write_plan, spawn_cli, warm_host, signal_number):
    process = spawn_cli("run", write_plan({"name": "slow", "command": "sleep 613"}), "--json")
    cluster = psutil.Process(warm_host[1].pid)

    def find_sleep_processes():
        with suppress(psutil.Error):
            return [child for child in cluster.children(recursive=True) if child.cmdline() == ["sleep", "613"]]

    commands = wait_until(find_sleep_processes)
    process.send_signal(signal_number)
    result = json.loads(process.communicate()[0])

    assert process.returncode == 130
    assert result["status"] == "paused"
    assert result["cause"] == "interrupt"
    assert not filter_running_processes(commands)
    write_plan({"name": "slow", "command": "true"})
    assert run_cli("resume").returncode == 0


def test_signal_during_cluster_startup_leaves_no_process(run_cli, write_plan, spawn_cli, cold_environ):
    process = spawn_cli("run", write_plan({"name": "quick", "command": "true"}), env=cold_environ)
    read_until_text(process.stderr.fileno(), "Sandbox")
    driver = psutil.Process(process.pid)
    child_processes = wait_until(lambda: len(children := driver.children(recursive=True)) > 1 and children)
    process.terminate()
    process.communicate()

    assert process.returncode == 130
    assert not filter_running_processes(child_processes)
    assert run_cli("resume").returncode == 0


def test_commands_default_to_live_run_over_newer_run(run_cli, write_plan, spawn_cli):
    old_result = json.loads(
        run_cli("run", write_plan({"name": "slow", "command": "false", "max_attempts": 1}), "--json").stdout
    )
    run_cli("run", write_plan({"name": "newer"}))
    write_plan({"name": "slow", "command": "sleep 614"})
    process = spawn_cli("resume", old_result["run_id"])
    read_until_text(process.stderr.fileno(), 'took "slow"')
    log_process = spawn_cli("logs", "--follow")
    read_until_text(log_process.stdout.fileno(), 'took "slow"')
    assert "There is no recipient" in run_cli("send", "slw", "Hello").stderr
    assert "has no model" in run_cli("send", "slow", "Hello").stderr
    assert run_cli("send", "*", "Hello").returncode == run_cli("cancel").returncode == 0
    assert "was cancelled" in process.communicate()[0]
    assert "user wrote to everyone: Hello" in log_process.communicate()[0]


LOOP_TASK = {
    "name": "fit",
    "task_type": "loop",
    "command": "echo acc=0.95 > score",
    "verification_commands": "cat score*",
    "exit_condition": "acc > 0.9",
    "recheck": True,
}


def test_gate_rechecks_loop_condition_and_identifies_breaking_merge(run_cli, write_plan, workspace):
    regression_task = {"name": "spoil", "blocked_by": "fit", "command": "echo acc=0.1 > score"}
    last = {"name": "last", "blocked_by": "spoil", "command": "touch last", "verification_commands": "cat score*"}
    process = run_cli("run", write_plan(LOOP_TASK, regression_task, last, verification_commands="cat score*"))
    assert process.returncode == 1
    assert (workspace / "score").exists() is False
    assert 'since "spoil" was merged' in process.stdout
    assert "acc > 0.9 is not met: acc is 0.1" in process.stdout


def test_gate_uses_edited_loop_condition(run_cli, write_plan):
    failing_task = {"name": "bad", "command": "false", "max_attempts": 1}
    assert run_cli("run", write_plan(LOOP_TASK, failing_task)).returncode == 1
    write_plan(LOOP_TASK | {"exit_condition": "acc > 0.99"})
    resumed = run_cli("resume")
    assert resumed.returncode == 1
    assert "acc > 0.99 is not met: acc is 0.95" in resumed.stdout


def test_apply_merge_enforces_rechecked_loop_condition(run_cli, write_plan, workspace):
    assert run_cli("run", write_plan(LOOP_TASK), "--deliver", "none").returncode == 0
    (workspace / "score2").write_text("acc=0.1\n")
    assert "acc is 0.1" in run_cli("apply", "--merge").stderr
    assert not (workspace / "score").exists()
    (workspace / "score2").write_text("acc=0.99\n")
    assert "Delivered 1 file: score." in run_cli("apply", "--merge").stdout


def test_resume_reports_ignored_plan_edit_after_commit_is_accepted(run_cli, write_plan, workspace):
    first = {"name": "a", "command": "touch a"}
    assert run_cli("run", write_plan(first), "--deliver", "none").returncode == run_cli("resume").returncode == 0
    write_plan(first, {"name": "b", "command": "touch b"})
    for options, expected_code in (((), 2), (("--deliver", "apply"), 0), ((), 2)):
        resumed = run_cli("resume", *options)
        assert resumed.returncode == expected_code
        assert ("succeeded" in resumed.stdout) == (expected_code == 0)
        assert "was not read" in resumed.stderr
        assert f"swarm-ray run {workspace / 'task.json'}" in resumed.stderr
    assert [(workspace / name).exists() for name in "ab"] == [True, False]


@pytest.mark.parametrize("budget", [{"tokens": 100}, {"usd": 0.000001}], ids=["tokens", "usd"])
def test_suggested_budget_completes_run(run_cli, write_plan, start_model_server, budget):
    task_file = write_plan(GOAL_TASK, budget=budget, models={"scripted": {"price": {"input": 1, "output": 2}}})
    paused = run_cli("run", task_file, *get_model_options(start_model_server(respond_by_role)))
    suggested = re.search(r"swarm-ray (resume(?: --budget-\w+ \S+)+)", paused.stdout)[1]
    assert paused.returncode == 3
    assert run_cli(*suggested.split()).returncode == 0


def test_conflicting_edit_rejects_apply_and_pauses_resume(run_cli, write_plan, workspace):
    assert run_cli("run", write_plan({"name": "a", "command": "echo theirs > a"}), "--deliver", "none").returncode == 0
    (workspace / "a").write_text("mine")
    for command, expected_code, expected_status in (
        (["apply"], 2, "succeeded"),
        (["resume", "--deliver", "apply"], 3, "paused"),
    ):
        assert run_cli(*command).returncode == expected_code
        assert json.loads(run_cli("status", "--json").stdout)["status"] == expected_status
    assert (workspace / "a").read_text() == "mine"


def test_logs_redact_current_and_replaced_env_values(run_cli, write_plan):
    task = {"name": "a", "command": "false", "max_attempts": 1, "env": {"PIN": "hush-task"}}
    assert run_cli("run", write_plan(task, env={"MY_TOKEN": "hush-old"})).returncode == 1
    write_plan(task | {"command": 'test "$MY_TOKEN" = hush-new'}, env={"MY_TOKEN": "hush-new"})
    assert run_cli("resume").returncode == 0
    log_output = run_cli("logs", "--json").stdout
    assert "hush" not in log_output + run_cli("logs").stdout
    assert json.loads(log_output.splitlines()[0])["plan"]["env"] == {"MY_TOKEN": "[secret]"}


def test_file_kept_by_another_task_is_not_reported_as_dropped(run_cli, write_plan):
    first = {"name": "a", "command": "touch a.log b.log"}
    second = {"name": "b", "command": "touch b.log", "blocked_by": "a", "expected_artifacts": "b.log"}
    assert "out of scope: a.log. " in run_cli("run", write_plan(first, second)).stdout
