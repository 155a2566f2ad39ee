import json
import sqlite3
from contextlib import closing

import pytest

from swarm_ray import Swarm
from swarm_ray.api.state_access import TrustedStateDirectory
from swarm_ray.blackboard import queries
from swarm_ray.reporting.event_text import describe_event
from swarm_ray.reporting.report import MAX_TASKS, build_report, render_markdown, save_report
from swarm_ray.reporting.run_clock import compute_active_seconds
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Plan, Task
from swarm_ray.schema.settings import Settings
from swarm_ray.store import StateDirectory

MARKUP_TEXT = 'a"]\x1b[2J<img src=x> | ![x](y) ```'


@pytest.fixture
def store_run(workspace):
    def create_run(tasks, *events, **plan):
        state_directory = TrustedStateDirectory.from_workspace(workspace)
        run = state_directory.allocate_run_directory()
        started = ev.Started(run.id, Plan(**plan), Settings(), "base", "")
        with state_directory.acquire_lock():
            state_directory.create_run(run, [started, ev.TasksAdded(tuple(tasks)), *events])
        return Swarm(workspace=workspace).open()

    return create_run


def test_failed_run_with_verified_task_is_partial_success_with_unrun_gate(store_run):
    attempt_result = ev.AttemptResult("base", "base", checks=(ev.CheckResult("true", 0),))
    events = (ev.Claimed("a", 1), ev.Completed("a", 1, attempt_result), ev.Failed("b", "No."), ev.Ended("failed"))
    report = build_report(store_run([Task(name="a"), Task(name="b")], *events, verification_commands=["make test"]))
    assert report["verdict"] == "partial success"
    assert report["left"] == ["b"]
    assert [check["passed"] for check in report["acceptance"]["measured"]] == [None]


@pytest.fixture
def environ(cold_environ):
    return cold_environ


def test_work_after_partial_delivery_is_reported_undelivered(store_run, run_cli):
    first = ev.Published("a", "base", "one")
    second = ev.Published("b", "one", "two")
    run = store_run([], first, ev.Delivered("one", "base", "one", ("a",)), second, ev.Ended("failed"))
    assert run.result().delivered is None
    assert build_report(run)["delivered"] is False
    assert "Only part of its work" in queries.render_follow_up_context(run.state)
    output = run_cli("status").stdout
    assert "is not delivered" in output
    assert "apply --partial" in output
    assert "partly" in run_cli("runs").stdout
    branched = store_run([], first, ev.Delivered("one", "base", "one", ("a",), "swarm/x"), ev.Ended("succeeded"))
    assert "NOT in the workspace" in queries.render_follow_up_context(branched.state)


def test_detached_run_is_not_reported_as_paused(store_run, run_cli):
    (run := store_run([])).job_handle_path.write_text("{}")
    for output in (run_cli("status").stdout, run_cli("cancel").stderr):
        assert "may still be running" in output
        assert "swarm-ray resume" in output
        assert "paused" not in output
    assert "may still be running" in build_report(run)["reason"]


def test_clean_keeps_unreadable_run_and_setup_layers(store_run, run_cli, workspace):
    damaged = store_run([])
    old = store_run([], ev.Ended("succeeded"))
    with closing(sqlite3.connect(damaged.directory.database_path)) as database, database:
        database.execute("UPDATE events SET event = ?", [b"{"])
    (workspace / ".swarm/sandbox/layers/one").mkdir(parents=True)
    cleanup = json.loads(run_cli("clean", "--keep", 0, "--json").stdout)
    assert cleanup["removed"] == [old.id]
    assert cleanup["unreadable"] == [damaged.id]
    assert (StateDirectory.from_workspace(workspace).sandbox_directory / "layers/one").exists()


def test_best_loop_iteration_is_closest_to_exit_condition(store_run):
    events = []
    for epoch, metrics in enumerate([{"rmse": 9.0}, {"rmse": 6.0}, {}, {"rmse": 7.0}], 1):
        events += [
            ev.Claimed("fit", epoch),
            ev.Returned("fit", epoch, "iterated", ev.AttemptResult("", "", metrics=metrics)),
        ]
    run = store_run([Task(name="fit", task_type="loop", exit_condition="rmse < 5")], *events)
    assert "best iteration 2/4" in render_markdown(run)


def test_report_escapes_untrusted_text(store_run):
    events = (ev.Failed(MARKUP_TEXT, MARKUP_TEXT), ev.Noted(MARKUP_TEXT, by="leader"), ev.Ended("failed"))
    run = store_run([Task(name=MARKUP_TEXT)], *events, goal=MARKUP_TEXT)
    text = render_markdown(run)
    assert not any(markup in text for markup in ("\x1b", "![x]", "J<img"))
    assert text.count("```") == 2
    assert build_report(run)["mermaid"].count('"') == 2
    assert not any("\x1b" in describe_event(event) for event in events)


def test_report_headings_use_goal_language(store_run):
    assert render_markdown(store_run([], ev.Ended("succeeded"), goal="写一个网站")).startswith("# 报告: 成功")


def test_large_report_is_bounded_and_lists_failures_first(store_run):
    run = store_run([Task(name=str(index)) for index in range(3000)], ev.Failed("2999", "No."), ev.Ended("failed"))
    save_report(run)
    report = json.loads((run.directory.path / "report.json").read_bytes())
    assert len(report["tasks"]) == MAX_TASKS
    assert report["tasks"][0]["name"] == "2999"
    assert report["counts"]["pending"] == 2999
    assert (run.directory.path / "report.md").stat().st_size < 30_000


def test_active_seconds_exclude_pauses():
    resumed = [ev.Resumed(Plan(), Settings(), at=at) for at in (0, 100)]
    assert (
        compute_active_seconds([resumed[0], ev.Ended("paused", at=2), resumed[1], ev.Ended("succeeded", at=103)]) == 5
    )
