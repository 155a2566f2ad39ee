"""The memory and CPU use of agents that wait for a model."""

import time
from collections.abc import Iterator
from dataclasses import replace

from scripts.bench import graphs
from scripts.bench.harness import BYTES_PER_MB, LANGGRAPH_AGENT, SWARM_RAY_RUNNER, Harness, Runner, RunnerProcess
from scripts.bench.table import SWARM_RAY_NAME, Metrics, ResultRow, make_maximum_target, make_strict_maximum_target


def measure_waiting_agents(harness: Harness) -> Iterator[ResultRow]:
    """Read once the model holds a call from every agent. Ours is a new cluster, and counts the driver and all of Ray's
    processes, its dashboard included. With no run, our actors only wait, so that value is Ray's own."""
    agent_count, seconds = harness.select_size((1_000, 10), (20, 1))

    def measure_cpu_percent(runner_process: RunnerProcess) -> float:
        time.sleep(seconds / 2)
        baseline = runner_process.get_cpu_seconds()
        time.sleep(seconds)
        return 100 * (runner_process.get_cpu_seconds() - baseline) / seconds

    def run_trial(runner: Runner) -> Metrics:
        harness.stop_cluster()
        with harness.start_runner(
            runner, graphs.build_agent_graph(agent_count, "wait=86400"), slots=agent_count
        ) as runner_process:
            idle_percent = measure_cpu_percent(runner_process)
            runner_process.send_start_signal()
            try:
                harness.wait_for_requests(lambda stats: stats.waiting_count == agent_count, runner_process.process)
                return {
                    "CPU": measure_cpu_percent(runner_process),
                    "idle": idle_percent,
                    "MB": runner_process.get_pss_bytes() / BYTES_PER_MB,
                }
            finally:
                harness.stop_cluster()

    trials = harness.compare_runners(
        [replace(runner, repeat_fraction=1 / 3) for runner in (SWARM_RAY_RUNNER, LANGGRAPH_AGENT)],
        run_trial,
    )
    yield trials.build_row(
        f"{agent_count:,} agents waiting on a slow model, MB of PSS", "MB", make_strict_maximum_target(2000)
    )
    yield trials.build_row(f"CPU while {agent_count:,} agents wait, % of one core", "CPU", make_maximum_target(5))
    yield ResultRow("The same cluster with no run, % of one core", trials.get_sample(SWARM_RAY_NAME, "idle"))
