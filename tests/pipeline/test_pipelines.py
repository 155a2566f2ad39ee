"""The `swarm` and `six-phase` pipelines end to end on Ray actors, and the validation of pipeline files."""

import json

import pytest

from swarm_ray import Result, SwarmError
from swarm_ray.pipeline.definitions import BUILTIN_PIPELINES, load_pipeline
from swarm_ray.pipeline.engine import validate_pipeline
from swarm_ray.schema import events as ev
from tests.helpers import (
    filter_events,
    filter_requests,
    get_task_statuses,
    make_model_task,
    make_write_call,
    respond_with_success,
    select_turn_reply,
    wait_until,
)
from tests.scripted import make_tool_call


def make_send_call(recipient, text, wait=False):
    return make_tool_call("send_message", to=recipient, text=text, wait=wait)


async def test_swarm_pipeline_handles_peer_mail_decisions_added_task_and_diagnosis(
    start_run, start_model_server, list_accepted_files
):
    tasks = [
        make_model_task("api", assignee="api-dev", verification_commands="grep owner_name api.txt"),
        make_model_task("pages", assignee="frontend"),
        make_model_task("report", assignee="report-dev", verification_commands="grep index report.txt", max_attempts=1),
        make_model_task("export", assignee="export-dev"),
        make_model_task("integration", assignee="frontend", blocked_by=["api", "pages", "report"]),
    ]
    members = [{"name": name} for name in ("api-dev", "frontend", "report-dev", "export-dev")]

    def respond_as_leader(request):
        if "dag_create" in request.tools:
            return make_tool_call("dag_create", tasks=tasks, members=members, acceptance=["Four pages work"])
        if "diagnose" in request.tools:
            return make_tool_call("diagnose", failure="logic", hypothesis="Add a composite index.")
        added_task = make_model_task("export jobs", assignee="export-dev", blocked_by="export")
        calls_by_trigger = {
            "rolling": [
                make_send_call("report-dev", "Monday to Sunday."),
                make_tool_call("post_note", text="Weeks run Monday to Sunday."),
            ],
            "job table": [make_tool_call("task_create", task=added_task), make_send_call("export-dev", "Yours.")],
            "100 times": [
                make_send_call("frontend", "Divide by 100."),
                make_tool_call("post_note", text="Amounts are in cents."),
            ],
        }
        calls = [call for trigger, calls in calls_by_trigger.items() if trigger in request.last for call in calls]
        return calls or "Nothing more."

    def respond_as_executor(request):
        reply_by_trigger = {
            "add owner_name": [make_write_call("api.txt", "owner_name"), make_send_call("frontend", "Agreed.")],
            "Agreed.": make_write_call("pages.txt"),
            "GET /records": make_send_call("api-dev", "Please add owner_name.", wait=True),
            "# Task: api": make_send_call("frontend", "GET /records is ready.", wait=True),
            "composite index": make_write_call("report.txt", "index"),
            "# Task: report": make_send_call("leader", "Calendar or rolling weeks?", wait=True),
            "# Task: export jobs": make_write_call("export jobs.txt"),
            "# Task: export": make_send_call("leader", "Large exports need a job table.", wait=True),
            "Yours.": make_write_call("export.txt"),
            "# Task: integration": make_send_call("leader", "Amounts are 100 times too big.", wait=True),
            "Divide by 100": make_write_call("integration.txt"),
            "Monday to Sunday.": make_write_call("report.txt", "slow"),
        }
        return next((reply for trigger, reply in reply_by_trigger.items() if trigger in request.last), "Done.")

    def has_message_for_frontend():
        return any(message.to == "frontend" for message in run.state.mailboxes.messages)

    async def respond_to_request(request):
        if request.task == "pages":
            await wait_until(has_message_for_frontend)
        responders = {"leader": respond_as_leader, "executor": respond_as_executor}
        return responders.get(request.role, respond_with_success)(request)

    server = start_model_server(respond_to_request)

    run = await start_run(None, server, goal="An operations module", attended=True)
    await run.wait_until(lambda: run.state.open_questions)
    await run.send_user_command("answer", "确认")
    result = Result.from_state(await run.wait_for_end(), run.events, is_live=False)

    assert result.reason == ""
    assert result.status == "succeeded"
    assert await list_accepted_files(result) == sorted(f"{name}.txt" for name in get_task_statuses(result))
    assert len(filter_events(result, ev.Asked)) == 1
    mail_prompts = [request.text for request in filter_requests(server, "leader") if "Your mail" in request.text]
    assert not any("owner_name" in prompt for prompt in mail_prompts)
    notes = [note.text for note in filter_events(result, ev.Noted)]
    assert notes == ["Weeks run Monday to Sunday.", "Amounts are in cents."]
    [_, added_event] = filter_events(result, ev.TasksAdded)
    assert added_event.origin == "added"
    assert added_event.by == "leader"
    assert added_event.tasks[0].name == "export jobs"
    [diagnosis] = filter_events(result, ev.Diagnosed)
    assert diagnosis.task == "report"
    assert diagnosis.failure == "logic"
    assert "Large exports need a job table." in filter_requests(server, task="export jobs")[0].text
    assert "Shared note from leader: Weeks run" in filter_requests(server, task="integration")[0].last
    assert "Acceptance criterion: Four pages work" in filter_requests(server, "auditor")[0].text


async def test_task_waiting_for_reply_releases_its_slot(run_to_end, start_model_server):
    def respond_to_request(request):
        if request.task == "a":
            return select_turn_reply(request, make_send_call("b", "Ready?", wait=True), make_write_call("a.txt"))
        return select_turn_reply(request, [make_send_call("a", "Ready."), make_write_call("b.txt")])

    server = start_model_server(respond_to_request)

    result = await run_to_end(server, [make_model_task("a"), make_model_task("b")], slots=1)

    assert result.status == "succeeded"
    assert "Message from b: Ready." in filter_requests(server, task="a")[1].last


async def test_advisor_replies_to_executor_question(run_to_end, start_model_server):
    def respond_to_request(request):
        if request.role == "advisor":
            return "It is."
        question = make_send_call("advisor", "Is it n log n?", wait=True)
        return select_turn_reply(request, question, make_write_call("a.txt"))

    server = start_model_server(respond_to_request)

    result = await run_to_end(server, [make_model_task("a")])

    assert result.status == "succeeded"
    assert "Message from advisor: It is." in filter_requests(server, "executor")[1].last


async def test_unbounded_mail_exchange_is_stopped(run_to_end, start_model_server):
    def respond_to_request(request):
        if any(marker in request.text for marker in ("exchange is over", "has not answered", "is complete")):
            return "Done." if "Wrote" in request.text else make_write_call(f"{request.task}.txt")
        return make_send_call("b" if request.task == "a" else "a", f"Thanks {request.turn}!", wait=True)

    result = await run_to_end(start_model_server(respond_to_request), [make_model_task("a"), make_model_task("b")])

    assert result.status == "succeeded"
    assert len(filter_events(result, ev.Sent)) <= 42


def respond_to_six_phase(request, complexity="medium"):
    """Return the reply to `request` for any role of a `six-phase` run whose first review fails."""
    if request.task == "fix round 1":
        return select_turn_reply(request, make_write_call("login.txt", "bound"))
    if "submit_review" in request.tools and "What blocked the last review" not in request.text:
        issues = [
            {"severity": "high", "desc": "SQL injection", "fix": "Bind it."},
            {"severity": "P2", "desc": "Naming"},
        ]
        return make_tool_call("submit_review", passed=False, score=75, issues=issues)
    calls = [
        make_tool_call("submit_analysis", restatement="A login page", complexity=complexity),
        make_tool_call("dag_create", tasks=[make_model_task("login")], complexity=complexity),
        make_tool_call("submit_prd", instructions=[{"task": "login", "input": "a form", "output": "a session"}]),
        make_tool_call("diagnose", failure="logic", hypothesis="Use parameters."),
        make_tool_call("submit_summary", summary="Login works.", recommendations=["Add rate limits."]),
    ]
    return next((call for call in calls if call.name in request.tools), None) or respond_with_success(request)


def test_six_phase_confirms_once_and_writes_artifact_for_each_phase(make_swarm, start_model_server, workspace):
    server = start_model_server(respond_to_six_phase)
    assert "Complexity: medium" in make_swarm(server, pipeline="six-phase").run(goal="Login").question

    result = make_swarm().resume(answer="y")

    assert get_task_statuses(result) == {"login": "completed", "fix round 1": "completed"}
    artifacts_directory = workspace / ".swarm/runs" / result.run_id / "artifacts"
    artifacts = {path.name: json.loads(path.read_text()) for path in artifacts_directory.glob("*.json")}
    assert artifacts["plan.json"]["tasks"][0]["name"] == "login"
    assert artifacts["exec-report.json"]["tasks"][0]["name"] == "login"
    assert artifacts["prd.json"]["instructions"][0]["output"] == "a session"
    assert artifacts["verify-report.json"]["passed"] is True
    assert artifacts["verify-report.json"]["score"] == 90
    assert artifacts["fix-report.json"]["tried"][0]["hypothesis"] == "Use parameters."
    assert "Add rate limits." in (artifacts_directory / "summary.md").read_text()
    assert "Login works." in (artifacts_directory.parent / "report.md").read_text()
    assert "Output: a session" in filter_requests(server, task="login")[0].text
    assert (workspace / ".swarm/backlog.md").read_text() == "- Naming\n"


async def test_simple_goal_skips_prd_phase(run_to_end, start_model_server):
    server = start_model_server(lambda request: respond_to_six_phase(request, "simple"))

    result = await run_to_end(server, goal="Login", pipeline="six-phase", yes=True)

    assert result.status == "succeeded"
    assert filter_requests(server, "pm") == []


def test_phase_timeout_pauses_run_and_run_can_be_resumed(make_swarm, tmp_path):
    pipeline_path = tmp_path / "quick.yaml"
    pipeline_path.write_text("phases: [{name: work, step: execute, timeout_seconds: 0.5}]")
    task = {"name": "a", "command": "sleep 60"}

    paused_result = make_swarm(pipeline=str(pipeline_path)).run([task])
    assert paused_result.cause == "timeout"
    assert 'phase "work"' in paused_result.reason

    pipeline_path.write_text("phases: [{name: work, step: execute, timeout_seconds: 60}]")
    assert make_swarm().resume(plan=[task | {"command": "true"}]).status == "succeeded"


@pytest.mark.parametrize("name", BUILTIN_PIPELINES)
def test_builtin_pipeline_is_valid(name):
    assert validate_pipeline(name, load_pipeline(name)) is None


@pytest.mark.parametrize(
    ("phase", "expected_error"),
    [
        ("{name: a, step: exectue}", 'Did you mean "execute"'),
        ("{name: a, step: fix, mends: b}", "not an earlier phase"),
        ("{name: a, step: require}", "paths"),
        ("{name: a, step: plan, options: {confrim: false}}", 'Did you mean "confirm"'),
        ("{name: a, step: gate, artifact: ../x}", "artifact"),
    ],
)
def test_invalid_pipeline_error_names_file_and_problem(make_swarm, tmp_path, phase, expected_error):
    pipeline_path = tmp_path / "mine.yaml"
    pipeline_path.write_text(f"phases: [{phase}]")

    with pytest.raises(SwarmError, match=f"mine.yaml.*{expected_error}"):
        make_swarm(pipeline=str(pipeline_path)).run([{"name": "a"}])
