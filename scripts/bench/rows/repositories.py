"""The duration of one plan in many repositories."""

import json
import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from scripts.bench.harness import CLI_PATH, Harness
from scripts.bench.table import SWARM_RAY_NAME, Candidate, MeasurementError, Metrics, ResultRow, make_speedup_target

TIMEOUT_SECONDS = 900


def measure_many_repositories(harness: Harness) -> Iterator[ResultRow]:
    """One task in each of many directories of ten files, through the CLI on a warm cluster: the model takes 1 s a
    call, writes a file and replies, and a check tests that the file exists. We give all the directories to one
    command; the shell loop gives the same command one directory at a time."""
    repository_count = harness.select_size(50, 2)
    description = f"wait={harness.select_size(1, 0)} write=out.txt"
    plan_path = harness.create_directory() / "task.json"
    plan = [{"name": "write", "description": description, "verification_commands": ["test -f out.txt"]}]
    plan_path.write_text(json.dumps(plan), "utf-8")
    command = shlex.join(map(str, [CLI_PATH, "run", plan_path, "--model", "scripted", "--base-url", harness.url]))

    def run_trial(script: str) -> Metrics:
        harness.start_cluster()
        workspaces: Sequence[Path] = [harness.create_directory(10) for _ in range(repository_count)]
        options = [f"--workspace={workspace}" for workspace in workspaces]
        seconds = harness.time_command(["sh", "-ec", script, "sh", *options], plan_path.parent, TIMEOUT_SECONDS)
        if not all((workspace / "out.txt").exists() for workspace in workspaces):
            raise MeasurementError("a workspace was not delivered")
        return {"seconds": seconds}

    trials = harness.run_trials(
        [
            Candidate(SWARM_RAY_NAME, partial(run_trial, f'{command} "$@"')),
            Candidate("A shell loop", partial(run_trial, f'for option; do {command} "$option"; done'), 1 / 3),
        ]
    )
    yield trials.build_row(f"One plan in {repository_count} repositories, s", "seconds", make_speedup_target(2))
