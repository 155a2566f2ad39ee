"""Admission of checks by their measured CPU demand, and the clock that excludes waits for a core."""

import os

import pytest

from swarm_ray.blackboard import liveness
from swarm_ray.blackboard.liveness import LivenessTracker
from swarm_ray.core.cpu_admission import CpuAdmission, CpuRequest
from swarm_ray.sandbox.cpu_monitor import MAX_SLOWDOWN, CpuMeter
from swarm_ray.schema.cpu_usage import CpuUsage

CPU_BOUND_USAGE = CpuUsage(cores=1, recent_cores=1, seconds=60)
IDLE_USAGE = CpuUsage(cores=0.01, recent_cores=0.01, seconds=60)


def make_admission(**usage_by_command):
    """Return a `CpuAdmission` that has measured each command of `usage_by_command`."""
    admission = CpuAdmission()
    for command, usage in usage_by_command.items():
        add_requests(admission, "first", [command])
        admission.remove_request(("first", 0), usage)
    return admission


def add_requests(admission, owner, commands, node_id="node", **fields):
    for index, command in enumerate(commands):
        admission.add_request((owner, index), CpuRequest(node_id, 2, command, **fields))


def list_admitted(admission, owner):
    return [index for (name, index), request in admission.requests.items() if name == owner and request.is_admitted]


def test_cpu_bound_suites_start_in_order_one_for_each_core():
    admission = make_admission(suite=CPU_BOUND_USAGE)

    add_requests(admission, "a", ["suite"] * 8)
    assert list_admitted(admission, "a") == [0, 1]
    admission.remove_request(("a", 1), CPU_BOUND_USAGE)
    assert list_admitted(admission, "a") == [0, 2]


def test_full_node_delays_no_idle_trivial_or_new_check_and_no_other_node():
    admission = make_admission(suite=CPU_BOUND_USAGE, sleep=IDLE_USAGE, trivial=CpuUsage())
    add_requests(admission, "a", ["suite"] * 8)

    add_requests(admission, "b", ["sleep"] * 8 + ["trivial", "new"])
    add_requests(admission, "c", ["suite"], node_id="other")

    assert list_admitted(admission, "b") == list(range(10))
    assert list_admitted(admission, "c") == [0]


def test_first_sample_of_idle_command_admits_its_other_runs():
    admission = make_admission()
    add_requests(admission, "a", ["sleep"] * 8)
    assert list_admitted(admission, "a") == [0, 1]

    admission.record_usage(("a", 0), CpuUsage(0.01, 0.01, 0.3))

    assert list_admitted(admission, "a") == list(range(8))


def test_background_checks_start_last_and_delay_no_other_check():
    admission = make_admission(suite=CPU_BOUND_USAGE)
    add_requests(admission, "mutants", ["suite"] * 3, is_background=True)
    add_requests(admission, "queue", ["suite"] * 3)
    assert list_admitted(admission, "queue") == [0, 1]

    admission.remove_request(("mutants", 0))
    admission.remove_request(("mutants", 1))
    admission.remove_request(("queue", 0))
    assert list_admitted(admission, "mutants") == []
    admission.remove_owner("queue")
    assert list_admitted(admission, "mutants") == [2]


def test_early_failure_does_not_lower_estimate():
    admission = make_admission(suite=CPU_BOUND_USAGE)
    add_requests(admission, "a", ["suite"] * 8)

    admission.remove_request(("a", 0), CpuUsage())

    assert list_admitted(admission, "a") == [1, 2]


def test_check_in_endless_loop_stops_delaying_others():
    admission = make_admission(suite=CPU_BOUND_USAGE)
    add_requests(admission, "a", ["suite"] * 3)

    admission.record_usage(("a", 0), CpuUsage(1, 1, 300))

    assert list_admitted(admission, "a") == [0, 1, 2]


@pytest.mark.parametrize(
    ("runnable_count", "received_cores", "expected_seconds", "expected_cores"),
    [(0, 0, 100, 0), (1, 1, 100, 1), (1, 0.25, 25, 1), (8, 2, 100, 2), (8, 0.5, 25, 2), (1, 0, 100 / MAX_SLOWDOWN, 0)],
)
def test_meter_excludes_only_waits_that_other_processes_cause(
    runnable_count, received_cores, expected_seconds, expected_cores
):
    meter = CpuMeter(cpu_count=2)

    for second in range(1, 101):
        meter.add_sample(1, runnable_count, second * received_cores)

    assert meter.usage.seconds == pytest.approx(expected_seconds)
    assert meter.usage.cores == pytest.approx(expected_cores)


def count_ticks_until_expiry(tracker):
    return next(tick_count for tick_count in range(1, 10_000) if tracker.advance_tick(20))


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")  # noqa: PTH112
def test_runnable_worker_keeps_its_session_up_to_a_limit():
    assert count_ticks_until_expiry(LivenessTracker()) == 21
    assert count_ticks_until_expiry(LivenessTracker(local_pid=os.getpid())) == 21 + liveness.MAX_SILENCE_TICKS


def test_late_heartbeat_extends_timeout():
    tracker = LivenessTracker()
    for _ in range(liveness.EXPECTED_SILENCE_TICKS + 3):
        tracker.advance_tick(20)

    tracker.record_heartbeat()

    assert count_ticks_until_expiry(tracker) == 21 + 3 * liveness.LATENESS_FACTOR
