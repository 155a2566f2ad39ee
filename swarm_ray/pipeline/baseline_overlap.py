"""Decides when tasks may start although the baseline's last command, usually the test suite, is still running."""

import asyncio

from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.pipeline.plan_baseline import list_baseline_commands
from swarm_ray.sandbox.backend import ISOLATED_LOOPBACK

# A command whose program is missing fails within this time, so that the run ends before any model call.
STARTUP_SECONDS = 1.5


async def wait_for_slow_baseline(worker: WorkerContext) -> None:
    """Return once the baseline's last command is past its start-up, if tasks cannot affect it. Otherwise block.

    A baseline that fills a compiler cache is not overlapped, since each task would compile the project again.
    """
    grants = worker.node.get_grants()
    is_isolated = worker.run_config.start_event.guarantees.get(ISOLATED_LOOPBACK)
    if is_isolated and not (grants.network or grants.host_ports):
        command_lists = await list_baseline_commands(worker)
        if command_lists and len(command_lists[-1]) == 1:  # A list is judged only when all its commands have run.
            await worker.blackboard.activities.wait_for_command(command_lists[-1][0])
            await asyncio.sleep(STARTUP_SECONDS)
            if await worker.node.load_build_cache(is_writable=False) is None:
                return
    await asyncio.Future[None]()
