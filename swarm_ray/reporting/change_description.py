"""The commit messages of a delivered branch, and the title and body of its pull request."""

import re
import textwrap
from collections.abc import Callable, Iterator

from swarm_ray.core.state import RunState
from swarm_ray.core.task_state import TaskState
from swarm_ray.reporting.event_text import format_list, format_usage
from swarm_ray.reporting.evidence import describe_evidence
from swarm_ray.reporting.issue_goal import get_issue_url
from swarm_ray.reporting.markdown import escape_inline, format_code_span
from swarm_ray.reporting.result import Result
from swarm_ray.utils.text import to_single_line
from swarm_ray.workspace.branch import REPORT_COMMIT_SUBJECT, RUN_ID_TRAILER, BranchCommit

MAX_LINE_LENGTH = 72
MAX_LISTED_ITEMS = 50
MAX_BODY_CHARACTERS = 65_000  # GitHub's limit is 65,536.
_IMPLEMENT_SECTION_PATTERN = re.compile(r"(?s)\bImplement:\W*?\s(.*?)(?:[\s*#]*(?:Acceptance|Artifacts):|\Z)")
# A forge closes the issue that such a keyword refers to. A zero-width space disables the reference.
_CLOSING_KEYWORD_PATTERN = re.compile(r"(?i)\b(clos|fix|resolv|implement)(?=\w*:? +(?:issues? +)?\S*(?:#|/issues/)\d)")

type TextFilter = Callable[[str], str]


def list_branch_commits(state: RunState, old: str, new: str, redact: TextFilter) -> list[BranchCommit]:
    """Return one commit for each task merged between the heads `old` and `new`, in merge order.

    Reports that the PM committed between two merges get a commit of their own.
    """
    commits = [BranchCommit(state.start_event.snapshot, "", state.start_event.at)]
    for merge in state.graph.merges:
        if merge.parent != commits[-1].store_commit:
            commits.append(BranchCommit(merge.parent, REPORT_COMMIT_SUBJECT, commits[-1].timestamp))
        message = _format_commit_message(state.graph.tasks[merge.task], state.start_event.run_id, redact)
        commits.append(BranchCommit(merge.commit, message, merge.at))
    commits.append(BranchCommit(new, REPORT_COMMIT_SUBJECT, commits[-1].timestamp))
    commit_ids = [commit.store_commit for commit in commits]
    if old not in commit_ids:
        return commits[-1:]
    return commits[commit_ids.index(old) + 1 : commit_ids.index(new) + 1]


def format_title(state: RunState, redact: TextFilter) -> str:
    """Return the first line of the goal, or else the subject of the only task, or else the tasks' names."""
    task_states = [state.graph.tasks[merge.task] for merge in state.graph.merges]
    if goal := redact(state.plan.goal).strip("# \n"):
        title = goal.splitlines()[0]
    elif len(task_states) == 1:
        title = _format_subject(task_states[0], redact)
    else:
        title = redact(format_list([task_state.name for task_state in task_states], 4))
    return _disable_closing_keywords(to_single_line(title or REPORT_COMMIT_SUBJECT))


def format_body(state: RunState, redact: TextFilter, existing_body: str = "") -> str:
    """Return `existing_body` with this run's section added or replaced. All other text in it is kept."""
    run_id = state.start_event.run_id
    start_marker, end_marker = f"<!-- swarm-ray {run_id} -->", f"<!-- /swarm-ray {run_id} -->"
    before, _, remainder = existing_body.partition(start_marker)
    after = remainder.partition(end_marker)[2]
    lines = [f"## Follow-up: {_escape_text(format_title(state, redact))}", ""] if before.strip() else []
    text = "\n".join([*lines, *_format_section(state, redact)])
    available_length = MAX_BODY_CHARACTERS - len(before) - len(after)
    if len(text) > available_length:
        text = text[: max(0, available_length)].rpartition("\n")[0]
    return f"{before.rstrip()}\n\n{start_marker}\n{text}\n{end_marker}{after}".strip()


def _format_section(state: RunState, redact: TextFilter) -> Iterator[str]:
    def escape(text: str, limit: int = 600) -> str:
        return _escape_text(redact(text), limit)

    def format_commands(commands: list[str]) -> str:
        return ", ".join(format_code_span(redact(command)) for command in commands[:5])

    result = Result.from_state(state, [], is_live=False)
    step_data = {
        key: value
        for record in sorted(state.records.values(), key=lambda record: record.at)
        if "step" in record.value
        for key, value in record.value.get("data", {}).items()
    }
    is_accepted = state.accepted_commit is not None
    if summary := step_data.get("summary") or state.plan.goal:
        for line in filter(str.strip, redact(summary).splitlines()[:MAX_LISTED_ITEMS]):
            yield f"{_escape_text(line, 2000)}\n"
    if issue_url := get_issue_url(state.plan.goal):
        yield f"{'Closes' if is_accepted else 'Part of'} {issue_url}\n"
    if not is_accepted:
        yield "**The run did not succeed.** These tasks have not passed the final checks together.\n"
    yield from ("| Task | Status | Evidence | Checks |", "|---|---|---|---|")
    for task in result.tasks[:MAX_LISTED_ITEMS]:
        task_state = state.graph.tasks[task.name]
        commands = format_commands(_list_check_commands(task_state)).replace("|", r"\|")
        status = "verified" if task.verified else "not verified" if task.status == "completed" else task.status
        yield f"| {escape(task.name, 100)} | {status} | {escape(describe_evidence(task_state), 400)} | {commands} |"
    if len(result.tasks) > MAX_LISTED_ITEMS:
        yield f"\nAnd {len(result.tasks) - MAX_LISTED_ITEMS:,} more tasks."
    yield ""
    for check in step_data.get("checks", ())[:MAX_LISTED_ITEMS] if is_accepted else ():
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in (check.get("counts") or {}).items() if count)
        outcome = counts or f"exit code {check['exit_code']}"
        yield f"- Final check {format_commands([check['command']])}: {outcome}"
    for verdict in step_data.get("criteria", ())[:MAX_LISTED_ITEMS]:
        outcome = "Met" if verdict["met"] else "Not met"
        yield f"- {outcome}, in the reviewing model's opinion: {escape(verdict['criterion'])}"
    yield from (f"- Not done: {escape(item)}" for item in step_data.get("left", ())[:MAX_LISTED_ITEMS])
    yield from (f"- Warning: {escape(warning)}" for warning in result.warnings[:MAX_LISTED_ITEMS])
    yield f"\nCost: {format_usage(state.ledger.total)}. swarm-ray run `{result.run_id}`."


def _format_commit_message(task_state: TaskState, run_id: str, redact: TextFilter) -> str:
    result = task_state.latest_result
    texts = [_get_work_description(task_state), result.summary if result else ""]
    paragraphs = [
        "\n".join(_wrap_line(line) for line in redact(text)[:3000].strip().splitlines()) for text in texts if text
    ]
    checks = [f"- {to_single_line(redact(command), 200)}" for command in _list_check_commands(task_state)]
    paragraphs.append("\n".join(["Checks:", *checks]) if checks else "This task had no check of its own.")
    message = "\n\n".join([_format_subject(task_state, redact), *paragraphs, f"{RUN_ID_TRAILER}: {run_id}"])
    return _disable_closing_keywords(message)


def _format_subject(task_state: TaskState, redact: TextFilter) -> str:
    """Return the task's whole name, then as much of its description's first sentence as fits on the line."""
    name = to_single_line(redact(task_state.name), 200)
    sentence = re.split(r"\.(?:\s|$)|\n", redact(_get_work_description(task_state)).lstrip("#*- \n"))[0].strip()
    if f"{sentence} ".startswith(f"{name} "):
        return to_single_line(sentence, max(MAX_LINE_LENGTH, len(name) + 1))
    available_length = MAX_LINE_LENGTH - len(name) - 2
    return f"{name}: {to_single_line(sentence, available_length)}" if sentence and available_length >= 15 else name


def _get_work_description(task_state: TaskState) -> str:
    """Return the task's description or command. Of a description in the leader's format, return the main section."""
    task = task_state.task
    if match := _IMPLEMENT_SECTION_PATTERN.search(task.description):
        return match[1].strip()
    return task.description or (task.command and f"Run {task.command}")


def _list_check_commands(task_state: TaskState) -> list[str]:
    return [check.command for check in task_state.latest_result.checks] if task_state.latest_result else []


def _wrap_line(line: str) -> str:
    return textwrap.fill(line, MAX_LINE_LENGTH, break_long_words=False, break_on_hyphens=False)


def _escape_text(text: str, limit: int = 600) -> str:
    """Return `text` as literal Markdown that mentions no user, closes no issue and is no GitLab quick action."""
    return re.sub(r"^(?=/)|(?<=@)", "\u200b", escape_inline(_disable_closing_keywords(text), limit))


def _disable_closing_keywords(text: str) -> str:
    return _CLOSING_KEYWORD_PATTERN.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)
