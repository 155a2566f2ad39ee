"""The permissions with which an assistant's draft starts."""

from types import SimpleNamespace

import pytest

from swarm_ray import Swarm
from swarm_ray.mcp.assistant import AssistantSession
from swarm_ray.schema.plan import Budget

TASKS = [{"name": "a", "command": "true", "writable_files": ["tests/"]}]


@pytest.mark.parametrize("allowed_kinds", [(), ("protected_files",)])
async def test_draft_starts_as_untrusted_plan(workspace, cold_environ, monkeypatch, allowed_kinds):
    async def capture_settings(swarm, _plan, **_options):
        return SimpleNamespace(id="run", settings=swarm.settings())

    monkeypatch.setattr(Swarm, "start", capture_settings)
    session = AssistantSession({"workspace": workspace, "environ": cold_environ}, allowed_kinds)
    session.create_draft({"tasks": TASKS})

    run = await session.propose_start(Budget()).execute()

    assert not run.settings.trust_plan
    assert run.settings.allow == allowed_kinds


@pytest.mark.parametrize(("allow", "expected_kinds"), [([], ["rules"]), (["rules"], [])])
def test_allow_setting_approves_rules(workspace, cold_environ, allow, expected_kinds):
    (workspace / "rules.json").write_text("{}")
    session = AssistantSession({"workspace": workspace, "environ": cold_environ, "allow": allow})

    session.create_draft({"tasks": TASKS, "rules": ["rules.json"]})

    assert [request.kind for request in session.list_draft_permission_requests()] == expected_kinds
