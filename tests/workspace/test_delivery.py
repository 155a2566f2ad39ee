import errno
import itertools
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest

from swarm_ray.utils.errors import SwarmError
from swarm_ray.workspace import (
    DeliveryBlockedError,
    MergeConflict,
    deliver_changes,
    merge_with_workspace,
)
from swarm_ray.workspace.branch import BranchBase, BranchCommit, open_user_git, update_branch, write_commits

INITIAL_FILES = {"edit": "1\n2\n3\n4\n5\n", "old/gone": "x", "file": "x", "directory/deep/a": "x", "tool": "x"}
CHANGE_COMMAND = (
    "echo 6 >> edit; rm -r old file directory; mkdir file new; echo y > file/a; echo y > directory; echo y > new/a;"
    "chmod +x tool; ln -s edit link"
)


class SimulatedCrash(BaseException):
    pass


async def test_delivery_interrupted_at_any_step_can_be_completed_or_undone(project, monkeypatch):
    base = await project.take_snapshot(INITIAL_FILES)
    tree_before = project.read_tree()
    commit = (await project.run_attempt(CHANGE_COMMAND)).commit
    async with project.pool.acquire_checkout(commit) as checkout:
        tree_after = project.read_tree(checkout.path)

    def wrap_with_crash(function, countdown):
        def crash_or_call_function(path, *args, **kwargs):
            if (
                not kwargs
                and ".swarm" not in str(args[0] if function.__name__ == "replace" else path)
                and not next(countdown)
            ):
                raise SimulatedCrash
            return function(path, *args, **kwargs)

        return crash_or_call_function

    for step in itertools.count():
        for commit_range, expected in (((base, commit), tree_after), ((commit, base), tree_before)):
            countdown = itertools.count(-step)
            is_finished = False
            with monkeypatch.context() as patch:
                for name in ("replace", "unlink", "rmdir", "mkdir", "chmod"):
                    patch.setattr(os, name, wrap_with_crash(getattr(os, name), countdown))
                try:
                    is_finished = bool(
                        (await deliver_changes(project.repo, project.directory, base, commit)).changed_paths
                    )
                except SimulatedCrash:
                    for changed_path, content in project.read_tree().items():
                        assert content in (tree_before.get(changed_path), tree_after.get(changed_path), "empty")
            await deliver_changes(project.repo, project.directory, *commit_range)
            assert project.read_tree() == expected
            await deliver_changes(project.repo, project.directory, commit, base)
        if is_finished:
            break
    assert step > 10


@pytest.mark.parametrize(
    ("user_command", "path"),
    [
        ("echo mine >> edit", "edit"),
        ("rm edit", "edit"),
        ("echo mine > old/gone", "old/gone"),
        ("mkdir new; echo mine > new/a", "new/a"),
        ("echo mine > directory/mine", "directory/mine"),
        ("echo mine > new", "new"),
        ("ln -s ../outside new", "new"),
        ("cp edit ../outside/edit; ln -sf ../outside/edit edit", "edit"),
    ],
)
async def test_conflicting_user_change_blocks_delivery_before_any_write(project, tmp_path, user_command, path):
    base = await project.take_snapshot(INITIAL_FILES)
    commit = (await project.run_attempt(CHANGE_COMMAND)).commit
    project.run_shell(f"mkdir ../outside; {user_command}")
    tree_before = project.read_tree()
    outside_before = project.read_tree(tmp_path / "outside")
    with pytest.raises(DeliveryBlockedError, match=path) as exception_info:
        await deliver_changes(project.repo, project.directory, base, commit)
    assert pickle.loads(pickle.dumps(exception_info.value)).paths == (path,)
    assert project.read_tree() == tree_before
    assert project.read_tree(tmp_path / "outside") == outside_before


async def test_artifact_does_not_overwrite_ignored_user_file(project):
    base = await project.take_snapshot({".gitignore": "config.local\n", "config.local": "mine"})
    result = await project.run_attempt(": > .gitignore; echo x > config.local", expected_artifacts=["config.local"])
    with pytest.raises(DeliveryBlockedError, match=r"config\.local"):
        await deliver_changes(project.repo, project.directory, base, result.commit)
    assert (project.directory / "config.local").read_text() == "mine"


async def test_delivery_keeps_file_permissions(project):
    base = await project.take_snapshot(INITIAL_FILES)
    project.run_shell("chmod 600 edit tool")
    await deliver_changes(project.repo, project.directory, base, (await project.run_attempt(CHANGE_COMMAND)).commit)
    assert project.get_permissions("edit") == 0o600
    assert project.get_permissions("tool") == 0o700


async def test_delivery_returns_removed_modes_and_undo_restores_them(project):
    base = await project.take_snapshot({"private/key": "key", "moved": "content"})
    project.run_shell("chmod 700 private; chmod 600 private/key; chmod 640 moved")
    commit = (await project.run_attempt("rm -r private; mv moved renamed")).commit

    delivery = await deliver_changes(project.repo, project.directory, base, commit)

    assert delivery.changed_paths == ("moved", "private/key", "renamed")
    assert delivery.removed_path_modes == {"private/": 0o700, "private/key": 0o600, "moved": 0o640}
    assert project.get_permissions("renamed") == 0o640

    await deliver_changes(project.repo, project.directory, commit, base, delivery.removed_path_modes)

    assert project.get_permissions("private") == 0o700
    assert project.get_permissions("private/key") == 0o600
    assert project.get_permissions("moved") == 0o640


async def test_later_user_edits_are_merged_or_reported_as_conflicts(project):
    base = await project.take_snapshot(INITIAL_FILES)
    commit = (await project.run_attempt("echo 6 >> edit")).commit
    project.write_files({"edit": "one\n2\n3\n4\n5\n"})
    await deliver_changes(
        project.repo, project.directory, *await merge_with_workspace(project.repo, project.directory, base, commit)
    )
    assert (project.directory / "edit").read_text() == "one\n2\n3\n4\n5\n6\n"
    project.write_files({"edit": "mine"})
    assert await merge_with_workspace(project.repo, project.directory, base, commit) == MergeConflict(("edit",))


async def deliver_branch(repo, workspace, user_head, base, commit, name):
    user_git = open_user_git(workspace, {})
    tip = await write_commits(repo, user_git, BranchBase(user_head, base), [BranchCommit(commit, "Change", 0)])
    update_branch(user_git, name, tip, allow_existing=False)


async def test_branch_delivery_commits_verified_tree_and_changes_nothing_else(make_project, tmp_path):
    project = make_project(tmp_path / "top/app")
    project.write_files(INITIAL_FILES | {"crlf": b"a\r\n", "../sibling": "x"})
    project.run_shell(
        "git init -q ..; git config core.autocrlf true; git add ..; git commit -qm one; echo staged > tool;"
        "git add tool; echo y > ../sibling; for h in post-index-change reference-transaction; do"
        f" printf '#!/bin/sh\\ntouch {tmp_path}/hook_called\\n' > ../.git/hooks/$h; chmod +x ../.git/hooks/$h; done"
    )
    base = await project.take_snapshot()
    user_head = project.run_shell("git rev-parse HEAD").strip()
    commit = (await project.run_attempt(CHANGE_COMMAND + "; printf 'b\\r\\n' >> crlf")).commit
    tree_before = project.read_tree()
    git_state_before = project.run_shell("git rev-parse HEAD; cksum ../.git/index ../.git/HEAD")
    for _ in range(2):
        await deliver_branch(project.repo, project.directory, user_head, base, commit, "swarm/run")
    assert project.read_tree() == tree_before
    assert project.run_shell("git rev-parse HEAD; cksum ../.git/index ../.git/HEAD") == git_state_before
    assert not (tmp_path / "hook_called").exists()
    assert project.run_shell("git diff --name-only HEAD swarm/run~") == "app/tool\n"
    assert project.run_shell("git ls-tree -r --name-only swarm/run").split() == await project.repo.list_files(commit)
    assert project.run_shell("git show swarm/run:app/crlf swarm/run:sibling") == "a\nb\nx"
    with pytest.raises(SwarmError, match="already exists"):
        await deliver_branch(project.repo, project.directory, user_head, base, base, "swarm/run")


async def test_each_branch_commit_uses_its_own_files_and_attributes(project):
    project.write_files(INITIAL_FILES)
    project.run_shell("git init -q; git add .; git commit -qm one")
    base = await project.take_snapshot()
    write_crlf = "; printf 'a\\r\\n' > crlf"
    converted = (await project.run_attempt(f"{CHANGE_COMMAND}; echo 'crlf text' > .gitattributes{write_crlf}")).commit
    unconverted = (await project.run_attempt(f"true{write_crlf}")).commit
    commits = [BranchCommit(commit, "Change", 0) for commit in (converted, base, unconverted)]
    branch_base = BranchBase(project.run_shell("git rev-parse HEAD").strip(), base, is_committed=True)

    tip = await write_commits(project.repo, open_user_git(project.directory, {}), branch_base, commits)

    assert project.run_shell(f"git diff --name-only HEAD {tip}~") == ""
    assert project.run_shell(f"git cat-file -s {tip}~2:crlf; git cat-file -s {tip}:crlf").split() == ["2", "3"]


async def test_branch_delivery_requires_repository_but_no_initial_commit(project):
    base = await project.take_snapshot()
    commit = (await project.run_attempt("touch a")).commit
    with pytest.raises(SwarmError, match="not in a git repository"):
        await deliver_branch(project.repo, project.directory, "", base, commit, "run")
    project.run_shell("git init -q")
    with pytest.raises(SwarmError, match="is gone from"):
        await deliver_branch(project.repo, project.directory, "1" * 40, base, commit, "run")
    await deliver_branch(project.repo, project.directory, "", base, commit, "run")
    assert project.run_shell("git log --format=%s --name-only run").split() == ["Change", "a"]


@pytest.fixture
def other_file_system(tmp_path):
    if not os.access("/dev/shm", os.W_OK) or Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield directory


async def test_delivery_across_file_systems_recovers_from_full_disk(project, other_file_system, monkeypatch):
    (project.directory / ".swarm").symlink_to(other_file_system)
    base = await project.take_snapshot(INITIAL_FILES)
    project.run_shell("chmod 600 edit")
    tree_before = project.read_tree()
    commit = (await project.run_attempt(CHANGE_COMMAND + "; echo z > new/run; chmod +x new/run")).commit

    def copy_to_full_disk(source, target, **_):
        Path(target).write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", copy_to_full_disk)
        with pytest.raises(SwarmError, match="No space left"):
            await deliver_changes(project.repo, project.directory, base, commit)
    assert project.read_tree().items() <= tree_before.items()
    await deliver_changes(project.repo, project.directory, base, commit)
    async with project.pool.acquire_checkout(commit) as checkout:
        assert project.read_tree() == project.read_tree(checkout.path)
    assert project.get_permissions("edit") == 0o600
    await deliver_changes(project.repo, project.directory, commit, base)
    assert project.read_tree() == tree_before
