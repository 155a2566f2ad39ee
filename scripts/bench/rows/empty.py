"""The throughput of durable empty tasks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import isqrt

from scripts.bench import graphs
from scripts.bench.harness import LANGGRAPH_FUNCTIONAL, LANGGRAPH_GRAPH, SWARM_RAY_RUNNER, Harness, Runner
from scripts.bench.table import Metrics, ResultRow, make_speedup_target


def measure_empty_tasks(harness: Harness) -> Iterator[ResultRow]:
    """A square layered graph. We have 128 slots, and executors claim every task; LangGraph has no limit. We commit each
    completion before its dependents start, while LangGraph saves in the background, as is its default. The
    peer is its graph API for 10,000 tasks, and its functional API for 1,000, where that is faster."""
    large_count, small_count = harness.select_size((10_000, 1_000), (100, 16))

    def run_trial(task_count: int, runner: Runner) -> Metrics:
        with harness.start_runner(runner, graphs.build_layered_graph(task_count, isqrt(task_count))) as runner_process:
            return {"rate": task_count / runner_process.run_trial()}

    peer = replace(LANGGRAPH_GRAPH, repeat_fraction=2 / 3)
    trials = harness.compare_runners([SWARM_RAY_RUNNER, peer], partial(run_trial, large_count))
    yield trials.build_row("Tasks a second", "rate", make_speedup_target(5), higher_is_better=True)
    trials = harness.compare_runners([SWARM_RAY_RUNNER, LANGGRAPH_FUNCTIONAL], partial(run_trial, small_count))
    yield trials.build_row(f"With {small_count:,} tasks", "rate", make_speedup_target(2), higher_is_better=True)
