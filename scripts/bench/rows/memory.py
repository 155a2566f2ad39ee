"""The memory of a warm cluster."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

import psutil

from scripts.bench.graphs import Node
from scripts.bench.harness import BYTES_PER_MB, SWARM_RAY_RUNNER, Harness, log_progress
from scripts.bench.table import SWARM_RAY_NAME, Candidate, Metrics, ResultRow, make_maximum_target

TARGET_MB = 1_150


def measure_cluster_memory(harness: Harness) -> Iterator[ResultRow]:
    """A new warm cluster runs the warm-up and one task, in which the scripted model writes a file that a check tests.
    The value is then the PSS of the driver and of all the cluster's processes, Ray's dashboard included."""

    def run_trial() -> Metrics:
        harness.stop_cluster()
        graph = [Node("one", prompt="write=one.txt")]
        with harness.start_runner(SWARM_RAY_RUNNER, graph, variant="checked") as runner_process:
            runner_process.run_trial()
            for process in runner_process.list_processes():
                with suppress(psutil.Error):
                    title = " ".join(PurePath(argument).name for argument in process.cmdline()[:3])
                    log_progress(f"    {process.memory_full_info().pss / BYTES_PER_MB:6.1f} MB  {title[:60]}")
            return {"megabytes": runner_process.get_pss_bytes() / BYTES_PER_MB}

    trials = harness.run_trials([Candidate(SWARM_RAY_NAME, run_trial, repeat_fraction=2 / 3)])
    yield trials.build_row("MB of PSS", "megabytes", make_maximum_target(TARGET_MB))
