"""Tests of resume, delivery and disk-full errors through the API."""

import asyncio
import json
import os
import shutil
import subprocess
from contextlib import suppress

import psutil
import pytest

from swarm_ray import SwarmError
from swarm_ray.schema import events as ev
from swarm_ray.store import StateDirectory
from tests.helpers import (
    filter_events,
    get_task_statuses,
    list_workspace_files,
    make_model_task,
    respond_with_success,
    select_turn_reply,
    wait_until,
)
from tests.scripted import ErrorResponse, make_tool_call

LINES = "".join(f"{index}\n" for index in range(9))
PARTLY_FAILING_TASKS = [
    {"name": "good", "command": "echo once >> good"},
    {"name": "bad", "command": "false", "max_attempts": 1},
    {"name": "last", "command": "touch last", "blocked_by": "bad"},
]


def test_resume_retries_only_failed_tasks_and_reads_edited_plan(make_swarm, workspace, tmp_path):
    (file := tmp_path / "task.json").write_text(json.dumps(PARTLY_FAILING_TASKS))
    make_swarm().run(file)

    assert [task.attempts for task in make_swarm().resume().tasks] == [1, 2, 0]

    file.write_text(
        json.dumps([*PARTLY_FAILING_TASKS, {"name": "new", "command": "touch new"}]).replace("false", "true")
    )
    result = make_swarm().resume()

    assert result.status == "succeeded"
    assert list_workspace_files(workspace) == ["good", "last", "new"]
    assert [event.task for event in filter_events(result, ev.Claimed)].count("good") == 1
    assert make_swarm().resume().events == result.events


def test_renaming_completed_task_drops_its_old_checks(make_swarm, workspace):
    def make_task(name):
        return {"name": name, "command": f"echo {name} > out", "verification_commands": f"grep {name} out"}

    make_swarm().run([make_task("one"), PARTLY_FAILING_TASKS[1]])

    assert make_swarm().resume(plan=[make_task("two")]).status == "succeeded"
    assert (workspace / "out").read_text() == "two\n"


async def test_partial_apply_then_resume_delivers_remaining_work(make_swarm, workspace):
    await make_swarm().arun(PARTLY_FAILING_TASKS)
    with pytest.raises(SwarmError, match="--partial"):
        await make_swarm().open().apply()
    await make_swarm().open().apply(partial=True)

    assert list_workspace_files(workspace) == ["good"]

    result = await make_swarm().aresume(
        plan=[task | {"command": "true"} if task["name"] == "bad" else task for task in PARTLY_FAILING_TASKS]
    )

    assert result.delivered == ["last"]
    assert (workspace / "good").read_text() == "once\n"

    for expected_files in (["good"], []):
        await make_swarm().open().undo()
        assert list_workspace_files(workspace) == expected_files


@pytest.mark.parametrize(("user_edit", "expected_error"), [("mine", None), ("forbidden", "the check .* fails")])
async def test_apply_merge_keeps_user_edit_and_reruns_checks(make_swarm, workspace, user_edit, expected_error):
    (notes := workspace / "notes").write_text(LINES)
    task = {
        "name": "a",
        "command": "echo theirs >> notes; touch other",
        "verification_commands": "! grep forbidden notes",
    }
    run = await make_swarm().start([task])
    notes.write_text(f"{user_edit}\n{LINES}")
    result = await run.wait()

    assert result.exit_code == 3
    assert result.cause == "delivery"
    assert list_workspace_files(workspace) == ["notes"]

    if expected_error:
        with pytest.raises(SwarmError, match=expected_error):
            await make_swarm().open().apply(merge=True)
    else:
        await make_swarm().open().apply(merge=True)
        assert notes.read_text() == f"mine\n{LINES}theirs\n"
        assert make_swarm().open().result().status == "succeeded"
        await make_swarm().open().undo()

    assert notes.read_text() == f"{user_edit}\n{LINES}"
    assert list_workspace_files(workspace) == ["notes"]


async def test_pause_keeps_conversation_and_restarts_command_task(make_swarm, start_model_server, workspace):
    server = start_model_server(respond_with_success)
    slow_command = 'test -n "$FAST" || sleep 60'
    plan = {
        "tasks": [
            make_model_task("a", verification_commands=[slow_command, "cat a.txt"]),
            {"name": "b", "command": slow_command},
        ]
    }
    run = await make_swarm(server).start(plan)
    await wait_until(lambda: len(server.requests) == 2)
    await run.pause()

    assert get_task_statuses(await run.wait()) == {"a": "pending", "b": "pending"}

    result = await make_swarm().aresume(plan=plan | {"env": {"FAST": "yes"}})

    assert result.status == "succeeded"
    assert [task.attempts for task in result.tasks] == [1, 1]
    assert len(server.requests) == 2


@pytest.mark.parametrize(("seconds", "expected_output"), [(0.2, "Exit code 0"), (60, "This call was interrupted.")])
async def test_model_command_with_network_interrupted_by_pause_is_not_rerun(
    make_swarm, start_model_server, workspace, seconds, expected_output
):
    command = f"echo 1 >> out; until test -e paused; do sleep 0.02; done; sleep {seconds}"
    server = start_model_server(
        lambda request: select_turn_reply(request, make_tool_call("run_command", command=command))
    )
    run = await make_swarm(server).start([{"name": "a", "description": "Append.", "network": True}])
    state_directory = StateDirectory.from_workspace(workspace)
    await wait_until(lambda: any(state_directory.slots_directory.glob("**/tree/out")))
    [out] = state_directory.slots_directory.glob("**/tree/out")
    await run.pause()
    out.with_name("paused").touch()

    assert (await run.wait()).status == "paused"
    assert (await make_swarm().aresume()).status == "succeeded"
    assert (workspace / "out").read_text() == "1\n"
    assert len(server.requests) == 2
    assert expected_output in server.requests[1].last


async def test_externally_killed_sandbox_consumes_no_attempt(make_swarm, warm_host):
    async def wait_for_sleep_process(excluded_process=None):
        while True:
            for process in psutil.Process(warm_host[1].pid).children(recursive=True):
                with suppress(psutil.Error):
                    if process != excluded_process and process.cmdline() == ["sleep", "617"]:
                        return process
            await asyncio.sleep(0.05)

    run = await make_swarm().start([{"name": "a", "command": "sleep 617 || true", "max_attempts": 1}])
    first_sleep = await wait_for_sleep_process()
    next(process for process in first_sleep.parents() if process.parent().name().startswith("ray::")).kill()
    with suppress(psutil.NoSuchProcess):
        first_sleep.kill()  # Only bubblewrap kills its command when the sandbox dies.
    (await wait_for_sleep_process(excluded_process=first_sleep)).kill()

    assert (await run.wait()).status == "succeeded"
    assert [claim.outcome for claim in run.state.graph.tasks["a"].claims] == ["lost", "passed"]


def test_gate_ignores_artifact_of_removed_task(make_swarm, workspace):
    original_task = {"name": "a", "command": "touch old", "expected_artifacts": "old"}

    assert make_swarm().run([original_task, {"name": "bad", "command": "false", "max_attempts": 1}]).status == "failed"

    result = make_swarm().resume(plan=[{"name": "a2", "command": "mv old new", "expected_artifacts": "new"}])

    assert result.status == "succeeded"
    assert list_workspace_files(workspace) == ["new"]


def test_non_utf8_file_name_is_delivered(make_swarm, start_model_server, workspace):
    (workspace / os.fsdecode(b"old\xff")).touch()
    plan = [{"name": "odd", "command": r"touch $(printf 'new\376')"}, make_model_task("a", blocked_by="odd")]

    assert make_swarm(start_model_server(respond_with_success)).run(plan).status == "succeeded"
    assert (workspace / os.fsdecode(b"new\xfe")).exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can mount a small disk.")
@pytest.mark.parametrize("kilobytes", [250, 700, 1500, 2000])
def test_full_disk_stops_run_and_resume_succeeds(make_swarm, workspace, kilobytes):
    plan = [
        {"name": index, "command": f"head -c 100000 /dev/urandom > f{index}", "max_attempts": 1} for index in range(8)
    ]
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={kilobytes}k", "tmpfs", workspace], check=True)
    try:
        try:
            stopped_result = make_swarm(slots=1).run(plan)
            assert stopped_result.status == "paused", stopped_result.reason
            assert stopped_result.cause in ("disk", "delivery"), stopped_result.reason
        except SwarmError as error:
            assert "full" in str(error) or "No space" in str(error)
        subprocess.run(["mount", "-o", "remount,size=64m", workspace], check=True)
        result = make_swarm().resume() if make_swarm().runs() else make_swarm().run(plan)
        assert result.status == "succeeded"
        assert {task.attempts for task in result.tasks} == {1}
        assert [(workspace / name).stat().st_size for name in list_workspace_files(workspace)] == [100_000] * 8
    finally:
        subprocess.run(["umount", "--lazy", workspace], check=True)


def test_task_edited_during_pause_continues_with_new_description(make_swarm, start_model_server):
    server = start_model_server(lambda request: ErrorResponse(401))

    assert make_swarm(server).run([make_model_task("a", description="Say OLD")]).status == "paused"

    server.script = respond_with_success

    assert make_swarm().resume(plan=[make_model_task("a", description="Say NEW")]).status == "succeeded"
    assert "`description` is now: Say NEW" in server.requests[-1].text


def test_copied_project_resumes_with_its_own_task_file(make_swarm, workspace, tmp_path):
    plan = "[{name: a, command: %s, max_attempts: 1}]"
    (workspace / "task.yaml").write_text(plan % "exit 1")

    assert make_swarm().run(workspace / "task.yaml").status == "failed"

    copied_workspace = shutil.copytree(workspace, tmp_path / "copy")
    (workspace / "task.yaml").write_text(plan % "touch original")
    (copied_workspace / "task.yaml").write_text(plan % "touch own")

    assert make_swarm(workspace=copied_workspace).resume().delivered == ["own"]
