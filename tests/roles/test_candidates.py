"""Whole runs of tasks with `candidates`, `escalate_to` or an `objective`, without Ray."""

import asyncio
import time

import pytest
from msgspec.structs import replace

from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.api.remote.replication import find_tip_commits
from swarm_ray.blackboard.metrics import MetricsCollector
from swarm_ray.blackboard.service import BlackboardService
from swarm_ray.cli.progress.plain import PlainProgress
from swarm_ray.core import candidates
from swarm_ray.core.state import ROLE_NAMES, RunState
from swarm_ray.reporting.candidates import get_candidate_commits, list_candidate_results
from swarm_ray.reporting.event_text import describe_event
from swarm_ray.reporting.loops import build_loop_row
from swarm_ray.schema import events as ev
from swarm_ray.schema.settings import Budget
from swarm_ray.store import RunDirectory
from swarm_ray.utils.errors import SandboxKilledError
from tests.helpers import filter_requests, make_write_call, select_turn_reply, wait_until
from tests.in_process import NODE_ID, InProcessRun
from tests.scripted import ScriptedReply

TASK = {"name": "t", "description": "Write a.txt", "verification_commands": ["grep -q good a.txt"]}
LOOP = {
    "name": "t",
    "description": "Lower the loss.",
    "task_type": "loop",
    "objective": "minimize loss",
    "verification_commands": ["grep -x 'loss=[0-9]*' a.txt"],
}


def get_candidate(request):
    return int(request.headers.get("X-Swarm-Candidate", 0))


async def read_head_file(run, path):
    return (await run.live_run.repo.read_file(run.state.graph.head_commit, path) or b"").decode()


async def resume_and_wait_for_end(run):
    """Close `run`, resume a copy of it on a new blackboard with the default budget, and return its final state."""
    await run.close()
    directory = run.live_run.launch_spec.run_directory
    launch_spec = replace(run.live_run.launch_spec, run_directory=directory.copy(directory.with_name("copy")))
    state = RunState(run.events, time.time)
    state.emit_event(ev.Resumed(state.plan, state.settings.model_copy(update={"budget": Budget()})))
    with RunDirectory(launch_spec.run_directory).open_log_for_writing() as event_log:
        event_log.append_events(state.unsaved_events, [])
    service = BlackboardService(NODE_ID)
    await service.open_run(launch_spec)
    resumed_run = InProcessRun(service)
    for role in ROLE_NAMES:
        resumed_run.start_worker(role)
    try:
        return await resumed_run.wait_for_end()
    finally:
        await resumed_run.close()


def make_loop_script(values_by_candidate):
    """Return a script that writes one value in each iteration."""

    def respond(request):
        iteration, turn = divmod(request.turn, 2)
        value = values_by_candidate[get_candidate(request)][iteration]
        return "Done." if turn else make_write_call("a.txt", f"loss={value}\n")

    return respond


async def test_smallest_passing_candidate_is_merged(start_run, start_model_server):
    contents = {"verbose": "good\nand\nmore\n", "wrong": "bad\n", "brief": "good\n"}
    server = start_model_server(
        lambda request: select_turn_reply(request, make_write_call("a.txt", contents[request.model]))
    )

    run = await start_run([TASK | {"candidates": list(contents)}], server)
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert await read_head_file(run, "a.txt") == "good\n"
    assert state.graph.tasks["t"].winner == 3
    assert state.graph.tasks["t"].is_verified
    results = list_candidate_results(state, state.graph.tasks["t"])
    assert [(result.model, result.changed_line_count) for result in results] == [
        ("verbose", 3),
        ("wrong", None),
        ("brief", 1),
    ]
    assert sum(result.total_tokens for result in results) == state.ledger.accounts["task", "t"].tokens
    _, commit = get_candidate_commits(state, "t", 1)
    assert await run.live_run.repo.read_file(commit, "a.txt") == b"good\nand\nmore\n"


async def test_candidate_that_fails_the_tests_of_another_loses(start_run, start_model_server, workspace):
    (workspace / "a.txt").write_text("")
    check = "grep -q good a.txt && for test in $(ls tests/*.sh); do sh $test || exit 1; done"
    calls = {
        1: [make_write_call("a.txt", "good\n")],
        2: [make_write_call("a.txt", "good\nedge\n"), make_write_call("tests/test_edge.sh", "grep -q edge a.txt\n")],
    }
    server = start_model_server(lambda request: select_turn_reply(request, *calls[get_candidate(request)]))

    run = await start_run([TASK | {"verification_commands": [check]}], server, candidates=2)
    state = await run.wait_for_end()

    assert await read_head_file(run, "a.txt") == "good\nedge\n"
    assert [score.failed_test_count for score in state.graph.tasks["t"].scores] == [0, 1]


async def test_overdue_candidate_is_stopped(start_run, start_model_server, monkeypatch):
    monkeypatch.setattr(candidates, "MIN_GRACE_PERIOD_SECONDS", 0)

    async def respond(request):
        if get_candidate(request) == 2:
            await asyncio.Event().wait()
        return select_turn_reply(request, make_write_call("a.txt", "good\n"))

    run = await start_run([TASK | {"candidates": 2}], start_model_server(respond))
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert state.graph.tasks["t"].filter_candidate(2).claims[-1].outcome == "stopped"


async def test_candidates_continue_own_conversations_after_executor_loss(start_run, start_model_server):
    is_restarted = False

    async def respond(request):
        if request.turn and not is_restarted:
            await asyncio.Event().wait()
        return select_turn_reply(request, make_write_call("a.txt", "good\n" * get_candidate(request)))

    server = start_model_server(respond)
    run = await start_run([TASK | {"candidates": 2}], server)
    await wait_until(lambda: len(server.requests) == 4)
    assert run.live_run.occupied_slot_count == 2
    is_restarted = True
    await run.kill_worker("executor")
    run.start_worker("executor")
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert [request.turn for request in server.requests[4:]] == [1, 1]
    assert [score.changed_line_count for score in state.graph.tasks["t"].scores] == [1, 2]


async def test_escalation_starts_new_conversation_on_same_files(start_run, start_model_server):
    def respond(request):
        return select_turn_reply(request, make_write_call("b.txt" if request.model == "cheap" else "a.txt", "good\n"))

    server = start_model_server(respond)
    run = await start_run([TASK | {"model": "cheap", "escalate_to": "strong"}], server)
    await run.wait_for_end()

    models_and_turns = [(request.model, request.turn) for request in filter_requests(server, "executor")]
    assert models_and_turns == [("cheap", 0), ("cheap", 1), ("strong", 0), ("strong", 1)]
    assert await read_head_file(run, "b.txt") == "good\n"


async def test_loop_starts_each_iteration_from_best_and_merges_it(start_run, start_model_server, workspace):
    (workspace / "a.txt").write_text("loss=50\n")
    server = start_model_server(make_loop_script({1: [40, "broken", 45], 2: [60, 20, 30]}))

    run = await start_run([LOOP | {"candidates": 2, "max_iterations": 3}], server)
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert await read_head_file(run, "a.txt") == "loss=20\n"
    row = build_loop_row(state.graph.tasks["t"])
    assert row["best"] == 2
    assert row["chart"].endswith("bar [50, 40, 20, 30]\n  line [50, 40, 20, 20]")
    last_prompts = [request.last for request in server.requests if request.turn == 4]
    assert len(last_prompts) == 2
    assert all("best version so far, with loss=20" in prompt for prompt in last_prompts)
    claims = state.graph.tasks["t"].filter_candidate(1).claims
    start = next(event for event in run.events if isinstance(event, ev.Checkpointed) and event.epoch == claims[2].epoch)
    assert await run.live_run.repo.read_file(start.commit, "a.txt") == b"loss=20\n"


async def test_loop_that_only_regresses_merges_nothing(start_run, start_model_server, workspace):
    (workspace / "a.txt").write_text("loss=50\n")

    run = await start_run([LOOP | {"max_iterations": 2}], start_model_server(make_loop_script({1: [60, 70]})))
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert state.graph.head_commit == state.start_event.snapshot


async def test_command_loop_stops_at_exit_condition(start_run, workspace):
    (workspace / "a.txt").write_text("loss=8\n")
    command = "echo loss=$(( $(cut -d= -f2 a.txt) / 2 )) > a.txt"

    run = await start_run([LOOP | {"description": "", "command": command, "exit_condition": "loss < 3"}])
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert await read_head_file(run, "a.txt") == "loss=2\n"


async def test_merge_conflict_returns_to_conversation_of_winner(start_run, start_model_server):
    async def respond(request):
        if "<<<<<<<" in request.text:
            return select_turn_reply(request, make_write_call("a.py", "good = 3\n"))
        await wait_until(lambda: run.state.graph.merges)
        return select_turn_reply(request, make_write_call("a.py", "good = 1\n" * (3 - get_candidate(request))))

    server = start_model_server(respond)
    task = TASK | {"candidates": 2, "verification_commands": ["grep -q good a.py"]}
    run = await start_run([task, {"name": "other", "command": "echo 'good = 2' > a.py"}], server)
    await run.wait_for_end()

    assert await read_head_file(run, "a.py") == "good = 3\n"
    assert {get_candidate(request) for request in server.requests if request.turn > 1} == {2}


async def test_approved_test_change_does_not_count_as_breaking_the_suite(start_run, start_model_server, workspace):
    (workspace / "a.txt").write_text("old\n")
    (workspace / "tests").mkdir()
    (workspace / "tests/test_a.sh").write_text("grep -q old a.txt\n")
    calls = [make_write_call("a.txt", "new\n"), make_write_call("tests/test_a.sh", "grep -q new a.txt\n")]
    server = start_model_server(
        lambda request: select_turn_reply(request, calls) if get_candidate(request) == 2 else "Done."
    )
    task = TASK | {"verification_commands": ["test -s a.txt"], "writable_files": ["a.txt", "tests/test_a.sh"]}

    run = await start_run([task], server, candidates=2, test_command="sh tests/test_a.sh")
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert await read_head_file(run, "a.txt") == "new\n"


async def test_candidate_that_breaks_the_suite_loses(start_run, start_model_server, workspace):
    (workspace / "a.txt").write_text("old\n")
    contents = {1: "good\n", 2: "old\ngood\nand\nmore\n"}
    server = start_model_server(
        lambda request: select_turn_reply(request, make_write_call("a.txt", contents[get_candidate(request)]))
    )

    run = await start_run([TASK], server, candidates=2, test_command="grep -q old a.txt")
    state = await run.wait_for_end()

    assert [score.breaks_suite for score in state.graph.tasks["t"].scores] == [False, True]
    assert await read_head_file(run, "a.txt") == contents[2]


def test_replication_includes_commits_of_every_candidate():
    claims = [ev.Claimed("t", epoch, claim_kind="candidate", candidate=epoch) for epoch in (1, 2)]
    events = [
        ev.Checkpointed("t", 1, "base", "first"),
        ev.Checkpointed("t", 2, "base", "second"),
        ev.Proposed("t", 1, ev.AttemptResult("base", "proposed")),
    ]

    assert find_tip_commits(events) == find_tip_commits([*claims, *events]) == ["proposed", "first", "second"]


async def test_selection_does_not_rerun_checks_with_external_effects(start_run, start_model_server, tmp_path):
    log_path = tmp_path / "pytest-logs" / "check_runs.log"  # A runner's name in a path does not make it a test run.
    log_path.parent.mkdir()

    def respond(request):
        test_call = make_write_call(f"tests/test_{get_candidate(request)}.sh", "true\n")
        return select_turn_reply(request, [make_write_call("a.txt", "good\n"), test_call])

    task = TASK | {"verification_commands": [f"echo run >> {log_path}"], "recheck": False}
    run = await start_run([task], start_model_server(respond), candidates=2, sandbox="none")
    state = await run.wait_for_end()

    assert len(state.graph.tasks["t"].scores) == 2
    assert log_path.read_text() == "run\n" * 2


@pytest.mark.parametrize("interruption", ["pause", "budget"])
async def test_candidates_continue_on_new_blackboard(start_run, start_model_server, interruption):
    is_resumed = False

    def respond(request):
        if is_resumed or (interruption == "pause" and get_candidate(request) == 1 and request.turn):
            return "Done."
        return make_write_call("a.txt", "good\n" * get_candidate(request) + "#" * request.turn)

    server = start_model_server(respond)
    budget = {"budget_tokens": 25_000} if interruption == "budget" else {}
    run = await start_run([TASK | {"candidates": 2}], server, **budget)
    if interruption == "pause":
        await run.wait_until(lambda: candidates.list_finalists(run.state.graph.tasks["t"]))
        await run.send_user_command("pause", "Interrupted.")
    assert (await run.wait_for_end()).status == "paused"
    is_resumed = True

    state = await resume_and_wait_for_end(run)

    assert state.status == "succeeded"
    assert state.graph.tasks["t"].winner == 1
    assert sum(request.turn == 0 for request in server.requests) == 2


@pytest.mark.parametrize("is_check_running", [False, True])
async def test_candidate_that_exhausts_the_budget_is_stopped_if_another_passes(
    start_run, start_model_server, tmp_path, is_check_running
):
    release_path = tmp_path / "release"

    async def respond(request):
        if get_candidate(request) == 1:
            return select_turn_reply(request, make_write_call("a.txt", "good\n"))
        await wait_until(lambda: run.state.graph.tasks["t"].claims[0].model_call_count == 2)
        await wait_until(lambda: is_check_running or candidates.list_finalists(run.state.graph.tasks["t"]))
        return ScriptedReply(calls=[make_write_call("b.txt", str(request.turn))], output_tokens=99_000)

    check = f"grep -q good a.txt && until test -e {release_path}; do sleep 0.02; done"
    task = TASK | {"candidates": 2, "verification_commands": [check]}
    run = await start_run([task], start_model_server(respond), budget_tokens=100_000, sandbox="none")
    if is_check_running:
        await wait_until(lambda: run.live_run.call_queue._pending_calls)
    release_path.touch()
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    results = list_candidate_results(state, state.graph.tasks["t"])
    assert [result.status for result in results] == ["selected", "stopped"]
    assert state.ledger.total.tokens <= 100_000


async def test_progress_and_metrics_include_each_candidate(start_run, start_model_server):
    server = start_model_server(lambda request: select_turn_reply(request, make_write_call("a.txt", "good\n")))
    run = await start_run([TASK | {"candidates": 2}], server)
    collector = MetricsCollector(await run.wait_for_end())

    collector.observe_events(run.events)

    assert len(collector.collect_snapshot().attempt_seconds) == 2
    lines = [describe_event(event) for event in run.events if isinstance(event, PlainProgress.progress_event_types)]
    assert lines.count('A candidate of "t" passed, and changed a.txt.') == 2
    assert any("keeps the work of candidate" in line for line in lines)


async def test_candidate_whose_code_kills_the_tests_of_another_loses(start_run, start_model_server, monkeypatch):
    run_checks = WorkerContext.run_checks

    async def kill_mixed_checks(worker, task, commit, **options):
        if {"b.txt", "tests/test_a.sh"} <= {*await worker.node.repo.list_files(commit)}:
            raise SandboxKilledError("Out of memory.")
        return await run_checks(worker, task, commit, **options)

    def respond(request):
        path = "b.txt" if get_candidate(request) == 1 else "tests/test_a.sh"
        return select_turn_reply(
            request, [make_write_call("a.txt", "good\n" * get_candidate(request) ** 2), make_write_call(path)]
        )

    monkeypatch.setattr(WorkerContext, "run_checks", kill_mixed_checks)
    state = await (await start_run([TASK | {"candidates": 2}], start_model_server(respond))).wait_for_end()

    assert state.graph.tasks["t"].winner == 2
    assert [score.failed_test_count for score in state.graph.tasks["t"].scores] == [0, 1]


async def test_loop_that_exhausts_the_budget_ends_on_its_best_after_a_resume(start_run, start_model_server, workspace):
    (workspace / "a.txt").write_text("loss=50\n")
    respond = make_loop_script({1: [20, 45], 2: [60, 30]})

    def respond_with_long_replies(request):
        reply = respond(request)
        return ScriptedReply(reply, output_tokens=99_000) if isinstance(reply, str) else reply

    task = LOOP | {"candidates": 2, "max_iterations": 2}
    run = await start_run([task], start_model_server(respond_with_long_replies), budget_tokens=12_000)
    assert (await run.wait_for_end()).end_event.cause == "budget"
    assert run.state.ledger.total.tokens <= 12_000

    state = await resume_and_wait_for_end(run)

    assert state.status == "succeeded"
    assert await run.live_run.repo.read_file(state.accepted_commit, "a.txt") == b"loss=20\n"
    assert len(build_loop_row(state.graph.tasks["t"])["iterations"]) == 2
