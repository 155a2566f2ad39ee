"""Monitoring of a run group in the foreground, and its summary."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from loguru import logger

from swarm_ray.api import GroupResult, RunGroup, SwarmGroup
from swarm_ray.api.group_driver import is_joint_budget_exhausted
from swarm_ray.blackboard import queries
from swarm_ray.cli import output
from swarm_ray.cli.progress.follow import INTERRUPTED_EXIT_CODE, POLL_INTERVAL_SECONDS, SignalHandler, prompt_for_answer
from swarm_ray.reporting.event_text import format_budget
from swarm_ray.reporting.group_report import OVERVIEW_COLUMNS, build_overview_rows, format_group_headline
from swarm_ray.utils.errors import SwarmError

type GroupFactory = Callable[[SwarmGroup], Awaitable[RunGroup]]


def execute_group(
    open_group: GroupFactory, workspaces: list[str] | None, options: dict[str, Any], as_json: bool
) -> NoReturn:
    """Execute a group until it ends or pauses, print its summary, and exit with the matching code."""
    signals = SignalHandler()
    output.set_log_sink(output.print_stderr)
    attended = output.has_terminal() and not options.get("yes")
    approve = output.prompt_for_confirmation if attended else None
    swarm = SwarmGroup(workspaces or (), attended=attended, approve=approve, **options)
    group, result = asyncio.run(_monitor_group(open_group(swarm), signals, attended))
    summary = "\n" + format_group_summary(group, result)
    if as_json:
        output.print_stderr(summary)
        output.print_json(result.as_dict())
    else:
        with suppress(OSError):  # The terminal may be gone.
            output.print_stdout(summary)
    sys.exit(INTERRUPTED_EXIT_CODE if signals.signal_count and result.status != "succeeded" else result.exit_code)


async def _monitor_group(
    pending_group: Awaitable[RunGroup], signals: SignalHandler, attended: bool
) -> tuple[RunGroup, GroupResult]:
    """Prompt for the runs' questions if `attended`. Pause on the first signal, and cancel the driver on the second."""
    group = await pending_group
    signals.should_raise_interrupt = False
    logger.info("{}: {} workspaces, within {}.", group.id, len(group.manifest.entries), format_budget(group.budget))
    while group.driver_task and not group.driver_task.done():
        if signals.signal_count > 1:
            group.driver_task.cancel()
            break
        if signals.signal_count and group.pause_reason and not group.pause_reason.done():
            logger.info("Pausing. Press Ctrl-C again to stop at once.")
            group.pause()
        for run in [run for run in group.runs.values() if attended and run.driver_task and run.cluster]:
            with suppress(SwarmError):
                run.refresh()
            if run.is_live and run.state.open_questions and not signals.signal_count:
                output.print_stderr(f"\nIn {run.workspace}:", end="")
                await prompt_for_answer(run, signals)
        await asyncio.wait([group.driver_task], timeout=POLL_INTERVAL_SECONDS)
    return group, await group.wait()


def format_group_summary(group: RunGroup, result: GroupResult) -> str:
    """Return a table of the runs, their warnings, the totals and the suggested next commands."""
    warnings = [
        f"{name}: {warning}"
        for name, run in zip(result.get_workspace_names(), result.runs, strict=True)
        for warning in run.warnings
    ]
    commands = [
        (f"  swarm-ray {arguments}", explanation) for arguments, explanation in _suggest_commands(group, result)
    ]
    return "\n".join(
        [
            output.format_table([tuple(map(str.upper, OVERVIEW_COLUMNS)), *build_overview_rows(result)]),
            *warnings,
            f"\n{group.id} {result.status}. {format_group_headline(result)}",
            *_describe_clones(group),
            "\nNext:",
            output.format_table(commands),
        ]
    )


def _describe_clones(group: RunGroup) -> list[str]:
    directories = {str(Path(entry.workspace).parent) for entry in group.manifest.entries if entry.url}
    return [f"The clones are in {directory}." for directory in sorted(directories)]


def _suggest_commands(group: RunGroup, result: GroupResult) -> Iterator[tuple[str, str]]:
    if any(run.question for run in result.runs):
        yield 'answer "..." -w DIR', "answers one workspace's question"
    if exhausted_run := next(
        (run for run in group.runs.values() if is_joint_budget_exhausted(run, group.budget)), None
    ):
        limits = queries.suggest_budget_limits(exhausted_run.state, group.budget)
        options = " ".join(f"--budget-{unit} {total:.15g}" for unit, total in limits.items())
        yield f"resume {group.id} {options}", "continues with a new joint total"
    elif result.status not in ("running", "succeeded"):
        yield f"resume {group.id}", "continues every run that has not succeeded"
    yield f"report {group.id}", "shows what was checked, and what it cost"
    yield "status -w DIR", "shows one run; diff, logs, apply and undo take -w too"
