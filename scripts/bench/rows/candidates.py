"""The benchmark of concurrent candidates."""

import json
from collections.abc import Iterator
from functools import partial

from scripts.bench.harness import CLI_PATH, Harness
from scripts.bench.table import SWARM_RAY_NAME, Candidate, Metrics, ResultRow, make_speedup_target

CANDIDATE_COUNT = 4


def measure_candidates(harness: Harness) -> Iterator[ResultRow]:
    """One task with four candidates, each of which makes two model calls and passes a trivial check. The peer is the
    same plan with one slot. The time is that of the whole `swarm-ray run` command, on a warm cluster."""
    wait_seconds = harness.select_size(5, 0)
    task = {
        "name": "write",
        "description": f"wait={wait_seconds} write=a.txt",
        "verification_commands": ["test -f a.txt"],
        "candidates": CANDIDATE_COUNT,
    }

    def run_trial(slot_count: int) -> Metrics:
        harness.start_cluster()
        plan_path = harness.create_directory() / "plan.json"
        plan = {"model": "scripted", "base_url": harness.url, "slots": slot_count, "tasks": [task]}
        plan_path.write_text(json.dumps(plan), "utf-8")
        return {"seconds": harness.time_command([CLI_PATH, "run", plan_path, "--yes"], harness.create_directory())}

    trials = harness.run_trials(
        [
            Candidate(SWARM_RAY_NAME, partial(run_trial, CANDIDATE_COUNT)),
            Candidate("One slot", partial(run_trial, 1)),
        ]
    )
    yield trials.build_row(f"Four candidates at {wait_seconds} s a call, seconds", "seconds", make_speedup_target(2))
