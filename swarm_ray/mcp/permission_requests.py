"""Detection of the parts of an assistant's plans, budgets and answers that need the user's approval."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from swarm_ray.api.held_out import count_workspace_failures
from swarm_ray.api.run import Run
from swarm_ray.blackboard import queries
from swarm_ray.config.validation.problems import escape_to_single_line
from swarm_ray.policy.approvals import find_task_approvals, get_requested_grants
from swarm_ray.reporting.event_text import format_count
from swarm_ray.schema import events as ev
from swarm_ray.schema.chat import Reply
from swarm_ray.schema.plan import Budget, Grants, Plan, Task
from swarm_ray.workspace import Repo
from swarm_ray.workspace.commit_reader import CommitReader

_DOCUMENT_SUFFIXES = (".md", ".mdc", ".rst", ".txt")


class PermissionRequest(NamedTuple):
    """An action that needs approval.

    `kind` is in `ALLOWABLE_PERMISSION_KINDS`, or is "budget", "answer", "held_out" or "pull_request".
    `description` completes the sentence "The assistant asks to".
    """

    kind: str
    description: str


def find_plan_requests(plan: Plan, workspace: Path) -> Iterator[PermissionRequest]:
    """Yield a request for each setup command, grant, and rule or image that is not a file of `workspace`."""
    for command in plan.setup_commands:
        yield PermissionRequest(
            "setup_commands", escape_to_single_line(f"run this setup command with the network: {command}")
        )
    for rule in plan.rules:
        if "://" in rule or not Path(rule).is_relative_to(workspace) or not rule.endswith(_DOCUMENT_SUFFIXES):
            yield PermissionRequest("rules", escape_to_single_line(f"read {rule} and show it to the models"))
    if plan.held_out and plan.held_out.files:  # Like `expose`, it can name ignored files and those of other projects.
        description = f"let the held-out checks read {', '.join(plan.held_out.files)}"
        yield PermissionRequest("expose", escape_to_single_line(description))
    for path in plan.images:
        if not Path(path).resolve().is_relative_to(workspace):
            yield PermissionRequest("rules", escape_to_single_line(f"read {path} and show it to the models"))
    yield from _find_grant_requests(plan, "all commands")
    for task in plan.tasks:
        yield from _find_grant_requests(task, f'task "{task.name}"')


def find_added_task_requests(task: Task, run: Run) -> Iterator[PermissionRequest]:
    """Yield requests for the grants of `task`, and for protected files that it could change in `run`."""
    yield from _find_grant_requests(task, f'task "{task.name}"')
    base = CommitReader(Repo.from_workspace(run.workspace).git, run.state.graph.head_commit)
    if paths := find_task_approvals(task, queries.get_shared_checks(run.state), base).protected_paths:
        text = f'let task "{task.name}" change protected files: {", ".join(paths[:10])}'
        yield PermissionRequest("protected_files", escape_to_single_line(text))


def find_held_out_requests(run: Run) -> Iterator[PermissionRequest]:
    """Yield a request to run the held-out checks of `run` again, if they have failed more than `fix_rounds` times.

    Each verdict reveals something about them, so failures in the workspace's other runs count too.
    """
    held_out = run.state.plan.held_out
    if held_out and (failure_count := count_workspace_failures(run.state, run.workspace)) > held_out.fix_rounds:
        text = f"try the held-out checks of run {run.id} again, after {format_count(failure_count, 'failure')}"
        yield PermissionRequest("held_out", text)


def find_budget_requests(requested: Budget, current: Budget, configured: Budget) -> Iterator[PermissionRequest]:
    """Yield a request for each limit above both `current` and `configured`. Adding a new limit needs none."""
    for unit, amount in requested.model_dump(exclude_none=True).items():
        limit = getattr(current, unit)
        if limit is not None and amount > max(limit, getattr(configured, unit) or 0):
            yield PermissionRequest("budget", f"spend up to {amount:,} {unit} on this run, in place of {limit:,}")


def find_answer_requests(answer: str, question: ev.Asked, run: Run) -> Iterator[PermissionRequest]:
    """Yield a request unless `question` came from `ask_user`. Every other question is an approval or a grant."""
    replies = (message for message in run.read_transcript(question.key.rsplit("/", 2)[0]) if isinstance(message, Reply))
    leader_questions = (
        call.arguments.get("question") for reply in replies for call in reply.calls if call.name == "ask_user"
    )
    if question.question not in leader_questions:
        question_text = "\n  ".join(map(escape_to_single_line, question.question.splitlines()))
        yield PermissionRequest(
            "answer", f'answer "{escape_to_single_line(answer)}" in your name to:\n  {question_text}'
        )


def _find_grant_requests(owner: Grants, grantee: str) -> Iterator[PermissionRequest]:
    for kind, value in get_requested_grants(owner).items():
        description = f"give {grantee} {kind}: {json.dumps(value, ensure_ascii=False)}"
        yield PermissionRequest(kind, escape_to_single_line(description))
