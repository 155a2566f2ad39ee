"""Decides whether an attempt's changes to existing tests may be merged, and asks the user if they need approval."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from swarm_ray.agent.consent import is_affirmative_answer
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard.messages import Lease
from swarm_ray.pipeline.baselines import RunComparator
from swarm_ray.policy.secret_masking import SecretMasker
from swarm_ray.policy.test_files import TestOverlay, is_test_path
from swarm_ray.policy.write_policy import Approvals, WritePolicy
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Task
from swarm_ray.utils.text import truncate_middle
from swarm_ray.verification.outcome_comparator import OutcomeComparator
from swarm_ray.verification.test_overlay import find_overlay_failure
from swarm_ray.workspace.commit_reader import CommitReader

MAX_DIFF_CHARACTERS = 20_000
MAX_REASON_CHARACTERS = 1500


def create_write_policy(worker: WorkerContext, lease: Lease) -> WritePolicy:
    """Return the write policy of the leased task, with what the user has approved for it."""
    approvals = Approvals(
        unapproved_tree=None if lease.is_user_task else CommitReader(worker.node.repo.git, worker.node.snapshot),
        approved_paths=worker.run_config.approved_paths,
        allows_protected_files="protected_files" in worker.settings.allow,
        can_ask_user=not worker.settings.yes,
        withheld_patterns=worker.run_config.start_event.withheld_patterns,
    )
    return WritePolicy(lease.task, lease.task.verification_commands + worker.run_config.shared_checks, approvals)


async def compare_with_base(
    worker: WorkerContext, task: Task, write_policy: WritePolicy, result: ev.AttemptResult
) -> str:
    """Return an error message if a test that ran on the base of `result` is now skipped or missing, or else "".

    The snapshot's baseline is stored for the final gate anyway. A later base is run only if a test is skipped, and the
    gate detects the missing tests.
    """
    paths = [
        *write_policy.filter_changed_paths(result.changed, "approved"),
        *write_policy.filter_changed_paths(result.changed, "needs_approval"),
    ]
    comparator: OutcomeComparator
    if result.base == worker.node.snapshot:
        comparator = RunComparator(worker, paths, worker.node.run_checks)
    elif any(check.tests and check.tests.skipped for check in result.checks):
        comparator = OutcomeComparator(worker.node, worker.node.run_checks, result.base, paths)
    else:
        return ""
    checks = await comparator.run_checks(task, result.commit, known_results=result.checks) if result.checks else ()
    if checks and checks[-1].exit_code:
        return f"The check `{checks[-1].command}` is not accepted. {checks[-1].output}"
    return ""


async def review_test_changes(
    *,
    worker: WorkerContext,
    task_name: str,
    write_policy: WritePolicy,
    result: ev.AttemptResult,
    secret_masker: SecretMasker,
    run_checks: Callable[[str], Awaitable[Sequence[ev.CheckResult]]],
) -> ev.AttemptResult:
    """Return `result`, whose checks passed, with its `extended_tests` and `approved_paths`, or with an `error`.

    `run_checks` runs the task's checks on the commit that it is given.
    """
    approved_paths = write_policy.filter_changed_paths(result.changed, "approved")
    extended_paths = write_policy.filter_changed_paths(result.changed, "extended")
    requested_paths = write_policy.filter_changed_paths(result.changed, "needs_approval")
    overlay = TestOverlay(result.base, dict.fromkeys(extended_paths, result.base), approved_paths)
    failure = await find_overlay_failure(worker.node.repo, overlay, result.commit, result.checks, run_checks)
    if failure:
        added_paths = (path for path in result.changed if is_test_path(path) and path not in approved_paths)
        requested_paths = tuple(dict.fromkeys([*requested_paths, *extended_paths, *added_paths]))
        extended_paths = ()
    if requested_paths and "protected_files" not in worker.settings.allow:
        diff = await worker.node.repo.get_diff(result.base, result.commit, requested_paths)
        answer = await _ask_for_approval(worker, task_name, secret_masker.mask_secrets(diff), result.summary, failure)
        if not is_affirmative_answer(answer):
            return replace(result, error=_report_denial(worker, task_name, requested_paths, answer, failure))
    return replace(result, extended_tests=extended_paths, approved_paths=approved_paths + requested_paths)


async def _ask_for_approval(
    worker: WorkerContext, task_name: str, diff: str, reason: str, failure: ev.CheckResult | None
) -> str:
    """Return the user's answer. It is stored by the changed lines, so a resume or a rebase does not ask again."""
    changed_lines = "\n".join(line for line in diff.splitlines() if line.startswith(("+", "-")))
    key = f"tests {worker.run_config.generation}/{task_name}/{hashlib.sha256(changed_lines.encode()).hexdigest()}"
    lines = [
        f'"{task_name}" asks to change existing tests or their configuration:',
        truncate_middle(diff, MAX_DIFF_CHARACTERS).rstrip(),
        f"`{failure.command}`: {failure.output.splitlines()[0]}" if failure else "",
        f"Why: {truncate_middle(reason, MAX_REASON_CHARACTERS).strip() or 'no reason was given'}",
        "Allow it? (yes/no)",
    ]
    return await worker.blackboard.run.ask_user(key, "\n".join(filter(None, lines)))


def _report_denial(
    worker: WorkerContext, task_name: str, paths: Sequence[str], answer: str, failure: ev.CheckResult | None
) -> str:
    """Return the error message for the model. If the user was not asked, also emit a warning."""
    path_list = ", ".join(paths[:10])
    if not answer:
        warning = (
            f'"{task_name}" may not change the existing tests in {path_list}. '
            "Resume with `--no-yes` to be asked, or with `--allow protected_files`."
        )
        worker.emit_warning(warning, task_name)
    denial_reason = f'The user said: "{answer}".' if answer else "The user cannot be asked."
    message = (
        f"{path_list} is protected: changing an existing test needs the user's approval. {denial_reason} "
        "Restore the existing tests, and change the code under test instead."
    )
    return f"{message}\n`{failure.command}`: {failure.output}" if failure else message
