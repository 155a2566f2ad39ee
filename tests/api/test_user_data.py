"""Delivery, `undo` and `clean` never lose a file that only the workspace had."""

import subprocess

import pytest

from swarm_ray import SwarmError
from swarm_ray.api.delivery import apply_changes, deliver_run_if_succeeded, undo_delivery
from swarm_ray.api.maintenance.clean import remove_old_runs
from swarm_ray.api.run import Run
from swarm_ray.api.state_access import TrustedStateDirectory
from swarm_ray.reporting.event_text import describe_delivered_paths
from swarm_ray.store import RunDirectory
from tests.helpers import make_model_task, select_turn_reply
from tests.in_process import start_run  # noqa: F401
from tests.scripted import make_tool_call


@pytest.fixture(autouse=True)
def run_shell(workspace, cold_environ):
    """Create a repository with tracked files and an untracked `notes` directory, and return a shell function."""
    identity = {f"GIT_{party}_{field}": "user" for party in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")}

    def run_command(command):
        return subprocess.check_output(["sh", "-ec", command], cwd=workspace, env=cold_environ | identity, text=True)

    run_command("git init -q; echo 1 > tracked; git add .; git commit -qm one")
    run_command("mkdir notes; for n in $(seq 30); do echo note $n > notes/$n; done")
    return run_command


@pytest.fixture
def run_model_command(start_run, start_model_server, workspace):  # noqa: F811
    """Return a function that completes a run whose model executes `command`, and returns the undelivered `Run`."""

    async def complete_run(command, **task_fields):
        call = make_tool_call("run_command", command=f"{command}; echo a > a.txt")
        server = start_model_server(lambda request: select_turn_reply(request, call))
        with TrustedStateDirectory.from_workspace(workspace).acquire_lock():
            run = await start_run([make_model_task("a") | {"writable_files": None} | task_fields], server)
        assert (await run.wait_for_end()).status == "succeeded"
        return Run(workspace, RunDirectory(run.live_run.launch_spec.run_directory), {})

    return complete_run


async def test_deleting_untracked_files_pauses_until_user_allows_it(run_model_command, workspace):
    state = (await run_model_command("rm -rf notes")).state

    await deliver_run_if_succeeded(state, workspace, {})

    assert state.status == "paused"
    assert "would delete 30 files" in state.end_event.reason
    assert len(list(workspace.glob("notes/*"))) == 30
    with pytest.raises(SwarmError, match="--allow-deletions"):
        await apply_changes(state, workspace, {})

    delivery = await apply_changes(state, workspace, {}, allow_deletions=True)

    assert state.status == "succeeded"
    assert not (workspace / "notes").exists()
    assert describe_delivered_paths(delivery.paths, delivery.deleted).startswith(
        "Delivered 1 file: a.txt. Deleted 30 files: notes/1,"
    )


@pytest.mark.parametrize(
    ("command", "task_fields", "deleted_count"),
    [("rm -rf notes", {"writable_files": ["notes/", "a.txt"]}, 30), ("rm tracked; mv notes/1 moved", {}, 2)],
    ids=["named in scope", "tracked or renamed"],
)
async def test_scoped_tracked_or_renamed_deletion_needs_no_consent(
    run_model_command, workspace, command, task_fields, deleted_count
):
    state = (await run_model_command(command, **task_fields)).state

    delivery = await apply_changes(state, workspace, {})

    assert len(delivery.deleted) == deleted_count


async def test_deletion_outside_git_repository_needs_no_consent(run_model_command, run_shell, workspace):
    run_shell("rm -rf .git")
    state = (await run_model_command("rm -rf notes")).state

    delivery = await apply_changes(state, workspace, {})

    assert len(delivery.deleted) == 30


async def test_clean_keeps_run_with_only_copy(run_model_command, workspace):
    run = await run_model_command("rm -rf notes")
    with run.edit_state() as state:
        await apply_changes(state, workspace, {}, allow_deletions=True)

    cleanup = await remove_old_runs(workspace, keep_count=0)

    assert cleanup.spared == [run.id]
    await undo_delivery(state, workspace)
    assert (workspace / "notes/30").read_text() == "note 30\n"


async def test_clean_selects_run_whose_replaced_files_are_in_git(run_model_command, workspace):
    run = await run_model_command("echo 2 > tracked")
    with run.edit_state() as state:
        await apply_changes(state, workspace, {})

    cleanup = await remove_old_runs(workspace, keep_count=0, dry_run=True)

    assert cleanup.removed == [run.id]


async def test_undo_after_branch_delivery_reverts_earlier_apply(run_model_command, workspace):
    state = (await run_model_command("echo 2 > tracked")).state
    await apply_changes(state, workspace, {})
    branch_delivery = await apply_changes(state, workspace, {}, branch=True)

    await undo_delivery(state, workspace)

    assert (workspace / "tracked").read_text() == "1\n"
    assert state.deliveries == [branch_delivery]


async def test_branch_delivery_runs_no_configured_hook(run_model_command, run_shell, workspace, tmp_path):
    marker = tmp_path / "hook-ran"
    run_shell(
        f"git config hook.my.hook.command 'touch {marker} #'; git config hook.my.hook.event reference-transaction;"
        "git config --add hook.my.hook.event post-index-change; git branch probe"
    )
    if not marker.exists():
        pytest.skip("this git does not support hooks in its configuration")
    marker.unlink()
    state = (await run_model_command("true")).state

    await apply_changes(state, workspace, {}, branch=True)

    assert not marker.exists()
