"""Recovery of the actors that several runs share."""

import asyncio
import re
import threading
from contextlib import suppress

import psutil
import pytest

from swarm_ray import SwarmGroup
from tests.actors.helpers import wait_until
from tests.api.test_groups import WRITE_TASK, create_workspaces, respond_with_file

# A busy executor's process is titled after its activity.
TITLE_PATTERNS = {"Blackboard": "ray::Blackboard", "Executor": r"ray::(Executor|.* \(attempt \d+\))"}


def kill_actors(cluster, class_name):
    """Send SIGKILL to every live actor of `class_name` in the test's own `cluster`."""
    actor_processes = []
    for process in psutil.Process(cluster.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if re.match(TITLE_PATTERNS[class_name], " ".join(process.cmdline())):
                actor_processes.append(process)
    assert actor_processes
    for process in actor_processes:
        process.kill()


@pytest.mark.parametrize("class_name", TITLE_PATTERNS)
async def test_every_run_of_group_recovers_from_killed_actor(
    tmp_path, environ, warm_host, start_model_server, class_name
):
    both_runs_called = threading.Event()
    killed = threading.Event()

    async def block_until_killed(request):
        if len({other.run for other in server.requests}) == 2:
            both_runs_called.set()
        await asyncio.to_thread(killed.wait, 100)
        return respond_with_file(request)

    server = start_model_server(block_until_killed)
    workspaces = create_workspaces(tmp_path, 2)
    group = await SwarmGroup(workspaces, "scripted", environ=environ, base_url=server.url).start([WRITE_TASK])
    assert await asyncio.to_thread(both_runs_called.wait, 100)

    kill_actors(warm_host[1], class_name)
    await asyncio.to_thread(wait_until, lambda: len(server.requests) >= 4)  # Each run has repeated its lost call.
    killed.set()
    result = await group.wait()

    assert [run.delivered for run in result.runs] == [["out.txt"], ["out.txt"]]
    assert result.usage.estimated_tokens > 0
    assert server.billed_tokens <= result.usage.total_tokens
