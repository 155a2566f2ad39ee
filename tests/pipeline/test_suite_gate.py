"""The test suite at the final gate: detection, baselines and comparison by outcome."""

import pytest

from swarm_ray.blackboard import queries
from swarm_ray.core.replan import retry_failed_tasks
from swarm_ray.core.state import RunState
from swarm_ray.pipeline.suite_detection import list_test_commands
from swarm_ray.schema import events as ev
from swarm_ray.schema.plan import Plan, Task
from swarm_ray.schema.settings import Settings
from tests.helpers import APPROVE_REVIEW_CALL, filter_events, filter_requests, make_write_call, select_turn_reply
from tests.scripted import make_tool_call

SUITE_COMMAND = "python3 -m unittest"
SOURCE = "def add(a, b):\n    return a + b\n\n\ndef negate(a):\n    return -a\n"
EXTENDED_SOURCE = f"{SOURCE}\n\nVERSION = 2\n"
BROKEN_SOURCE = EXTENDED_SOURCE.replace("a + b", "a - b")
SKIPPING_SOURCE = EXTENDED_SOURCE.replace("return a + b", "raise __import__('unittest').SkipTest('later')")
PASSING_TESTS = """import unittest

import calc


class CalcTest(unittest.TestCase):
    def test_add(self):
        self.assertEqual(calc.add(1, 2), 3)

    def test_negate(self):
        self.assertEqual(calc.negate(1), -1)
"""
FAILING_TESTS = "".join(f"\n    def test_known_{index}(self):\n        self.fail()\n" for index in range(4))
NEW_TEST = """import unittest

import calc


class VersionTest(unittest.TestCase):
    def test_version(self):
        self.assertEqual(calc.VERSION, 2)
"""
VERSION_TASK = {"name": "version", "description": "Add VERSION.", "verification_commands": "grep VERSION calc.py"}


@pytest.fixture
def project(workspace):
    """Provide a workspace whose suite has two passing and four failing tests."""
    (workspace / "calc.py").write_text(SOURCE)
    (workspace / "test_calc.py").write_text(PASSING_TESTS + FAILING_TESTS)
    return workspace


def make_script(source, *, fixed_source=None, final_checks=()):
    """Return a script whose planned task writes `source`. Without `fixed_source`, the leader declines to fix it."""

    def respond_to_request(request):
        if request.role == "executor":
            content = source if request.task == "version" else fixed_source
            return select_turn_reply(request, make_write_call("calc.py", content))
        if "dag_create" in request.tools:
            return make_tool_call("dag_create", tasks=[VERSION_TASK], verification_commands=list(final_checks))
        if "diagnose" in request.tools:
            return make_tool_call("diagnose", failure="logic", hypothesis="add is wrong.", retry=bool(fixed_source))
        return APPROVE_REVIEW_CALL if "submit_review" in request.tools else "Nothing to add."

    return respond_to_request


def make_state(*tasks, plan=None, settings=None):
    state = RunState()
    state.emit_event(ev.Started("run", plan or Plan(), settings or Settings(), "snapshot", ""))
    state.graph.add_tasks(tasks, "user")
    return state


async def test_goal_succeeds_with_known_failures_and_lists_them(project, run_to_end, start_model_server):
    server = start_model_server(make_script(EXTENDED_SOURCE))

    result = await run_to_end(server, goal="Add VERSION.", answer="yes")

    assert result.status == "succeeded", result.reason
    [warning] = result.as_dict()["warnings"]
    assert all(f"test_known_{index}" in warning for index in range(4))
    assert "2 tests pass, 4 fail" in filter_requests(server, "leader")[0].text
    blueprint = filter_events(result, ev.Asked)[0].question
    assert "before the work: 2 passed, 4 failed, 0 skipped\n" in blueprint
    assert "test_known_3" in blueprint


async def test_suite_gates_goal_whose_plan_omits_it(project, run_to_end, start_model_server):
    result = await run_to_end(start_model_server(make_script(BROKEN_SOURCE)), goal="Add VERSION.", yes=True)

    assert result.status == "failed"
    assert "test_add" in result.reason
    assert "breaks the test suite" in result.reason
    assert not filter_events(result, ev.Merged)


async def test_empty_test_command_disables_detection(project, run_to_end, start_model_server):
    server = start_model_server(make_script(BROKEN_SOURCE))

    result = await run_to_end(server, goal="Add VERSION.", yes=True, test_command="")

    assert result.status == "succeeded"


async def test_fix_task_is_judged_by_outcome(project, run_to_end, start_model_server):
    (project / "new_test.txt").write_text(NEW_TEST)
    server = start_model_server(make_script(SOURCE, fixed_source=EXTENDED_SOURCE))
    task = {"name": "test", "command": "cp new_test.txt test_version.py"}

    result = await run_to_end(server, {"tasks": [task], "test_command": SUITE_COMMAND})

    assert result.status == "succeeded", result.reason
    assert [(task.name, task.attempts) for task in result.tasks] == [("test", 1), ("fix round 1", 1)]


async def test_concurrent_fix_tasks_keep_known_failures_in_merge_queue(project, start_run):
    run = await start_run({"tasks": [{"name": "empty", "command": "true"}], "test_command": SUITE_COMMAND})
    tasks = [Task(name=name, command=f"touch {name}.txt", verification_commands=SUITE_COMMAND) for name in "ab"]
    run.state.graph.add_tasks(tasks, "leader", "fix")

    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert not filter_events(run, ev.Returned)


@pytest.mark.parametrize(
    ("final_checks", "expected_status"),
    [
        ([f"{SUITE_COMMAND} -v", "true"], "succeeded"),
        ([f"{SUITE_COMMAND} -v", "false"], "failed"),
        ([f"{SUITE_COMMAND} -k test_known_0"], "failed"),
    ],
)
async def test_leader_check_keeps_known_failures_only_if_it_runs_whole_suite(
    project, run_to_end, start_model_server, final_checks, expected_status
):
    server = start_model_server(make_script(EXTENDED_SOURCE, final_checks=final_checks))

    result = await run_to_end(server, goal="Add VERSION.", yes=True, test_command=SUITE_COMMAND)

    assert result.status == expected_status, result.reason


async def test_user_verification_command_must_exit_with_zero(project, run_to_end, start_model_server):
    plan = {"tasks": [VERSION_TASK], "test_command": SUITE_COMMAND, "verification_commands": SUITE_COMMAND}

    result = await run_to_end(start_model_server(make_script(EXTENDED_SOURCE)), plan)

    assert result.status == "failed"
    assert "as it did before the run" in result.reason


async def test_newly_skipped_test_fails_any_check(project, run_to_end):
    (project / "test_calc.py").write_text(PASSING_TESTS)
    (project / "new_source.txt").write_text(SKIPPING_SOURCE)
    tasks = [
        {"name": "skip", "command": "cp new_source.txt calc.py"},
        {"name": "check", "command": "touch done", "blocked_by": "skip", "verification_commands": SUITE_COMMAND},
    ]

    result = await run_to_end(None, {"tasks": tasks})

    assert result.status == "failed"
    assert "Newly skipped tests" in result.reason
    assert 'since "skip" was merged' in result.reason


async def test_test_in_user_named_file_may_be_removed(project, run_to_end):
    (project / "new_tests.txt").write_text(PASSING_TESTS)
    task = {"name": "remove", "command": "cp new_tests.txt test_calc.py", "writable_files": "test_calc.py"}

    result = await run_to_end(None, {"tasks": [task], "test_command": SUITE_COMMAND})

    assert result.status == "succeeded", result.reason


async def test_suite_without_per_test_baseline_must_exit_with_zero(run_to_end):
    result = await run_to_end(None, {"tasks": [{"name": "a", "command": "touch a"}], "test_command": "exit 3"})

    assert result.status == "failed"


async def test_missing_test_runner_fails_before_first_attempt(run_to_end):
    result = await run_to_end(None, {"tasks": [{"name": "a", "command": "touch a"}], "test_command": "absent-runner"})

    assert result.exit_code == 2
    assert "--test-command" in result.reason


async def test_tests_skipped_without_grant_are_not_verified(project, run_to_end):
    (project / ".env").write_text("MODE=test\n")
    condition = "    @unittest.skipUnless(__import__('os').path.exists('.env'), 'needs .env')\n    def test_add"
    (project / "test_calc.py").write_text(PASSING_TESTS.replace("    def test_add", condition))
    task = {"name": "a", "command": "touch a", "verification_commands": SUITE_COMMAND}

    result = await run_to_end(None, {"tasks": [task]})

    assert result.status == "failed"
    assert "expose" in result.reason
    assert not result.tasks[0].verified


@pytest.mark.parametrize(("fields", "expected_status"), [({}, "failed"), ({"recheck": False}, "succeeded")])
async def test_loop_is_rechecked_by_default(run_to_end, fields, expected_status):
    loop = {"name": "tune", "task_type": "loop", "command": "echo loss=1 > metrics.out", "exit_condition": "loss < 2"}
    loop |= {"verification_commands": "cat metrics.out", "expected_artifacts": "metrics.out"}
    later_task = {"name": "later", "command": "echo loss=9 > metrics.out", "blocked_by": "tune"}

    result = await run_to_end(None, {"tasks": [loop | fields, later_task]})

    assert result.status == expected_status


@pytest.mark.parametrize("requirement", [{"timeout_seconds": 1800}, {"locks": "gpu"}, {"resources": {"gpus": 1}}])
def test_shared_check_keeps_requirements_of_each_task(requirement):
    fields = {"verification_commands": "make check", "timeout_seconds": 20}
    tasks = [Task(name="a", **fields), Task(name="b", **(fields | requirement))]
    state = make_state(*tasks)
    while task_state := state.graph.claim_task("executor", "node"):
        state.graph.submit_attempt(task_state.name, task_state.epoch, None)

    _, check_lists = queries.get_gate_check_lists(state)

    assert [check_list.task for check_list in check_lists] == tasks


def test_task_skipped_behind_failed_fix_task_fails_run_until_retried():
    state = make_state(Task(name="user task", command="true"))
    state.graph.add_tasks([Task(name="fix", command="false")], "leader", "fix")
    state.graph.update_task(Task(name="user task", command="true", blocked_by="fix"), "leader")
    state.graph.fail_task("fix", "It exited with 1.")

    assert queries.list_failed_tasks(state) == [("user task", '"fix" did not complete.')]

    retry_failed_tasks(state.graph)

    assert state.graph.status_counts["pending"] == 2


@pytest.mark.parametrize(("replaces_checks", "expected_checks"), [(True, ("new",)), (False, ("new", "old"))])
def test_edited_plan_replaces_leader_checks(replaces_checks, expected_checks):
    state = make_state()
    state.emit_event(ev.Amended(verification_commands=("old",), by="leader"))

    state.emit_event(ev.Resumed(Plan(verification_commands="new"), Settings(), replaces_checks=replaces_checks))

    assert state.plan.verification_commands == expected_checks


UNITTEST_SOURCE = PASSING_TESTS.encode()
PYTEST_COMMAND = "python3 -m pytest --continue-on-collection-errors"


@pytest.mark.parametrize(
    ("contents", "expected_commands"),
    [
        ({"README.md": b"", "test_data.py": b"rows = []"}, []),
        ({"tests/test_a.py": b"def test_a(): pass"}, [PYTEST_COMMAND]),
        ({"tests/test_a.py": UNITTEST_SOURCE}, ["python3 -m unittest discover -s tests"]),
        ({"tests/test_a.py": UNITTEST_SOURCE, "tests/__init__.py": b""}, ["python3 -m unittest"]),
        ({"manage.py": b"", "app/tests.py": UNITTEST_SOURCE}, ["python3 manage.py test"]),
        ({"package.json": b'{"scripts": {"test": "jest"}}', "yarn.lock": b""}, ["yarn test"]),
        ({"package.json": b'{"scripts": {"test": "echo no test specified"}}'}, []),
        ({"package.json": b"[", "a.test.js": b"require('node:test')"}, ["node --test"]),
        ({"go.mod": b"", "a_test.go": b"", "Makefile": b"test:\n"}, ["go test ./..."]),
        ({"Makefile": b"all:\ncheck:\n"}, ["make check"]),
    ],
)
def test_test_command_detection(contents, expected_commands):
    assert list_test_commands(list(contents), contents, pytest_command="") == expected_commands


async def test_goal_detects_installed_package_beside_root_suite(project, run_to_end, start_model_server):
    for name in ("web", "uninstalled"):
        (project / name).mkdir()
        (project / name / "package.json").write_text('{"scripts": {"test": "true"}}')
    (project / "web/node_modules").mkdir()

    result = await run_to_end(start_model_server(make_script(EXTENDED_SOURCE)), goal="Add VERSION.")

    [command] = [event.test_command for event in filter_events(result, ev.Amended) if event.test_command]
    assert "python3 -m" in command
    assert "cd web && npm test" in command
    assert "uninstalled" not in command
