"""The coding agents that the token and kill benchmarks compare, and the commands that run tasks with them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scripts.bench.harness import CLI_PATH, Harness, Runner
from scripts.bench.runners.trial import MODEL_NAME
from scripts.bench.table import SWARM_RAY_NAME
from scripts.bench.trace_model import build_task

# The results are counts, so each agent runs one trial.
SWARM_RAY = Runner(SWARM_RAY_NAME, "", repeat_fraction=0)
LANGGRAPH = Runner("LangGraph", "langgraph_coding_agent", "langgraph", repeat_fraction=0)
MINI_SWE_AGENT = Runner("mini-swe-agent", "mini_swe_agent", "mini-swe-agent", repeat_fraction=0)


def build_agent_command(
    harness: Harness, runner: Runner, url: str, task_names: Sequence[str], **peer_options: Any
) -> list[str | Path]:
    """Return the command with which `runner` runs a task for each of `task_names`, using the model server at `url`."""
    tasks = list(map(build_task, task_names))
    if runner.peer:
        return harness.build_runner_command(runner, {"url": url, "tasks": tasks, **peer_options})
    plan_path = harness.create_directory() / "plan.json"
    plan_path.write_text(json.dumps({"model": MODEL_NAME, "base_url": url, "tasks": tasks}), "utf-8")
    return [CLI_PATH, "run", plan_path, "--yes"]
