"""The makespan of task graphs relative to their lower bound."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from statistics import median

from scripts.bench import graphs
from scripts.bench.graphs import Graph
from scripts.bench.harness import (
    AGENT_FRAMEWORK,
    LANGGRAPH_FUNCTIONAL,
    SWARM_RAY_RUNNER,
    Harness,
    Runner,
)
from scripts.bench.table import (
    SWARM_RAY_NAME,
    Candidate,
    Metrics,
    ResultRow,
    make_makespan_target,
)

SLOTS = 8


def measure_makespan(harness: Harness) -> Iterator[ResultRow]:
    """Each task is one call that the model holds for the task's duration, with 8 at once. The model's own clock times
    every candidate, from the first request to the last reply; the whole call adds what comes before and after. The
    lower bound is the critical path or the work per slot. The ideal is a simulated zero-overhead list scheduler that
    starts the longest path first; without estimates it knows no durations either, and counts a path in tasks. The peers
    cannot use estimates, and run through their functional APIs, which have no layer barriers. Each round has a skewed
    graph of its own seed. Durations are scaled to a bound of 8 s, which makes the traces about 40 times faster than
    they were, and every candidate's overhead as many times more visible."""
    dimensions = harness.select_size((120, 15), (20, 10))
    graphs_by_name = {
        "skewed graphs": [graphs.build_skewed_graph(*dimensions, seed + 1) for seed in range(harness.repeats)]
    }
    graphs_by_name |= {path.stem: [graphs.parse_trace(json.loads(path.read_bytes()))] for path in harness.traces}
    bound = harness.select_size(8.0, 0.5)
    estimating_runner = replace(SWARM_RAY_RUNNER, name=f"{SWARM_RAY_NAME} with estimates", variant="estimates")

    def run_trial(round_graphs: Iterator[Graph], runner: Runner) -> Metrics:
        with harness.start_runner(runner, next(round_graphs), slots=SLOTS) as runner_process:
            seconds = runner_process.run_trial()
            stats = harness.get_request_stats()
        return {"ratio": (stats.last_reply_time - stats.conversation_start_times[0]) / bound, "whole": seconds / bound}

    for name, unscaled_graphs in graphs_by_name.items():
        round_graphs = [graphs.scale_durations(shape, SLOTS, bound) for shape in unscaled_graphs]
        ideal, uninformed_ideal = (
            median(
                graphs.simulate_ideal_makespan(graph, SLOTS, use_durations=use_durations) / bound
                for graph in round_graphs
            )
            for use_durations in (True, False)
        )
        repeat_fraction = 1 if len(round_graphs) > 1 else 2 / 3
        runners = (estimating_runner, LANGGRAPH_FUNCTIONAL, SWARM_RAY_RUNNER, AGENT_FRAMEWORK)
        trials = harness.run_trials(
            [
                Candidate(runner.name, partial(run_trial, cycle(round_graphs), runner), repeat_fraction)
                for runner in runners
            ]
        )
        title = f"Makespan over the lower bound: {name}, {len(round_graphs[0])} tasks, with estimates"
        yield trials.build_row(title, "ratio", make_makespan_target(1.03, ideal), subject=estimating_runner.name)
        yield trials.build_row("The same, without estimates", "ratio", make_makespan_target(1.05, uninformed_ideal))
        yield trials.build_row("The same, for the whole call", "whole")
