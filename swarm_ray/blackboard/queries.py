"""Read-only functions of a `RunState`.

A worker passes one to `BlackboardClient.query`, which runs it on the blackboard, so only the result is transferred.
`query_registry` lists those that workers may use.
"""

from itertools import islice
from typing import Any

from msgspec import Struct

from swarm_ray.core.exit_conditions import apply_exit_condition
from swarm_ray.core.ledger import RUN_ACCOUNT_KEY
from swarm_ray.core.mail import USER_ADDRESS
from swarm_ray.core.state import RunState
from swarm_ray.core.task_state import TaskState
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Budget, Grants, Task
from swarm_ray.utils.text import to_single_line, truncate_middle

MAX_LISTED_TASKS = 100
MAX_TASK_SUMMARIES = 1000
MAX_LISTED_ERRORS = 30
MAX_LISTED_CLAIMS = 6
MAX_RECENT_CHECKS = 10


class CheckList(Struct, frozen=True):
    """Checks that run in order on one tree.

    `task` supplies the commands, grants and limits; for the plan's own checks its name is empty.
    `passed_checks` holds the results of a loop's last iteration if it ran on the head commit, since none is cached.
    `tolerant_commands` are those that may keep the failures that they had on the snapshot, if they run the whole suite.
    """

    task: Task
    passed_checks: tuple[ev.CheckResult, ...] = ()
    tolerant_commands: tuple[str, ...] = ()


def get_head_commit(state: RunState) -> str:
    return state.graph.head_commit


def get_shared_checks(state: RunState) -> tuple[str, ...]:
    """Return the verification commands of the plan and of all tasks, and the test command."""
    return state.plan.verification_commands + _get_test_commands(state) + state.graph.verification_commands


def list_tolerant_checks(state: RunState, task_name: str = "") -> tuple[str, ...]:
    """Return the `CheckList.tolerant_commands` of a task, or of the plan if `task_name` is empty.

    They are the test command and the leader's final checks. Of the tasks, only a fix task has any.
    """
    leader_checks = list_leader_checks(state)
    strict_checks = {*state.plan.verification_commands} - {*leader_checks}
    if task_name:
        if state.graph.get_task_state(task_name).origin != "fix":
            return ()
        for task_state in state.graph.tasks.values():
            if task_state.origin != "fix" and task_state.task.is_rechecked:
                strict_checks.update(task_state.task.verification_commands)
    return tuple(check for check in (*_get_test_commands(state), *leader_checks) if check not in strict_checks)


def suggest_budget_limits(state: RunState, budget: Budget | None = None) -> dict[str, float]:
    """Return a new value for each budget limit that is set, keyed by "tokens" or "usd".

    It is twice the limit or about twice what the run needs to continue, whichever is larger. `budget` defaults to the
    run's own.
    """
    budget = budget or state.settings.budget
    required_tokens, required_usd = state.end_event.needs if state.end_event else (0, 0)
    limits = (("tokens", budget.tokens, required_tokens), ("usd", budget.usd, required_usd))
    return {unit: max(2 * limit, float(f"{2 * required:.2g}")) for unit, limit, required in limits if limit}


def get_verification_inputs(state: RunState) -> dict[str, Any]:
    """Return the inputs of checks and reviews, which need not be repeated while the inputs are unchanged."""
    return {"head": state.graph.head_commit, "amendments": len(state.amendments)}


def has_tasks(state: RunState) -> bool:
    return bool(state.graph.tasks)


def is_user_defined_plan(state: RunState) -> bool:
    """Return whether the planned tasks came from the user rather than from the leader."""
    return any(
        task_state.origin == "plan" and task_state.added_by == USER_ADDRESS for task_state in state.graph.tasks.values()
    )


def list_tasks(state: RunState) -> list[Task]:
    return [task_state.task for task_state in state.graph.tasks.values()]


def get_task_state(state: RunState, task_name: str) -> TaskState:
    """Return the state of a task. Raises `RefusedError` if there is none."""
    return state.graph.get_task_state(task_name)


def list_cancelled_tasks(state: RunState) -> list[tuple[str, str]]:
    """Return a (name, reason) pair for each cancelled task."""
    return [(name, state.graph.tasks[name].error or "") for name in state.graph.cancelled_names]


def list_user_messages(state: RunState) -> list[ev.Sent]:
    return [message for message in state.mailboxes.messages if message.by == USER_ADDRESS]


def list_leader_checks(state: RunState) -> tuple[str, ...]:
    """Return the plan's verification commands that the leader added, and that the user's plan did not have."""
    added_checks = {check for amendment in state.amendments for check in amendment.verification_commands}
    added_checks -= {*state.start_event.plan.verification_commands}
    return tuple(check for check in state.plan.verification_commands if check in added_checks)


def get_held_out_commit(state: RunState) -> str:
    return state.held_out_commit


def count_held_out_failures(state: RunState) -> int:
    """Return the number of distinct commits that have failed the held-out checks. A resume does not reset it."""
    return len({result.commit for result in state.held_out_results if not result.passed})


def get_answer(state: RunState) -> str:
    """Return the leader's answer if the goal was only a question, or else an empty string."""
    for record in state.records.values():
        if record.value.get("step") in ("analyse", "plan") and (answer := record.value["data"].get("answer")):
            return str(answer)
    return ""


def list_merges_since_task(state: RunState, task_name: str) -> list[ev.Merged]:
    """Return the merges made after the checks of `task_name` passed, including that task's own merge.

    Return all merges if `task_name` is empty.
    """
    merges = state.graph.merges
    if not task_name:
        return merges
    for index, merge in enumerate(merges):
        if merge.task == task_name:
            return merges[index:]
    claim = state.graph.tasks[task_name].claims[-1]
    return [merge for merge in merges if merge.at >= claim.started_at]


def list_notes(state: RunState) -> list[ev.Noted]:
    return state.mailboxes.notes


def list_answered_questions(state: RunState) -> list[tuple[str, str]]:
    """Return a (question, answer) pair for each non-empty answer."""
    return [(state.questions[key].question, answer) for key, answer in state.answers.items() if answer]


def get_total_tokens(state: RunState) -> int:
    return state.ledger.total.tokens


def list_failed_tasks(state: RunState) -> list[tuple[str, str]]:
    """Return a (name, error) pair for each failed task.

    Fix tasks are excluded: only the result of the checks that they target is relevant.
    If no other task failed, return the tasks that were skipped because they depend on a failed fix task.
    """
    task_states = [task_state for task_state in state.graph.tasks.values() if task_state.origin != "fix"]
    failed_states = [task_state for task_state in task_states if task_state.status == "failed"] or [
        task_state for task_state in task_states if task_state.status == "skipped" and not task_state.is_cancelled
    ]
    return [(task_state.name, task_state.error or "") for task_state in failed_states]


def list_attempt_errors(state: RunState) -> list[str]:
    """Return a "task: error" line for each of the first `MAX_LISTED_ERRORS` attempts that have an error."""
    lines = (
        f"{task_state.name}: {to_single_line(claim.result.error, 400)}"
        for task_state in state.graph.tasks.values()
        for claim in task_state.claims
        if claim.result and claim.result.error
    )
    return list(islice(lines, MAX_LISTED_ERRORS))


def render_progress(state: RunState) -> str:
    """Return one line with the task count for each status and the budget usage."""
    counts = ", ".join(f"{count} {status}" for status, count in state.graph.status_counts.items() if count)
    return f"Tasks: {counts or 'none yet'}. {state.ledger.describe_usage(RUN_ACCOUNT_KEY)}"


def render_task_list(state: RunState) -> str:
    """Return the progress line and a line for each of up to `MAX_LISTED_TASKS` tasks, completed ones last."""
    task_states = sorted(state.graph.tasks.values(), key=lambda task_state: task_state.status == "completed")
    return "\n".join([render_progress(state), *map(_render_task_line, task_states[:MAX_LISTED_TASKS])])


def render_task_history(state: RunState, task_name: str) -> str:
    """Return a task's definition, latest attempts and diagnoses. Raises `RefusedError` for an unknown task."""
    task_state = state.graph.get_task_state(task_name)
    lines = [_render_task_line(task_state), task_state.task.model_dump_json(exclude_defaults=True, exclude={"env"})]
    for claim in task_state.claims[-MAX_LISTED_CLAIMS:]:
        result = claim.result or ev.AttemptResult("", "")
        changed_paths = f" Changed: {', '.join(result.changed[:30])}." if result.changed else ""
        author = f" of candidate {claim.candidate}" if claim.kind == "candidate" else ""
        author += f" on {claim.model}" if claim.model else ""
        title = f"Attempt {claim.attempt}{author}" if claim.kind in ("attempt", "candidate") else f"The {claim.kind}"
        lines.append(f"\n{title}: {claim.outcome or 'running'}.{changed_paths}")
        if result.summary:
            lines.append(f"It said: {truncate_middle(result.summary, 1000)}")
        if result.error:
            lines.append(truncate_middle(result.error, 3000))
    lines += [
        f"\nDiagnosed before ({diagnosis.failure}): {diagnosis.hypothesis}"
        for diagnosis in task_state.diagnoses
        if diagnosis.hypothesis
    ]
    return "\n".join(lines)


def list_task_summaries(state: RunState) -> list[dict[str, Any]]:
    """Return the status and latest result of up to `MAX_TASK_SUMMARIES` tasks, for prompts and step results."""
    return [
        {
            "name": task_state.name,
            "status": task_state.status,
            "attempts": task_state.attempt_count,
            "verified": task_state.is_verified,
            "error": task_state.error,
            "changed": task_state.latest_result.changed if task_state.latest_result else (),
            "summary": task_state.latest_result.summary if task_state.latest_result else "",
        }
        for task_state in islice(state.graph.tasks.values(), MAX_TASK_SUMMARIES)
    ]


def render_follow_up_context(state: RunState, *, has_work: bool = False) -> str:
    """Return a summary of this run for a follow-up run. `has_work` means that its snapshot has this run's work."""
    applied_commits = [delivery.head for delivery in state.deliveries if not delivery.branch]
    if has_work or state.deliverable_commit in applied_commits:
        delivery_status = "Its work is in the workspace."
    elif applied_commits:
        delivery_status = "Only part of its work is in the workspace."
    else:
        delivery_status = "Its work is NOT in the workspace."
    lines = [
        f"Goal: {truncate_middle(state.plan.goal, 2000)}",
        f"Status: {state.status}. {delivery_status}",
        render_task_list(state),
    ]
    if state.end_event:
        lines.append(state.end_event.reason)
    lines += [f"Note from {note.by}: {note.text}" for note in state.mailboxes.notes]
    for record in state.records.values():
        step_data = record.value.get("data", {})
        lines.append(step_data.get("summary", ""))
        lines += [f"Left: {remaining_item}" for remaining_item in step_data.get("left", ())]
    return truncate_middle("\n".join(filter(None, lines)), 12_000)


def list_recent_checks(state: RunState) -> list[ev.CheckResult]:
    """Return one result for each of the last `MAX_RECENT_CHECKS` distinct commands of completed tasks."""
    checks_by_command = {
        check.command: check
        for task_state in state.graph.tasks.values()
        if task_state.status == "completed" and task_state.latest_result
        for check in task_state.latest_result.checks
    }
    return list(checks_by_command.values())[-MAX_RECENT_CHECKS:]


def get_dependency_closure(state: RunState, task_names: tuple[str, ...]) -> set[str]:
    """Return `task_names` and the names of all their transitive dependencies."""
    closure = set(task_names)
    queue = list(task_names)
    for name in queue:
        new_names = set(state.graph.get_task_state(name).task.blocked_by) - closure
        queue += new_names
        closure |= new_names
    return closure


def get_gate_check_lists(state: RunState, *, exclude_plan_checks: bool = False) -> tuple[str, list[CheckList]]:
    """Return the head commit and each distinct `CheckList` that must pass on it."""
    head_commit = state.graph.head_commit
    check_lists: dict[tuple[object, ...], CheckList] = {}
    for task_state in state.graph.tasks.values():
        task = task_state.task
        if task_state.status == "completed" and task.verification_commands and task.is_rechecked:
            key = compute_check_list_key(task)
            result = task_state.latest_result
            is_checked_on_head = task.task_type == "loop" and result is not None and result.commit == head_commit
            checks = apply_exit_condition(task.exit_condition, result.checks) if result and is_checked_on_head else ()
            tolerant_commands = list_tolerant_checks(state, task.name) if task_state.origin == "fix" else ()
            key += (tolerant_commands,)
            if task_state.is_verified and tuple(check.command for check in checks) == task.verification_commands:
                check_lists[key] = CheckList(task, checks, tolerant_commands)
            check_lists.setdefault(key, CheckList(task, (), tolerant_commands))
    for plan_list in () if exclude_plan_checks else _list_plan_check_lists(state):
        key = (*compute_check_list_key(plan_list.task), ())
        # A task's list has no tolerant commands under this key, and the plan's list must not relax it.
        check_lists[key] = (
            CheckList(plan_list.task, check_lists[key].passed_checks) if key in check_lists else plan_list
        )
    return head_commit, list(check_lists.values())


def _list_plan_check_lists(state: RunState) -> list[CheckList]:
    """Return a list for the plan's own checks, and another for the test command unless it is among them."""
    plan_commands = state.plan.verification_commands
    test_commands = tuple(command for command in _get_test_commands(state) if command not in plan_commands)
    return [
        CheckList(make_plan_check_task(commands), tolerant_commands=list_tolerant_checks(state))
        for commands in (plan_commands, test_commands)
        if commands
    ]


def get_artifacts_to_recheck(state: RunState) -> dict[str, str]:
    """Return the expected artifacts that later merges could have removed, as a mapping from path to task name."""
    return {
        path: task_state.name
        for task_state in state.graph.tasks.values()
        if task_state.status == "completed" and task_state.task.is_rechecked
        if task_state.latest_result and task_state.latest_result.commit != state.graph.head_commit
        for path in task_state.task.expected_artifacts
    }


def make_plan_check_task(commands: tuple[str, ...]) -> Task:
    """Return an unnamed task that carries the plan's verification `commands`."""
    return Task.model_construct(name="", verification_commands=commands, timeout_seconds=3600)


def compute_check_list_key(task: Task) -> tuple[object, ...]:
    """Return a key that is equal for tasks with the same commands, exit condition, grants and requirements."""
    grants = repr([getattr(task, field_name) for field_name in Grants.model_fields])
    return (
        task.verification_commands,
        task.exit_condition,
        grants,
        task.timeout_seconds,
        task.locks,
        repr(task.resources),
    )


def _get_test_commands(state: RunState) -> tuple[str, ...]:
    return (state.settings.test_command,) if state.settings.test_command else ()


def _render_task_line(task_state: TaskState) -> str:
    task = task_state.task
    parts = [
        f'"{task.name}": {task_state.status}',
        f"for {task.assignee}" if task.assignee else "",
        f"after {', '.join(task.blocked_by[:10])}" if task.blocked_by else "",
        to_single_line(task_state.error or "", 200),
    ]
    return "; ".join(filter(None, parts))
