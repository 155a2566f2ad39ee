"""Clients of the four interfaces that record the duration of each request."""

import asyncio
import inspect
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiohttp import ClientSession
from mcp import Client, StdioServerParameters
from yarl import URL

from scripts.bench.harness import CLI_PATH, Harness, log_progress
from scripts.bench.runners.trial import MODEL_NAME
from scripts.bench.table import MeasurementError, Sample

INTERFACES = CLI, PYTHON, MCP, PAGE = ("CLI", "Python", "MCP", "Page")
type Samples = dict[tuple[str, str], Sample]  # Milliseconds, by feature and interface.
type Operation = Callable[[], object]  # It may return an awaitable.


class Timer:
    """Records the duration of operations in `samples`, or the errors that they raise."""

    def __init__(self, harness: Harness) -> None:
        self.samples: Samples = {}
        self._harness = harness

    async def time_query(self, feature: str, interface: str, operation: Operation) -> None:
        """Time a read-only `operation` in every round, unless it is a command, which takes too long for that."""
        await self.time_operation(feature, interface, operation, 1 if interface == CLI else self._harness.repeats)

    async def time_operation(self, feature: str, interface: str, operation: Operation, round_count: int = 1) -> None:
        durations = []
        with self._record_error(feature, interface):
            for _ in range(round_count):
                start_time = time.perf_counter()
                await _run_operation(operation)
                durations.append(1000 * (time.perf_counter() - start_time))
            self.samples[feature, interface] = Sample(durations)

    async def time_first_model_call(self, feature: str, interface: str, operation: Operation) -> None:
        """Run `operation`, and record the time from its start to the first conversation that the model receives."""
        self._harness.get_request_stats(reset=True)
        with self._record_error(feature, interface):
            start_time = time.time()
            await _run_operation(operation)
            first_call_time = self._harness.get_request_stats().conversation_start_times[0]
            self.samples[feature, interface] = Sample([1000 * (first_call_time - start_time)])

    @contextmanager
    def _record_error(self, feature: str, interface: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.samples[feature, interface] = Sample(error=str(error)[:200] or type(error).__name__)
        log_progress(f"  {feature}, {interface}: {self.samples[feature, interface]}")


@dataclass(frozen=True)
class Clients:
    """The CLI, and connections to an MCP server and a page server, all in `directory`."""

    harness: Harness
    directory: Path
    mcp_client: Client
    http_session: ClientSession
    page_url: URL

    def run_command(self, *arguments: str | Path) -> None:
        self.harness.run_command([CLI_PATH, *arguments], self.directory)

    async def call_tool(self, tool_name: str, /, **arguments: Any) -> None:
        if (result := await self.mcp_client.call_tool(tool_name, arguments)).is_error:
            raise MeasurementError(str(result.content))

    async def request_page(self, path: str, body: object = None, /, **query: str | int) -> None:
        """Send a GET request to `path`, or a POST request if there is a `body`."""
        url = self.page_url.with_path(path, keep_query=True).update_query(query)
        async with self.http_session.request("GET" if body is None else "POST", url, json=body) as response:
            text = await response.text()
        if not response.ok:
            raise MeasurementError(text)

    async def load_page(self, run_id: str) -> None:
        """Fetch the document and the first update, which holds the whole run."""
        await self.request_page("/", run=run_id)
        url = self.page_url.with_path("/updates", keep_query=True).update_query(run=run_id)
        async with self.http_session.ws_connect(url, max_msg_size=0) as socket:
            await socket.receive_json()


@asynccontextmanager
async def connect_clients(
    harness: Harness, directory: Path, workspace_options: Sequence[str] = ()
) -> AsyncIterator[Clients]:
    """Start both servers in `directory`, with `workspace_options` if they serve a group."""
    mcp_arguments = ["mcp", *workspace_options, *build_run_options(harness)]
    mcp_server = StdioServerParameters(command=str(CLI_PATH), args=mcp_arguments, env=harness.environ, cwd=directory)
    with start_command(harness, directory, "ui", "--no-browser", *workspace_options) as page_process:
        assert page_process.stdout
        async with Client(mcp_server) as mcp_client, ClientSession() as http_session:
            page_url = URL((await asyncio.to_thread(page_process.stdout.readline)).decode().strip())
            yield Clients(harness, directory, mcp_client, http_session, page_url)


def build_run_options(harness: Harness) -> list[str]:
    return ["--model", MODEL_NAME, "--base-url", harness.url, "--budget-tokens", str(10**9), "--deliver", "none"]


@contextmanager
def start_command(harness: Harness, directory: Path, *arguments: str | Path) -> Iterator[subprocess.Popen[bytes]]:
    """Start a CLI command, and kill it at the end of the block."""
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([CLI_PATH, *arguments], cwd=directory, env=harness.environ, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


async def _run_operation(operation: Operation) -> None:
    if inspect.isawaitable(return_value := operation()):
        await return_value
