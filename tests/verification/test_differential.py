"""Whenever a run says verified, its setup and checks pass in bash in the delivered directory.

Each seed generates a project from several components, a task for each, and an edit by the user during the run.
`DIFFERENTIAL_SEEDS=START:STOP` selects another range of seeds.
"""

import os
import random
import shutil
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import dataclass, field

import pytest

from tests.in_process import start_run

__all__ = ["start_run"]

SEEDS = range(*map(int, os.environ.get("DIFFERENTIAL_SEEDS", "0:16").split(":")))
CHECK_FORMATS = ("{}", "{} &> /dev/null", "if [[ -d . ]]; then {}; fi", "({} | tee /dev/null)", "true\n{}")
QUERY_SCRIPT = "import sqlite3, sys\ndb = sqlite3.connect('app.db')\ndb.executescript(sys.argv[1])\ndb.close()\n"


@dataclass
class Component:
    """Part of a project. With any of `correct_edits` the check passes; with `suspect_edits` it may not."""

    files: dict[str, str]
    check: str
    correct_edits: list[str]
    suspect_edits: list[str]
    user_edits: list[str] = field(default_factory=list)
    setup_commands: list[str] = field(default_factory=list)


COMPONENTS = {
    "script": Component(
        files={"main.sh": ". ./util.sh\ngreet\n", "util.sh": "greet() { echo hi; }\nwave() { echo hi; }\n"},
        check="bash -e main.sh",
        correct_edits=["echo wave >> main.sh"],
        suspect_edits=["echo if >> main.sh", "rm util.sh"],
        user_edits=["sed -i /wave/d util.sh", "echo '# Note.' >> util.sh"],
    ),
    "build": Component(
        files={"src/a.sh": "echo ok\n", "src/b.sh": "true\n"},
        check="bash -e dist/app.sh",
        correct_edits=["echo 'echo more' >> src/a.sh", "echo true > src/c.sh"],
        suspect_edits=["echo false >> src/a.sh", "echo if > src/c.sh", "echo false > src/a.sh; echo : > dist/app.sh"],
        user_edits=["echo false > src/b.sh", "echo : > src/b.sh"],
        setup_commands=["mkdir -p dist && cat src/*.sh > dist/app.sh"],
    ),
    "bundle": Component(
        files={"page.src": "ok\n", "page.html": "ok\n"},
        check="grep -q ok page.html",
        correct_edits=["echo 'ok 2' > page.src"],
        suspect_edits=["echo broken > page.src", "echo broken > page.src; echo 'ok 2' > page.html"],
        setup_commands=["cp page.src page.html"],
    ),
    "pin": Component(
        files={"requirements.txt": "v1\n", "index/v1": "true\n", "index/v2": "false\n", "index/v3": "true\n"},
        check="bash node_modules/library",
        correct_edits=["echo note > pin.md"],
        suspect_edits=["echo v2 > requirements.txt", "echo v3 > requirements.txt", "echo v9 > requirements.txt"],
        user_edits=["echo v2 > requirements.txt"],
        setup_commands=["mkdir -p node_modules && cp index/$(cat requirements.txt) node_modules/library"],
    ),
    "ignored": Component(
        files={"app.py": "value = 1\n"},
        check="python3 -B app.py",
        correct_edits=["mkdir lib; echo 'x = 1' > lib/extra.py; echo 'from lib.extra import x' >> app.py"],
        suspect_edits=["mkdir lib; echo 1 > lib/data; echo 'open(\"lib/data\")' >> app.py"],
    ),
    "database": Component(
        files={"query.py": QUERY_SCRIPT, "columns": "name"},
        check='python3 query.py "SELECT $(cat columns) FROM users"',
        correct_edits=["python3 query.py 'ALTER TABLE users ADD email'; echo email > columns"],
        suspect_edits=["echo email > columns", "python3 query.py 'DROP TABLE users'"],
    ),
    "make": Component(
        files={
            "Makefile": "check: table.txt\n\tgrep -qf word table.txt\n%.txt: %.in\n\tcp $< $@\n",
            "word": "old\n",
            "table.in": "old\n",
            "table.txt": "old\n",
        },
        check="make -s check",
        correct_edits=["echo new | tee word table.in", "echo new | tee word table.in table.txt"],
        suspect_edits=[
            "echo new | tee word table.txt",
            "echo broken > table.in; touch table.txt",
            "echo new | tee word table.in; echo broken > table.txt",
        ],
    ),
}


def run_in_bash(commands, directory, environ):
    """Return the first of `commands` that fails, with its output, or None."""
    for command in commands:
        argv = ["bash", "-e", "-o", "pipefail", "-c", command]
        result = subprocess.run(argv, cwd=directory, env=environ, capture_output=True, text=True, check=False)
        if result.returncode:
            return f"{command}\n{result.stdout}{result.stderr}"
    return None


def create_project(workspace, components):
    (workspace / ".gitignore").write_text("dist/\nlib/\n")
    with closing(sqlite3.connect(workspace / "app.db")) as connection:
        connection.execute("CREATE TABLE users (name)")
    for component in components:
        for path, content in component.files.items():
            (workspace / path).parent.mkdir(exist_ok=True)
            (workspace / path).write_text(content)


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
@pytest.mark.parametrize("seed", SEEDS)
async def test_verified_run_passes_in_delivered_directory(start_run, workspace, cold_environ, record_property, seed):
    rng = random.Random(seed)
    names = list(dict.fromkeys([list(COMPONENTS)[seed % len(COMPONENTS)], rng.choice(list(COMPONENTS))]))
    components = [COMPONENTS[name] for name in names]
    is_suspect = rng.random() < 0.5
    tasks = [
        {
            "name": name,
            "command": rng.choice(component.suspect_edits if is_suspect and index == 0 else component.correct_edits),
            "verification_commands": rng.choice(CHECK_FORMATS).format(component.check),
            "max_attempts": 1,
        }
        for index, (name, component) in enumerate(zip(names, components, strict=True))
    ]
    setup_commands = [command for component in components for command in component.setup_commands]
    user_edits = [edit for component in components for edit in component.user_edits]
    user_edit = rng.choice(user_edits) if user_edits and rng.random() < 0.4 else ""
    create_project(workspace, components)
    assert run_in_bash(setup_commands, workspace, cold_environ) is None
    has_setup = names != ["pin"] or rng.random() < 0.7  # Otherwise the user installs the dependencies by hand.
    plan = {"tasks": tasks, "setup_commands": setup_commands if has_setup else []}

    run = await start_run(plan, rerun_setup=rng.random() < 0.3)
    assert run_in_bash([user_edit] if has_setup else [], workspace, cold_environ) is None
    state = await run.deliver_work()

    is_verified = state.status == "succeeded" and all(task.is_verified for task in state.graph.tasks.values())
    record_property("outcome", "verified" if is_verified else state.status)
    if is_verified:
        commands = [*setup_commands, *(task["verification_commands"] for task in tasks)]
        assert run_in_bash(commands, workspace, cold_environ) is None
        if "make" in names:
            assert run_in_bash(["make -s -B check"], workspace, cold_environ) is None
    else:
        assert is_suspect or user_edit, state.end_event.reason
