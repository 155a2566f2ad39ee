"""Lease expiry, and results that arrive with a stale epoch."""

import math

import pytest

from swarm_ray.blackboard import live_run, queries
from swarm_ray.blackboard.messages import DisconnectedError
from swarm_ray.core.ledger import BillingRoute, ModelCallRequest
from swarm_ray.core.mail import Subscriber
from swarm_ray.schema import events as ev
from tests.helpers import filter_events

TASKS = [{"name": "a"}]


async def advance_ticks(run, tick_count, *live_clients):
    """Simulate `tick_count` ticks. Before each tick, every client in `live_clients` sends a heartbeat."""
    for _ in range(tick_count):
        for client in live_clients:
            await client.get_metrics()
        run.live_run.expire_unresponsive_sessions()


async def test_lease_of_unresponsive_executor_is_reassigned(start_dispatch):
    run, pm = await start_dispatch(TASKS)
    silent_executor = await run.connect_worker("executor", "executor-1")
    await silent_executor.leases.wait_for_leases()
    await run.kill_worker("executor-1")
    live_executor = await run.connect_worker("executor", "executor-2")

    await advance_ticks(run, live_run.LEASE_TIMEOUT_TICKS, pm, live_executor)
    assert run.state.graph.tasks["a"].claims[0].outcome is None
    await advance_ticks(run, 1, pm, live_executor)
    [lease] = await live_executor.leases.wait_for_leases()

    assert run.state.graph.tasks["a"].claims[0].outcome == "lost"
    assert lease.epoch == 2
    assert lease.attempt == 1
    with pytest.raises(DisconnectedError):
        await silent_executor.get_metrics()


async def test_heartbeats_keep_lease_beyond_timeout(start_dispatch):
    run, pm = await start_dispatch(TASKS)
    executor = await run.connect_worker("executor")
    [lease] = await executor.leases.wait_for_leases()

    await advance_ticks(run, 2 * live_run.LEASE_TIMEOUT_TICKS, pm, executor)
    await executor.leases.finish_lease("a", lease.epoch, "passed", None, b"")

    assert run.state.graph.tasks["a"].status == "completed"
    assert filter_events(run, ev.Returned) == []


async def test_timer_expires_unresponsive_session_and_charges_its_in_flight_call(start_run, monkeypatch):
    monkeypatch.setattr(live_run, "TICK_SECONDS", 0)
    monkeypatch.setattr(live_run, "LEASE_TIMEOUT_TICKS", math.inf)
    run = await start_run(TASKS, roles=())
    executor = await run.connect_worker("executor")
    route = BillingRoute("model", "provider", max_output_tokens=1000, prompt_tokens=200)
    request = ModelCallRequest("executor", "executor", "a", route)
    await executor.model_calls.reserve_call(request, Subscriber("a", "executor", ("a",)), "task/1/a")
    await run.kill_worker("executor")

    monkeypatch.setattr(live_run, "LEASE_TIMEOUT_TICKS", 3)
    await run.wait_until(lambda: not run.live_run.sessions)

    assert [settlement.basis for settlement in filter_events(run, ev.Settled)] == ["lost"]
    assert run.state.ledger.total.tokens == 1200


async def test_attempt_with_stale_epoch_is_ignored(start_dispatch):
    run, _ = await start_dispatch(TASKS)
    executor = await run.connect_worker("executor")
    [stale_lease] = await executor.leases.wait_for_leases()
    await run.kill_worker("executor")
    restarted_executor = await run.connect_worker("executor")
    [current_lease] = await restarted_executor.leases.wait_for_leases()

    await restarted_executor.leases.finish_lease("a", stale_lease.epoch, "passed", None, b"")
    assert run.state.graph.tasks["a"].status == "running"
    await restarted_executor.leases.finish_lease("a", current_lease.epoch, "passed", None, b"")

    assert [event.epoch for event in filter_events(run, ev.Completed)] == [2]


async def test_merge_with_stale_epoch_or_parent_is_ignored(start_dispatch):
    run, pm = await start_dispatch(TASKS)
    executor = await run.connect_worker("executor")
    [lease] = await executor.leases.wait_for_leases()
    await executor.leases.finish_lease("a", lease.epoch, "passed", ev.AttemptResult(lease.base_commit, "new"), b"")
    head_commit = lease.base_commit
    [change] = (await pm.merges.wait_for_queue_update(head_commit, 0)).changes

    await pm.merges.record_merges([ev.Merged("a", change.epoch - 1, head_commit, "new")])
    await pm.merges.record_merges([ev.Merged("a", change.epoch, "outdated", "new")])
    assert await pm.query(queries.get_head_commit) == head_commit
    await pm.merges.record_merges([ev.Merged("a", change.epoch, head_commit, "new")])

    assert await pm.query(queries.get_head_commit) == "new"
