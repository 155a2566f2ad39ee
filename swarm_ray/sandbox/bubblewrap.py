"""The bubblewrap backend: each command gets its own namespaces, with its tree mounted at the workspace path."""

import os
import shutil
import subprocess
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from swarm_ray.sandbox.backend import GUARANTEES, CommandSpec, SandboxUnavailableError, build_guarantee_map
from swarm_ray.sandbox.build_cache import SANDBOX_CACHE_DIRECTORY
from swarm_ray.sandbox.network_namespace import build_join_argv, open_network_namespace
from swarm_ray.sandbox.port_forwarding import forward_ports
from swarm_ray.sandbox.processes import kill_process_group, open_process
from swarm_ray.sandbox.shared_loopback import SharedLoopback
from swarm_ray.sandbox.trees import create_temporary_path, find_git_directories
from swarm_ray.utils.overlay_mount import get_join_argv

ISOLATION_OPTIONS = ("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL")
BASE_MOUNT_OPTIONS = ("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp")
SANDBOX_HOME_DIRECTORY = Path("/run/swarm/home")
SANDBOX_GIT_DIRECTORY = Path("/run/swarm/git")
MAX_THREADS = 8192

type ArgumentIterator = Iterator[str | Path]


class BubblewrapBackend:
    """Runs commands under `bwrap`. The constructor raises `SandboxUnavailableError` if `bwrap` does not work."""

    name = "bubblewrap"
    supports_mounts = True

    def __init__(self) -> None:
        executable = shutil.which("bwrap")
        if not executable:
            raise SandboxUnavailableError(
                "bubblewrap is not installed: on Linux, install your system's `bubblewrap` package."
            )
        self.executable = executable
        self.guarantees = build_guarantee_map(*GUARANTEES)
        overlay_error = self._run_probe("--overlay-src", str(Path(__file__).parent), "--tmp-overlay", "/tmp/probe")
        self.supports_overlays = not overlay_error
        if overlay_error and (error := self._run_probe()):
            raise SandboxUnavailableError(f"bubblewrap needs user namespaces, which this system may forbid ({error}).")

    def _run_probe(self, *extra_options: str) -> str:
        """Run a no-op command with `extra_options`. Return the error message, or "" on success."""
        options = [*ISOLATION_OPTIONS, "--ro-bind", "/", "/", *BASE_MOUNT_OPTIONS, *extra_options]
        argv = [self.executable, *options, "/bin/sh", "-c", ":"]
        result = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
        return (result.stderr.strip() or f"exit code {result.returncode}") if result.returncode else ""

    @asynccontextmanager
    async def open_shared_loopback(self, tree: Path, host_ports: Sequence[int]) -> AsyncIterator[SharedLoopback]:
        async with open_network_namespace([*get_join_argv(tree), self.executable], host_ports) as namespace_fd:
            yield SharedLoopback(namespace_fd)

    @asynccontextmanager
    async def start_process(self, spec: CommandSpec, *, merge_output: bool) -> AsyncIterator[Process]:
        async with AsyncExitStack() as stack:
            for dependency in spec.dependencies:
                stack.enter_context(create_temporary_path(spec.tree / dependency.relative_path, Path.mkdir))
            for path in spec.exposed_paths:
                create_mount_point = Path.mkdir if (spec.workspace / path).is_dir() else Path.touch
                stack.enter_context(create_temporary_path(spec.tree / path, create_mount_point))
            liveness_read_fd, liveness_write_fd = os.pipe()
            liveness_pipe = stack.enter_context(os.fdopen(liveness_write_fd, "wb"))
            inherited_fds = [liveness_read_fd]
            arguments = [
                self.executable,
                *ISOLATION_OPTIONS,
                *BASE_MOUNT_OPTIONS,
                *_iter_host_options(spec),
                *self._iter_project_options(spec),
                *_iter_git_options(spec, inherited_fds),
            ]
            for fd in inherited_fds:
                stack.callback(os.close, fd)
            namespace_fd = spec.loopback.namespace_fd if spec.loopback and not spec.has_network else None
            if namespace_fd is not None:
                arguments = [*build_join_argv(namespace_fd), *arguments, "--share-net"]
                inherited_fds.append(namespace_fd)
            arguments += ["--remount-ro", "/", "--chdir", spec.workspace, "--"]
            if spec.host_ports and not spec.has_network and namespace_fd is None:
                listener_argv, channel_fd = await stack.enter_async_context(forward_ports(spec.host_ports))
                arguments += listener_argv
                inherited_fds.append(channel_fd)
            startup_script = _build_startup_script(spec, liveness_read_fd)
            argv = [*get_join_argv(spec.tree), *map(str, arguments), "/bin/sh", "-c", startup_script, "sh", *spec.argv]
            env = {"HOME": str(SANDBOX_HOME_DIRECTORY), "TMPDIR": "/tmp"} | spec.env
            env["PATH"] = env["PATH"].replace("~/", f"{SANDBOX_HOME_DIRECTORY}/")
            process = await stack.enter_async_context(
                open_process(argv, env, inherited_fds, merge_output=merge_output, terminate=kill_process_group)
            )
            with liveness_pipe:
                yield process

    def _iter_project_options(self, spec: CommandSpec) -> ArgumentIterator:
        yield from self._iter_home_options(spec)
        yield from ("--bind", spec.tree, spec.workspace)
        for path in spec.writable_paths:
            yield from ("--bind", path, path)
        if (cache := spec.build_cache) and cache.is_writable:
            yield from ("--bind", cache.directory, SANDBOX_CACHE_DIRECTORY)
        elif cache:
            yield from self._iter_overlay_options(cache.directory, SANDBOX_CACHE_DIRECTORY)
        for dependency in spec.dependencies:
            yield from self._iter_overlay_options(dependency.source_path, spec.workspace / dependency.relative_path)
        for path in spec.exposed_paths:
            yield from ("--ro-bind", spec.workspace / path, spec.workspace / path)

    def _iter_home_options(self, spec: CommandSpec) -> ArgumentIterator:
        if spec.home_directory and spec.is_setup:
            yield from ("--bind", spec.home_directory, SANDBOX_HOME_DIRECTORY)
        elif spec.home_directory and self.supports_overlays:
            yield from self._iter_overlay_options(spec.home_directory, SANDBOX_HOME_DIRECTORY)
        else:
            yield from ("--tmpfs", SANDBOX_HOME_DIRECTORY)
            for path in spec.home_directory.iterdir() if spec.home_directory else ():
                if not path.is_symlink():
                    yield from ("--ro-bind", path, SANDBOX_HOME_DIRECTORY / path.name)

    def _iter_overlay_options(self, source: Path, target: Path) -> ArgumentIterator:
        """Mount `source` at `target` so that writes are discarded, or read-only if overlays are unsupported."""
        if self.supports_overlays:
            yield from ("--overlay-src", source, "--tmp-overlay", target)
        else:
            yield from ("--ro-bind", source, target)


def _iter_host_options(spec: CommandSpec) -> ArgumentIterator:
    if spec.has_network:
        yield "--share-net"
    for device in spec.devices:
        yield from ("--dev-bind", device, device)
    yield from ("--tmpfs", "/var/tmp")
    # Sorted by depth, so that a toolchain inside a hidden directory is visible, and the reverse is hidden.
    for path in sorted([*spec.readable_paths, *spec.hidden_paths], key=lambda path: len(path.parts)):
        if path in spec.hidden_paths:
            yield from ("--tmpfs", path) if path.is_dir() else ("--ro-bind", os.devnull, path)
        elif len(path.parts) == 2 and path.is_symlink():
            yield from ("--symlink", path.readlink(), path)
        else:
            yield from ("--ro-bind-try", path, path)


def _iter_git_options(spec: CommandSpec, inherited_fds: list[int]) -> ArgumentIterator:
    """Mount the tree's git directory and, read-only, its object store. Append a descriptor to `inherited_fds`.

    Both are below the workspace path, which the tree is mounted over. So they are mounted under /run/swarm,
    and `.git` is replaced by a file that points there.
    """
    if not (directories := find_git_directories(spec.tree)):
        return
    git_directory, object_store = directories
    yield from ("--bind", git_directory, SANDBOX_GIT_DIRECTORY)
    yield from ("--ro-bind", object_store, SANDBOX_GIT_DIRECTORY.with_name(object_store.name))
    # Some builds of Python lack `os.memfd_create`. The content is one short path, so it fits the pipe's buffer.
    read_fd, write_fd = os.pipe()
    inherited_fds.append(read_fd)
    with os.fdopen(write_fd, "w") as pipe:
        pipe.write(f"gitdir: {SANDBOX_GIT_DIRECTORY}\n")
    yield from ("--ro-bind-data", str(read_fd), spec.workspace / ".git")


def _build_startup_script(spec: CommandSpec, liveness_fd: int) -> str:
    """Return the shell script that starts a watchdog, sets resource limits and executes the command.

    `--die-with-parent` does not detect a parent that exits while bubblewrap is starting, so the watchdog kills every
    process when the pipe `liveness_fd` closes. The watchdog is named `bwrap`, which the process quota does not count.
    The thread limit is a fallback for `enforce_quota`, because a fork loop could create processes faster than that
    function polls. The `ulimit` flag is `-u` in bash and `-p` in dash.
    """
    watchdog = f"( (printf bwrap >/proc/self/comm; read _ </proc/self/fd/{liveness_fd}; kill -9 -1) & ) >&- 2>&-;"
    memory_limit = f"ulimit -d {spec.memory_limit_bytes // 1024};" if spec.memory_limit_bytes else ""
    limits = f"ulimit -c 0; ulimit -u {MAX_THREADS} || ulimit -p {MAX_THREADS}; {memory_limit}"
    return f'{watchdog} {{ {limits} }} 2>&-; exec "$@"'
