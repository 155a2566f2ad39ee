"""Conflicts that are resolved with no model, and those that must return to the task."""

import json
import shutil

import pytest

from swarm_ray.schema import events as ev
from tests.helpers import filter_events, filter_requests, make_write_call, select_turn_reply, wait_until
from tests.scripted import make_tool_call


async def read_merged_file(run, path):
    return (await run.live_run.repo.read_file(run.state.graph.head_commit, path)).decode()


def list_return_reasons(run):
    return [event.setback for event in filter_events(run, ev.Returned)]


async def test_tasks_that_add_to_changelog_need_one_conversation_each(start_run, start_model_server, workspace):
    (workspace / "CHANGELOG.md").write_text("# Changes\n")
    names = ["a", "b", "c", "d"]
    server = start_model_server(
        lambda request: select_turn_reply(request, make_write_call("CHANGELOG.md", f"# Changes\n{request.task}\n"))
    )
    tasks = [{"name": name, "description": "Add a line.", "writable_files": "CHANGELOG.md"} for name in names]

    run = await start_run(tasks, server)

    assert (await run.wait_for_end()).status == "succeeded"
    assert sorted((await read_merged_file(run, "CHANGELOG.md")).splitlines()[1:]) == names
    assert len(filter_requests(server, "executor")) == 2 * len(names)


@pytest.mark.parametrize(
    ("lines", "checks", "expected_reasons"),
    [
        (("a=1", "b=2"), ('test "$a" = 1', 'test "$b" = 2'), []),
        (("a=1", "b=2"), ('test "$a" = 1', "true"), ["conflict"]),
        (("x=1; a=1", "x=2; b=2"), ('test "$a" = 1', 'test "$b" = 2'), ["conflict"]),
    ],
    ids=["both checked", "one side unchecked", "name defined twice"],
)
async def test_insertions_in_code_are_kept_only_if_checked_and_distinct(
    start_run, workspace, lines, checks, expected_reasons
):
    (workspace / "values.sh").write_text("# Values\n")
    tasks = [
        {"name": name, "command": f"echo '{line}' >> values.sh", "verification_commands": [f". ./values.sh; {check}"]}
        for name, line, check in zip("ab", lines, checks, strict=True)
    ]

    run = await start_run(tasks)

    assert (await run.wait_for_end()).status == "succeeded"
    assert list_return_reasons(run) == expected_reasons
    assert sorted((await read_merged_file(run, "values.sh")).splitlines()[1:]) == sorted(lines)


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
@pytest.mark.parametrize(
    ("rerun_setup", "extra_packages", "expected_reasons"),
    [(True, {}, []), (False, {}, ["conflict"]), (True, {"node_modules/x": {"version": "2.0.0"}}, ["conflict"])],
    ids=["reproducible", "no setup rerun", "version only in the lock file"],
)
async def test_lock_file_is_regenerated_if_nothing_is_lost(
    start_run, workspace, rerun_setup, extra_packages, expected_reasons
):
    (workspace / "package.json").write_text('{"name": "root", "workspaces": ["packages/*"]}\n')
    (workspace / "package-lock.json").write_text("{}\n")
    (workspace / ".npmrc").write_text("offline=true\n")
    tasks = []
    for name in "ab":
        manifest = json.dumps({"name": name, "version": "1.0.0"})
        link = {f"node_modules/{name}": {"resolved": f"packages/{name}", "link": True}}
        packages = {f"packages/{name}": {"version": "1.0.0"}} | link | extra_packages
        lock = json.dumps({"lockfileVersion": 3, "packages": packages})
        command = f"mkdir -p packages/{name}; echo '{manifest}' > packages/{name}/package.json"
        tasks.append({"name": name, "command": f"{command}; echo '{lock}' > package-lock.json"})

    run = await start_run(tasks, rerun_setup=rerun_setup)
    await run.wait_for_end()

    assert list_return_reasons(run) == expected_reasons
    packages = json.loads(await read_merged_file(run, "package-lock.json"))["packages"]
    assert ({"packages/a", "packages/b"} <= packages.keys()) == (not expected_reasons)


async def test_ignored_file_that_model_wrote_survives_conflict(start_run, start_model_server, workspace):
    (workspace / ".gitignore").write_text("scratch/\n")
    (workspace / "a.txt").write_text("old\n")
    replies = [
        make_write_call("scratch/plan", "my plan\n"),
        make_write_call("a.txt", "mine\n"),
        "Done.",
        make_tool_call("run_command", command="cat scratch/plan > a.txt"),
        "Done.",
    ]

    async def respond_to_request(request):
        await wait_until(lambda: runs and runs[0].state.graph.merges)
        return replies[request.turn]

    runs = []
    tasks = [{"name": "a", "description": "Edit a.txt."}, {"name": "other", "command": "echo theirs > a.txt"}]
    run = await start_run(tasks, start_model_server(respond_to_request))
    runs.append(run)
    state = await run.wait_for_end()

    assert list_return_reasons(run) == ["conflict"]
    assert await read_merged_file(run, "a.txt") == "my plan\n"
    assert "scratch/plan" not in await run.live_run.repo.list_files(state.graph.head_commit)
