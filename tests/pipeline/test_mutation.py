"""Mutation testing in whole runs: the auditor's prompt, the task that adds tests, and the warnings."""

import pytest

from swarm_ray import Run
from swarm_ray.agent.worker_context import WorkerContext
from swarm_ray.pipeline.steps.mutation import TEST_TASK_NAME
from swarm_ray.reporting.report import render_markdown
from swarm_ray.store import RunDirectory
from swarm_ray.utils.errors import SandboxKilledError
from swarm_ray.verification.result_cache import RERUN_VARIABLE
from swarm_ray.web.details import build_result_details
from tests.helpers import APPROVE_REVIEW_CALL, filter_requests, get_task_statuses, make_write_call, select_turn_reply
from tests.scripted import make_tool_call

LIBRARY = "greet() { echo hello; }\nunchanged=yes\nleave() { echo bye; }\n"
CHECK = 'for file in tests/*.sh; do sh -e "$file"; done'
WARNING = "No check notices 1 changed line: lib.sh:3."


def make_shell_test(function_name, expected_output):
    return f'. ./lib.sh\ntest "$({function_name})" = {expected_output}\n'


@pytest.fixture(autouse=True)
def prepare_project(workspace, cold_environ):
    del cold_environ["SWARM_MUTATION"]
    (workspace / "lib.sh").write_text("unchanged=yes\n")
    (workspace / "tests").mkdir()
    (workspace / "tests/greet.sh").write_text(make_shell_test("greet", "hello"))


@pytest.fixture
def run_goal(run_to_end, start_model_server):
    """Provide a function that runs a goal, in which the task that adds tests replies with `test_task_reply`."""

    async def run(test_task_reply, **settings):
        def respond_to_request(request):
            if "dag_create" in request.tools:
                task = {"name": "a", "description": "Write lib.sh.", "verification_commands": [CHECK]}
                return make_tool_call("dag_create", tasks=[task])
            if request.role == "executor":
                reply = make_write_call("lib.sh", LIBRARY) if request.task == "a" else test_task_reply
                return select_turn_reply(request, reply)
            return APPROVE_REVIEW_CALL if "submit_review" in request.tools else "Done."

        server = start_model_server(respond_to_request)
        return await run_to_end(server, goal="Greet and leave.", yes=True, **settings), server

    return run


async def test_goal_gets_a_task_that_closes_the_gap(run_goal, list_accepted_files):
    result, server = await run_goal(make_write_call("tests/leave.sh", make_shell_test("leave", "bye")))

    assert get_task_statuses(result) == {"a": "completed", TEST_TASK_NAME: "completed"}
    assert "lib.sh: lines 3\n" in filter_requests(server, "auditor")[0].text
    assert "lib.sh:3: the change reverted" in filter_requests(server, task=TEST_TASK_NAME)[0].text
    assert "tests/leave.sh" in await list_accepted_files(result)
    assert result.mutation.noticed_line_count == 2
    assert result.warnings == []


@pytest.mark.parametrize(
    "test_task_reply",
    [
        "Nothing to add.",
        make_write_call("tests/leave.sh", make_shell_test("leave", "wrong")),
        [make_write_call("lib.sh", "greet() { echo hello; }\n"), make_write_call("tests/greet.sh", "true\n")],
    ],
    ids=["adds nothing", "fails", "changes existing files"],
)
async def test_gap_is_a_warning_if_no_test_is_added(run_goal, list_accepted_files, test_task_reply):
    result, _ = await run_goal(test_task_reply)

    assert result.status == "succeeded"
    assert len(result.tasks) == 2
    assert WARNING in result.warnings
    assert await list_accepted_files(result) == ["lib.sh", "tests/greet.sh"]


async def test_mutants_do_not_get_the_network_by_default(run_goal):
    result, _ = await run_goal("Unused.", network=True)

    assert result.mutation.mutant_count == 0
    assert result.mutation.unmeasured_lines == {"lib.sh": [1, 3]}
    assert any("--mutation" in warning for warning in result.warnings)


def make_plan():
    return {"tasks": [{"name": "a", "command": f"printf '{LIBRARY}' > lib.sh", "verification_commands": CHECK}]}


async def test_plan_is_not_mutated_by_default(run_to_end):
    result = await run_to_end(None, make_plan())

    assert result.status == "succeeded"
    assert result.mutation is None


async def test_plan_with_mutation_reports_unnoticed_lines(run_to_end, workspace):
    result = await run_to_end(None, make_plan(), mutation=True)

    assert result.as_dict()["mutation"]["unnoticed_lines"] == {"lib.sh": [3]}
    assert result.warnings == [WARNING]
    run_directory = RunDirectory(workspace / ".swarm/runs" / result.run_id)
    markdown = render_markdown(Run(workspace, run_directory, {}))
    assert "## Evidence\n\n- a: tested" in markdown
    assert f"{WARNING}\n\n- `lib.sh:3: the change reverted`\n" in markdown


async def test_page_marks_work_with_no_check(run_to_end, workspace):
    result = await run_to_end(None, {"tasks": [{"name": "a", "command": "echo 'exit 1' > a.sh"}]}, mutation=True)
    run = Run(workspace, RunDirectory(workspace / ".swarm/runs" / result.run_id), {})

    details = await build_result_details(run, lambda text, limit=0: text)

    assert "Unverified, with no check of their own: a." in details["warnings"]
    assert details["survivors"] == ["a.sh:1: the change reverted"]


async def test_lines_are_unmeasured_after_the_timeout(run_to_end):
    result = await run_to_end(None, make_plan(), mutation=True, mutation_seconds=1e-9)

    assert result.status == "succeeded"
    assert result.mutation.noticed_line_count == 0
    assert result.mutation.unmeasured_lines == {"lib.sh": [1, 3]}


async def test_only_the_edited_line_of_a_renamed_file_is_mutated(run_to_end, workspace):
    (workspace / "old.sh").write_text(LIBRARY)
    task = {"name": "a", "command": "mv old.sh new.sh; echo added=yes >> new.sh", "verification_commands": "true"}

    result = await run_to_end(None, {"tasks": [task]}, mutation=True)

    assert result.mutation.unnoticed_lines == {"new.sh": [4]}


@pytest.mark.parametrize("is_mutant_affected", [True, False])
async def test_check_that_cannot_run_does_not_stop_the_run(run_to_end, monkeypatch, is_mutant_affected):
    run_checks = WorkerContext.run_checks

    async def kill_leader_checks(worker, task, commit, *, is_background=False):
        if worker.identity.role == "leader" and is_background == is_mutant_affected:
            raise SandboxKilledError("Out of memory.")
        return await run_checks(worker, task, commit, is_background=is_background)

    monkeypatch.setattr(WorkerContext, "run_checks", kill_leader_checks)

    result = await run_to_end(None, make_plan(), mutation=True)

    assert result.status == "succeeded"
    assert result.mutation.noticed_line_count == 0
    assert is_mutant_affected or "Out of memory" in result.warnings[0]


async def test_check_after_a_known_failure_notices_lines(run_to_end, start_model_server, workspace):
    (workspace / "test_known.py").write_text(
        "import unittest\nclass Test(unittest.TestCase):\n"
        "    def test_passes(self): pass\n    def test_fails(self): assert False\n"
    )

    def respond_to_request(request):
        if "dag_create" in request.tools:
            task = {"name": "a", "description": "Write lib.sh.", "verification_commands": ["test -s lib.sh"]}
            checks = ["python3 -m unittest", CHECK]
            return make_tool_call("dag_create", tasks=[task], verification_commands=checks)
        if request.task == "a" and request.role == "executor":
            return select_turn_reply(request, make_write_call("lib.sh", "greet() { echo hello; }\nunchanged=yes\n"))
        return APPROVE_REVIEW_CALL if "submit_review" in request.tools else "Done."

    result = await run_to_end(
        start_model_server(respond_to_request), goal="Greet.", yes=True, test_command="python3 -m unittest"
    )

    assert result.status == "succeeded"
    assert result.mutation.noticed_line_count == 1


async def test_failure_that_a_rerun_does_not_reproduce_notices_no_line(run_to_end):
    check = f'test -s new.sh || test -n "${{{RERUN_VARIABLE}:-}}"'
    task = {"name": "a", "command": "echo added=yes > new.sh", "verification_commands": check}

    result = await run_to_end(None, {"tasks": [task]}, mutation=True)

    assert [survivor.description for survivor in result.mutation.survivors] == ["new.sh:1: the change reverted"]
