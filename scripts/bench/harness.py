"""Shared benchmark infrastructure: temporary directories, the scripted model, a warm cluster and runner processes."""

import asyncio
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil

from scripts.bench import peers
from scripts.bench.graphs import Graph
from scripts.bench.model import RequestStats
from scripts.bench.table import SWARM_RAY_NAME, Candidate, MeasurementError, Metrics, Trials
from swarm_ray.actors.host_client import HostClient, HostExitedError
from tests.conftest import make_isolated_environ

REPOSITORY_ROOT = Path(__file__).parents[2]
CLI_PATH = Path(sys.executable).with_name("swarm-ray")
BYTES_PER_MB = 1e6
TRIAL_TIMEOUT_SECONDS = 180
ISOLATION_VARIABLE = "BENCH_IS_ISOLATED"
TELEMETRY_OFF_ENVIRON = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "BERNSTEIN_TELEMETRY": "0",
    "BERNSTEIN_UPDATE_CHECK": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@dataclass(frozen=True)
class Runner:
    """A module of `scripts.bench.runners`. `peer` names its virtual environment, and is empty for swarm-ray."""

    name: str
    module: str
    peer: str = ""
    variant: str = ""
    repeat_fraction: float = 1


SWARM_RAY_RUNNER = Runner(SWARM_RAY_NAME, "swarm")
LANGGRAPH_GRAPH = Runner("LangGraph, graph", "langgraph", "langgraph", "graph")
LANGGRAPH_FUNCTIONAL = Runner("LangGraph, functional", "langgraph", "langgraph", "functional")
LANGGRAPH_AGENT = Runner("LangGraph, prebuilt agent", "langgraph", "langgraph", "agent")
AGENT_FRAMEWORK = Runner("Agent Framework", "agent_framework", "agent-framework")


class Harness:
    """Owns the model server and the warm cluster, and runs commands in an isolated environment."""

    def __init__(self, temporary_directory: Path, repeats: int, is_quick: bool, traces: Sequence[Path]) -> None:
        self.repeats = repeats
        self.is_quick = is_quick
        self.traces = traces
        self.repository: Path | None = None  # The project whose history is replayed, with `test_command` as its suite.
        self.test_command = ""
        self.agent_traces_path: Path | None = None
        self._temporary_directory = temporary_directory
        self.environ: dict[str, str] = (
            make_isolated_environ(temporary_directory) | TELEMETRY_OFF_ENVIRON | {"HOME": str(self.create_directory())}
        )
        self._host: HostClient | None = None
        self._host_pid = 0
        self._model_process = _start_piped_process(
            [sys.executable, "-m", "scripts.bench.model"], cwd=REPOSITORY_ROOT, env=self.environ
        )
        self.url = _read_line(self._model_process).strip()

    def close(self) -> None:
        self.stop_cluster()
        with self._model_process:
            self._model_process.kill()

    def select_size[T](self, full_size: T, quick_size: T) -> T:
        return quick_size if self.is_quick else full_size

    def run_trials(self, candidates: Sequence[Candidate]) -> Trials:
        return Trials(candidates, self.repeats, log_progress)

    def compare_runners(self, runners: Sequence[Runner], run_trial: Callable[[Runner], Metrics]) -> Trials:
        return self.run_trials(
            [Candidate(runner.name, partial(run_trial, runner), runner.repeat_fraction) for runner in runners]
        )

    def get_agent_traces_path(self) -> Path:
        """Return the value of `--agent-traces`. Raises `MeasurementError` if the option is missing."""
        if self.agent_traces_path is None:
            raise MeasurementError("it needs --agent-traces")
        return self.agent_traces_path

    def create_directory(self, file_count: int = 0) -> Path:
        """Create a directory with `file_count` distinct files of 1 KB, 100 per subdirectory."""
        directory = Path(tempfile.mkdtemp(dir=self._temporary_directory))
        for index in range(file_count):
            path = directory / f"d{index // 100}" / f"f{index}.txt"
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"{index:>63}\n" * 16, "ascii")
        os.sync()
        return directory

    def get_request_stats(self, *, reset: bool = False) -> RequestStats:
        _write_line(self._model_process, "reset" if reset else "")
        return RequestStats(**json.loads(_read_line(self._model_process)))

    def wait_for_requests(
        self, predicate: Callable[[RequestStats], bool], process: subprocess.Popen[Any]
    ) -> RequestStats:
        """Poll the request statistics until `predicate` holds, and return them.

        Raises `MeasurementError` if `process` exits or the trial times out first.
        """
        deadline = time.monotonic() + TRIAL_TIMEOUT_SECONDS
        while not predicate(stats := self.get_request_stats()):
            if process.poll() is not None or time.monotonic() > deadline:
                raise MeasurementError(f"only {stats.call_count} calls reached the model")
            time.sleep(0.1)
        return stats

    def start_cluster(self) -> None:
        """Start a warm cluster, as `swarm-ray up` does, unless one is running."""
        if self._host is None:
            self._host = HostClient.start_process(self.environ, is_warm=True)
            self._host.register_as_warm_host(self.environ)
            try:
                self._host_pid = asyncio.run(self._host.get_cluster()).pid
                asyncio.run(self._host.preload_actors())
            except HostExitedError as error:
                self.stop_cluster()
                raise MeasurementError(f"Ray did not start: {_get_last_line(str(error).encode())}") from None

    def stop_cluster(self) -> None:
        if self._host:
            self._host.close()
            self._host = None

    def build_runner_command(self, runner: Runner, spec: Mapping[str, Any]) -> list[str | Path]:
        python = peers.get_executable(runner.peer) if runner.peer else sys.executable
        spec_path = self.create_directory() / "trial.json"
        spec_path.write_text(json.dumps({"url": self.url, "variant": runner.variant, **spec}), "utf-8")
        return [
            "env",
            f"PYTHONPATH={REPOSITORY_ROOT}",
            python,
            "-m",
            f"scripts.bench.runners.{runner.module}",
            spec_path,
        ]

    def time_command(
        self, command: Sequence[str | Path], directory: Path, timeout: float = TRIAL_TIMEOUT_SECONDS
    ) -> float:
        """Return the seconds from the start of `command` to its successful exit."""
        start_time = time.perf_counter()
        self.run_command(command, directory, timeout)
        return time.perf_counter() - start_time

    def run_command(
        self, command: Sequence[str | Path], directory: Path, timeout: float = TRIAL_TIMEOUT_SECONDS
    ) -> str:
        """Return the stdout of `command`. Raises `MeasurementError` on a timeout or a nonzero exit code."""
        try:
            process = subprocess.run(
                command, cwd=directory, env=self.environ, input=b"", capture_output=True, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            raise MeasurementError(f"unfinished after {timeout:g} s") from None
        if process.returncode:
            raise MeasurementError(_get_last_line(process.stderr or process.stdout))
        return process.stdout.decode(errors="replace")

    @contextmanager
    def start_runner(
        self, runner: Runner, graph: Graph, file_count: int = 0, workspace: Path | None = None, **spec: Any
    ) -> Iterator[RunnerProcess]:
        """Yield a runner process that has finished its imports and warm-up, and waits for the start signal.

        It works in `workspace`, or else in a new directory of `file_count` files.
        """
        if not runner.peer:
            self.start_cluster()
        command = self.build_runner_command(runner, {"graph": graph, "warm_up": True, **spec})
        with (
            tempfile.TemporaryFile() as stderr_file,
            _start_piped_process(
                command, cwd=workspace or self.create_directory(file_count), env=self.environ, stderr=stderr_file
            ) as process,
        ):
            try:
                runner_process = RunnerProcess(process, stderr_file, 0 if runner.peer else self._host_pid)
                runner_process.read_marker("ready")
                self.get_request_stats(reset=True)
                yield runner_process
            finally:
                process.kill()


@dataclass
class RunnerProcess:
    """A started runner. `session_id` is the process session of its cluster, or 0 if it has none."""

    process: subprocess.Popen[bytes]
    stderr_file: IO[bytes]
    session_id: int

    def send_start_signal(self) -> None:
        _write_line(self.process, "go")

    def run_trial(self) -> float:
        """Run the trial and return its duration in seconds, as measured by the runner."""
        self.send_start_signal()
        return float(self.read_marker("seconds"))

    def read_marker(self, marker: str) -> str:
        """Read stdout up to the line `bench <marker> ...` and return its last word."""
        while line := _read_line(self.process):
            if line.startswith(f"bench {marker}"):
                return line.split()[-1]
        self.process.kill()
        self.stderr_file.seek(0)
        raise MeasurementError(_get_last_line(self.stderr_file.read()))

    def get_pss_bytes(self) -> float:
        return self._sum_over_processes(lambda process: process.memory_full_info().pss)

    def get_cpu_seconds(self) -> float:
        return self._sum_over_processes(lambda process: sum(process.cpu_times()[:4]))

    def list_processes(self) -> list[psutil.Process]:
        """Return the runner's process and those of its cluster."""
        processes = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid == self.process.pid or (self.session_id and os.getsid(process.pid) == self.session_id):
                    processes.append(process)
        return processes

    def _sum_over_processes(self, measure: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in self.list_processes():
            with suppress(psutil.Error, OSError):
                total += measure(process)
        return total


def wrap_in_namespaces(command: Sequence[str | Path]) -> list[str | Path]:
    """Wrap `command` so that it has only a loopback network and its descendants are killed when it exits."""
    user_options = ["--map-root-user"] if os.geteuid() else []
    namespaces = ["unshare", *user_options, "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    # The shell stays, as the namespace's first process, to reap orphans.
    return [*namespaces, "sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"; exit $?', "sh", *command]


def enter_namespaces(module: str) -> None:
    """Replace this process with `python -m module` under `wrap_in_namespaces`, unless it is already isolated."""
    if ISOLATION_VARIABLE not in os.environ:
        command = wrap_in_namespaces([sys.executable, "-m", module, *sys.argv[1:]])
        os.execvpe(command[0], list(map(str, command)), os.environ | {ISOLATION_VARIABLE: "1"})


def log_progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _start_piped_process(command: Sequence[str | Path], **options: Any) -> subprocess.Popen[bytes]:
    """Start `command` with unbuffered pipes, so that `select` sees every line."""
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, **options)


def _write_line(process: subprocess.Popen[bytes], line: str) -> None:
    assert process.stdin
    process.stdin.write(f"{line}\n".encode())


def _read_line(process: subprocess.Popen[bytes]) -> str:
    """Return the next line of stdout, or "" if the process has exited."""
    assert process.stdout
    if not select.select([process.stdout], [], [], TRIAL_TIMEOUT_SECONDS)[0]:
        raise MeasurementError(f"unfinished after {TRIAL_TIMEOUT_SECONDS} s")
    return process.stdout.readline().decode(errors="replace")


def _get_last_line(output: bytes) -> str:
    return (output.decode(errors="replace").strip() or "it exited with no output").splitlines()[-1][:200]
