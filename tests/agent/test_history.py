"""Tests of `ContextView`, the trimmed view of a transcript."""

from itertools import pairwise

import msgspec
import pytest

from swarm_ray.agent.context_view import INTACT_TURN_COUNT, ContextView
from swarm_ray.agent.history import count_total_characters, get_pending_tool_calls, stub_large_content
from swarm_ray.models.estimate import DEFAULT_CACHE_MISS_PENALTY
from swarm_ray.schema.chat import Message, Prompt, Reply, ToolCall, ToolResult


def make_turn(call_id, result_length):
    return [
        Reply(calls=(ToolCall(str(call_id), "read_file", {"path": "a"}),)),
        ToolResult(str(call_id), "read_file", "x" * result_length),
    ]


def make_transcript(result_lengths):
    turns = [make_turn(call_id, length) for call_id, length in enumerate(result_lengths)]
    return [Prompt("task"), *(message for turn in turns for message in turn)]


def list_requests(turn_count, cache_miss_penalty, *, resumes=False):
    """Return the messages of each request. With `resumes`, each is built from a newly decoded transcript."""
    transcript = [Prompt("task")]
    view = ContextView(transcript, 0)
    requests = []
    for call_id in range(turn_count):
        if resumes:
            transcript = msgspec.json.decode(msgspec.json.encode(transcript), type=list[Message])
            view = ContextView(transcript, 0)
        view.trim_history_if_cheaper(cache_miss_penalty)
        if call_id == 45:
            view.compact_history(0.05)
        requests.append(view.get_messages())
        reply, result = make_turn(call_id, 4000)
        transcript += [view.record_trim(reply), result]
    return requests


def count_cache_misses(requests):
    return sum(1 for old, new in pairwise(requests) if new[: len(old)] != old)


def test_old_output_is_stubbed_in_batches_and_recent_turns_stay_intact():
    requests = list_requests(40, DEFAULT_CACHE_MISS_PENALTY)

    assert 1 <= count_cache_misses(requests) <= 6
    assert count_total_characters(requests[-1]) < 40 * 4000 / 2
    for request in requests:
        results = [message for message in request if isinstance(message, ToolResult)]
        assert all(len(result.text) == 4000 for result in results[-INTACT_TURN_COUNT:])


def test_batches_are_smaller_for_model_without_cache():
    assert count_cache_misses(list_requests(40, 0)) > count_cache_misses(list_requests(40, DEFAULT_CACHE_MISS_PENALTY))


@pytest.mark.parametrize(("recent_length", "expected"), [(100, True), (2_000, True), (3_000, False)])
def test_output_is_stubbed_only_if_saving_exceeds_cost_of_rewriting_cache(recent_length, expected):
    view = ContextView(make_transcript([20_000, *[recent_length] * INTACT_TURN_COUNT]), 0)

    assert view.trim_history_if_cheaper(DEFAULT_CACHE_MISS_PENALTY) is expected


def test_resumed_conversation_sends_same_requests():
    expected = list_requests(70, DEFAULT_CACHE_MISS_PENALTY)

    assert list_requests(70, DEFAULT_CACHE_MISS_PENALTY, resumes=True) == expected


def test_stub_removes_long_argument_and_reasoning_and_keeps_user_answer():
    calls = (ToolCall("1", "write_file", {"path": "a", "content": "x" * 900}), ToolCall("2", "ask_user", {}))
    answer = ToolResult("2", "ask_user", "y" * 900)

    reply, write_result, stubbed_answer = stub_large_content(
        [Reply(calls=calls, native="reasoning"), ToolResult("1", "write_file", "Wrote a."), answer]
    )

    assert reply.calls[0].arguments == {"path": "a"}
    assert reply.native == ""
    assert write_result.text.startswith("Wrote a.\n[This old call also had content")
    assert stubbed_answer == answer


def test_compaction_stubs_old_tool_results_and_keeps_prompts_and_last_turn():
    transcript = [
        Prompt("task " * 120),
        *make_turn(1, 9000),
        Prompt("amounts are in cents " * 20),
        *make_turn(2, 9000),
        *make_turn(3, 3000),
    ]
    view = ContextView(transcript, 0)

    assert view.compact_history(0.3)

    message_pairs = enumerate(zip(view.get_messages(), transcript, strict=True))
    assert [index for index, (new, old) in message_pairs if new != old] == [2, 5]


def test_repeated_compaction_terminates_and_keeps_each_call_with_its_result():
    previous_conversation = [Prompt("an earlier task"), *make_turn("earlier", 500)]
    view = ContextView([*previous_conversation, *make_transcript([4000] * 40)], len(previous_conversation))

    while view.compact_history(0.5):
        messages = view.get_messages()
        call_ids = [call.id for message in messages if isinstance(message, Reply) for call in message.calls]
        assert call_ids == [message.call_id for message in messages if isinstance(message, ToolResult)]
        assert Prompt("task") in messages
        assert call_ids[-1] == "39"
        assert get_pending_tool_calls(messages) == []

    assert count_total_characters(view.get_messages()) < 2000


def test_stub_of_command_output_keeps_exit_code_and_last_line():
    output = "Exit code 1\n" + "collecting ...\n" * 50 + "2 failed, 40 passed in 0.31s\n"

    [stub] = stub_large_content([ToolResult("call_1", "run_command", output)])

    assert stub.text == "Exit code 1\n[Old output hidden. It ended: 2 failed, 40 passed in 0.31s]"
