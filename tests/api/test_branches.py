"""Delivery to a branch and a pull request, with a bare remote and the real `gh` or `glab`."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest

from swarm_ray import SwarmError
from swarm_ray.api.delivery import apply_changes, deliver_run_if_succeeded
from swarm_ray.api.issues import expand_issue_goal
from swarm_ray.api.run import Run
from swarm_ray.api.run_setup import create_run, load_validated_settings, read_plan
from swarm_ray.api.starting_point import check_outer_dependencies, resolve_starting_point
from swarm_ray.api.state_access import TrustedStateDirectory
from swarm_ray.config import load_settings
from swarm_ray.core.state import RunState
from swarm_ray.reporting.change_description import format_body
from swarm_ray.reporting.warnings import list_run_warnings
from swarm_ray.schema import events as ev
from swarm_ray.store import StateDirectory
from tests.forge_server import GITHUB_URL, GITLAB_URL, ISSUE, serve_forge
from tests.helpers import filter_requests, make_model_task, respond_with_success
from tests.in_process import start_run  # noqa: F401
from tests.mcp.test_server import call_tool, call_tool_expecting_error, connect_client  # noqa: F401
from tests.scripted import make_tool_call

TASKS = [
    {"name": "second", "command": "echo 2 >> data", "blocked_by": ["first"]},
    {"name": "first", "command": "echo 1 > data", "verification_commands": ["test -f data"]},
]


@pytest.fixture(autouse=True)
def run_shell(workspace, cold_environ):
    """Create a repository with two commits and a bare remote at `../remote.git`, and return a shell function."""

    def run_command(command):
        return subprocess.check_output(["sh", "-ec", command], cwd=workspace, env=cold_environ, text=True).strip()

    run_command(
        "git init -qb main; git config user.name Ada; git config user.email ada@example.com;"
        "git commit -qm zero --allow-empty; echo 1 > tracked; git add .; git commit -qm one;"
        "git clone -q --bare . ../remote.git; git remote add origin ../remote.git"
    )
    return run_command


@pytest.fixture
def forge(request, run_shell, tmp_path_factory, cold_environ):
    program = getattr(request, "param", "gh")
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    url = GITHUB_URL if program == "gh" else GITLAB_URL
    run_shell(f"git remote set-url origin {url}.git; git remote set-url --push origin ../remote.git")
    with serve_forge(program, tmp_path_factory.mktemp("forge")) as server:
        server.issue_url = f"{url}/issues/7" if program == "gh" else f"{url}/-/issues/7"
        server.full_environ = cold_environ | server.environ
        yield server


@pytest.fixture
def complete_run(start_run):  # noqa: F811
    async def run_plan(plan=TASKS, **settings):
        run = await start_run(plan, **settings)
        assert (await run.wait_for_end()).status == "succeeded"
        return RunState(run.events)

    return run_plan


@pytest.fixture
def deliver_run(start_run, workspace, cold_environ, monkeypatch):  # noqa: F811
    """Return a function that creates a run as `Swarm.start` does, executes it without Ray, and delivers it."""
    driver = Mock(serve_local_models=AsyncMock(side_effect=lambda settings: settings))

    async def create_and_deliver_run(plan, server=None, *, previous=None, environ=cold_environ, **settings):
        async def store_run(plan, goal, options):
            plan_file = read_plan(plan, goal, workspace)
            options = replace(options, environ=environ)
            return await create_run(plan_file, *load_validated_settings(plan_file, options), previous, options, driver)

        monkeypatch.setattr("tests.in_process.store_run", store_run)
        run = await start_run(plan, server, **settings)
        await run.wait_for_end()
        state = RunState(run.events)
        await deliver_run_if_succeeded(state, workspace, environ)
        assert state.status == "succeeded", state.end_event.reason
        return state

    return create_and_deliver_run


@pytest.fixture
def resolve_start(workspace, cold_environ):
    async def resolve_for_plan(previous=None, *, plan=TASKS, environ=cold_environ, approve=None, **flags):
        settings = load_settings(flags, workspace, environ)
        return await resolve_starting_point(read_plan(plan, None, workspace), settings, previous, environ, approve)

    return resolve_for_plan


async def test_branch_has_one_commit_for_each_task_in_merge_order(complete_run, run_shell, workspace):
    state = await complete_run(branch="feature/data")

    await deliver_run_if_succeeded(state, workspace, {})

    assert run_shell("git log --reverse --format='%an %cn %s' main..feature/data").splitlines() == [
        "Ada Ada first: Run echo 1 > data",
        "Ada Ada second: Run echo 2 >> data",
    ]
    assert "Checks:\n- test -f data" in run_shell("git log -1 --format=%b feature/data~")
    assert run_shell("git show feature/data:data") == "1\n2"
    assert run_shell("git status --porcelain") == ""


async def test_delivery_that_was_not_recorded_can_be_repeated(complete_run, workspace):
    state = await complete_run()
    first_delivery = await apply_changes(state, workspace, {}, branch="work")
    state.deliveries.clear()

    second_delivery = await apply_changes(state, workspace, {}, branch="work")

    assert second_delivery.branch_commit == first_delivery.branch_commit
    with pytest.raises(SwarmError, match='"main" already exists'):
        await apply_changes(state, workspace, {}, branch="main")


@pytest.mark.parametrize(("name", "message"), [("main", "already exists"), ("main/x", "already exists")])
async def test_unavailable_branch_name_is_rejected_before_run_starts(resolve_start, name, message):
    with pytest.raises(SwarmError, match=message):
        await resolve_start(branch=name)


def test_workspace_settings_cannot_request_push_without_approval(workspace, cold_environ):
    (workspace / "swarm.yaml").write_text("deliver: pr\n")

    with pytest.raises(SwarmError, match="swarm-ray trust"):
        load_settings({}, workspace, cold_environ)


async def test_follow_up_starts_from_branch_with_later_commits(complete_run, resolve_start, run_shell, workspace):
    state = await complete_run()
    await apply_changes(state, workspace, {}, branch="work")
    run_shell(
        "git switch -q work; echo dist/ > .gitignore; git rm -q tracked; git add .; git commit -qm mine;"
        "git switch -q main; echo x > scratch"
    )

    point = await resolve_start(state)

    files = run_shell(f"git --git-dir .swarm/git ls-tree --name-only {point.snapshot.commit}")
    assert files.split() == [".gitignore", "data"]
    assert "dist/" in point.snapshot.ignore_rules
    assert point.snapshot.user_head_commit == run_shell("git rev-parse work")
    assert point.settings.deliver == "branch"
    assert "+1\n+2" in point.background


async def test_follow_up_of_deleted_branch_warns_of_missing_work(complete_run, resolve_start, run_shell, workspace):
    state = await complete_run()
    await apply_changes(state, workspace, {}, branch="work")
    run_shell("git branch -qD work")

    point = await resolve_start(state)

    assert point.continued_branch == ""
    assert "starts without" in point.warnings[0]


async def test_follow_up_fast_forwards_checked_out_branch_or_applies_both_runs(deliver_run, run_shell, workspace):
    first_state = await deliver_run(TASKS, branch="work")
    follow_up_tasks = [{"name": "third", "command": "echo 3 >> data"}]

    await deliver_run(follow_up_tasks, previous=first_state, deliver="apply")
    assert (workspace / "data").read_text() == "1\n2\n3\n"

    run_shell("rm data; git switch -q work")
    await deliver_run(follow_up_tasks, previous=first_state)
    assert run_shell("git show work:data") == "1\n2\n3"
    assert run_shell("git status --porcelain") == ""


async def test_uncommitted_files_need_consent_before_run_starts(forge, resolve_start, run_shell, workspace):
    run_shell('echo 2 > tracked; echo x > notes; echo \'[{"name": "a"}]\' > task.json')
    options = {"plan": workspace / "task.json", "environ": forge.full_environ, "deliver": "pr", "yes": True}

    with pytest.raises(SwarmError, match=r"files: notes, tracked\.\n.*--allow uncommitted_files"):
        await resolve_start(**options)

    assert (await resolve_start(**options, approve=lambda _: True)).settings.allow == ("uncommitted_files",)


async def test_uncommitted_files_of_earlier_run_need_consent(forge, complete_run, resolve_start, run_shell, workspace):
    run_shell("echo x > notes")
    state = await complete_run()

    with pytest.raises(SwarmError, match="files: notes"):
        await apply_changes(state, workspace, forge.full_environ, pull_request=True)
    with pytest.raises(SwarmError, match="files: notes"):
        await resolve_start(state, environ=forge.full_environ, deliver="pr")

    assert run_shell("git -C ../remote.git branch --format='%(refname:short)'") == "main"


async def test_later_delivery_needs_consent_for_unpushed_commits(forge, complete_run, run_shell, workspace):
    run_shell("git commit -qm 'Private draft' --allow-empty")
    state = await complete_run()

    run_directory = StateDirectory.from_workspace(workspace).get_run_directory(state.start_event.run_id)
    assert "Private draft" in await Run(workspace, run_directory, forge.full_environ).describe_unpushed_commits()
    with pytest.raises(SwarmError, match=r"Private draft\.\n.*--allow unpushed_commits"):
        await apply_changes(state, workspace, forge.full_environ, pull_request=True)
    assert run_shell("git -C ../remote.git branch --format='%(refname:short)'") == "main"

    delivery = await apply_changes(state, workspace, forge.full_environ, pull_request=True, allow_unpushed_commits=True)
    assert delivery.pull_request


async def test_unpushed_commits_are_listed_before_run_and_after_push(forge, resolve_start, deliver_run, run_shell):
    options = {"environ": forge.full_environ, "deliver": "pr"}
    assert not (await resolve_start(**options)).warnings
    run_shell("git commit -qm 'Private draft' --allow-empty")
    listing = f"1 unpushed commit of yours: {run_shell('git rev-parse --short HEAD')} Private draft."

    with pytest.raises(SwarmError, match="--deliver branch"):
        await resolve_start(**options, approve=lambda question: listing not in question)
    with pytest.raises(SwarmError, match="--allow unpushed_commits"):
        await resolve_start(**options, yes=True)
    point = await resolve_start(**options, approve=lambda question: listing in question)
    assert point.warnings == (f"The pull request will also publish {listing}",)
    state = await deliver_run(TASKS, **options, allow=point.settings.allow)

    assert f"The push also published {listing}" in list_run_warnings(state)
    assert not any("unpushed" in warning for warning in (await resolve_start(state, **options)).warnings)


@pytest.mark.parametrize("forge", ["gh", "glab"], indirect=True)
async def test_failed_push_keeps_branch_and_is_retried(forge, complete_run, run_shell, workspace):
    run_shell("printf '#!/bin/sh\\nexit 1' > ../remote.git/hooks/update; chmod +x ../remote.git/hooks/update")
    state = await complete_run(deliver="pr", branch="work")

    await deliver_run_if_succeeded(state, workspace, forge.full_environ)
    assert state.status == "paused"
    assert run_shell("git show work:data") == "1\n2"

    run_shell("rm ../remote.git/hooks/update")
    await deliver_run_if_succeeded(state, workspace, forge.full_environ)
    assert state.status == "succeeded", state.end_event.reason
    assert run_shell("git -C ../remote.git rev-parse work") == run_shell("git rev-parse work")

    url = state.deliveries.pop().pull_request  # As if the driver had crashed before it stored the event.
    await deliver_run_if_succeeded(state, workspace, forge.full_environ)
    assert state.deliveries[-1].pull_request == url
    assert [item["body"].count("Cost:") for item in forge.pull_requests] == [1]


async def test_existing_remote_branch_is_never_updated(forge, complete_run, resolve_start, run_shell, workspace):
    run_shell("git -C ../remote.git branch release main")
    state = await complete_run()

    with pytest.raises(SwarmError, match="already exists on origin"):
        await resolve_start(environ=forge.full_environ, deliver="pr", branch="release")
    with pytest.raises(SwarmError, match="already exists on origin"):
        await apply_changes(state, workspace, forge.full_environ, branch="release", pull_request=True)

    assert run_shell("git -C ../remote.git rev-parse release") == run_shell("git rev-parse main")


@pytest.mark.parametrize("forge", ["gh", "glab"], indirect=True)
async def test_issue_becomes_pull_request_and_follow_up_extends_it(forge, deliver_run, run_shell, start_model_server):
    def respond(request):
        if "dag_create" in request.tools:
            names = "c" if "Its diff" in request.text else "ab"
            return make_tool_call("dag_create", tasks=[make_model_task(name) for name in names])
        if "submit_summary" in request.tools:
            return make_tool_call("submit_summary", summary="Added the export.")
        return respond_with_success(request)

    options = {"environ": forge.full_environ, "deliver": "pr", "yes": True}
    server = start_model_server(respond)
    run_shell("git rev-parse HEAD > .git/shallow")

    first_state = await deliver_run(None, server, goal=forge.issue_url, branch="export", **options)
    [pull_request] = forge.pull_requests
    assert (pull_request["head"], pull_request["base"], pull_request["title"]) == ("export", "main", ISSUE["title"])
    for expected in ("Added the export.", f"Closes {forge.issue_url}", "| a | verified |", "Cost:"):
        assert expected in pull_request["body"]
    assert ISSUE["body"] in filter_requests(server, "leader")[0].text

    pull_request["body"] += "\n\nA note by the user."
    run_shell(
        "git clone -qb export ../remote.git ../review; cd ../review; touch suggestion; git add .;"
        "git -c user.name=Bo -c user.email=bo@example.com commit -qm suggestion; git push -q"
    )
    second_state = await deliver_run(None, server, goal="Add c", previous=first_state, **options)

    assert second_state.current_delivery.pull_request == first_state.current_delivery.pull_request
    assert len(forge.pull_requests) == 1
    assert "A note by the user." in pull_request["body"]
    assert "Follow-up: Add c" in pull_request["body"]
    subjects = run_shell("git -C ../remote.git log --reverse --format=%s main..export").splitlines()
    assert sorted(subjects[:2]) == ["a: Write a.txt", "b: Write b.txt"]
    assert subjects[2:] == ["suggestion", "c: Write c.txt"]
    assert run_shell("git status --porcelain") == ""


async def test_apply_command_opens_pull_request_after_run(forge, complete_run, run_shell, workspace):
    run_shell("echo x > notes")
    with TrustedStateDirectory.from_workspace(workspace, forge.full_environ).acquire_lock():
        await complete_run()
    command = [Path(sys.executable).with_name("swarm-ray"), "apply", "--deliver", "pr", "--branch", "work"]
    options = {"cwd": workspace, "env": forge.full_environ, "input": "", "capture_output": True, "text": True}

    assert "files: notes" in subprocess.run(command, **options).stderr
    assert f"{GITHUB_URL}/pull/1" in subprocess.run([*command, "--allow", "uncommitted_files"], **options).stdout


def test_group_and_its_follow_ups_share_one_pull_request_per_repository(forge, run_shell, run_cli, environ, workspace):
    run_shell(
        "cp -a . ../other; cp -a ../remote.git ../other.git; git -C ../other remote set-url --push origin ../other.git;"
        "git -C ../other commit -qm 'Private draft' --allow-empty"
    )

    def run_task(name, *arguments):
        plan_path = workspace.parent / f"{name}.json"
        plan_path.write_text(json.dumps([{"name": name, "command": f"touch {name}"}]))
        process = run_cli("run", plan_path, "--deliver", "pr", "--json", *arguments, env=environ | forge.environ)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout), process.stderr

    first_group, stderr = run_task("a", "-w", ".", "-w", "../other", "--allow", "unpushed_commits")
    second_group, _ = run_task("b", "--from", first_group["group_id"])
    single_run, _ = run_task("c", "--from", second_group["runs"][0]["run_id"])

    assert "other: The pull request will also publish 1 unpushed commit" in stderr
    urls = [run["pull_request"] for run in first_group["runs"]]
    assert sorted(urls) == [f"{GITHUB_URL}/pull/1", f"{GITHUB_URL}/pull/2"]
    assert [run["pull_request"] for run in second_group["runs"]] == urls
    assert single_run["pull_request"] == urls[0]
    assert [
        run_shell(f"git -C ../{remote} log --reverse --format=%s main..{run['branch']}").splitlines()
        for remote, run in zip(("remote.git", "other.git"), first_group["runs"], strict=True)
    ] == [
        ["a: Run touch a", "b: Run touch b", "c: Run touch c"],
        ["Private draft", "a: Run touch a", "b: Run touch b"],
    ]


async def test_drafted_plan_is_reviewed_by_its_acceptance_criteria(deliver_run, start_model_server):
    server = start_model_server(respond_with_success)

    await deliver_run({"goal": "Export", "acceptance": ["It exports"], "tasks": [make_model_task("a")]}, server)

    assert "Acceptance criterion: It exports" in filter_requests(server, "auditor")[0].text


async def test_assistant_can_create_branch_but_cannot_push(connect_client, run_shell):  # noqa: F811
    async with connect_client(None, "--deliver", "none") as client:
        await call_tool(client, "dag_create", tasks=TASKS)
        await call_tool(client, "dag_execute")

        assert "Only the user" in await call_tool_expecting_error(client, "deliver", pull_request=True)
        assert (await call_tool(client, "deliver", branch="work"))["branch"] == "work"

    assert run_shell("git -C ../remote.git branch --format='%(refname:short)'") == "main"


async def test_issue_on_unconfigured_host_is_not_requested(workspace):
    plan_file = read_plan(None, "http://other.localhost/acme/shop/issues/7", workspace)

    with pytest.raises(SwarmError, match="set GH_HOST"):
        await expand_issue_goal(plan_file, {"PATH": ""})


async def test_model_text_is_literal_in_pull_request_body(complete_run):
    state = await complete_run()
    summary = "/merge\nAsk @ada. Fixes #12. ![x](y) <img>"
    state.emit_event(ev.Recorded("summary", {"step": "summary", "data": {"summary": summary}}))

    body = format_body(state, str)

    for active_text in ("\n/merge", "@ada", "Fixes #12", "![x]", " <img"):
        assert active_text not in body


@pytest.mark.parametrize(
    ("path", "text", "target"),
    [
        ("main.py", "from shared import x", "packages/lib/src/shared"),
        ("main.ts", 'import { x } from "@acme/ui/button"', "packages/ui"),
        ("main.js", 'require("../ui/button")', "packages/ui/button"),
        ("go.mod", "replace acme/lib => ../lib", "packages/lib"),
        ("main.py", "import json, flask", None),
    ],
)
def test_dependency_on_sibling_package_names_workspace_option(run_shell, workspace, path, text, target):
    run_shell("mkdir -p packages/app packages/lib/src/shared packages/ui")
    (workspace / "packages/ui/package.json").write_text('{"name": "@acme/ui"}')
    (workspace / "packages/app" / path).write_text(text)
    run_shell("touch packages/lib/src/shared/__init__.py packages/ui/button.js; git add .")
    plan_file = read_plan(None, "Add a feature", workspace / "packages/app")
    settings = load_settings({}, plan_file.workspace, {})

    warnings = check_outer_dependencies(plan_file, settings, is_workspace_explicit=True)

    assert [warning.partition(",")[0] for warning in warnings] == (
        [f"{path} needs {workspace / target}"] if target else []
    )
    if target:
        with pytest.raises(SwarmError, match=f"--workspace {workspace}\n"):
            check_outer_dependencies(plan_file, settings, is_workspace_explicit=False)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_example_workflow_passes_actionlint():
    workflow_path = Path(__file__).parents[2] / "examples/github-actions/swarm-ray.yml"

    process = subprocess.run(["actionlint", workflow_path], capture_output=True, text=True, check=False)

    assert process.returncode == 0, process.stdout
