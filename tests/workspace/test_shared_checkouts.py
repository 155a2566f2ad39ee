"""Checkouts of a large snapshot, which share one tree."""

import os
import random
from contextlib import AsyncExitStack

import pytest

from swarm_ray.sandbox import Sandbox
from swarm_ray.schema.plan import Grants
from swarm_ray.utils.errors import RefusedError
from swarm_ray.utils.overlay_mount import can_mount_overlays
from swarm_ray.workspace import FileOperations, checkout_pool, shared_tree
from tests.sandbox.helpers import require_backend

LARGE_FILE_BYTES = 5 * 2**20
FILES = {"app.py": "1\n", "pkg/a.py": "a\n", "pkg/deep/b.py": "b\n", "pkg.txt": "text\n"}


@pytest.fixture
async def base(project, tmp_path, monkeypatch):
    """The commit of a snapshot whose checkouts are overlays."""
    if not can_mount_overlays(tmp_path):
        pytest.skip("needs overlays in a user namespace")
    monkeypatch.setattr(shared_tree, "MAX_COPIED_TREE_BYTES", 0)
    return await project.take_snapshot(FILES)


@pytest.fixture
def run_command(project):
    require_backend("bubblewrap")
    sandbox = Sandbox("bubblewrap", project.directory, project.directory / ".swarm/sandbox", os.environ)

    async def run_in_sandbox(command, checkout, **options):
        return await sandbox.run(command, checkout.path, grants=Grants(), timeout=60, **options)

    run_in_sandbox.backend = sandbox.backend
    return run_in_sandbox


@pytest.mark.parametrize("git_command", ["true", "git init -q; git add .; git commit -qm first"])
@pytest.mark.usefixtures("base")
async def test_state_directory_holds_two_copies_for_any_checkout_count(project, git_command):
    project.write_files({"large.bin": random.Random(1).randbytes(LARGE_FILE_BYTES)})
    project.run_shell(git_command)
    commit = await project.take_snapshot()

    async with AsyncExitStack() as stack:
        for _ in range(4):
            checkout = await stack.enter_async_context(project.pool.acquire_checkout(commit))
        used_bytes = 1024 * int(project.run_shell("du -sk .swarm").split()[0])
        project.run_shell("git cat-file blob HEAD:large.bin | cmp - large.bin", checkout.path)

    assert used_bytes < 2.5 * LARGE_FILE_BYTES


async def test_sandboxed_writes_reach_only_their_own_checkout(project, base, run_command):
    async with project.pool.acquire_checkout(base) as first, project.pool.acquire_checkout(base) as second:
        FileOperations(first.path, project.directory, project.create_write_policy()).write_file("pkg/a.py", "new\n")
        result = await run_command("ln app.py link; echo 2 >> link; rm -r pkg/deep; cat pkg/a.py; git status -s", first)

        assert result.output == "new\n M app.py\n M pkg/a.py\n D pkg/deep/b.py\n?? link\n"
        assert project.read_tree(second.path) == project.read_tree()
        commit_result = await first.commit_changes(base, project.create_write_policy(), "work")
    assert commit_result.changed_paths == ("app.py", "link", "pkg/a.py", "pkg/deep/b.py")


async def test_command_with_shared_loopback_runs_in_overlay(project, base, run_command):
    async with (
        project.pool.acquire_checkout(base) as checkout,
        run_command.backend.open_shared_loopback(checkout.path, ()) as loopback,
    ):
        result = await run_command("cat app.py", checkout, loopback=loopback)

    assert result.output == "1\n"


async def test_directory_rename_fails_with_hint_and_mv_works(project, base, run_command):
    async with project.pool.acquire_checkout(base) as checkout:
        failed_result = await run_command("""python3 -c 'import os; os.rename("pkg", "lib")'""", checkout)
        await run_command("mv pkg lib; mkdir pkg; echo a > pkg/a.py", checkout)
        commit_result = await checkout.commit_changes(base, project.create_write_policy(), "work")

    assert "use `mv`" in failed_result.hint
    assert commit_result.changed_paths == ("lib/a.py", "lib/deep/b.py", "pkg/deep/b.py")


@pytest.mark.parametrize(
    "command",
    ["git mv pkg/deep lib", "set -euo pipefail; cd pkg && git mv -k deep/ ../lib", 'git mv "$PWD"/*/deep lib'],
)
async def test_git_mv_renames_committed_directory(project, base, run_command, command):
    async with project.pool.acquire_checkout(base) as checkout:
        result = await run_command(f"({command}); git status -s", checkout)
        commit_result = await checkout.commit_changes(base, project.create_write_policy(), "work")

    assert result.output == "R  pkg/deep/b.py -> lib/b.py\n"
    assert commit_result.changed_paths == ("lib/b.py", "pkg/deep/b.py")


async def test_git_mv_leaves_directory_with_mount_point_intact(project, base, run_command):
    project.write_files({"pkg/node_modules/a.js": "1\n"})

    async with project.pool.acquire_checkout(base) as checkout:
        result = await run_command("git mv pkg lib 2>/dev/null; git status -s; cat pkg/node_modules/a.js", checkout)

    assert result.output == "1\n"


@pytest.mark.parametrize("target", ["{}/app.py", "../index", "../tree/../git/HEAD"])
async def test_file_tools_refuse_symlink_that_leaves_overlay(project, base, target):
    async with project.pool.acquire_checkout(base) as checkout:
        (checkout.path / "link").symlink_to(target.format(project.directory))

        with pytest.raises(RefusedError, match="outside the workspace"):
            FileOperations(checkout.path, project.directory, None).read_file("link")


async def test_shared_tree_is_not_reset_while_another_snapshot_uses_it(project, base):
    async with project.pool.acquire_checkout(base) as old_checkout:
        commit = await project.take_snapshot({"app.py": "2\n"})
        async with project.pool.acquire_checkout(commit) as new_checkout:
            assert (new_checkout.path / "app.py").read_text() == "2\n"
        assert (old_checkout.path / "app.py").read_text() == "1\n"


async def test_next_run_repairs_and_reuses_shared_tree(project, base):
    async with project.pool.acquire_checkout(base):
        pass
    project.pool.close()
    project.run_shell(
        "echo damaged > pkg/a.py; touch stray", project.directory / ".swarm/checkouts/node_modules/shared-0/tree"
    )
    commit = await project.take_snapshot({"app.py": "2\n"})

    async with project.pool.acquire_checkout(commit) as checkout:
        assert project.read_tree(checkout.path) == project.read_tree()
    assert not (project.directory / ".swarm/checkouts/node_modules/shared-1").exists()


@pytest.mark.parametrize("max_copied_bytes", [0, LARGE_FILE_BYTES])
async def test_closed_pool_leaves_project_files_only_where_test_runners_skip_them(
    project, monkeypatch, max_copied_bytes
):
    monkeypatch.setattr(shared_tree, "MAX_COPIED_TREE_BYTES", max_copied_bytes)
    await project.take_snapshot({"a.test.js": "1\n"})
    await project.run_attempt("touch b.test.js")

    project.pool.close()

    paths = list(project.directory.glob(".swarm/**/*.test.js"))
    assert paths
    assert all("node_modules" in path.parts for path in paths)


async def test_plain_copy_replaces_upper_directory_of_killed_overlay(project, base):
    async with project.pool.acquire_checkout(base) as checkout:
        project.run_shell("rm -r app.py pkg/deep; echo 2 > pkg/a.py", checkout.path)
    checkout._mount.close()  # As at a kill, the mount and the lock end, and the files stay.
    checkout.release_lock()

    async with project.create_pool().acquire_checkout(base, is_plain_copy=True) as copy:
        assert copy.path == project.directory / ".swarm/checkouts/0/tree"
        assert project.read_tree(copy.path) == project.read_tree()
    async with project.create_pool().acquire_checkout(base) as overlay:
        assert project.read_tree(overlay.path) == project.read_tree()


async def test_pool_hides_only_unlocked_trees_of_other_processes(project):
    commit = await project.take_snapshot({"a.test.js": "1\n"})
    project.write_files({".swarm/checkouts/7/tree/a.test.js": "1\n"})

    async with project.pool.acquire_checkout(commit) as checkout, project.create_pool().acquire_checkout(commit):
        assert (checkout.path / "a.test.js").exists()
        assert (project.directory / ".swarm/checkouts/7/node_modules/a.test.js").exists()


@pytest.mark.parametrize("has_reflinks", [False, True])
async def test_checkouts_work_without_overlays(project, monkeypatch, has_reflinks):
    monkeypatch.setattr(shared_tree, "MAX_COPIED_TREE_BYTES", 0)
    monkeypatch.setattr(checkout_pool, "can_mount_overlays", lambda _: False)
    monkeypatch.setattr(shared_tree, "can_create_reflinks", lambda _: has_reflinks)
    await project.take_snapshot(FILES)

    assert (await project.run_attempt("echo 2 >> app.py; git mv pkg/deep lib")).changed_paths == (
        "app.py",
        "lib/b.py",
        "pkg/deep/b.py",
    )
    assert (await project.run_attempt("true")).changed_paths == ()
    assert (project.directory / ".swarm/checkouts/node_modules/shared-0").exists() == has_reflinks
