"""The duration of a command that runs one empty task."""

import operator
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from scripts.bench.graphs import Node
from scripts.bench.harness import AGENT_FRAMEWORK, CLI_PATH, LANGGRAPH_GRAPH, Harness, Runner, wrap_in_namespaces
from scripts.bench.table import (
    SWARM_RAY_NAME,
    Candidate,
    MeasurementError,
    Metrics,
    ResultRow,
    combine_samples,
    make_maximum_target,
)

BARE_RAY = Runner("Bare Ray, 7 actors", "bare_ray")


def measure_startup(harness: Harness) -> Iterator[ResultRow]:
    """From a command's start to its exit, imports included, for one empty task; `swarm-ray run` is ours. A peer has no
    cluster to keep warm, so the same values appear next to both of ours. Bare Ray starts with its dashboard, as ours
    does, and is killed at the end, as ours is."""

    def time_swarm_ray() -> Metrics:
        directory = harness.create_directory()
        (directory / "task.json").write_text('[{"name": "one"}]', "utf-8")
        return {"seconds": harness.time_command([CLI_PATH, "run", "task.json"], directory)}

    def time_peer(runner: Runner) -> Metrics:
        command = harness.build_runner_command(runner, {"graph": [Node("one")]})
        return {
            "seconds": harness.time_command(
                wrap_in_namespaces(command) if runner is BARE_RAY else command, harness.create_directory()
            )
        }

    def time_swarm_ray_warm() -> Metrics:
        harness.start_cluster()
        return time_swarm_ray()

    with suppress(MeasurementError):
        time_swarm_ray_warm()  # Compiles swarm-ray's bytecode; the peers' was compiled at installation.
    candidates = [
        Candidate(runner.name, partial(time_peer, runner), runner.repeat_fraction)
        for runner in (AGENT_FRAMEWORK, LANGGRAPH_GRAPH)
    ]
    trials = harness.run_trials([Candidate(SWARM_RAY_NAME, time_swarm_ray_warm), *candidates])
    warm_row = trials.build_row("Command to finished, warm cluster, s", "seconds", make_maximum_target(1))
    yield warm_row
    harness.stop_cluster()
    trials = harness.run_trials(
        [Candidate(SWARM_RAY_NAME, time_swarm_ray), Candidate(BARE_RAY.name, partial(time_peer, BARE_RAY))]
    )
    cold_row = trials.build_row("Command to finished, cold, s", "seconds")
    yield replace(cold_row, peers={**cold_row.peers, **warm_row.peers})
    yield ResultRow(
        "The same, s over bare Ray",
        combine_samples(cold_row.subject_sample, cold_row.peers[BARE_RAY.name], operator.sub),
        {},
        make_maximum_target(1),
    )
