"""The benchmark of model calls that are repeated after SIGKILL, and of the files after the restart."""

import asyncio
import os
import secrets
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from scripts.bench.coding_agents import LANGGRAPH, SWARM_RAY, build_agent_command
from scripts.bench.harness import CLI_PATH, TRIAL_TIMEOUT_SECONDS, Harness, Runner
from scripts.bench.table import MeasurementError, Metrics, ResultRow, Target, make_maximum_target
from scripts.bench.trace_model import get_task_name
from swarm_ray.actors.host_client import HostClient
from tests.scripted import RecordedRequest, ScriptedModel, make_tool_call

TASK_NAMES = [f"t{index}" for index in range(8)]
TURN_COUNT = 10
POLL_INTERVAL_SECONDS = 0.05


def measure_repeated_calls(harness: Harness) -> Iterator[ResultRow]:
    """8 conversations run at once. In each of 10 turns, a command appends two lines to the conversation's file. Twice,
    every process is stopped and then killed with SIGKILL, Ray's included, while four conversations wait for a reply and
    four are between the two lines of a command. The server still answers and counts those four calls, as a provider
    bills them, so no agent can repeat fewer than 8. We continue with `swarm-ray resume`. LangGraph's `create_agent`,
    with its SQLite checkpointer, is invoked again on the same threads. It has `durability="sync"`, its safest mode:
    by default its checkpoints lag behind a model this fast, and it repeats more. A file matches if it has the lines of
    each command in its conversation exactly once."""
    kill_count = harness.select_size(2, 1)
    trials = harness.compare_runners([SWARM_RAY, LANGGRAPH], partial(run_with_kills, harness, kill_count))
    target = Target("no more than LangGraph", lambda advantage: advantage >= 1, is_relative=True)
    yield trials.build_row(f"Repeated calls, of {len(TASK_NAMES) * (TURN_COUNT + 1)}", "repeated calls", target)
    title = f"Files that do not match their conversation, of {len(TASK_NAMES)}"
    yield trials.build_row(title, "mismatched files", make_maximum_target(0))


class KillScript:
    """Replies with one command a turn, and blocks each conversation at its kill point for `kill_index`.

    The conversations at even indexes of `TASK_NAMES` block in a model call. The others block in a command, which runs
    `sleep` with an argument that identifies the kill.
    """

    def __init__(self, kill_count: int) -> None:
        self.kill_index = 0
        self.blocked_call_count = 0
        self.reply_counts: Counter[tuple[str, int]] = Counter()
        self.sleep_arguments = [f"600.{secrets.randbelow(10**9)}" for _ in range(kill_count)]

    async def __call__(self, request: RecordedRequest) -> object:
        name = get_task_name(request)
        turn = request.turn
        task_index = TASK_NAMES.index(name)
        kill_turns = [1 + task_index // 2 + 4 * index for index in range(len(self.sleep_arguments))]
        sleep_command = ""
        if turn in kill_turns and task_index % 2:
            sleep_command = f"sleep {self.sleep_arguments[kill_turns.index(turn)]}; "
        elif turn in kill_turns:
            self.blocked_call_count += 1
            while self.kill_index <= kill_turns.index(turn):  # The benchmark increments it from another thread.
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
            self.blocked_call_count -= 1
        self.reply_counts[name, turn] += 1
        if turn >= TURN_COUNT:
            return "Done."
        command = f"echo start {turn} >> {name}-log.txt; {sleep_command}echo end {turn} >> {name}-log.txt"
        return make_tool_call("run_command", command=command)


def run_with_kills(harness: Harness, kill_count: int, runner: Runner) -> Metrics:
    """Run the conversations with `runner`, killing and resuming it `kill_count` times."""
    workspace = harness.create_directory()
    script = KillScript(kill_count)
    with ScriptedModel(script) as server:
        database = str(harness.create_directory() / "state.db")
        command = build_agent_command(harness, runner, server.url, TASK_NAMES, database=database)
        for kill_index in range(kill_count + 1):
            script.kill_index = kill_index
            run_until_kill_point(harness, runner, command, workspace, script)
            if not runner.peer:
                command = [CLI_PATH, "resume"]
    if len(script.reply_counts) != len(TASK_NAMES) * (TURN_COUNT + 1):
        raise MeasurementError(f"it made {len(script.reply_counts)} distinct calls")
    expected_text = "".join(f"start {turn}\nend {turn}\n" for turn in range(TURN_COUNT))
    texts = [(workspace / f"{name}-log.txt").read_text("utf-8") for name in TASK_NAMES]
    return {
        "repeated calls": script.reply_counts.total() - len(script.reply_counts),
        "mismatched files": sum(1 for text in texts if text != expected_text),
    }


def run_until_kill_point(
    harness: Harness, runner: Runner, command: Sequence[str | Path], workspace: Path, script: KillScript
) -> None:
    """Run `command`, and kill its processes once every conversation is blocked. After the last kill, let it exit."""
    session_ids = [] if runner.peer else [start_cluster_session(harness)]
    with subprocess.Popen(
        command,
        cwd=workspace,
        env=harness.environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        session_ids.append(process.pid)
        deadline = time.monotonic() + TRIAL_TIMEOUT_SECONDS
        try:
            while process.poll() is None and time.monotonic() < deadline:
                if release_and_count_blocked(script, list_session_processes(session_ids)) == len(TASK_NAMES):
                    return
                time.sleep(POLL_INTERVAL_SECONDS)
        finally:
            if process.returncode != 0:
                kill_processes(list_session_processes(session_ids))
                if not runner.peer:
                    harness.stop_cluster()
    if process.returncode or script.kill_index < len(script.sleep_arguments):
        raise MeasurementError(f"it exited with {process.returncode} after {script.kill_index} kills")


def start_cluster_session(harness: Harness) -> int:
    """Start the warm cluster unless it is running, and return the id of its process session."""
    harness.start_cluster()
    host = HostClient.find_warm_host(harness.environ)
    assert host
    return asyncio.run(host.get_cluster()).pid


def release_and_count_blocked(script: KillScript, processes: Sequence[psutil.Process]) -> int:
    """Kill each `sleep` of an earlier kill point in `processes`, and return the number of blocked conversations."""
    blocked_count = script.blocked_call_count
    for process in processes:
        with suppress(psutil.Error):
            match process.cmdline():
                case ["sleep", argument] if argument in script.sleep_arguments[: script.kill_index]:
                    process.kill()
                case ["sleep", argument] if argument in script.sleep_arguments:
                    blocked_count += 1
    return blocked_count


def list_session_processes(session_ids: Sequence[int]) -> list[psutil.Process]:
    """Return the processes of the sessions in `session_ids`, and their descendants in any session."""
    processes: list[psutil.Process] = []
    children_by_parent_id: dict[int, list[psutil.Process]] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) in session_ids:
                processes.append(process)
            else:
                children_by_parent_id.setdefault(process.ppid(), []).append(process)
    for process in processes:  # The loop also visits the children that it appends.
        processes.extend(children_by_parent_id.get(process.pid, ()))
    return processes


def kill_processes(processes: Sequence[psutil.Process]) -> None:
    """Send SIGSTOP and then SIGKILL to all `processes`, so that none can react to the exit of another."""
    for send_signal in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.Error):
                send_signal(process)
