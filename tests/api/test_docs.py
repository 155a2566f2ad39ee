import re
import subprocess
import sys
from pathlib import Path

import yaml

from swarm_ray import events
from tests.scripted import make_tool_call

PYTHON_DOC = (Path(__file__).parents[2] / "docs" / "api.md").read_text("utf-8")


def extract_examples(language):
    return re.findall(rf"```{language}\n(.*?)```", PYTHON_DOC, re.DOTALL)


def test_python_examples_run(start_model_server, workspace, environ):
    def respond_to_request(request):
        replies = [
            make_tool_call("price_of", item="tea"),
            make_tool_call("write_file", path="tea.txt", content=f"{request.last}\n"),
            "Done.",
        ]
        return replies[request.turn]

    env = environ | {"SWARM_MODEL": "scripted", "SWARM_BASE_URL": start_model_server(respond_to_request).url}
    command = [sys.executable, "-W", "error", "-c", "\n".join(extract_examples("python"))]
    process = subprocess.run(command, cwd=workspace, env=env, capture_output=True, text=True, check=False)

    assert process.returncode == 0
    assert process.stderr == ""
    assert (workspace / "tea.txt").read_text() == "3\n"


def test_settings_example_loads(make_swarm):
    [example] = extract_examples("yaml")

    assert (
        make_swarm(**yaml.safe_load(example)).settings().get_role("executor").mcp_servers["tickets"].command[0]
        == "python"
    )


def test_documented_event_classes_exist():
    names = re.findall(r"`(\w+)`", PYTHON_DOC.partition("| About | Events |")[2].partition("\n\n")[0])

    assert names
    assert all(issubclass(getattr(events, name), events.Event) for name in names)
