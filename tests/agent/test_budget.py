"""Budget enforcement and provider failures, checked against the tokens that a scripted server bills."""

# ruff: noqa: F811

import asyncio
import random
import time
from collections import Counter
from itertools import count

import pytest

from swarm_ray import SwarmError
from swarm_ray.schema import events as ev
from tests.helpers import (
    filter_events,
    filter_requests,
    get_notices,
    get_task_statuses,
    list_workspace_files,
    make_model_task,
    make_write_call,
    respond_with_success,
    select_turn_reply,
)
from tests.in_process import start_run  # noqa: F401
from tests.scripted import DroppedConnection, ErrorResponse, ScriptedReply, make_tool_call

API_KEY = "sk-planted-5f1c9d27e8a04b63"


def make_tasks(task_count):
    return [{"name": f"t{index}", "description": "Think."} for index in range(task_count)]


async def run_until_budget_pause(start_run, start_model_server, seed, budget, dropped_call_indexes):
    """Run 32 slots until `budget` pauses the run. Return the billed tokens and the ledger's total."""
    call_indexes = count()

    async def respond_to_request(request):
        rng = random.Random(f"{seed} {request.task} {request.turn}")
        call_index = next(call_indexes)
        await asyncio.sleep(rng.random() / 50)
        if call_index in dropped_call_indexes:
            return DroppedConnection()
        calls = [make_tool_call("post_note", text="")] if request.turn < 3 else []
        return ScriptedReply("Hm.", calls, output_tokens=rng.randint(1, 8192))

    server = start_model_server(respond_to_request)
    state = await (await start_run(make_tasks(100), server, slots=32, budget_tokens=budget)).wait_for_end()
    assert state.status == "paused"
    assert state.end_event.cause == "budget"
    return server.billed_tokens, state.ledger.total


@pytest.mark.parametrize("seed", range(8))
async def test_concurrent_slots_use_most_of_budget_without_exceeding_it(start_run, start_model_server, seed):
    rng = random.Random(seed)
    budget = rng.randint(60_000, 400_000)
    # A dropped call is charged about 10,000 tokens that the server never bills: at most a tenth of the budget here.
    dropped_call_indexes = rng.sample(range(10), budget // 100_000) if seed % 4 == 3 else []
    billed_tokens, usage = await run_until_budget_pause(
        start_run, start_model_server, seed, budget, dropped_call_indexes
    )

    assert 0.8 * budget <= billed_tokens <= usage.tokens <= budget
    if dropped_call_indexes:
        assert billed_tokens < usage.tokens
        assert usage.estimated > 0
    else:
        assert billed_tokens == usage.tokens
        assert usage.estimated == 0


async def test_dropped_calls_exhaust_budget_before_provider_bill_does(start_run, start_model_server):
    billed_tokens, usage = await run_until_budget_pause(
        start_run, start_model_server, seed=0, budget=80_000, dropped_call_indexes=range(4)
    )

    assert usage.estimated > 4 * 8192
    assert billed_tokens <= 80_000 - 4 * 8192
    assert 0.8 * 80_000 <= usage.tokens <= 80_000


def test_usd_budget_requires_price_and_is_enforced(make_swarm, start_model_server):
    server = start_model_server(lambda request: ScriptedReply("Done.", output_tokens=4000))
    with pytest.raises(SwarmError, match="no price is known for scripted"):
        make_swarm(server, budget_usd=1).run(make_tasks(1))
    prices = {"scripted": {"price": {"input": 10, "output": 50}}}
    result = make_swarm(server, budget_usd=1, models=prices).run(make_tasks(20))
    prompt_tokens = sum(request.prompt_tokens for request in server.requests)

    assert result.usage.usd == pytest.approx((10 * prompt_tokens + 50 * (server.billed_tokens - prompt_tokens)) / 1e6)
    assert result.cause == "budget"
    assert 0.8 < result.usage.usd <= 1


def test_budget_warns_downgrades_and_pauses_and_resume_repeats_no_call(make_swarm, start_model_server, workspace):
    """The budget is less than the cost of two long tasks, so the pause interrupts one in any execution order."""

    def respond_to_request(request):
        draft_indexes = range(0 if request.task == "short" else 22)
        calls_by_turn = [[make_write_call(f"{request.task}-{index}")] for index in draft_indexes]
        calls_by_turn += [[make_write_call(f"{request.task}.txt")], []]
        return ScriptedReply("Next.", calls_by_turn[request.turn], output_tokens=500)

    server = start_model_server(respond_to_request)
    model_options = {"base_url": server.url, "max_output_tokens": 600}
    settings = {
        "models": {"strong": model_options, "free": model_options},
        "tiers": {"0": {"model": "free", "share": 0.3}, "1": {"model": "strong", "share": 0.6}},
        "roles": {"executor": {"tier": "1"}},
        "slots": 3,
    }
    plan = [make_model_task("short"), *(make_model_task(f"long{index}", blocked_by="short") for index in range(4))]
    paused_result = make_swarm(budget_tokens=60_000, **settings).run(plan)

    assert paused_result.exit_code == 3
    assert paused_result.cause == "budget"
    assert list_workspace_files(workspace) == []
    assert any("over 80% of the budget" in text for text in get_notices(paused_result, "warning"))
    assert [text[:15] for text in get_notices(paused_result, "budget")[:2]] == ["Tier 1 has used", "Calls of the ex"]
    assert 0.9 * 36_000 <= paused_result.usage.by_tier["1"] <= 36_000
    assert 0 < paused_result.usage.by_tier["0"] <= 18_000
    assert get_task_statuses(paused_result)["short"] == "completed"
    paused_tasks = {event.task for event in filter_events(paused_result, ev.Returned) if event.setback == "paused"}
    checkpoints = filter_events(paused_result, ev.Checkpointed)
    assert paused_tasks & {checkpoint.task for checkpoint in checkpoints if checkpoint.commit != checkpoint.base}

    result = make_swarm(budget_tokens=500_000).resume()
    assert result.status == "succeeded"
    assert len(list_workspace_files(workspace)) == 93
    assert result.usage.total_tokens == server.billed_tokens
    assert Counter((request.task, request.turn) for request in server.requests).most_common(1)[0][1] == 1
    assert {task.attempts for task in result.tasks} == {1}
    assert server.requests[-1].model == "strong"


def test_transient_provider_errors_consume_no_attempts(make_swarm, start_model_server, workspace):
    rng = random.Random(4)
    failed_requests = []
    error_responses = [
        ErrorResponse(429, headers={"Retry-After": "0.02"}),
        ErrorResponse(500),
        ErrorResponse(529),
        ErrorResponse(503, "<html>"),
        DroppedConnection(),
        ErrorResponse(200, "{"),
    ]

    def respond_to_request(request):
        if rng.random() < 0.3:
            failed_requests.append(request)
            return rng.choice(error_responses)
        return respond_with_success(request)

    server = start_model_server(respond_to_request)

    result = make_swarm(server, slots=32).run([make_model_task(f"t{index}", max_attempts=1) for index in range(40)])

    assert result.status == "succeeded"
    assert len(list_workspace_files(workspace)) == 40
    assert filter_events(result, ev.Returned) == []
    assert len(failed_requests) > 20
    assert server.billed_tokens <= result.usage.total_tokens


def test_retry_after_delays_all_slots_and_is_excluded_from_task_timeout(make_swarm, start_model_server):
    request_times = []

    def respond_to_request(request):
        request_times.append(time.monotonic())
        return ErrorResponse(429, headers={"Retry-After": "5"}) if len(request_times) == 1 else "Done."

    model_settings = {"scripted": {"max_concurrency": 1}}
    plan = [task | {"timeout_seconds": 3.9, "max_attempts": 1} for task in make_tasks(8)]
    # Warm up, so that no executor is still importing its libraries.
    make_swarm(start_model_server(respond_with_success)).run(make_tasks(8))

    assert make_swarm(start_model_server(respond_to_request), models=model_settings).run(plan).status == "succeeded"
    assert request_times[1] - request_times[0] >= 5


def test_fallback_tier_is_used_during_provider_outage(make_swarm, start_model_server):
    failing_server = start_model_server(lambda request: ErrorResponse(503))
    fallback_server = start_model_server(respond_with_success)
    settings = {
        "models": {"fallback": {"base_url": fallback_server.url}},
        "tiers": {"3": {"model": "fallback"}},
        "fallback_tier": "3",
    }
    result = make_swarm(failing_server, **settings).run([make_model_task("a")])

    assert result.status == "succeeded"
    assert result.usage.by_tier == {"3": fallback_server.billed_tokens}


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (401, {"message": f"Incorrect API key provided: {API_KEY}", "code": "invalid_api_key"}),
        (404, {"message": "The model `scripted` does not exist", "code": "model_not_found"}),
        (429, {"message": "You exceeded your current quota", "code": "insufficient_quota"}),
    ],
)
def test_fatal_provider_error_pauses_run_immediately_and_run_can_resume(
    make_swarm, start_model_server, environ, workspace, status, error
):
    server = start_model_server(lambda request: ErrorResponse(status, {"error": error}))
    swarm = make_swarm(server, environ=environ | {"OPENAI_API_KEY": API_KEY})
    paused_result = swarm.run([make_model_task("a")])

    assert paused_result.cause == "provider"
    assert len(server.requests) == 1
    assert paused_result.usage.total_tokens == 0
    assert error["message"][:20] in paused_result.reason
    server.script = lambda request: select_turn_reply(
        request, make_tool_call("run_command", command="env; cat /proc/*/environ; touch a.txt")
    )
    assert [(task.status, task.attempts) for task in swarm.resume().tasks] == [("completed", 1)]
    assert server.requests[-1].headers["Authorization"] == f"Bearer {API_KEY}"
    assert API_KEY not in server.requests[-1].text
    assert not [file for file in workspace.rglob("*") if file.is_file() and API_KEY.encode() in file.read_bytes()]


async def test_missing_usage_is_overestimated_and_marked_as_estimated(start_run, start_model_server):
    server = start_model_server(lambda request: ScriptedReply("Done.", include_usage=False, output_tokens=3000))
    usage = (await (await start_run(make_tasks(1), server)).wait_for_end()).ledger.total

    assert usage.estimated == usage.tokens > server.billed_tokens


@pytest.mark.parametrize("context_window", [None, 8000])
async def test_long_conversation_is_compacted_to_fit_context_window(
    start_run, start_model_server, workspace, context_window
):
    for index in range(8):
        (workspace / f"{index}.md").write_text(f"line {index}\n" * 1200)
    accepted_requests = []
    rejected_requests = []

    def respond_to_request(request):
        if request.prompt_tokens + (request.max_output if context_window else 0) > 8000:
            rejected_requests.append(request)
            return ErrorResponse(
                400, {"error": {"message": "maximum context length is 8000 tokens", "code": "context_length_exceeded"}}
            )
        accepted_requests.append(request)
        read_calls = [make_tool_call("read_file", path=f"{index}.md") for index in range(8)]
        replies = [*read_calls, make_write_call("a.txt"), "Done."]
        return replies[len(accepted_requests) - 1]

    model_options = {"scripted": {"context_tokens": context_window}}
    run = await start_run(
        [make_model_task("a", max_attempts=1)], start_model_server(respond_to_request), models=model_options
    )

    assert (await run.wait_for_end()).status == "succeeded"
    assert bool(rejected_requests) is (context_window is None)
    assert all("Write a.txt" in request.text for request in accepted_requests)


@pytest.mark.parametrize(
    ("model", "endpoint"),
    [
        ("openai-chat:gpt-5", "completions"),
        ("openai-responses:gpt-5", "responses"),
        ("anthropic:claude-sonnet-4-5", "messages"),
    ],
)
def test_each_api_format_completes_task(make_swarm, start_model_server, environ, model, endpoint):
    server = start_model_server(respond_with_success)
    environ_with_keys = environ | {"OPENAI_API_KEY": API_KEY, "ANTHROPIC_API_KEY": API_KEY}
    result = make_swarm(model=model, base_url=server.url, environ=environ_with_keys).run([make_model_task("a")])

    assert result.status == "succeeded"
    assert result.usage.total_tokens == server.billed_tokens
    assert result.usage.usd > 0
    assert all(request.path.endswith(endpoint) for request in filter_requests(server))
