"""The pipeline engine, the step registry and `request_access`, in one process without Ray."""

import pytest

from swarm_ray.pipeline.step_context import STEP_REGISTRY
from swarm_ray.pipeline.step_data import CheckRecord, SharedData
from swarm_ray.pipeline.steps.planning import PlanData
from swarm_ray.pipeline.steps.review import ReviewData
from swarm_ray.schema import events as ev
from swarm_ray.schema.pipeline import StepResult
from tests.helpers import filter_events, filter_requests, make_model_task, make_write_call, select_turn_reply
from tests.scripted import make_tool_call

INSTALL_COMMAND = "mkdir -p vendor/bin && cp /bin/true vendor/bin/tool"
GATED_PLAN = {"tasks": [{"name": "a", "command": "echo wrong > a.txt"}], "verification_commands": "grep right a.txt"}


@pytest.fixture
def write_pipeline(tmp_path):
    """Provide a function that writes its YAML `phases` to a pipeline file and returns the path."""

    def write_file(*phases):
        path = tmp_path / "pipeline.yaml"
        path.write_text(f"phases: [{', '.join(phases)}]")
        return str(path)

    return write_file


def list_started_phases(run):
    return [event.phase for event in filter_events(run, ev.PhaseStarted)]


def make_fix_script(content_by_task, *, retry=True):
    """Return a script in which the leader calls `diagnose` with `retry`, and each fix task writes a.txt.

    `content_by_task` maps each task name to the content that the task writes.
    """

    def respond_to_request(request):
        if request.role == "leader":
            return make_tool_call("diagnose", failure="logic", hypothesis="Wrong content.", retry=retry)
        return select_turn_reply(request, make_write_call("a.txt", content_by_task[request.task]))

    return respond_to_request


def test_step_names_and_roles_are_stable():
    assert {name: definition.role for name, definition in STEP_REGISTRY.items()} == {
        **dict.fromkeys(["analyse", "plan", "tasks", "fix", "inspect", "summary", "mutate", "held_out"], "leader"),
        **dict.fromkeys(["prd", "execute", "publish", "record"], "pm"),
        **dict.fromkeys(["baseline", "gate", "review", "verify", "endpoints", "require", "lessons"], "auditor"),
    }


def test_step_data_stores_only_fields_that_were_set():
    assert ReviewData(unmendable=True).to_result().data == {"unmendable": True}
    assert CheckRecord(command="true", exit_code=0).model_dump() == {"command": "true", "exit_code": 0}


def test_shared_data_has_latest_value_of_each_field():
    results = [PlanData(restatement="old", assumptions=("kept",)), PlanData(restatement="new")]

    shared_data = SharedData.from_results(data.to_result() for data in results)

    assert shared_data.restatement == "new"
    assert shared_data.assumptions == ("kept",)


async def test_fix_rounds_stop_when_gate_passes(start_run, start_model_server):
    server = start_model_server(make_fix_script({"fix round 1": "right"}))
    run = await start_run(GATED_PLAN, server)

    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert list_started_phases(run) == ["baseline", "execute", "gate", "fix", "gate"]
    assert state.records["fix/1"].value["data"].keys() == {"tried", "changed", "given_up"}
    assert state.records["gate/fix1"].value["data"]["gated"] == state.graph.head_commit


async def test_fix_rounds_stop_at_limit_and_report_previous_rounds(start_run, start_model_server, write_pipeline):
    server = start_model_server(make_fix_script({f"fix round {number}": "wrong again" for number in (1, 2, 3)}))
    pipeline = write_pipeline(
        "{name: work, step: execute}", "{name: gate, step: gate}", "{name: fix, step: fix, mends: gate, rounds: 3}"
    )
    run = await start_run(GATED_PLAN, server, pipeline=pipeline)

    state = await run.wait_for_end()

    assert state.status == "failed"
    assert list_started_phases(run) == ["work", "gate", "fix", "fix", "fix"]
    assert [fix_round["round"] for fix_round in state.records["fix/3"].value["data"]["tried"]] == [1, 2, 3]
    assert "Round 2 did not mend it." in filter_requests(server, "leader")[-1].text


async def test_fix_rounds_stop_when_leader_aborts(start_run, start_model_server):
    run = await start_run(GATED_PLAN, start_model_server(make_fix_script({}, retry=False)))

    state = await run.wait_for_end()

    assert state.status == "failed"
    assert list_started_phases(run) == ["baseline", "execute", "gate", "fix"]
    assert list(state.graph.tasks) == ["a"]


async def test_recorded_phase_is_replayed_without_running_its_step(start_run, write_pipeline):
    pipeline = write_pipeline("{name: files, step: require, options: {paths: absent}}", "{name: work, step: execute}")
    run = await start_run([{"name": "a", "command": "touch a"}], pipeline=pipeline, roles=("pm", "executor"))
    auditor = await run.connect_worker("auditor")
    await auditor.run.save_record("files/0", StepResult(step="require", phase="files").model_dump(mode="json"), False)
    await run.kill_worker("auditor")

    run.start_worker("auditor")
    run.start_worker("leader")
    state = await run.wait_for_end()

    assert state.status == "succeeded"
    assert [event.key for event in filter_events(run, ev.Recorded)].count("files/0") == 1


async def test_blocking_issue_stops_pipeline_but_not_finalizers(start_run, write_pipeline):
    pipeline = write_pipeline(
        "{name: files, step: require, options: {paths: absent}}",
        "{name: work, step: execute}",
        "{name: report, step: record, options: {text: '{{ verdict }}'}}",
    )
    run = await start_run([{"name": "a", "command": "touch a"}], pipeline=pipeline)

    state = await run.wait_for_end()

    assert state.status == "failed"
    assert list_started_phases(run) == ["files", "report"]
    assert state.records["report/0"].value["data"] == {"text": "These must exist, and do not: absent"}


@pytest.mark.parametrize(("check", "expected_status"), [("test -f a", "succeeded"), ("test -f absent", "failed")])
async def test_pipeline_without_gate_gets_final_gate(start_run, write_pipeline, check, expected_status):
    plan = {"tasks": [{"name": "a", "command": "touch a"}], "verification_commands": check}
    run = await start_run(plan, pipeline=write_pipeline("{name: work, step: execute}"))

    state = await run.wait_for_end()

    assert state.status == expected_status
    assert list_started_phases(run) == ["work", "final execute", "final gate"]


async def test_commit_merged_after_gate_is_gated_again(start_run, write_pipeline):
    pipeline = write_pipeline(
        "{name: work, step: execute}",
        "{name: gate, step: gate}",
        "{name: overwrite, step: publish, options: {files: {a.txt: wrong}}}",
    )
    plan = GATED_PLAN | {"tasks": [{"name": "a", "command": "echo right > a.txt"}]}
    run = await start_run(plan, pipeline=pipeline)

    state = await run.wait_for_end()

    assert state.records["gate/0"].value["data"]["passed"]
    assert not state.records["final gate/0"].value["data"]["passed"]
    assert state.status == "failed"


@pytest.mark.parametrize(
    ("answer", "expected_reply", "expected_setup", "expected_status"),
    [("yes", "Granted.", (INSTALL_COMMAND,), "succeeded"), ("no", 'The user said: "no".', (), "failed")],
    ids=["granted", "refused"],
)
async def test_request_access_adds_setup_only_if_user_approves(
    start_run, start_model_server, answer, expected_reply, expected_setup, expected_status
):
    def respond_to_request(request):
        if request.role == "executor":
            return select_turn_reply(request, make_write_call("a.txt"))
        is_granted = "Granted." in request.last
        return select_turn_reply(
            request,
            make_tool_call("request_access", reason="The tool is missing.", setup_commands=[INSTALL_COMMAND]),
            make_tool_call("diagnose", failure="environment", hypothesis="No tool.", retry=is_granted),
        )

    server = start_model_server(respond_to_request)
    task = make_model_task("a", verification_commands="vendor/bin/tool", max_attempts=1)
    run = await start_run([task], server, attended=True)

    await run.wait_until(lambda: run.state.questions or run.state.end_event)
    [question] = run.state.questions.values()
    await run.send_user_command("answer", answer)
    state = await run.wait_for_end()

    assert INSTALL_COMMAND in question.question
    assert "The tool is missing." in question.question
    assert expected_reply in filter_requests(server, "leader")[1].last
    assert state.plan.setup_commands == expected_setup
    assert not state.plan.network
    assert state.status == expected_status
