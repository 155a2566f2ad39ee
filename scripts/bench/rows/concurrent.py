"""Independent runs that share a warm cluster."""

import json
import operator
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from scripts.bench.graphs import Node, convert_to_tasks
from scripts.bench.harness import CLI_PATH, Harness
from scripts.bench.runners.trial import MODEL_NAME
from scripts.bench.table import SWARM_RAY_NAME, Candidate, Metrics, ResultRow, combine_samples, make_maximum_target

RUN_COUNT = 4


def measure_concurrent_runs(harness: Harness) -> Iterator[ResultRow]:
    """Each run is a `swarm-ray run` in its own workspace of ten files, with one task in which an instant model writes
    a file that a check tests. The time lasts until the last command exits. The target is the time that the runs would
    take in sequence."""
    plan_path = harness.create_directory() / "task.json"
    tasks = convert_to_tasks([Node("one", prompt="write=one.txt")], include_checks=True)
    plan_path.write_text(json.dumps({"model": MODEL_NAME, "base_url": harness.url, "tasks": tasks}), "utf-8")

    def time_runs(run_count: int) -> float:
        workspaces = [harness.create_directory(10) for _ in range(run_count)]
        start_time = time.perf_counter()
        with ThreadPoolExecutor(run_count) as pool:
            list(pool.map(partial(harness.run_command, [CLI_PATH, "run", plan_path, "--yes"]), workspaces))
        return time.perf_counter() - start_time

    def run_trial() -> Metrics:
        return {"single": time_runs(1), "concurrent": time_runs(RUN_COUNT)}

    harness.start_cluster()
    time_runs(1)
    trials = harness.run_trials([Candidate(SWARM_RAY_NAME, run_trial)])
    single_row = trials.build_row("One run, s", "single")
    concurrent_row = trials.build_row(f"{RUN_COUNT} at once, s", "concurrent")
    yield from (single_row, concurrent_row)
    ratios = combine_samples(concurrent_row.subject_sample, single_row.subject_sample, operator.truediv)
    yield ResultRow("Ratio", ratios, target=make_maximum_target(RUN_COUNT))
