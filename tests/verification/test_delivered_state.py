"""The checks that verify a run see the same project as the user does after delivery."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from swarm_ray.api.delivery import apply_changes
from swarm_ray.sandbox import setup_inputs
from tests.helpers import make_model_task, make_write_call, select_turn_reply
from tests.in_process import start_run

__all__ = ["start_run"]

BUILD_COMMAND = "mkdir -p dist && cat src/*.sh > dist/app.sh && bash -n dist/app.sh"
# A setup command gets this variable only when it runs without the network.
ONLINE_BUILD_COMMAND = f'test -z "$UV_OFFLINE" && {BUILD_COMMAND}'
MAKEFILES = {
    "explicit rule": "OUT = value.txt\ncheck: $(OUT)\n\tgrep -q $(WORD) $(OUT)\n$(OUT): value.in\n\tcp $< $@\n",
    "pattern rule": "check: value.txt\n\tgrep -q $(WORD) value.txt\n%.txt: %.in\n\tcp $< $@\n",
}


@pytest.fixture
def write_files(workspace):
    def write(files):
        for path, content in files.items():
            (workspace / path).parent.mkdir(parents=True, exist_ok=True)
            (workspace / path).write_text(content)

    return write


@pytest.fixture
def run_task(start_run):
    """Return a function that runs one command task with one check, and delivers it."""

    async def run(command, check, setup_command=None, **settings):
        task = {"name": "a", "command": command, "verification_commands": check, "max_attempts": 1}
        plan = {"tasks": [task]} | ({"setup_commands": setup_command} if setup_command else {})
        return await (await start_run(plan, **settings)).deliver_work()

    return run


@pytest.mark.parametrize(
    ("command", "expected_word", "expected_status"),
    [
        ("echo 'echo new' > src/a.sh", "new", "succeeded"),
        ("echo 'echo new' > src/a.sh", "old", "failed"),
        ("echo 'if' > src/b.sh", "old", "failed"),
        ("rm src/a.sh", "old", "failed"),
    ],
)
@pytest.mark.parametrize("is_output_committed", [False, True])
async def test_setup_build_is_repeated_on_changed_sources(
    run_task, write_files, command, expected_word, expected_status, is_output_committed
):
    write_files({"src/a.sh": "echo old\n"} | ({"dist/app.sh": "echo old\n"} if is_output_committed else {}))

    state = await run_task(command, f"bash dist/app.sh | grep {expected_word}", BUILD_COMMAND)

    assert state.status == expected_status


@pytest.mark.parametrize("prefix", ["", "true pip install; true npm ci; "])
async def test_build_into_dependency_directory_is_repeated_without_access_times(
    run_task, write_files, monkeypatch, prefix
):
    monkeypatch.setattr(setup_inputs, "_records_access_time", lambda file: False)
    write_files({"schema.txt": "old\n", "README.md": "title\n"})
    setup_command = f"{prefix}mkdir -p node_modules/client && cat schema.txt > node_modules/client/index.js"

    state = await run_task("echo new > schema.txt", "grep old node_modules/client/index.js", setup_command)

    assert state.status == "failed"


async def test_setup_build_tracks_inputs_that_a_task_adds(start_run, write_files):
    write_files({"list": "a.txt\n", "a.txt": "old\n", "b.md": "old\n"})
    tasks = [
        {"name": "a", "command": "echo b.md > list", "verification_commands": "test -s output"},
        {"name": "b", "command": "echo new > b.md", "verification_commands": "grep new output", "blocked_by": "a"},
    ]

    run = await start_run({"setup_commands": "cat $(cat list) > output", "tasks": tasks})

    assert (await run.wait_for_end()).status == "succeeded"


@pytest.mark.parametrize("sandbox", ["auto", "none"])
async def test_rebuild_starts_from_installed_dependencies(run_task, write_files, workspace, sandbox):
    write_files({"src/a.sh": "echo old\n"})
    install_command = 'test -f node_modules/a/a.js || { test -z "$UV_OFFLINE" && mkdir -p node_modules/a; }'
    commands = [install_command, "echo 1 > node_modules/a/a.js", BUILD_COMMAND]

    state = await run_task("echo 'echo new' > src/a.sh", "grep new dist/app.sh", commands, sandbox=sandbox)

    assert state.status == "succeeded"
    assert [file.stat().st_nlink for file in workspace.glob(".swarm/sandbox/layers/*/*/files/*/a/a.js")] == [2, 2]


@pytest.mark.parametrize(
    ("command", "settings", "expected_status"),
    [
        ("echo 'echo new' > src/a.sh", {}, "paused"),
        ("echo 'echo new' > src/a.sh", {"rerun_setup": True}, "failed"),
        ("echo text > README.md", {}, "succeeded"),
    ],
)
async def test_build_that_needs_network_requires_permission(run_task, write_files, command, settings, expected_status):
    write_files({"src/a.sh": "echo old\n", "README.md": "title\n"})

    state = await run_task(command, "grep old dist/app.sh", ONLINE_BUILD_COMMAND, **settings)

    assert state.status == expected_status


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
@pytest.mark.parametrize("makefile", MAKEFILES)
@pytest.mark.parametrize(
    ("command", "expected_status"),
    [
        ("echo new > value.txt", "failed"),
        ("echo new > value.in; echo wrong > value.txt", "failed"),
        ("echo new > value.in; touch value.txt", "succeeded"),
        ("echo new | tee value.in value.txt", "succeeded"),
    ],
)
async def test_make_result_does_not_depend_on_file_times(run_task, write_files, makefile, command, expected_status):
    write_files({"sub/Makefile": MAKEFILES[makefile], "sub/value.in": "old\n", "sub/value.txt": "old\n"})

    state = await run_task(f"cd sub; {command}", "make -C sub WORD=new")

    assert state.status == expected_status


async def test_make_called_by_script_rebuilds_hand_edited_target(run_task, write_files):
    makefile = "check: value.txt\n\tgrep new value.txt\nvalue.txt: value.in\n\tcp $< $@\n"
    write_files({"Makefile": makefile, "value.in": "old\n", "value.txt": "old\n", "verify": "make check\n"})

    state = await run_task("echo new > value.txt", "sh verify")

    assert state.status == "failed"


async def test_ignored_source_is_delivered_with_its_importer(run_task, write_files):
    write_files({".gitignore": "lib/\n"})
    command = (
        "mkdir lib; echo 'from lib import helper' > app.py; echo 'from . import base' > lib/helper.py; "
        "touch lib/__init__.py lib/base.py lib/scratch.py"
    )

    state = await run_task(command, "true")

    assert state.deliveries[0].paths == ("app.py", "lib/__init__.py", "lib/base.py", "lib/helper.py")


async def test_ignored_source_survives_failed_attempt(start_run, start_model_server, write_files):
    write_files({".gitignore": "lib/\n"})

    def respond_to_request(request):
        if request.attempt != 1:
            return select_turn_reply(request, make_write_call("done"))
        return select_turn_reply(request, make_write_call("lib/a.js"), make_write_call("b.js", "require('./lib/a')\n"))

    task = make_model_task("a", verification_commands="test -f done", expected_artifacts=[])
    run = await start_run([task], start_model_server(respond_to_request))

    assert (await run.deliver_work()).deliveries[0].paths == ("b.js", "done", "lib/a.js")


async def test_ignored_build_output_is_not_delivered(run_task, write_files):
    write_files({".gitignore": "lib/\n", "src/a.ts": ""})

    state = await run_task("mkdir lib; touch lib/a.js; echo \"require('./lib/a')\" > cli.js", "true")

    assert state.deliveries[0].paths == ("cli.js",)


@pytest.mark.parametrize(
    ("script_name", "statement", "is_delivered"),
    [
        ("change.py", "ALTER TABLE users ADD email", True),
        ("migrate.py", "INSERT INTO users VALUES (1)", True),
        ("use.py", "INSERT INTO users VALUES (1)", False),
    ],
)
async def test_database_is_delivered_only_if_migrated(run_task, workspace, script_name, statement, is_delivered):
    with closing(sqlite3.connect(workspace / "app.db")) as connection:
        connection.executescript("PRAGMA journal_mode=WAL; CREATE TABLE users (name)")
    script = f'import sqlite3; db = sqlite3.connect("app.db"); db.executescript("{statement}"); db.close()'

    state = await run_task(f"echo '{script}' > {script_name}; python3 {script_name}", "true")

    assert ("app.db" in state.deliveries[0].paths) == is_delivered


@pytest.mark.parametrize(
    ("command", "check"),
    [
        ("echo 'if' > a.sh", "bash -n a.sh &> /dev/null"),
        ("echo 'if' > a.sh", "if [[ -f a.sh ]]; then bash -n a.sh; fi"),
        ("echo 'if' > a.sh", "(bash -n a.sh | tee log)"),
        ("echo 'trailing space ' > a.txt", "git diff --check"),
    ],
)
async def test_shell_check_detects_defect(run_task, command, check):
    state = await run_task(command, check)

    assert state.graph.tasks["a"].latest_result.checks[-1].exit_code
    assert state.status == "failed"


@pytest.mark.parametrize(("content", "expected_status"), [("old too\n", "succeeded"), ("other\n", "paused")])
async def test_workspace_edit_is_checked_before_delivery(start_run, write_files, workspace, content, expected_status):
    write_files({"config": "old\n"})
    run = await start_run([{"name": "a", "command": "echo old > word", "verification_commands": "grep -f word config"}])
    write_files({"config": content})

    state = await run.deliver_work()

    assert state.status == expected_status
    assert (workspace / "word").exists() == (expected_status == "succeeded")
    assert (workspace / "config").read_text() == content


async def test_partial_delivery_warns_about_unchecked_edits(start_run, write_files, workspace):
    run = await start_run([{"name": "a", "command": "touch a", "verification_commands": "test ! -f draft"}])
    write_files({"draft": "", "run.log": ""})
    state = await run.deliver_work()

    await apply_changes(state, workspace, {}, partial=True)

    assert (workspace / "a").exists()
    assert state.notices[-1].text.startswith("The checks ran without your edits since the run began: draft. ")


async def test_dependency_that_user_changed_is_installed_for_combined_check(start_run, write_files):
    write_files({"requirements.txt": "old\n"})
    task = {"name": "a", "command": "touch a", "verification_commands": "grep old ~/installed"}
    run = await start_run({"setup_commands": "cp requirements.txt ~/installed", "tasks": [task]})
    write_files({"requirements.txt": "new\n"})

    state = await run.deliver_work()

    assert "the check `grep old ~/installed` fails" in state.end_event.reason


@pytest.mark.parametrize(("broken_name", "expected_status"), [("b", "succeeded"), ("a", "paused")])
async def test_combined_suite_is_compared_with_workspace(start_run, write_files, broken_name, expected_status):
    def build_test(name, path):
        return f"import os\ndef test_{name}(): assert not os.path.exists('{path}')\n"

    write_files({"test_old.py": "def test_old(): pass\n"})
    task = {"name": "a", "command": "touch a"}
    run = await start_run([task], test_command="python -m pytest -q -p no:cacheprovider")
    write_files({"b": "", "test_new.py": build_test("new", broken_name)})

    assert (await run.deliver_work()).status == expected_status
