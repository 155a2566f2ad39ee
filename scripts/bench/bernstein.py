"""Runs a `Workload` with Bernstein, whose agent is a shell script.

Bernstein starts any coding agent that it finds and pushes to `origin`, so it gets a minimal PATH, an empty HOME, a
repository with no remote, and its own namespaces.
"""

import json
import shlex
import shutil
import subprocess
import time
from pathlib import Path

from scripts.bench import peers
from scripts.bench.harness import Harness, wrap_in_namespaces
from scripts.bench.table import MeasurementError, Metrics
from scripts.bench.workload import SHARED_PATH, SUITE_COMMAND, TraceTask, Workload

TIMEOUT_SECONDS = 240
POLL_INTERVAL_SECONDS = 0.25
_REQUIRED_PROGRAMS = ("sh", "env", "git", "grep", "head", "date", "test", "sleep", "cp", "cat", "mkdir", "curl")
# It posts what `bernstein task complete` posts, without that command's seconds of imports.
_AGENT_SCRIPT = """\
#!/bin/sh -e
date +%s.%N >> {directory}/starts
set -- $(printf %s "$*" | grep -o 'task complete [0-9a-f]* --summary "Completed: [a-z0-9-]*' | head -1)
sh -e {directory}/"$6".sh
git add -A
git commit -qm "$6"
curl -fsS "http://127.0.0.1:8052/tasks/$3/complete" -H "Authorization: Bearer $BERNSTEIN_AUTH_TOKEN" \\
    -H 'Content-Type: application/json' -d '{{"result_summary": "Done."}}'
"""
# No setting scales its polling below a second or lifts its spawn rate limits, which would dominate in scaled time.
_SITE_CUSTOMIZATION = """\
import sys
import time

if "bernstein.core.orchestration.orchestrator" in sys.orig_argv:
    from bernstein.core.agents.spawn_rate_limiter import SpawnRateLimiter
    from bernstein.core.orchestration.convergence_guard import ConvergenceGuard

    SpawnRateLimiter.acquire = lambda *_: None
    ConvergenceGuard.current_spawn_rate = lambda *_: 0
    time.sleep = lambda seconds, sleep=time.sleep: sleep(seconds / {time_scale})
"""


def run_workload(harness: Harness, workload: Workload) -> Metrics:
    """Return the seconds from the first agent's start to the last merge. Raises `MeasurementError` on a timeout."""
    executable = peers.get_executable("bernstein", "bernstein")
    repository = _create_repository(harness, workload)
    agent_directory = _create_agent_directory(harness, workload)
    command = [
        "env",
        f"PATH={agent_directory}:{executable.parent}",
        f"PYTHONPATH={agent_directory}",
        f"HOME={harness.create_directory()}",
        "BERNSTEIN_NO_SPLASH=1",
        *("sh", "-c", '"$@"; sleep 3600', "sh"),  # The command can exit before the orchestrator's last merge.
        executable,
        *"run plan.yaml --cli generic --model scripted --auto-approve --wait".split(),
    ]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with (
        (agent_directory / "output").open("wb") as output_file,
        subprocess.Popen(
            wrap_in_namespaces(command),
            cwd=repository,
            env=harness.environ,
            stdin=subprocess.DEVNULL,
            stdout=output_file,
            stderr=output_file,
        ) as process,
    ):
        try:
            show_command = ["git", "show", f"work:{SHARED_PATH}"]
            while missing_names := workload.list_missing_tasks(harness.run_command(show_command, repository)):
                if time.monotonic() > deadline:
                    raise MeasurementError(f"{len(missing_names)} tasks were unmerged after {TIMEOUT_SECONDS} s")
                time.sleep(POLL_INTERVAL_SECONDS)
        finally:
            process.kill()
    start_times = list(map(float, (agent_directory / "starts").read_text("ascii").split()))
    merge_time = (repository / ".git/refs/heads/work").stat().st_mtime
    return {"seconds": merge_time - min(start_times), "agents": len(start_times)}


def _create_repository(harness: Harness, workload: Workload) -> Path:
    repository = harness.create_directory()
    workload.write_project(repository)
    (repository / ".gitattributes").write_text(f"{SHARED_PATH} merge=union\n", "ascii")
    (repository / ".gitignore").write_text(".sdd\n", "ascii")
    plan = {"name": "traces", "stages": [{"name": "all", "steps": list(map(_build_step, workload.tasks))}]}
    (repository / "plan.yaml").write_text(json.dumps(plan), "utf-8")
    # Its default gates run linters that the project does not have.
    settings = {"goal": "Replay the traces.", "max_agents": workload.slots, "quality_gates": {"enabled": False}}
    (repository / "bernstein.yaml").write_text(json.dumps(settings), "utf-8")
    for git_command in (
        "init -b main",
        "config user.name bench",
        "config user.email bench@localhost",
        "add .",
        "commit -m Start",
        "switch -c work",  # It refuses to merge into the default branch.
    ):
        harness.run_command(["git", *git_command.split()], repository)
    # By default it opens a pull request, which needs a remote.
    (repository / ".sdd/runtime").mkdir(parents=True)
    (repository / ".sdd/runtime/run_config.json").write_text('{"merge_strategy": "direct"}', "ascii")
    return repository


def _build_step(task: TraceTask) -> dict[str, object]:
    return {
        "title": task.name,
        "model": f"scripted-{task.name}",  # One agent would run two tasks of the same model in turn.
        "completion_signals": [{"type": "test_passes", "command": SUITE_COMMAND}],
    }


def _create_agent_directory(harness: Harness, workload: Workload) -> Path:
    """Return a directory for PATH and PYTHONPATH, with the agent and each task's script and output files."""
    directory = harness.create_directory()
    for name in _REQUIRED_PROGRAMS:
        (directory / name).symlink_to(shutil.which(name) or name)
    for name in ("generic-cli", "generic"):  # It runs the first, and its preflight looks for the second.
        (directory / name).write_text(_AGENT_SCRIPT.format(directory=shlex.quote(str(directory))), "utf-8")
        (directory / name).chmod(0o755)
    (directory / "sitecustomize.py").write_text(_SITE_CUSTOMIZATION.format(time_scale=workload.time_scale), "ascii")
    for task in workload.tasks:
        output_directory = directory / "src" / task.name
        output_directory.mkdir(parents=True)
        for call_index in range(len(task.call_seconds)):
            for path, content in task.generate_output_files(call_index).items():
                (directory / path).write_text(content, "ascii")
        script_lines = [
            f"sleep {sum(task.call_seconds):.3f}",
            f"mkdir -p src && cp -r {shlex.quote(str(output_directory))} src",
            task.finish_command,
            task.check_command,
        ]
        (directory / f"{task.name}.sh").write_text("\n".join(script_lines), "utf-8")
    return directory
