"""Evidence levels, the tests that went from failing to passing, and the question to a model that changed nothing."""

import asyncio
import sys

import pytest

from swarm_ray.agent.tools.files import WriteFileTool
from swarm_ray.reporting.evidence import describe_evidence, summarize_evidence
from swarm_ray.reporting.result import Result
from swarm_ray.roles import base_checks
from swarm_ray.roles.attempt import NO_CHANGE_QUESTION
from swarm_ray.schema import events as ev
from swarm_ray.verification.evidence import Evidence, classify_evidence
from swarm_ray.verification.result_cache import RERUN_VARIABLE
from swarm_ray.verification.task_environment import TaskEnvironment
from swarm_ray.verification.test_reports import outcomes
from tests.helpers import make_write_call, select_turn_reply
from tests.in_process import start_run

__all__ = ["start_run"]

UNITTEST_COMMAND = f"{sys.executable} -m unittest"
BROKEN_APP = "def add(a, b):\n    return a - b\n"
FIXED_APP = "def add(a, b):\n    return a + b\n"
OLD = "test_old.py::test_a"
NEW = "test_new.py::test_b"


def make_check(outcome_by_id, command="pytest"):
    report = outcomes.build_test_report(outcomes.TestResult(*item) for item in outcome_by_id.items())
    return ev.CheckResult(command, 1 if report.failed else 0, tests=report)


def make_result(before, after, changed=("app.py",), old_code=None, **fields):
    return ev.AttemptResult(
        "base",
        "commit",
        checks=(make_check(after),),
        changed=changed,
        base_checks=(make_check(before),),
        old_code_checks=(make_check(old_code),) if old_code else (),
        **fields,
    )


def make_unittest_file(assertion):
    return f"import unittest, app\n\nclass Case(unittest.TestCase):\n    def test_add(self):\n        {assertion}\n"


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (make_result({OLD: "failed"}, {OLD: "passed"}), Evidence("tested", (OLD,))),
        (make_result({"test_old.py": "error"}, {OLD: "passed"}), Evidence("tested", (OLD,))),
        (make_result({OLD: "passed"}, {OLD: "passed"}), Evidence("regression")),
        # A test that an earlier failure kept from running is not listed.
        (make_result({OLD: "failed"}, {OLD: "passed", NEW: "passed"}), Evidence("tested", (OLD,))),
        (make_result({OLD: "failed"}, {OLD: "passed"}, ("app.py", "test_old.py")), Evidence("tested", (OLD,))),
        (
            make_result({OLD: "failed"}, {OLD: "passed"}, ("test_old.py",), approved_paths=("test_old.py",)),
            Evidence("self_tested", own_tests=(OLD,)),
        ),
        (
            make_result(
                {OLD: "passed"},
                {OLD: "passed", NEW: "passed"},
                ("app.py", "test_new.py"),
                {OLD: "passed", NEW: "failed"},
            ),
            Evidence("self_tested", own_tests=(NEW,)),
        ),
        (
            make_result({"m/pkg": "error"}, {"m/pkg::TestSum": "passed"}, ("sum.go",)),
            Evidence("tested", ("m/pkg::TestSum",)),
        ),
        (
            make_result({"m/pkg": "error"}, {"m/pkg::TestSum": "passed"}, ("sum.go", "sum_test.go")),
            Evidence("self_tested", own_tests=("m/pkg::TestSum",)),
        ),
        # The suite still has a known failure, and nothing else changed.
        (make_result({OLD: "failed"}, {OLD: "failed"}), Evidence("regression")),
        (ev.AttemptResult("base", "commit"), Evidence("none")),
        (ev.AttemptResult("base", "commit", checks=(ev.CheckResult("true", 0),)), Evidence(None)),
    ],
)
def test_evidence_is_classified_by_test_outcomes(result, expected):
    assert classify_evidence(result) == expected


@pytest.mark.parametrize(
    ("command", "changed_paths", "expected_level"),
    [
        ("test -f a.txt", ("a.txt",), "tested"),
        ("python app.py | grep 42", ("app.py",), "tested"),
        ("sh check.sh", ("app.py",), "tested"),
        ("python3 -u ./verify.py", ("verify.py", "app.py"), "self_tested"),
        ("make check", ("tests/a.c",), "self_tested"),
    ],
)
def test_check_without_report_is_classified_by_its_author(command, changed_paths, expected_level):
    checks = (ev.CheckResult(command, 0),)
    result = ev.AttemptResult("a", "b", checks=checks, changed=changed_paths, base_checks=(ev.CheckResult(command, 1),))

    assert classify_evidence(result).level == expected_level


async def run_tasks(start_run, tasks, server=None):
    run = await start_run({"tasks": tasks}, server)
    state = await run.wait_for_end()
    return Result.from_state(state, run.events, is_live=False), state


async def test_each_task_reports_its_evidence(start_run, workspace):
    tasks = [
        {"name": "tested", "command": "touch a", "verification_commands": "test -f a"},
        {"name": "later", "command": "touch b", "verification_commands": "test -f b", "blocked_by": "tested"},
        {"name": "locked", "command": "touch e", "verification_commands": "test -f e", "locks": "database"},
        {"name": "regression", "command": "touch c", "verification_commands": "true"},
        {"name": "unchecked", "command": "touch d"},
    ]

    result, state = await run_tasks(start_run, tasks)

    assert [task["evidence"] for task in result.as_dict()["tasks"]] == ["tested"] * 3 + ["regression", "none"]
    assert not result.tasks[-1].verified
    assert summarize_evidence(state) == ["Evidence: 3 tested, 1 regression, 1 none."]


@pytest.mark.parametrize(
    ("old_assertion", "new_assertion", "expected_level", "expected_text"),
    [
        ("assert app.add(2, 2) == 4", "pass", "tested", "1 existing test: test_old.py::Case::test_add"),
        ("pass", "assert app.add(2, 2) == 4", "self_tested", "1 self-written test: test_new.py::Case::test_add"),
        ("pass", "assert app.add(0, 0) == 0", "regression", "pass without the work too"),
    ],
)
async def test_tests_are_attributed_to_their_author(
    start_run, start_model_server, workspace, old_assertion, new_assertion, expected_level, expected_text
):
    (workspace / "app.py").write_text(BROKEN_APP)
    (workspace / "test_old.py").write_text(make_unittest_file(old_assertion))
    calls = [make_write_call("app.py", FIXED_APP), make_write_call("test_new.py", make_unittest_file(new_assertion))]
    server = start_model_server(lambda request: select_turn_reply(request, calls))
    task = {"name": "a", "description": "Fix add.", "verification_commands": UNITTEST_COMMAND}

    result, state = await run_tasks(start_run, [task], server)

    assert result.tasks[0].evidence == expected_level
    assert expected_text in describe_evidence(state.graph.tasks["a"])


async def test_test_that_fails_on_the_base_by_chance_is_not_evidence(start_run, workspace):
    (workspace / "app.py").write_text(FIXED_APP)
    assertion = f'import os; assert os.path.exists("a") or "{RERUN_VARIABLE}" in os.environ'
    (workspace / "test_old.py").write_text(make_unittest_file(assertion))
    task = {"name": "a", "command": "touch a", "verification_commands": UNITTEST_COMMAND}

    result, _ = await run_tasks(start_run, [task])

    assert result.tasks[0].evidence == "regression"


async def test_base_inspection_overlaps_first_write_and_does_not_see_it(start_run, start_model_server, monkeypatch):
    write_event = asyncio.Event()
    execute_call = WriteFileTool.execute_call
    run_checks = TaskEnvironment.run_checks

    async def signal_and_execute_call(*args):
        write_event.set()
        return await execute_call(*args)

    async def run_checks_after_write_call(*args):
        await write_event.wait()
        return await run_checks(*args)

    monkeypatch.setattr(WriteFileTool, "execute_call", signal_and_execute_call)
    monkeypatch.setattr(TaskEnvironment, "run_checks", run_checks_after_write_call)
    server = start_model_server(lambda request: select_turn_reply(request, make_write_call("a.txt")))
    task = {"name": "a", "description": "Write a.txt.", "verification_commands": "test -f a.txt"}

    result, _ = await run_tasks(start_run, [task], server)

    assert result.tasks[0].evidence == "tested"


async def test_check_that_never_ends_on_the_base_does_not_block_the_task(start_run, monkeypatch):
    monkeypatch.setattr(base_checks, "MIN_WAIT_SECONDS", 0)
    task = {"name": "a", "command": "touch a", "verification_commands": "test -f a || sleep 600"}

    result, _ = await run_tasks(start_run, [task])

    assert result.status == "succeeded"
    assert result.tasks[0].evidence is None


@pytest.mark.parametrize("makes_change", [False, True])
async def test_model_that_changes_nothing_is_asked_once(start_run, start_model_server, makes_change):
    def respond_to_request(request):
        return make_write_call("a.txt") if makes_change and NO_CHANGE_QUESTION in request.last else "Done."

    server = start_model_server(respond_to_request)
    task = {"name": "a", "description": "Write a.txt.", "verification_commands": "touch output.txt", "max_attempts": 1}

    result, state = await run_tasks(start_run, [task], server)

    assert result.status == "succeeded"
    assert server.requests[-1].text.count(NO_CHANGE_QUESTION) == 1
    assert state.graph.tasks["a"].latest_result.changed == (("a.txt",) if makes_change else ())
    assert result.tasks[0].unchanged is not makes_change
    assert ("The model changed nothing in: a." in result.warnings) is not makes_change
