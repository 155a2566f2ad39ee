"""Run the spec's `tasks` in the working directory with mini-swe-agent and the default configuration of `mini`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models import get_model
from minisweagent.utils.serialize import recursive_merge

from scripts.bench.runners.trial import MODEL_NAME

THREAD_COUNT = 3
spec = json.loads(Path(sys.argv[1]).read_text("utf-8"))
# LiteLLM's registry has no price or context window for the scripted model.
model_config = {
    "model_kwargs": {"api_base": spec["url"], "api_key": "none"},
    "cost_tracking": "ignore_errors",
    "context_window": 1_000_000,
}
config = recursive_merge(get_config_from_spec("mini.yaml"), {"model": model_config})


def run_conversation(task: dict[str, Any]) -> None:
    model = get_model(f"openai/{MODEL_NAME}", config["model"])
    DefaultAgent(model, LocalEnvironment(**config["environment"]), **config["agent"]).run(task["description"])


with ThreadPoolExecutor(THREAD_COUNT) as executor:
    list(executor.map(run_conversation, spec["tasks"]))
