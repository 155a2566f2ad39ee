"""Tests that a task continues the same conversation and tree, regardless of why a claim ends."""

import asyncio
import threading

import pytest

from swarm_ray.schema import events as ev
from tests.helpers import filter_events, filter_requests, make_model_task, make_write_call, wait_until
from tests.in_process import NODE_ID
from tests.scripted import make_tool_call

COORDINATOR_ROLES = ("leader", "pm", "auditor")


def make_script(*replies):
    """Return a script that sends `replies` to the executor, indexed by the turn of its whole conversation."""

    def respond_to_request(request):
        if request.role != "executor":
            return "No idea."
        return replies[request.turn] if request.turn < len(replies) else "Done."

    return respond_to_request


def make_command_call(command):
    return make_tool_call("run_command", command=command)


async def read_merged_file(run, path):
    content = await run.live_run.repo.read_file(run.state.graph.head_commit, path)
    return content and content.decode()


async def test_failed_check_is_next_message_and_one_edit_fixes_large_file(start_run, start_model_server):
    content = "filler line\n" * 2000 + "wrong\n"
    edit_call = make_tool_call("edit_file", path="a.txt", old="wrong", new="right")
    server = start_model_server(make_script(make_write_call("a.txt", content), "Done.", edit_call))

    run = await start_run([make_model_task("a", verification_commands="grep right a.txt || exit 7")], server)
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert await read_merged_file(run, "a.txt") == content.replace("wrong", "right")
    assert [(request.attempt, request.turn) for request in server.requests] == [(1, 0), (1, 1), (2, 2), (2, 3)]
    assert "exited with 7" in server.requests[2].last


async def test_repeated_failure_starts_new_conversation_on_earlier_files(start_run, start_model_server):
    def respond_to_request(request):
        if request.turn:
            return "Done."
        if request.attempt == 1:
            return make_write_call("draft.txt")
        return make_command_call("cp draft.txt a.txt; git status --short")

    server = start_model_server(respond_to_request)

    run = await start_run([make_model_task("a")], server)
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert [claim.conversation_id for claim in state.graph.tasks["a"].claims] == ["task/1/a", "task/1/a", "task/3/a"]
    assert "draft.txt" in server.requests[-1].last


@pytest.mark.parametrize("is_remote", [False, True])
async def test_killed_executor_repeats_one_model_call_and_no_mail(
    start_run, start_model_server, monkeypatch, tmp_path, is_remote
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    is_killed = threading.Event()
    script = make_script(
        make_write_call("a.txt", "1\n"),
        [make_command_call("echo 2 >> a.txt"), make_tool_call("send_message", to="user", text="Halfway.")],
        make_command_call("echo 3 >> a.txt"),
    )

    async def respond_to_request(request):
        await wait_until(lambda: request.turn < 2 or is_killed.is_set())
        return script(request)

    server = start_model_server(respond_to_request)
    run = await start_run([make_model_task("a", max_attempts=1)], server, roles=COORDINATOR_ROLES)
    run.start_worker("executor", node_id="remote-node" if is_remote else NODE_ID)
    await wait_until(lambda: len(server.requests) == 3)

    await run.kill_worker("executor")
    is_killed.set()
    run.start_worker("executor")
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert await read_merged_file(run, "a.txt") == "1\n2\n3\n"
    assert [request.turn for request in server.requests] == [0, 1, 2, 2, 3]
    assert len(filter_events(run, ev.Sent)) == 1


@pytest.mark.parametrize(
    ("network", "expected_result", "expected_content"),
    [(False, "Exit code 0", "1\n"), (True, "This call was interrupted.", None)],
)
async def test_command_interrupted_by_crash_reruns_only_without_external_effects(
    start_run, start_model_server, workspace, network, expected_result, expected_content
):
    command = "echo 1 >> out; until test -e released; do sleep 0.02; done; rm released"
    server = start_model_server(make_script(make_command_call(command)))
    run = await start_run([{"name": "a", "description": "Append.", "network": network}], server)
    await wait_until(lambda: any(workspace.glob(".swarm/slots/**/tree/out")))

    await run.kill_worker("executor")
    for path in workspace.glob(".swarm/slots/**/out"):
        path.write_text("changed after the checkpoint\n")
    run.start_worker("executor")
    if not network:
        paths = await wait_for_files(workspace, ".swarm/slots/**/tree/out", "1\n")
        paths[0].with_name("released").touch()
    await run.wait_for_end()

    assert await read_merged_file(run, "out") == expected_content
    assert len(server.requests) == 2
    assert expected_result in server.requests[1].last


async def wait_for_files(directory, pattern, content):
    def list_matches():
        try:
            return [path for path in directory.glob(pattern) if path.read_text() == content]
        except FileNotFoundError:  # The checkout is being reset.
            return []

    await wait_until(list_matches)
    return list_matches()


async def test_feedback_is_not_repeated_after_crash(start_run, start_model_server):
    is_killed = threading.Event()
    script = make_script("Done.", make_write_call("a.txt"))

    async def respond_to_request(request):
        await wait_until(lambda: request.turn == 0 or is_killed.is_set())
        return script(request)

    server = start_model_server(respond_to_request)
    run = await start_run([make_model_task("a")], server)
    await wait_until(lambda: len(server.requests) == 2)

    await run.kill_worker("executor")
    is_killed.set()
    run.start_worker("executor")

    assert (await run.wait_for_end()).status == "succeeded"
    assert server.requests[-1].text.count("Your work was not accepted") == 1


async def test_scope_violation_is_reported_immediately_and_can_be_restored(start_run, start_model_server, workspace):
    (workspace / "other.txt").write_text("mine\n")
    server = start_model_server(
        make_script(
            make_command_call("echo x > a.txt; echo stray >> other.txt"), make_command_call("git restore other.txt")
        )
    )

    run = await start_run([make_model_task("a", writable_files="a.txt", max_attempts=1)], server)

    assert (await run.wait_for_end()).status == "succeeded"
    assert "other.txt" in server.requests[1].last
    assert "Warning" not in server.requests[2].last


async def test_unresolved_violation_preserves_all_files(start_run, start_model_server, workspace):
    (workspace / "other.txt").write_text("mine\n")
    server = start_model_server(
        make_script(
            make_command_call("echo work > misplaced.txt; echo stray >> other.txt"),
            "Done.",
            make_command_call("git restore other.txt && mv misplaced.txt a.txt"),
        )
    )

    run = await start_run([make_model_task("a", writable_files="a.txt")], server)

    assert (await run.wait_for_end()).status == "succeeded"
    assert "other.txt" in server.requests[2].last
    assert await read_merged_file(run, "a.txt") == "work\n"
    assert await read_merged_file(run, "other.txt") == "mine\n"


async def test_conflict_continues_with_markers_which_cannot_pass(start_run, start_model_server, workspace):
    (workspace / "a.txt").write_text("old\n")
    is_merged = threading.Event()
    script = make_script(make_write_call("a.txt", "mine\n"), "Done.", "Done.", make_write_call("a.txt", "both\n"))

    async def respond_to_request(request):
        await wait_until(is_merged.is_set)
        return script(request)

    server = start_model_server(respond_to_request)
    run = await start_run([make_model_task("a"), {"name": "other", "command": "echo theirs > a.txt"}], server)
    await run.wait_until(lambda: run.state.graph.merges)
    is_merged.set()
    state = await run.wait_for_end()

    assert [claim.outcome for claim in state.graph.tasks["a"].claims] == ["conflict", "failed", "passed"]
    assert "<<<<<<<" in server.requests[2].last
    assert "theirs" in server.requests[2].last
    assert "a.txt still has conflict markers" in server.requests[3].last
    assert await read_merged_file(run, "a.txt") == "both\n"


async def test_widened_scope_continues_conversation(start_run, start_model_server, workspace):
    (workspace / "pytest.ini").write_text("[pytest]\n")
    script = make_script(make_command_call("touch a.txt; echo 'addopts = -q' >> pytest.ini"))

    def respond_to_request(request):
        if "diagnose" in request.tools:
            return make_tool_call("diagnose", failure="test", hypothesis="The test is outdated.", widen=["pytest.ini"])
        return script(request)

    server = start_model_server(respond_to_request)
    run = await start_run([make_model_task("a", max_attempts=1)], server, attended=True)
    await run.wait_until(lambda: run.state.open_questions)
    await run.send_user_command("answer", "yes")

    assert (await run.wait_for_end()).status == "succeeded"
    assert await read_merged_file(run, "pytest.ini") == "[pytest]\naddopts = -q\n"
    requests = filter_requests(server, "executor")
    assert [request.turn for request in requests] == [0, 1, 2]
    assert "The test is outdated." in requests[2].last
    assert "pytest.ini" in requests[2].last.partition("The task was edited")[2]


async def test_task_of_60_turns_that_reruns_its_test_completes(start_run, start_model_server):
    def respond_to_request(request):
        if request.turn == 60:
            return "Done."
        return make_command_call("false") if request.turn % 2 else make_write_call("a.txt", str(request.turn))

    server = start_model_server(respond_to_request)

    run = await start_run([make_model_task("a", max_attempts=1)], server)

    assert (await run.wait_for_end()).status == "succeeded"
    assert "same result" not in server.requests[-1].text


async def test_polling_background_command_is_not_repetition(start_run, start_model_server):
    start_call = make_tool_call("run_command", command="sleep 60", background=True)

    def respond_to_request(request):
        if request.turn == 0:
            return start_call
        command_id = request.text.partition('read_output(id="')[2].partition('"')[0]
        return make_tool_call("read_output", id=command_id) if request.turn < 15 else "Done."

    server = start_model_server(respond_to_request)

    run = await start_run([{"name": "a", "description": "Wait.", "max_attempts": 1}], server)

    assert (await run.wait_for_end()).status == "succeeded"
    assert server.requests[-1].last.startswith("Running")


@pytest.mark.parametrize(
    ("check", "expected_status"), [("test -f 0.txt", "completed"), ("true", "failed"), ("test -f missing", "failed")]
)
async def test_at_turn_limit_task_completes_only_if_it_fixed_a_check(
    start_run, start_model_server, check, expected_status
):
    server = start_model_server(make_script(*(make_write_call(f"{turn}.txt") for turn in range(9))))

    run = await start_run([make_model_task("a", verification_commands=check, max_attempts=1)], server, max_turns=4)
    state = await run.wait_for_end()

    assert state.graph.tasks["a"].status == expected_status
    warned = ["You have 2 turns left" in request.last for request in filter_requests(server, "executor")]
    assert warned == [False, False, True, False]


async def test_at_time_limit_checks_run_on_existing_files(start_run, start_model_server):
    async def respond_to_request(request):
        if request.turn:
            await asyncio.sleep(60)
        return make_write_call("a.txt")

    run = await start_run(
        [make_model_task("a", timeout_seconds=3, max_attempts=1)], start_model_server(respond_to_request)
    )
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert "timeout_seconds" in state.graph.tasks["a"].latest_result.summary


async def test_timeout_applies_to_each_check_and_excludes_lock_waits(start_run):
    fields = {"command": "sleep 1.1", "timeout_seconds": 3, "max_attempts": 1, "recheck": False}
    plan = [fields | {"name": name} for name in "bcd"] + [fields | {"name": "a", "verification_commands": "sleep 1.1"}]

    run = await start_run(plan, sandbox="none")

    assert (await run.wait_for_end()).status == "succeeded"


async def test_cancelled_task_stops_its_command(start_run, workspace):
    plan = [{"name": "a", "command": "touch started; sleep 60"}, {"name": "b", "command": "touch b"}]
    run = await start_run(plan, slots=1)
    await wait_until(lambda: any(workspace.glob(".swarm/slots/**/tree/started")))
    [session] = (session for session in run.live_run.sessions.values() if session.identity.role == "executor")

    run.state.graph.cancel_task("a", "It is not needed.", "leader")
    run.live_run.schedule_update()
    state = await run.wait_for_end()

    assert [task_state.status for task_state in state.graph.tasks.values()] == ["skipped", "completed"]
    assert session.active_lease_count == 0
