"""Shared fixtures. One warm cluster serves the suite; tests that start their own use `cold_environ`."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from swarm_ray import Swarm
from swarm_ray.actors.host_client import HostClient
from tests.scripted import ScriptedModel


def pytest_configure():
    """Restore the default SIGINT handler.

    A shell starts background jobs with SIGINT ignored, and some tests send SIGINT.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign each file to one xdist worker, and all files that start extra clusters to the same one."""
    for item in items:
        is_cluster_test = item.path.parent.name == "actors" or item.path.name == "test_chaos.py"
        group_name = "clusters" if is_cluster_test else f"{item.path.parent.name}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group_name))


def make_isolated_environ(home):
    """Return an environment without the user's API keys, settings or warm cluster."""
    inherited = {name: os.environ[name] for name in ("HOME", "LANG", "TMPDIR") if name in os.environ}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    inherited["SWARM_MUTATION"] = "false"  # A scripted model does not expect the task that adds tests.
    return inherited | {"PATH": path, "XDG_CONFIG_HOME": str(home / "config"), "XDG_STATE_HOME": str(home / "state")}


@pytest.fixture(autouse=True, scope="session")
def isolate_config_directory(tmp_path_factory):
    """Prevent code that reads `os.environ` from writing to the user's config directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture
def cold_environ(tmp_path_factory):
    return make_isolated_environ(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def warm_host(tmp_path_factory):
    environ = make_isolated_environ(tmp_path_factory.mktemp("home"))
    host = HostClient.start_process(environ)  # It ends with this process, even if that is killed.
    host.register_as_warm_host(environ)
    try:
        yield host, asyncio.run(host.get_cluster()), environ
    finally:
        host.close()


@pytest.fixture
def environ(warm_host, tmp_path_factory):
    """Return an environment in which runs connect to the warm cluster."""
    return warm_host[2] | {"XDG_CONFIG_HOME": str(tmp_path_factory.mktemp("config"))}


@pytest.fixture
def workspace(tmp_path):
    (directory := tmp_path / "project").mkdir()
    return directory


@pytest.fixture
def start_model_server():
    """Yield a function that starts a `ScriptedModel`, which stops when the test ends."""
    with ExitStack() as servers:
        yield lambda script: servers.enter_context(ScriptedModel(script))


@pytest.fixture
def make_swarm(workspace, environ):
    """Return a factory for a `Swarm` on the warm cluster, in the test's workspace."""

    def create_swarm(server=None, **settings):
        model_settings = {"model": "scripted", "base_url": server.url} if server else {}
        return Swarm(**{"workspace": workspace, "environ": environ} | model_settings | settings)

    return create_swarm


@pytest.fixture
def run_cli(workspace, environ):
    """Return a function that runs the `swarm-ray` executable in the workspace."""

    def run_command(*arguments, env=environ, **options):
        command = [Path(sys.executable).with_name("swarm-ray"), *map(str, arguments)]
        options = {"cwd": workspace, "stdin": None if "input" in options else subprocess.DEVNULL} | options
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False, **options)

    return run_command
