"""Replays the last commits of a repository as model tasks, beside applying and testing them in turn."""

import asyncio
import base64
import gzip
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.bench.harness import Harness, log_progress
from scripts.bench.queue_simulation import simulate_merge_queue
from scripts.bench.table import (
    SWARM_RAY_NAME,
    Candidate,
    MeasurementError,
    Metrics,
    ResultRow,
    Sample,
    make_speedup_target,
)
from swarm_ray import Result, Swarm
from swarm_ray.policy.insertions import is_prose_path
from swarm_ray.schema import events as ev
from swarm_ray.workspace.git import Git, create_isolated_git
from tests.scripted import ScriptedModel, make_tool_call

COMMIT_COUNT = 20
POLL_INTERVAL_SECONDS = 0.25


@dataclass(frozen=True)
class HistoryCommit:
    """A commit as a patch. `inserted_prose_paths` are the prose files in which it deletes no line."""

    id: str
    patch: bytes
    paths: frozenset[str]
    inserted_prose_paths: frozenset[str]

    @property
    def name(self) -> str:
        return f"commit-{self.id[:8]}"


@dataclass(frozen=True)
class ReplayResult:
    """`start_seconds` precede the first claim. `gate_run_count` of the suite runs started after the last merge."""

    seconds: float
    start_seconds: float
    task_seconds: dict[str, float]
    suite_run_count: int
    gate_run_count: int


def clone_commit(repository: Path, commit: str, directory: Path) -> Git:
    """Clone `repository` into the empty `directory`, and check out `commit`."""
    git = create_isolated_git(directory)
    git.run("clone", "-q", "--no-checkout", str(repository.resolve()), ".")
    git.run("checkout", "-q", "--detach", commit)
    return git


def build_apply_command(patch: bytes) -> str:
    """Return a shell command that applies `patch`, with less context where all of it does not match."""
    return f"echo {base64.b64encode(gzip.compress(patch)).decode()} | base64 -d | gunzip | git apply -C0"


def read_commits(git: Git, count: int) -> list[HistoryCommit]:
    """Return the last `count` first-parent commits of HEAD, oldest first."""
    commits = []
    for commit in git.run_for_text("rev-list", "--first-parent", "--reverse", f"-{count}", "HEAD").split():
        revisions = ("--no-renames", f"{commit}^", commit)
        stats = [record.split("\t", 2) for record in git.run_for_records("diff", "--numstat", "-z", *revisions)]
        prose_paths = frozenset(path for _, deleted, path in stats if deleted == "0" and is_prose_path(path))
        patch = git.run("diff", "--binary", *revisions)
        commits.append(HistoryCommit(commit, patch, frozenset(path for *_, path in stats), prose_paths))
    return commits


def find_blockers(git: Git, commits: Sequence[HistoryCommit]) -> dict[str, list[str]]:
    """Map each commit to the earlier ones that cannot be reverted from the files that it changes.

    Two insertions into a prose file are independent. `git` must have an index that may be overwritten.
    """
    blockers: dict[str, list[str]] = {commit.name: [] for commit in commits}
    for index, commit in enumerate(commits):
        git.run("read-tree", commit.id)
        for earlier in commits[:index]:
            shared_paths = (commit.paths & earlier.paths) - (commit.inserted_prose_paths & earlier.inserted_prose_paths)
            options = ["--cached", "--check", "--reverse", *(f"--include={path}" for path in shared_paths)]
            if shared_paths and git.run_unchecked("apply", *options, stdin=earlier.patch).returncode:
                blockers[commit.name].append(earlier.name)
    return blockers


def measure_history_replay(harness: Harness) -> Iterator[ResultRow]:
    """The last 20 first-parent commits of `--repository`, each as a task whose scripted model applies its patch. A task
    is blocked by the earlier commits whose lines it touches, except for insertions in prose. `--test-command` is the
    suite. The peer applies each patch and runs the suite, with no sandbox and no model. Every file but prose must end
    up equal to the project's own. Suite runs are those that last over 0.5 s, cancelled ones included. The figure for 16
    cores is simulated, not measured: the product's merge queue decides the batches, each task takes as long as it did
    here, each suite run as long as the peer's mean, and the runs that followed the last merge are added in series."""
    repository = harness.repository
    if repository is None:
        raise MeasurementError("it needs --repository")
    git = clone_commit(repository, "HEAD", harness.create_directory())
    commits = read_commits(git, harness.select_size(COMMIT_COUNT, 2))
    blockers = find_blockers(git, commits)

    def apply_sequentially() -> Metrics:
        clone = clone_commit(repository, f"{commits[0].id}^", harness.create_directory())
        start_time = time.perf_counter()
        for commit in commits:
            clone.run("apply", stdin=commit.patch)
            subprocess.run(harness.test_command, shell=True, cwd=clone.cwd, env=harness.environ, capture_output=True)
        return {"seconds": time.perf_counter() - start_time, "suite runs": len(commits)}

    replays: list[ReplayResult] = []

    def replay_commits() -> Metrics:
        replays.append(_replay_commits(harness, repository, commits, blockers))
        return {"seconds": replays[-1].seconds, "suite runs": replays[-1].suite_run_count}

    def simulate_speedup(replay: ReplayResult, serial_seconds: float) -> float:
        suite_seconds = serial_seconds / len(commits)
        task_blockers = {name: blockers[name] for name in replay.task_seconds}
        queue_seconds = simulate_merge_queue(task_blockers, replay.task_seconds, suite_seconds)
        return serial_seconds / (replay.start_seconds + queue_seconds + replay.gate_run_count * suite_seconds)

    trials = harness.run_trials(
        [Candidate(SWARM_RAY_NAME, replay_commits, 1 / 3), Candidate("In turn", apply_sequentially, 1 / 3)]
    )
    yield trials.build_row(f"{len(commits)} commits of {repository.name}, s", "seconds", make_speedup_target(1.25))
    yield trials.build_row("Suite runs", "suite runs")
    speedups = list(map(simulate_speedup, replays, trials.get_sample("In turn", "seconds").values, strict=False))
    yield ResultRow("Speedup on 16 cores, simulated", Sample(speedups, "a candidate failed"))


def _replay_commits(
    harness: Harness, repository: Path, commits: Sequence[HistoryCommit], blockers: dict[str, list[str]]
) -> ReplayResult:
    harness.start_cluster()
    git = clone_commit(repository, f"{commits[0].id}^", harness.create_directory())
    calls = {
        commit.name: make_tool_call("run_command", command=build_apply_command(commit.patch)) for commit in commits
    }
    tasks = [
        {
            "name": commit.name,
            "description": "Apply the commit.",
            "writable_files": sorted(commit.paths),
            "blocked_by": blockers[commit.name],
        }
        for commit in commits
        if commit.paths
    ]
    with ScriptedModel(lambda request: "Done." if request.turn else calls.get(request.task, "Done.")) as server:
        swarm = Swarm(
            "scripted",
            base_url=server.url,
            workspace=git.cwd,
            environ=harness.environ,
            test_command=harness.test_command,
        )
        start_time = time.time()
        result, suite_start_times = asyncio.run(_run_and_observe_suite(swarm, tasks, harness.test_command))
        seconds = time.time() - start_time
    returns = [event for event in result.events if isinstance(event, ev.Returned)]
    for event in returns:
        log_progress(f"  {event.task}: {event.work.error[:500] if event.work else event.setback}")
    if result.status != "succeeded":
        raise MeasurementError(f"the run {result.status}: {result.reason[:200]}")
    git.run("add", "--all")
    different_paths = git.run_for_records("diff", "--cached", "--name-only", "-z", commits[-1].id)
    if code_paths := [path for path in different_paths if not is_prose_path(path)]:
        raise MeasurementError(f"{code_paths[0]} differs from the project's own")
    claim_times = {event.task: event.at for event in result.events if isinstance(event, ev.Claimed)}
    submission_times = {event.task: event.at for event in result.events if isinstance(event, ev.Submitted)}
    last_merge_time = max(event.at for event in result.events if isinstance(event, ev.Merged))
    return ReplayResult(
        seconds=seconds,
        start_seconds=min(claim_times.values()) - start_time,
        task_seconds={name: submission_times[name] - claim_times[name] for name in submission_times},
        suite_run_count=len(suite_start_times),
        gate_run_count=sum(suite_start_time > last_merge_time for suite_start_time in suite_start_times),
    )


async def _run_and_observe_suite(
    swarm: Swarm, tasks: list[dict[str, Any]], test_command: str
) -> tuple[Result, set[float]]:
    """Run `tasks`, and return the result and the start time of each published run of `test_command`."""
    run = await swarm.start(tasks)
    result_task = asyncio.create_task(run.wait())
    start_times: set[float] = set()
    while not result_task.done():
        await asyncio.wait([result_task], timeout=POLL_INTERVAL_SECONDS)
        start_times |= {item.started_at for item in run.read_published_activities() if item.detail == test_command}
    return result_task.result(), start_times
