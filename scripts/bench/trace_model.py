"""A script for the scripted model server that replays conversation traces, and bills them with a prompt cache."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

from tests.scripted import RecordedRequest, ScriptedReply, ScriptedToolCall, make_tool_call

CHARACTERS_PER_TOKEN = 4
MESSAGE_OVERHEAD_TOKENS = 4
# Multiples of the price of an input token.
CACHE_READ_PRICE = 0.1
CACHE_WRITE_PRICE = 1.25
OUTPUT_PRICE = 5
# The part of a reply that is text. The rest is the content of a file.
REPLY_TEXT_TOKENS = 200
_LINE_CHARACTERS = 200
# mini-swe-agent has the lowest limit: it truncates a tool output of 10,000 characters or more.
_LINES_PER_PAGE = 49
_TASK_NAME_PATTERN = re.compile(r"\btask=(\S+)")
_SHELL_TOOL_NAME = "bash"
_SUBMIT_COMMAND = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


@dataclass(frozen=True)
class Trace:
    """The sizes of one conversation. Each of `calls` is (tool output tokens, reply tokens).

    If `is_paged`, a long tool output is read as several files, so that no agent truncates it.
    """

    name: str
    calls: Sequence[tuple[int, int]]
    is_paged: bool = True

    def generate_input_files(self, call_index: int) -> dict[str, str]:
        """Return the files, by path, whose contents add up to the tool output of call `call_index`."""
        lines = generate_text(self.calls[call_index][0]).splitlines(keepends=True)
        pages = batched(lines, _LINES_PER_PAGE if self.is_paged else len(lines), strict=False)
        return {f"inputs/{self.name}/{call_index}-{index}": "".join(page) for index, page in enumerate(pages)}


@dataclass
class Bill:
    """The accumulated `tokens` of model calls, and their `cost` in units of one input token."""

    tokens: int = 0
    cost: float = 0

    def add_call(self, prompt_tokens: int, cached_tokens: int, output_tokens: int) -> None:
        self.tokens += prompt_tokens + output_tokens
        self.cost += (
            CACHE_READ_PRICE * cached_tokens
            + CACHE_WRITE_PRICE * (prompt_tokens - cached_tokens)
            + OUTPUT_PRICE * output_tokens
        )


class PromptCache:
    """A prefix cache with two breakpoints in each request: after the system prompt, and after the last message.

    Providers that charge for cache writes store prefixes only at breakpoints, so a request that changes an earlier
    message reads only the system prompt from the cache.
    """

    def __init__(self) -> None:
        self._prefix_hashes: set[int] = set()

    def store_prompt(self, body: Mapping[str, Any]) -> tuple[int, int]:
        """Store the Chat Completions request `body`. Return its prompt tokens, and how many of them were cached."""
        messages = [{"role": "system", "content": json.dumps(body.get("tools", []))}, *body["messages"]]
        prompt_tokens = cached_tokens = prefix_hash = system_prompt_hash = 0
        for message in messages:
            prompt_tokens += count_message_tokens(message)
            prefix_hash = hash((prefix_hash, repr(message)))
            if prefix_hash in self._prefix_hashes:
                cached_tokens = prompt_tokens
            if message["role"] == "system":
                system_prompt_hash = prefix_hash
        self._prefix_hashes |= {system_prompt_hash, prefix_hash}
        return prompt_tokens, cached_tokens


@dataclass
class TraceReplay:
    """The state of one conversation. `received_output_tokens` is the size of the tool results when first sent."""

    trace: Trace
    call_index: int = 0
    is_complete: bool = False
    received_output_tokens: int = 0
    bill: Bill = field(default_factory=Bill)
    cache: PromptCache = field(default_factory=PromptCache)


class TraceScript:
    """Replies to each conversation with the calls of its trace, using the tools that the request declares."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self.replays = {trace.name: TraceReplay(trace) for trace in traces}

    def __call__(self, request: RecordedRequest) -> ScriptedReply:
        replay = self.replays[get_task_name(request)]
        reply = _advance_replay(replay, request)
        request.prompt_tokens, reply.cached_tokens = replay.cache.store_prompt(request.body)
        replay.bill.add_call(request.prompt_tokens, reply.cached_tokens, reply.output_tokens)
        return reply


def _advance_replay(replay: TraceReplay, request: RecordedRequest) -> ScriptedReply:
    """Return the next reply of `replay`."""
    trace = replay.trace
    call_index = replay.call_index
    is_shell_only = request.tools == [_SHELL_TOOL_NAME]
    if call_index:
        replay.received_output_tokens += len(request.last) // CHARACTERS_PER_TOKEN
    if call_index == len(trace.calls):
        replay.is_complete = True
        calls = [make_tool_call(_SHELL_TOOL_NAME, command=_SUBMIT_COMMAND)] if is_shell_only else []
        return ScriptedReply("Done.", calls, output_tokens=2)
    reply_tokens = max(1, trace.calls[call_index][1])
    if reply_tokens > (request.max_output or reply_tokens):
        return ScriptedReply("Next,", finish_reason="length", output_tokens=request.max_output)
    replay.call_index += 1
    text_tokens = min(reply_tokens, REPLY_TEXT_TOKENS)
    calls = [make_tool_call("read_file", path=path) for path in trace.generate_input_files(call_index)]
    if reply_tokens > text_tokens:
        content = generate_text(reply_tokens - text_tokens)
        calls.append(make_tool_call("write_file", path=f"{trace.name}-{call_index}.txt", content=content))
    if is_shell_only:
        calls = list(map(_convert_to_shell_call, calls))
    return ScriptedReply(generate_text(text_tokens), calls, output_tokens=reply_tokens)


def _convert_to_shell_call(call: ScriptedToolCall) -> ScriptedToolCall:
    template = "cat {path}" if call.name == "read_file" else "cat <<'EOF' > {path}\n{content}EOF"
    return make_tool_call(_SHELL_TOOL_NAME, command=template.format_map(call.arguments))


def get_task_name(request: RecordedRequest) -> str:
    """Return the name in the `task=NAME` directive of the prompt of `request`."""
    assert request.role in (None, "executor"), f"{request!r} is not part of a task's conversation"
    prompt = next(message["content"] for message in request.body["messages"] if message["role"] == "user")
    return _TASK_NAME_PATTERN.findall(prompt)[0]


def load_traces(path: Path) -> list[Trace]:
    """Read a JSON Lines file of `{"calls": [[tool output tokens, reply tokens, ...], ...]}`."""
    records = map(json.loads, path.read_text("utf-8").splitlines())
    return [
        Trace(f"trace-{line_number}", [(call[0], call[1]) for call in record["calls"]])
        for line_number, record in enumerate(records, 1)
    ]


def write_input_files(traces: Sequence[Trace], workspace: Path) -> None:
    for trace in traces:
        for call_index in range(len(trace.calls)):
            for path, content in trace.generate_input_files(call_index).items():
                (workspace / path).parent.mkdir(parents=True, exist_ok=True)
                (workspace / path).write_text(content, "ascii")


def build_task(name: str) -> dict[str, Any]:
    """Return a task whose prompt identifies it to `get_task_name`, and which may write `NAME-*.txt`."""
    return {"name": name, "description": f"task={name}", "writable_files": [f"{name}-*.txt"]}


def generate_text(token_count: int) -> str:
    """Return filler text of `token_count` tokens, or of one token if that is zero."""
    line = "abc " * (_LINE_CHARACTERS // CHARACTERS_PER_TOKEN - 1) + "abc\n"
    line_count, remainder = divmod(max(1, token_count) * CHARACTERS_PER_TOKEN, len(line))
    return line * line_count + line[len(line) - remainder :]


def count_message_tokens(message: Mapping[str, Any]) -> int:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    character_count = len(str(message.get("content") or ""))
    character_count += sum(len(function["name"]) + len(function["arguments"]) for function in functions)
    return MESSAGE_OVERHEAD_TOKENS + character_count // CHARACTERS_PER_TOKEN
