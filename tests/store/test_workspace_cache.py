import shutil

import pytest

from swarm_ray.api.state_access import TrustedStateDirectory


@pytest.fixture
def write_checkout(tmp_path):
    """Return a function that writes a source file to a checkout of a workspace, and returns its real path."""
    environ = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "XDG_CONFIG_HOME": str(tmp_path / "config")}

    def write_source_file(workspace):
        workspace.mkdir(exist_ok=True)
        state_directory = TrustedStateDirectory.from_workspace(workspace, environ)
        with state_directory.acquire_lock():
            state_directory.slots_directory.mkdir(exist_ok=True)
            (path := state_directory.slots_directory / "main.go").write_text("package main")
            return path.resolve()

    return write_source_file


def test_checkouts_are_outside_workspace(write_checkout, workspace):
    path = write_checkout(workspace)

    assert not path.is_relative_to(workspace)
    assert not list(workspace.rglob("*.go"))


def test_layers_of_earlier_release_move_to_cache(write_checkout, workspace):
    write_checkout(workspace)
    (workspace / ".swarm/sandbox/layers").mkdir(parents=True)
    (workspace / ".swarm/sandbox/layers/module.py").touch()

    path = write_checkout(workspace)

    assert (path.parents[1] / "sandbox/layers/module.py").exists()
    assert not list(workspace.rglob("*.py"))


def test_copied_workspace_gets_own_cache(write_checkout, workspace, tmp_path):
    path = write_checkout(workspace)
    shutil.copytree(workspace, tmp_path / "copy", symlinks=True)

    assert write_checkout(tmp_path / "copy") != path
    assert path.exists()


def test_cache_of_deleted_workspace_is_removed(write_checkout, workspace, tmp_path):
    path = write_checkout(workspace)
    shutil.rmtree(workspace)

    write_checkout(tmp_path / "other")

    assert not path.parent.parent.exists()
