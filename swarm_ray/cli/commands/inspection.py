"""Commands that inspect a run, with or without a cluster."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from swarm_ray.cli.app import app
from swarm_ray.cli.options import (
    JsonOption,
    RunIdArgument,
    WorkspaceOption,
    WorkspacesOption,
    find_group,
    get_single_workspace,
    open_run,
    resolve_workspace,
)
from swarm_ray.cli.output import format_table, print_json, print_stderr, print_stdout, write_stdout_bytes
from swarm_ray.utils.errors import SwarmError, suggest_closest_match
from swarm_ray.utils.text import to_single_line

if TYPE_CHECKING:
    from swarm_ray.api import Result, Run, RunGroup

MAX_TASK_ROWS = 50
MAX_ACTIVITIES = 20
OUTPUT_LINES_PER_COMMAND = 5


@app.command("status")
def show_status(run_id: RunIdArgument = None, workspace: WorkspacesOption = None, as_json: JsonOption = False) -> None:
    """Show the status of a run and its tasks."""
    from swarm_ray.cli.progress.summary import format_run_summary

    if group := find_group(workspace, run_id):
        from swarm_ray.cli.progress.group import format_group_summary

        if as_json:
            print_json(group.result().as_dict())
        else:
            print_stdout(format_group_summary(group, group.result()))
        return
    run = open_run(get_single_workspace(workspace), run_id)
    result = run.result()
    if as_json:
        print_json(result.as_dict())
    else:
        lines = [
            *_format_task_table(run, result),
            *_format_candidates(result),
            *_format_activities(result),
            format_run_summary(run, result),
        ]
        print_stdout("\n".join(lines).lstrip())


@app.command("runs")
def list_runs(workspace: WorkspaceOption = None, as_json: JsonOption = False) -> None:
    """List the workspace's runs, oldest first."""
    from swarm_ray.api import Run
    from swarm_ray.api.state_access import TrustedStateDirectory
    from swarm_ray.reporting.event_text import format_cost, format_list

    workspace_path = resolve_workspace(workspace)
    summaries = []
    rows = [("RUN", "STARTED", "STATUS", "TASKS", "TOKENS", "CACHED", "COST", "DELIVERED", "GOAL")]
    for run_directory in TrustedStateDirectory.from_workspace(workspace_path).list_runs():
        try:
            run = Run(workspace_path, run_directory, {})
        except SwarmError as error:
            print_stderr(str(error))
            continue
        result = run.result()
        state = run.state
        completed_count = state.graph.status_counts["completed"]
        task_count = len(result.tasks)
        tokens = result.usage.total_tokens
        summaries.append(
            {"run_id": run.id, "started_at": state.start_event.at, "status": result.status, "goal": state.plan.goal}
            | {
                "tasks": task_count,
                "completed": completed_count,
                "total_tokens": tokens,
                "cached_tokens": result.usage.cached_tokens,
                "usd": result.usage.usd,
                "delivered": bool(state.current_delivery),
            }
        )
        start_time = time.strftime("%Y-%m-%d %H:%M", time.localtime(state.start_event.at))
        goal = to_single_line(state.plan.goal or format_list(list(state.graph.tasks), 3), 50)
        delivered = "yes" if state.current_delivery else "partly" if state.deliveries else "no"
        status = "detached" if result.cause == "detached" else result.status
        usage_cells = (f"{tokens:,}", f"{result.usage.cached_tokens:,}", format_cost(state.ledger.total) or "-")
        rows.append((run.id, start_time, status, f"{completed_count}/{task_count}", *usage_cells, delivered, goal))
    if as_json:
        print_json({"runs": summaries})
    else:
        print_stdout(format_table(rows) if summaries else f"There is no run in {workspace_path}.")


@app.command("logs")
def show_logs(
    run_id: RunIdArgument = None,
    task: Annotated[str | None, Option(metavar="NAME", help="Show only this task's full history.")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Continue until the run ends or pauses.")] = False,
    transcript: Annotated[bool, Option("--transcript", help="Show the models' prompts and replies.")] = False,
    workspace: WorkspaceOption = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object on each line.")] = False,
) -> None:
    """Show who did what, and when."""
    import asyncio

    from swarm_ray.cli.progress import logs

    run = open_run(workspace, run_id)
    task_states = run.state.graph.tasks
    if task is not None and task not in task_states and not (follow and run.is_live):
        raise SwarmError(f'Run {run.id} has no task "{task}".{suggest_closest_match(task, task_states)}')
    if transcript and follow:
        raise SwarmError("--transcript shows what is stored, and cannot be combined with --follow.")
    if transcript:
        logs.print_transcripts(run, task, as_json)
    else:
        asyncio.run(logs.print_events(run, task, follow, as_json))


@app.command("diff")
def show_diff(
    run_id: RunIdArgument = None,
    task: Annotated[str | None, Option(metavar="NAME", help="Show this task's latest change, merged or not.")] = None,
    candidate: Annotated[int | None, Option(metavar="N", help="Show the change of this candidate of --task.")] = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Show a run's verified work as a patch."""
    import asyncio

    from swarm_ray.reporting.candidates import get_candidate_commits
    from swarm_ray.reporting.report import build_patch

    if candidate is not None and task is None:
        raise SwarmError("--candidate needs --task, the name of the candidate's task.")
    run = open_run(workspace, run_id)
    commits = () if task is None else get_candidate_commits(run.state, task, candidate)
    if not sys.stdout.isatty():
        write_stdout_bytes(build_patch(run, *commits))
    elif text := asyncio.run(run.diff(*commits)):
        from rich.console import Console
        from rich.text import Text

        from swarm_ray.utils.text import escape_control_characters

        # A colour code in a file is content, so it is escaped rather than removed.
        highlighted = Text(escape_control_characters(text.replace("\x1b", r"\x1b")))
        for line_prefix, style in ((r"\+", "green"), ("-", "red"), ("@@", "cyan"), ("diff ", "bold")):
            highlighted.highlight_regex(f"(?m)^{line_prefix}.*", style)
        Console().print(highlighted, soft_wrap=True, end="")
    else:
        print_stderr("The run has changed no file.")


@app.command("report")
def show_report(
    run_id: RunIdArgument = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write one self-contained page instead.")] = None,
    workspace: WorkspacesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a run's full report, in Markdown."""
    from swarm_ray.reporting import report

    if group := find_group(workspace, run_id):
        _show_group_report(group, html, as_json)
        return
    run = open_run(get_single_workspace(workspace), run_id)
    if html:
        from swarm_ray.web import standalone

        html.write_text(standalone(run), "utf-8", "replace")
        print_stderr(f"Wrote {html}.")
    if as_json:
        print_json(report.build_report(run))
    elif not html:
        print_stdout(report.render_markdown(run).rstrip())


def _show_group_report(group: RunGroup, html: Path | None, as_json: bool) -> None:
    from swarm_ray.reporting.group_report import render_group_markdown
    from swarm_ray.reporting.report import build_report

    result = group.result()
    if html:
        from swarm_ray.web.group_page import render_group_page

        html.write_text(render_group_page(group), "utf-8", "replace")
        print_stderr(f"Wrote {html}.")
    if as_json:
        print_json(result.as_dict() | {"reports": [build_report(run) for run in group.runs.values()]})
    elif not html:
        print_stdout(render_group_markdown(result, group.runs.values()).rstrip())


def _format_candidates(result: Result) -> Iterator[str]:
    from swarm_ray.reporting.event_text import format_usd

    rows: list[tuple[str, ...]] = [
        ("TASK", "CANDIDATE", "MODEL", "STATUS", "METRIC", "OTHERS' TESTS FAILED", "LINES", "TOKENS", "COST")
    ]
    for task in result.tasks:
        for candidate in task.candidates:
            status = candidate.status + (", breaks the suite" if candidate.breaks_suite else "")
            scores = (candidate.metric, candidate.failed_test_count, candidate.changed_line_count)
            rows.append(
                (
                    *(to_single_line(task.name, 50), str(candidate.number), candidate.model or "-", status),
                    *("-" if score is None else str(score) for score in scores),
                    *(f"{candidate.total_tokens:,}", format_usd(candidate.usd) if candidate.usd else "-"),
                )
            )
    if len(rows) > 1:
        yield f"\n{format_table(rows[: MAX_TASK_ROWS + 1])}"


def _format_activities(result: Result) -> Iterator[str]:
    from swarm_ray.reporting.activity import format_activity_line, get_last_output_lines

    if result.activities:
        yield "\nNow:"
    for activity in result.activities[:MAX_ACTIVITIES]:
        yield f"  {format_activity_line(activity)}"
        yield from (f"    | {line}" for line in get_last_output_lines(activity, OUTPUT_LINES_PER_COMMAND))
    if len(result.activities) > MAX_ACTIVITIES:
        yield f"  And {len(result.activities) - MAX_ACTIVITIES:,} more, which --json lists."


def _format_task_table(run: Run, result: Result) -> Iterator[str]:
    """Yield the table of at most `MAX_TASK_ROWS` tasks. If there are more, failed and running tasks come first."""
    from swarm_ray.reporting.event_text import format_duration, format_usd
    from swarm_ray.reporting.run_clock import build_run_clock

    clock = build_run_clock(run.events, is_running=result.status == "running")
    tasks = result.tasks
    rows = [("TASK", "STATUS", "ATTEMPTS", "BY", "TIME", "TOKENS", "CACHED", "COST")]
    if len(tasks) > MAX_TASK_ROWS:
        tasks = sorted(tasks, key=lambda task: (task.status != "failed", task.status != "running"))
    for task in tasks[:MAX_TASK_ROWS]:
        task_state = run.state.graph.tasks[task.name]
        end_time = clock.last_active_at if task.status == "running" else task.finished_at
        status = "cancelled" if task.cancelled else task.status
        rows.append(
            (
                to_single_line(task.name, 50),
                "completed, unverified" if task.status == "completed" and not task.verified else status,
                str(task.attempts),
                task_state.task.assignee or (task_state.claims[-1].worker_name if task_state.claims else ""),
                format_duration(clock(end_time) - clock(task.started_at)) if end_time and task.started_at else "",
                f"{task.total_tokens:,}",
                f"{task.cached_tokens:,}",
                format_usd(task.usd) if task.usd else "-",
            )
        )
    if tasks:
        yield format_table(rows)
    if len(tasks) > MAX_TASK_ROWS:
        yield f"And {len(tasks) - MAX_TASK_ROWS:,} more, which --json lists."
