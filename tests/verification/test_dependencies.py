"""A run is verified only on the dependencies that its manifests declare."""

import pytest

from swarm_ray.cli.progress.summary import format_run_summary
from swarm_ray.reporting.report import render_markdown
from swarm_ray.reporting.warnings import list_run_warnings
from swarm_ray.schema import events as ev
from tests.helpers import (
    filter_events,
    filter_requests,
    get_notices,
    make_model_task,
    make_write_call,
    select_turn_reply,
)
from tests.in_process import start_run
from tests.scripted import make_tool_call

__all__ = ["start_run"]

INSTALL_NOTICE = "Dependencies changed in requirements.txt: install them before you use the work."
SETUP_COMMAND = "! grep broken requirements.txt && cp requirements.txt ~/installed"


@pytest.fixture(autouse=True)
def write_manifest(workspace):
    (workspace / "requirements.txt").write_text("old\n")


def make_plan(manifest_content, required_package):
    task = {"name": "a", "command": f"printf '{manifest_content}' >requirements.txt", "max_attempts": 1}
    return {
        "setup_commands": SETUP_COMMAND,
        "tasks": [task | {"verification_commands": f"grep {required_package} ~/installed"}],
    }


@pytest.mark.parametrize("settings", [{}, {"yes": True, "attended": True}])
async def test_changed_dependency_pauses_run_without_rerun_permission(start_run, settings):
    state = await (await start_run(make_plan("new", "old"), **settings)).deliver_work()
    assert state.status == "paused"
    assert "requirements.txt changed after setup ran" in state.end_event.reason
    assert state.deliveries == []


def test_denied_rerun_pauses_and_resumes_with_permission(make_swarm):
    swarm = make_swarm(ask=lambda question: "no")
    result = swarm.run(make_plan("old\\nnew", "old"))
    assert result.cause == "dependencies"
    assert "resume --rerun-setup" in format_run_summary(swarm.open(), result)
    assert make_swarm(rerun_setup=True).resume().status == "succeeded"
    assert INSTALL_NOTICE in render_markdown(swarm.open())


@pytest.mark.parametrize("settings", [{"rerun_setup": True}, {"network": True}, {"ask": lambda question: "yes"}])
def test_removed_dependency_fails_run_when_setup_reruns(make_swarm, workspace, settings):
    result = make_swarm(**settings).run(make_plan("new", "old"))
    assert result.status == "failed"
    assert (workspace / "requirements.txt").read_text() == "old\n"
    assert "grep old ~/installed" in result.reason


def test_added_dependency_error_names_rerun_setup_flag(make_swarm):
    error = make_swarm().run(make_plan("new", "new")).tasks[0].error
    assert "requirements.txt changed after setup ran" in error
    assert "`--rerun-setup`" in error
    result = make_swarm(rerun_setup=True).resume()
    assert result.status == "succeeded"
    assert get_notices(result, "dependencies") == [INSTALL_NOTICE]


def test_comment_change_in_manifest_is_not_reported(make_swarm):
    result = make_swarm(ask=lambda question: "no").run(make_plan("# Why\\nold", "old"))
    assert result.status == "succeeded"
    assert filter_events(result, ev.Asked) == []
    assert get_notices(result, "dependencies") == []


@pytest.mark.parametrize(("setup_command", "question_count"), [("true", 0), ("cat requirements* || :", 1)])
def test_new_requirements_file_prompts_only_if_setup_reads_it(make_swarm, workspace, setup_command, question_count):
    (workspace / "requirements.txt").unlink()
    plan = make_plan("flask", "flask") | {"setup_commands": ["echo flask >~/installed", setup_command]}
    result = make_swarm(ask=lambda question: "yes").run(plan)
    assert result.status == "succeeded"
    assert len(filter_events(result, ev.Asked)) == question_count
    assert get_notices(result, "dependencies") == [INSTALL_NOTICE]


def test_executor_can_request_setup_rerun_and_fix_broken_manifest(make_swarm, start_model_server):
    def respond_to_request(request):
        if request.role != "executor":
            return "Try again."
        permission_request = make_tool_call("report_blocked", reason="It needs new", rerun_setup=True)
        return select_turn_reply(
            request,
            permission_request,
            make_write_call("requirements.txt", "broken" if request.attempt == 1 else "new"),
        )

    task = make_model_task("a", verification_commands="grep new ~/installed")
    server = start_model_server(respond_to_request)
    result = make_swarm(server, ask=lambda question: "yes").run({"setup_commands": SETUP_COMMAND, "tasks": [task]})
    assert result.status == "succeeded"
    assert len(filter_events(result, ev.Asked)) == 1
    assert "The setup command" in filter_requests(server, "executor")[-1].text


async def test_changed_dependency_without_setup_commands_is_not_verified(start_run):
    task = {"name": "a", "command": "echo new >requirements.txt", "verification_commands": "true"}
    state = await (await start_run([task])).deliver_work()
    assert state.status == "succeeded"
    assert not state.graph.tasks["a"].is_verified
    [unverified_warning, install_warning] = list_run_warnings(state)
    assert unverified_warning.startswith("The work is not verified: dependencies changed in requirements.txt")
    assert install_warning == INSTALL_NOTICE
