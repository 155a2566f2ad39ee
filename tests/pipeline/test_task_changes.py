"""The leader cancels and edits tasks during a run."""

import asyncio

import pytest

from swarm_ray.schema import events as ev
from tests.helpers import filter_events, filter_requests, make_model_task, respond_with_success, select_turn_reply
from tests.scripted import make_tool_call

USER_REQUEST = "Please drop task b, we no longer need it."
USER_TASKS = [make_model_task("a"), make_model_task("b"), make_model_task("c", blocked_by="b")]


def make_cancel_call(name, **arguments):
    return make_tool_call("task_cancel", name=name, reason="Not needed.", **arguments)


def make_edit_call(name, changes, **arguments):
    return make_tool_call("task_edit", name=name, changes=changes, **arguments)


@pytest.fixture
def run_leader_calls(start_run, start_model_server):
    """Provide a function that scripts the leader to reply to `USER_REQUEST` with `calls`.

    The leader replies before any executor starts. With `plan_call`, the leader creates the tasks. The function returns
    the finished run, the server and the calls' results.
    """

    async def run_calls(*calls, tasks=USER_TASKS, plan_call=None, approval=None):
        def respond_to_request(request):
            if "dag_create" in request.tools:
                return plan_call
            if "Your mail follows" in request.text:
                return select_turn_reply(request, list(calls))
            return respond_with_success(request)

        server = start_model_server(respond_to_request)
        plan = {"goal": "Write the files"} | ({} if plan_call else {"tasks": tasks})
        roles = ("leader", "pm", "auditor")
        run = await start_run(plan, server, roles=roles, pipeline="swarm", attended=True, yes=approval is None)
        await run.wait_until(lambda: run.state.phase == "execute")
        await run.send_user_command("send", "leader", USER_REQUEST)
        if approval:
            await run.wait_until(lambda: run.state.open_questions)
            await run.send_user_command("answer", approval)
        await run.wait_until(lambda: any(message.to == "user" for message in run.state.mailboxes.messages))
        results = filter_requests(server, "leader")[-1].last
        run.start_worker("executor")
        await run.wait_for_end()
        return run, server, results

    return run_calls


async def test_requested_cancellation_reaches_review_and_summary(run_leader_calls):
    run, server, results = await run_leader_calls(
        make_cancel_call("b", user_request=USER_REQUEST),
        make_edit_call("c", {"blocked_by": []}, user_request=USER_REQUEST),
        make_cancel_call("b", user_request="please drop task b"),
        make_tool_call("task_create", task=make_model_task("d", blocked_by="b")),
    )

    assert run.state.status == "succeeded"
    assert '"c" waits for "b"' in results
    assert '"b" is cancelled' in results
    assert run.state.graph.cancelled_names == ["b"]
    assert {merge.task for merge in run.state.graph.merges} == {"a", "c"}
    review_prompt = filter_requests(server, "auditor")[0].text
    assert f'b: Cancelled by the leader. Not needed. The user asked: "{USER_REQUEST}"' in review_prompt
    assert "Write b.txt" not in review_prompt
    assert USER_REQUEST in run.state.records["summary/0"].value["data"]["text"]


async def test_user_task_is_unchanged_without_user_request(run_leader_calls):
    run, _, results = await run_leader_calls(
        make_cancel_call("a"),
        make_cancel_call("a", user_request="Drop task a, please."),
        make_cancel_call("a", user_request="a"),
        make_edit_call("a", {"verification_commands": ["true"]}),
        make_edit_call("a", {"timeout_seconds": 7000}),
        tasks=[make_model_task("a")],
    )

    task_state = run.state.graph.tasks["a"]
    assert results.count("Only the user can allow") == 2
    assert results.count("matches no message") == 2
    assert task_state.status == "completed"
    assert task_state.task.verification_commands == ("test -f a.txt",)
    assert task_state.task.timeout_seconds == 7000


@pytest.mark.parametrize(("approval", "expected_status"), [("yes", "skipped"), ("no", "completed")])
async def test_user_decides_on_unrequested_cancellation(run_leader_calls, approval, expected_status):
    run, _, _ = await run_leader_calls(make_cancel_call("a"), tasks=[make_model_task("a")], approval=approval)

    assert run.state.status == "succeeded"
    assert run.state.graph.tasks["a"].status == expected_status


async def test_edit_is_validated_and_approved_like_new_task(run_leader_calls, workspace):
    (workspace / "test_old.py").write_text("assert True\n")
    granted_task = make_model_task("granted", env={"MODE": "test"})
    errors_by_edit = [
        ("b", {"blocked_by": ["c"]}, "cycle"),
        ("b", {"network": True}, "cannot set network"),
        ("b", {"verification_commands": []}, "must keep a check"),
        ("b", {"writable_files": ["test_old.py"]}, "protected files: test_old.py"),
        ("granted", {"description": "Something else"}, "these grants"),
        ("absent", {}, 'There is no task "absent"'),
    ]
    calls = [make_edit_call(name, changes, user_request=USER_REQUEST) for name, changes, _ in errors_by_edit]

    run, _, results = await run_leader_calls(*calls, tasks=[*USER_TASKS, granted_task])

    for _, _, expected_error in errors_by_edit:
        assert expected_error in results
    assert filter_events(run, ev.TaskChanged) == []


async def test_leader_final_check_is_replaced_only_at_user_request(run_leader_calls):
    plan_call = make_tool_call("dag_create", tasks=USER_TASKS, verification_commands=["cat a.txt b.txt"])

    run, _, results = await run_leader_calls(
        make_cancel_call("c"),
        make_cancel_call("b", final_checks=["true"]),
        make_cancel_call("b", final_checks=["cat a.txt"], user_request=USER_REQUEST),
        plan_call=plan_call,
    )

    assert results.count("Only the user can allow") == 1
    assert run.state.status == "succeeded"
    assert run.state.graph.cancelled_names == ["c", "b"]
    assert run.state.plan.verification_commands == ("cat a.txt",)


async def test_running_task_is_stopped_by_cancellation(start_run, start_model_server):
    async def respond_to_request(request):
        if request.role == "leader":
            return select_turn_reply(request, make_cancel_call("b", user_request=USER_REQUEST))
        return await asyncio.Future() if request.task == "b" else respond_with_success(request)

    run = await start_run(USER_TASKS[:2], start_model_server(respond_to_request))
    await run.wait_until(lambda: "b" in run.state.graph.running_tasks)

    await run.send_user_command("send", "leader", USER_REQUEST)
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert [merge.task for merge in state.graph.merges] == ["a"]


@pytest.mark.parametrize("new_conversation", [False, True])
async def test_diagnosis_sets_timeout_and_selects_conversation(start_run, start_model_server, new_conversation):
    def respond_to_request(request):
        if request.role == "leader":
            decision = {"new_conversation": new_conversation, "timeout_seconds": 7000}
            return make_tool_call("diagnose", failure="logic", hypothesis="Create the file.", **decision)
        return respond_with_success(request) if "Create the file." in request.text else "Nothing to do."

    run = await start_run([make_model_task("a", max_attempts=1)], start_model_server(respond_to_request))

    task_state = (await run.wait_for_end()).graph.tasks["a"]

    first_claim, second_claim = task_state.claims
    assert (first_claim.conversation_id != second_claim.conversation_id) is new_conversation
    assert task_state.task.timeout_seconds == 7000
