"""The benchmark of agent turns, with the tool output and reply sizes of real conversations."""

import random
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, takewhile
from pathlib import Path

from scripts.bench.graphs import Node
from scripts.bench.harness import LANGGRAPH_AGENT, SWARM_RAY_RUNNER, Harness, Runner
from scripts.bench.table import MeasurementError, Metrics, ResultRow, make_speedup_target
from scripts.bench.trace_model import CHARACTERS_PER_TOKEN, REPLY_TEXT_TOKENS, Trace, load_traces
from swarm_ray.workspace.file_pages import MAX_PAGE_CHARACTERS
from tests.scripted import RecordedRequest, ScriptedModel, ScriptedReply, ScriptedToolCall, make_tool_call

SOURCE_DIRECTORY = Path(sysconfig.get_path("stdlib"), "asyncio")
SEED = 1
WRITTEN_FILE_COUNT = 4
_MAX_REPLY_TOKENS = 8_000  # Within the default output limit, so that no reply is truncated.
_PROMPT_PATTERN = re.compile(r"Replay (\S+)\.")


class ReplyScript:
    """Serves precomputed replies with the sizes of `traces`, whose tool calls read the files in `SOURCE_DIRECTORY`.

    With `writes_files`, the part of a reply after `REPLY_TEXT_TOKENS` is the content of a `write_file` call.
    """

    def __init__(self, traces: Sequence[Trace], *, writes_files: bool) -> None:
        self.call_count = 0
        self._random = random.Random(SEED)
        self._writes_files = writes_files
        self._lines_by_path = {
            f"{SOURCE_DIRECTORY.name}/{file.name}": file.read_text("utf-8").splitlines(keepends=True)
            for file in sorted(SOURCE_DIRECTORY.glob("*.py"))
        }
        self._source_text = "".join(map("".join, self._lines_by_path.values()))
        self._replies_by_trace = {trace.name: list(self._generate_replies(trace)) for trace in traces}

    def __call__(self, request: RecordedRequest) -> ScriptedReply:
        messages = request.body["messages"]
        prompt = next(message["content"] for message in messages if message["role"] == "user")
        request.prompt_tokens = int(request.headers["Content-Length"]) // CHARACTERS_PER_TOKEN
        request.body = {"stream": request.body.get("stream")}  # The server retains every request.
        if not (match := _PROMPT_PATTERN.search(prompt)):
            return ScriptedReply("Done.")
        self.call_count += 1
        return self._replies_by_trace[match[1]][request.turn]

    def _generate_replies(self, trace: Trace) -> Iterator[ScriptedReply]:
        for call_index, (output_tokens, reply_tokens) in enumerate(trace.calls):
            reply_tokens = min(max(1, reply_tokens), _MAX_REPLY_TOKENS)
            text_tokens = min(reply_tokens, REPLY_TEXT_TOKENS) if self._writes_files else reply_tokens
            calls = list(self._generate_reads(output_tokens * CHARACTERS_PER_TOKEN))
            if reply_tokens > text_tokens:
                path = f"{trace.name}/module_{call_index % WRITTEN_FILE_COUNT}.py"
                content = self._sample_text(reply_tokens - text_tokens)
                calls.append(make_tool_call("write_file", path=path, content=content))
            yield ScriptedReply(self._sample_text(text_tokens), calls, output_tokens=reply_tokens)
        yield ScriptedReply("Done.")

    def _generate_reads(self, character_count: int) -> Iterator[ScriptedToolCall]:
        """Yield at least one `read_file` call. Their line ranges add up to `character_count`, to within a line."""
        while True:
            size = min(character_count, MAX_PAGE_CHARACTERS // 2)
            path, lines = self._random.choice(list(self._lines_by_path.items()))
            start_index = self._random.randrange(len(lines))
            sizes = list(accumulate(map(len, lines[start_index:])))
            if sizes[-1] < size:
                continue
            line_count = max(1, sum(1 for _ in takewhile(size.__ge__, sizes)))
            yield make_tool_call("read_file", path=path, start_line=start_index + 1, end_line=start_index + line_count)
            character_count -= size
            if not character_count:
                return

    def _sample_text(self, token_count: int) -> str:
        length = token_count * CHARACTERS_PER_TOKEN
        start = self._random.randrange(len(self._source_text) - length)
        return self._source_text[start : start + length]


def sample_traces(path: Path, count: int) -> list[Trace]:
    traces = load_traces(path)
    return random.Random(SEED).sample(traces, min(count, len(traces)))


def copy_source_files(workspace: Path) -> None:
    (workspace / SOURCE_DIRECTORY.name).mkdir()
    for file in SOURCE_DIRECTORY.glob("*.py"):
        file.copy_into(workspace / SOURCE_DIRECTORY.name)


def measure_agent_turns(harness: Harness) -> Iterator[ResultRow]:
    """A seeded sample of 32 traces runs at once, with an instant model. A call's tool output is a range of lines from
    the source of `asyncio`, and its reply is text from there, in the sizes of the trace (a reply has at most 8,000
    tokens). With file writes, what a reply has beyond 200 tokens goes to one of the task's four files, which we also
    checkpoint, merge and deliver. We send our system prompt and all of an executor's tools, stub old tool output, and
    record each call in the ledger. The peer has two tools and no prompt, and runs in one process."""
    traces = sample_traces(harness.get_agent_traces_path(), harness.select_size(32, 2))
    graph = [Node(trace.name, prompt=f"Replay {trace.name}.") for trace in traces]
    expected_count = sum(len(trace.calls) + 1 for trace in traces)

    def run_trial(runner: Runner, *, writes_files: bool) -> Metrics:
        script = ReplyScript(traces, writes_files=writes_files)
        workspace = harness.create_directory()
        copy_source_files(workspace)
        with (
            ScriptedModel(script) as server,
            harness.start_runner(runner, graph, workspace=workspace, url=server.url, slots=len(graph)) as process,
        ):
            seconds = process.run_trial()
        if script.call_count != expected_count:
            raise MeasurementError(f"it made {script.call_count} calls instead of {expected_count}")
        return {"rate": expected_count / seconds}

    runners = [SWARM_RAY_RUNNER, replace(LANGGRAPH_AGENT, repeat_fraction=1 / 3)]
    for title, writes_files in (("Turns a second", False), ("With file writes", True)):
        trials = harness.compare_runners(runners, partial(run_trial, writes_files=writes_files))
        yield trials.build_row(title, "rate", make_speedup_target(2), higher_is_better=True)
