"""The benchmark of disk use and command latency in large workspaces."""

import json
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import sleep

from scripts.bench.harness import CLI_PATH, Harness
from scripts.bench.table import Candidate, Metrics, ResultRow, combine_samples, make_maximum_target
from swarm_ray.store import StateDirectory

COMMAND_COUNT = 20


def measure_disk_use(harness: Harness) -> Iterator[ResultRow]:
    """Every slot has a task whose model runs `echo` and then waits. While all wait, `du` measures `.swarm` with its
    cache directory, and the rest of the workspace, which is one file of random bytes or files of 1 KB, with no git
    repository. A command's time is the median interval between the model calls of a single task that runs `echo` 20
    times."""
    file_count, slot_counts, hold_seconds = harness.select_size((100_000, (8, 32), 20), (1_100, (2,), 3))
    large_file_workspace = harness.create_directory()
    (large_file_workspace / "large.bin").write_bytes(random.Random(0).randbytes(20_000_000))
    many_files_workspace = harness.create_directory(file_count)

    def run_tasks(workspace: Path, task_count: int, description: str) -> None:
        tasks = [{"name": f"t{index}", "description": description} for index in range(task_count)]
        (workspace / "task.json").write_text(json.dumps({"tasks": tasks, "slots": task_count}), "utf-8")
        harness.run_command([CLI_PATH, "run", "task.json", "--model", "scripted", "--base-url", harness.url], workspace)

    def measure_size(workspace: Path, slot_count: int) -> Metrics:
        harness.get_request_stats(reset=True)
        with ThreadPoolExecutor() as executor:
            run = executor.submit(run_tasks, workspace, slot_count, f"commands=1 hold={hold_seconds}")
            while not run.done() and len(harness.get_request_stats().command_end_times) < slot_count:
                sleep(0.1)
            paths = [str(StateDirectory.from_workspace(workspace).cache_directory), ".swarm", "."]
            lines = harness.run_command(["du", "-s", *paths], workspace).splitlines()
            run.result()
        *state_sizes, workspace_size = (int(line.split()[0]) for line in lines)  # `du` counts no file twice.
        return {"ratio": sum(state_sizes) / workspace_size}

    def time_commands(workspace: Path) -> Metrics:
        harness.get_request_stats(reset=True)
        run_tasks(workspace, 1, f"commands={COMMAND_COUNT}")
        end_times = harness.get_request_stats().command_end_times
        return {"ms": 1000 * median(later - earlier for earlier, later in pairwise(end_times))}

    harness.start_cluster()
    workspaces = {"a 20 MB file": large_file_workspace, f"{file_count:,} files": many_files_workspace}
    for name, workspace in workspaces.items():
        for slot_count in slot_counts:
            trials = harness.run_trials([Candidate(name, partial(measure_size, workspace, slot_count), 0)])
            title = f"`.swarm` over the workspace: {name}, {slot_count} slots"
            yield ResultRow(title, trials.get_sample(name, "ratio"), target=make_maximum_target(3))
    workspaces = {"100 files": harness.create_directory(100), f"{file_count:,} files": many_files_workspace}
    trials = harness.run_trials([Candidate(name, partial(time_commands, path)) for name, path in workspaces.items()])
    small, large = (trials.get_sample(name, "ms") for name in workspaces)
    yield ResultRow("An `echo` with 100 files, ms", small)
    yield ResultRow(
        f"An `echo` with {file_count:,} files, relative to that",
        combine_samples(large, small, lambda first, second: first / second),
        target=make_maximum_target(2),
    )
