"""One attempt at a task: run its command or agent, commit the changes, and check that commit on a clean tree."""

import errno
import re
import shutil
from contextlib import AsyncExitStack, suppress

from loguru import logger
from msgspec.structs import replace

from swarm_ray.agent.activity import ActivityReporter
from swarm_ray.agent.loop import AgentLimitError
from swarm_ray.agent.metered_model import AgentAbortedError, HistoryRejectedError
from swarm_ray.agent.tools.commands import BlockedResult
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard.messages import Lease
from swarm_ray.core.continuation import Feedback
from swarm_ray.core.exit_conditions import apply_exit_condition, describe_unmet_condition
from swarm_ray.core.metrics import parse_metrics
from swarm_ray.core.objective import parse_objective
from swarm_ray.core.task_state import ClaimOutcome
from swarm_ray.pipeline.baselines import run_attempt_checks
from swarm_ray.roles.base_checks import BaseCheckRunner
from swarm_ray.roles.task_conversation import TaskConversation
from swarm_ray.roles.test_change_review import compare_with_base, create_write_policy, review_test_changes
from swarm_ray.schema import events as ev
from swarm_ray.utils.errors import SandboxKilledError, SwarmError
from swarm_ray.utils.text import truncate_middle
from swarm_ray.verification.task_environment import TaskEnvironment
from swarm_ray.verification.test_reports import describe_failure

MAX_SUMMARY_CHARACTERS = 8_000
MIN_FREE_DISK_BYTES = 8 * 2**20
NO_CHANGE_QUESTION = (
    "You changed no file, and the task's checks passed before you started, so they do not show that it is done. "
    "Is no change needed? If so, say why. Otherwise make the change now."
)
_CONFLICT_MARKER_PATTERN = re.compile(rb"^(?:<{7}|>{7})(?: |\r?$)", re.MULTILINE)


async def run_lease(worker: WorkerContext, lease: Lease) -> None:
    """Run one attempt at the leased task, and report its outcome to the blackboard."""
    task = lease.task
    if not (task.command or task.needs_model or task.verification_commands or task.expected_artifacts):
        worker.blackboard.call_nowait(
            worker.blackboard.leases.finish_lease, task.name, lease.epoch, "passed", None, b""
        )
        return
    logger.info("{!r}: attempt {} starts", task.name, lease.attempt)
    if follow_up_lease := await (runner := _LeaseRunner(worker, lease)).run():
        await _LeaseRunner(worker, follow_up_lease, runner.summary).run()


class _LeaseRunner:
    _environment: TaskEnvironment
    _base_check_runner: BaseCheckRunner

    def __init__(self, worker: WorkerContext, lease: Lease, earlier_summary: str = "") -> None:
        task = lease.task
        self._earlier_summary = earlier_summary
        self._worker = worker
        self._lease = lease
        self._task = task
        self._write_policy = None  # The advisor's environment is read-only.
        if task.assignee != "advisor":
            self._write_policy = create_write_policy(worker, lease)
        self._observer = ActivityReporter(worker, task.name)
        self._result = ev.AttemptResult(lease.base_commit, lease.start_commit)
        self._original_start_commit = lease.start_commit
        self._has_uncommitted_work = False
        self._is_rebased = False
        self._conflict_paths: tuple[str, ...] = ()
        self._command_output = ""

    @property
    def summary(self) -> str:
        return self._result.summary

    async def run(self) -> Lease | None:
        """Run the attempt and report its outcome, or return a lease that asks the model why nothing changed."""
        async with AsyncExitStack() as exit_stack:
            outcome = await self._run_to_outcome(exit_stack)
            if outcome == "passed" and await self._should_confirm_no_change():
                feedback = Feedback(question=NO_CHANGE_QUESTION)
                commit = self._result.commit
                return replace(self._lease, is_resumed=True, feedback=feedback, start_commit=commit, head_commit=commit)
            if outcome == "failed" and self._is_disk_full():
                reason = f"The disk that holds {self._worker.node.state_directory.path} is full."
                await self._worker.stop_run("paused", reason, "disk")
            await self._report_outcome(outcome)
        return None

    async def _should_confirm_no_change(self) -> bool:
        """Return whether a model that may write has changed nothing, and has not been asked about that yet."""
        task = self._task
        context = self._lease.prompt_context
        if not (context and self._write_policy and task.verification_commands) or task.writable_files == ():
            return False
        if (
            task.objective
            or self._result.commit != self._result.base
            or (self._lease.feedback and self._lease.feedback.question)
        ):
            return False
        [transcript] = await self._worker.blackboard.transcripts.get_transcripts([context.conversation_id])
        return not any(NO_CHANGE_QUESTION in message.text for message in transcript)

    async def _run_to_outcome(self, exit_stack: AsyncExitStack) -> ClaimOutcome:
        """Execute and verify the task, and convert errors to outcomes."""
        try:
            await self._open_environment(exit_stack)
            try:
                return await self._execute_task() or await self._verify_commit()
            except AgentLimitError as error:
                return await self._verify_unfinished_work(str(error))
        except SandboxKilledError as error:
            return self._record_error("lost", str(error))
        except (AgentAbortedError, SwarmError, OSError) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                await self._worker.stop_run("paused", f"The disk is full: {error}", "disk")
            self._result = replace(self._result, is_history_rejected=isinstance(error, HistoryRejectedError))
            message = str(error)
        with suppress(SwarmError, OSError):
            await self._commit_changes()
        return self._record_error("failed", message)

    async def _open_environment(self, exit_stack: AsyncExitStack) -> None:
        """Open the environment at the lease's `start_commit`, rebased onto the head if the lease has feedback."""
        node = self._worker.node
        lease = self._lease
        await node.fetch_commit(lease.start_commit)
        if (feedback := lease.feedback) and feedback.dropped_paths:
            await node.fetch_commit(feedback.checkpoint_commit)
            commit = await node.repo.add_files(lease.start_commit, feedback.checkpoint_commit, feedback.dropped_paths)
            lease = self._lease = replace(lease, start_commit=commit)
        if lease.feedback and lease.head_commit != lease.base_commit:
            await node.fetch_commit(lease.head_commit)
            commit = lease.head_commit
            if lease.start_commit != lease.base_commit:
                commit, conflicts = await node.repo.merge_with_markers(commit, lease.base_commit, lease.start_commit)
                self._conflict_paths = tuple(conflicts)
            lease = self._lease = replace(lease, base_commit=lease.head_commit, start_commit=commit)
            self._is_rebased = True
        self._environment = await exit_stack.enter_async_context(
            node.open_environment(lease.start_commit, self._task, self._write_policy, self._observer, lease.base_commit)
        )
        self._base_check_runner = BaseCheckRunner(self._worker, self._task, lease.base_commit, self._environment)
        exit_stack.push_async_callback(self._base_check_runner.close)
        self._has_uncommitted_work = True
        with suppress(SwarmError):  # Commands report the setup error, and the agent can still fix the files.
            await node.setup.ensure_setup_layer(lease.start_commit, self._observer)

    async def _execute_task(self) -> ClaimOutcome | None:
        """Run the task's command or agent and commit its changes. Return None if they are ready to be verified."""
        task = self._task
        if self._lease.kind == "baseline":
            return None
        if self._write_policy and (task.command or task.needs_model):
            self._base_check_runner.start_file_inspections()
        if task.command:
            command_result = await self._environment.run_task_command(task.command, task.timeout_seconds)
            output = self._command_output = command_result.output
            self._result = replace(self._result, summary=truncate_middle(output, MAX_SUMMARY_CHARACTERS))
            if command_result.exit_code:
                return self._record_error("failed", f"Its command exited with {command_result.exit_code}:\n{output}")
        elif self._lease.prompt_context:
            if self._write_policy:
                await self._base_check_runner.start_if_isolated()
            reply = await TaskConversation(
                worker=self._worker,
                lease=self._lease,
                prompt_context=self._lease.prompt_context,
                environment=self._environment,
                write_policy=self._write_policy,
                is_rebased=self._is_rebased,
                conflicts=self._conflict_paths,
            ).run()
            if isinstance(reply, BlockedResult):
                await self._commit_changes()
                return self._record_error("blocked", f"The executor cannot go on: {reply.reason}")
            summary = f"{self._earlier_summary}\n\n{reply}" if self._earlier_summary else reply
            self._result = replace(self._result, summary=truncate_middle(summary, MAX_SUMMARY_CHARACTERS))
        return await self._commit_and_validate_changes()

    async def _verify_unfinished_work(self, limit_message: str) -> ClaimOutcome:
        """Verify the files of an agent that reached a limit.

        The attempt passes only if it changed files, its checks pass, and one of them fails on the base commit.
        With an objective, passing checks suffice, since the metric decides whether the iteration is kept.
        """
        self._result = replace(self._result, summary=limit_message)
        outcome = await self._commit_and_validate_changes() or await self._verify_commit()
        if outcome != "passed":
            return self._record_error(outcome, f"{limit_message} {self._result.error}")
        if self._task.objective or any(check.exit_code for check in self._result.base_checks):
            return "passed"
        return self._record_error("failed", f"{limit_message} No check that failed before its work passes now.")

    async def _commit_and_validate_changes(self) -> ClaimOutcome | None:
        """Commit the checkout, and return "failed" if it violates the write policy or has conflict markers."""
        violations = list(await self._commit_changes())
        for path in dict.fromkeys(self._lease.conflict_marker_paths + self._conflict_paths):
            marker_count = await self._count_conflict_markers(self._result.commit, path)
            if marker_count > await self._count_conflict_markers(self._result.base, path):
                violations.append(f"{path} still has conflict markers.")
        return self._record_error("failed", "\n".join(violations)) if violations else None

    async def _count_conflict_markers(self, commit: str, path: str) -> int:
        return len(_CONFLICT_MARKER_PATTERN.findall(await self._worker.node.repo.read_file(commit, path) or b""))

    async def _commit_changes(self) -> tuple[str, ...]:
        """Commit the checkout unless it is committed, read-only or unused, and return its write policy violations."""
        task = self._task
        lease = self._lease
        if not self._has_uncommitted_work or lease.kind == "baseline":
            return ()
        self._result = replace(self._result, base=lease.base_commit, commit=lease.start_commit)
        is_unchanged = self._environment.active_checkout is None and lease.start_commit == lease.base_commit
        if is_unchanged or self._write_policy is None or not (task.command or task.needs_model):
            return ()
        checkout = self._environment.active_checkout or await self._environment.prepare_checkout()
        commit_result = await checkout.commit_changes(
            lease.base_commit, self._write_policy, task.name, self._environment.secret_masker
        )
        self._has_uncommitted_work = False
        self._environment.commit = commit_result.commit
        self._result = replace(
            self._result,
            commit=commit_result.commit,
            changed=commit_result.changed_paths,
            dropped=commit_result.excluded_paths,
        )
        if checkout.secret_violations and task.needs_model:
            return (*commit_result.violations, "The changes to those files were not kept.")
        return commit_result.violations

    async def _verify_commit(self) -> ClaimOutcome:
        """Check the task's `expected_artifacts`, its `verification_commands` and, for a loop, its `exit_condition`."""
        task = self._task
        if task.expected_artifacts:
            files = await self._environment.get_files()
            if missing_paths := [path for path in task.expected_artifacts if not files.has_path(path)]:
                message = f"These expected_artifacts do not exist: {', '.join(missing_paths)}"
                return self._record_error("failed", message)
        if self._result.changed:
            await self._base_check_runner.start_if_isolated()
        checks = await run_attempt_checks(self._worker, task, self._environment, self._result.base)
        self._result = replace(self._result, checks=checks)
        if checks and (last_check := checks[-1]).exit_code:
            message = f"{describe_failure(last_check)}\n{last_check.output}"
            if self._result.dropped:
                message += f"\nLeft out of the commit: {', '.join(self._result.dropped[:20])}"
            return self._record_error("failed", message)
        if task.task_type != "loop":
            return await self._verify_existing_tests()
        output = "\n".join(check.output for check in checks) if checks else self._command_output
        self._result = replace(self._result, metrics=parse_metrics(output))
        if task.objective and (objective := parse_objective(task.objective)).get_value(self._result.metrics) is None:
            message = f'The checks printed no clear, finite number such as "{objective.metric_name}=1234.5".'
            return self._record_error("failed", f"{message}\n{truncate_middle(output, MAX_SUMMARY_CHARACTERS)}")
        unmet_condition = describe_unmet_condition(task.exit_condition, output) if task.exit_condition else ""
        # With an objective, any iteration may be the one that is merged.
        outcome = await self._verify_existing_tests() if task.objective or not unmet_condition else "passed"
        return self._record_error("iterated", unmet_condition) if unmet_condition and outcome == "passed" else outcome

    async def _verify_existing_tests(self) -> ClaimOutcome:
        """Verify that a commit whose checks pass has not disabled tests, or changed them without approval."""
        if self._write_policy is None or not self._result.changed:
            return "passed"
        self._result = await self._base_check_runner.add_base_results(self._result)
        if message := await compare_with_base(self._worker, self._task, self._write_policy, self._result):
            return self._record_error("failed", message)
        self._result = await review_test_changes(
            worker=self._worker,
            task_name=self._task.name,
            write_policy=self._write_policy,
            result=self._result,
            secret_masker=self._environment.secret_masker,
            run_checks=self._run_checks_on_commit,
        )
        return "failed" if self._result.error else "passed"

    async def _run_checks_on_commit(self, commit: str) -> tuple[ev.CheckResult, ...]:
        """Run the task's checks on `commit` in a checkout of their own."""
        task = self._task
        async with self._worker.node.open_environment(
            commit, task, observer=self._observer, base=self._result.base
        ) as environment:
            checks = await run_attempt_checks(self._worker, task, environment, self._result.base)
        return apply_exit_condition(task.exit_condition, checks)

    def _record_error(self, outcome: ev.ReturnReason, message: str) -> ev.ReturnReason:
        """Store `message` in the attempt's result, and return `outcome`."""
        self._result = replace(self._result, error=message)
        return outcome

    async def _report_outcome(self, outcome: ClaimOutcome) -> None:
        """Send the outcome to the blackboard, with a git bundle of the new commit if this worker is remote."""
        worker = self._worker
        lease = self._lease
        result = self._result
        bundle = b""
        if not worker.is_local and result.commit not in (result.base, self._original_start_commit):
            bundle = await worker.node.repo.create_bundle(result.commit, [result.base])
        logger.info("{!r}: attempt {} {}", self._task.name, lease.attempt, outcome)
        worker.blackboard.call_nowait(
            worker.blackboard.leases.finish_lease, self._task.name, lease.epoch, outcome, result, bundle
        )

    def _is_disk_full(self) -> bool:
        state_path = self._worker.node.state_directory.path
        return state_path.exists() and shutil.disk_usage(state_path).free < MIN_FREE_DISK_BYTES
