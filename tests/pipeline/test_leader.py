"""Planning, confirmation and failure handling by the leader."""

import pytest

from swarm_ray.core.task_graph import MAX_ADDED_TASK_DEPTH
from swarm_ray.reporting.event_text import describe_event
from swarm_ray.schema import events as ev
from tests.helpers import (
    APPROVE_REVIEW_CALL,
    filter_events,
    filter_requests,
    get_notices,
    get_task_statuses,
    list_workspace_files,
    make_model_task,
    make_write_call,
    respond_with_success,
    select_turn_reply,
    wait_until,
)
from tests.scripted import make_tool_call

INSTALL_COMMAND = "mkdir -p vendor/bin && cp /bin/true vendor/bin/tool"


def make_planner_script(*replies, fallback=respond_with_success):
    """Return a script that sends `replies` while `dag_create` is offered, and otherwise calls `fallback`."""
    return lambda request: select_turn_reply(request, *replies) if "dag_create" in request.tools else fallback(request)


def make_plan_call(*task_names, **arguments):
    return make_tool_call("dag_create", tasks=[make_model_task(name) for name in task_names], **arguments)


def make_single_task_plan_call(**task_fields):
    return make_tool_call("dag_create", tasks=[make_model_task("a", **task_fields)])


def test_yes_skips_questions_and_records_assumptions(make_swarm, start_model_server, workspace):
    question = make_tool_call("ask_user", question="Which colour?")
    server = start_model_server(make_planner_script(question, make_plan_call("a", assumptions=["Blue"])))

    result = make_swarm(server, yes=True).run(goal="Paint it")

    assert result.status == "succeeded"
    assert list_workspace_files(workspace) == ["a.txt"]
    assert filter_events(result, ev.Asked) == []
    assert "Which colour?" in get_notices(result, "assumption")[0]
    assert make_swarm().open().state.records["plan/0"].value["data"]["assumptions"] == ["Blue"]


def test_unattended_question_pauses_run_until_resumed_with_answer(make_swarm, start_model_server, workspace):
    question = make_tool_call("ask_user", question="哪种颜色？")
    server = start_model_server(
        make_planner_script(question, make_plan_call("a", restatement="涂成蓝色"), make_plan_call("b"))
    )

    paused_result = make_swarm(server).run(goal="把它涂上颜色")
    assert paused_result.exit_code == 3
    assert paused_result.question == "哪种颜色？"

    blueprint = make_swarm().resume(answer="蓝色").question
    for expected_text in ("团队蓝图", "涂成蓝色", "executor (scripted)", "test -f a.txt", "预估"):
        assert expected_text in blueprint
    assert make_swarm().resume().question == blueprint

    revised_result = make_swarm().resume(answer="改成 b")
    assert "test -f b.txt" in revised_result.question
    assert revised_result.tasks == []

    assert make_swarm().resume(answer="确认").status == "succeeded"
    assert list_workspace_files(workspace) == ["b.txt"]
    assert [request.turn for request in server.requests if "dag_create" in request.tools] == [0, 1, 2]


@pytest.mark.parametrize(("answer", "expected_status"), [("No.", "cancelled"), ("Claro, adelante", "succeeded")])
async def test_free_text_answer_declines_or_confirms_plan(run_to_end, start_model_server, answer, expected_status):
    server = start_model_server(make_planner_script(make_plan_call("a"), make_tool_call("keep_as_it_is")))

    result = await run_to_end(server, goal="Do it", answer=answer)

    assert result.status == expected_status


async def test_invalid_plan_is_rejected_with_errors_until_retry_limit(run_to_end, start_model_server):
    cyclic_tasks = [make_model_task("a", blocked_by="b"), make_model_task("b", blocked_by="a")]
    server = start_model_server(
        make_planner_script(
            make_tool_call("dag_create", tasks=cyclic_tasks),
            make_single_task_plan_call(verification_commands=[]),
            make_single_task_plan_call(network=True),
            make_plan_call("a", setup_commands=["pip install x"]),
            make_plan_call("a"),
        )
    )

    result = await run_to_end(server, goal="Do it", yes=True)

    assert len(server.requests) == 4
    assert "cycle" in server.requests[1].last
    assert "no check covers it" in server.requests[2].last
    assert "only the user" in server.requests[3].last
    assert result.status == "failed"
    assert result.tasks == []
    assert "setup_commands need the user's permission" in result.reason


async def test_check_that_masks_exit_code_is_rejected(run_to_end, start_model_server):
    masking_plan = make_single_task_plan_call(verification_commands="test -f a.txt || echo missing")
    server = start_model_server(make_planner_script(masking_plan, make_plan_call("a")))

    result = await run_to_end(server, goal="Do it")

    assert result.cause == "question"
    assert "The ending of `test -f a.txt || echo missing` hides its failure." in server.requests[1].last


async def test_blueprint_flags_check_that_already_passes(run_to_end, start_model_server):
    tasks = [make_model_task("a"), make_model_task("b", verification_commands="true")]
    server = start_model_server(make_planner_script(make_tool_call("dag_create", tasks=tasks)))

    blueprint = (await run_to_end(server, goal="Do it")).question

    flagged_lines = [line.strip() for line in blueprint.splitlines() if "proves nothing" in line]
    assert flagged_lines == ["check: true  (already passes, so it proves nothing)"]


@pytest.mark.parametrize(
    ("settings", "expected_status"), [({"ask": lambda question: "yes"}, "completed"), ({"yes": True}, "failed")]
)
def test_executor_install_requires_user_approval(make_swarm, start_model_server, workspace, settings, expected_status):
    def respond_to_request(request):
        if request.role != "executor":
            return "Give up."
        install_request = make_tool_call("report_blocked", reason="No tool", setup_command=INSTALL_COMMAND)
        return select_turn_reply(request, install_request, make_write_call("a.txt"))

    swarm = make_swarm(start_model_server(respond_to_request), **settings)

    result = swarm.run([make_model_task("a", verification_commands="vendor/bin/tool")])

    assert get_task_statuses(result) == {"a": expected_status}
    assert result.tasks[0].attempts == 1
    assert not (workspace / "vendor").exists()


async def test_blocked_task_is_retried_with_leader_hypothesis_in_prompt(run_to_end, start_model_server):
    def respond_to_request(request):
        if request.role == "leader":
            return make_tool_call("diagnose", failure="contract", hypothesis="Weeks start on Monday.")
        if "Monday" in request.text:
            return respond_with_success(request)
        return make_tool_call("report_blocked", reason="Which week?")

    server = start_model_server(respond_to_request)

    result = await run_to_end(
        server, [make_model_task("a"), make_model_task("b", blocked_by="a", description="Monday")]
    )

    assert [task.status for task in result.tasks] == ["completed", "completed"]
    assert [task.attempts for task in result.tasks] == [2, 1]
    assert "The executor cannot go on: Which week?" in filter_requests(server, "leader")[0].text
    assert '"a" is blocked: The executor cannot go on: Which week?' in map(describe_event, result.events)


async def test_failed_task_gets_two_fix_rounds_with_distinct_prompts(run_to_end, start_model_server):
    diagnoses = [make_tool_call("diagnose", failure="logic", hypothesis=text) for text in ("First", "Second")]
    server = start_model_server(
        lambda request: "It is fine as it is." if request.role == "executor" else select_turn_reply(request, *diagnoses)
    )

    result = await run_to_end(server, [make_model_task("a", max_attempts=1)])

    assert result.status == "failed"
    assert result.tasks[0].attempts == 3
    assert [event.hypothesis for event in filter_events(result, ev.Diagnosed)] == ["First", "Second", ""]
    assert len({request.text for request in filter_requests(server, "executor")}) == 3


async def test_diagnosis_reassigns_task_widens_scope_and_adds_dependency(
    run_to_end, start_model_server, list_accepted_files
):
    def respond_to_request(request):
        if request.role != "leader":
            return respond_with_success(request)
        decision = {"assignee": "senior", "widen": ["a.txt"], "after": ["lib"]}
        return [
            make_tool_call("task_create", task=make_model_task("lib")),
            make_tool_call("diagnose", failure="imports", hypothesis="No lib.", **decision),
        ]

    server = start_model_server(respond_to_request)
    members = {"senior": {"model": "bigger", "instructions": "Take care."}}
    task = make_model_task("a", writable_files="elsewhere/", verification_commands="cat a.txt lib.txt", max_attempts=1)

    result = await run_to_end(server, [task], members=members, models={"bigger": {"base_url": server.url}})

    assert result.status == "succeeded"
    assert await list_accepted_files(result) == ["a.txt", "lib.txt"]
    assert server.requests[-1].model == "bigger"
    assert "Take care." in server.requests[-1].text


async def test_widening_to_read_only_file_is_refused_without_retry(run_to_end, start_model_server, workspace):
    (workspace / "app.txt").write_text("wrong")

    def respond_to_request(request):
        if request.role != "leader":
            return "Done."
        decision = {"retry": False} if request.turn else {"widen": ["app.txt"]}
        return make_tool_call("diagnose", failure="logic", hypothesis="App.", **decision)

    server = start_model_server(respond_to_request)

    await run_to_end(server, [make_model_task("a", read_only_files="app.txt", max_attempts=1)])

    assert "app.txt is read-only for this task. Add a fix task" in filter_requests(server, "leader")[1].last
    assert len(filter_requests(server, "executor")) == 1


async def test_prompt_inlines_only_files_listed_under_read_first(run_to_end, start_model_server, workspace):
    for name in ("first.py", "other.py"):
        (workspace / name).write_text(f"Text of {name}")
    task = make_model_task("a", description="**Read first:** first.py, absent.py. **Implement:** as other.py does.")
    server = start_model_server(respond_with_success)

    await run_to_end(server, [task])

    assert "Text of first.py" in server.requests[0].text
    assert "Text of other" not in server.requests[0].text


@pytest.mark.parametrize(("answer", "expected_status"), [("yes", "succeeded"), ("no", "failed")])
async def test_widening_to_protected_file_requires_user_approval(
    run_to_end, start_model_server, workspace, answer, expected_status
):
    (workspace / "test_a.py").write_text("assert False\n")
    diagnosis = make_tool_call("diagnose", failure="test", hypothesis="The test is wrong.", widen=["test_a.py"])
    write_call = make_write_call("test_a.py", "assert True\n")
    server = start_model_server(
        lambda request: select_turn_reply(request, diagnosis if request.role == "leader" else write_call)
    )
    task = make_model_task("a", writable_files="a.py", verification_commands="python3 test_a.py", max_attempts=1)

    result = await run_to_end(server, [task], answer=answer)

    assert result.status == expected_status
    assert "protected files: test_a.py" in filter_events(result, ev.Asked)[0].question


@pytest.mark.parametrize("leader_waits", [False, True], ids=["mail between replies", "mail during a reply"])
async def test_added_task_chain_stops_at_max_depth(run_to_end, start_model_server, leader_waits):
    def respond_to_request(request):
        if request.role == "executor":
            mail_call = make_tool_call("send_message", to="leader", text="More!")
            return select_turn_reply(request, [make_write_call(f"{request.task}.txt"), mail_call])
        name = f"t{request.turn}"
        calls = [make_tool_call("task_create", task=make_model_task(name))]
        if leader_waits:
            calls.append(make_tool_call("send_message", to=name, text="Well?", wait=True))
        return calls if "More!" in request.last else "Done."

    server = start_model_server(respond_to_request)

    result = await run_to_end(server, [make_model_task("first")])

    assert result.status == "succeeded"
    assert len(result.tasks) == 1 + MAX_ADDED_TASK_DEPTH
    assert "levels deep" in filter_requests(server, "leader")[-1].text


def test_follow_up_run_receives_lessons_notes_and_previous_status(make_swarm, start_model_server):
    review = make_tool_call("submit_review", passed=True, score=90, issues=[], lessons=["Dates are UTC."])
    first_script = make_planner_script(
        [make_tool_call("post_note", text="Amounts are in cents."), make_plan_call("a")],
        fallback=lambda request: review if request.role == "auditor" else respond_with_success(request),
    )
    first_result = make_swarm(start_model_server(first_script), yes=True).run(goal="A ledger")
    server = start_model_server(make_planner_script(make_plan_call("b")))

    result = make_swarm(server, yes=True).run(goal="Add export", follows=first_result.run_id)

    assert result.status == "succeeded"
    for role in ("leader", "executor"):
        prompt = filter_requests(server, role)[0].text
        assert "Dates are UTC." in prompt
        assert "Amounts are in cents." in prompt
    assert "Goal: A ledger\nStatus: succeeded" in server.requests[0].text


@pytest.mark.parametrize(
    ("review", "should_pass"),
    [
        ({"passed": True, "score": 80, "issues": [{"severity": "low", "desc": "Naming"}]}, True),
        ({"passed": True, "score": 79}, False),
        ({"passed": False, "score": 95}, False),
        ({"passed": True, "score": 95, "issues": [{"severity": "high", "desc": "Injection"}]}, False),
        ({"passed": True, "score": 95, "criteria": [{"criterion": "Fast", "met": False}]}, False),
        (None, False),
    ],
)
async def test_review_must_pass_on_verdict_score_issues_and_criteria(
    run_to_end, start_model_server, list_accepted_files, workspace, review, should_pass
):
    reply = make_tool_call("submit_review", **review) if review else "Looks fine to me."
    script = make_planner_script(
        make_plan_call("a"),
        fallback=lambda request: reply if "submit_review" in request.tools else respond_with_success(request),
    )

    result = await run_to_end(start_model_server(script), goal="Do it", yes=True)

    assert (result.status == "succeeded") is should_pass
    assert bool(await list_accepted_files(result)) is should_pass
    assert len(result.tasks) == (3 if review and not should_pass else 1)
    assert (workspace / ".swarm/backlog.md").exists() is should_pass


async def test_leader_can_select_six_phase_pipeline(run_to_end, start_model_server):
    server = start_model_server(make_planner_script(make_plan_call("a", pipeline="six-phase", why="It is large.")))

    result = await run_to_end(server, goal="Do it", yes=True)

    assert result.status == "succeeded"
    assert len(filter_requests(server, "pm")) == 1
    assert len(filter_events(result, ev.TasksAdded)) == 1
    assert APPROVE_REVIEW_CALL.name in filter_requests(server, "auditor")[0].tools


def test_setup_failure_is_returned_to_agent_that_proposed_it(make_swarm, start_model_server):
    def respond_as_executor(request):
        if request.role != "executor":
            return respond_with_success(request)
        install_request = make_tool_call("report_blocked", reason="Missing", setup_command="exit 8")
        return select_turn_reply(request, install_request, make_write_call("a.txt"))

    plan_calls = (make_plan_call("a", setup_commands=[command]) for command in ("exit 7", "true"))
    server = start_model_server(make_planner_script(*plan_calls, fallback=respond_as_executor))

    result = make_swarm(server, yes=True, network=True).run(goal="Do it")

    assert result.status == "succeeded"
    assert "exited with 7" in server.requests[1].last
    assert "exited with 8" in filter_requests(server, "executor")[1].last
    assert make_swarm().open().state.plan.setup_commands == ("true",)


def test_resume_with_yes_does_not_approve_grants(make_swarm, start_model_server):
    server = start_model_server(make_planner_script(make_single_task_plan_call(pass_env="SECRET"), make_plan_call("a")))
    assert "SECRET" in make_swarm(server, network=True).run(goal="Do it").question

    result = make_swarm(yes=True).resume()

    [event] = filter_events(result, ev.TasksAdded)
    assert event.tasks[0].pass_env == ()


async def test_mail_read_during_diagnosis_is_still_answered(start_run, start_model_server):
    async def respond_to_request(request):
        if "diagnose" in request.tools:
            await wait_until(lambda: run.state.mailboxes.messages)
            return select_turn_reply(request, make_tool_call("task_list"))
        if request.role == "leader":
            return "Blue."
        await wait_until(lambda: filter_requests(server, "leader"))
        question = make_tool_call("send_message", to="leader", text="Which colour?", wait=True)
        return select_turn_reply(request, question, make_write_call("a.txt"))

    server = start_model_server(respond_to_request)

    run = await start_run([make_model_task("a"), {"name": "bad", "command": "false", "max_attempts": 1}], server)
    state = await run.wait_for_end()

    assert state.graph.tasks["a"].status == "completed"
    assert "Blue." in filter_requests(server, task="a")[1].last
