"""Format events and figures for the terminal, the logs and the web page. Control characters are escaped."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from swarm_ray.core.ledger import Account
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Budget
from swarm_ray.utils.text import escape_control_characters, to_single_line

_RETURN_REASON_TEXTS: dict[ev.ReturnReason, str] = {
    "failed": "did not pass",
    "blocked": "is blocked",
    "iterated": "ended an iteration",
    "conflict": "met a merge conflict",
    "lost": "lost its executor, at no cost in attempts",
    "paused": "was paused",
    "stopped": "stopped a candidate, since another has passed",
}
_NOTICE_LABELS = {
    "unverified": "Warning",
    "dependencies": "Warning",
    "verification": "Warning",
    "mail": "Unread",
    "flaky": "Warning",
    "published": "Warning",
    "breach": "Blocked",
    "repeat": "Repetition",
}


def describe_event(event: ev.Event) -> str | None:
    """Return a one-line description of `event`, or None for an internal event."""
    text = (
        _describe_task_event(event)
        or _describe_plan_event(event)
        or _describe_agent_event(event)
        or _describe_run_event(event)
    )
    return text and escape_control_characters(to_single_line(text, 1000))


def is_related_to_task(event: ev.Event, task: str) -> bool:
    """Return whether `event` concerns the task named `task`."""
    if isinstance(event, ev.TasksAdded):
        return any(added_task.name == task for added_task in event.tasks)
    if isinstance(event, ev.MailEvent):
        return task in (event.by, getattr(event, "to", None))
    return getattr(event, "task", None) == task


def _describe_task_event(event: ev.Event) -> str | None:
    name = f'"{getattr(event, "task", "")}"'
    match event:
        case ev.Claimed(claim_kind="baseline"):
            return f"{event.by} measures the baseline of {name}."
        case ev.Claimed(claim_kind="selection"):
            return f"{event.by} selects the best result of {name}."
        case ev.Claimed():
            repetition = " again" if event.epoch > 1 else ""
            detail = f" as candidate {event.candidate}" if event.claim_kind == "candidate" else repetition
            return f"{event.by} took {name}{detail}{f', on {event.model}' if event.model else ''}."
        case ev.Proposed(work=work):
            return f"A candidate of {name} passed, and changed {format_list(work.changed) or 'nothing'}."
        case ev.Selected():
            return f"{name} keeps {f'the work of candidate {event.candidate}' if event.candidate else 'its baseline'}."
        case ev.Returned(setback="iterated", work=ev.AttemptResult(error="") as work):
            return f"{name} measured {format_list([f'{key}={value:g}' for key, value in work.metrics.items()])}."
        case ev.Returned():
            error = event.work.error if event.work and event.setback != "paused" else ""
            return f"{name} {_RETURN_REASON_TEXTS[event.setback]}" + (f": {_summarize_error(error)}" if error else ".")
        case ev.Submitted(work=work):
            check_summary = f"passed {format_count(len(work.checks), 'check')}" if work.checks else "has no check"
            return f"{name} changed {format_list(work.changed)}, and {check_summary}."
        case ev.BatchUpdated(status="testing"):
            return f"{event.by} is testing {format_list(event.tasks)} on the merged tree {event.commit[:10]}."
        case ev.BatchUpdated(status="failed"):
            return f"The merged tree {event.commit[:10]} with {format_list(event.tasks)} did not pass."
        case ev.Merged():
            return f"{event.by} merged {name} as {event.commit[:10]}."
        case ev.Completed():
            return f"{name} completed."
        case ev.Failed():
            return f"{name} failed: {_summarize_error(event.error)}"
        case ev.Skipped():
            return f'{name} is skipped, since "{event.blocker}" did not complete.'
        case ev.Cancelled():
            return f"{event.by} cancelled {name}" + (f": {event.reason}" if event.reason else ".")
        case ev.Diagnosed() if event.hypothesis:
            return f"{event.by} diagnosed {name} ({event.failure}): {event.hypothesis}"
        case ev.Reopened():
            return f"{event.by} reopened {name}."
    return None


def _describe_plan_event(event: ev.Event) -> str | None:
    match event:
        case ev.TasksAdded():
            task_count = format_count(len(event.tasks), "fix task" if event.origin == "fix" else "task")
            return f"{event.by} added {task_count}: {format_list([task.name for task in event.tasks])}."
        case ev.TaskChanged():
            return f'{event.by} changed "{event.task}".'
        case ev.TaskRemoved():
            return f'{event.by} removed "{event.task}".'
        case ev.Published():
            return f"{event.by} published {event.path}."
    return None


def _describe_agent_event(event: ev.Event) -> str | None:
    match event:
        case ev.Settled() if event.basis != "unbilled":
            actions = f": {'; '.join(event.actions)}" if event.actions else "."
            basis = "" if event.basis == "reported" else f", {event.basis}"
            task_suffix = f' for "{event.task}"' if event.task else ""
            cached = f", {event.tokens.cached:,} cached" if event.tokens.cached else ""
            cost = f", {format_usd(event.usd)}" if event.usd else ""
            usage = f"{event.tokens.total:,} tokens{cached}{basis}{cost}"
            return f"{event.by} called its model{task_suffix} ({usage}){actions}"
        case ev.Sent():
            return f"{event.by} wrote to {'everyone' if event.to == '*' else event.to}: {event.text}"
        case ev.Noted():
            return f"{event.by} noted: {event.text}"
        case ev.Asked():
            return f"{event.by} asked: {event.question}"
        case ev.Answered() if event.answer:
            return f"{event.by} answered: {event.answer}"
        case ev.Noticed():
            return f"{_NOTICE_LABELS.get(event.topic, event.topic.capitalize())}: {event.text}"
        case ev.Briefed() if event.skills:
            return f'"{event.task}" was given the skills {format_list(event.skills)}.'
    return None


def _describe_run_event(event: ev.Event) -> str | None:
    match event:
        case ev.HeldOutChecked():
            return f"The held-out checks {'passed' if event.passed else 'failed'} on {event.commit[:10]}."
        case ev.Started():
            return f"Run {event.run_id} started, with a budget of {format_budget(event.settings.budget)}."
        case ev.Resumed():
            return f"The run was resumed, with a budget of {format_budget(event.settings.budget)}."
        case ev.Ended():
            return f"The run {'was ' if event.status == 'cancelled' else ''}{event.status}. {event.reason}"
        case ev.PhaseStarted():
            return f"Phase: {event.phase}."
        case ev.Recorded(value={"phase": str(phase), "step": str()}):
            issues = [
                f"{issue['severity']} {_summarize_error(issue['desc'])}" for issue in event.value.get("issues", ())
            ]
            return f"{event.by} found in {phase}: {format_list(issues, 3)}" if issues else None
        case ev.Accepted():
            return f"The leader signed off {event.commit[:10]}, which passed the final gate."
        case ev.Delivered() if event.pull_request:
            return f"Pushed {event.branch} to the pull request {event.pull_request}"
        case ev.Delivered():
            destination = f"the branch {event.branch}" if event.branch else "the workspace"
            deletions = f" Deleted: {format_list(event.deleted)}." if event.deleted else ""
            return f"Delivered to {destination}: {format_list(event.paths) or 'no change'}.{deletions}"
        case ev.Undone():
            return "The last delivery was reverted."
        case ev.Amended():
            grants = event.grants.model_dump(exclude_defaults=True) if event.grants else {}
            additions = [f"the grant {name}" for name in grants]
            additions += [f"the setup command `{command}`" for command in event.setup_commands]
            additions += [f"the final check `{command}`" for command in event.verification_commands]
            if event.test_command:
                additions.append(f"the test suite `{event.test_command}`")
            if event.rerun_setup:
                additions.append("permission to rerun setup")
            removals = [f"the final check `{command}`" for command in event.removed_checks]
            changes = [
                f"{verb} {format_list(items)}" for verb, items in (("gained", additions), ("lost", removals)) if items
            ]
            return f"The plan {' and '.join(changes)}." if changes else None
        case ev.MemberAdded():
            return f"{event.by} added the member {event.name}."
    return None


def _summarize_error(error: str) -> str:
    """Return the first and last lines of `error`, which usually give the failure and its cause."""
    first, _, rest = error.strip().partition("\n")
    return to_single_line(first, 200) + (f" … {to_single_line(rest.rpartition(chr(10))[2], 200)}" if rest else "")


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_branch(name: str, pull_request_url: str | None) -> str:
    return f"The work is on the branch {name}." + (f" Pull request: {pull_request_url}" if pull_request_url else "")


def describe_delivered_paths(paths: Sequence[str], deleted_paths: Collection[str]) -> str:
    """Return a sentence for the `paths` that were written, and one for those among `deleted_paths`."""
    deleted_path_set = set(deleted_paths)
    groups = {
        "Delivered": [path for path in paths if path not in deleted_path_set],
        "Deleted": [path for path in paths if path in deleted_path_set],
    }
    return " ".join(
        f"{verb} {format_count(len(group), 'file')}: {format_list(group)}." for verb, group in groups.items() if group
    )


def format_list(names: Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `names`, and count the rest."""
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")


def format_budget(budget: Budget) -> str:
    limits = [budget.tokens and format_count(budget.tokens, "token"), budget.usd and f"${budget.usd:,.10g}"]
    note = " (cache reads count a tenth)" if budget.is_default and budget.tokens else ""
    return " and ".join(limit for limit in limits if limit) + note


def format_usd(usd: float) -> str:
    return f"${usd:,.4f}"


def get_known_cost_usd(account: Account) -> float | None:
    """Return the cost of `account`, or None if it has no calls or if any call has no price."""
    return account.usd if account.calls and not account.unpriced_call_count else None


def format_cost(account: Account) -> str:
    """Return the cost of `account`, as a lower bound if some calls have no price, or "" if nothing has one."""
    return f"{'over ' if account.unpriced_call_count else ''}{format_usd(account.usd)}" if account.usd else ""


def format_usage(account: Account) -> str:
    subtotals = {"cached": account.cached, "estimated": account.estimated}
    notes = ", ".join(f"{count:,} {label}" for label, count in subtotals.items() if count)
    tokens = format_count(account.tokens, "token") + (f" ({notes})" if notes else "")
    return ", ".join(filter(None, [tokens, format_cost(account)]))


def format_progress(counts: Mapping[Any, int]) -> str:
    if not (total := sum(counts.values())):
        return "no tasks"
    other_counts = (
        f"{counts[status]:,} {status}" for status in ("running", "failed", "skipped", "cancelled") if counts.get(status)
    )
    return ", ".join([f"{counts.get('completed', 0):,} of {format_count(total, 'task')} completed", *other_counts])


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 1):g}s"
    minutes, extra_seconds = divmod(int(seconds), 60)
    return f"{minutes}m {extra_seconds:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"
