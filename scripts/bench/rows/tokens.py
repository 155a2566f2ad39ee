"""The benchmark of token usage and cost on real conversation traces."""

import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from scripts.bench.coding_agents import LANGGRAPH, MINI_SWE_AGENT, SWARM_RAY, build_agent_command
from scripts.bench.harness import Harness, Runner
from scripts.bench.table import MeasurementError, Metrics, ResultRow, Target, make_speedup_target
from scripts.bench.trace_model import Trace, TraceReplay, TraceScript, load_traces, write_input_files
from tests.scripted import ScriptedModel

SAMPLE_SEED = 0
SAMPLE_SIZE = 32
MAX_SHORT_TRACE_CALLS = 40
INPUT_USD_PER_TOKEN = 3e-6
REPLAY_TIMEOUT_SECONDS = 900
LOWER_COST_TARGET = Target("a lower bill", lambda advantage: advantage > 1, is_relative=True)


def measure_token_usage(harness: Harness) -> Iterator[ResultRow]:
    """32 traces, drawn with seed 0, are replayed by `swarm-ray run`, LangGraph's `create_agent` and mini-swe-agent,
    each with its defaults. Long traces have over 40 calls. One scripted server counts each request and reply at 4
    characters a token. It bills input at $3 a million tokens, times 0.1 for a cache read and 1.25 for a write, and
    output at $15. Every agent gets the same cache, with breakpoints after the system prompt and the last message, and
    no expiry. The traces have sizes and no text: tool output is a file that is read, and what a reply has over 200
    tokens is a file that is written. The scripted model never asks again for output that was hidden from it. Long tool
    output is read in pages, so that every agent receives all of it. On the unpaged lines it is read with one call:
    mini-swe-agent then truncates it to 10,000 characters, swarm-ray to 23,000, and LangGraph not at all. No trace
    fills the context window, which is when mini-swe-agent would summarize. LangGraph's optional middleware for
    summaries and context editing is off, as by default."""
    traces = load_traces(harness.get_agent_traces_path())
    traces = random.Random(SAMPLE_SEED).sample(traces, min(SAMPLE_SIZE, len(traces)))
    if harness.is_quick:
        traces = [replace(trace, calls=trace.calls[:3]) for trace in traces[:2]]
    long_traces = list(filter(is_long_trace, traces))
    long_label = f"{len(long_traces)} long traces"
    unpaged_traces = [Trace(f"unpaged-{trace.name}", trace.calls, is_paged=False) for trace in long_traces]
    runners = [SWARM_RAY, LANGGRAPH, MINI_SWE_AGENT]
    with ThreadPoolExecutor() as executor:  # Nothing is timed, so the agents can share the cores.
        futures = {
            runner: executor.submit(replay_traces, harness, unpaged_traces + traces, runner) for runner in runners
        }
        trials = harness.compare_runners(runners, lambda runner: futures[runner].result())
    yield trials.build_row(f"{long_label}, million tokens", "long tokens", make_speedup_target(2))
    yield trials.build_row(f"{long_label}, $", "long cost", LOWER_COST_TARGET)
    yield trials.build_row(f"All {len(traces)}, million tokens", "all tokens")
    yield trials.build_row(f"All {len(traces)}, $", "all cost")
    yield trials.build_row(f"The {len(traces) - len(long_traces)} short ones, $", "short cost")
    yield trials.build_row("Long and unpaged, million tokens", "unpaged tokens")
    yield trials.build_row("Long and unpaged, $", "unpaged cost")


def is_long_trace(trace: Trace) -> bool:
    return len(trace.calls) > MAX_SHORT_TRACE_CALLS


def replay_traces(harness: Harness, traces: Sequence[Trace], runner: Runner) -> Metrics:
    """Run a task for each of `traces` with `runner`, and return the totals of `summarize_replays`."""
    workspace = harness.create_directory()
    write_input_files(traces, workspace)
    script = TraceScript(traces)
    if not runner.peer:
        harness.start_cluster()
    with ScriptedModel(script) as server:
        command = build_agent_command(harness, runner, server.url, list(script.replays))
        harness.run_command(command, workspace, REPLAY_TIMEOUT_SECONDS)
    if incomplete_names := [name for name, replay in script.replays.items() if not replay.is_complete]:
        raise MeasurementError(f"it did not complete {', '.join(incomplete_names)}")
    return summarize_replays(list(script.replays.values()))


def summarize_replays(replays: Sequence[TraceReplay]) -> Metrics:
    """Return the tokens, in millions, and the cost, in US dollars, of each group of `replays`."""
    paged_replays = [replay for replay in replays if replay.trace.is_paged]
    replays_by_group = {
        "long": [replay for replay in paged_replays if is_long_trace(replay.trace)],
        "short": [replay for replay in paged_replays if not is_long_trace(replay.trace)],
        "all": paged_replays,
        "unpaged": [replay for replay in replays if not replay.trace.is_paged],
    }
    metrics: dict[str, float] = {}
    for name, group in replays_by_group.items():
        metrics[f"{name} tokens"] = sum(replay.bill.tokens for replay in group) / 1e6
        metrics[f"{name} cost"] = sum(replay.bill.cost for replay in group) * INPUT_USD_PER_TOKEN
        metrics[f"{name} tool output"] = sum(replay.received_output_tokens for replay in group) / 1e6
    return metrics
