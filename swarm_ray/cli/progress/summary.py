"""A short summary of a run, with suggested next commands."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from swarm_ray.api import Result, Run
from swarm_ray.api.deletions import ALLOW_DELETIONS_OPTION
from swarm_ray.api.state_access import TrustedStateDirectory
from swarm_ray.blackboard import queries
from swarm_ray.cli.output import format_table
from swarm_ray.reporting.event_text import (
    describe_branch,
    describe_delivered_paths,
    format_duration,
    format_progress,
    format_usage,
)
from swarm_ray.reporting.evidence import summarize_evidence
from swarm_ray.reporting.run_clock import compute_active_seconds
from swarm_ray.utils.text import escape_control_characters, to_single_line, truncate_middle

MAX_LISTED_FAILURES = 5
MAX_HELD_OUT_CHARACTERS = 3000


def format_run_summary(run: Run, result: Result) -> str:
    state = run.state
    status_phrases = {"running": "has been running for", "paused": "paused after", "cancelled": "was cancelled after"}
    status_phrase = "was last heard from after" if result.cause == "detached" else status_phrases.get(result.status)
    seconds = compute_active_seconds(run.events, is_running=result.status == "running")
    duration_text = f"{status_phrase or f'{result.status} in'} {format_duration(seconds)}"
    counts = format_progress(Counter("cancelled" if task.cancelled else task.status for task in result.tasks))
    lines = [
        f"\nRun {run.id} {duration_text}: {counts}; {format_usage(state.ledger.total)}.",
        *_format_details(run, result),
    ]
    if steps := [
        (f"  {format_command_line(run, *arguments)}", explanation)
        for arguments, explanation in _suggest_next_commands(run, result)
    ]:
        lines += ["", "Next:", format_table(steps)]
    return "\n".join(lines)


def format_command_line(run: Run, subcommand: str, *options: str) -> str:
    """Return a command line that applies `subcommand` to `run` from the current directory."""
    is_default_run = TrustedStateDirectory.from_workspace(run.workspace).find_run().id == run.id
    workspace_option = [] if run.workspace == Path.cwd() else ["-w", shlex.quote(str(run.workspace))]
    return " ".join(["swarm-ray", subcommand, *([] if is_default_run else [run.id]), *options, *workspace_option])


def _format_details(run: Run, result: Result) -> Iterator[str]:
    outcomes = [record.value for record in run.state.records.values() if record.value.get("step") == "summary"]
    if result.answer:
        yield result.answer
    elif outcomes and (summary := outcomes[-1].get("data", {}).get("summary")):
        yield truncate_middle(summary, 1500)
    failed = [task for task in result.tasks if task.status == "failed"]
    for task in failed[:MAX_LISTED_FAILURES]:
        yield f'"{task.name}" failed: ' + truncate_middle(task.error or "", 700).strip().replace("\n", "\n    ")
    if len(failed) > MAX_LISTED_FAILURES:
        yield f"And {len(failed) - MAX_LISTED_FAILURES:,} more failed."
    cancelled = [task for task in result.tasks if task.cancelled]
    for task in cancelled[:MAX_LISTED_FAILURES]:
        yield f'"{task.name}": {to_single_line(task.error or "", 700)}'
    if len(cancelled) > MAX_LISTED_FAILURES:
        yield f"And {len(cancelled) - MAX_LISTED_FAILURES:,} more were cancelled."
    if result.reason and not (failed and result.reason.startswith(f'"{to_single_line(failed[0].name, 50)[:49]}')):
        yield truncate_middle(result.reason, 3000)
    if result.question:
        yield f"\n{result.question}"
    if result.branch:
        yield describe_branch(result.branch, result.pull_request)
    elif result.delivered:
        deleted_paths = [path for delivery in run.state.deliveries for path in delivery.deleted]
        yield describe_delivered_paths(result.delivered, deleted_paths)
    elif run.state.deliveries and result.delivered is None:
        yield "The work since the last delivery is not delivered."
    elif result.status != "running" and not result.question and result.cause != "delivery":
        yield (
            "Nothing was delivered." if _has_merged_changes(run) or result.status != "succeeded" else "No file changed."
        )
    yield from _describe_held_out_result(run)
    yield from summarize_evidence(run.state)
    yield from result.warnings


def _describe_held_out_result(run: Run) -> Iterator[str]:
    """Yield the last result of the held-out checks, with the end of their output if they failed."""
    log_path = run.directory.held_out_log_path
    if not (run.state.held_out_results and log_path.is_file()):
        return
    if run.state.held_out_results[-1].passed:
        yield "The held-out checks passed."
    else:
        output = log_path.read_text("utf-8", "replace")[-MAX_HELD_OUT_CHARACTERS:].strip()
        yield from (f"    {escape_control_characters(line)}" for line in output.splitlines())
        yield f"The full output of the held-out checks is in {log_path}"


def _has_merged_changes(run: Run) -> bool:
    return run.state.graph.head_commit != run.state.start_event.snapshot


def _suggest_next_commands(run: Run, result: Result) -> Iterator[tuple[Sequence[str], str]]:
    """Yield the arguments and an explanation of each command that applies to the run's state."""
    if result.status == "running":
        if result.question:
            yield ("answer", '"..."'), "answers it"
        yield ("logs", "--follow"), "follows it"
    elif result.status == "succeeded":
        if result.delivered is None and _has_merged_changes(run):
            yield ("apply",), "writes the work to the workspace"
        if _has_merged_changes(run):
            yield ("diff",), "shows the change"
        yield ("report",), "shows what was checked, and what it cost"
        if result.delivered and not result.branch:
            yield ("undo",), "reverts the delivery"
    elif result.question:
        yield ("resume", "--answer", '"..."'), "gives your answer, and continues"
    elif result.cause == "budget":
        budget_options = [
            f"--budget-{unit} {total:.15g}" for unit, total in queries.suggest_budget_limits(run.state).items()
        ]
        yield ("resume", *budget_options), "continues with a new total, and pays for nothing twice"
    elif result.cause == "dependencies":
        yield ("diff",), "shows the work"
        yield ("resume", "--rerun-setup"), "runs setup on it, with the network, and checks again"
    elif result.cause == "detached":
        yield ("resume",), "attaches to it; Ctrl-C then pauses it, and `swarm-ray cancel` stops it"
    elif result.cause == "delivery" and run.state.settings.deliver in ("branch", "pr"):
        yield ("diff",), "shows the work"
        yield ("resume",), "tries the delivery again"
        yield ("resume", "--branch", "NAME"), "delivers it to another branch"
        yield ("apply",), "writes it to the workspace instead"
    elif result.cause == "delivery":
        yield ("diff",), "shows the work"
        if ALLOW_DELETIONS_OPTION in result.reason:
            yield ("apply", ALLOW_DELETIONS_OPTION), "delivers it, and deletes those files"
        yield ("apply", "--merge"), "merges it with your edits, and checks again"
        yield ("apply", "--partial"), "writes it beside your edits to other files, without checking them together"
        if run.state.start_event.users_head:
            yield ("resume", "--deliver", "branch"), "puts it on a branch"
        yield ("resume",), "tries the delivery again"
    elif result.status == "paused":
        yield ("resume",), "continues where it stopped"
    else:
        if failed := next((task.name for task in result.tasks if task.status == "failed"), None):
            yield ("logs", "--task", shlex.quote(failed)), "shows its history"
        if run.directory.artifacts_directory.is_dir():
            yield ("report",), "links what the phases wrote"
        yield ("resume",), "tries again what is not done, with your edits to the task file"
        if _has_merged_changes(run) and result.delivered is None:
            yield ("apply", "--partial"), "takes the tasks that passed"
