"""`TaskEnvironment`: file access and command execution on one checkout."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from swarm_ray.policy.secret_masking import SecretMasker
from swarm_ray.policy.write_policy import WritePolicy
from swarm_ray.sandbox import CommandResult
from swarm_ray.sandbox.granted_values import resolve_exposed_paths
from swarm_ray.sandbox.hints import CROSS_DEVICE_ERROR_PATTERN
from swarm_ray.sandbox.shared_loopback import SharedLoopback
from swarm_ray.sandbox.strict_shell import rewrite_check_command, rewrite_task_command
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Grants, Task
from swarm_ray.utils.errors import SandboxKilledError, SwarmError
from swarm_ray.utils.threads import wrap_in_thread
from swarm_ray.verification.command_observer import CommandKind, CommandObserver, report_command
from swarm_ray.verification.command_registry import CommandRegistry, LoggedCommand
from swarm_ray.verification.file_inspection import is_file_inspection
from swarm_ray.verification.make_targets import may_run_make, run_checks_with_fresh_targets
from swarm_ray.verification.test_counts import count_tests
from swarm_ray.verification.test_reports.collector import ReportCollector
from swarm_ray.verification.test_reports.missing_grants import describe_missing_grant
from swarm_ray.verification.test_reports.outcomes import RunnerReport, build_test_report
from swarm_ray.workspace import Checkout, FileOperations

if TYPE_CHECKING:
    from swarm_ray.verification.environment import NodeEnvironment

OUTDATED_SETUP_HINT = (
    "{} changed after setup ran, so this used its old dependencies and output. To have setup run again, "
    "the executor calls `report_blocked` with `rerun_setup`, or the user passes `--rerun-setup`."
)


class TaskEnvironment:
    """A tree of `commit` to read, modify and run commands in. It is checked out on first use.

    Create one with `NodeEnvironment.open_environment`.
    """

    def __init__(
        self,
        *,
        node: NodeEnvironment,
        commit: str,
        base: str,
        task: Task | None,
        write_policy: WritePolicy | None,
        secret_masker: SecretMasker,
        exit_stack: AsyncExitStack,
        observer: CommandObserver | None = None,
    ) -> None:
        self.commit = commit
        self.commit_without_held_out_files = ""  # Set if `commit` has held-out files, which setup must not read.
        self.secret_masker = secret_masker
        self.active_checkout: Checkout | None = None
        self._files: FileOperations | None = None
        self.base = base
        self._node = node
        self._task = task
        self._write_policy = write_policy
        self._exit_stack = exit_stack
        self._observer = observer
        self._loopback: SharedLoopback | None = None
        self._loopback_stack = AsyncExitStack()
        self._checkout_lock = asyncio.Lock()
        self._passed_commands: dict[tuple[str, CommandKind], list[str]] = {}  # By commit and kind.
        self.commands = CommandRegistry(node.state_directory.sandbox_directory)

    @property
    def layer_commit(self) -> str:
        """The commit that setup runs on. It follows `commit`, which an attempt advances."""
        return self.commit_without_held_out_files or self.commit

    @property
    def task_timeout_seconds(self) -> float:
        """The task's `timeout_seconds`, or that field's default if there is no task."""
        return self._task.timeout_seconds if self._task else Task.model_fields["timeout_seconds"].default

    @property
    def grants(self) -> Grants:
        """The grants of the run and of the task."""
        return self._node.get_grants(self._task)

    @property
    def has_external_effects(self) -> bool:
        """Whether a command can change state outside the checkout: through the network, or without a sandbox."""
        grants = self._node.get_grants(self._task)
        return grants.network or bool(grants.host_ports) or self._node.settings.sandbox == "none"

    @property
    def has_repeatable_checks(self) -> bool:
        """Whether the task's checks may run again. With `recheck: false` they may consume external state."""
        return self._task is None or self._task.is_rechecked or not self.has_external_effects

    async def prepare_checkout(self) -> Checkout:
        """Return the checkout, ready for commands."""
        checkout = await self._acquire_checkout()
        await checkout.ensure_git_directory()
        return checkout

    async def _acquire_checkout(self) -> Checkout:
        """Return the checkout, acquiring one from the node's pool on the first call."""
        async with self._checkout_lock:
            if self.active_checkout is None:
                await self._node.fetch_commit(self.commit)
                if self.base != self.commit:
                    await self._node.fetch_commit(self.base)
                self.active_checkout = await self._exit_stack.enter_async_context(
                    self._node.checkouts.acquire_checkout(
                        self.commit, self.base, is_for_checks=self._write_policy is None, allows_commands=False
                    )
                )
                # Registered after the checkout, so that all commands have exited before it is released.
                self._exit_stack.push_async_exit(self._loopback_stack)
                self._exit_stack.push_async_callback(self.commands.close)
            return self.active_checkout

    async def get_files(self) -> FileOperations:
        """Return file operations on the checkout that enforce the write policy and mask secrets."""
        checkout = await self._acquire_checkout()
        if self._files is None:
            self._files = FileOperations(checkout.path, self._node.workspace, self._write_policy, self.secret_masker)
        return self._files

    async def run_command(self, command: str, timeout: float) -> CommandResult:
        """Run `command` in the sandbox with the task's grants and quota. A failed setup gives exit code 1.

        `timeout` excludes setup. Raises `SandboxKilledError` if the sandbox is killed externally.
        """
        return await self._execute_command(command, timeout, "command")

    async def run_logged_command(self, command: str, timeout: float) -> LoggedCommand:
        """Run `command` like `run_command`, and keep its complete output in `commands`."""
        await self.prepare_checkout()
        logged_command = self.commands.start_command(
            command, partial(self._execute_command, command, timeout, "command")
        )
        await logged_command.task
        return logged_command

    async def start_background_command(self, command: str, timeout: float | None) -> LoggedCommand:
        """Start `command` and register it in `commands`. Later commands share its loopback interface."""
        checkout = await self.prepare_checkout()
        with suppress(SwarmError):  # The command's result reports a setup failure.
            await self._node.setup.ensure_setup_layer(self.layer_commit, self._observer)
        if self._loopback is None:
            sandbox = await self._node.load_sandbox()
            grants = self._node.get_grants(self._task)
            self._loopback = await self._loopback_stack.enter_async_context(
                sandbox.backend.open_shared_loopback(checkout.path, () if grants.network else grants.host_ports)
            )
        return self.commands.start_command(f"{command} &", partial(self._execute_command, command, timeout, None))

    async def stop_background_commands(self) -> None:
        """Kill the background commands and wait for their exit. Their logs remain readable."""
        await self.commands.stop_commands()
        self._loopback = None
        await self._loopback_stack.aclose()

    def list_temporary_paths(self) -> list[str]:
        """Return the paths that are in the checkout only for its running commands, and must not be committed."""
        if self._loopback is None or self.active_checkout is None:
            return []
        return self._node.sandbox.list_temporary_paths(self.active_checkout.path)

    async def run_checks(self, commands: Sequence[str], timeout: float) -> tuple[ev.CheckResult, ...]:
        """Run `commands` under the failure rules of checks, and stop after the first that fails."""
        return await self._run_until_failure(commands, timeout, "check")

    async def run_task_command(self, command: str, timeout: float) -> ev.CheckResult:
        """Run the `command` of a task that has no model."""
        [result] = await self._run_until_failure([command], timeout, "command")
        return result

    async def _run_until_failure(
        self, commands: Sequence[str], timeout: float, kind: CommandKind
    ) -> tuple[ev.CheckResult, ...]:
        """Run `commands` in order, and stop after the first that fails. Background commands are stopped first.

        Each command has `timeout` seconds from its own start, which excludes the wait for the check lock. Each command
        is reported to the observer as `kind`. The tree must have no uncommitted work, since it may be reset.
        """
        await self.stop_background_commands()
        run_commands = partial(self._run_with_fresh_targets, timeout=timeout, kind=kind)
        results = await run_commands(commands)
        earlier_commands = self._passed_commands.setdefault((self.commit, kind), [])
        if results and await self._recover_from_rename_error(results[-1], kind):
            await run_commands(earlier_commands)  # Later checks of a list may need the files that these wrote.
            results = await run_commands(commands)
        earlier_commands += [result.command for result in results if not result.exit_code]
        return results

    async def _recover_from_rename_error(self, result: ev.CheckResult, kind: CommandKind) -> bool:
        """If `result` failed to rename a directory of an overlay, reset the tree to a full copy and return True."""
        if not (result.exit_code and self.active_checkout and CROSS_DEVICE_ERROR_PATTERN.search(result.output)):
            return False
        is_repeatable = self.has_repeatable_checks if kind == "check" else not self.has_external_effects
        return is_repeatable and await self.active_checkout.reset_to_private_copy(is_for_checks=kind == "check")

    async def _run_with_fresh_targets(
        self, commands: Sequence[str], *, timeout: float, kind: CommandKind
    ) -> tuple[ev.CheckResult, ...]:
        run_in_order = partial(self._run_in_order, commands, timeout, kind)
        if kind != "check" or not commands:
            return await run_in_order()
        await self._node.fetch_commit(self._node.snapshot)
        if not await may_run_make(self._node.repo, self._node.snapshot, commands):
            return await run_in_order()
        return await run_checks_with_fresh_targets(
            repo=self._node.repo,
            checkout=await self.prepare_checkout(),
            snapshot=self._node.snapshot,
            commit=self.commit,
            read_output=partial(self._read_complete_output, timeout=timeout),
            run_checks=run_in_order,
        )

    async def _read_complete_output(self, command: str, timeout: float) -> str:
        chunks: list[str] = []
        await self._execute_command(command, timeout, None, chunks.append)
        return "".join(chunks)

    async def _run_in_order(
        self, commands: Sequence[str], timeout: float, kind: CommandKind
    ) -> tuple[ev.CheckResult, ...]:
        checks: list[ev.CheckResult] = []
        sandbox = await self._node.load_sandbox()
        is_check = kind == "check"
        rewrite_command = rewrite_check_command if is_check else rewrite_task_command
        is_inspection = is_check and self.are_file_inspections(commands)
        async with nullcontext() if is_inspection else sandbox.acquire_check_lock(), AsyncExitStack() as stack:
            collector = None
            if is_check and not is_inspection:
                tree = (await self.prepare_checkout()).path
                collector = ReportCollector(tree, sandbox.get_sandbox_path(tree))
                stack.push_async_callback(wrap_in_thread(collector.close, cancel_if_pending=False))
                await wrap_in_thread(collector.prepare_directory)()
            for command in commands:
                execute_command = partial(
                    self._execute_command, command, timeout, kind, rewrite_command=rewrite_command, collector=collector
                )
                if collector:
                    result, tests = await self._run_reported_check(collector, command, execute_command)
                else:
                    result, tests = await execute_command(), None
                output = format_command_output(result)
                duration = round(result.duration_seconds, 3)
                checks.append(ev.CheckResult(command, result.exit_code, output, duration, result.missing_tool, tests))
                if result.exit_code:
                    break
        return tuple(checks)

    def are_file_inspections(self, commands: Sequence[str]) -> bool:
        """Return whether `commands` need only the committed files: no git directory, report hooks or setup output.

        They then have no side effects, and cost less than a request to the blackboard.
        """
        return not self._node.plan.setup_commands and all(map(is_file_inspection, commands))

    async def _run_reported_check(
        self, collector: ReportCollector, command: str, execute_command: Callable[[], Awaitable[CommandResult]]
    ) -> tuple[CommandResult, ev.TestReport | None]:
        """Return the result and the tests of the check `command`. If Maven stopped at a failing test, it runs again."""
        secrets = self.secret_masker.values
        mask_secrets = partial(self._node.sandbox.mask_secrets, grants=self.grants, extra_secrets=secrets)
        collect_report = partial(wrap_in_thread(collector.collect_report), mask_secrets)
        result = await execute_command()
        collected = await collect_report()
        if collected and collected.has_maven_failure and result.exit_code and not result.stop_reason:
            with collector.defer_maven_failure():
                result = await execute_command()
            collected = await collect_report() or RunnerReport(is_complete=False)
            collected.deferred_exit_code = 1
        return await wrap_in_thread(self._build_test_report)(collector.tree, command, result, collected)

    def _is_suite(self, command: str) -> bool:
        """Return whether the check `command` may keep known failures: the test command, or a leader's final check."""
        node = self._node
        return command == node.settings.test_command or (
            command in node.plan.verification_commands
            and command not in node.run_config.start_event.plan.verification_commands
        )

    def _build_test_report(
        self, tree: Path, command: str, result: CommandResult, collected: RunnerReport | None
    ) -> tuple[CommandResult, ev.TestReport | None]:
        """Return `result` with any deferred exit code, and its tests, from the reports or else its output. Blocks."""
        node = self._node
        grants = node.get_grants(self._task)
        results = collected.results if collected else []
        if not results and (counts := count_tests(result.output)):
            report = ev.TestReport(counts["passed"], counts["failed"], counts["skipped"])
        elif collected:
            report = build_test_report(results, is_complete=collected.is_complete and not result.stop_reason)
        else:
            report = None
        if report and collected and result.exit_code and not collected.may_explain_exit and self._is_suite(command):
            report = replace(report, has_other_failure=True)
        if collected and not result.exit_code:
            result = replace(result, exit_code=collected.deferred_exit_code)
        if not (report and report.skipped):
            return result, report
        missing_grant = describe_missing_grant(
            report,
            results,
            workspace=node.workspace,
            tree=tree,
            exposed_paths=resolve_exposed_paths(node.workspace.resolve(), grants.expose),
            granted_variables={*grants.pass_env, *grants.env},
            withheld_variables=node.sandbox.list_withheld_variables(grants),
        )
        return result, replace(report, missing_grant=missing_grant)

    async def _execute_command(
        self,
        command: str,
        timeout: float | None,
        kind: CommandKind | None,
        log_output: Callable[[str], None] | None = None,
        rewrite_command: Callable[[str], str] = str,
        collector: ReportCollector | None = None,
    ) -> CommandResult:
        """Run `command`, and report it to the observer as `kind` unless that is None."""
        node = self._node
        observer = self._observer if kind else None
        is_inspection = kind == "check" and collector is None
        checkout = await (self._acquire_checkout() if is_inspection else self.prepare_checkout())
        try:
            if collector:
                layer = await node.setup.prepare_check(self.layer_commit, checkout.path, observer)
            else:
                layer = await node.setup.ensure_setup_layer(self.layer_commit, observer)
        except SandboxKilledError:
            raise
        except SwarmError as error:  # A manifest or source that breaks setup is a defect that the attempt must fix.
            return CommandResult(1, str(error), 0.0)
        grants = node.get_grants(self._task)
        is_snapshot_check = collector is not None and self._write_policy is None and self.commit == node.snapshot
        # What is compiled from granted files or values must not reach commands without those grants.
        build_cache = await node.load_build_cache(
            is_writable=is_snapshot_check and not (grants.expose or grants.pass_env)
        )
        with report_command(observer, kind or "command", self.secret_masker.mask_secrets(command)) as report_output:
            async with node.admit_check(command) if collector else nullcontext() as on_usage:
                result = await node.sandbox.run(
                    command,
                    checkout.path,
                    grants=grants,
                    timeout=timeout,
                    layer=layer,
                    quota=(self._task and self._task.resources) or node.settings.resources,
                    rewrite_command=partial(
                        collector.instrument_command, rewrite_command, is_suite=self._is_suite(command)
                    )
                    if collector
                    else rewrite_command,
                    writable_paths=[collector.directory] if collector else [],
                    extra_secrets=self.secret_masker.values,
                    loopback=self._loopback,
                    build_cache=build_cache,
                    on_output=_combine_callbacks(log_output, report_output),
                    on_usage=on_usage,
                )
        if not result.exit_code or node.setup.can_rerun_setup:
            return result
        if changed_paths := await node.setup.list_paths_requiring_rerun(self.layer_commit):
            return result.append_hint(OUTDATED_SETUP_HINT.format(", ".join(changed_paths[:5])))
        return result


def _combine_callbacks(*callbacks: Callable[[str], None] | None) -> Callable[[str], None] | None:
    """Return a function that calls each non-None item of `callbacks`, or None if every item is None."""

    def invoke_callbacks(text: str) -> None:
        for callback in filter(None, callbacks):
            callback(text)

    return invoke_callbacks if any(callbacks) else None


def format_command_output(result: CommandResult) -> str:
    """Return the output, stop reason and hint of `result` on separate lines."""
    return "\n".join(filter(None, (result.output.rstrip(), result.stop_reason, result.hint)))
