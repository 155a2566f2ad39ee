import asyncio

from swarm_ray.sandbox import backend
from swarm_ray.schema.plan import Grants
from tests.sandbox.helpers import PYTHON

SERVER_COMMAND = f"""{PYTHON} -c '
import os, socket
server = socket.create_server(("127.0.0.1", 0))
os.write(1, b"%d" % server.getsockname()[1] + os.linesep.encode())
server.accept()[0].sendall(b"pong")'"""


async def test_only_commands_of_same_group_reach_server(project):
    project.require_guarantee(backend.NO_HOST_PORTS)
    sandbox = project.sandbox
    lines = asyncio.Queue()

    async def run_command(command, **options):
        return await sandbox.run(command, project.tree, grants=Grants(), timeout=20, **options)

    async with sandbox.backend.open_shared_loopback(project.tree, ()) as loopback, asyncio.TaskGroup() as group:
        group.create_task(run_command(SERVER_COMMAND, loopback=loopback, on_output=lines.put_nowait))
        client_command = f"cat </dev/tcp/127.0.0.1/{int(await lines.get())}"
        outside_result = await run_command(client_command)
        inside_result = await run_command(client_command, loopback=loopback)

    assert outside_result.exit_code
    assert inside_result.output == "pong"
