"""Delivery to a workspace that the user edits during the run."""

import subprocess

import pytest

from swarm_ray import SwarmError
from tests.helpers import get_notices

TASK = {"name": "a", "command": "echo theirs > result", "verification_commands": "test -s result"}


@pytest.fixture
def run_shell(workspace, environ):
    env = environ | {f"GIT_{party}_{field}": "user" for party in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")}
    return lambda command: subprocess.check_output(["sh", "-ec", command], cwd=workspace, env=env, text=True)


@pytest.mark.parametrize(
    "setup_command",
    ["git commit -qm one", "git commit -qm one; echo draft > app", "true"],
    ids=["clean", "uncommitted work", "no commit"],
)
async def test_merging_delivered_branch_keeps_commits_made_during_run(make_swarm, run_shell, setup_command):
    run_shell(f"git init -q; echo 1 > app; echo 1 > old; git add .; {setup_command}")
    run = await make_swarm(deliver="branch").start([TASK])
    run_shell(
        "git commit -qam draft --allow-empty; echo 2 > app; echo new > feature; rm old; git add .; git commit -qm two"
    )
    run_shell(f"git merge -q --no-edit {(await run.wait()).branch}")

    assert run_shell("git ls-files; cat app feature result").split() == [
        "app",
        "feature",
        "result",
        "2",
        "new",
        "theirs",
    ]


def test_branch_delivery_outside_repository_is_rejected_before_run_starts(make_swarm):
    with pytest.raises(SwarmError, match="not in a git repository"):
        make_swarm(deliver="branch").run([TASK])

    assert make_swarm().runs() == []


async def test_blocked_delivery_resumes_as_branch_delivery(make_swarm, run_shell, run_cli):
    run_shell("git init -q; git commit -qm one --allow-empty")
    run = await make_swarm().start([TASK])
    run_shell("echo mine > result")

    assert (await run.wait()).cause == "delivery"
    assert "swarm-ray resume --deliver branch" in run_cli("status").stdout

    result = await make_swarm(deliver="branch").aresume()

    assert result.status == "succeeded"
    assert run_shell(f"cat result; git show {result.branch}:result") == "mine\ntheirs\n"


async def test_delivery_pauses_if_workspace_edit_breaks_check(make_swarm, run_shell):
    run_shell("echo 1 > lib")
    run = await make_swarm().start([TASK | {"verification_commands": "test -s result && grep 1 lib"}])
    run_shell("echo 2 > lib")

    assert (await run.wait()).cause == "delivery"

    run_shell("echo 11 > lib")

    assert (await make_swarm().aresume()).delivered == ["result"]


def test_resume_warns_about_edits_missing_from_snapshot(make_swarm, run_shell, workspace):
    run_shell("echo 'exit 1' > gen.sh; echo '[{name: a, command: sh gen.sh, max_attempts: 1}]' > plan.yaml")

    assert make_swarm().run(workspace / "plan.yaml").status == "failed"

    run_shell("echo true > gen.sh; echo '# Edited.' >> plan.yaml")

    assert "do not see your edits since the run began: gen.sh. " in get_notices(make_swarm().resume(), "warning")[-1]


def test_status_lists_dropped_files(make_swarm, run_cli):
    make_swarm().run([{"name": "a", "command": "touch shop.db"}])

    assert "out of scope: shop.db. A task keeps what its expected_artifacts name." in run_cli("status").stdout


@pytest.mark.parametrize("merge", [False, True])
async def test_apply_redelivers_files_reverted_by_user(make_swarm, run_shell, merge):
    run_shell("echo old | tee lib kept gone")
    await make_swarm().arun([{"name": "a", "command": "echo new | tee lib kept made; rm gone"}])
    run_shell("echo old | tee lib gone; rm made; echo mine > kept")

    assert (await make_swarm().open().apply(merge=merge)).paths == ("gone", "lib", "made")
    assert run_shell("ls; cat kept lib").split() == ["kept", "lib", "made", "mine", "new"]

    await make_swarm().open().undo()

    assert run_shell("ls; cat kept lib").split() == ["gone", "kept", "lib", "mine", "old"]


async def test_resume_redelivers_reverted_partial_delivery(make_swarm, run_shell):
    failing_task = {"name": "b", "command": "false", "blocked_by": "a", "max_attempts": 1}
    await make_swarm().arun([TASK, failing_task])
    await make_swarm().open().apply(partial=True)
    run_shell("rm result")

    assert (await make_swarm().aresume(plan=[TASK, failing_task | {"command": "touch b"}])).delivered == ["b", "result"]
    assert run_shell("cat result") == "theirs\n"


async def test_file_modes_are_preserved_by_rename_and_undo(make_swarm, run_shell):
    run_shell("git init -q; umask 077; mkdir keys; echo a > keys/$(printf 'caf\\351'); echo b > diary.txt")
    await make_swarm().arun([{"name": "a", "command": "rm -r keys; mv diary.txt moved.txt"}])

    assert run_shell("stat -c '%a %n' *") == "600 moved.txt\n"

    await make_swarm().open().undo()

    assert run_shell("stat -c %a keys keys/* diary.txt").split() == ["700", "600", "600"]


async def test_merge_is_rejected_if_artifact_is_missing(make_swarm, run_shell):
    run_shell("touch needed")
    await make_swarm(deliver="none").arun([TASK | {"expected_artifacts": ["needed", "result"]}])
    run_shell("rm needed")
    with pytest.raises(SwarmError, match="the artifact needed is gone"):
        await make_swarm().open().apply(merge=True)

    assert run_shell("ls") == ""
