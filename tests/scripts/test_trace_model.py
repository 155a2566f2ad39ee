"""Tests of the prompt cache and the replies of the trace replay."""

import subprocess

from scripts.bench.trace_model import PromptCache, Trace, TraceScript, generate_text, write_input_files
from tests.scripted import RecordedRequest


def make_body(*texts):
    messages = [{"role": "user", "content": text} for text in texts]
    return {"tools": [{"name": "bash"}], "messages": [{"role": "system", "content": "rules"}, *messages]}


def test_appended_request_reads_previous_request_from_cache():
    cache = PromptCache()

    first_prompt_tokens, first_cached_tokens = cache.store_prompt(make_body("task"))
    _, second_cached_tokens = cache.store_prompt(make_body("task", "more"))

    assert first_cached_tokens == 0
    assert second_cached_tokens == first_prompt_tokens


def test_changed_message_invalidates_cache_back_to_previous_breakpoint():
    system_prompt_tokens, _ = PromptCache().store_prompt(make_body())
    cache = PromptCache()
    cache.store_prompt(make_body("task", "output", "more"))

    _, cached_tokens = cache.store_prompt(make_body("task", "output", "stub"))

    assert cached_tokens == system_prompt_tokens


def test_shell_agent_reads_whole_output_in_pages_and_writes_rest_of_reply(tmp_path):
    traces = [Trace("a", [(6000, 500)])]
    write_input_files(traces, tmp_path)

    reply = TraceScript(traces)(RecordedRequest("/", {}, make_body("task=a")))
    outputs = [
        subprocess.check_output(call.arguments["command"], shell=True, cwd=tmp_path, text=True) for call in reply.calls
    ]

    assert "".join(outputs) == generate_text(6000)
    assert max(map(len, outputs)) < 10_000
    assert (tmp_path / "a-0.txt").read_text() == generate_text(300)
