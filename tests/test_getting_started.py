"""Runs the commands of README.md and docs/walkthrough.md as written, with a scripted model and a local forge."""

import asyncio
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from swarm_ray.pipeline.suite_detection import list_test_commands
from tests.api.test_branches import forge, run_shell  # noqa: F401
from tests.helpers import filter_requests, make_model_task, make_write_call, respond_with_success, select_turn_reply
from tests.scripted import make_tool_call
from tests.test_docs import PAGES, ROOT
from tests.test_setup import write_script

README = PAGES[ROOT / "README.md"]
WALKTHROUGH = PAGES[ROOT / "docs" / "walkthrough.md"]
MODEL_NAME = "deepseek:deepseek-flash"
FILES_BY_TASK = {
    "slug": ("slug.py", "def slugify(text):\n    return text.lower()\n"),
    "slug tests": (
        "tests/test_slug.py",
        "import unittest, slug\nclass SlugTest(unittest.TestCase):\n"
        "    def test_case(self): assert slug.slugify('A') == 'a'\n",
    ),
    "temperature": ("temperature.py", "def to_fahrenheit(celsius):\n    return celsius * 9 / 5 + 32\n"),
    "distance": ("distance.py", "def to_kilometres(miles):\n    return miles * 1.609344\n"),
}
needs_package_index = pytest.mark.skipif(
    not any(name != "lo" for _, name in socket.if_nameindex()), reason="needs the network, for the package index"
)


def list_code_blocks(page, language):
    """Return the blocks of `language` in `page`, with continuation lines joined."""
    return [block.replace("\\\n", "") for block in re.findall(rf"(?ms)^```{language}\n(.*?)^```", page)]


# A block that is added to either page fails these assignments, until a test runs it.
CLONE_BLOCK, GOAL_BLOCK, TASK_FILE_BLOCK = list_code_blocks(README, "sh")
DEMO_COMMAND, TEST_COMMAND = CLONE_BLOCK.splitlines()
INSTALL_COMMAND, GOAL_COMMANDS = GOAL_BLOCK.split("\n", 1)
FORK_BLOCK, MODEL_BLOCK, RUN_BLOCK, LIVE_BLOCK, READ_BLOCK, APPLY_BLOCK, FOLLOW_UP_BLOCK = list_code_blocks(
    WALKTHROUGH, "sh"
)


def run_script(script, directory, environ):
    """Run `script` in bash, assert that each of its commands succeeds, and return its stdout."""
    process = subprocess.run(
        ["bash", "-ec", script], cwd=directory, env=environ, input="", capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@contextmanager
def start_command(command, directory, environ):
    """Yield the process of `command`, and terminate it afterwards if it is still running."""
    arguments = shlex.split(command, comments=True)
    with subprocess.Popen(
        arguments, cwd=directory, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def write_user_settings(environ, server, **settings):
    """Send the calls of the documented model to `server`, and confirm each blueprint, since there is no terminal."""
    path = Path(environ["XDG_CONFIG_HOME"]) / "swarm-ray" / "config.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"yes": True, "models": {MODEL_NAME: {"base_url": server.url}}} | settings))


def respond_to_request(request):
    if "dag_create" in request.tools:
        name = "days" if "accept days" in request.text else "feature"
        return make_tool_call("dag_create", tasks=[make_model_task(name)])
    if request.role == "executor" and request.task in FILES_BY_TASK:
        return select_turn_reply(request, make_write_call(*FILES_BY_TASK[request.task]))
    return respond_with_success(request)


@pytest.fixture
def model_environ(environ, start_model_server):
    write_user_settings(environ, start_model_server(respond_to_request), model=MODEL_NAME)
    return environ | {"DEEPSEEK_API_KEY": "test"}


@pytest.fixture
def install_environ(cold_environ, tmp_path):
    """Return an environment with this machine's package index settings, in which uv installs under `tmp_path`."""
    uv_variables = {"UV_TOOL_DIR": tmp_path / "tools", "UV_TOOL_BIN_DIR": tmp_path / "bin"}
    return os.environ | cold_environ | uv_variables | {"UV_CONSTRAINT": ROOT / "requirements.lock"}


def test_ci_runs_readme_test_command():
    assert TEST_COMMAND.split()[0] in (ROOT / ".ci" / "run").read_text().splitlines()


def test_readme_demo_prints_generated_files(model_environ, tmp_path):
    clone = tmp_path / "clone"
    write_script(clone / "scripts/setup", "true")  # CI has already run the real one, which installs packages.
    shutil.copy(ROOT / "scripts/demo", clone / "scripts")
    (clone / "examples").symlink_to(ROOT / "examples")
    (clone / ".venv").symlink_to(sys.prefix)

    output = run_script(DEMO_COMMAND, clone, model_environ | {"TMPDIR": str(tmp_path)})

    assert "212.0 F" in output


@needs_package_index
def test_readme_install_command_installs_working_executable(install_environ, tmp_path):
    run_script(INSTALL_COMMAND, ROOT, install_environ)

    (tmp_path / "task.yaml").write_text("{goal: Add a feature, preset: six-agent}")
    run_script("bin/swarm-ray validate task.yaml", tmp_path, install_environ)  # It reads the wheel's data files.


def test_readme_goal_is_delivered(model_environ, workspace):
    run_script(GOAL_COMMANDS.replace("~/my-project", str(workspace)), ROOT, model_environ)

    assert (workspace / "feature.txt").exists()


@pytest.mark.parametrize("interface", ["sh", "python"])
def test_readme_task_file_is_delivered(interface, model_environ, workspace):
    [task_file], [python_source] = list_code_blocks(README, "json"), list_code_blocks(README, "python")
    (workspace / "task.json").write_text(task_file)
    script = TASK_FILE_BLOCK if interface == "sh" else shlex.join(["python", "-c", python_source])

    run_script(script, workspace, model_environ)

    assert (workspace / "tests" / "test_slug.py").exists()


@needs_package_index
def test_walkthrough_forks_and_installs_repository(forge, run_shell, install_environ, tmp_path):  # noqa: F811
    run_shell(
        'printf \'[project]\\nname = "shop"\\nversion = "1"\\n\' > pyproject.toml; touch shop.py;'
        "git add .; git commit -qm package;"
        "for owner in pallets acme; do git clone -q --bare . ../forge/$owner/click.git; done"
    )
    git_config = tmp_path / "gitconfig"
    git_config.write_text(
        f'[url "{tmp_path}/forge/"]\ninsteadOf = http://github.localhost/\ninsteadOf = https://github.localhost/\n'
    )
    environ = install_environ | forge.environ | {"GIT_CONFIG_GLOBAL": git_config, "GIT_ALLOW_PROTOCOL": "file"}

    run_script(FORK_BLOCK, tmp_path, environ)

    run_script("click/.venv/bin/python -c 'import pytest, shop'", tmp_path, environ)


def test_walkthrough_opens_and_extends_pull_request(forge, run_shell, start_model_server, workspace, environ):  # noqa: F811
    executor_called, live_commands_done = threading.Event(), threading.Event()

    async def respond_after_live_commands(request):
        if request.role == "executor":
            executor_called.set()
            await asyncio.to_thread(live_commands_done.wait)
        return respond_to_request(request)

    server = start_model_server(respond_after_live_commands)
    write_user_settings(environ, server)
    environ = environ | forge.environ | dict(re.findall(r"export (\w+)=(\S+)", MODEL_BLOCK))
    send_command, logs_command, ui_command = LIVE_BLOCK.splitlines()

    run_script(MODEL_BLOCK, workspace, environ)
    with start_command(RUN_BLOCK, workspace, environ) as run:
        try:
            while not executor_called.wait(0.1):
                assert run.poll() is None
            run_script(send_command, workspace, environ)
            with start_command(ui_command, workspace, environ) as ui:
                opener = build_opener(ProxyHandler({}))
                with opener.open(ui.stdout.readline().strip()) as response:
                    assert response.status == 200
            with start_command(logs_command, workspace, environ) as logs:
                assert logs.stdout.readline()
                live_commands_done.set()
                assert "feature" in logs.stdout.read()
        finally:
            live_commands_done.set()
        run.stdout.read()
        assert run.wait() == 0
    assert "+++ b/feature.txt" in run_script(READ_BLOCK, workspace, environ)
    run_script(APPLY_BLOCK, workspace, environ)
    [run_directory] = (workspace / ".swarm" / "runs").iterdir()
    assert run_directory.name in run_script(FOLLOW_UP_BLOCK.replace("RUN", run_directory.name), workspace, environ)

    assert any("Reject negative durations" in request.text for request in filter_requests(server, role="leader"))
    [pull_request] = forge.pull_requests
    assert "Follow-up: Also accept days" in pull_request["body"]
    subjects = run_shell(f"git -C ../remote.git log --reverse --format=%s main..{pull_request['head']}").splitlines()
    assert subjects == ["feature: Write feature.txt", "days: Write days.txt"]
    assert run_shell("git status --porcelain") == ""


def test_walkthrough_shows_detected_pytest_command():
    contents = {"tests/test_types.py": b"def test_convert(): ..."}

    [command] = list_test_commands(list(contents), contents, "python3 -m pytest")

    assert f"`{command}`" in WALKTHROUGH
