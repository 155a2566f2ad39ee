"""The time to a verified result for real-sized conversations, a slow suite and a shared file."""

import asyncio
import json
import operator
from collections import Counter
from collections.abc import Iterator
from functools import partial

from scripts.bench import bernstein
from scripts.bench.harness import CLI_PATH, Harness
from scripts.bench.table import (
    SWARM_RAY_NAME,
    Candidate,
    MeasurementError,
    Metrics,
    ResultRow,
    Sample,
    combine_samples,
    make_maximum_target,
    make_speedup_target,
)
from scripts.bench.trace_model import REPLY_TEXT_TOKENS, generate_text
from scripts.bench.workload import SHARED_PATH, SUITE_COMMAND, Workload
from tests.scripted import RecordedRequest, ScriptedModel, ScriptedReply, make_tool_call

SLOTS = 8
TIMEOUT_SECONDS = 400


def measure_verified_result(harness: Harness) -> Iterator[ResultRow]:
    """The first 24 conversations of `--agent-traces` are independent tasks on the default 8 slots. Each reads and
    writes files of its trace's sizes, adds a test, and appends a line to CHANGELOG.md. Its own check takes 5 s and the
    suite 5 minutes; both wait instead of computing. All those durations are divided by 50, which magnifies every
    candidate's overhead 50 times. Our time is that of `swarm-ray run`, with only the budget raised. The serial queue is
    the same command with `merge_window: 1`. Bernstein has 8 agents of one task each, and runs the suite before each
    merge. In its favor, its polling is scaled too, its spawn rate limits are off, git merges the changelog by union,
    its agents only wait and copy files, and it is timed from its first agent's start to its last merge. The lower bound
    is one run of the suite after the longest conversation or the conversations' time per slot, whichever is greater.
    The ideal has no overhead and runs the suite once, but knows no durations, so it starts the tasks in order."""
    task_count, time_scale = harness.select_size((24, 50), (3, 500))
    workload = Workload.from_traces(harness.get_agent_traces_path(), task_count, SLOTS, time_scale)
    peer_targets = {"A serial queue": 3, "Bernstein": 2}
    run_trials = {
        SWARM_RAY_NAME: partial(run_workload, harness, workload),
        "A serial queue": partial(run_workload, harness, workload, merge_window=1),
        "Bernstein": partial(bernstein.run_workload, harness, workload),
    }
    trials = harness.run_trials([Candidate(name, run_trial, 1 / 3) for name, run_trial in run_trials.items()])
    seconds = trials.get_sample(SWARM_RAY_NAME, "seconds")
    for name, factor in peer_targets.items():
        yield ResultRow("Seconds", seconds, {name: trials.get_sample(name, "seconds")}, make_speedup_target(factor))
    for title, reference_seconds, target in (
        ("lower bound", workload.compute_lower_bound(), make_maximum_target(1.25)),
        ("ideal", workload.simulate_ideal_duration(), None),
    ):
        ratio = combine_samples(seconds, Sample([reference_seconds] * len(seconds.values)), operator.truediv)
        yield ResultRow(f"Over the {title} of {reference_seconds:.1f} s", ratio, target=target)


def run_workload(harness: Harness, workload: Workload, **settings: int) -> Metrics:
    """Time `swarm-ray run` with `settings`. Raises `MeasurementError` unless every task's work is delivered."""
    harness.start_cluster()
    workspace = harness.create_directory()
    workload.write_project(workspace)
    tasks = [
        {"name": task.name, "description": "Replay the trace.", "verification_commands": [task.check_command]}
        for task in workload.tasks
    ]
    plan_path = harness.create_directory() / "plan.json"
    plan_path.write_text(json.dumps({"tasks": tasks, "test_command": SUITE_COMMAND} | settings), "utf-8")
    with ScriptedModel(WorkloadResponder(workload)) as server:
        options = ["--model", "scripted", "--base-url", server.url, "--budget-tokens", str(10**9)]
        seconds = harness.time_command([CLI_PATH, "run", plan_path, *options], workspace, TIMEOUT_SECONDS)
    if missing_names := workload.list_missing_tasks((workspace / SHARED_PATH).read_text("utf-8")):
        raise MeasurementError(f"{SHARED_PATH} has no line of {missing_names[0]}")
    return {"seconds": seconds, "calls": len(server.requests)}


class WorkloadResponder:
    """Replies to each task with the next call of its trace, after that call's delay."""

    def __init__(self, workload: Workload) -> None:
        self._tasks = {task.name: task for task in workload.tasks}
        self._call_counts: Counter[str] = Counter()

    async def __call__(self, request: RecordedRequest) -> ScriptedReply:
        task = self._tasks[request.task]
        call_index = self._call_counts[task.name]
        self._call_counts[task.name] += 1
        if call_index >= len(task.call_seconds):
            return ScriptedReply("Done.")
        calls = [make_tool_call("read_file", path=path) for path in task.trace.generate_input_files(call_index)]
        for path, content in task.generate_output_files(call_index).items():
            calls.append(make_tool_call("write_file", path=path, content=content))
        if call_index == len(task.call_seconds) - 1:
            calls.append(make_tool_call("run_command", command=task.finish_command))
        await asyncio.sleep(task.call_seconds[call_index])
        return ScriptedReply(generate_text(min(task.trace.calls[call_index][1], REPLY_TEXT_TOKENS)), calls)
