"""The latency from one task to its dependent."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median

from scripts.bench import graphs
from scripts.bench.harness import (
    AGENT_FRAMEWORK,
    LANGGRAPH_FUNCTIONAL,
    LANGGRAPH_GRAPH,
    SWARM_RAY_RUNNER,
    Harness,
    Runner,
)
from scripts.bench.table import SWARM_RAY_NAME, Candidate, Metrics, ResultRow, make_maximum_target


def measure_hop_latency(harness: Harness) -> Iterator[ResultRow]:
    """The whole time for a chain of empty tasks, divided by its length."""
    task_count = harness.select_size(300, 10)

    def run_trial(runner: Runner) -> Metrics:
        with harness.start_runner(runner, graphs.build_chain(task_count)) as runner_process:
            return {"ms": 1000 * runner_process.run_trial() / task_count}

    trials = harness.compare_runners(
        [SWARM_RAY_RUNNER, LANGGRAPH_GRAPH, LANGGRAPH_FUNCTIONAL, AGENT_FRAMEWORK], run_trial
    )
    yield trials.build_row(f"Hop in a chain of {task_count} empty tasks, ms", "ms")


def measure_merge_chain(harness: Harness) -> Iterator[ResultRow]:
    """Each task writes one file, which `test -f` checks, and is merged before the next starts. A hop lasts from one
    task's first model call to the next one's."""
    task_count, large_file_count = harness.select_size((12, 30_000), (3, 300))
    graph = graphs.assign_prompts(graphs.build_chain(task_count), "write={}.txt")

    def run_trial(file_count: int) -> Metrics:
        runner = replace(SWARM_RAY_RUNNER, variant="checked")
        with harness.start_runner(runner, graph, file_count, slots=8) as runner_process:
            runner_process.run_trial()
        start_times = harness.get_request_stats().conversation_start_times
        return {"ms": 1000 * median(later - earlier for earlier, later in pairwise(start_times))}

    for file_count, limit_ms in ((10, 100), (large_file_count, 300)):
        trials = harness.run_trials([Candidate(SWARM_RAY_NAME, partial(run_trial, file_count))])
        yield trials.build_row(f"Median ms a hop with {file_count:,} files", "ms", make_maximum_target(limit_ms))
