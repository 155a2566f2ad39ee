"""Tests of long conversations of realistic size, with default settings."""

# ruff: noqa: F811

from itertools import accumulate, pairwise

import pytest

from scripts.bench.trace_model import Bill, Trace, TraceScript, build_task, write_input_files
from tests.helpers import make_model_task, make_write_call
from tests.in_process import start_run  # noqa: F401
from tests.scripted import ErrorResponse, ScriptedReply, make_tool_call


async def test_trimming_halves_tokens_and_reduces_cost_of_long_trace(start_run, start_model_server, workspace):
    traces = [Trace("long", [(6000 if index < 8 else 300, 100) for index in range(45)])]
    write_input_files(traces, workspace)
    script = TraceScript(traces)
    untrimmed_bill = Bill()
    history_sizes = [0, *accumulate(map(sum, traces[0].calls))]
    for cached_tokens, prompt_tokens in pairwise(history_sizes):
        untrimmed_bill.add_call(prompt_tokens, cached_tokens, 100)

    state = await (await start_run([build_task("long")], start_model_server(script))).wait_for_end()

    replay = script.replays["long"]
    assert state.status == "succeeded"
    assert replay.bill.tokens == state.ledger.total.tokens
    assert replay.bill.tokens <= untrimmed_bill.tokens / 2
    assert replay.bill.cost < untrimmed_bill.cost


@pytest.mark.parametrize(
    ("reasoning_tokens", "budget_tokens", "expected_limits"),
    [(12_000, None, [16_384]), (40_000, None, [16_384, 32_768, 65_536]), (12_000, 100_000, [8_192, 16_384])],
)
async def test_output_limit_increases_until_reasoning_fits(
    start_run,
    start_model_server,
    reasoning_tokens,
    budget_tokens,
    expected_limits,
):
    def respond_to_request(request):
        if request.max_output < reasoning_tokens:
            return ScriptedReply(reasoning="Hm.", finish_reason="length", output_tokens=request.max_output)
        return ScriptedReply("Done.", output_tokens=reasoning_tokens)

    server = start_model_server(respond_to_request)
    run = await start_run([{"name": "a", "description": "Think."}], server, budget_tokens=budget_tokens)
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert [request.max_output for request in server.requests] == expected_limits


async def test_reasoning_does_not_overflow_context_window(start_run, start_model_server):
    def respond_to_request(request):
        if request.prompt_tokens + request.max_output > 32_768:
            return ErrorResponse(400, {"error": {"code": "context_length_exceeded"}})
        call_count = len(server.requests)
        calls = [make_tool_call("read_file", path=f"missing-{call_count}")]
        if call_count >= 26:
            calls = [make_write_call("a.txt")] if call_count == 26 else []
        return ScriptedReply("Next.", calls, reasoning="hmm " * 2000)

    server = start_model_server(respond_to_request)
    run = await start_run([make_model_task("a")], server, models={"scripted": {"context_tokens": 32_768}})
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert len(server.requests) == 27
    assert 16_000 < max(request.prompt_tokens for request in server.requests) <= 32_768 - 8_192


async def test_unfinished_reply_is_charged_as_billed_and_uses_no_attempt(start_run, start_model_server):
    replies = iter([ScriptedReply(reasoning="Hm.", output_tokens=700), "Done."])
    server = start_model_server(lambda request: next(replies))

    run = await start_run([{"name": "a", "description": "Think.", "max_attempts": 1}], server)
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert len(server.requests) == 2
    assert state.ledger.total.tokens == server.billed_tokens
