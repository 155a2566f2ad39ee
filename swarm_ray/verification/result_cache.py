"""Running checks through the run's result cache, so that no command passes twice on one tree."""

import os
import re
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.utils.hashing import compute_digest
from swarm_ray.utils.overlay_mount import get_written_directory
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.workspace.private_repository import BASE_REF_NAME

if TYPE_CHECKING:
    from swarm_ray.verification.environment import NodeEnvironment
    from swarm_ray.verification.task_environment import TaskEnvironment

# Numbers the reruns of a check from 1. Each number has its own cache entry.
RERUN_VARIABLE = "SWARM_RAY_RERUN"
# Writing these changes no later command's verdict.
_TOOL_CACHE_NAMES = frozenset(("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"))
# The files of a checkout's git directory that depend on its base commit.
_BASE_FILE_NAMES = ("index", f"refs/{BASE_REF_NAME}")
_GIT_COMMAND_PATTERN = re.compile(r"\bgit\b")  # For file systems that record no access times.


class CacheEntry(Struct, frozen=True):
    """The result of one command. `has_side_effects` is whether it may affect later commands, or None if unmeasured.

    `base_commit` is the checkout's base if the command may have read it, as `git diff` does, or else empty.
    """

    check: ev.CheckResult
    has_side_effects: bool | None
    base_commit: str = ""


class CacheRequest(Struct, frozen=True):
    """A lookup of the rerun `rerun_number` of the command `key`, or of its first run if that is empty.

    `accepts_known_failures` also accepts a failure with a complete per-test report. `needs_side_effects` accepts only
    an entry whose side effects were measured. `request_id` identifies the caller while it runs the command.
    `is_refresh` accepts no entry.
    """

    request_id: str
    key: str
    rerun_number: str
    timeout_seconds: float
    accepts_known_failures: bool
    needs_side_effects: bool
    base_commit: str
    is_refresh: bool


@dataclass(frozen=True)
class ResultStore:
    """The connection to the run's cache.

    `acquire_entry` returns the cached entry, or None if the caller must run the command while other callers wait.
    That caller then passes the new entry, or None if it has none, to `release_entry`.
    """

    acquire_entry: Callable[[CacheRequest], Awaitable[CacheEntry | None]]
    release_entry: Callable[[CacheRequest, CacheEntry | None], None]


async def run_cached_checks(
    node: NodeEnvironment, environment: TaskEnvironment, task: Task, *, is_attempt: bool = False
) -> tuple[ev.CheckResult, ...]:
    """Return the results of `task` up to the first failure. `environment` must be clean at its commit.

    An earlier command joins the key of the later ones only if it has side effects. If its result was cached, it
    runs again when a later command has to run.

    With `is_attempt`, the task's work has just run in `environment`. No known failure is reused, and no result at all
    if that work could change state outside the tree.
    """
    store = node.result_store
    commands = task.verification_commands
    if not commands:
        return ()
    is_cheaper_than_lookup = is_attempt and environment.are_file_inspections(commands)
    if store is None or task.task_type == "loop" or is_cheaper_than_lookup:
        return await environment.run_checks(commands, task.timeout_seconds)
    key_parts = [await node.get_tree_id(environment.commit), _describe_inputs(node, task)]
    skipped_commands: list[str] = []
    results: list[ev.CheckResult] = []
    for index, command in enumerate(commands):
        request = CacheRequest(
            request_id=uuid.uuid4().hex,
            key=compute_digest(*key_parts, command),
            rerun_number=task.env.get(RERUN_VARIABLE, ""),
            timeout_seconds=task.timeout_seconds,
            accepts_known_failures=not is_attempt,
            needs_side_effects=index < len(commands) - 1,
            base_commit=environment.base,
            is_refresh=is_attempt and environment.has_external_effects,
        )
        cached_entry = entry = None
        try:
            if not (cached_entry := await store.acquire_entry(request)):
                repeated = skipped_commands and await environment.run_checks(skipped_commands, task.timeout_seconds)
                if repeated and repeated[-1].exit_code:
                    return (*results[: commands.index(repeated[-1].command)], repeated[-1])
                skipped_commands.clear()
                is_measured = request.needs_side_effects or command == node.settings.test_command
                entry = await _run_command(environment, command, task.timeout_seconds, is_measured=is_measured)
        finally:
            if not cached_entry:
                store.release_entry(request, entry)
        entry = cached_entry or entry
        assert entry
        results.append(entry.check)
        if entry.check.exit_code:
            break
        if entry.has_side_effects:
            key_parts += [command, entry.base_commit]
            if cached_entry:
                skipped_commands.append(command)
    return tuple(results)


async def _run_command(environment: TaskEnvironment, command: str, timeout: float, *, is_measured: bool) -> CacheEntry:
    """Run `command`, and detect whether it reads its base. With `is_measured`, also whether it changes the tree."""
    if environment.are_file_inspections([command]):
        [check] = await environment.run_checks([command], timeout)
        return CacheEntry(check, has_side_effects=False)
    checkout = await environment.prepare_checkout()
    tree = get_written_directory(checkout.path)
    is_measured = is_measured and not environment.has_external_effects
    change_times = await _read_change_times(tree) if is_measured else None
    _clear_access_times(checkout.git_directory)
    [check] = await environment.run_checks([command], timeout)
    if _GIT_COMMAND_PATTERN.search(command) or _has_access_time(checkout.git_directory):
        return CacheEntry(check, has_side_effects=True, base_commit=environment.base)  # It may have written the index.
    if is_measured:
        return CacheEntry(check, await _read_change_times(tree) != change_times)
    return CacheEntry(check, environment.has_external_effects or None)


def _clear_access_times(git_directory: Path) -> None:
    """Set the access time of each of `_BASE_FILE_NAMES` to 0, so that `relatime` records the next read."""
    for name in _BASE_FILE_NAMES:
        path = git_directory / name
        with suppress(OSError):
            if not path.parent.is_symlink():  # Commands can modify `git_directory`.
                os.utime(path, ns=(0, path.lstat().st_mtime_ns), follow_symlinks=False)


def _has_access_time(git_directory: Path) -> bool:
    """Return whether one of `_BASE_FILE_NAMES` was read, replaced or removed since `_clear_access_times`."""
    try:
        return any((git_directory / name).lstat().st_atime_ns for name in _BASE_FILE_NAMES)
    except OSError:
        return True


def _describe_inputs(node: NodeEnvironment, task: Task) -> str:
    """Return the grants, the quota, and the settings that select the setup layer of a tree on any node."""
    grants = node.get_grants(task)
    grants.env.pop(RERUN_VARIABLE, None)
    setup = (node.plan.setup_commands, node.run_config.setup_commit, node.setup.can_rerun_setup)
    return repr((grants, task.resources, setup, node.settings.rerun_setup))


@wrap_in_thread
def _read_change_times(tree: Path) -> dict[str, int]:
    """Return the inode change time of each file under `tree`, and 0 for each directory."""
    change_times = {}
    directories = [str(tree)]
    for directory in directories:
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        change_times[entry.path] = entry.stat(follow_symlinks=False).st_ctime_ns
                    elif entry.name not in _TOOL_CACHE_NAMES:
                        change_times[entry.path] = 0
                        directories.append(entry.path)
        except OSError:
            change_times[directory] = -1
    return change_times


def make_rerun_task(task: Task, rerun_number: int) -> Task:
    """Return a copy of `task` whose checks are cached under `rerun_number`, separately from its other runs."""
    return task.model_copy(update={"env": task.env | {RERUN_VARIABLE: str(rerun_number)}})
