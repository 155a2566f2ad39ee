"""The settings of a run, at its start and after edits to its task file."""

import json
from pathlib import Path

import pytest

from swarm_ray import SwarmError
from swarm_ray.actors.host_client import build_host_environ
from swarm_ray.api import preflight
from swarm_ray.config.settings import apply_settings_edits
from swarm_ray.schema.plan import Plan
from swarm_ray.schema.settings import Settings

URL = "http://127.0.0.1:1/v1"


@pytest.fixture
def write_task_file(workspace):
    def write_tasks(**plan_fields):
        tasks = [{"name": "a", "command": "false", "max_attempts": 1}]
        (file := workspace / "task.json").write_text(json.dumps({"tasks": tasks} | plan_fields))
        return file

    return write_tasks


def has_network(run):
    return run.state.plan.network or run.state.settings.network


def test_network_flag_override_persists_after_unrelated_task_file_edit(make_swarm, write_task_file):
    make_swarm(network=False).run(write_task_file(network=True))

    assert not has_network(make_swarm().open())

    write_task_file(network=True, max_turns=7)
    make_swarm().resume()
    run = make_swarm().open()

    assert has_network(run) is False
    assert run.state.settings.max_turns == 7


def test_resume_applies_settings_changed_in_task_file(make_swarm, write_task_file, workspace):
    (workspace / "swarm.yaml").write_text("pass_score: 60")
    make_swarm(slots=2).run(
        write_task_file(network=True, slots=5, pass_score=70, max_turns=5, resources={"memory": "100MiB"})
    )
    write_task_file(slots=5, max_turns=80, resources={"memory": "200MiB"}, budget={"tokens": 9})
    make_swarm(budget_tokens=1000).resume()
    run = make_swarm().open()
    settings = run.state.settings

    assert has_network(run) is False
    assert settings.slots == 2
    assert settings.pass_score == 60
    assert settings.max_turns == 80
    assert settings.resources.memory == 200 * 2**20
    assert settings.budget.tokens == 1000


def test_workspace_setting_exposed_by_edit_requires_trust(make_swarm, write_task_file, workspace):
    (workspace / "swarm.yaml").write_text("network: true")
    make_swarm().run(write_task_file(network=False))
    write_task_file()
    with pytest.raises(SwarmError, match="swarm-ray trust"):
        make_swarm().resume()


def test_settings_edit_keeps_added_members_and_drops_previous_base_url():
    stored_settings = Settings(model="a", base_url=URL, members={"written": {}, "added": {}})
    settings = apply_settings_edits(stored_settings, {"members": {"written": {}}}, {"model": "b"}, Settings(model="b"))

    assert settings.model == "b"
    assert settings.base_url is None
    assert list(settings.members) == ["added"]


def test_non_interactive_pipeline_does_not_approve_suggested_model(make_swarm, cold_environ):
    options = {"pipeline": "sop", "environ": cold_environ | {"DEEPSEEK_API_KEY": "fake"}}
    with pytest.raises(SwarmError, match="No model is set"):
        make_swarm(**options).validate({"goal": "A shop"})

    assert make_swarm(**options, yes=True).validate({"goal": "A shop"})


@pytest.mark.parametrize(("plan", "pipeline"), [([{"name": "a"}], None), ({"goal": "A shop"}, "sop")])
def test_follow_up_without_planning_phase_is_rejected(make_swarm, plan, pipeline):
    earlier_run_id = make_swarm().run([{"name": "earlier"}]).run_id

    with pytest.raises(SwarmError, match="--from"):
        make_swarm(model="m", base_url=URL, pipeline=pipeline).run(plan, follows=earlier_run_id)


def test_external_agent_installation_is_checked_only_for_local_address(workspace, cold_environ):
    members = {"external": {"agent": {"command": ["no-such-agent", "{prompt}"]}}}
    preflight.check_external_agents(Plan(), Settings(address="auto", members=members), workspace, cold_environ)
    with pytest.raises(SwarmError, match="no-such-agent"):
        preflight.check_external_agents(Plan(), Settings(address="local", members=members), workspace, cold_environ)


@pytest.mark.parametrize("is_embedded", [True, False])
def test_host_inherits_variables_by_exact_name(tmp_path, is_embedded):
    names = ["LANG", "LANGCHAIN_API_KEY", "PATH_TOKEN", "LC_TOKEN", "HOMEBREW_GITHUB_API_TOKEN"]

    assert build_host_environ(tmp_path, dict.fromkeys(names, "x"), is_embedded=is_embedded).keys() & names == {"LANG"}


def test_embedded_cluster_keeps_compiled_secret_rules_outside_its_home(tmp_path):
    environ = build_host_environ(tmp_path, {}, is_embedded=True)

    assert not Path(environ["KF_RULE_CACHE_DIR"]).is_relative_to(environ["HOME"])
