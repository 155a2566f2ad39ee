"""Emulates tool calls for models without them, using fenced file blocks or a JSON object that names a tool."""

import json
import re
from collections.abc import Iterator, Sequence
from secrets import token_hex
from typing import Any

import msgspec
from msgspec.structs import replace

from swarm_ray.models.code_blocks import CodeBlock, extract_file_blocks, format_file_block
from swarm_ray.models.request import OUTPUT_TRUNCATED_MESSAGE, ModelRequest
from swarm_ray.schema.chat import Message, Prompt, Reply, ToolCall, ToolResult
from swarm_ray.utils.path_patterns import is_glob

_WRITE_TOOL_NAME = "write_file"
_TEXT_CALL_ID_PREFIX = "text_"
# SmolLM3 is trained to write `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, whatever format is requested.
_TOOL_CALL_TAG = re.compile(r"<tool_call>\s*(?=\{)")
# Any dialect of a tagged call, including the XML of Qwen and GLM. A tag after a backtick is a quotation.
_ANY_TAGGED_CALL = re.compile(r"(?<!`)<tool_call>\s*(?:\{|<function=(\w+)|(\w+)\s*(?:<arg_key>|</tool_call>))")
# Only an object that starts with one of these keys is parsed, or part of an invalid object could pass for a call.
_JSON_CALL_START = re.compile(r'\{\s*"(tool|name|arguments|answer)"\s*:')
_JSON_ERRORS = (ValueError, RecursionError)
_FILE_INSTRUCTIONS = """\
You have no tools. To write a file, put its path alone on a line, then its whole content in a fenced code block. \
Always give the whole file. Write no other code blocks."""
_FILE_FORMAT_REMINDER = (
    "Your reply wrote no file. Put a file's path alone on a line, then its whole content in a fenced code block (```)."
)
_JSON_INSTRUCTIONS = """\
Reply with one JSON object and nothing else. To use a tool: {"tool": NAME, "arguments": {...}}. \
When there is nothing left to do: {"answer": TEXT}. The tools, each with the JSON Schema of its arguments:"""
_MISSING_PATH = "Nothing was written. Put each file's path alone on the line before its code block."
_INVALID_JSON = "That is not valid JSON, so nothing was done. Send one JSON object."
_INVALID_CALL = 'That is not a tool call, so nothing was done. Send {"name": NAME, "arguments": {...}}.'
_CALL_IN_TEXT = "This call was written as text, so nothing was done. Send it as a tool call."
_MISSING_CLOSING_FENCE = "The code block has no closing fence, so nothing was written. Send the whole file again."


def build_system_prompt(request: ModelRequest) -> str:
    if not request.tools:
        return request.system_prompt
    if _has_write_tool(request):
        return f"{request.system_prompt}\n\n{_FILE_INSTRUCTIONS}"
    tools = [
        f"- {tool.name}: {tool.description} {json.dumps(tool.parameters, ensure_ascii=False)}" for tool in request.tools
    ]
    return "\n".join([request.system_prompt, "", _JSON_INSTRUCTIONS, *tools])


def append_format_reminder(prompt: str, request: ModelRequest) -> str:
    """Return `prompt`, with a reminder of the file format if `request` expects files and its last reply has none."""
    last_message = request.messages[-1] if request.messages else None
    if request.text_mode and _has_write_tool(request) and isinstance(last_message, Reply) and not last_message.calls:
        return f"{prompt}\n{_FILE_FORMAT_REMINDER}"
    return prompt


def to_plain_messages(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` as plain text with alternating roles, which many chat templates require."""
    plain_messages: list[Message] = []
    for message in messages:
        if isinstance(message, Reply):
            calls = [_format_call(call) for call in message.calls if not call.id.startswith(_TEXT_CALL_ID_PREFIX)]
            plain_messages.append(Reply("\n\n".join(filter(None, [message.text, *calls]))))
            continue
        text = f"Result of {message.name}:\n{message.text}" if isinstance(message, ToolResult) else message.text
        if plain_messages and isinstance(previous := plain_messages[-1], Prompt):
            plain_messages[-1] = Prompt(f"{previous.text}\n\n{text}", previous.images + message.images)
        else:
            plain_messages.append(Prompt(text, message.images))
    return plain_messages


def build_reply_schema(request: ModelRequest) -> dict[str, Any] | None:
    """Return the JSON Schema for constrained decoding, if one applies. The first reply must call a tool."""
    if not request.tools or _has_write_tool(request):
        return None
    schemas = [_build_object_schema(tool={"const": tool.name}, arguments=tool.parameters) for tool in request.tools]
    if any(isinstance(message, ToolResult) for message in request.messages):
        schemas.append(_build_object_schema(answer={"type": "string"}))
    definitions = {name: schema for tool in request.tools for name, schema in tool.parameters.get("$defs", {}).items()}
    return {"anyOf": schemas, "$defs": definitions}


def parse_tool_calls(reply: Reply, request: ModelRequest) -> Reply:
    """Return `reply` with the tool calls parsed from its text."""
    if reply.calls or not request.tools:
        return reply
    if _has_tagged_calls(reply.text, request):
        return replace(reply, calls=tuple(_parse_tagged_calls(reply)))
    if not _has_write_tool(request):
        return _parse_json_reply(reply)
    blocks = extract_file_blocks(reply.text, _get_candidate_paths(request), reply.cut)
    if blocks and not blocks[0].path:
        return replace(
            reply, calls=(_make_call(_WRITE_TOOL_NAME, {}, OUTPUT_TRUNCATED_MESSAGE if reply.cut else _MISSING_PATH),)
        )
    return replace(reply, calls=tuple(_make_write_call(block, reply.cut) for block in blocks))


def recover_tagged_calls(reply: Reply, request: ModelRequest) -> Reply:
    """Return a native `reply` with the `<tool_call>` tags that the server left in its text converted to calls.

    A tag in a code block is a quotation. A call that is not JSON has its `fault` set, so that the model receives the
    parse error.
    """
    if reply.calls or not request.tools:
        return reply
    tags = _ANY_TAGGED_CALL.finditer(reply.text)
    tag = next((tag for tag in tags if reply.text.count("```", 0, tag.start()) % 2 == 0), None)
    if tag is None:
        return reply
    if tool_name := tag[1] or tag[2]:
        calls = [_make_call(tool_name, {}, _CALL_IN_TEXT)]
    else:
        calls = list(_parse_tagged_calls(replace(reply, text=reply.text[tag.start() :])))
        reply = replace(reply, text=reply.text[: tag.start()].rstrip())
    return replace(reply, calls=tuple(replace(call, id=f"call_{token_hex(8)}") for call in calls))


def _has_write_tool(request: ModelRequest) -> bool:
    return any(tool.name == _WRITE_TOOL_NAME for tool in request.tools)


def _get_candidate_paths(request: ModelRequest) -> list[str]:
    """Return the paths that an unnamed block may be written to.

    There are none directly after a write: such a block is a usage example and must not overwrite the file.
    """
    last_reply = next((message for message in reversed(request.messages) if isinstance(message, Reply)), Reply())
    has_written_files = any(call.name == _WRITE_TOOL_NAME for call in last_reply.calls) and not any(
        call.fault for call in last_reply.calls
    )
    if has_written_files and isinstance(request.messages[-1], ToolResult):
        return []
    return [path for path in request.expected_files if not is_glob(path) and not path.endswith(("/", "."))]


def _make_write_call(block: CodeBlock, is_truncated: bool) -> ToolCall:
    if block.is_complete:
        return _make_call(_WRITE_TOOL_NAME, {"path": block.path, "content": block.content})
    return _make_call(
        _WRITE_TOOL_NAME, {"path": block.path}, OUTPUT_TRUNCATED_MESSAGE if is_truncated else _MISSING_CLOSING_FENCE
    )


def _has_tagged_calls(text: str, request: ModelRequest) -> bool:
    """Return whether `text` has a `<tool_call>` tag that precedes every file block and JSON call.

    A later tag can be part of a file's content or of a call's arguments, and must not be executed.
    """
    if not (tag := _TOOL_CALL_TAG.search(text)):
        return False
    prefix = text[: tag.start()]
    if not _has_write_tool(request):
        return not _JSON_CALL_START.search(prefix)
    # An unnamed fence that opens directly before the tag only wraps the call.
    has_named_block = bool(extract_file_blocks(prefix, files=()))
    return not has_named_block and not any(
        block.content.strip() for block in extract_file_blocks(prefix, request.expected_files)
    )


def _parse_tagged_calls(reply: Reply) -> Iterator[ToolCall]:
    """Yield one call per `<tool_call>` tag. Invalid JSON yields a call with `fault` set, and stops the parsing."""
    offset = 0
    while tag := _TOOL_CALL_TAG.search(reply.text, offset):
        try:
            value, offset = _decode_json(reply.text, tag.end())
        except _JSON_ERRORS:
            yield _make_invalid_json_call(reply.text[tag.end() :], reply.cut)
            return
        yield _parse_call(value) or _make_call("tool", {}, _INVALID_CALL)


def _parse_json_reply(reply: Reply) -> Reply:
    start = _JSON_CALL_START.search(reply.text)
    if not start:
        return reply
    try:
        value, _ = _decode_json(reply.text, start.start())
    except _JSON_ERRORS:
        return replace(reply, calls=(_make_invalid_json_call(reply.text, reply.cut),))
    if isinstance(answer := value.get("answer"), str):
        return replace(reply, text=answer)
    call = _parse_call(value)
    return replace(reply, calls=(call,)) if call else reply


def _decode_json(text: str, offset: int) -> tuple[dict[str, Any], int]:
    """Return the JSON object at `offset` and its end offset. Raises one of `_JSON_ERRORS` if it is invalid."""
    value, end_offset = json.JSONDecoder(strict=False).raw_decode(text, offset)
    return msgspec.json.decode(json.dumps(value)), end_offset  # Rejects values that cannot be stored, such as NaN.


def _parse_call(value: dict[str, Any]) -> ToolCall | None:
    match value:
        case {"tool": str(name), "arguments": dict(arguments)} | {"name": str(name), "arguments": dict(arguments)}:
            return _make_call(name, arguments)
        case {"tool": str(name), **rest}:
            return _make_call(name, {str(key): item for key, item in rest.items()})
        case _:
            return None


def _make_invalid_json_call(text: str, is_truncated: bool) -> ToolCall:
    name_match = re.search(r'"(?:tool|name)"\s*:\s*"(\w+)"', text)
    return _make_call(
        name_match[1] if name_match else "tool", {}, OUTPUT_TRUNCATED_MESSAGE if is_truncated else _INVALID_JSON
    )


def _make_call(name: str, arguments: dict[str, Any], fault: str = "") -> ToolCall:
    return ToolCall(_TEXT_CALL_ID_PREFIX + token_hex(6), name, arguments, fault)


def _format_call(call: ToolCall) -> str:
    match call.arguments:
        case {"path": str(path), "content": str(content)} if call.name == _WRITE_TOOL_NAME:
            return format_file_block(path, content)
    return json.dumps({"tool": call.name, "arguments": call.arguments}, ensure_ascii=False)


def _build_object_schema(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
