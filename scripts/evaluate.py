"""Run exercises on a model in several modes, grade the delivered files with held-back tests, and print Markdown.

python -m scripts.evaluate human-eval/data --model local:smollm3 --sample 10 --results results.jsonl
"""

import argparse
import asyncio
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from scripts.bench.table import render_table
from scripts.exercises import Exercise, has_valid_checks, load_exercises, read_files, run_sandboxed_checks, write_files
from swarm_ray import Swarm, SwarmError
from swarm_ray.actors.host_client import HostClient

MODES = {
    "unchecked": "one attempt by one executor, with no checks",
    "verified": "one executor with the visible checks",
    "candidates": "several executors with the visible checks, of which one is merged",
    "team": "the goal and the visible checks go to the leader, who plans; the auditor reviews",
}
# Replaces the executor's built-in prompt, most of which concerns repositories, to save a slow model's time.
EXECUTOR_PROMPT = "You are a software engineer. Write correct code, and no explanation."


class Configuration(msgspec.Struct, frozen=True):
    """The options that affect an outcome. `attempts` is per executor; `seconds` and `budget_tokens` per run."""

    model: str
    base_url: str | None = None
    attempts: int = 3
    candidates: int = 2
    seconds: float = 300
    budget_tokens: int = 30_000


class Outcome(msgspec.Struct, frozen=True):
    """The result of one exercise in one mode. `passed` is the verdict of the held-back checks."""

    exercise: str
    mode: str
    status: str
    passed: bool
    tokens: int
    seconds: float
    configuration: Configuration
    reason: str = ""

    @property
    def is_false_success(self) -> bool:
        return self.status == "succeeded" and not self.passed

    @property
    def cells(self) -> tuple[str, ...]:
        verdict = "pass" if self.passed else "fail, though called done" if self.is_false_success else "fail"
        return self.exercise, self.mode, self.status, verdict, f"{self.tokens:,}", f"{self.seconds:.0f}"


def build_plan(exercise: Exercise, mode: str, configuration: Configuration) -> dict[str, Any]:
    """Return the task file for `mode`. Only a team has a leader's model, so no other mode pays for a diagnosis."""
    model = configuration.model
    plan = {"models": {model: {"base_url": configuration.base_url}}, "budget": {"tokens": configuration.budget_tokens}}
    if mode == "team":
        return plan | {"model": model, "goal": exercise.goal, "verification_commands": exercise.checks}
    task = {
        "name": "solve",
        "description": exercise.goal,
        "writable_files": exercise.writable_files,
        "read_only_files": exercise.read_only_files,
        "verification_commands": [] if mode == "unchecked" else exercise.checks,
        "max_attempts": 1 if mode == "unchecked" else configuration.attempts,
        "candidates": configuration.candidates if mode == "candidates" else 1,
    }
    return plan | {"roles": {"executor": {"model": model, "prompt": EXECUTOR_PROMPT}}, "tasks": [task]}


async def run_exercise(
    exercise: Exercise, mode: str, configuration: Configuration, environ: Mapping[str, str]
) -> Outcome:
    """Run `exercise` in a new workspace, and grade the delivered files regardless of the run's status."""
    with tempfile.TemporaryDirectory(prefix="exercise-") as temporary_directory:
        workspace = Path(temporary_directory, "project")
        write_files(workspace, exercise.start_files)
        swarm = Swarm(workspace=workspace, environ=environ, yes=True, deliver="apply")
        run = await swarm.start(build_plan(exercise, mode, configuration))
        start_time = time.monotonic()  # After a local model has loaded.
        with suppress(TimeoutError):
            await asyncio.wait_for(run.wait(), configuration.seconds)
        if has_timed_out := run.is_live:
            with suppress(SwarmError):  # It may have ended just now.
                await run.cancel()
        result = await run.wait()
        elapsed_seconds = time.monotonic() - start_time
        files = read_files(workspace) | exercise.held_back_files
    return Outcome(
        exercise=exercise.name,
        mode=mode,
        status="out of time" if has_timed_out and result.status == "cancelled" else result.status,
        passed=await run_sandboxed_checks(exercise.held_back_checks, files, environ),
        tokens=result.usage.total_tokens,
        seconds=elapsed_seconds,
        configuration=configuration,
        reason=result.reason,
    )


async def select_exercises(
    exercises: Sequence[Exercise], sample_size: int | None, environ: Mapping[str, str]
) -> list[Exercise]:
    """Return the exercises with valid checks: all, or `sample_size` at random. Larger samples extend smaller ones."""
    selected: list[Exercise] = []
    for exercise in random.Random(0).sample(exercises, len(exercises)) if sample_size else exercises:
        if len(selected) != sample_size and await has_valid_checks(exercise, environ):
            selected.append(exercise)
    if not selected:
        raise SwarmError("No exercise has visible checks that its reference solution passes.")
    return selected


async def run_evaluation(
    exercises: Sequence[Exercise],
    modes: Sequence[str],
    configuration: Configuration,
    environ: Mapping[str, str],
    results_path: Path | None,
    outcomes: list[Outcome],
) -> None:
    """Print each outcome and append it to `outcomes`. Those in `results_path` are reused, and new ones added to it."""
    stored = {
        (outcome.exercise, outcome.mode): outcome
        for outcome in _read_outcomes(results_path)
        if outcome.configuration == configuration
    }
    for exercise in exercises:
        for mode in modes:
            if not (outcome := stored.get((exercise.name, mode))):
                outcome = await run_exercise(exercise, mode, configuration, environ)
                if results_path:
                    with results_path.open("ab") as file:
                        file.write(msgspec.json.encode(outcome) + b"\n")
            outcomes.append(outcome)
            print(f"| {' | '.join(outcome.cells)} |", flush=True)
            if outcome.status != "succeeded":
                print(f"  {outcome.reason[:300]!r}", file=sys.stderr)


def _read_outcomes(path: Path | None) -> list[Outcome]:
    try:
        return msgspec.json.Decoder(Outcome).decode_lines(path.read_bytes()) if path and path.exists() else []
    except msgspec.DecodeError as error:
        raise SwarmError(f"{path} is not a results file: {error}") from None


def render_summary(outcomes: Sequence[Outcome]) -> str:
    """Return a Markdown table with one row per mode."""
    rows = []
    for mode in MODES:
        if runs := [outcome for outcome in outcomes if outcome.mode == mode]:
            passed_count = sum(1 for run in runs if run.passed)
            succeeded_count = sum(1 for run in runs if run.status == "succeeded")
            rows.append(
                (
                    mode,
                    f"{passed_count} of {len(runs)} ({passed_count / len(runs):.0%})",
                    f"{sum(1 for run in runs if run.is_false_success)} of {succeeded_count}",
                    f"{sum(run.tokens for run in runs) / len(runs):,.0f}",
                    f"{sum(run.seconds for run in runs) / len(runs):.0f}",
                )
            )
    return render_table(
        ("Mode", "Passed the held-back tests", 'False "done" claims', "Mean tokens", "Mean seconds"), rows
    )


@contextmanager
def start_warm_cluster() -> Iterator[dict[str, str]]:
    """Start a private warm cluster, and yield an environment in which runs find it, with no default model."""
    with tempfile.TemporaryDirectory() as state_directory:
        environ = {name: value for name, value in os.environ.items() if name not in ("SWARM_MODEL", "SWARM_BASE_URL")}
        environ |= {"XDG_STATE_HOME": state_directory}
        host = HostClient.start_process(environ)
        try:
            host.register_as_warm_host(environ)
            asyncio.run(host.get_cluster())
            yield environ
        finally:
            host.close()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.evaluate", description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="holds HumanEval .jsonl(.gz) files, or */exercise.yaml")
    parser.add_argument("--model", required=True, help="provider:name, or a name at --base-url")
    parser.add_argument("--base-url", metavar="URL")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["unchecked", "verified", "candidates"])
    parser.add_argument("--only", nargs="+", default=[], metavar="EXERCISE")
    parser.add_argument("--sample", type=int, metavar="N", help="run N exercises, chosen with a fixed seed")
    parser.add_argument("--results", type=Path, metavar="FILE", help="append outcomes here, and reuse those it has")
    parser.add_argument("--attempts", type=int, default=3, metavar="N", help="for each executor (default: 3)")
    parser.add_argument("--candidates", type=int, default=2, metavar="N", help="in that mode (default: 2)")
    parser.add_argument("--seconds", type=float, default=300, help="a run is cancelled after this (default: 300)")
    parser.add_argument("--budget-tokens", type=int, default=30_000, metavar="N", help="for each run (default: 30,000)")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    configuration = Configuration(**{name: getattr(options, name) for name in Configuration.__struct_fields__})
    exercises = asyncio.run(
        select_exercises(load_exercises(options.directory, options.only), options.sample, os.environ)
    )
    outcomes: list[Outcome] = []
    with start_warm_cluster() as environ, suppress(KeyboardInterrupt):
        print(f"{options.model} on {len(exercises)} exercises, with {options.attempts} attempts for each executor.")
        print(f"Each run has at most {options.budget_tokens:,} tokens and {options.seconds:g} s.\n")
        print(*(f"- {mode}: {MODES[mode]}" for mode in options.modes), "", sep="\n")
        print(render_table(("Exercise", "Mode", "Status", "Held-back tests", "Tokens", "Seconds"), []), flush=True)
        asyncio.run(run_evaluation(exercises, options.modes, configuration, environ, options.results, outcomes))
    print(f"\n{render_summary(outcomes)}")


if __name__ == "__main__":
    try:
        main()
    except SwarmError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
