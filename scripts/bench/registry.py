"""The benchmarks by the name that `--only` selects, in the order in which they run."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from scripts.bench.harness import Harness
from scripts.bench.rows.candidates import measure_candidates
from scripts.bench.rows.concurrent import measure_concurrent_runs
from scripts.bench.rows.disk import measure_disk_use
from scripts.bench.rows.empty import measure_empty_tasks
from scripts.bench.rows.history import measure_history_replay
from scripts.bench.rows.hop import measure_hop_latency, measure_merge_chain
from scripts.bench.rows.kill import measure_repeated_calls
from scripts.bench.rows.makespan import measure_makespan
from scripts.bench.rows.memory import measure_cluster_memory
from scripts.bench.rows.repositories import measure_many_repositories
from scripts.bench.rows.startup import measure_startup
from scripts.bench.rows.tokens import measure_token_usage
from scripts.bench.rows.turns import measure_agent_turns
from scripts.bench.rows.verified import measure_verified_result
from scripts.bench.rows.waiting import measure_waiting_agents
from scripts.bench.table import ResultRow


class Benchmark(NamedTuple):
    """A table row. The docstring of `measure` is printed as its method, and `peers` are keys of `peers.PACKAGES`."""

    title: str
    measure: Callable[[Harness], Iterator[ResultRow]]
    peers: tuple[str, ...] = ()


DEFAULT_BENCHMARKS = {
    "verified": Benchmark("Time to a verified result", measure_verified_result, ("bernstein",)),
    "history": Benchmark("A real project's history replayed with its suite", measure_history_replay),
    "tokens": Benchmark(
        "Tokens sent and money spent on the real traces", measure_token_usage, ("langgraph", "mini-swe-agent")
    ),
    "turns": Benchmark("Agent turns at real context sizes, 32 at once", measure_agent_turns, ("langgraph",)),
    "kill": Benchmark("Paid calls repeated after `kill -9` in mid-task", measure_repeated_calls, ("langgraph",)),
    "empty": Benchmark("10,000 durable empty tasks", measure_empty_tasks, ("langgraph",)),
    "memory": Benchmark("Memory of a warm cluster after one task", measure_cluster_memory),
}
BENCHMARKS = DEFAULT_BENCHMARKS | {
    "hop": Benchmark("The hop between empty tasks", measure_hop_latency, ("langgraph", "agent-framework")),
    "chain": Benchmark("A chain of tasks that write, verify and merge", measure_merge_chain),
    "candidates": Benchmark("Concurrent candidates", measure_candidates),
    "concurrent": Benchmark("Concurrent runs on a warm cluster", measure_concurrent_runs),
    "disk": Benchmark("Disk use", measure_disk_use),
    "makespan": Benchmark("Makespan of task graphs", measure_makespan, ("langgraph", "agent-framework")),
    "repositories": Benchmark("Many repositories", measure_many_repositories),
    "start": Benchmark("Start-up", measure_startup, ("langgraph", "agent-framework")),
    "waiting": Benchmark("Agents that wait for a model", measure_waiting_agents, ("langgraph",)),
}
