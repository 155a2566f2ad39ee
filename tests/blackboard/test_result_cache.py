"""The blackboard's result cache, when the worker that runs a command does not finish it."""

import asyncio

import pytest
from msgspec.structs import replace

from swarm_ray.verification.result_cache import CacheRequest

REQUEST = CacheRequest(
    request_id="first",
    key="suite",
    rerun_number="",
    timeout_seconds=60,
    accepts_known_failures=True,
    needs_side_effects=False,
    base_commit="base",
    is_refresh=False,
)


@pytest.mark.parametrize("is_crash", [False, True])
async def test_waiting_request_takes_over_command_that_has_no_result(start_run, is_crash):
    run = await start_run([{"name": "a", "command": "true"}], roles=())
    executor = await run.connect_worker("executor")
    pm = await run.connect_worker("pm")
    assert await executor.results.acquire_entry(REQUEST) is None
    waiting_request = asyncio.create_task(pm.results.acquire_entry(replace(REQUEST, request_id="second")))
    await run.wait_until(lambda: any(session.request_tasks for session in run.live_run.sessions.values()))
    assert not waiting_request.done()

    if is_crash:
        await run.kill_worker("executor")
        await run.connect_worker("executor")
    else:
        await executor.results.release_entry(REQUEST, None)

    assert await waiting_request is None
    assert [request_id for _, request_id in run.live_run.result_table.owners.values()] == ["second"]
