import operator

import pytest

from scripts.bench import graphs
from scripts.bench.__main__ import run_benchmark
from scripts.bench.graphs import Node
from scripts.bench.interfaces import render_interface_table
from scripts.bench.queue_simulation import simulate_merge_queue
from scripts.bench.registry import Benchmark
from scripts.bench.table import (
    SWARM_RAY_NAME,
    Candidate,
    MeasurementError,
    ResultRow,
    Sample,
    Trials,
    combine_samples,
    make_makespan_target,
    make_maximum_target,
    make_speedup_target,
    render_comparison,
)
from scripts.bench.workload import Workload
from swarm_ray.schema.plan import Plan


def test_seed_determines_graph():
    graph = graphs.build_skewed_graph(50, 7, seed=3)

    assert graph == graphs.build_skewed_graph(50, 7, seed=3)
    assert graph != graphs.build_skewed_graph(50, 7, seed=4)


def test_chain_links_each_task_to_its_predecessor():
    assert [node.parents for node in graphs.build_chain(3)] == [(), ("t0",), ("t1",)]


def test_lower_bound_is_critical_path_or_work_per_slot():
    graph = [Node("a", (), 1), Node("b", ("a",), 4), Node("c", ("a",), 3), Node("d", (), 4)]
    assert [graphs.compute_lower_bound(graph, slots) for slots in (1, 2, 8)] == [12, 6, 5]


def test_ideal_makespan_is_shorter_with_known_durations():
    graph = [Node("a", (), 1), Node("b", (), 1), Node("long", (), 2)]
    assert graphs.simulate_ideal_makespan(graph, 2) == 2
    assert graphs.simulate_ideal_makespan(graph, 2, use_durations=False) == 3


@pytest.mark.parametrize("seed", range(10))
def test_ideal_makespan_is_within_list_scheduling_bounds(seed):
    graph = graphs.scale_durations(graphs.build_skewed_graph(60, 12, seed), 8, 4)
    assert graphs.compute_lower_bound(graph, 8) == pytest.approx(4)
    assert 4 - 1e-9 <= graphs.simulate_ideal_makespan(graph, 8) <= 8
    assert graphs.simulate_ideal_makespan(graph, 60) == pytest.approx(graphs.compute_lower_bound(graph, 60))


def test_trace_is_parsed_in_topological_order():
    specified_tasks = [{"id": "late", "parents": ["early"]}, {"id": "early", "parents": []}]
    executed_tasks = [{"id": "early", "runtimeInSeconds": 2}, {"id": "late", "runtimeInSeconds": 5}]
    trace = {"workflow": {"specification": {"tasks": specified_tasks}, "execution": {"tasks": executed_tasks}}}
    assert graphs.parse_trace(trace) == [Node("t0", (), 2), Node("t1", ("t0",), 5)]


def test_estimates_are_included_only_on_request():
    graph = graphs.scale_durations([Node("a", (), 1)], 8, 3)

    [with_estimate] = Plan(tasks=graphs.convert_to_tasks(graph, include_estimates=True)).tasks
    [without_estimate] = Plan(tasks=graphs.convert_to_tasks(graph, include_estimates=False)).tasks

    assert with_estimate.estimated_seconds == 3
    assert without_estimate.estimated_seconds is None
    assert without_estimate.description == "wait=3.000000"


def test_trials_alternate_order_and_honor_repeat_fraction():
    order = []
    candidates = [
        Candidate(name, lambda name=name: order.append(name) or {}, repeat_fraction)
        for name, repeat_fraction in (("a", 1), ("b", 2 / 3))
    ]
    Trials(candidates, 3, print)
    assert order == ["a", "b", "b", "a", "a"]


def test_failed_peer_has_no_sample_and_verdict_is_unknown():
    remaining_metrics = [{"rate": 1}]

    def fail_on_second_trial():
        if not remaining_metrics:
            raise MeasurementError("it broke | badly")
        return remaining_metrics.pop()

    trials = Trials(
        [Candidate(SWARM_RAY_NAME, lambda: {"rate": 100}), Candidate("peer", fail_on_second_trial)], 2, print
    )
    row = trials.build_row("Rate", "rate", make_speedup_target(5), higher_is_better=True)
    assert row.advantage is None
    assert row.verdict == "unknown"
    assert r"peer: not measured: it broke \| badly" in render_comparison("Work", [row])


def test_advantage_is_relative_to_best_peer_and_loss_is_labeled():
    peers = {"low": Sample([2]), "high": Sample([8, 9, 100])}
    rate = ResultRow("Rate", Sample([18]), peers, make_speedup_target(5), higher_is_better=True)
    delay = ResultRow("Delay", Sample([4]), peers, make_maximum_target(4))
    assert rate.advantage == 2
    assert rate.verdict == "**missed**"
    assert delay.advantage == 0.5
    assert delay.verdict == "met"
    _, title, measured, targets, verdicts, _ = render_comparison("Work", [rate, delay]).split("|")
    assert title == " Work "
    assert measured.startswith(" Rate: **18 (n=1)**; low: 2 (n=1); high: 9 (8 to 100, n=3)<br>Delay: ")
    assert measured.endswith("; 0.50x, we lose ")
    assert targets == " 5x<br>at most 4 "
    assert verdicts == " 2.00x: **missed**<br>met "


def test_makespan_target_is_relaxed_only_to_ideal_ratio():
    assert [make_makespan_target(1.03, ideal).is_met(1.1) for ideal in (1.0, 1.08, 1.095)] == [False, False, True]


def test_combined_sample_propagates_error():
    assert str(combine_samples(Sample([3]), Sample(error="no Ray"), operator.sub)) == "not measured: no Ray"


def test_failed_benchmark_keeps_its_earlier_results():
    def measure_partially(_):
        yield ResultRow("First", Sample([1]))
        raise OSError("no disk")

    table_row = run_benchmark(None, Benchmark("Work", measure_partially))

    assert "First: **1 (n=1)**<br>Result: **not measured: no disk**" in table_row


def test_workload_bounds_are_scaled_and_include_one_suite_run(tmp_path):
    traces_path = tmp_path / "traces.jsonl"
    traces_path.write_text("".join(f'{{"calls": [[1, 1, {seconds}]]}}\n' for seconds in (100, 100, 200, 900)))

    workload = Workload.from_traces(traces_path, task_count=3, slots=2, time_scale=100)

    assert workload.compute_lower_bound() == 2 + workload.suite_seconds
    assert workload.simulate_ideal_duration() == 3 + workload.suite_seconds


@pytest.mark.parametrize(
    ("blockers", "expected_seconds"),
    [({"a": [], "b": [], "c": []}, 13), ({"a": [], "b": ["a"], "c": ["b"]}, 36)],
)
def test_simulated_queue_overlaps_only_independent_tasks(blockers, expected_seconds):
    assert simulate_merge_queue(blockers, {"a": 1, "b": 2, "c": 3}, suite_seconds=10) == expected_seconds


def test_interface_table_has_one_row_for_each_feature():
    small_samples = {("Status", "CLI"): Sample([400]), ("Status", "Page"): Sample([1, 2, 9])}
    large_samples = {("Status", "CLI"): Sample([1200.4]), ("Status", "Page"): Sample(error="no run")}

    header, _, row = render_interface_table(small_samples, large_samples).splitlines()

    assert header == "| Feature | CLI | Python | MCP | Page |"
    assert row == "| Status | 400 / 1,200 |  |  | 2 / failed: no run |"
