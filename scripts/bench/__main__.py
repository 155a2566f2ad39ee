"""Benchmark swarm-ray against its peers and print the results as Markdown. Progress goes to stderr.

Requires Linux, unshare, ip and uv. Peers are installed on first use; the benchmarks use only the loopback network.
"""

import argparse
import inspect
import json
import os
import platform
import re
import shlex
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import psutil

from scripts.bench import interfaces, peers
from scripts.bench.harness import ISOLATION_VARIABLE, Harness, enter_namespaces, log_progress
from scripts.bench.registry import BENCHMARKS, DEFAULT_BENCHMARKS, Benchmark
from scripts.bench.table import COMPARISON_HEADER, MeasurementError, ResultRow, Sample, render_comparison, render_table
from swarm_ray import __version__
from swarm_ray.sandbox import select_backend

METHOD = """\
A value is a median, with the range and the number of trials. Candidates alternate, and slow ones get fewer trials.
Ours is in bold. A ratio is how many times better than the best peer on its line we are; under 1, we lose.

Unless a row says otherwise, a trial is a new process in a new directory, and its imports and a warm-up of one task are
not timed. Our time is one `Swarm.arun` on a warm cluster: validation, the snapshot, the run, the final gate, delivery
and reading the result. Durability, the ledger and the sandbox are as by default; only slots and the budget are set.
A peer's time is building its graph and running it, with its durable store on. One scripted model, in a process of its
own on the same cores, serves every candidate. Our warm cluster idles while a peer runs."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench", description=__doc__)
    names = [*BENCHMARKS, "interfaces"]
    only_help = f"one of {', '.join(names)}; may be repeated (default: {', '.join(DEFAULT_BENCHMARKS)})"
    parser.add_argument("--only", action="append", choices=names, metavar="ROW", help=only_help)
    parser.add_argument("--repeats", type=int, metavar="N", help="trials of each candidate (default: 3)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, once: shows only that everything runs")
    agent_traces_help = 'JSON Lines of {"calls": [[tool output tokens, reply tokens, seconds]]}, one per conversation'
    parser.add_argument("--agent-traces", type=Path, metavar="FILE", help=agent_traces_help)
    parser.add_argument("--traces", type=Path, metavar="DIR", help="a directory of WfCommons traces, for makespan")
    parser.add_argument("--repository", type=Path, metavar="DIR", help="a git repository to replay, for history")
    parser.add_argument("--test-command", default="", metavar="COMMAND", help="the test suite of --repository")
    options = parser.parse_args()
    if options.repository and not options.test_command:
        parser.error("--repository needs --test-command")
    if options.agent_traces and not options.agent_traces.is_file():
        parser.error(f"--agent-traces must be a file, not {options.agent_traces}")
    if options.repeats is not None and options.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {options.repeats}")
    directory = options.traces
    options.only = options.only or list(DEFAULT_BENCHMARKS)
    options.traces = sorted(filter(is_trace_file, directory.glob("*.json"))) if directory else []
    if directory and not options.traces:
        parser.error(f"{directory} contains no .json file in the WfCommons format, schema 1.5")
    return options


def is_trace_file(path: Path) -> bool:
    try:
        return bool(json.loads(path.read_bytes())["workflow"]["specification"]["tasks"])
    except ValueError, LookupError, TypeError:
        return False


def describe_environment(peer_names: list[str]) -> str:
    """Return a Markdown list of the command, the hardware and the package versions."""
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8"))
    return "\n".join(
        [
            f"- Command: `{shlex.join(['python', '-m', 'scripts.bench', *sys.argv[1:]])}`",
            f"- Hardware: {len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}, "
            f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}; "
            f"load {os.getloadavg()[0]:.1f} at the start",
            f"- swarm-ray {__version__}, Ray {version('ray')}, {select_backend('auto').name} "
            f"(Python {platform.python_version()})",
            *(f"- {peers.describe_versions(peer)}" for peer in peer_names),
        ]
    )


def run_benchmark(harness: Harness, benchmark: Benchmark) -> str:
    """Return the table row of `benchmark`. A failure is reported in the row, after the results that preceded it."""
    result_rows: list[ResultRow] = []
    start_time = time.monotonic()
    log_progress(benchmark.title)
    try:
        result_rows.extend(benchmark.measure(harness))
    except Exception as error:
        if not isinstance(error, MeasurementError):
            traceback.print_exc()
        result_rows.append(ResultRow("Result", Sample(error=str(error) or type(error).__name__)))
    log_progress(f"  took {time.monotonic() - start_time:.0f} s")
    return render_comparison(benchmark.title, result_rows)


def print_comparison(harness: Harness, benchmarks: Mapping[str, Benchmark]) -> None:
    """Run `benchmarks`, print each table row as it ends, and then print the methods."""
    print(f"\n{render_table(COMPARISON_HEADER, ())}", flush=True)
    for benchmark in benchmarks.values():
        print(run_benchmark(harness, benchmark), flush=True)
    print(f"\n## Method\n\n{METHOD}\n")
    for name, benchmark in benchmarks.items():
        print(f"- **{name}**: {' '.join((inspect.getdoc(benchmark.measure) or '').split())}", flush=True)


def main() -> None:
    options = parse_arguments()
    benchmarks = {name: benchmark for name, benchmark in BENCHMARKS.items() if name in options.only}
    peer_names = sorted({peer for benchmark in benchmarks.values() for peer in benchmark.peers})
    if ISOLATION_VARIABLE not in os.environ:
        for peer in peer_names:
            peers.install_peer(peer)
    enter_namespaces("scripts.bench")
    title = "# Benchmarks (at tiny sizes, so the values mean nothing)" if options.quick else "# Benchmarks"
    print(title, describe_environment(peer_names), sep="\n\n")
    repeats = options.repeats or (1 if options.quick else 3)
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as temporary_directory,
        closing(Harness(Path(temporary_directory), repeats, options.quick, options.traces)) as harness,
    ):
        harness.repository = options.repository
        harness.test_command = options.test_command
        harness.agent_traces_path = options.agent_traces and options.agent_traces.resolve()
        if benchmarks:
            print_comparison(harness, benchmarks)
        if "interfaces" in options.only:
            print(f"\n{interfaces.measure_interfaces(harness)}", flush=True)


if __name__ == "__main__":
    main()
