"""The overview of a run group, as table rows and as Markdown."""

import re
from collections import Counter
from collections.abc import Iterable

from swarm_ray.reporting.event_text import format_budget, format_count, format_usd
from swarm_ray.reporting.group_result import GroupResult
from swarm_ray.reporting.markdown import escape_inline
from swarm_ray.reporting.report import ReportSource, render_markdown
from swarm_ray.reporting.result import Result
from swarm_ray.utils.text import to_single_line

OVERVIEW_COLUMNS = ("Workspace", "Status", "Tasks", "Tokens", "Cost", "Outcome")
_FENCE_OR_HEADING_PATTERN = re.compile(r"(?ms)^(`{3,})[^\n]*\n.*?^\1$|^(?=#+ )")


def format_group_headline(result: GroupResult) -> str:
    counts = ", ".join(f"{count:,} {status}" for status, count in result.status_counts.most_common())
    usage = format_count(result.usage.total_tokens, "token")
    cost = f", {format_usd(result.usage.usd)}" if result.usage.usd else ""
    workspaces = format_count(len(result.runs), "workspace")
    return f"{workspaces}: {counts}; {usage}{cost} of {format_budget(result.budget)}."


def build_overview_rows(result: GroupResult) -> list[tuple[str, ...]]:
    """Return one row of plain text for each workspace, in the order of `OVERVIEW_COLUMNS`."""
    return [
        (
            name,
            run.status,
            f"{Counter(task.status for task in run.tasks)['completed']}/{len(run.tasks)}",
            f"{run.usage.total_tokens:,}",
            format_usd(run.usage.usd) if run.usage.usd else "-",
            describe_run_outcome(run),
        )
        for name, run in zip(result.get_workspace_names(), result.runs, strict=True)
    ]


def describe_run_outcome(run: Result) -> str:
    """Return one line with the run's question, its reason for stopping, or its delivery."""
    if run.status != "succeeded" or not run.run_id:
        return to_single_line(run.question or run.reason, 300)
    if run.pull_request:
        delivery = run.pull_request
    elif run.branch:
        delivery = f"Branch {run.branch}"
    else:
        delivery = "Not delivered" if run.delivered is None else f"Delivered {format_count(len(run.delivered), 'file')}"
    return delivery + (f", with {format_count(len(run.warnings), 'warning')}" if run.warnings else "")


def render_group_markdown(result: GroupResult, runs: Iterable[ReportSource]) -> str:
    """Return the overview, followed by the report of each of `runs` under its workspace's heading."""
    rows = [OVERVIEW_COLUMNS, *build_overview_rows(result)]
    table = ["| " + " | ".join(map(escape_inline, row)) + " |" for row in rows]
    table.insert(1, "|---" * len(OVERVIEW_COLUMNS) + "|")
    sections = [f"# {result.group_id}: {result.status}", escape_inline(format_group_headline(result)), "\n".join(table)]
    for run in runs:
        nested_report = _FENCE_OR_HEADING_PATTERN.sub(lambda match: match[0] or "##", render_markdown(run))
        sections += [f"## {escape_inline(str(run.workspace))}", nested_report.strip()]
    return "\n\n".join(sections) + "\n"
