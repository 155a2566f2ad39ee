import pytest

from swarm_ray.models import ModelRequest
from swarm_ray.models.text_mode import append_format_reminder
from swarm_ray.schema.chat import Prompt, Reply, ToolCall, ToolSpec


def make_request(tool_name, last_message, text_mode):
    return ModelRequest("", [last_message], [ToolSpec(tool_name, "", {})], {}, text_mode=text_mode)


def test_text_mode_executor_that_wrote_no_file_is_reminded():
    prompt = append_format_reminder("The check failed.", make_request("write_file", Reply("Done."), True))

    assert prompt.startswith("The check failed.\nYour reply wrote no file.")


@pytest.mark.parametrize(
    ("tool_name", "last_message", "text_mode"),
    [
        ("read_file", Reply("Use a queue."), True),
        ("write_file", Reply("Done."), False),
        ("write_file", Reply("", (ToolCall("1", "write_file", {}),)), True),
        ("write_file", Prompt("Go."), True),
    ],
    ids=["advisor", "native-tools", "wrote-file", "no-reply"],
)
def test_other_conversations_get_no_reminder(tool_name, last_message, text_mode):
    assert append_format_reminder("Go on.", make_request(tool_name, last_message, text_mode)) == "Go on."
