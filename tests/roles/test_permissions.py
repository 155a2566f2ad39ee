"""Tests that the runtime enforces each role's permissions, regardless of what a model requests."""

import pytest

from swarm_ray import SwarmError
from swarm_ray.schema import events as ev
from tests.helpers import (
    APPROVE_REVIEW_CALL,
    filter_events,
    filter_requests,
    get_notices,
    list_workspace_files,
    make_model_task,
    make_write_call,
    respond_with_success,
    select_turn_reply,
)
from tests.scripted import ScriptedReply, make_tool_call


def make_role_script(role, *replies):
    """Return a model script that sends `replies` to `role` first, and a successful reply to any other request."""

    def respond_to_request(request):
        if request.role == role and request.turn < len(replies) and "Your mail" not in request.text:
            return replies[request.turn]
        if "dag_create" in request.tools:
            return make_tool_call("dag_create", tasks=[make_model_task("a")])
        return respond_with_success(request)

    return respond_to_request


@pytest.mark.parametrize(
    ("role", "tool_call"),
    [
        *((role, make_write_call("forbidden.py")) for role in ("leader", "pm", "auditor")),
        ("pm", make_tool_call("run_command", command="touch forbidden.py")),
    ],
)
def test_only_executors_change_code(make_swarm, start_model_server, workspace, role, tool_call):
    server = start_model_server(make_role_script(role, tool_call))

    result = make_swarm(server, yes=True, pipeline="six-phase").run(goal="Do it")

    assert result.status == "succeeded"
    assert list_workspace_files(workspace) == ["a.txt"]
    expected_notice = f"{role} was stopped from calling {tool_call.name}, which is routed to the executor"
    assert expected_notice in get_notices(result, "breach")[0]
    assert "Only executors change code" in filter_requests(server, role)[1].last
    mail_to_leader = [mail.text for mail in filter_events(result, ev.Sent) if mail.to == "leader"]
    is_forwarded_to_leader = any("forbidden.py" in text for text in mail_to_leader)
    assert is_forwarded_to_leader is (role != "leader")


def test_advisor_cannot_change_code_in_own_task(make_swarm, start_model_server, workspace):
    server = start_model_server(make_role_script("advisor", make_write_call("a.py")))

    result = make_swarm(server).run([{"name": "a", "description": "?", "assignee": "advisor"}])

    assert len(get_notices(result, "breach")) == 1
    assert list_workspace_files(workspace) == []


def test_executor_task_creation_is_forwarded_to_leader(make_swarm, start_model_server):
    tool_calls = [make_write_call("a.txt"), make_tool_call("task_create", task=make_model_task("extra"))]
    server = start_model_server(make_role_script("executor", tool_calls))

    result = make_swarm(server).run([make_model_task("a")])

    assert [task.name for task in result.tasks] == ["a"]
    assert "routed to the leader" in get_notices(result, "breach")[0]
    assert "task_create" in filter_requests(server, "leader")[0].last


def test_mail_between_leader_and_executor_is_relayed_through_pm(make_swarm, start_model_server):
    def respond_to_request(request):
        if request.role == "leader":
            return select_turn_reply(request, make_tool_call("send_message", to="a", text="Carry on."))
        return select_turn_reply(
            request, make_tool_call("send_message", to="leader", text="Halfway.", wait=True), make_write_call("a.txt")
        )

    result = make_swarm(start_model_server(respond_to_request), mail="through_pm").run([make_model_task("a")])

    assert [(mail.by, mail.via) for mail in filter_events(result, ev.Sent)][:2] == [("a", "pm"), ("leader", "pm")]
    assert len(get_notices(result, "breach")) >= 2
    assert {event.by for event in filter_events(result, ev.Merged)} == {"pm"}


@pytest.mark.parametrize(
    ("roles", "expected_error"),
    [
        ({"monitor": {"dispatches": ["executor"]}}, "the monitor cannot dispatch a role"),
        ({"leader": {"dispatches": ["executor"]}}, "the leader must be able to dispatch the pm"),
        ({"auditor": {"tools": ["write_file"]}}, "Only executors change code"),
        ({"executor": {"tools": ["dag_create"]}}, "Only the leader plans"),
    ],
)
def test_settings_that_violate_role_permissions_are_rejected(make_swarm, roles, expected_error):
    with pytest.raises(SwarmError, match=expected_error):
        make_swarm(roles=roles).run([{"name": "a"}])


def test_dispatch_to_unlisted_role_pauses_run(make_swarm):
    result = make_swarm(roles={"leader": {"dispatches": ["pm"]}}).run([{"name": "a"}])

    assert result.status == "paused"
    assert "may not dispatch the auditor" in result.reason


def test_role_cannot_exceed_its_budget_share(make_swarm, start_model_server):
    server = start_model_server(
        lambda request: ScriptedReply("Hm.", [make_write_call(str(request.turn))], output_tokens=8192)
    )

    result = make_swarm(server, budget_tokens=200_000, roles={"executor": {"share": 0.15}}).run([make_model_task("a")])

    assert result.cause == "budget"
    assert server.billed_tokens <= 30_000
    assert result.reason.startswith("Role executor")


def test_failed_check_fails_run_in_pipeline_without_gate(make_swarm, start_model_server, workspace, tmp_path):
    pipeline_path = tmp_path / "no_gate.yaml"
    pipeline_path.write_text(
        "phases: [{name: work, step: execute}, {name: review, step: review}, {name: end, step: summary}]"
    )

    def respond_to_request(request):
        if request.role == "leader":
            return make_tool_call("submit_summary", summary="Everything passed.")
        return respond_with_success(request)

    server = start_model_server(respond_to_request)

    result = make_swarm(server, pipeline=str(pipeline_path)).run(
        {"tasks": [make_model_task("a")], "verification_commands": "echo broken; false"}
    )

    assert APPROVE_REVIEW_CALL.name in filter_requests(server, "auditor")[0].tools
    assert result.status == "failed"
    assert "broken" in result.reason
    assert list_workspace_files(workspace) == []
