"""Monitoring of a run in the foreground: progress display, prompts and signal handling."""

import asyncio
import os
import select
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from loguru import logger

from swarm_ray.api import Result, Run, Swarm
from swarm_ray.blackboard import queries
from swarm_ray.cli import output
from swarm_ray.cli.progress.plain import PlainProgress
from swarm_ray.cli.progress.summary import format_run_summary
from swarm_ray.schema import events as ev
from swarm_ray.utils.errors import SwarmError

INTERRUPTED_EXIT_CODE = 130
POLL_INTERVAL_SECONDS = 0.1

type RunFactory = Callable[[Swarm], Awaitable[Run]]


@dataclass(frozen=True)
class RunOutcome:
    run: Run
    result: Result
    is_interrupted: bool


class _RunResumedError(Exception):
    """Another process resumed the run while the terminal prompted for its budget."""


class SignalHandler:
    """Counts SIGINT, SIGTERM and SIGHUP.

    Until there is a run to pause, the first signal raises `KeyboardInterrupt`, which aborts a download, for example.
    """

    def __init__(self) -> None:
        self.signal_count = 0
        self.should_raise_interrupt = True
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, self._handle_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP.
            signal.signal(signal.SIGHUP, self._handle_signal)

    def _handle_signal(self, signal_number: int, _: object) -> None:
        # A closing terminal sends SIGHUP several times, which must not count as a second interrupt.
        self.signal_count = max(self.signal_count, 1) if signal_number == signal.SIGHUP else self.signal_count + 1
        if self.should_raise_interrupt:
            self.should_raise_interrupt = False
            raise KeyboardInterrupt


def execute_run(open_run: RunFactory, options: dict[str, Any]) -> RunOutcome:
    """Execute a run until it ends or pauses. On a terminal, prompt for a higher budget when it is exhausted."""
    settings = {name: value for name, value in options.items() if value is not None}
    signals = SignalHandler()
    output.set_log_sink(output.print_stderr)
    try:
        outcome = asyncio.run(_monitor_run(open_run, settings, signals))
    except KeyboardInterrupt:
        output.print_stderr("Interrupted before any work began. Give the same command again to start.")
        sys.exit(INTERRUPTED_EXIT_CODE)
    while outcome.result.cause == "budget" and _can_prompt(outcome.run.state.settings.yes) and not signals.signal_count:
        signals.should_raise_interrupt = True
        run = outcome.run
        try:
            try:
                if not (new_limits := _prompt_for_budget(run, outcome.result)):
                    break
                open_run = _make_reopen_factory(run.id)
            except _RunResumedError:
                output.print_stderr("\nThe run was resumed elsewhere. Following it.")
                new_limits, open_run = {}, _make_attach_factory(run.id)
            # The run stores its budget, which may by now be higher than the one in `settings`.
            settings = {name: value for name, value in settings.items() if not name.startswith("budget")}
            settings |= new_limits | {"workspace": run.workspace}
            outcome = asyncio.run(_monitor_run(open_run, settings, signals))
        except KeyboardInterrupt:
            return RunOutcome(run, run.result(), is_interrupted=True)
    return outcome


def print_outcome_and_exit(outcome: RunOutcome, as_json: bool) -> NoReturn:
    """Print the run's summary, and its result if `as_json`, then exit with the matching code."""
    summary = format_run_summary(outcome.run, outcome.result)
    if as_json:
        output.print_stderr(summary)
        output.print_json(outcome.result.as_dict())
    elif outcome.is_interrupted:
        with suppress(OSError):  # The terminal may be gone.
            output.print_stdout(summary)
    else:
        output.print_stdout(summary)
    sys.exit(INTERRUPTED_EXIT_CODE if outcome.is_interrupted else outcome.result.exit_code)


def _can_prompt(yes: object) -> bool:
    return output.has_terminal() and not yes


def _make_reopen_factory(run_id: str) -> RunFactory:
    return lambda swarm: swarm.reopen(run_id)


def _make_attach_factory(run_id: str) -> RunFactory:
    return lambda swarm: asyncio.to_thread(swarm.open, run_id)


async def _monitor_run(open_run: RunFactory, settings: dict[str, Any], signals: SignalHandler) -> RunOutcome:
    attended = _can_prompt(settings.get("yes"))
    run = await open_run(
        Swarm(attended=attended, approve=output.prompt_for_confirmation if attended else None, **settings)
    )
    signals.should_raise_interrupt = False
    stop_task = asyncio.create_task(_stop_run_on_signal(run, signals))
    with closing(_create_progress_view(run)) as view:
        while run.is_live and (run.driver_task or signals.signal_count < 2):
            view.update_display()
            accepts_commands = run.cluster or not run.driver_task
            if attended and run.state.open_questions and accepts_commands and not signals.signal_count:
                view.close()
                await prompt_for_answer(run, signals)
            if run.driver_task:
                await asyncio.wait([run.driver_task], timeout=POLL_INTERVAL_SECONDS)
            else:
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
        stop_task.cancel()
        view.update_display()
    result = await run.wait() if run.driver_task else run.result()
    return RunOutcome(run, result, is_interrupted=signals.signal_count > 0 and result.status in ("paused", "running"))


def _create_progress_view(run: Run) -> PlainProgress:
    if os.isatty(2) and os.environ.get("TERM") != "dumb":
        from swarm_ray.cli.progress.live import LiveProgress

        return LiveProgress(run)
    return PlainProgress(run)


async def _stop_run_on_signal(run: Run, signals: SignalHandler) -> None:
    """Pause `run` on the first signal, and cancel its driver on the second."""
    while not signals.signal_count:
        await asyncio.sleep(POLL_INTERVAL_SECONDS / 2)
    logger.info("Pausing. Press Ctrl-C again to stop at once.")
    pause_task = asyncio.create_task(run.pause())
    try:
        while signals.signal_count < 2:
            await asyncio.sleep(POLL_INTERVAL_SECONDS / 2)
        if run.driver_task:
            run.driver_task.cancel()
    finally:
        pause_task.cancel()


async def prompt_for_answer(run: Run, signals: SignalHandler) -> None:
    """Prompt for an answer to the first open question, until any interface, such as the web UI, answers it."""
    question = run.state.open_questions[0]
    output.print_prompt(f"\n{question.by} asks:\n{question.question}\n>")
    while run.is_live and question in run.state.open_questions and not signals.signal_count:
        if not select.select([0], [], [], 0)[0]:
            await asyncio.sleep(POLL_INTERVAL_SECONDS / 2)
            run.refresh()
        elif (answer := output.read_answer()) is None:
            await run.pause("The question got no answer.")
            await run.wait()
        else:
            try:
                await run.answer(answer)
                return
            except SwarmError as error:
                output.print_prompt(f"{error}\n>")
    output.print_stderr("")


def _prompt_for_budget(run: Run, result: Result) -> dict[str, float]:
    """Prompt for a new total for each of the run's limits, and return the raised limits as settings.

    Raise `_RunResumedError` if another process resumes the run first.
    """
    budget = run.state.settings.budget
    output.print_stderr(f"\n{result.reason}")
    suggested_limits = queries.suggest_budget_limits(run.state)
    totals: dict[str, float] = {}
    for name, unit, current_limit in (("tokens", "tokens", budget.tokens), ("usd", "dollars", budget.usd)):
        while current_limit:
            output.print_prompt(
                f"The budget is {current_limit:,.10g} {unit}; {suggested_limits[name]:,.10g} would let it continue. "
                "A new total, or Enter to leave it:"
            )
            if not (answer := _read_answer_while_paused(run)):
                break
            with suppress(ValueError):
                if (
                    current_limit
                    < (total := type(current_limit)(answer.replace(",", "").removeprefix("$")))
                    < float("inf")
                ):
                    totals[f"budget_{name}"] = total
                    break
            output.print_stderr(f"Give a number above that, such as {suggested_limits[name]:.15g}.")
    return totals


def _read_answer_while_paused(run: Run) -> str | None:
    """Return a line from the terminal. Raise `_RunResumedError` if `run` has a new driver, or has ended again."""
    event_count = len(run.events)
    while True:
        has_input = select.select([0], [], [], POLL_INTERVAL_SECONDS)[0]
        run.refresh()
        if run.directory.get_driver_socket() or any(isinstance(event, ev.Ended) for event in run.events[event_count:]):
            raise _RunResumedError
        if has_input:
            return output.read_answer()
