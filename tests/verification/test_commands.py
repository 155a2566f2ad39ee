"""The command tools on a real environment: timeouts, logs, background commands and the observer."""

import asyncio
import re
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from swarm_ray.agent.tools.commands import ReadOutputTool, RunCommandTool
from swarm_ray.sandbox import backend
from swarm_ray.schema.plan import Task
from swarm_ray.store import StateDirectory
from swarm_ray.utils.deadline import Deadline
from swarm_ray.utils.errors import RefusedError
from swarm_ray.verification import command_registry
from swarm_ray.verification.environment import NodeEnvironment
from tests.in_process import start_run  # noqa: F401
from tests.sandbox.helpers import PYTHON, require_backend, wait_until

ALL_BACKENDS = pytest.mark.parametrize("node", ["bubblewrap", "landlock", "none"], indirect=True)
SERVER_COMMAND = f"""{PYTHON} -c '
import socket
server = socket.create_server(("127.0.0.1", 0))
print("port", server.getsockname()[1])
while True: server.accept()[0].sendall(b"pong\\n")'"""
SECRET = "abcd1234efgh5678"


class ToolClient:
    """Calls the command tools as the agent loop does."""

    def __init__(self, environment):
        self.environment = environment
        self.deadline = Deadline()

    async def run_command(self, command, **arguments):
        return await RunCommandTool(command=command, **arguments).execute_call(self)

    async def read_output(self, command_id, **arguments):
        return await ReadOutputTool(id=command_id, **arguments).execute_call(self)

    async def start_command(self, command, **arguments):
        """Start `command` in the background, and return its ID once it has printed a line."""
        command_id = extract_command_id(await self.run_command(command, background=True, **arguments))
        await wait_until(lambda: self.environment.commands.get_command(command_id).log.line_count)
        return command_id

    async def start_server(self):
        """Return the ID and the port of a new background server."""
        command_id = await self.start_command(SERVER_COMMAND)
        return command_id, int(re.search(r"port (\d+)", await self.read_output(command_id))[1])

    async def query_port(self, port):
        return await self.run_command(f"head -1 </dev/tcp/127.0.0.1/{port}")


class RecordingObserver:
    def __init__(self):
        self.text = ""

    def on_command_start(self, kind, command):
        self.text += f"<{kind}: {command}>"

    def on_output(self, text):
        self.text += text

    def on_command_end(self):
        self.text += "<end>"


def extract_command_id(text):
    return re.search(r'id="(\w+)"', text)[1]


@pytest.fixture
def plan_fields():
    return {}


@pytest.fixture
async def node(request, start_run, workspace, cold_environ, plan_fields):  # noqa: F811
    backend_name = getattr(request, "param", "none")
    require_backend(backend_name)
    run = await start_run({"tasks": [{"name": "a", "command": "true"}]} | plan_fields, roles=(), sandbox=backend_name)
    start_event = run.state.start_event
    run_config = SimpleNamespace(
        start_event=start_event,
        plan=run.state.plan,
        settings=run.state.settings,
        setup_commit=start_event.snapshot,
        env_and_file_grants=run.state.plan,
    )
    state_directory = StateDirectory(workspace / ".swarm")
    return NodeEnvironment(lambda: run_config, workspace, state_directory, cold_environ | {"MY_TOKEN": SECRET})


@asynccontextmanager
async def open_client(node, observer=None, **task_fields):
    task = Task(name="a", command="true", **task_fields) if task_fields else None
    async with node.open_environment(node.snapshot, task, observer=observer) as environment:
        yield ToolClient(environment)


async def test_timeout_defaults_to_task_timeout_and_can_be_overridden(node):
    async with open_client(node, timeout_seconds=0.01) as client:
        assert "time limit of 0.01 s" in await client.run_command("sleep 600")
        assert await client.run_command("sleep 0.1; echo done", timeout_seconds=60) == "Exit code 0\ndone"
        with pytest.raises(RefusedError, match="timeout_seconds is -1"):
            await client.run_command("true", timeout_seconds=-1)


async def test_command_pauses_conversation_deadline(node):
    async with open_client(node) as client, asyncio.timeout(0.1) as timeout:
        client.deadline = Deadline(timeout)
        assert await client.run_command("sleep 0.2; echo done") == "Exit code 0\ndone"
        timeout.reschedule(None)


async def test_check_timeout_starts_after_lock_is_acquired(node, monkeypatch):
    loop = asyncio.get_running_loop()
    read_clock = loop.time
    async with open_client(node) as client:
        sandbox = await node.load_sandbox()

        @asynccontextmanager
        async def acquire_lock_after_delay():
            monkeypatch.setattr(loop, "time", lambda: read_clock() + 3600)
            yield

        monkeypatch.setattr(sandbox, "acquire_check_lock", acquire_lock_after_delay)
        [check] = await client.environment.run_checks(["echo"], 60)

    assert check.exit_code == 0


async def test_paging_returns_every_line_of_shortened_output_once(node):
    async with open_client(node) as client:
        result = await client.run_command("seq 20000")
        command_id = extract_command_id(result)
        lines = []
        while "No output" not in (page := await client.read_output(command_id)):
            lines += page.splitlines()[1:-1]
        middle_page = await client.read_output(command_id, start_line=12345)

    assert "all 20000 lines" in result
    assert lines == [str(number) for number in range(1, 20001)]
    assert middle_page.startswith("Exit code 0\n12345\n")


async def test_long_line_is_wrapped_without_loss(node):
    async with open_client(node) as client:
        command_id = extract_command_id(await client.run_command("head -c 20000 /dev/zero | tr '\\0' @"))
        pages = [await client.read_output(command_id) for _ in range(5)]

    assert "".join(pages).count("@") == 20000


async def test_oldest_logs_are_evicted_beyond_size_limit(node, monkeypatch):
    monkeypatch.setattr(command_registry, "MAX_RETAINED_BYTES", 50_000)
    async with open_client(node) as client:
        command_ids = [extract_command_id(await client.run_command(f"seq {count}")) for count in (8000, 8001, 8002)]

        assert "of 8001" in await client.read_output(command_ids[1])
        with pytest.raises(RefusedError, match="old output expires"):
            await client.read_output(command_ids[0])


@pytest.mark.parametrize("plan_fields", [{"setup_commands": ["echo installing"]}])
async def test_observer_and_log_receive_masked_output(node):
    observer = RecordingObserver()
    command = "printf ${MY_TOKEN:0:8}; sleep 0.05; printf ${MY_TOKEN:8}"
    async with open_client(node, observer, pass_env=["MY_TOKEN"]) as client:
        logged_command = await client.environment.run_logged_command(command, 60)
        page = await client.read_output(logged_command.command_id)
        await client.environment.run_checks(["echo ok"], 60)

    assert page == "Exit code 0\n[secret]\n[Lines 1-1 of 1.]"
    assert observer.text == (
        f"<setup: echo installing>installing\n<end><command: {command}>[secret]<end><check: echo ok>ok\n<end>"
    )


@ALL_BACKENDS
async def test_background_server_is_reachable_until_stopped(node):
    async with open_client(node) as client:
        command_id, port = await client.start_server()

        assert await client.query_port(port) == "Exit code 0\npong"
        assert (await client.read_output(command_id)).startswith("Running")
        with pytest.raises(RefusedError, match="already running"):
            await client.run_command(SERVER_COMMAND, background=True)
        assert (await client.read_output(command_id, stop=True)).startswith("Stopped")
        assert "refused" in await client.query_port(port)


@ALL_BACKENDS
async def test_background_server_is_unreachable_from_other_environment(node):
    if not (await node.load_sandbox()).backend.guarantees[backend.NO_HOST_PORTS]:
        pytest.skip("the backend does not isolate ports")
    async with open_client(node) as owner, open_client(node) as other:
        _, port = await owner.start_server()
        await other.start_command("echo started; sleep 600")

        assert (await other.query_port(port)).startswith("Exit code 1")


@ALL_BACKENDS
async def test_host_ports_are_reachable_while_background_command_runs(node):
    def send_reply(_, writer):
        writer.write(b"host\n")
        writer.close()

    async with await asyncio.start_server(send_reply, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        async with open_client(node, host_ports=[port]) as client:
            await client.start_command("echo started; sleep 600")

            assert await client.query_port(port) == "Exit code 0\nhost"


async def test_wait_returns_exit_code_and_unread_output(node):
    async with open_client(node) as client:
        await client.run_command("mkfifo gate")
        command_id = await client.start_command("echo first; cat gate; exit 3")
        first_page = await client.read_output(command_id)
        await client.run_command("echo second > gate")
        second_page = await client.read_output(command_id, wait_seconds=60)

    assert first_page == "Running\nfirst\n[Lines 1-1 of 1.]"
    assert second_page == "Exit code 3\nsecond\n[Lines 2-2 of 2.]"


async def test_background_server_ends_before_checks_and_with_environment(node):
    async with open_client(node) as client:
        _, first_port = await client.start_server()
        [check] = await client.environment.run_checks([f": </dev/tcp/127.0.0.1/{first_port}"], 60)
        _, second_port = await client.start_server()

    assert "refused" in check.output
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", second_port)


@pytest.mark.parametrize("plan_fields", [{"setup_commands": ["echo generated > generated.txt"]}])
async def test_generated_files_remain_until_last_command_ends(node):
    async with open_client(node) as client:
        first_id = await client.start_command("echo first; sleep 600")
        second_id = await client.start_command("echo second; sleep 600")
        generated_file = client.environment.active_checkout.path / "generated.txt"

        await client.read_output(first_id, stop=True)
        assert generated_file.exists()
        assert client.environment.list_temporary_paths() == ["generated.txt"]
        await client.read_output(second_id, stop=True)
        assert not generated_file.exists()
