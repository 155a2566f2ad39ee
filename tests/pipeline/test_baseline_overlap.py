"""When tasks start relative to the baseline."""

import pytest

from swarm_ray.pipeline import baseline_overlap
from swarm_ray.schema import events as ev
from tests.helpers import filter_events

TASK = {"name": "write", "command": "touch a.txt"}


@pytest.fixture(autouse=True)
def remove_startup_delay(monkeypatch):
    monkeypatch.setattr(baseline_overlap, "STARTUP_SECONDS", 0)


@pytest.mark.parametrize("key", ["test_command", "verification_commands"])
async def test_task_runs_during_slow_baseline_and_gate_waits_for_it(start_run, key):
    run = await start_run({"tasks": [TASK], key: "test -f a.txt || sleep 3600"})

    await run.wait_until(lambda: "execute/0" in run.state.records)

    assert run.state.graph.tasks["write"].status == "completed"
    assert "baseline/0" not in run.state.records
    assert [event.phase for event in filter_events(run, ev.PhaseStarted)] == ["baseline", "execute"]


async def test_baseline_that_ends_after_tasks_start_still_reports_its_failure(run_to_end):
    result = await run_to_end(None, {"tasks": [TASK], "test_command": "test -f a.txt || { sleep 1; exit 1; }"})

    assert result.status == "succeeded", result.reason
    assert [notice for notice in filter_events(result, ev.Noticed) if notice.key == "suite baseline"]


async def test_task_waits_for_baseline_that_can_reach_network(run_to_end):
    result = await run_to_end(None, {"tasks": [TASK], "test_command": "test -f a.txt || sleep 1"}, network=True)

    [baseline_record] = [event for event in filter_events(result, ev.Recorded) if event.key == "baseline/0"]
    [claim] = filter_events(result, ev.Claimed)
    assert result.events.index(baseline_record) < result.events.index(claim)


@pytest.mark.parametrize(
    "plan_fields",
    [
        {"verification_commands": ["no-such-program"], "test_command": "sleep 3600"},
        {"verification_commands": ["no-such-program", "sleep 1"]},
    ],
)
async def test_missing_program_ends_run_before_any_task_despite_slow_check(run_to_end, plan_fields):
    result = await run_to_end(None, {"tasks": [TASK]} | plan_fields)

    assert result.status == "failed"
    assert "needs `no-such-program`" in result.reason
    assert not filter_events(result, ev.Claimed)
