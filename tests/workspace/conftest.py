import os
import subprocess
from pathlib import Path

import pytest

from swarm_ray.policy.write_policy import WritePolicy
from swarm_ray.schema.plan import Task
from swarm_ray.utils.overlay_mount import get_join_argv
from swarm_ray.workspace import CheckoutPool, HistorySource, Repo


class Project:
    """A workspace with its git store and a checkout pool."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)
        self.repo = Repo(directory / ".swarm/git")
        self.pools = []

    def write_files(self, files, root=None):
        for path, content in files.items():
            file = (root or self.directory) / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else content.encode())

    def run_shell(self, command, cwd=None):
        """Run `command` with an isolated git configuration, assert that it succeeds, and return its stdout."""
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        for role in ("AUTHOR", "COMMITTER"):
            env |= {f"GIT_{role}_NAME": "user", f"GIT_{role}_EMAIL": "user@localhost"}
        argv = [*get_join_argv(cwd), "sh", "-ec", command]
        result = subprocess.run(argv, cwd=cwd or self.directory, env=env, capture_output=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.decode()

    def read_tree(self, root=None, excluded_names=(".swarm", ".git")):
        """Map each file to (content, is_executable), each symlink to its target, each empty directory to "empty"."""
        root = root or self.directory
        tree = {}
        for directory, subdirectories, filenames in os.walk(root):
            if not subdirectories and not filenames:
                tree[os.path.relpath(directory, root)] = "empty"
            if Path(directory) == root:
                subdirectories[:] = [name for name in subdirectories if name not in excluded_names]
                filenames = [name for name in filenames if name not in excluded_names]
            for file in (Path(directory, name) for name in filenames + subdirectories):
                if file.is_symlink():
                    tree[str(file.relative_to(root))] = file.readlink()
                elif not file.is_dir():
                    tree[str(file.relative_to(root))] = (file.read_bytes(), bool(file.stat().st_mode & 0o100))
        return tree

    def get_permissions(self, path):
        return (self.directory / path).stat().st_mode & 0o777

    async def take_snapshot(self, files=None):
        """Write `files`, snapshot the workspace, create a pool for the snapshot, and return its commit."""
        self.write_files(files or {})
        self.snapshot = await self.repo.create_snapshot(self.directory)
        self.pool = self.create_pool()
        return self.snapshot.commit

    def create_pool(self):
        pool = CheckoutPool(
            self.repo, self.directory / ".swarm/checkouts", self.snapshot, HistorySource(self.directory)
        )
        self.pools.append(pool)
        return pool

    def create_write_policy(self, checks=(), **task_fields):
        return WritePolicy(Task(name="task", **task_fields), checks)

    async def run_attempt(self, command, **policy_arguments):
        """Run `command` in a checkout of the latest snapshot, and return the `CommitResult`."""
        base = self.snapshot.commit
        async with self.pool.acquire_checkout(base) as checkout:
            self.run_shell(command, checkout.path)
            return await checkout.commit_changes(base, self.create_write_policy(**policy_arguments), command)


@pytest.fixture
def make_project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    projects = []

    def create_project(directory):
        projects.append(Project(directory))
        return projects[-1]

    yield create_project
    for project in projects:
        for pool in project.pools:
            pool.close()


@pytest.fixture
def project(make_project, tmp_path):
    return make_project(tmp_path / "my project")
