"""`Sandbox`, the package's interface: running commands and setup in a tree."""

import asyncio
import dataclasses
import time
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from swarm_ray.sandbox import hints
from swarm_ray.sandbox.backend import ISOLATED_LOOPBACK, NO_HOST_PORTS, NO_SIGNALS, CommandSpec
from swarm_ray.sandbox.backend_selection import select_backend
from swarm_ray.sandbox.bubblewrap import SANDBOX_HOME_DIRECTORY
from swarm_ray.sandbox.build_cache import BuildCache
from swarm_ray.sandbox.command_spec import CommandSpecBuilder
from swarm_ray.sandbox.compiled_extensions import STALE_EXTENSION_HINT
from swarm_ray.sandbox.cpu_monitor import enforce_timeout
from swarm_ray.sandbox.external_program import ExternalProgram
from swarm_ray.sandbox.generated_file_provider import GeneratedFileProvider
from swarm_ray.sandbox.git_move import enable_directory_moves
from swarm_ray.sandbox.granted_values import mask_output
from swarm_ray.sandbox.layer_builder import LayerBuilder
from swarm_ray.sandbox.layer_cache import LayerCache
from swarm_ray.sandbox.layers import SetupLayer
from swarm_ray.sandbox.output_buffer import OutputBuffer
from swarm_ray.sandbox.output_stream import MaskedOutputStream
from swarm_ray.sandbox.resource_monitor import enforce_quota, format_memory_quota_message
from swarm_ray.sandbox.shared_loopback import SharedLoopback
from swarm_ray.sandbox.strict_shell import rewrite_task_command
from swarm_ray.sandbox.trees import list_temporary_paths, remove_bytecode, remove_path
from swarm_ray.schema.cpu_usage import CpuUsage
from swarm_ray.schema.plan import Grants, Resources
from swarm_ray.schema.settings import SandboxKind
from swarm_ray.utils.errors import SandboxKilledError, SwarmError
from swarm_ray.utils.file_locks import acquire_lock_async
from swarm_ray.utils.overlay_mount import get_join_argv
from swarm_ray.utils.threads import wrap_in_thread

SETUP_TIMEOUT_SECONDS = 3600
EXIT_CODE_KILLED = 137
EXIT_CODE_CANNOT_EXECUTE = 126
# These make package managers use their caches, or fail at once, instead of retrying a connection.
OFFLINE_VARIABLES = {"npm_config_offline": "true", "UV_OFFLINE": "1", "PIP_RETRIES": "0", "CARGO_NET_OFFLINE": "true"}
MAX_COMMAND_BYTES = 128 * 1024 - 1


class CommandResult(Struct, frozen=True):
    """The outcome of a command. `output` combines stdout and stderr, truncated and with secrets masked."""

    exit_code: int
    output: str
    duration_seconds: float
    stop_reason: str = ""
    """The limit that stopped the command, if any."""
    hint: str = ""
    """What to grant or install, if the failure suggests something."""
    missing_tool: str = ""

    def append_hint(self, hint: str) -> CommandResult:
        """Return a copy with `hint` added on a new line."""
        return replace(self, hint=f"{self.hint}\n{hint}".strip())


class Sandbox:
    """Runs commands confined to a tree. Its async methods scan the file system in threads.

    `workspace` is the user's project directory, `environ` the user's environment, and `state_directory` stores this
    node's layers. The constructor blocks while it probes the backend, and may raise `SandboxUnavailableError`.
    """

    def __init__(self, kind: SandboxKind, workspace: Path, state_directory: Path, environ: Mapping[str, str]) -> None:
        self.backend = select_backend(kind)
        self._workspace = workspace.resolve()
        self._state_directory = state_directory.resolve()
        self._environ = dict(environ)
        self._spec_builder = CommandSpecBuilder(
            self._workspace, self._state_directory, self._environ, supports_mounts=self.backend.supports_mounts
        )
        self.layer_cache = LayerCache(self._state_directory / "layers")
        self._generated_files = GeneratedFileProvider()
        self._layer_builder = LayerBuilder(
            self.backend, self._spec_builder, self._workspace, self._state_directory / "layers"
        )

    async def run(
        self,
        command: str,
        tree: Path,
        *,
        grants: Grants,
        timeout: float | None,
        layer: SetupLayer | None = None,
        quota: Resources | None = None,
        rewrite_command: Callable[[str], str] = str,
        extra_secrets: Collection[str] = (),
        loopback: SharedLoopback | None = None,
        on_output: Callable[[str], None] | None = None,
        writable_paths: Sequence[Path] = (),
        on_usage: Callable[[CpuUsage], None] | None = None,
        is_setup: bool = False,
        build_cache: BuildCache | None = None,
    ) -> CommandResult:
        """Run `rewrite_command(command)` with bash, or sh if there is none, in `tree`.

        Cancellation kills every process that it started. `timeout` counts from the start of the process, and excludes
        the time that it waits for a core. `on_usage` receives samples of its CPU demand.
        With `is_setup`, it has the environment of a setup command, including the credentials of package indexes.
        `on_output` receives the complete masked output in whole lines, while the command runs.
        `writable_paths` are directories outside `tree` that the command may write.
        `extra_secrets` are masked in the output, in addition to the values that `grants` gives the command.
        Raises `SandboxKilledError` if the sandbox is killed externally, and `SwarmError` for an invalid `expose`.
        """
        quota = quota or Resources()
        script = rewrite_command(command)
        argv = [self._spec_builder.shell, "-c", enable_directory_moves(script) if get_join_argv(tree) else script]
        spec = await wrap_in_thread(self._spec_builder.build_spec)(
            argv, tree.resolve(), grants, layer, quota, is_setup=is_setup
        )
        spec = dataclasses.replace(spec, loopback=loopback, writable_paths=writable_paths)
        if build_cache and self.backend.supports_overlays and await wrap_in_thread(build_cache.prepare_directory)():
            spec = dataclasses.replace(spec, build_cache=build_cache, env=build_cache.variables | spec.env)
        async with self._generated_files.provide_files(layer, spec.tree) as stale_libraries:
            result = await self._run_spec(command, spec, grants, timeout, quota, extra_secrets, on_output, on_usage)
        if result.exit_code and stale_libraries:
            return result.append_hint(STALE_EXTENSION_HINT.format(stale_libraries[0]))
        return result

    @asynccontextmanager
    async def spawn_process(
        self,
        argv: Sequence[str],
        tree: Path,
        *,
        grants: Grants,
        layer: SetupLayer | None = None,
        quota: Resources | None = None,
        external_program: ExternalProgram | None = None,
    ) -> AsyncIterator[Process]:
        """Start `argv` with piped stdin, stdout and stderr. Kill it when it exceeds `quota` or the context exits."""
        quota = quota or Resources()
        spec = await wrap_in_thread(self._spec_builder.build_spec)(
            argv, tree.resolve(), grants, layer, quota, is_setup=False
        )
        if external_program:
            spec = await wrap_in_thread(self._spec_builder.add_external_program)(spec, external_program)
            if spec.home_directory:
                visible_home = SANDBOX_HOME_DIRECTORY if self.backend.supports_mounts else spec.home_directory
                external_program.link_layer_home(spec.home_directory, visible_home)
        async with (
            self._generated_files.provide_files(layer, spec.tree),
            self._start_monitored_process(spec, quota, merge_output=False) as (process, quota_monitor),
        ):
            quota_monitor.add_done_callback(partial(_terminate_process_over_quota, process, external_program))
            yield process

    def list_temporary_paths(self, tree: Path) -> list[str]:
        """Return the paths, relative to `tree`, that exist only while commands are running."""
        tree = tree.resolve()
        paths = [*list_temporary_paths(tree), *self._generated_files.list_unchanged_files(tree)]
        return [str(path.relative_to(tree)) for path in paths]

    def list_withheld_variables(self, grants: Grants) -> set[str]:
        """Return the names of the user's variables that a command with `grants` does not receive."""
        return self._environ.keys() - {*grants.pass_env, *grants.env, *self._spec_builder.base_variables}

    def get_sandbox_path(self, tree: Path) -> Path:
        """Return the path of `tree` inside the sandbox."""
        return self._spec_builder.get_sandbox_path(tree.resolve())

    @cached_property
    def has_workspace_dependencies(self) -> bool:
        """Whether commands use packages that are installed in the user's workspace. The first access blocks."""
        return bool(self._spec_builder.dependencies)

    @cached_property
    def needs_layer(self) -> bool:
        """Whether an installed copy of the project requires setup even without commands. The first access blocks."""
        builder = self._spec_builder
        if builder.venvs_with_installed_copy:
            return True
        has_isolated_venv = any(dependency.is_isolated_venv for dependency in builder.dependencies)
        return not has_isolated_venv and builder.external_installed_copy is not None

    def digest_setup_environment(self, commands: Sequence[str], grants: Grants) -> str:
        """Return a digest of `commands` and of what they depend on outside the project's files. Blocks."""
        dependencies = self._spec_builder.describe_setup_environment(grants)
        return self._layer_builder.locate_layer(commands, dependencies).directory.name

    async def ensure_setup_layer(
        self,
        commands: Sequence[str],
        tree: Path,
        grants: Grants,
        cache_key: str,
        on_output: Callable[[str], None] | None = None,
        base_layer: SetupLayer | None = None,
        run_id: str = "",
    ) -> SetupLayer:
        """Return the layer for `commands` and `cache_key`, building it in the scratch `tree` if this node has none.

        The commands have network access. With a `base_layer`, they instead run offline on a copy of it.
        Raises `SwarmError` if one fails.
        """
        if base_layer:
            grants = grants.model_copy(update={"network": False, "env": OFFLINE_VARIABLES | grants.env})
        else:
            grants = grants.merge_grants(Grants(network=True))
        layer = await wrap_in_thread(self._layer_builder.locate_layer)(commands, cache_key)
        async with acquire_lock_async(layer.lock_path):
            if not layer.completion_marker_path.exists():
                await self._build_layer(layer, commands, tree.resolve(), grants, on_output, base_layer)
            return await wrap_in_thread(layer.load_dependencies)(run_id)

    def acquire_check_lock(self) -> AbstractAsyncContextManager[None]:
        """Return the lock to hold around a list of checks. It is a no-op unless commands share the node's ports."""
        if self.backend.guarantees[ISOLATED_LOOPBACK]:
            return nullcontext()
        return acquire_lock_async(self._state_directory / "checks.lock")

    def mask_secrets(self, text: str, grants: Grants, extra_secrets: Collection[str] = ()) -> str:
        """Return `text` with granted values, variables classified as possible secrets and `extra_secrets` masked.

        Blocks while it reads the files in `grants.expose`.
        """
        return mask_output(text, grants, self._workspace, self._environ, extra_secrets)

    async def _build_layer(
        self,
        layer: SetupLayer,
        commands: Sequence[str],
        tree: Path,
        grants: Grants,
        on_output: Callable[[str], None] | None,
        base_layer: SetupLayer | None,
    ) -> None:
        prepared_tree = await wrap_in_thread(self._layer_builder.prepare_tree)(
            layer, tree, base_layer, has_commands=bool(commands)
        )
        pre_setup_commands = [] if base_layer else self._spec_builder.get_pre_setup_commands(commands)
        for command in (*pre_setup_commands, *commands):
            argv = [self._spec_builder.shell, "-c", rewrite_task_command(command)]
            spec = await wrap_in_thread(self._spec_builder.build_spec)(
                argv, tree, grants, layer, Resources(), is_setup=True
            )
            result = await self._run_spec(
                command, spec, grants, SETUP_TIMEOUT_SECONDS, Resources(), on_output=on_output
            )
            if result.exit_code:
                await wrap_in_thread(remove_path, cancel_if_pending=False)(layer.directory)
                masked_command = await wrap_in_thread(self.mask_secrets)(command, grants)
                details = "\n".join(filter(None, (result.output.strip(), result.stop_reason, result.hint)))
                raise SwarmError(f"The setup command `{masked_command}` exited with {result.exit_code}:\n{details}")
        await wrap_in_thread(self._layer_builder.save_layer)(layer, tree, prepared_tree, commands, base_layer)

    @asynccontextmanager
    async def _start_monitored_process(
        self, spec: CommandSpec, quota: Resources, *, merge_output: bool
    ) -> AsyncIterator[tuple[Process, asyncio.Task[str]]]:
        """Yield the process and a task that returns the stop reason if the process exceeds `quota`."""
        await wrap_in_thread(remove_bytecode)(spec.tree)
        async with self.backend.start_process(spec, merge_output=merge_output) as process:
            quota_monitor = asyncio.create_task(enforce_quota(process.pid, quota))
            root_pids = spec.loopback.root_pids if spec.loopback else set()
            root_pids.add(process.pid)
            try:
                yield process, quota_monitor
            finally:
                root_pids.discard(process.pid)
                quota_monitor.cancel()

    async def _run_spec(
        self,
        command: str,
        spec: CommandSpec,
        grants: Grants,
        timeout: float | None,
        quota: Resources,
        extra_secrets: Collection[str] = (),
        on_output: Callable[[str], None] | None = None,
        on_usage: Callable[[CpuUsage], None] | None = None,
    ) -> CommandResult:
        if refusal_reason := self._get_refusal_reason(command, spec.argv[-1]):
            return CommandResult(EXIT_CODE_CANNOT_EXECUTE, refusal_reason, 0.0)
        mask_secrets = partial(self.mask_secrets, grants=grants, extra_secrets=extra_secrets)
        output_stream = MaskedOutputStream(mask_secrets, on_output) if on_output else None
        output_buffer = OutputBuffer(output_stream)
        start_time = time.monotonic()
        async with self._start_monitored_process(spec, quota, merge_output=True) as (process, quota_monitor):
            reader = asyncio.create_task(_read_output_until_exit(process, output_buffer))
            timeout_monitor = asyncio.create_task(enforce_timeout(process.pid, timeout, on_usage))
            monitors = (reader, quota_monitor, timeout_monitor)
            try:
                done, _ = await asyncio.wait(monitors, return_when=asyncio.FIRST_COMPLETED)
            finally:
                timeout_monitor.cancel()
                reader.cancel()
                await asyncio.wait([reader])
                if output_stream:
                    await output_stream.flush_pending_data()
        duration = time.monotonic() - start_time
        stop_reason = next(monitor for monitor in monitors if monitor in done).result()
        output = await wrap_in_thread(output_buffer.render_text)(mask_secrets)
        if stop_reason or not process.returncode:
            return CommandResult(EXIT_CODE_KILLED if stop_reason else 0, output, duration, stop_reason)
        if process.returncode < 0:  # A signal that kills only the command is reported as 128 plus its number.
            masked_command = await wrap_in_thread(mask_secrets)(command)
            raise SandboxKilledError(f"The sandbox of `{masked_command}` was killed from outside.")
        result = CommandResult(process.returncode, output, duration)
        return await wrap_in_thread(self._diagnose_failure)(result, command, spec, grants)

    def _diagnose_failure(
        self, result: CommandResult, command: str, spec: CommandSpec, grants: Grants
    ) -> CommandResult:
        """Return `result` with the exceeded memory quota, missing tool or missing grant that its output suggests."""
        if spec.memory_limit_bytes and hints.OUT_OF_MEMORY_PATTERN.search(result.output):
            return replace(result, stop_reason=format_memory_quota_message(spec.memory_limit_bytes))
        if tool := hints.find_missing_tool(result.exit_code, result.output):
            hint = f"`{tool}` was not found: install it on this machine, or in `setup_commands`."
            return replace(result, hint=hint, missing_tool=tool)
        effective_grants = grants.merge_grants(Grants(network=not self.backend.guarantees[NO_HOST_PORTS]))
        withheld_variables = {name: value for name, value in self._environ.items() if name not in spec.env}
        hint = hints.build_failure_hints(
            command, result.output, self._workspace, spec.tree, effective_grants, withheld_variables
        )
        return replace(result, hint=hint)

    def _get_refusal_reason(self, command: str, script: str) -> str:
        """Return the reason for refusing `command`, rewritten as `script`, or "" if it is allowed."""
        if "\0" in command or len(script.encode(errors="replace")) > MAX_COMMAND_BYTES:
            return "The command was not run: it contains a NUL or is longer than 128 KiB. Put it in a file."
        if not self.backend.guarantees[NO_SIGNALS] and hints.KILL_BY_NAME_PATTERN.search(command):
            return "The command was not run: a kill by name could end the user's own programs. Kill by process id."
        return ""


async def _read_output_until_exit(process: Process, output_buffer: OutputBuffer) -> str:
    """Read the output of `process` and wait for its exit.

    Return the stop reason if the output exceeds the size limit, else "".
    """
    assert process.stdout
    if not (stop_reason := await output_buffer.read_stream(process.stdout)):
        await process.wait()
    return stop_reason


def _terminate_process_over_quota(
    process: Process, external_program: ExternalProgram | None, quota_monitor: asyncio.Task[str]
) -> None:
    if not quota_monitor.cancelled():
        if external_program:
            external_program.on_quota_exceeded(quota_monitor.result())
        with suppress(ProcessLookupError):
            process.terminate()
