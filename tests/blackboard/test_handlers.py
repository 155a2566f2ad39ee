"""Role checks, the client's calling conventions, and the order of commits and responses."""

import asyncio
import pickle
import sqlite3

import pytest

from swarm_ray.blackboard import queries
from swarm_ray.blackboard.messages import DisconnectedError, HandlerRequest, WorkerIdentity
from swarm_ray.schema import events as ev
from swarm_ray.schema.settings import Member
from swarm_ray.utils.errors import RefusedError
from tests.helpers import filter_events, get_notices
from tests.in_process import NODE_ID

TASKS = [{"name": "a"}]


@pytest.mark.parametrize(
    ("role", "group", "handler", "args", "reason"),
    [
        ("pm", "run", "stop_run", (ev.Ended("succeeded"),), "Only the leader ends a run as a success."),
        ("executor", "planning", "add_tasks", ([], "added", ()), "Only the leader plans."),
        ("auditor", "planning", "start_phase", ("review",), "Only the leader drives the pipeline."),
        ("executor", "planning", "add_member", ("bob", Member()), "Only the leader adds members."),
        ("pm", "planning", "wait_for_failed_task", (), "Only the leader decides about failures."),
        ("pm", "planning", "record_diagnosis", (None, None), "Only the leader decides about failures."),
        ("auditor", "planning", "accept_commit", ("abc",), "Only the leader accepts a commit."),
        ("leader", "merges", "record_merges", ([],), "Only the pm merges."),
        ("executor", "merges", "record_rejection", ("a", 1, "abc", (), ""), "Only the pm merges."),
        ("advisor", "merges", "record_published_file", ("a.md", "abc", "def"), "Only the pm merges."),
        ("executor", "mail", "forward_mail_to_leader", (None,), "Only the pm forwards mail."),
        ("monitor", "leases", "wait_for_leases", (), "Only the executor or the advisor runs tasks."),
    ],
)
async def test_request_from_wrong_role_is_refused_and_recorded(start_run, role, group, handler, args, reason):
    run = await start_run(TASKS, roles=())
    client = await run.connect_worker(role)
    event_count = len(run.events)

    with pytest.raises(RefusedError) as error:
        await getattr(getattr(client, group), handler)(*args)

    assert str(error.value) == reason
    assert get_notices(run, "breach") == [f"{role} was stopped. {reason}"]
    assert len(run.events) == event_count + 1
    assert run.live_run.end_event is None


async def test_only_dispatching_role_may_dispatch_tasks(start_run):
    run = await start_run(TASKS, roles=())
    auditor = await run.connect_worker("auditor")

    with pytest.raises(RefusedError, match="The auditor may not dispatch executors"):
        await auditor.phases.dispatch_tasks()


async def test_refused_notification_pauses_run(start_run):
    run = await start_run(TASKS, roles=())
    executor = await run.connect_worker("executor")

    executor.call_nowait(executor.planning.start_phase, "review")
    end_event = await run.wait_until(lambda: run.live_run.end_event)

    assert end_event.status == "paused"
    assert end_event.reason == "Only the leader drives the pipeline."


async def test_keyword_arguments_reach_handlers_and_queries(start_run):
    run = await start_run({"tasks": TASKS, "verification_commands": ["true"]}, roles=())
    leader = await run.connect_worker("leader")

    leader.call_nowait(leader.run.save_record, "key", value={"count": 1}, lasting=True)
    record = await leader.run.get_record(key="key")
    _, all_check_lists = await leader.query(queries.get_gate_check_lists)
    _, task_check_lists = await leader.query(queries.get_gate_check_lists, exclude_plan_checks=True)

    assert record == {"count": 1}
    assert len(all_check_lists) == 1
    assert task_check_lists == []


async def test_unknown_keyword_argument_raises_in_caller(start_run):
    run = await start_run(TASKS, roles=())
    leader = await run.connect_worker("leader")

    with pytest.raises(TypeError, match="typo"):
        await leader.run.get_record("key", typo=1)
    with pytest.raises(TypeError, match="typo"):
        leader.call_nowait(leader.planning.start_phase, "review", typo=1)
    with pytest.raises(TypeError, match="typo"):
        await leader.query(queries.has_tasks, typo=1)

    assert await leader.query(queries.has_tasks)
    assert run.live_run.end_event is None


async def test_unregistered_query_is_refused(start_run):
    run = await start_run(TASKS, roles=())
    leader = await run.connect_worker("leader")

    with pytest.raises(RefusedError, match='"render_follow_up_context" is not a registered query'):
        await leader.query(queries.render_follow_up_context)


async def test_cancelled_call_cancels_its_handler(start_run):
    run = await start_run(TASKS, roles=())
    pm = await run.connect_worker("pm")
    dispatch_task = asyncio.create_task(pm.phases.dispatch_tasks())
    await run.wait_until(lambda: run.live_run.active_dispatch_count)

    dispatch_task.cancel()
    await asyncio.wait([dispatch_task])
    await pm.query(queries.has_tasks)

    assert run.live_run.active_dispatch_count == 0


async def submit_record(run):
    """Send one `save_record` request without a client, so that nothing runs between the response and the test."""
    join_response = await run.service.join_run(WorkerIdentity("leader", "leader", NODE_ID))
    payload = pickle.dumps([HandlerRequest(1, "run.save_record", ("key", {}, False))])
    return pickle.loads(await run.service.submit_requests(join_response.session_token, payload))


async def test_event_is_committed_before_response(start_run):
    run = await start_run(TASKS, roles=())

    batch = await submit_record(run)

    assert batch.results == [(1, None)]
    assert [record.key for record in filter_events(run, ev.Recorded)] == ["key"]


async def test_failed_commit_sends_no_response_and_pauses_run(start_run, monkeypatch):
    def raise_write_error(*_):
        raise sqlite3.OperationalError("database or disk is full")

    run = await start_run(TASKS, roles=())
    monkeypatch.setattr(run.live_run.event_log, "append_events", raise_write_error)

    with pytest.raises(DisconnectedError, match="database or disk is full"):
        await submit_record(run)

    assert run.live_run.end_event.cause == "disk"
    assert not run.live_run.sessions
    assert filter_events(run, ev.Recorded) == []
