import time
from types import SimpleNamespace

import pytest

from scripts.chaos import run_chaos
from scripts.chaos_workload import TOTAL_CALL_COUNT, PacedModel


@pytest.mark.timeout(400)
def test_killed_processes_cause_no_lost_or_repeated_work():
    stats = run_chaos(seed=3, kill_count=5)

    assert stats.kills.total() == 5
    assert +stats.faults == {}


@pytest.mark.parametrize(
    ("steps", "expected_count"),
    [
        ([0, 1, "kill", 1, "kill", 1, 2], 0),
        ([0, 1, 1], 1),
        ([0, 1, "kill", 1, 1], 1),
        ([0, 1, 2, "kill", 1, 2], 1),
    ],
)
async def test_each_kill_allows_one_repeat_of_latest_call(steps, expected_count):
    model = PacedModel()
    model.call_limit = TOTAL_CALL_COUNT
    kill_times = []

    for step in steps:
        if step == "kill":
            kill_times.append(time.time())
        else:
            await model.respond_to_request(SimpleNamespace(role="executor", task="0-0", turn=step))

    assert model.count_excess_calls(kill_times) == expected_count
