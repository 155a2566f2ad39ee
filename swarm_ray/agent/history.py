"""Functions that query a message history and that stub or truncate its messages."""

from collections.abc import Sequence

from msgspec.structs import replace

from swarm_ray.schema.chat import Message, Reply, ToolCall, ToolResult
from swarm_ray.utils.text import truncate_middle

MAX_UNSTUBBED_CHARACTERS = 250
STUB_EXCERPT_CHARACTERS = 40
IMAGE_CHARACTERS = 7_500  # The length of text that takes about as much context as one image.
# The result of these tools cannot be reproduced by calling them again.
_UNSTUBBED_TOOL_NAMES = frozenset({"ask_user"})
_COMMAND_TOOL_NAMES = frozenset({"run_command", "read_output"})


def get_pending_tool_calls(messages: Sequence[Message]) -> list[ToolCall]:
    """Return the tool calls of the last reply that have no result yet."""
    for result_count, message in enumerate(reversed(messages)):
        if not isinstance(message, ToolResult):
            return list(message.calls[result_count:]) if isinstance(message, Reply) else []
    return []


def is_awaiting_final_reply(messages: Sequence[Message]) -> bool:
    """Return whether `messages` continues past the initial prompt and does not end in a reply without tool calls."""
    return len(messages) > 1 and not (isinstance(messages[-1], Reply) and not messages[-1].calls)


def count_total_characters(messages: Sequence[Message]) -> int:
    """Return the total length of the texts, reasoning and tool call arguments in `messages`."""
    total = 0
    for message in messages:
        total += len(message.text)
        if isinstance(message, Reply):
            total += len(message.native)
            total += sum(len(str(value)) for call in message.calls for value in call.arguments.values())
        else:
            total += IMAGE_CHARACTERS * len(message.images)
    return total


def stub_large_content(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` without reasoning, tools' images, long tool output and long string arguments.

    Prompts are not modified. A long argument is removed, and the call's result notes the removal. The model would
    imitate a placeholder in its position, and write the placeholder to a file.
    """
    stubbed_messages: list[Message] = []
    notes_by_call_id: dict[str, str] = {}
    for message in messages:
        if isinstance(message, Reply):
            calls = tuple(_remove_long_arguments(call, notes_by_call_id) for call in message.calls)
            message = replace(message, calls=calls, native="")
        elif isinstance(message, ToolResult):
            text = _stub_output(message) + notes_by_call_id.pop(message.call_id, "")
            message = replace(message, text=text, images=())
        stubbed_messages.append(message)
    return stubbed_messages


def _remove_long_arguments(call: ToolCall, notes_by_call_id: dict[str, str]) -> ToolCall:
    """Return `call` without its long string arguments, and add a note on them to `notes_by_call_id`."""
    names = [
        name
        for name, value in call.arguments.items()
        if isinstance(value, str) and len(value) > MAX_UNSTUBBED_CHARACTERS
    ]
    if not names or call.name in _UNSTUBBED_TOOL_NAMES:
        return call
    notes_by_call_id[call.id] = (
        f"\n[This old call also had {', '.join(names)}, hidden here to save context. Read a file to see its content.]"
    )
    return replace(call, arguments={name: value for name, value in call.arguments.items() if name not in names})


def _stub_output(result: ToolResult) -> str:
    if result.images:
        return f"[Old image hidden; call {result.name} again if needed.]"
    if len(result.text) <= MAX_UNSTUBBED_CHARACTERS or result.name in _UNSTUBBED_TOOL_NAMES:
        return result.text
    if result.name in _COMMAND_TOOL_NAMES:  # A command's summary, or the id of its full output, is its last line.
        lines = result.text.strip().splitlines()
        status = lines[0][:STUB_EXCERPT_CHARACTERS]
        return f"{status}\n[Old output hidden. It ended: {lines[-1][-2 * STUB_EXCERPT_CHARACTERS :]}]"
    excerpt = result.text[:STUB_EXCERPT_CHARACTERS].partition("\n")[0]
    return f"[Old output hidden; call {result.name} again if needed. It began: {excerpt}]"


def truncate_message(message: Message, limit: int) -> Message:
    """Return `message` with its text and each string argument truncated to `limit` characters."""
    message = replace(message, text=truncate_middle(message.text, limit))
    if isinstance(message, Reply):
        return replace(message, calls=tuple(_truncate_arguments(call, limit) for call in message.calls))
    return message


def _truncate_arguments(call: ToolCall, limit: int) -> ToolCall:
    arguments = {
        name: truncate_middle(value, limit) if isinstance(value, str) else value
        for name, value in call.arguments.items()
    }
    return replace(call, arguments=arguments)
