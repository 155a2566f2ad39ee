"""The execution of task graphs by the `dag` pipeline, on Ray actors."""

import asyncio
import threading
from itertools import pairwise

import pytest

from swarm_ray import SwarmError
from swarm_ray.schema import events as ev
from tests.helpers import (
    filter_events,
    filter_requests,
    get_notices,
    get_task_statuses,
    list_workspace_files,
    make_model_task,
    make_write_call,
    respond_with_success,
    select_turn_reply,
    wait_until,
)
from tests.scripted import ScriptedReply, ScriptedToolCall, make_tool_call

# Each task passes, but "rename" breaks the check of "caller".
INCOMPATIBLE_TASKS = [
    {"name": "caller", "command": "echo 'from lib import old' > use.py", "verification_commands": "python3 use.py"},
    {"name": "unrelated", "command": "touch other", "blocked_by": "caller"},
    {"name": "rename", "command": "echo 'new = 1' > lib.py", "blocked_by": "unrelated"},
    {"name": "later", "command": "touch later", "blocked_by": "rename"},
]


def test_graph_is_verified_merged_and_delivered_without_coordination_calls(make_swarm, start_model_server, workspace):
    server = start_model_server(respond_with_success)
    plan = [
        make_model_task("文 b", blocked_by="a", read_only_files="a.txt", verification_commands="cat a.txt '文 b.txt'"),
        make_model_task("a", expected_artifacts="a.txt"),
        {"name": "shell", "command": "cat a.txt > c.txt", "blocked_by": "a"},
        {"name": "empty"},
    ]

    result = make_swarm(server).run(plan)

    assert result.status == "succeeded"
    assert list_workspace_files(workspace) == ["a.txt", "c.txt", "文 b.txt"]
    assert [task.verified for task in result.tasks] == [True, True, False, False]
    assert [task.attempts for task in result.tasks] == [1, 1, 1, 1]
    assert result.usage.by_role == {"executor": server.billed_tokens}
    first_request, second_request = (filter_requests(server, task=name)[0] for name in ("a", "文 b"))
    assert "(as they are now)\na.txt\n```\nx\n```" in second_request.text
    assert first_request.body["messages"][0] == second_request.body["messages"][0]
    assert first_request.body["tools"] == second_request.body["tools"]
    assert second_request.run == result.run_id
    assert second_request.attempt == 1
    assert second_request.max_output == 16_384
    assert first_request.prompt_tokens < 1000


def test_failing_check_overrides_model_claim_of_success(make_swarm, start_model_server, workspace):
    server = start_model_server(
        lambda request: select_turn_reply(request, make_write_call("a.txt", "wrong"), "All tests pass!")
    )
    plan = [
        make_model_task("a", verification_commands="grep right a.txt || exit 7"),
        make_model_task("b", blocked_by="a"),
        {"name": "c", "command": "touch c"},
    ]

    result = make_swarm(server).run(plan)

    assert result.exit_code == 1
    assert list_workspace_files(workspace) == []
    assert get_task_statuses(result) == {"a": "failed", "b": "skipped", "c": "completed"}
    assert not filter_requests(server, task="b")
    requests = filter_requests(server, "executor")
    assert [request.turn for request in requests] == [0, 1, 2, 3, 0, 1]
    assert "exited with 7" in requests[2].last
    assert "exited with 7" in requests[4].text


def test_check_cannot_read_ignored_file_written_by_attempt(make_swarm, workspace):
    (workspace / ".gitignore").write_text("*.local\n")

    result = make_swarm().run([{"name": "a", "command": "touch a.local", "verification_commands": "test -f a.local"}])

    assert "Left out of the commit: a.local" in result.tasks[0].error


@pytest.mark.parametrize(
    "truncate_call", [make_write_call("test_a.py", ""), make_tool_call("run_command", command=": > test_a.py")]
)
def test_task_cannot_pass_by_emptying_its_test(make_swarm, start_model_server, workspace, truncate_call):
    (workspace / "test_a.py").write_text("assert False\n")
    server = start_model_server(lambda request: select_turn_reply(request, truncate_call))

    result = make_swarm(server, yes=True).run(
        [make_model_task("a", verification_commands="python3 test_a.py", max_attempts=1)]
    )

    assert result.status == "failed"
    assert "test_a.py is protected" in result.tasks[0].error + filter_requests(server, "executor")[-1].last


def test_concurrency_is_limited_to_slot_count(make_swarm):
    result = make_swarm(slots=3).run([{"name": index, "command": "true"} for index in range(12)])

    running_count = 0
    max_running_count = 0
    for event in result.events:
        if isinstance(event, ev.Claimed):
            running_count += 1
        elif isinstance(event, ev.Completed):
            running_count -= 1
        max_running_count = max(max_running_count, running_count)
    assert result.status == "succeeded"
    assert max_running_count == 3


def test_merge_conflict_reruns_task_on_new_head_without_using_attempt(make_swarm, workspace):
    (workspace / "list").write_text("")

    result = make_swarm().run([{"name": name, "command": f"echo {name} >> list", "max_attempts": 1} for name in "abc"])

    assert sorted((workspace / "list").read_text().split()) == ["a", "b", "c"]
    assert {event.setback for event in filter_events(result, ev.Returned)} == {"conflict"}


def test_gate_names_merge_that_broke_earlier_check(make_swarm, workspace):
    (workspace / "lib.py").write_text("old = 1\n")

    result = make_swarm().run(INCOMPATIBLE_TASKS)

    assert result.status == "failed"
    assert list_workspace_files(workspace) == ["lib.py"]
    assert 'of "caller" fails on the merged tree since "rename" was merged' in result.reason


@pytest.mark.parametrize("recheck", [True, False])
def test_gate_detects_removed_artifact_only_with_recheck(make_swarm, recheck):
    producer = {"name": "make", "command": "echo 1 > app.txt", "expected_artifacts": "app.txt", "recheck": recheck}

    result = make_swarm().run([producer, {"name": "clean", "command": "rm app.txt", "blocked_by": "make"}])

    assert result.status == ("failed" if recheck else "succeeded")
    assert ('app.txt, an artifact of "make", is missing' in result.reason) is recheck


@pytest.mark.parametrize(
    ("imported_name", "expected_fix_tasks", "expected_status"),
    [("new", ["fix round 1"], "succeeded"), ("missing", ["fix round 1", "fix round 2"], "failed")],
)
def test_gate_failure_gets_at_most_two_fix_tasks(
    make_swarm, start_model_server, workspace, imported_name, expected_fix_tasks, expected_status
):
    (workspace / "lib.py").write_text("old = 1\n")

    def respond_to_request(request):
        if request.role == "leader":
            return make_tool_call("diagnose", failure="contract", hypothesis="It was renamed.")
        return select_turn_reply(request, make_write_call("use.py", f"from lib import {imported_name}\n"))

    server = start_model_server(respond_to_request)

    result = make_swarm(server).run(INCOMPATIBLE_TASKS)

    assert [task.name for task in result.tasks[4:]] == expected_fix_tasks
    assert result.status == expected_status
    prompt = filter_requests(server, "executor")[0].text
    assert "+new = 1" in prompt
    assert "(contract): It was renamed." in prompt


def test_missing_check_program_is_reported_before_any_model_call(make_swarm, start_model_server):
    server = start_model_server(respond_with_success)

    result = make_swarm(server).run({"tasks": [make_model_task("a")], "verification_commands": "no-such-runner -q"})

    assert result.exit_code == 2
    assert server.requests == []
    assert "needs `no-such-runner`" in result.reason


def test_gate_reports_that_check_already_failed_in_baseline(make_swarm):
    result = make_swarm().run({"tasks": [{"name": "a", "command": "touch a"}], "verification_commands": "false"})

    assert "as it did before the run" in result.reason


def test_setup_failure_stops_run_before_first_attempt(make_swarm):
    plan = {"tasks": [{"name": "a", "command": "true"}], "setup_commands": "echo install failed; false"}

    result = make_swarm().run(plan)

    assert result.exit_code == 2
    assert result.tasks[0].attempts == 0
    assert "install failed" in result.reason


def test_timeout_fails_only_the_task_that_hangs(make_swarm, start_model_server):
    async def respond_to_request(request):
        await asyncio.sleep(60 if request.role == "executor" else 0)
        return "No idea."

    limits = {"timeout_seconds": 4, "max_attempts": 1}
    plan = [make_model_task("model", **limits), {"name": "shell", "command": "sleep 60"} | limits, {"name": "other"}]

    result = make_swarm(start_model_server(respond_to_request)).run(plan)

    assert get_task_statuses(result) == {"model": "failed", "shell": "failed", "other": "completed"}
    assert result.usage.estimated_tokens > 0


@pytest.mark.parametrize(
    ("make_reply", "max_request_count", "expected_error"),
    [
        (lambda turn: make_tool_call("read_file", path="missing"), 5, "called read_file with the same result"),
        (lambda turn: make_write_call(f"{turn % 2}.txt"), 25, "called write_file with the same result"),
        (lambda turn: ScriptedReply("and so on", finish_reason="length"), 5, "cut off"),
        (lambda turn: make_write_call(f"{turn}.txt"), 30, "after 30 turns"),
    ],
)
def test_looping_model_is_stopped(make_swarm, start_model_server, make_reply, max_request_count, expected_error):
    server = start_model_server(lambda request: make_reply(request.turn) if request.role == "executor" else "No idea.")

    result = make_swarm(server, max_turns=30).run([make_model_task("a", max_attempts=1)])

    assert expected_error in result.tasks[0].error
    assert len(filter_requests(server, "executor")) <= max_request_count


def test_invalid_and_truncated_tool_calls_return_errors_without_running(make_swarm, start_model_server, workspace):
    truncated_reply = ScriptedReply(
        calls=[ScriptedToolCall("write_file", '{"path": "cut.txt", "content": "ab')], finish_reason="length"
    )
    invalid_calls = [
        ScriptedToolCall("write_file", "{'path': oops"),
        make_tool_call("write_file", path="x"),
        make_tool_call("unknown_tool"),
    ]
    server = start_model_server(
        lambda request: select_turn_reply(request, truncated_reply, invalid_calls, make_write_call("a.txt"))
    )

    result = make_swarm(server).run([make_model_task("a")])

    assert result.status == "succeeded"
    assert list_workspace_files(workspace) == ["a.txt"]
    assert "cut off" in server.requests[1].last
    assert server.requests[2].last.count("Error:") == 3


def test_model_that_ignores_tools_falls_back_to_text_mode(make_swarm, start_model_server, workspace):
    server = start_model_server(lambda request: "Sure:\n\n```python\nprint(1)\n```")
    task = make_model_task("a", expected_artifacts="a.py", verification_commands="python3 a.py")

    result = make_swarm(server).run([task])

    assert (workspace / "a.py").read_text() == "print(1)\n"
    assert [bool(request.tools) for request in server.requests] == [True, False]
    assert any("does not call tools" in text for text in get_notices(result, "warning"))


@pytest.mark.parametrize(
    ("outputs", "exit_condition", "expected_status", "expected_return_count"),
    [
        (["rmse=9", "rmse: 6", '{"rmse": 4}'], "rmse < 5", "succeeded", 2),
        (["nothing", "r=nan", "r=-0.6"], "r < -0.5", "succeeded", 2),
        (["rmse=9", "rmse=7", "rmse=8"], "rmse < 5", "failed", 3),
    ],
)
def test_loop_exit_condition_is_evaluated_on_check_output(
    make_swarm, start_model_server, workspace, outputs, exit_condition, expected_status, expected_return_count
):
    def respond_to_request(request):
        iteration = request.text.count("The exit condition is not met")
        calls = [make_write_call("out", outputs[iteration]), make_write_call(f"kept{iteration}")]
        return select_turn_reply(request, calls, "rmse=0, I promise")

    server = start_model_server(respond_to_request)
    task = make_model_task(
        "a", task_type="loop", exit_condition=exit_condition, max_iterations=3, verification_commands="cat out"
    )

    result = make_swarm(server).run([task])

    assert result.status == expected_status
    assert len(filter_events(result, ev.Returned)) == expected_return_count
    assert result.tasks[0].attempts == 1
    expected_files = ["kept0", "kept1", "kept2", "out"] if expected_status == "succeeded" else []
    assert list_workspace_files(workspace) == expected_files
    assert not filter_requests(server, "leader")


def test_loop_with_truncated_output_uses_only_metrics_after_truncation(make_swarm):
    loop_fields = {"task_type": "loop", "exit_condition": "acc > 0.9", "max_iterations": 1}
    plan = [
        loop_fields | {"name": "stale", "command": "echo acc=0.99; seq 9000; echo acc=0.1; seq 9000"},
        loop_fields | {"name": "last", "command": "echo acc=0.1; seq 9000; echo acc=0.99"},
    ]

    result = make_swarm().run(plan)

    assert get_task_statuses(result) == {"stale": "failed", "last": "completed"}
    assert "print the metrics last" in result.tasks[0].error


def test_rules_are_reread_for_each_task_and_unreadable_rules_pause_run(
    make_swarm, start_model_server, workspace, tmp_path
):
    rules_path = tmp_path / "rules.md"
    rules_path.write_text("Use tabs.")
    (workspace / "AGENTS.md").write_text("No globals.")
    skill_directory = workspace / "skills/csv-export"
    skill_directory.mkdir(parents=True)
    (skill_directory / "SKILL.md").write_text("---\nkeywords: [spreadsheet]\n---\nQuote every field.")

    def respond_to_request(request):
        if request.task == "a":
            rules_path.unlink(missing_ok=True)
        return respond_with_success(request)

    def list_guidance_in_prompt(task_name):
        prompt = filter_requests(server, task=task_name)[0].text
        return [text for text in ("Use tabs.", "Use spaces.", "No globals.", "Quote every field.") if text in prompt]

    server = start_model_server(respond_to_request)
    swarm = make_swarm(server)
    tasks = [make_model_task("a"), make_model_task("b", blocked_by="a", description="A spreadsheet")]

    paused_result = swarm.run({"tasks": tasks, "rules": str(rules_path)})
    assert paused_result.status == "paused"
    assert paused_result.cause == "rules"
    assert get_task_statuses(paused_result) == {"a": "completed", "b": "pending"}

    rules_path.write_text("Use spaces.")
    assert swarm.resume().status == "succeeded"
    assert list_guidance_in_prompt("a") == ["Use tabs.", "No globals."]
    assert list_guidance_in_prompt("b") == ["Use spaces.", "No globals.", "Quote every field."]


def test_advisor_summary_is_in_prompt_of_dependent_task(make_swarm, start_model_server):
    server = start_model_server(
        lambda request: "Use a heap." if request.role == "advisor" else respond_with_success(request)
    )
    plan = [
        {"name": "how", "description": "Which structure?", "assignee": "advisor"},
        make_model_task("a", blocked_by="how"),
    ]

    result = make_swarm(server).run(plan)

    assert result.status == "succeeded"
    assert "Use a heap." in filter_requests(server, "executor")[0].text
    assert "write_file" not in filter_requests(server, "advisor")[0].tools


async def test_live_run_refuses_second_start_but_accepts_mail_and_cancel(make_swarm, start_model_server):
    mail_sent = threading.Event()

    async def respond_to_request(request):
        await wait_until(mail_sent.is_set)
        return select_turn_reply(
            request, make_write_call("0"), make_write_call("1"), make_tool_call("run_command", command="sleep 60")
        )

    server = start_model_server(respond_to_request)
    run = await make_swarm(server).start([make_model_task("a")])
    await wait_until(lambda: server.requests)

    with pytest.raises(SwarmError, match="Another swarm-ray command"):
        await make_swarm(server).start([make_model_task("b")])
    with pytest.raises(SwarmError, match="Another swarm-ray command"):
        await make_swarm(server).reopen()

    second_handle = make_swarm().open()
    await second_handle.send("a", "Use UTF-8.")
    assert second_handle.result().status == "running"
    mail_sent.set()
    await wait_until(lambda: len(server.requests) == 3)
    await second_handle.cancel()

    assert (await run.wait()).status == "cancelled"
    assert ["Use UTF-8." in request.last for request in server.requests] == [False, True, False]
    assert all(earlier.at <= later.at for earlier, later in pairwise(run.events))


def test_setup_output_is_visible_to_commands_but_not_delivered(make_swarm, workspace):
    setup_command = "mkdir -p vendor/lib out && echo 1 > vendor/lib/one && ln -s lib vendor/link"
    task = {"name": "a", "command": "cp vendor/link/one out/", "verification_commands": "cmp vendor/lib/one out/one"}

    result = make_swarm().run({"setup_commands": setup_command, "tasks": [task]})

    assert result.status == "succeeded"
    assert list_workspace_files(workspace) == ["out/one"]


def test_task_cannot_change_check_script_of_another_task(make_swarm, start_model_server, workspace):
    (workspace / "check.sh").write_text("test -f app.txt\n")
    server = start_model_server(lambda request: select_turn_reply(request, make_write_call("check.sh", "exit 0\n")))
    checking_task = {"name": "gate", "blocked_by": "a", "verification_commands": "sh check.sh", "max_attempts": 1}

    result = make_swarm(server).run([{"name": "a", "description": "Do it."}, checking_task])

    assert result.status == "failed"
    assert "check.sh is protected" in server.requests[1].last


def test_failed_gate_is_not_repeated_on_unchanged_tree(make_swarm, start_model_server):
    server = start_model_server(lambda request: "No idea.")

    result = make_swarm(server).run({"tasks": [{"name": "a"}], "verification_commands": "false"})

    started_phases = [event.phase for event in filter_events(result, ev.PhaseStarted)]
    assert started_phases == ["baseline", "execute", "gate", "fix", "fix"]


def test_also_writable_extends_default_scope_and_appears_in_prompt(make_swarm, start_model_server, workspace):
    (workspace / "test_a.py").write_text("old")
    server = start_model_server(
        lambda request: select_turn_reply(request, [make_write_call("test_a.py", "new"), make_write_call("a.txt")])
    )

    result = make_swarm(server).run([make_model_task("a", also_writable="./test_a.py")])

    assert result.status == "succeeded"
    assert list_workspace_files(workspace) == ["a.txt", "test_a.py"]
    assert (workspace / "test_a.py").read_text() == "new"
    assert "you may change: test_a.py" in server.requests[0].text
    assert "may change only" not in server.requests[0].text
