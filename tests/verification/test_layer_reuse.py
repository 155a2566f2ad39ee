"""What a run reuses from earlier runs and from other nodes, and what `clean` frees."""

import os
import subprocess
import threading
from contextlib import closing

import pytest

from swarm_ray.api.maintenance.clean import remove_old_runs
from swarm_ray.api.state_access import trust_state_directory
from swarm_ray.blackboard.messages import RunConfig
from swarm_ray.sandbox import select_backend
from swarm_ray.sandbox.build_cache import BuildCache, is_cache_applicable
from swarm_ray.schema.plan import Task
from swarm_ray.store import StateDirectory
from swarm_ray.verification.environment import NodeEnvironment
from swarm_ray.workspace import shared_tree
from tests.helpers import wait_until
from tests.in_process import start_run
from tests.sandbox.helpers import require_backend, write_file

__all__ = ["start_run"]

# Each execution writes another value, so two equal values come from one layer.
INSTALL_COMMAND = "cat deps.list; mkdir -p node_modules; head -c 100000 /dev/urandom > node_modules/id"


@pytest.fixture
def run_with_setup(start_run, workspace):
    """Return a function that runs one task after `setup_command`, and returns the checksum of the installed file."""
    write_file(workspace / "deps.list", "a\n")
    write_file(workspace / "src/app.js", "1\n")

    async def run_task(setup_command=INSTALL_COMMAND):
        plan = {"setup_commands": setup_command, "tasks": [{"name": "a", "command": "cksum node_modules/id"}]}
        state = await (await start_run(plan)).wait_for_end()
        assert state.status == "succeeded"
        return state.graph.tasks["a"].latest_result.summary

    return run_task


def is_removing_checkouts():
    return any(thread.name == "checkout-removal" for thread in threading.enumerate())


def count_layers(workspace):
    return len(list(StateDirectory.from_workspace(workspace).sandbox_directory.glob("layers/*/*/files")))


async def test_runs_share_one_layer_until_an_input_changes(run_with_setup, workspace, monkeypatch):
    monkeypatch.setattr(shared_tree, "MAX_COPIED_TREE_BYTES", 0)
    checksums = [await run_with_setup()]

    for path in ("src/app.js", "src/new.js"):
        write_file(workspace / path, "2\n")
    assert await run_with_setup() == checksums[0]

    for path in ("deps.list", "package.json", ".npmrc", "src/fix.patch"):
        write_file(workspace / path, "{}\n")
        checksum = await run_with_setup()
        assert checksum not in checksums
        checksums.append(checksum)
    assert count_layers(workspace) == 1


async def test_setup_that_lists_a_directory_runs_again_for_a_new_file(run_with_setup, workspace):
    command = f"{INSTALL_COMMAND}; ls src > modules.gen"
    first_checksum = await run_with_setup(command)

    write_file(workspace / "src/new.js")

    assert await run_with_setup(command) != first_checksum


async def test_live_run_has_project_files_only_where_test_runners_skip_them(start_run, workspace):
    require_backend("bubblewrap")
    write_file(workspace / "a.test.js", "1\n")
    setup_command = "mkdir dist; cp a.test.js dist; cp a.test.js ~; echo 2 >> a.test.js"
    task = {"name": "a", "command": "touch started; sleep 600"}

    await start_run({"setup_commands": setup_command, "tasks": [task]})
    await wait_until(lambda: any(workspace.glob(".swarm/**/started")))

    paths = list(workspace.glob(".swarm/**/a.test.js"))
    assert {path.parent.name for path in paths} == {"tree", "dist", "home", "modified"}
    assert all("node_modules" in path.parts for path in paths)


async def test_clean_keeps_only_latest_layer_and_reports_freed_space(run_with_setup, workspace, monkeypatch):
    monkeypatch.setattr(shared_tree, "MAX_COPIED_TREE_BYTES", 0)
    for index in range(2):
        await run_with_setup(f"{INSTALL_COMMAND} # {index}")
    trust_state_directory(workspace)
    state_directory = StateDirectory.from_workspace(workspace)
    await wait_until(lambda: not any(workspace.glob(".swarm/slots/*/[0-9]*/index")) and not is_removing_checkouts())

    def get_used_bytes():
        paths = {state_directory.path, state_directory.cache_directory}
        return 1024 * int(subprocess.check_output(["du", "-skc", *paths]).split()[-2])

    assert count_layers(workspace) == 2
    initial_bytes = get_used_bytes()
    cleanup = await remove_old_runs(workspace, keep_count=5)
    assert count_layers(workspace) == 1
    assert cleanup.freed_bytes == pytest.approx(initial_bytes - get_used_bytes(), rel=0.1)
    assert not list(state_directory.slots_directory.glob("**/app.js"))


async def test_checkout_on_another_node_has_history_without_withheld_files(start_run, workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    script = "git init -q; echo 1 > key; git add .; git commit -qm first; git rm -q key; touch a; git add a"
    identity = {f"GIT_{role}_{field}": "user" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")}
    subprocess.run(f"{script}; git commit -qm second", shell=True, cwd=workspace, env=os.environ | identity, check=True)
    summaries = []

    for grants in ({}, {}, {"expose": ["key"]}):
        plan = {"tasks": [{"name": "a", "command": "git log --format=%s --name-only | xargs"}]} | grants
        run = await start_run(plan, roles=("leader", "pm", "auditor"))
        run.start_worker("executor", node_id="remote-node")
        summaries.append((await run.wait_for_end()).graph.tasks["a"].latest_result.summary)

    assert summaries == ["second a key first key", "second a key first key", "second a first"]


async def test_only_checks_of_snapshot_write_compiler_cache(start_run, workspace, cold_environ, tmp_path):
    if not select_backend("auto").supports_overlays:
        pytest.skip("needs a bubblewrap with overlays")
    write_file(tmp_path / "bin/go", "#!/bin/sh\n", 0o755)
    write_file(workspace / "main.go")
    run = await start_run([{"name": "a", "command": "touch new"}])
    state = await run.wait_for_end()
    environ = cold_environ | {"PATH": f"{tmp_path}/bin:{cold_environ['PATH']}"}
    node = NodeEnvironment(
        lambda: RunConfig.from_state(state), workspace, StateDirectory.from_workspace(workspace), environ
    )

    async def add_cache_entry(commit, name):
        task = Task(name="check", verification_commands=f"touch $GOCACHE/{name}; ls $GOCACHE | grep entry | xargs")
        return (await node.run_checks(task, commit))[0].output

    with closing(node.checkouts):
        await add_cache_entry(node.snapshot, "entry1")
        assert await add_cache_entry(state.graph.head_commit, "entry2") == "entry1 entry2"
        assert await add_cache_entry(state.graph.head_commit, "entry3") == "entry1 entry3"


@pytest.mark.parametrize(
    ("paths", "expected_programs"),
    [(["main.go"], ["go"]), (["main.go", "include/a.h"], ["ccache"]), (["app.py"], [])],
)
def test_compiler_caches_apply_by_source_files(paths, expected_programs):
    assert [program for program in ("go", "ccache") if is_cache_applicable(program, paths)] == expected_programs


def test_partly_created_build_cache_is_unused_until_it_is_completed(tmp_path):
    (tmp_path / "cache/go").mkdir(parents=True)

    assert not BuildCache(tmp_path / "cache", ("go",)).prepare_directory()
    assert BuildCache(tmp_path / "cache", ("go",), is_writable=True).prepare_directory()
    assert (tmp_path / "cache/go/testexpire.txt").exists()
