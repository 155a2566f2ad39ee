import asyncio

import pytest

from swarm_ray.blackboard import live_run
from tests.in_process import start_run

__all__ = ["start_run"]


@pytest.fixture(autouse=True)
def disable_automatic_ticks(monkeypatch):
    """Prevent sessions from expiring unless the test calls `expire_unresponsive_sessions`."""
    monkeypatch.setattr(live_run, "TICK_SECONDS", 3600)


@pytest.fixture
async def start_dispatch(start_run):
    """Provide `start_dispatch(tasks, **settings)`, which returns a run without workers and its dispatching PM."""
    dispatch_tasks = []

    async def start_dispatching_run(tasks, **settings):
        run = await start_run(tasks, roles=(), **settings)
        pm = await run.connect_worker("pm")
        dispatch_tasks.append(asyncio.create_task(pm.phases.dispatch_tasks()))
        await run.wait_until(lambda: run.live_run.active_dispatch_count)
        return run, pm

    yield start_dispatching_run
    for dispatch_task in dispatch_tasks:
        dispatch_task.cancel()
