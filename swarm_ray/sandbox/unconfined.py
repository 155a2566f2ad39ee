"""The `none` backend: a filtered environment, a private home directory and process cleanup, but no confinement."""

import os
import tempfile
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from functools import partial
from pathlib import Path

from swarm_ray.sandbox.backend import NO_API_KEYS, CommandSpec, build_guarantee_map
from swarm_ray.sandbox.dependencies import DependencyDirectory
from swarm_ray.sandbox.processes import ISOLATED_PYTHON_ARGV, open_process
from swarm_ray.sandbox.relocate import relocate_dependency
from swarm_ray.sandbox.shared_loopback import SharedLoopback
from swarm_ray.sandbox.trees import TEMPORARY_MARKER_NAME, create_temporary_path, remove_path
from swarm_ray.utils.threads import wrap_in_thread

SUPERVISOR_SCRIPT = str(Path(__file__).with_name("supervisor.py"))


class UnconfinedBackend:
    """Runs commands under supervisor.py, with symlinks in the tree where bubblewrap would use mounts."""

    name = "none"
    supports_mounts = False
    supports_overlays = False

    def __init__(self) -> None:
        self.guarantees = build_guarantee_map(NO_API_KEYS)

    def open_rulesets(self, spec: CommandSpec, temporary_directory: Path) -> AbstractContextManager[list[int]]:
        """Yield the descriptors of the Landlock rulesets to apply to the command. This backend has none."""
        return nullcontext([])

    def format_syscall_filter(self, spec: CommandSpec, temporary_directory: Path) -> str:
        """Return the FILTER argument of supervisor.py. This backend has no filter."""
        return ""

    def open_shared_loopback(
        self, tree: Path, host_ports: Sequence[int]
    ) -> AbstractAsyncContextManager[SharedLoopback]:
        return nullcontext(SharedLoopback())

    @asynccontextmanager
    async def start_process(self, spec: CommandSpec, *, merge_output: bool) -> AsyncIterator[Process]:
        async with AsyncExitStack() as stack:
            blocking_stack = ExitStack()
            stack.push_async_callback(wrap_in_thread(blocking_stack.close, cancel_if_pending=False))
            temporary_directory, ruleset_fds = await wrap_in_thread(self._prepare_command)(spec, blocking_stack)
            liveness_read_fd, liveness_write_fd = os.pipe()
            stack.callback(os.close, liveness_read_fd)
            liveness_pipe = stack.enter_context(os.fdopen(liveness_write_fd, "wb"))
            home_directory = _prepare_home_directory(spec, temporary_directory)
            # Programs such as pnpm fall back to /tmp without XDG_RUNTIME_DIR, and Landlock denies that.
            env = dict.fromkeys(("TMPDIR", "XDG_RUNTIME_DIR"), str(temporary_directory))
            env |= {"HOME": str(home_directory)} | spec.env
            env["PATH"] = env["PATH"].replace("~/", f"{home_directory}/")
            argv = [
                *ISOLATED_PYTHON_ARGV,
                SUPERVISOR_SCRIPT,
                str(liveness_read_fd),
                " ".join(map(str, ruleset_fds)),
                await wrap_in_thread(self.format_syscall_filter)(spec, temporary_directory) if ruleset_fds else "",
                str(spec.memory_limit_bytes or 0),
                str(spec.tree),
                *spec.argv,
            ]
            inherited_fds = [liveness_read_fd, *ruleset_fds]
            yield await stack.enter_async_context(
                open_process(
                    argv, env, inherited_fds, merge_output=merge_output, terminate=lambda _: liveness_pipe.close()
                )
            )

    def _prepare_command(self, spec: CommandSpec, stack: ExitStack) -> tuple[Path, list[int]]:
        """Link dependencies and exposed paths into the tree. Return a temporary directory and the ruleset descriptors.

        The cleanup of all of these is pushed onto `stack`.
        """
        temporary_directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="swarm-", ignore_cleanup_errors=True))
        )
        stack.enter_context(_restore_file_on_exit(spec.tree / ".git"))
        for dependency in spec.dependencies:
            link_dependency = partial(_link_dependency, dependency, spec.tree)
            stack.enter_context(create_temporary_path(spec.tree / dependency.relative_path, link_dependency))
        for path in spec.exposed_paths:
            stack.enter_context(create_temporary_path(spec.tree / path, partial(os.symlink, spec.workspace / path)))
        return temporary_directory, stack.enter_context(self.open_rulesets(spec, temporary_directory))


def _link_dependency(dependency: DependencyDirectory, tree: Path, path: Path) -> None:
    path.mkdir()
    (path / TEMPORARY_MARKER_NAME).touch()
    relocate_dependency(dependency, tree, copy_function=None)


def _prepare_home_directory(spec: CommandSpec, temporary_directory: Path) -> Path:
    """Return the layer's home directory for setup, and otherwise a new one with symlinks to its contents."""
    if spec.home_directory and spec.is_setup:
        return spec.home_directory
    home_directory = temporary_directory / "home"
    home_directory.mkdir()
    for path in spec.home_directory.iterdir() if spec.home_directory else ():
        (home_directory / path.name).symlink_to(path)
    return home_directory


@contextmanager
def _restore_file_on_exit(file: Path) -> Iterator[None]:
    """Undo any change to `file` after the block. Without mounts, no file in a command's tree can be read-only."""

    def read_content() -> bytes | None:
        return file.read_bytes() if file.is_file(follow_symlinks=False) else None

    original_content = read_content()
    try:
        yield
    finally:
        if original_content is not None and read_content() != original_content:
            remove_path(file)
            file.write_bytes(original_content)
