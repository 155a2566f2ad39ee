"""Requests for the user's approval: of setup commands, the network, other grants, and changes to protected files."""

import asyncio
import re
from collections.abc import Collection, Sequence

from swarm_ray.agent.tools.base import ConversationContext
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.blackboard import queries, test_queries
from swarm_ray.policy.approvals import find_task_approvals
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Grants, Task
from swarm_ray.utils.errors import RefusedError, SwarmError
from swarm_ray.workspace.commit_reader import CommitReader

_AFFIRMATIVE_ANSWERS = frozenset(
    "y yes ok okay confirm confirmed approve approved go goahead looksgood yesplease lgtm sure oui ja si sí sim "
    "да はい 네 예 确认 確認 是 是的 好 好的 可以 同意 没问题 沒問題 开始".split()
)


_NEGATIVE_ANSWERS = frozenset("n no cancel abort stop quit non nein нет いいえ 否 不 取消".split())

RERUN_SETUP_REQUEST_TEXT = "run setup again, with the network, on the files that this run's tasks write"


class ApprovalDeniedError(RefusedError):
    """The user denied the request, or no user is available to answer it."""


def is_affirmative_answer(answer: str) -> bool:
    return _normalize_answer(answer) in _AFFIRMATIVE_ANSWERS


def is_negative_answer(answer: str) -> bool:
    return _normalize_answer(answer) in _NEGATIVE_ANSWERS


def _normalize_answer(answer: str) -> str:
    """Return `answer` in lower case, without whitespace and punctuation."""
    return "".join(re.findall(r"\w+", answer.lower()))


async def ask_user(conversation: ConversationContext, question: str) -> str:
    """Return the user's answer to `question`, or an empty string if questions are disabled for the run."""
    with conversation.deadline.pause_clock():
        return await conversation.worker.blackboard.run.ask_user(conversation.tool_call_key, question)


async def require_approval(conversation: ConversationContext, request: str, kinds: Collection[str] = ()) -> None:
    """Ask the user to allow `request`, and raise ApprovalDeniedError unless they agree.

    `--yes` skips questions and grants nothing, so it denies the request. `--allow` approves it if it lists all `kinds`.
    """
    if kinds and set(kinds) <= set(conversation.worker.settings.allow):
        return
    requester = conversation.agent_identity.subscriber.name
    answer = await ask_user(conversation, f"{requester} asks to {request}\nAllow it? (yes/no)")
    if not is_affirmative_answer(answer):
        denial_reason = f'The user said: "{answer}".' if answer else "The user cannot be asked."
        warning = f"Not allowed, since only the user can: {requester} asked to {request}"
        conversation.worker.emit_warning(warning, conversation.agent_identity.task_name)
        raise ApprovalDeniedError(f"Only the user can allow you to {request}\n{denial_reason}")


async def request_access(
    conversation: ConversationContext, reason: str, setup_commands: Sequence[str], network: bool
) -> None:
    """Add `setup_commands` to the run, and network access if `network` is set.

    Approval is required unless the run already has network access. Raises RefusedError if approval is denied or setup
    fails.
    """
    if not conversation.worker.node.get_grants().network:
        requests = [f"run this setup with the network: {command}" for command in setup_commands]
        kinds = ["setup_commands"] if setup_commands else []
        if network:
            requests.append("give all commands the network")
            kinds.append("network")
        await require_approval(conversation, "\nand to ".join(requests) + f"\nWhy: {reason}", kinds)
    with conversation.deadline.pause_clock():
        await apply_amendment(conversation.worker, ev.Amended(Grants(network=network), tuple(setup_commands)))


async def request_setup_rerun(conversation: ConversationContext, reason: str) -> None:
    """Allow setup to run again on changed manifests. Raise ApprovalDeniedError if the user denies it."""
    if not conversation.worker.node.setup.can_rerun_setup:
        await require_approval(conversation, f"{RERUN_SETUP_REQUEST_TEXT}\nWhy: {reason}", ["setup_commands"])
        await apply_amendment(conversation.worker, ev.Amended(rerun_setup=True))


async def apply_amendment(worker: WorkerContext, amendment: ev.Amended) -> None:
    """Record `amendment`. Raise RefusedError if its setup commands fail on the merged work.

    The commands are run before `amendment` is recorded, so that the model can correct a failing command, which would
    otherwise end the run.
    """
    if amendment.setup_commands:
        amendment.commit = await worker.blackboard.query(queries.get_head_commit)
        try:
            await worker.node.setup.validate_setup_commands(amendment.commit, amendment.setup_commands)
        except SwarmError as error:
            raise RefusedError(f"Setup runs on the merged work, where it failed. {error}") from None
    await worker.blackboard.run.record_amendment(amendment)


async def require_task_approval(
    conversation: ConversationContext, task: Task, previous_task: Task | None = None
) -> None:
    """Require approval of the grants and protected files that `task` adds after planning.

    Additions are determined relative to `previous_task`.
    """
    worker = conversation.worker
    base = CommitReader(worker.node.repo.git, conversation.environment.commit)
    is_user_task = await worker.blackboard.query(test_queries.is_user_task, task.name)
    approvals = await asyncio.to_thread(
        find_task_approvals, task, worker.run_config.shared_checks, base, previous_task, is_user_task=is_user_task
    )
    requests = []
    kinds = list(approvals.grants)
    if approvals.grants:
        requests.append(f'give "{task.name}" these grants: {approvals.grants}')
    if paths := approvals.protected_paths:
        requests.append(f'let "{task.name}" change protected files: {", ".join(paths[:10])}')
        kinds.append("protected_files")
    if requests:
        await require_approval(conversation, "\nand to ".join(requests), kinds)
    if paths:
        await worker.blackboard.run.record_amendment(ev.Amended(approved_paths=tuple(paths)))
